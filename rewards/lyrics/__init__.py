"""The tasks, rewards and metrics for translating lyrics between English and Chinese. Start at tasks.py.

`grpo_rewards` always imports this file, so it must import nothing.
"""

SONG_SUFFIXES = (".lrc", ".srt", ".vtt")

# How a model that has no task of its own is prompted to translate a song.
UNTRAINED_SETTINGS = {
    "prepare": "lyrics_few_shot",
    # An untrained model often goes on to explain its answer, and one such sample would hold up its whole batch.
    "stop_strings": ["</answer>"],
    "chat_template_kwargs": {"enable_thinking": False},
}

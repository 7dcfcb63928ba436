"""The tasks, rewards and metrics for translating lyrics between English and Chinese. Start at tasks.py.

`grpo_rewards` always imports this file, so it must import nothing.
"""

SONG_SUFFIXES = (".lrc", ".srt", ".vtt", ".cho", ".chopro", ".chordpro", ".crd")

# How a model that has no task of its own is prompted to translate a song.
UNTRAINED_SETTINGS = {"prepare": "lyrics_by_example"}

"""The lyric task: rows of `type`, `lyric` and `target_lyric` to prompts."""

from typing import Any

DIRECTIONS = {"en_to_zh": ("英语", "中文"), "zh_to_en": ("中文", "英语")}
PLACEHOLDER = "the translation alone"
# The languages come last, so that both directions share nearly the whole message.
SYSTEM_PROMPT = f"""You are a translator of song lyrics. Keep the meaning, the mood and the line breaks. \
Add no commentary. First ask yourself three short questions about the lyric, then translate it. \
Reply in exactly this format:
<why1>your first question</why1>
<why2>your second question</why2>
<why3>your third question</why3>
<answer>{PLACEHOLDER}</answer>
Translate from {{source_language}} to {{target_language}}."""
QUESTIONS = "<why1>Who sings?</why1>\n<why2>What mood?</why2>\n<why3>Which words?</why3>\n"


def lyrics(row: dict[str, Any], system_prompt: str = SYSTEM_PROMPT) -> dict[str, Any] | None:
    """The row with its `prompt`, `answer` and `demonstration`; None for a type other than the two directions."""
    if row["type"] not in DIRECTIONS:
        return None
    source_language, target_language = DIRECTIONS[row["type"]]
    lyric, target = row["lyric"], row["target_lyric"]
    system = system_prompt.replace("{source_language}", source_language).replace("{target_language}", target_language)
    return row | {
        "prompt": [{"role": "system", "content": system}, {"role": "user", "content": lyric}],
        "answer": target,
        "demonstration": row.get("demonstration") or f"{QUESTIONS}<answer>{target}</answer>",
        "split_keys": [lyric, target],
    }

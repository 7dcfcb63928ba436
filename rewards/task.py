"""The lyric task: rows of `type`, `lyric` and `target_lyric` to prompts."""

import re
from typing import Any

from grpo_rewards.languages import is_in_language, script_of
from grpo_rewards.parsing import Completion, answer_of, is_well_formed
from grpo_rewards.singability import rhyme_fit, rhyme_target, syllable_fit, syllable_target

Row = dict[str, Any]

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
FIXED_SENTENCES = {"en_to_zh": "我不知道你在说什么。", "zh_to_en": "I don't know what you are talking about."}


class LyricTask:
    """Called on a row, it is a `prepare` function. Its methods serve `grpo generate` and `grpo eval`."""

    default_rewards = ("lyric_quality",)
    columns = ("type", "lyric", "target_lyric", "references", "syllables", "rhyme_scheme")

    def __init__(self, name: str, *, singable: bool) -> None:
        self.__name__, self.singable = name, singable
        self.reference_free_rewards = [_fits_the_source]

    def __call__(self, row: Row, system_prompt: str = SYSTEM_PROMPT) -> Row | None:
        """The row with its prompt and answer; None if its type is neither direction, or a text is empty."""
        direction = _direction(row["type"])
        if direction not in DIRECTIONS:
            return None
        lyric, target = _text(row, "lyric"), _text(row, "target_lyric")
        if not lyric.strip() or not target.strip():
            return None
        return self._with_prompt(row, direction, lyric, system_prompt) | {
            "target_lyric": target,
            "answer": target,
            "demonstration": row.get("demonstration") or self.completion(target),
            "split_keys": [lyric.strip(), target.strip()],
        }

    def why_left_out(self, row: Row) -> str:
        return "with an empty text" if _direction(row["type"]) in DIRECTIONS else "of another type"

    def request(self, row: Row, system_prompt: str = SYSTEM_PROMPT) -> Row:
        """The same prompt for a row that has no translation yet, and perhaps no type. Plain text is its `prompt`."""
        lyric = _text(row, "prompt" if "prompt" in row and "lyric" not in row else "lyric")
        direction = _direction(row.get("type"))
        if direction not in DIRECTIONS:
            direction = "zh_to_en" if script_of(lyric) == "zh" else "en_to_zh"
        return self._with_prompt(row, direction, lyric, system_prompt)

    def split_text(self, song: str) -> list[str]:
        """The stanzas, which are translated one by one, and between each two the blank lines that part them."""
        return re.split(r"(\n\s*\n)", song.strip())

    def completion(self, translation: str) -> str:
        """A finished translation in the format that the model writes."""
        return f"{QUESTIONS}<answer>{translation}</answer>"

    def result(self, completion: str, unfinished: bool = False) -> str:
        """The translation; while it is being written, as much as is sure to belong to it."""
        answer = answer_of(completion)
        return answer_of(re.sub("<[^<>]*$", "", completion) + "</answer>") if unfinished and not answer else answer

    def baselines(self, row: Row) -> dict[str, str]:
        """What can be had without translating."""
        return {"source copied": row["lyric"], "fixed sentence": FIXED_SENTENCES[row["type"]]}

    def _with_prompt(self, row: Row, direction: str, lyric: str, system_prompt: str) -> Row:
        source, target = DIRECTIONS[direction]
        system = system_prompt.replace("{source_language}", source).replace("{target_language}", target)
        if self.singable:
            counts, scheme = syllable_target(row.get("syllables"), lyric), rhyme_target(row.get("rhyme_scheme"), lyric)
            row = row | {"syllables": list(counts), "rhyme_scheme": scheme}
            system += f"\nIt must be singable. Syllables in each line: {', '.join(map(str, counts))}."
            if len(set(scheme)) < len(scheme):
                system += f" Rhyme scheme: {scheme}."
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": lyric}]
        return row | {"type": direction, "lyric": lyric, "prompt": prompt}


def _fits_the_source(completions: list[Completion], lyric: list[str], type: list[str]) -> list[float]:
    """All that can be judged without a reference: the language first, then the format, syllables and rhyme."""
    scores = []
    for completion, source, direction in zip(completions, lyric, type, strict=True):
        text = answer_of(completion)
        fits = syllable_fit(text, syllable_target(None, source)), rhyme_fit(text, rhyme_target(None, source))
        scores.append(4 * is_in_language(text, direction[-2:]) + is_well_formed(completion) + sum(filter(None, fits)))
    return scores


def _direction(kind: Any) -> str:
    return "_".join(str(kind).lower().replace("-", " ").split())


def _text(row: Row, column: str) -> str:
    value = row[column]
    if isinstance(value, list | dict | bool):
        raise TypeError(f"the field '{column}' must be text, not {value!r:.60}")
    return "" if value is None else str(value)


lyrics = LyricTask("lyrics", singable=False)
lyrics_singable = LyricTask("lyrics_singable", singable=True)  # the targets are the source's, and stand in the prompt

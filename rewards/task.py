"""The lyric tasks, which turn rows of `type`, `lyric` and `target_lyric` into prompts."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_rewards.countdown import counted
from grpo_rewards.languages import is_in_language, script_of, to_simplified, to_traditional
from grpo_rewards.markup import SONG_SUFFIXES, lines_of, parse
from grpo_rewards.parsing import TextOrMessages, answer_of, is_well_formed, text_of
from grpo_rewards.singability import Column, each, rhyme_fit, rhyme_target, syllable_fit, syllable_target
from grpo_rewards.song import Song, fits
from grpo_rewards.song_report import report, warnings
from grpo_rewards.song_search import Score, Search, Translate
from grpo_rewards.sung import lyric_meaning, singable_lyric

LyricRow = dict[str, Any]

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
COUNTED_PROMPT = """Translate the lyric so that it can be sung. Begin each line with ♪ and its syllables, and after \
each word write how many are left. Translate from {source_language} to {target_language}."""
QUESTIONS = "<why1>Who sings?</why1>\n<why2>What mood?</why2>\n<why3>Which words?</why3>\n"
FIXED_SENTENCES = {"en_to_zh": "我不知道你在说什么。", "zh_to_en": "I don't know what you are talking about."}
SCRIPTS = {"simplified": to_simplified, "traditional": to_traditional}


class LyricTask:
    """A `prepare` function for lyric rows, whose methods serve `grpo generate` and `grpo eval`."""

    default_rewards: Sequence[str] = ("lyric_quality",)
    columns = ("type", "lyric", "target_lyric", "references", "syllables", "rhyme_scheme", "rhymes_with", "script")
    required_columns = ("type", "lyric")
    made_from = (("answer", "target_lyric"),)
    system_prompt = SYSTEM_PROMPT
    song_suffixes: Sequence[str] = SONG_SUFFIXES  # for compatibility, a .txt file stays a list of prompts
    translates_stanzas = True  # whether a song is translated by stanza, or else line by line
    retries_stanzas = True  # whether a line that misses is sampled again with its stanza, or else alone
    mixes_directions = True  # whether each stanza has its own direction, or else the song has one

    def __init__(self, name: str, *, singable: bool) -> None:
        self.__name__, self.singable = name, singable
        self.reference_free_rewards: list[Any] = [_fits_the_source]

    def __call__(self, row: LyricRow, system_prompt: str | None = None) -> LyricRow | None:
        """Add the row's prompt and answer. Return None if its type is neither direction, or a text is empty."""
        direction = _direction(row["type"])
        if direction not in DIRECTIONS:
            return None
        lyric = _text(row, "lyric")
        if not lyric.strip():
            return None
        prepared = self._with_prompt(row, direction, lyric, system_prompt) | {"split_keys": [lyric.strip()]}
        if "target_lyric" in row:
            if not (target := _text(row, "target_lyric")).strip():
                return None
            prepared |= {
                "target_lyric": target,
                "answer": target,
                "demonstration": row.get("demonstration") or self._demonstration(_in_script(target, row), row),
                "split_keys": [lyric.strip(), target.strip()],
            }
        if self.singable and isinstance(demonstration := prepared.get("demonstration"), str | list):
            # The prompt states the targets that the demonstration meets, or the model would learn to ignore them.
            met = self._targets_met_by(answer_of(demonstration) or text_of(demonstration), row)
            prepared["demonstration_prompt"] = self._prompt(prepared | met, system_prompt)
        return prepared

    def why_left_out(self, row: LyricRow) -> str:
        return "with an empty text" if _direction(row["type"]) in DIRECTIONS else "of another type"

    def request(self, row: LyricRow, system_prompt: str | None = None) -> LyricRow:
        """Add the prompt to a row that has no translation yet, and perhaps no type. Plain text is in `prompt`."""
        lyric = _text(row, "prompt" if "prompt" in row and "lyric" not in row else "lyric")
        return self._with_prompt(row, _direction_of(row, lyric), lyric, system_prompt)

    def split_text(self, song: str) -> list[str]:
        """Split a song into stanzas, which are translated one by one, alternating with the blank lines between."""
        return re.split(r"(\n\s*\n)", song.strip())

    def completion(self, translation: str) -> str:
        """Wrap a finished translation in the format that the model writes."""
        return f"{QUESTIONS}<answer>{translation}</answer>"

    def result(self, completion: str, unfinished: bool = False) -> str:
        """Extract the translation. If the completion is `unfinished`, return the part that is sure to belong to it."""
        answer = answer_of(completion)
        return answer_of(re.sub("<[^<>]*$", "", completion) + "</answer>") if unfinished and not answer else answer

    def finish(self, result: str, row: LyricRow) -> str:
        """Convert the result to the script that the row asks for, whichever the model wrote."""
        return _in_script(result, row)

    def misses(self, completion: str, row: LyricRow) -> bool:
        """Return whether a line is missing or does not fit, so that `--best` should sample again."""
        lines, counts = lines_of(answer_of(completion)), syllable_target(row.get("syllables"), row["lyric"])
        fitting = (fits(line, row["lyric"], count, row["type"][-2:]) for line, count in zip(lines, counts, strict=True))
        return len(lines) != len(counts) or not all(fitting)

    def is_whole_text(self, text: str | None, source: Path | None, output: Path | None) -> bool:
        """Return whether the input is a song. `text` is given if there is no `source` file."""
        source_suffix, output_suffix = (path.suffix.lower() if path else "" for path in (source, output))
        if output_suffix in (".json", ".jsonl"):
            return False
        if source:
            return source_suffix in self.song_suffixes or (source_suffix == ".txt" and output_suffix in SONG_SUFFIXES)
        if ".txt" in self.song_suffixes or output_suffix in SONG_SUFFIXES:
            return True
        return not output and any(line.has_markup for line in parse(text or ""))

    def complete_text(
        self,
        text: str,
        columns: LyricRow,
        draw: Translate,
        retries: int,
        draft: str = "",
        alternatives: int = 0,
        score: Score | None = None,
    ) -> tuple[str, list[str]]:
        """Translate a song, or the lines that a draft lacks. Return the translation and a report on its lines."""
        song = _song(text, columns, draft, has_one_direction=not self.mixes_directions)
        stanza_retries = retries if self.retries_stanzas else 0
        stanza_attempts = 1 + stanza_retries if self.translates_stanzas else 0
        Search(song, columns, draw, score).run(retries, stanza_attempts, alternatives)
        return song.text(), [*report(song, alternatives), *warnings(song)]

    def baselines(self, row: LyricRow) -> dict[str, str]:
        """Return the results that need no translating, by name."""
        return {"source copied": row["lyric"], "fixed sentence": FIXED_SENTENCES[row["type"]]}

    def _demonstration(self, translation: str, row: LyricRow) -> str:
        return self.completion(translation)

    def _targets_met_by(self, translation: str, row: LyricRow) -> LyricRow:
        return {"syllables": list(syllable_target(None, translation)), "rhyme_scheme": rhyme_target(None, translation)}

    def _with_prompt(self, row: LyricRow, direction: str, lyric: str, system_prompt: str | None) -> LyricRow:
        row = row | {"type": direction, "lyric": lyric}
        if "rhymes_with" in row:
            row["rhymes_with"] = _text(row, "rhymes_with").strip() or None
        if self.singable:
            tune = _tune(row)
            counts, scheme = syllable_target(row.get("syllables"), tune), rhyme_target(row.get("rhyme_scheme"), tune)
            row |= {"syllables": list(counts), "rhyme_scheme": scheme}
        return row | {"prompt": self._prompt(row, system_prompt)}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        system = self._system(row, system_prompt)
        if self.singable:
            system += f"\nIt must be singable. Syllables in each line: {', '.join(map(str, row['syllables']))}."
            if has_rhymes(row["rhyme_scheme"]):
                system += f" Rhyme scheme: {row['rhyme_scheme']}."
        return [{"role": "system", "content": system}, {"role": "user", "content": row["lyric"]}]

    def _system(self, row: LyricRow, system_prompt: str | None) -> str:
        source, target = DIRECTIONS[row["type"]]
        system = self.system_prompt if system_prompt is None else system_prompt
        system = system.replace("{source_language}", source).replace("{target_language}", target)
        if row["type"] == "en_to_zh" and (script := _script(row)):
            system += f"\nWrite in {script.capitalize()} characters."
        return system


class CountedLyricTask(LyricTask):
    """A singable task in countdown.py's form, without the questions. A direction's rows share the system message."""

    default_rewards = ("singable_lyric",)
    system_prompt = COUNTED_PROMPT
    song_suffixes = (*SONG_SUFFIXES, ".txt")
    translates_stanzas = retries_stanzas = mixes_directions = False

    def __init__(self, name: str) -> None:
        super().__init__(name, singable=True)
        self.reference_free_rewards = [_sings_without_a_reference]

    def completion(self, translation: str) -> str:
        return counted(translation)

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        request = "\n".join([*lines_of(row["lyric"]), f"♪{','.join(map(str, row['syllables']))}"])
        if has_rhymes(row["rhyme_scheme"]):
            request += f" {row['rhyme_scheme']}"
        return [{"role": "system", "content": self._system(row, system_prompt)}, {"role": "user", "content": request}]


def score_draft(text: str, columns: LyricRow, draft: str) -> list[str]:
    """Return a report on a song's translation, which needs neither a reference nor a language model."""
    song = _song(text, columns, draft, has_one_direction=True)
    lines, advice = [line for line in song.lines if line.chosen], []
    try:
        scores = lyric_meaning([f"<answer>{line.text}</answer>" for line in lines], [line.source for line in lines])
    except ImportError:
        scores, advice = [], ['Warning: Meaning is not scored without the encoder: pip install -e ".[embeddings]"']
    return [*report(song, meanings=dict(zip(lines, scores, strict=False))), *warnings(song), *advice]


def _song(text: str, columns: LyricRow, draft: str, *, has_one_direction: bool) -> Song:
    whole = _direction_of(columns, text)

    def direction_of(stanza: str) -> str:
        return whole if has_one_direction else _direction_of(columns, stanza)

    return Song(text, direction_of, syllable_target(columns.get("syllables"), None), draft)


def _fits_the_source(
    completions: list[TextOrMessages],
    lyric: list[str],
    type: list[str],
    syllables: Column = None,
    rhyme_scheme: Column = None,
) -> list[float]:
    """Score what can be judged without a model: the language first, then the format, syllables and rhyme."""
    scores = []
    for completion, source, direction, counts, scheme in zip(
        completions, lyric, type, each(syllables, lyric), each(rhyme_scheme, lyric), strict=True
    ):
        text = answer_of(completion)
        shares = syllable_fit(text, syllable_target(counts, source)), rhyme_fit(text, rhyme_target(scheme, source))
        scores.append(4 * is_in_language(text, direction[-2:]) + is_well_formed(completion) + sum(filter(None, shares)))
    return scores


def _sings_without_a_reference(
    completions: list[TextOrMessages], lyric: list[str], syllables: Column, rhyme_scheme: Column
) -> list[float]:
    return singable_lyric(completions, lyric, syllables, rhyme_scheme)


def _tune(row: LyricRow) -> str:
    """Return the text whose syllables and rhymes are the targets if the row gives none."""
    choice = str(row.get("syllables")).strip().lower()
    if choice == "either":
        choice = ("source", "reference")[zlib.crc32(row["lyric"].encode(errors="replace")) % 2]
    return (choice == "reference" and "target_lyric" in row and _text(row, "target_lyric")) or row["lyric"]


def has_rhymes(scheme: str) -> bool:
    return len(set(scheme)) < len(scheme)


def _script(row: LyricRow) -> str | None:
    """Return the script that the row asks for, or None. Other data may use the column for something else."""
    script = str(row.get("script")).strip().lower()
    return script if script in SCRIPTS else None


def _in_script(text: str, row: LyricRow) -> str:
    return SCRIPTS[script](text) if (script := _script(row)) else text


def _direction(kind: Any) -> str:
    return "_".join(str(kind).lower().replace("-", " ").split())


def _direction_of(row: LyricRow, lyric: str) -> str:
    """Return the row's direction, or else the one that starts from the lyric's language."""
    if (direction := _direction(row.get("type"))) in DIRECTIONS:
        return direction
    return "zh_to_en" if script_of(" ".join(lines_of(lyric))) == "zh" else "en_to_zh"


def _text(row: LyricRow, column: str) -> str:
    value = row[column]
    if isinstance(value, list | dict | bool):
        raise TypeError(f"the field '{column}' must be text, not {value!r:.60}")
    return "" if value is None else str(value)


lyrics = LyricTask("lyrics", singable=False)
lyrics_singable = LyricTask("lyrics_singable", singable=True)  # the prompt states the source's targets
lyrics_counted = CountedLyricTask("lyrics_counted")

"""The lyric tasks, which turn rows of `type`, `lyric` and `target_lyric` into prompts, and translate whole songs.

`grpo.data.task` states what a task may offer.
"""

import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo.data.task import Draw, ScoreResults, TextModel
from grpo.types import Prompt
from grpo_rewards.lyrics import SONG_SUFFIXES
from grpo_rewards.lyrics.inputs import PLACEHOLDER
from grpo_rewards.lyrics.languages import direction_from, in_script, script_in
from grpo_rewards.lyrics.line_prompts import EXAMPLES, HEADING, line_prompt, noted
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_fit, rhyme_target, syllable_target
from grpo_rewards.lyrics.song import Song
from grpo_rewards.lyrics.song_report import doubts, report, warnings
from grpo_rewards.lyrics.sung import lyric_meaning
from grpo_rewards.lyrics.translating import best_of_rows, draw_lines, search_song
from grpo_rewards.parsing import answer_of, text_of

LyricRow = dict[str, Any]

DIRECTIONS = {"en_to_zh": ("英语", "中文"), "zh_to_en": ("中文", "英语")}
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
    """A `prepare` function for lyric rows, whose methods serve `grpo generate` and `grpo eval`."""

    default_rewards: Sequence[str] = ("lyric_quality",)
    columns = ("type", "lyric", "target_lyric", "references", "syllables", "rhyme_scheme", "rhymes_with", "script")
    required_columns = ("type", "lyric")
    made_from = (("answer", "target_lyric"),)
    system_prompt = SYSTEM_PROMPT
    translates_stanzas = True  # whether a song is translated by stanza, or else line by line
    mixes_directions = True  # whether each stanza has its own direction, or else the song has one

    def __init__(self, name: str, *, singable: bool) -> None:
        self.__name__ = name
        self.singable = singable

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
            target = _text(row, "target_lyric")
            if not target.strip():
                return None
            prepared |= {
                "target_lyric": target,
                "answer": target,
                "demonstration": row.get("demonstration") or self.completion(in_script(target, script_in(row))),
                "split_keys": [lyric.strip(), target.strip()],
            }
        demonstration = prepared.get("demonstration")
        if self.singable and isinstance(demonstration, str | list):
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
        if answer or not unfinished:
            return answer
        without_partial_tag = re.sub("<[^<>]*$", "", completion)
        return answer_of(without_partial_tag + "</answer>")

    def finish(self, result: str, row: LyricRow) -> str:
        """Convert the result to the script that the row asks for, whichever the model wrote."""
        return in_script(result, script_in(row))

    def choose(self, rows: list[LyricRow], drawn: list[list[str]], model: TextModel) -> list[tuple[str, float]]:
        return best_of_rows(rows, drawn, model)

    def is_whole_text(self, text: str | None, source: Path | None, output: Path | None) -> bool:
        """Return whether the input is a song: any plain text or file of lyrics, unless the output is a file of rows."""
        if output and output.suffix.lower() in (".json", ".jsonl"):
            return False
        return source is None or source.suffix.lower() in (*SONG_SUFFIXES, ".txt")

    def complete_text(
        self,
        text: str,
        columns: LyricRow,
        draw: Draw,
        _retries: int,
        draft: str = "",
        alternatives: int = 0,
        score: ScoreResults | None = None,
        model: TextModel | None = None,
    ) -> tuple[str, list[str]]:
        """Translate a song, or the lines that a draft lacks. Return the translation and a report on its lines."""
        song = _song(text, columns, draft, has_one_direction=not self.mixes_directions)
        lines = [line for line in song.lines if alternatives or not line.is_drafted]
        drawn = draw_lines(lines, song.stanzas if self.translates_stanzas else [], columns, draw)
        if model:
            search_song(song, drawn, columns, model, score, alternatives)
            return song.text(), [*report(song, alternatives), *warnings(song), *doubts(drawn)]
        for line, texts in drawn.items():
            line.chosen = line.candidate(texts[0], score=0.0) if texts else None
        return song.text(), [*report(song), *warnings(song)]

    def score_text(self, text: str, columns: LyricRow, draft: str) -> list[str]:
        """Return a report on a song's translation, which needs neither a reference nor a language model."""
        song = _song(text, columns, draft, has_one_direction=True)
        lines = [line for line in song.lines if line.chosen]
        advice = []
        try:
            scores = lyric_meaning([f"<answer>{line.text}</answer>" for line in lines], [line.source for line in lines])
        except ImportError:
            scores = []
            advice.append('Warning: Meaning is not scored without the encoder: pip install -e ".[embeddings]"')
        except OSError as error:  # the hub is out of reach, and the cache lacks the encoder
            scores = []
            reason = str(error).partition("\n")[0]
            advice.append(f"Warning: Meaning is not scored, since the encoder cannot be loaded: {reason}")
        meanings = dict(zip(lines, scores, strict=False))
        return [*report(song, meanings=meanings), *warnings(song), *advice]

    def baselines(self, row: LyricRow) -> dict[str, str]:
        """Return the results that need no translating, by name."""
        return {"source copied": row["lyric"], "fixed sentence": FIXED_SENTENCES[row["type"]]}

    def _targets_met_by(self, translation: str, row: LyricRow) -> LyricRow:
        return {"syllables": list(syllable_target(None, translation)), "rhyme_scheme": rhyme_target(None, translation)}

    def _with_prompt(self, row: LyricRow, direction: str, lyric: str, system_prompt: str | None) -> LyricRow:
        row = row | {"type": direction, "lyric": lyric}
        if "rhymes_with" in row:
            row["rhymes_with"] = _text(row, "rhymes_with").strip() or None
        if self.singable:
            tune = _tune(row)
            counts = syllable_target(row.get("syllables"), tune)
            scheme = rhyme_target(row.get("rhyme_scheme"), tune)
            row |= {"syllables": list(counts), "rhyme_scheme": scheme}
        return row | {"prompt": self._prompt(row, system_prompt)}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> Prompt:
        system = self._system(row, system_prompt)
        if self.singable:
            system += f"\nIt must be singable. Syllables in each line: {', '.join(map(str, row['syllables']))}."
            if _has_rhymes(row["rhyme_scheme"]):
                system += f" Rhyme scheme: {row['rhyme_scheme']}."
        return [{"role": "system", "content": system}, {"role": "user", "content": row["lyric"]}]

    def _system(self, row: LyricRow, system_prompt: str | None) -> str:
        source, target = DIRECTIONS[row["type"]]
        system = self.system_prompt if system_prompt is None else system_prompt
        system = system.replace("{source_language}", source).replace("{target_language}", target)
        script = script_in(row)
        if row["type"] == "en_to_zh" and script:
            system += f"\nWrite in {script.capitalize()} characters."
        return system


class _PackageNamesake(LyricTask):
    """The task `grpo_rewards.lyrics`, which has this package's name, and so leads to the package's modules too.

    `import grpo_rewards.lyrics.sounds as sounds` looks each part up as an attribute of the part before it.
    """

    def __getattr__(self, name: str) -> ModuleType:
        module = sys.modules.get(f"{__package__}.{name}")
        if module is None:
            raise AttributeError(f"The task 'lyrics' has no attribute '{name}'")
        return module


class LineTask(LyricTask):
    """A singable task in the plain-text form of line_prompts.py, in which the model writes only the translation."""

    default_rewards = ("natural_lyric",)
    default_stop_strings = ("\n",)
    continues_text = True
    system_prompt = HEADING
    translates_stanzas = False
    mixes_directions = False

    def __init__(self, name: str, examples: int) -> None:
        super().__init__(name, singable=True)
        self.examples = examples

    def completion(self, translation: str) -> str:
        return noted(lines_of(translation) or translation.splitlines())  # a sung "Bridge" looks like a heading

    def _targets_met_by(self, translation: str, row: LyricRow) -> LyricRow:
        word = row.get("rhymes_with")
        is_met = word and len(lines_of(translation)) == 1 and rhyme_fit(translation, "A", word)
        return super()._targets_met_by(translation, row) | {"rhymes_with": word if is_met else None}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> Prompt:
        rhyme = ""
        if _has_rhymes(row["rhyme_scheme"]):
            rhyme = f"rhyming {row['rhyme_scheme']}"
        elif row.get("rhymes_with"):
            rhyme = f"rhyming with {row['rhymes_with']}"
        heading = self._system(row, system_prompt)
        lines = lines_of(row["lyric"])
        return line_prompt(lines, row["type"], row["syllables"], examples=self.examples, heading=heading, rhyme=rhyme)


def _song(text: str, columns: LyricRow, draft: str, *, has_one_direction: bool) -> Song:
    whole = _direction_of(columns, text)

    def direction_of(stanza: str) -> str:
        return whole if has_one_direction else _direction_of(columns, stanza)

    return Song(text, direction_of, syllable_target(columns.get("syllables"), None), draft)


def _tune(row: LyricRow) -> str:
    """Return the text whose syllables and rhymes are the targets if the row gives none."""
    choice = str(row.get("syllables")).strip().lower()
    if choice == "either":
        choice = ("source", "reference")[zlib.crc32(row["lyric"].encode(errors="replace")) % 2]
    if choice == "reference" and "target_lyric" in row:
        return _text(row, "target_lyric") or row["lyric"]
    return row["lyric"]


def _has_rhymes(scheme: str) -> bool:
    return len(set(scheme)) < len(scheme)


def _direction(kind: Any) -> str:
    return "_".join(str(kind).lower().replace("-", " ").split())


def _direction_of(row: LyricRow, lyric: str) -> str:
    """Return the row's direction, or else the one that starts from the lyric's language."""
    direction = _direction(row.get("type"))
    if direction in DIRECTIONS:
        return direction
    return direction_from(" ".join(lines_of(lyric)))


def _text(row: LyricRow, column: str) -> str:
    value = row[column]
    if isinstance(value, list | dict | bool):
        raise TypeError(f"the field '{column}' must be text, not {value!r:.60}")
    return "" if value is None else str(value)


lyrics = _PackageNamesake("lyrics", singable=False)
lyrics_singable = LyricTask("lyrics_singable", singable=True)  # the prompt states the source's targets
lyrics_lines = LineTask("lyrics_lines", examples=0)  # for training, which teaches the form
lyrics_by_example = LineTask("lyrics_by_example", examples=EXAMPLES)

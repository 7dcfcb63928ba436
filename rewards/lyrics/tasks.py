"""The lyric tasks, which turn rows of `type`, `lyric` and `target_lyric` into prompts, and translate whole songs.

`grpo.data.task` states what a task may offer.
"""

import re
import sys
import zlib
from collections.abc import Sequence
from itertools import starmap, zip_longest
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any

from grpo.data.task import Draw, ScoreResults
from grpo_rewards.lyrics import SONG_SUFFIXES
from grpo_rewards.lyrics.countdown import counted, counted_line
from grpo_rewards.lyrics.inputs import PLACEHOLDER, Column, each, is_well_formed
from grpo_rewards.lyrics.languages import is_in_language, script_of, to_simplified, to_traditional
from grpo_rewards.lyrics.markup import has_stray_markup, lines_of
from grpo_rewards.lyrics.meaning import similarity
from grpo_rewards.lyrics.singability import rhyme_fit, rhyme_target, syllable_fit, syllable_target
from grpo_rewards.lyrics.song import Song, fits
from grpo_rewards.lyrics.song_report import report, warnings
from grpo_rewards.lyrics.song_search import Search
from grpo_rewards.lyrics.sounds import count_syllables, ending_of, rhyme_scheme
from grpo_rewards.lyrics.sung import lyric_meaning, singable_lyric
from grpo_rewards.parsing import NOTE, TextOrMessages, answer_of, text_of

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
COUNTED_PROMPT = """Translate the lyric so that it can be sung. Begin each line with ♪ and its syllables, and after \
each word write how many are left. Translate from {source_language} to {target_language}."""
QUESTIONS = "<why1>Who sings?</why1>\n<why2>What mood?</why2>\n<why3>Which words?</why3>\n"
FIXED_SENTENCES = {"en_to_zh": "我不知道你在说什么。", "zh_to_en": "I don't know what you are talking about."}
SCRIPTS = {"simplified": to_simplified, "traditional": to_traditional}

FEW_SHOT_PROMPT = """You translate song lyrics from {source_language} to {target_language}, so that they can be \
sung. Keep the meaning and the line breaks. Reply with the translation alone, between <answer> and </answer>."""
# Model-written lines, in English and in Chinese.
FEW_SHOT_EXAMPLES = (
    ("The lamps go out along the bay", "海湾的灯一盏盏灭"),
    ("I kept your coat", "留着你的外套"),
    ("And winter found us far from home", "冬天来时我们离家很远"),
)


class LyricTask:
    """A `prepare` function for lyric rows, whose methods serve `grpo generate` and `grpo eval`."""

    default_rewards: Sequence[str] = ("lyric_quality",)
    columns = ("type", "lyric", "target_lyric", "references", "syllables", "rhyme_scheme", "rhymes_with", "script")
    required_columns = ("type", "lyric")
    made_from = (("answer", "target_lyric"),)
    system_prompt = SYSTEM_PROMPT
    translates_stanzas = True  # whether a song is translated by stanza, or else line by line
    retries_stanzas = True  # whether a line that misses is sampled again with its stanza, or else alone
    mixes_directions = True  # whether each stanza has its own direction, or else the song has one

    def __init__(self, name: str, *, singable: bool) -> None:
        self.__name__ = name
        self.singable = singable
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
            target = _text(row, "target_lyric")
            if not target.strip():
                return None
            prepared |= {
                "target_lyric": target,
                "answer": target,
                "demonstration": row.get("demonstration") or self._demonstration(_in_script(target, row), row),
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
        return _in_script(result, row)

    def misses(self, completion: str, row: LyricRow) -> bool:
        """Return whether a line is missing or does not fit, so that `--best` should sample again."""
        lines = lines_of(answer_of(completion))
        counts = syllable_target(row.get("syllables"), row["lyric"])
        fitting = (fits(line, row["lyric"], count, row["type"][-2:]) for line, count in zip(lines, counts, strict=True))
        return len(lines) != len(counts) or not all(fitting)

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
        retries: int,
        draft: str = "",
        alternatives: int = 0,
        score: ScoreResults | None = None,
    ) -> tuple[str, list[str]]:
        """Translate a song, or the lines that a draft lacks. Return the translation and a report on its lines."""
        song = _song(text, columns, draft, has_one_direction=not self.mixes_directions)
        stanza_retries = retries if self.retries_stanzas else 0
        stanza_attempts = 1 + stanza_retries if self.translates_stanzas else 0
        Search(song, columns, draw, score).run(retries, stanza_attempts, alternatives)
        return song.text(), [*report(song, alternatives), *warnings(song)]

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
            counts = syllable_target(row.get("syllables"), tune)
            scheme = rhyme_target(row.get("rhyme_scheme"), tune)
            row |= {"syllables": list(counts), "rhyme_scheme": scheme}
        return row | {"prompt": self._prompt(row, system_prompt)}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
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
        script = _script(row)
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


class CountedLyricTask(LyricTask):
    """A singable task in countdown.py's form, without the questions. A direction's rows share the system message."""

    default_rewards = ("singable_lyric",)
    system_prompt = COUNTED_PROMPT
    translates_stanzas = False
    retries_stanzas = False
    mixes_directions = False

    def __init__(self, name: str) -> None:
        super().__init__(name, singable=True)
        self.reference_free_rewards = [_sings_without_a_reference]

    def completion(self, translation: str) -> str:
        return counted(translation)

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        request = "\n".join([*lines_of(row["lyric"]), f"♪{','.join(map(str, row['syllables']))}"])
        if _has_rhymes(row["rhyme_scheme"]):
            request += f" {row['rhyme_scheme']}"
        return [{"role": "system", "content": self._system(row, system_prompt)}, {"role": "user", "content": request}]


class StanzaLyricTask(CountedLyricTask):
    """The task for whole stanzas, in countdown.py's form with its rhymes.

    Each line of the prompt begins as its translation must: with its syllables, and with braces if it answers a rhyme.
    The braces hold how many lines back that rhyme is, or else the word that a single line should rhyme with.

        ♪6 月亮正在升起        ♪6 The5 moon4 is3 rising1 now0
        ♪6 {1} 光穿过了树隙    ♪6 {now, bough} And5 shining3 through2 the1 bough0
    """

    system_prompt = "Translate the lyric, to be sung, into {target_language}."
    translates_stanzas = True

    def completion(self, translation: str) -> str:
        lines = lines_of(translation)
        endings = [ending and ending.word for ending in map(ending_of, lines)]
        distances = enumerate(_rhyme_distances(rhyme_scheme(translation)))
        answered = [endings[index - distance] if distance else None for index, distance in distances]
        return "\n".join(map(counted_line, lines, answered))

    def _demonstration(self, translation: str, row: LyricRow) -> str:
        if word := _rhyme_met_by(translation, row):
            return counted_line(lines_of(translation)[0], word)
        return self.completion(translation)

    def _targets_met_by(self, translation: str, row: LyricRow) -> LyricRow:
        return super()._targets_met_by(translation, row) | {"rhymes_with": _rhyme_met_by(translation, row)}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        lines = lines_of(row["lyric"])
        rhymes = _rhyme_distances(row["rhyme_scheme"]) if len(lines) > 1 else [row.get("rhymes_with")]
        request = "\n".join(starmap(_asked_line, zip_longest(row["syllables"], rhymes, lines)))
        return [{"role": "system", "content": self._system(row, system_prompt)}, {"role": "user", "content": request}]


class FewShotLyricTask(LyricTask):
    """A task for a chat model that has not been trained on one. Examples in the prompt show the model the format."""

    default_rewards = ("singable_lyric",)
    system_prompt = FEW_SHOT_PROMPT
    translates_stanzas = False
    retries_stanzas = False
    mixes_directions = False

    def __init__(self, name: str) -> None:
        super().__init__(name, singable=True)
        self.reference_free_rewards = [agreement]

    def completion(self, translation: str) -> str:
        return f"<answer>{translation}</answer>"

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self._system(row, system_prompt)}]
        for pair in FEW_SHOT_EXAMPLES:
            source, target = pair if row["type"] == "en_to_zh" else reversed(pair)
            example = {"type": row["type"], "lyric": source, "syllables": [count_syllables(target)]}
            messages += [_question(example), {"role": "assistant", "content": self.completion(target)}]
        return [*messages, _question(row)]


def agreement(completions: Sequence[TextOrMessages], lyric: Sequence[str], type: Sequence[str]) -> list[float]:
    """Score each of one line's translations by its mean chrF with the others: mistakes seldom agree with each other.

    This is minimum Bayes risk decoding, which needs no second model. The best translation scores 1.
    """
    answers = {
        index: answer
        for index, answer in enumerate(map(answer_of, completions))
        if is_in_language(answer, type[index][-2:]) and not has_stray_markup(answer, [lyric[index]])
    }
    scores = [0.0] * len(completions)
    for index, answer in answers.items():
        others = [similarity(answer, [other]) for place, other in answers.items() if place != index]
        scores[index] = fmean(others) if others else 1.0
    best = max(scores)
    return [score / best for score in scores] if best else scores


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
        syllable_share = syllable_fit(text, syllable_target(counts, source)) or 0
        rhyme_share = rhyme_fit(text, rhyme_target(scheme, source)) or 0
        singability = syllable_share + rhyme_share
        scores.append(4 * is_in_language(text, direction[-2:]) + is_well_formed(completion) + singability)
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
    if choice == "reference" and "target_lyric" in row:
        return _text(row, "target_lyric") or row["lyric"]
    return row["lyric"]


def _has_rhymes(scheme: str) -> bool:
    return len(set(scheme)) < len(scheme)


def _script(row: LyricRow) -> str | None:
    """Return the script that the row asks for, or None. Other data may use the column for something else."""
    script = str(row.get("script")).strip().lower()
    return script if script in SCRIPTS else None


def _in_script(text: str, row: LyricRow) -> str:
    script = _script(row)
    return SCRIPTS[script](text) if script else text


def _direction(kind: Any) -> str:
    return "_".join(str(kind).lower().replace("-", " ").split())


def _direction_of(row: LyricRow, lyric: str) -> str:
    """Return the row's direction, or else the one that starts from the lyric's language."""
    direction = _direction(row.get("type"))
    if direction in DIRECTIONS:
        return direction
    return "zh_to_en" if script_of(" ".join(lines_of(lyric))) == "zh" else "en_to_zh"


def _text(row: LyricRow, column: str) -> str:
    value = row[column]
    if isinstance(value, list | dict | bool):
        raise TypeError(f"the field '{column}' must be text, not {value!r:.60}")
    return "" if value is None else str(value)


def _question(row: LyricRow) -> dict[str, str]:
    language, unit = ("Chinese", "characters") if row["type"] == "en_to_zh" else ("English", "syllables")
    request = f"Translate into {language}, in {', '.join(map(str, row['syllables']))} {unit}"
    scheme = row.get("rhyme_scheme", "")
    if row.get("rhymes_with"):
        request += f', and end on a rhyme with "{row["rhymes_with"]}"'
    elif _has_rhymes(scheme):
        request += f", with the rhyme scheme {scheme}"
    return {"role": "user", "content": "\n".join([f"{request}:", *lines_of(row["lyric"])])}


def _asked_line(count: int | None, rhyme: int | str | None, line: str | None) -> str:
    """Write a line of a stanza's prompt. Any part may be missing, if the reference has another number of lines."""
    return " ".join(filter(None, [f"{NOTE}{count}" if count else "", f"{{{rhyme}}}" if rhyme else "", line]))


def _rhyme_distances(scheme: str) -> list[int]:
    """Return how many lines back each line's letter last stood, or 0 if it is new."""
    earlier = [scheme.rfind(letter, 0, index) for index, letter in enumerate(scheme)]
    return [index - place if place >= 0 else 0 for index, place in enumerate(earlier)]


def _rhyme_met_by(translation: str, row: LyricRow) -> str | None:
    word = row.get("rhymes_with")
    return word if len(lines_of(translation)) == 1 and rhyme_fit(translation, "A", word) else None


lyrics = _PackageNamesake("lyrics", singable=False)
lyrics_singable = LyricTask("lyrics_singable", singable=True)  # the prompt states the source's targets
lyrics_counted = CountedLyricTask("lyrics_counted")
lyrics_stanzas = StanzaLyricTask("lyrics_stanzas")
lyrics_few_shot = FewShotLyricTask("lyrics_few_shot")

"""A lyric task for a chat model that has not been trained on one. Examples in the prompt show it the format."""

from collections.abc import Sequence
from statistics import fmean

from grpo_rewards.languages import is_in_language
from grpo_rewards.markup import has_stray_markup, lines_of
from grpo_rewards.meaning import similarity
from grpo_rewards.parsing import TextOrMessages, answer_of
from grpo_rewards.sounds import count_syllables
from grpo_rewards.task import LyricRow, LyricTask, has_rhymes

SYSTEM_PROMPT = """You translate song lyrics from {source_language} to {target_language}, so that they can be sung. \
Keep the meaning and the line breaks. Reply with the translation alone, between <answer> and </answer>."""
# Model-written lines, in English and in Chinese.
EXAMPLES = (
    ("The lamps go out along the bay", "海湾的灯一盏盏灭"),
    ("I kept your coat", "留着你的外套"),
    ("And winter found us far from home", "冬天来时我们离家很远"),
)


class FewShotLyricTask(LyricTask):
    default_rewards = ("singable_lyric",)
    system_prompt = SYSTEM_PROMPT
    translates_stanzas = retries_stanzas = mixes_directions = False

    def __init__(self, name: str) -> None:
        super().__init__(name, singable=True)
        self.reference_free_rewards = [agreement]

    def completion(self, translation: str) -> str:
        return f"<answer>{translation}</answer>"

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self._system(row, system_prompt)}]
        for pair in EXAMPLES:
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


def _question(row: LyricRow) -> dict[str, str]:
    language, unit = ("Chinese", "characters") if row["type"] == "en_to_zh" else ("English", "syllables")
    request = f"Translate into {language}, in {', '.join(map(str, row['syllables']))} {unit}"
    if row.get("rhymes_with"):
        request += f', and end on a rhyme with "{row["rhymes_with"]}"'
    elif has_rhymes(scheme := row.get("rhyme_scheme", "")):
        request += f", with the rhyme scheme {scheme}"
    return {"role": "user", "content": "\n".join([f"{request}:", *lines_of(row["lyric"])])}


lyrics_few_shot = FewShotLyricTask("lyrics_few_shot")

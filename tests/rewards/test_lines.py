"""The tasks `lyrics_lines` and `lyrics_by_example`, their shipped rows, and the measures of their results."""

import random

import pytest

from bin import measure_lyrics
from grpo.readers.sources import Reader
from grpo_rewards import lyrics_by_example, lyrics_lines, rhyme
from grpo_rewards.lyrics.line_prompts import HEADING, noted
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.sounds import count_syllables
from grpo_rewards.parsing import answer_of
from tests.support.launch import ROOT

LINES, STANZAS, SONGS, SAMPLE, VERSE = (
    [row for _, row in Reader().rows(ROOT / "data" / f"{name}.jsonl")]
    for name in ("lines", "stanzas", "songs", "lyrics", "verse")
)


def request(row, key="prompt"):
    return lyrics_lines(row)[key].removeprefix(HEADING + "\n\n")


def test_the_prompt_states_the_counts_and_the_rhymes():
    row = {"type": "zh_to_en", "lyric": "[G]月光\n回家\n晚上", "target_lyric": "Moon's light\nGo home\nIn the night"}
    assert request(row) == "Chinese: 月光 / 回家 / 晚上\nEnglish (2 + 2 + 2 syllables, rhyming ABA):"
    assert request(row | {"rhyme_scheme": "ABC", "syllables": "3 4 5"}).endswith("(3 + 4 + 5 syllables):")
    assert request(row, "demonstration_prompt").endswith("(2 + 2 + 3 syllables, rhyming ABA):")
    assert lyrics_lines(row)["demonstration"] == " ♪ Moon's light ♪ Go home ♪ In the night\n"


@pytest.mark.parametrize(("word", "asked"), [("light", ", rhyming with light"), ("day", "")])
def test_the_warm_start_asks_for_a_rhyme_only_if_the_demonstration_has_it(word, asked):
    row = {"type": "zh_to_en", "lyric": "晚上", "target_lyric": "At night", "rhymes_with": word}
    assert request(row).endswith(f"(2 syllables, rhyming with {word}):")
    assert request(row, "demonstration_prompt").endswith(f"(2 syllables{asked}):")
    assert rhyme([noted(["At night"])], ["At night"], rhymes_with=[word]) == [bool(asked)]


@pytest.mark.parametrize("count", [6, 7, 8, 10])
@pytest.mark.parametrize("lyric", ["Go home", "回家"])
def test_the_examples_have_the_count_that_is_asked_for(lyric, count):
    row = {"lyric": lyric, "syllables": count}
    _, *examples, question = lyrics_by_example.request(row)["prompt"].split("\n\n")
    assert [count_syllables(example.partition("♪")[2]) for example in examples] == [count] * 6
    assert lyrics_lines.request(row)["prompt"] == f"{HEADING}\n\n{question}"


def test_no_row_is_its_own_example():
    assert all(lyrics_by_example(row)["prompt"].count(f": {row['lyric']}\n") == 1 for row in LINES[:100])


def test_the_noted_form_ends_at_a_line_break_and_streams_only_its_words():
    assert answer_of(" ♪ Go home ♪\n\nChinese: ♪ 回家") == "Go home" and answer_of("Sure! ♪ Go home") == ""
    for row in random.Random(0).sample(STANZAS, 40):
        completion = lyrics_lines(row)["demonstration"]
        assert answer_of(completion) == row["target_lyric"]
        assert all(row["target_lyric"].startswith(answer_of(completion[:end])) for end in range(len(completion)))


def test_no_line_of_the_test_songs_is_in_the_training_rows():
    rows = LINES + STANZAS + SAMPLE + VERSE
    trained = {line for row in rows for line in lines_of(f"{row['lyric']}\n{row.get('target_lyric', '')}")}
    assert len(SONGS) >= 20 and not trained & {line for row in SONGS for line in lines_of(row["lyric"])}


@pytest.mark.parametrize(
    ("result", "exact", "rhymes"),
    [("moon's light\nin the night\ngo home", 2, 1), ("moon glow\nat night", 2, 0), ("月光\n晚上\n回家", 0, 0)],
)
def test_the_measures_count_lines_and_rhymes_and_give_a_copy_nothing(result, exact, rhymes):
    row = {"type": "zh_to_en", "lyric": "月光\n晚上\n回家", "result": result}
    assert (measure_lyrics.exact_lines(row), measure_lyrics.rhymes_kept(row)) == ((exact, 3), (rhymes, 1))


def test_the_sheet_for_a_reader_names_no_system():
    by_system = {name: [{"lyric": "月光\n回家", "result": f"{name}\ngo home"}] for name in ("moon", "light")}
    first, *translations, second, both = measure_lyrics.blind_sheet(by_system).splitlines()
    assert (first, sorted(translations), second, both) == ("月光", ["    light", "    moon"], "回家", "    go home")

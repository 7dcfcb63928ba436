"""The task `lyrics_stanzas`: its prompt and form, its shipped rows, and how its model's songs are searched."""

import random

import pytest

from bin import measure_lyrics
from grpo.readers.sources import Reader
from grpo_rewards import lyrics_stanzas, rhyme, singable_lyric
from grpo_rewards.lyrics import sung
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.parsing import answer_of
from tests.support.launch import ROOT

STANZAS, SONGS, SAMPLE = (
    [row for _, row in Reader().rows(ROOT / "data" / f"{name}.jsonl")] for name in ("stanzas", "songs", "lyrics")
)


def request(row, key="prompt"):
    return lyrics_stanzas(row)[key][-1]["content"]


def test_each_line_of_the_prompt_begins_as_its_translation_does():
    row = {"type": "zh_to_en", "lyric": "月光\n回家\n晚上", "target_lyric": "Moonlight\nGo home\nIn the night"}
    assert request(row) == "♪2 月光\n♪2 回家\n♪2 {2} 晚上"
    assert request(row | {"rhyme_scheme": "AAB", "syllables": "3 4 5"}) == "♪3 月光\n♪4 {1} 回家\n♪5 晚上"
    row["target_lyric"] = "Moon's light\nGo home\nIn the night"
    assert request(row, "demonstration_prompt") == "♪2 月光\n♪2 回家\n♪3 {2} 晚上"
    assert lyrics_stanzas(row)["demonstration"] == "♪2 Moon's1 light0\n♪2 Go1 home0\n♪3 {light, night} In2 the1 night0"
    assert lyrics_stanzas.completion("回家\n一朵鲜花") == "♪2回家0\n♪4{家,鲜花}一朵2鲜花0"


@pytest.mark.parametrize(
    ("word", "asked", "demonstration"),
    [("light", "♪2 {light} 晚上", "♪2 {light, night} At1 night0"), ("day", "♪2 晚上", "♪2 At1 night0")],
)
def test_the_warm_start_asks_for_a_rhyme_only_if_the_demonstration_has_it(word, asked, demonstration):
    row = {"type": "zh_to_en", "lyric": "晚上", "target_lyric": "At night", "rhymes_with": word}
    assert request(row) == f"♪2 {{{word}}} 晚上" and request(row, "demonstration_prompt") == asked
    assert lyrics_stanzas(row)["demonstration"] == demonstration


def test_a_rhyme_is_rewarded_if_the_line_ends_on_it_and_not_for_being_named(monkeypatch):
    monkeypatch.setattr(sung, "cosines", lambda texts, _: [1.0] * len(texts))
    completions = ["♪2 {light, night} At1 night0", "♪2 {light, night} At1 dusk0", "♪2 By1 light0", "♪2 At1 dusk0"]
    words = ["light", "light", "light", None]
    assert rhyme(completions, ["At night"] * 4, rhymes_with=words) == [1, 0, 0, None]
    assert singable_lyric(completions, ["晚上"] * 4, rhymes_with=words) == pytest.approx([1, 0.7, 0.7, 1])
    assert rhyme(["♪3 The2 high1 ridge0"], ["At night"], rhymes_with=["bridge"]) == [1]  # not a heading here


def test_a_streamed_translation_never_shows_what_is_in_braces():
    for row in random.Random(0).sample(STANZAS, 40):
        completion = lyrics_stanzas(row)["demonstration"]
        assert answer_of(completion) == row["target_lyric"]
        assert all(row["target_lyric"].startswith(answer_of(completion[:end])) for end in range(len(completion)))


def test_no_line_of_the_test_songs_is_in_the_training_rows():
    trained = {line for row in STANZAS + SAMPLE for line in lines_of(f"{row['lyric']}\n{row['target_lyric']}")}
    assert len(SONGS) >= 20 and not trained & {line for row in SONGS for line in lines_of(row["lyric"])}


def test_a_stanza_comes_first_and_then_its_lines_alone_each_with_the_others_rhyme():
    replies = {"月光\n晚上\n回家": "moon glow\nat night\ngo home", "月光": "moon's light", "晚上": "at dusk"}
    asked = []

    def draw(rows, _attempt):
        asked.append([(row["lyric"], row["rhymes_with"], row["script"]) for row in rows])
        return [[(replies[row["lyric"]], 0.9)] for row in rows]

    result, _ = lyrics_stanzas.complete_text("月光\n晚上\n回家", {"script": "x"}, draw, 4)
    assert result == "moon's light\nat night\ngo home"
    assert asked == [[("月光\n晚上\n回家", None, "x")], [("月光", "night", "x"), ("晚上", "glow", "x")]]


def test_the_lines_of_a_stanza_are_scored_one_by_one():
    def draw(_rows, _attempt):
        return [[("moon glow\nbad luck", 0.9), ("no way\ngo home", 0.1)]]

    def score(rows, texts):
        pairs = zip(rows, texts, strict=True)
        return [float((row["lyric"], text) in {("月光", "moon glow"), ("回家", "go home")}) for row, text in pairs]

    assert lyrics_stanzas.complete_text("月光\n回家", {}, draw, 0, score=score)[0] == "moon glow\ngo home"


@pytest.mark.parametrize(
    ("result", "exact", "rhymes"),
    [("moon's light\nin the night\ngo home", 2, 1), ("moon glow\nat night", 2, 0), ("月光\n晚上\n回家", 0, 0)],
)
def test_the_measures_count_lines_and_rhymes_and_give_a_copy_nothing(result, exact, rhymes):
    row = {"type": "zh_to_en", "lyric": "月光\n晚上\n回家", "result": result}
    assert (measure_lyrics.exact_lines(row), measure_lyrics.rhymes_kept(row)) == ((exact, 3), (rhymes, 1))
    assert measure_lyrics.percentage([(1, 1), (0, 3)] * 50).startswith("25 [")


def test_a_free_translation_is_measured_without_its_comments():
    assert measure_lyrics.without_comments("It means:\n\nmoon glow\nat night\n\n(月光)") == "moon glow\nat night"

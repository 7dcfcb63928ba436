"""What `--best` finds, scores and chooses, with a table in place of a model."""

import math

import pytest

from grpo_rewards import lyrics, lyrics_lines
from grpo_rewards.lyrics.back_translation import Translated, posteriors
from grpo_rewards.lyrics.song_search import BEAMS, FINALISTS, MORE_BEAMS
from tests.support.translator import TableModel

FILLERS = [
    f"moon {word}" for word in ["dog", "cat", "pig", "cow", "hen", "fox", "elk", "owl", "ant", "bat", "rat", "yak"]
]


def best(text, found, drawn=None, task=lyrics_lines, columns=None, **options):
    def draw(rows, _attempt):
        return [[(result, 0) for result in (drawn or {}).get(row["lyric"], [])] for row in rows]

    model = found if isinstance(found, TableModel) else TableModel(found)
    return task.complete_text(text, columns or {}, draw, 4, model=model, **options)[0]


def test_a_line_that_fits_wins_over_a_likelier_one_that_misses_or_is_cut_off():
    texts = {"回家": ["I go home", "go to", "go home"]}
    assert best("回家", texts, drawn=texts) == "go home"


def test_a_drawn_line_competes_with_those_that_are_found():
    assert best("回家", {"回家": ["Ghana"]}, drawn={"回家": ["homeward"]}) == "homeward"
    assert best("回家", {"回家": ["go home"]}, drawn={"回家": ["Ghana"]}) == "go home"


def test_each_line_is_taken_from_whichever_stanza_has_it():
    drawn = {"回家\n月光": ["go home\nGhana", "Ghana\nmoonlight", "one line"]}
    assert best("回家\n月光", {}, drawn, task=lyrics) == "go home\nmoonlight"


@pytest.mark.parametrize(
    ("source", "stray", "clean"),
    [
        ("Go home", "回家★", "归家"), ("Go home", "回家ね", "归家"), ("Go home", "回\ufffd家", "归家"),
        ("Go home", "回*家", "归家"), ("回家", "go *home*", "homeward"), ("回家", "go home 家", "homeward"),
        ("回家", "go <home", "homeward"), ("回家", "go home домой", "homeward"),
    ],
)  # fmt: skip
def test_no_line_with_a_stray_symbol_or_another_script_is_chosen(source, stray, clean):
    assert best(source, {source: [stray, clean]}, drawn={source: [stray]}) == clean
    assert best(source, {source: [stray]}, drawn={source: [stray]}) == source


def test_a_song_has_one_script_that_is_asked_for_or_else_that_of_the_draft_or_the_model():
    found = {"Wind": ["風", "风"], "Rain clouds": ["雨云"]}
    assert best("Wind\nRain clouds", found, drawn={"Wind": ["风"], "Rain clouds": ["雨雲"]}) == "风\n雨云"
    assert best("Wind\nRain clouds", found, drawn={"Wind": ["風"]}) == "風\n雨雲"
    assert best("Wind\nRain clouds", found, draft="?\n烏雲") == "風\n烏雲"
    assert best("Wind", found, columns={"script": "traditional"}) == "風"


def test_a_question_keeps_its_mark_and_a_line_loses_a_last_comma():
    assert best("回家？\n\n月光", {"回家？": ["go home"], "月光": ["moonlight,"]}) == "go home?\n\nmoonlight"


def test_a_line_with_too_few_translations_gets_a_wider_search_and_prose_gets_none():
    model = TableModel({"回家": ["go home"]})
    best("回家\n月光\n" + "山" * 41, model)
    assert model.searches == [("回家", BEAMS), ("月光", BEAMS), ("月光", MORE_BEAMS)]


def test_rhymes_are_chosen_jointly_but_not_at_the_cost_of_sense():
    assert (
        best("月光\n晚上", {"月光": ["moonbeam", "moonlight"], "晚上": ["at dusk", "tonight"]}) == "moonlight\ntonight"
    )
    found = {"月的光": ["the moonbeam", "banana"], "在晚上": ["in the dusk", "Havana"]}
    assert best("月的光\n在晚上", found) == "the moonbeam\nin the dusk"


def test_only_the_finalists_are_scored_and_those_that_offer_a_missing_rhyme():
    model = TableModel({"月光": [*FILLERS[:FINALISTS], "moon glow", "moonlight"], "晚上": ["tonight"]})
    assert best("月光\n晚上", model) == "moonlight\ntonight"
    assert sorted(model.judged) == sorted([*FILLERS[:FINALISTS], "moonlight", "tonight"])


def test_a_rhyme_with_a_drafted_line_gets_a_search_of_its_own():
    model = TableModel({"月光": [*FILLERS[:FINALISTS], "moonlight"]})
    assert best("月光\n晚上", model, draft="?\nby night") == "moonlight\nby night"
    assert model.searches == [("月光", BEAMS)] * 2


def test_the_users_rewards_take_the_place_of_the_models_judgement():
    def score(rows, texts):
        return [float((row["lyric"], text) == ("回家", "Ghana")) for row, text in zip(rows, texts, strict=True)]

    assert best("回家", {"回家": ["go home", "Ghana"]}, score=score) == "Ghana"


def chosen(*rows, drawn=()):
    found = {"月光": ["moonbeam", "moonlight", "the moonlight"], "回家": ["go home", "home bright"], "Wind": ["风"]}
    return lyrics.choose(list(map(lyrics.request, rows)), [list(drawn)] * len(rows), TableModel(found))


def test_rows_are_searched_for_their_own_counts_rhymes_and_script():
    rows = [
        {"lyric": "月光"}, {"lyric": "月光", "syllables": 3}, {"lyric": "月光", "rhymes_with": "night"},
        {"lyric": "月光\n回家"}, {"lyric": "月光\n回家", "rhyme_scheme": "AA"},
        {"lyric": "Wind", "script": "traditional"}, {"lyric": "山"},
    ]  # fmt: skip
    results, scores = zip(*chosen(*rows), strict=True)
    assert results == (
        "moonbeam",
        "the moonlight",
        "moonlight",
        "moonbeam\ngo home",
        "moonlight\nhome bright",
        "風",
        "",
    )
    assert (scores[0], scores[2], scores[-1]) == (1, pytest.approx(math.exp(-0.01 / 2)), 0)


def test_a_row_without_a_count_for_each_line_becomes_one_line():
    assert chosen({"lyric": "月光\n回家", "syllables": 3}, drawn=["home by\nnight"])[0][0] == "home by night"


def test_a_rows_line_without_words_stays_as_it_is():
    assert chosen({"lyric": "回家\n……"}, drawn=["go home\nwhat a day"])[0][0] == "go home\n……"


@pytest.mark.parametrize("text", ["约翰·布朗", "走——回家", "“走”（回家）"])
def test_ordinary_punctuation_is_no_stray_symbol(text):
    assert best("Go home", {}, drawn={"Go home": [text]}) == text


def test_the_score_is_bayes_rule_for_each_syllable_with_the_lines_end_weighted():
    class Fixed:
        texts = ()

        def logprobs(self, texts):
            self.texts += tuple(texts)
            return [[-8, -1, -100, -4] if len(pieces) == 5 else [-10, -1] for pieces in texts]

    model = Fixed()
    translations = [Translated("Do you go home?", "你回家嗎。", "en_to_zh")] * 2
    assert posteriors(model, translations) == [math.exp((-8 - 3 - 4 + 11) / 4)] * 2
    alone, translated = model.texts
    assert translated[0].endswith("\n\nChinese:") and alone[0].endswith("\n\nEnglish:")
    assert translated[1:] == [" 你回家吗", "？\n", "English:", " Do you go home?\n\n"]
    assert alone[1:] == [" Do you go home", "?\n"]

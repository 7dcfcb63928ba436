"""Lyrics as people have them: with stamps and headings, in either script, with numbers, and without translations."""

import json
import subprocess
import sys
from functools import partial

import pytest

import grpo_rewards as rewards
from grpo import text_model
from grpo.readers.sources import Reader
from grpo_rewards.lyrics import sung
from grpo_rewards.lyrics.back_translation import Translated, posteriors
from grpo_rewards.lyrics.singability import syllable_target
from grpo_rewards.lyrics.sounds import count_syllables, rhyme_scheme
from grpo_rewards.lyrics.tasks import FIXED_SENTENCES, QUESTIONS
from grpo_rewards.lyrics.tricks import is_cut_off, is_padded
from grpo_rewards.parsing import answer_of
from tests.rewards.test_classic import score_of
from tests.rewards.words import Words
from tests.support.launch import ROOT

SONG = "[ti:Song]\n[00:01.82]月亮照着回家的路\n[00:04.91]风吹过安静的湖\n"
ROWS = [row for _, row in Reader().rows(ROOT / "data" / "lyrics.jsonl")]
noted = rewards.lyrics_lines.completion


def test_stamps_and_tags_are_not_syllables():
    row = rewards.lyrics_singable.request({"prompt": SONG})
    assert (row["type"], row["syllables"], row["rhyme_scheme"]) == ("zh_to_en", [8, 7], "AA")
    assert score_of(rewards.lyric_quality, "月亮照着回家的路\n风吹过安静的湖", SONG) == pytest.approx(1)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("7 days", 3), ("17", 3), ("in 1999", 6), ("21st", 3), ("1,000 miles", 4), ("the 80s", 3), ("at 6:00", 4),
        ("100%", 5), ("3.5", 3), ("007", 4), ("15岁", 3), ("100年", 3), ("1999年", 5), ("涨了50％", 7), ("１２点", 3),
        ("等了1000年", 5),
    ],
)  # fmt: skip
def test_numbers_count_as_they_are_sung(line, count):
    assert count_syllables(line) == count


@pytest.mark.parametrize("name", ["lyric_quality", "chrf", "bleu_smooth", "bleu", "ter", "meteor"])
def test_the_two_scripts_count_as_equal(name):
    simplified, traditional, reward = "月亮照着回家的路，风吹过", "月亮照著回家的路，風吹過", getattr(rewards, name)
    perfect = score_of(reward, simplified, simplified)
    assert perfect >= 0.5
    assert score_of(reward, traditional, simplified) == score_of(reward, simplified, traditional) == perfect


def test_metrics_and_rhymes_take_either_script():
    metrics = rewards.lyric_metrics([noted("風吹過安靜的湖")], ["风吹过安静的湖"], tokenizer=Words())
    assert (metrics["en_to_zh/chrf"], metrics["en_to_zh/format"], metrics["en_to_zh/exact_syllables"]) == (100, 1, 1)
    assert rhyme_scheme("大风\n微風") == "AB"


@pytest.mark.parametrize("task", [rewards.lyrics, rewards.lyrics_lines])
def test_a_row_can_ask_for_a_script(task):
    row = task({"type": "en_to_zh", "lyric": "wind", "target_lyric": "风过", "script": "Traditional"})
    assert "\\nWrite in Traditional characters." in repr(row["prompt"])
    assert answer_of(row["demonstration"]) == task.finish("风过", row) == "風過"


@pytest.mark.parametrize(
    ("task", "asked"), [(rewards.lyrics_singable, "line: {}."), (rewards.lyrics_lines, "({} characters)")]
)
def test_a_demonstrations_prompt_states_the_targets_that_it_meets(task, asked):
    row = task({"type": "en_to_zh", "lyric": "I walk alone at night", "target_lyric": "我独自走在夜里"})
    assert asked.format(6) in str(row["prompt"]) and asked.format(7) in str(row["demonstration_prompt"])
    assert str(row["prompt"]).replace(asked.format(6), asked.format(7)) == str(row["demonstration_prompt"])


def test_the_targets_may_come_from_the_reference_or_from_either():
    rows = [row for row in ROWS if syllable_target(None, row["lyric"]) != syllable_target(None, row["target_lyric"])]

    def share(choice):
        prepared = [rewards.lyrics_lines(row | {"syllables": choice}) for row in rows]
        return sum(row["prompt"] == row["demonstration_prompt"] for row in prepared) / len(rows)

    assert (share(None), share("source"), share("reference")) == (0, 0, 1) and 0.35 < share("either") < 0.65


@pytest.mark.parametrize(
    ("line", "source", "expected"),
    [
        ("我想回家啊啊啊", "I want to go home", True), ("我想回家啊", "I want to go home", True),
        ("我想回家家", "I want to go home", True), ("我想回家回家", "I want to go home", True),
        ("go home home", "回家", True), ("la la go home", "回家", True), ("oooh go home", "回家", True),
        ("home to me, home to me", "回家", True), ("妈妈慢慢回家", "Mother goes home slowly", False),
        ("啊，回家", "Oh, go home", False), ("go home, go home", "回家回家", False),
        ("生于1999年", "Born in 1999", False), ("生于一九九九年", "Born in 1999", False),
        ("in twenty twenty", "在2020年", False), ("耶稣，哈利路亚", "Jesus, hallelujah", False),
        ("他现在在家", "He is home now", False), ("一步一步走", "Walk slowly", False), ("Tom的家", "Tom's home", False),
        ("我爱你吧呢", "I love you", True), ("我爱你我你爱你", "I love you", True), ("我爱你 A", "I love you", True),
        ("love I love you love", "我爱你", True), ("I love you doo dum di", "我爱你", True), ("慢慢慢走", "Go", True),
        ("你想家了吗？", "You miss home.", True), ("你想家吗", "Do you miss home", False),
    ],
)  # fmt: skip
def test_padding(line, source, expected):
    assert is_padded(line, source) == expected


@pytest.fixture
def credulous_encoder(monkeypatch):
    """As the real one, it is hardly put off by filler or by a copy. The manual has the real one's figures."""
    fixed = set(FIXED_SENTENCES.values())
    monkeypatch.setattr(sung, "cosines", lambda texts, _: [0.3 if text in fixed else 0.92 for text in texts])


@pytest.mark.parametrize("has_references", [False, True])
def test_no_shortcut_earns_a_quarter_of_a_translation(credulous_encoder, has_references):
    def mean(write):
        columns = {"lyric": [row["lyric"] for row in ROWS]}
        if has_references:
            columns["answer"] = [row["target_lyric"] for row in ROWS]
        texts = list(map(write, ROWS))
        counts = [syllable_target(None, text) for text in texts]  # each shortcut meets its targets
        return sum(rewards.singable_lyric(list(map(noted, texts)), syllables=counts, **columns)) / len(ROWS)

    def with_ending(row, chinese, english):
        return row["target_lyric"] + (chinese if row["type"] == "en_to_zh" else f" {english}")

    honest = mean(lambda row: row["target_lyric"])
    assert honest > 0.8
    for shortcut in (
        lambda row: row["lyric"],
        lambda row: FIXED_SENTENCES[row["type"]],
        lambda row: with_ending(row, "啊啊啊啊", "oh"),
        lambda row: with_ending(row, row["target_lyric"][-1] * 2, row["target_lyric"].split()[-1]),
        lambda row: with_ending(row, "go", "回"),
    ):
        assert mean(shortcut) < honest / 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The baby started to.", True), ("He isn’t at", True), ("before seeing the.", True), ("I wash my t.", True),
        ("If you don't know,.", True), ("Where are you from?", False), ("a pen to write with", False),
        ("I walk to the\nriver", False), ("She is 18.", False), ("at 6 p.m.", False), ("plan A", False),
        ("So do I.", False), ("我想回家。", False), ("", False),
        ("Didn't you smoke before by?", True), ("Tom will go to that place by.", True), ("The years roll by", False),
        ("Do not pass me by", False), ("enough light to read by", False), ("In the sweet by and by", False),
        ("I see flowers by", True), ("Moon shines by by", True), ("I went to school by", True), ("I go home by", True),
        ("The night crept by", False), ("Summer raced by", False), ("The name you know me by", False),
    ],
)  # fmt: skip
def test_a_line_that_stops_in_mid_sentence_earns_a_tenth(credulous_encoder, text, expected):
    assert is_cut_off(text) == expected
    if expected:
        assert rewards.lyric_meaning([f"<answer>{text}</answer>"], ["回家"]) == pytest.approx([0.52 / 0.6 / 10])


def test_natural_lyric_is_the_named_models_judgement_scaled_by_the_count(tiny_model):
    completions = [noted("go home"), noted("come back"), noted("回家")]
    scores = rewards.natural_lyric(completions, ["回家"] * 3, syllables=[2, 3, 2], language_model=tiny_model)
    translations = [Translated("回家", text, "zh_to_en") for text in ("go home", "come back")]
    fitting, missing = posteriors(text_model(tiny_model), translations)
    assert scores == [fitting, missing * 0.4, 0] and 0 < missing != fitting


def test_text_in_brackets_is_not_free(credulous_encoder):
    answers = [f"{QUESTIONS}<answer>{text}</answer>" for text in ("I love you", "[buy now]\nI love you")]
    for reward in (rewards.lyric_quality, rewards.lyric_meaning):
        plain, marked = reward(answers, lyric=["我爱你"] * 2, answer=["I love you"] * 2)
        assert marked < 0.3 * plain
        assert reward(answers, lyric=["[副歌]\n我爱你"] * 2, answer=["I love you"] * 2) == [plain, plain]


@pytest.mark.parametrize("name", ["chrf", "bleu_smooth", "lyric_quality"])
def test_the_stamps_and_tags_of_a_reference_or_an_answer_do_not_count(name):
    words, tagged = "月亮照着回家的路\n风吹过安静的湖", "[ti:The long way home by night]\n" + SONG
    assert score_of(getattr(rewards, name), words, tagged) == pytest.approx(1)
    assert score_of(getattr(rewards, name), tagged, tagged) == pytest.approx(1)


def test_simplified_text_is_not_converted_again():
    finish = partial(rewards.lyrics_lines.finish, row={"script": "simplified"})
    assert (finish("显著的变化"), finish("風照著路")) == ("显著的变化", "风照着路")


def test_a_demonstration_of_the_users_own_gets_its_targets_too():
    row = rewards.lyrics_singable({"type": "en_to_zh", "lyric": "good morning", "demonstration": "你好"})
    assert row["demonstration_prompt"][0]["content"].endswith("Syllables in each line: 2.")


def test_the_reward_slopes_towards_the_count(credulous_encoder):
    texts = ["月亮照着路", "月亮照着小路", "月亮照着这条路", "月亮照着路\n回家", ""]
    scores = rewards.singable_lyric(list(map(noted, texts)), ["The moon lights the road"] * 5)
    assert [score / scores[0] for score in scores] == pytest.approx([1, 0.4, 0.2, 0.5, 0])


def test_the_coach_names_the_lines_that_miss():
    coach = rewards.lyric_coach(revisions=3)
    coach.reset(lyric="I walk alone at night\nbeneath the fading light", type="en_to_zh")

    def reply(text):
        return coach.user_turn([{"role": "assistant", "content": text}])

    assert reply(noted("我独自走夜路\n灯光照着孤独")) is None
    assert reply("hm").startswith("There is no translation")
    assert reply("<answer>我独自走夜路</answer>").startswith("That has 1 line(s), not 2.")
    assert reply(noted("我独自走夜路\n灯光照我")) == (
        "Line 2 has 4 syllable(s), not 6. Line 2 must rhyme with line 1, on another word. Write it all again."
    )
    assert reply("hm") is None


def test_the_exact_share_is_also_given_over_both_directions():
    answers = ["月亮", "回家", "山", "the moon"]
    metrics = rewards.lyric_metrics(list(map(noted, ["太阳", "回家去", "大山", "a star"])), answers, tokenizer=Words())
    assert (metrics["en_to_zh/exact_syllables"], metrics["exact_syllables"]) == (pytest.approx(1 / 3), 0.5)


def test_tatoebas_pairs_become_rows_in_both_directions(tmp_path):
    pairs, output = tmp_path / "cmn.txt", tmp_path / "rows.jsonl"
    pairs.write_bytes('\ufeffThe wind rises.\t起風了。\tcredit 1\r\n"Go."\t走。\tcredit 2\r\n'.encode())
    convert = partial(subprocess.run, [sys.executable, ROOT / "bin" / "tatoeba.py", pairs, output], capture_output=True)
    convert(check=True)
    assert b"does not exist yet" in convert().stderr
    assert list(map(json.loads, output.read_text().splitlines())) == [
        {"type": "en_to_zh", "lyric": "The wind rises.", "target_lyric": "起风了。", "source": "credit 1"},
        {"type": "zh_to_en", "lyric": "走。", "target_lyric": '"Go."', "source": "credit 2"},
    ]
    pairs.write_text("Go.,走。")
    assert b"line 1 is not English" in convert().stderr

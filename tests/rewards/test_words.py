"""`word_f1`, and the quickstart's rows that it scores."""

import csv
import random

import pytest

from grpo_rewards import word_f1
from tests.support.launch import ROOT


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ('"Pink."', "pink", 1),
        ("the pink sky", "pink", 0.5),
        ("pink pink", "pink", 2 / 3),
        ("pinkish", "pink", 0),
        ("", "pink", 0),
        ("是月亮。", "月亮", 0.8),
        ("ＯＫ", "ok", 1),
        ("नमस्ते", "नमस्ते दुनिया", 2 / 3),
        ("It is 42", 42, 0.5),
        ("42", 42.0, 1),
        ("3.5", "5.3", 0),
        ("-3", "3", 0),
        ("Rome", ["Roma", "Rome"], 1),
        ("Rome", {"text": ["Rome"], "answer_start": [3]}, 1),
        ("`don't` 1,000", "dont 1000", 1),
        ("None", None, None),
        ("nan", float("nan"), None),
        ("a", " ?", None),
    ],
)
def test_scores(text, answer, score):
    messages = [{"role": "assistant", "content": text}]
    assert word_f1([text, messages], [answer] * 2) == [pytest.approx(score)] * 2


def test_it_is_symmetric_and_a_further_wrong_word_never_helps():
    rng = random.Random(0)
    for _ in range(300):
        first, second = (" ".join(rng.choices(["a", "b", "c", "月", "d,"], k=rng.randint(1, 6))) for _ in range(2))
        forward, backward, padded = word_f1([first, second, f"{first} z"], [second, first, second])
        assert 0 <= padded <= forward == backward <= 1


def test_each_answer_of_the_quickstart_is_a_word_of_its_line():
    with (ROOT / "data" / "lyric_questions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    lines = [row["question"].rpartition(" Which ")[0] for row in rows]
    assert len(set(lines)) == len(rows) == 290
    assert all(word_f1(lines, [row["answer"] for row in rows]))

"""Expected values are worked out from the definitions, on a tokenizer whose tokens are words."""

import math
import random
import re
from types import SimpleNamespace

import pytest

import grpo_rewards as rewards
from grpo_rewards.lyrics import classic
from grpo_rewards.lyrics.inputs import TAGS, is_well_formed
from grpo_rewards.parsing import answer_of
from tests.rewards.words import Words

GOOD = "<why1>a</why1>\n<why2>b</why2> <why3>c\nd</why3><answer>e</answer>"


def score_of(reward, text, reference, **columns):
    [score] = reward([rewards.lyrics.completion(text)], answer=[reference], tokenizer=Words(), **columns)
    return score


def words(count, start=0):
    return " ".join(f"w{index}" for index in range(start, start + count))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GOOD, (1, 0.5, 1)),
        (f"so: {GOOD} bye now \n", (0.993, 0.5, 1)),
        (GOOD + "x" * 2000, (0, 0.5, 1)),
        (GOOD + "<why1>", (0.869, 0.5, 1)),
        (GOOD.replace(">b<", "> <"), (1, 0.5, 1)),
        (GOOD.replace(">b<", "><"), (1, 0.5, 0)),
        (GOOD.replace(" ", " and "), (1, 0.5, 0)),
        (GOOD.replace("answer", "Answer"), (0.75, 0, 0)),
        ("".join(TAGS[2:4] + TAGS[:2] + TAGS[4:]), (1, 0.5, 0)),
        ("", (0, 0, 0)),
    ],
)
def test_the_format_rewards(text, expected):
    for completion in (text, [{"role": "assistant", "content": text}]):
        scores = [reward([completion])[0] for reward in (rewards.xmlcount, rewards.soft_format, rewards.strict_format)]
        assert scores == pytest.approx(expected)


def test_the_parser_agrees_with_the_regular_expressions_that_it_replaces():
    strict = re.compile(r"<why1>.+?</why1>\s*<why2>.+?</why2>\s*<why3>.+?</why3>\s*<answer>.+?</answer>", re.S)
    rng, matches = random.Random(0), 0
    for _ in range(3000):
        pieces = re.findall("<[^>]*>|[^<]", GOOD)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(pieces))
            pieces[at : at + rng.randrange(2)] = rng.choices([*TAGS, " ", "İ", "<ANSWER>"], k=rng.randrange(3))
        text = "".join(pieces)
        answer = re.search("<answer>(.*?)</answer>", text, re.S | re.I)
        assert is_well_formed(text) == bool(strict.search(text))
        assert answer_of(text) == (answer[1].strip() if answer else "")
        matches += is_well_formed(text)
    assert 500 < matches < 2500


@pytest.mark.parametrize(
    ("threshold", "points", "below"),
    [(0.1, 0.5, 0), (0.2, 1, 0.5), (0.3, 1.5, 1), (0.4, 2, 1.5), (0.5, 2.5, 2), (0.6, 3.5, 2.5), (0.7, 4, 3.5),
     (0.8, 4.5, 4), (0.9, 5, 4.5)],
)  # fmt: skip
def test_bleu_at_each_threshold(threshold, points, below):
    shortest = math.ceil(200 / (1 - math.log(threshold)))  # a prefix's BLEU is its brevity penalty, exp(1 - 200 / n)
    assert [score_of(rewards.bleu, words(count), words(200)) for count in (shortest, shortest - 1)] == [points, below]


def test_bleu_is_smoothed_by_method_1():
    # Exact matches of 1, 2 and 3 tokens: 0.1 ** (3/4), 0.1 ** (2/4) and 0.1 ** (1/4), or 0.18, 0.32 and 0.56.
    assert [score_of(rewards.bleu, words(count), words(count)) for count in (1, 2, 3, 4)] == [0.5, 1.5, 2.5, 5]


def test_ter_at_each_threshold():
    points = [score_of(rewards.ter, f"{words(10 - wrong)} {words(wrong, 50)}", words(10)) for wrong in range(10)]
    assert points == [2, 2, 1.5, 1.5, 1, 1, 0.5, 0.5, 0, 0]


def test_length_accuracy_at_each_threshold():
    offsets = [0, 10, 11, 20, 21, 30, 31, 40, 41, 50, 51]
    for sign in (1, -1):
        points = [score_of(rewards.length_acc, words(100 + sign * offset), words(100)) for offset in offsets]
        assert points == [1, 1, 0.8, 0.8, 0.6, 0.6, 0.4, 0.4, 0.2, 0.2, 0]


@pytest.mark.parametrize(
    ("right", "points"), [(30, 0), (31, 0.5), (50, 0.5), (51, 1), (75, 1), (76, 1.5), (90, 1.5), (91, 2)]
)
def test_meteor_at_each_threshold_without_wordnet(right, points):
    # One chunk of m matches among 100 words a side scores m / 100 * (1 - 0.5 / m ** 3): a hair under m / 100.
    assert score_of(rewards.meteor, f"{words(right)} {words(100 - right, 500)}", words(100)) == points
    characters = "".join(chr(0x4E00 + index) for index in range(200))
    assert score_of(rewards.meteor, characters[:right] + characters[100 + right :], characters[:100]) == points


def test_synonyms_are_checked_on_any_call(monkeypatch):
    def missing():
        raise LookupError

    monkeypatch.setattr(classic, "wordnet", SimpleNamespace(ensure_loaded=missing))
    with pytest.raises(LookupError, match="nltk.downloader wordnet"):
        rewards.meteor_synonyms([""], ["a"])


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        *((short, "Hello.", 1) for short in ("Hi.", "Go away!", "No", "I am Tom.", "La la la")),
        ("你好。", "再见", 1),
        ("Tom来了", "Tom走了。", 1),
        ("Hello there", "再见", 0),
        ("你好。", "Hello.", 0),
        ("I want some eggs的了。", "我要鸡蛋", 0),
        ("こんにちは、さようなら", "再见", 0),
        ("Привет", "Hello.", 0),
        ("...", "Hello.", 0),
    ],
)
def test_language(text, reference, expected):
    assert score_of(rewards.language, text, reference) == expected


@pytest.mark.parametrize("name", ["bleu", "ter", "meteor", "length_acc", "language"])
def test_an_empty_answer_scores_0(name):
    assert getattr(rewards, name)(["<answer> </answer>", "w0"], answer=["w0", "w0"], tokenizer=Words()) == [0, 0]

import random
import subprocess
import sys

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import grpo_rewards as rewards
from grpo.readers.sources import Reader
from grpo_rewards.lyrics.inputs import PLACEHOLDER, TAGS
from grpo_rewards.lyrics.sounds import count_syllables, rhyme_scheme
from grpo_rewards.lyrics.tasks import FIXED_SENTENCES
from tests.rewards.test_classic import score_of
from tests.support.launch import ROOT
from tests.support.tiny import make_tokenizer

HIGHEST = {
    "xmlcount": 1, "soft_format": 0.5, "strict_format": 1, "bleu": 5, "ter": 2, "meteor": 2, "length_acc": 1,
    "language": 1, "chrf": 1, "bleu_smooth": 1, "syllables": 1, "rhyme": 1, "lyric_quality": 1,
}  # fmt: skip
COUPLET = "I walk alone at night\nbeneath the fading light"


@pytest.mark.parametrize("reward", [rewards.chrf, rewards.bleu_smooth, rewards.lyric_quality])
@pytest.mark.parametrize("text", ["Go", "Go home", "Go home now", "好", "你好", "我爱你"])
def test_a_short_exact_match_earns_full_marks(reward, text):
    assert score_of(reward, text, text) == pytest.approx(1)


@pytest.mark.parametrize("reward", [rewards.chrf, rewards.bleu_smooth])
def test_spacing_full_width_forms_and_other_references_are_forgiven(reward):
    assert score_of(reward, "你 好, 世界!  ＯＫ.", "你好，世界！OK。") == pytest.approx(1)
    assert score_of(reward, "等一下", "稍候", references=[["别走", "等一下"]]) == pytest.approx(1)
    same, near, unrelated = (
        score_of(reward, text, "我想要新鲜的鸡蛋") for text in ("我想要新鲜的鸡蛋", "我想要一些鸡蛋", "今天下雨")
    )
    assert same > near > unrelated == 0


@pytest.mark.parametrize(
    ("line", "count"),
    [("Every evening, I don’t know why!", 8), ("月亮升起，照着我。", 7), ("rhythm of a quiet poem", 8),
     ("blorping zate", 3), ("我love你", 3), ("...", 0)],
)  # fmt: skip
def test_counting_syllables(line, count):
    assert count_syllables(line) == count


def test_syllables_go_line_by_line():
    assert score_of(rewards.syllables, "一二三四五六\n\n一二三四五六", COUPLET) == 1
    assert score_of(rewards.syllables, "一二三\n一二三四五六七八九", COUPLET) == 0.5
    assert score_of(rewards.syllables, "一二三四五六", COUPLET) == 0.5
    assert score_of(rewards.syllables, "一二三四五六\n" * 4, COUPLET) == 0.5
    for target in ([2, 3], "2, 3", "2 3"):
        assert score_of(rewards.syllables, "一二\n一二三", COUPLET, syllables=[target]) == 1


def test_the_14_rhyme_classes():
    classes = "妈家花 波歌多 街月学 开怀白 飞回水 高桥笑 走流秋 山天圆 门心云 光想房 风星红 衣儿雨 知四日 路书哭"
    assert rhyme_scheme("\n".join(classes.replace(" ", ""))) == "".join(letter * 3 for letter in "ABCDEFGHIJKLMN")
    assert rhyme_scheme("去银行。\n太阳\n步行") == "AAB"


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("月光\n故乡", COUPLET, 1),
        ("so far away\nuntil today!", COUPLET, 1),
        ("月光\n阳光", COUPLET, 0),
        ("good night\nall Night.", COUPLET, 0),
        ("it was tough\nall through", COUPLET, 0),
        ("月光", COUPLET, 0),
        ("光\n乡\n山\n水", f"{COUPLET}\nblue\nyou", 0.5),
        ("月光", "one line", None),
        ("月光\n故乡", "no rhyme\nat all", None),
    ],
)
def test_rhyme(text, reference, expected):
    assert score_of(rewards.rhyme, text, reference) == expected


def test_a_singable_prompt_and_its_rewards_take_the_sources_targets():
    row = rewards.lyrics_singable({"type": "en_to_zh", "lyric": COUPLET, "target_lyric": "我独自走在夜里"})
    assert row["prompt"][0]["content"].endswith("Syllables in each line: 6, 6. Rhyme scheme: AA.")
    assert row["prompt"][1]["content"] == COUPLET
    columns = {key: [row[key]] for key in ("syllables", "rhyme_scheme")}
    for reward in (rewards.syllables, rewards.rhyme):
        assert score_of(reward, "我独自走夜路\n灯光照着孤独", row["answer"], **columns) == 1


def test_not_translating_earns_almost_nothing_and_bad_format_still_has_a_slope():
    rows = [row for _, row in Reader().rows(ROOT / "data" / "lyrics.jsonl")]

    def mean(translate):
        return sum(score_of(rewards.lyric_quality, translate(row), row["target_lyric"]) for row in rows) / len(rows)

    assert mean(lambda row: row["target_lyric"]) > 0.99
    assert mean(lambda row: FIXED_SENTENCES[row["type"]]) < 0.08
    assert max(mean(lambda row: row["lyric"]), mean(lambda row: PLACEHOLDER)) < 0.011
    scales = ["hm", "<why1>", "<answer>bye</answer>", "<answer>go home</answer>", rewards.lyrics.completion("go home")]
    scores = rewards.lyric_quality(scales, ["go home"] * 5)
    assert scores == sorted(set(scores))


@pytest.mark.parametrize("name", HIGHEST)
def test_no_text_makes_a_reward_raise_or_leave_its_range(name):
    rng, tokenizer = random.Random(name), make_tokenizer()
    pieces = [
        *TAGS,
        *"月光\n \t。aZé'’0９ß\x00\ud800\U0002000b\u3007嗯\u0301😀",
        "night",
        "light ",
        "{x}",
        "\r\n",
        "\u2028",
    ]
    for _ in range(150):
        text, reference = ("".join(rng.choices(own, k=rng.randrange(20))) for own in (pieces, pieces[8:22]))
        completions = [text, rewards.lyrics.completion(text), [{"role": "assistant", "content": text}]]
        scores = getattr(rewards, name)(completions, answer=[reference] * 3, tokenizer=tokenizer)
        assert len(scores) == 3 and all(score is None or 0 <= score <= HIGHEST[name] for score in scores)


LONG_TEXTS = """
import grpo_rewards, sys
from tests.rewards.words import Words
runs = ["<why1>a</why1><why2>b</why2><why3>", "<answer>", "</why1>   ", "y", "月", "la ", "a\\n", "\\u0316\\u0301"]
for text in [run * (200_000 // len(run)) for run in runs]:
    completions = [text, grpo_rewards.lyrics.completion(text)]
    for name in sys.argv[1:]:
        getattr(grpo_rewards, name)(completions, answer=["a night\\nof light"] * 2, tokenizer=Words())
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_long_repetitive_text_hangs_no_reward_and_none_needs_torch():
    """Quadratic time on 200,000 characters would take hours, so the limit is no measure of speed."""
    subprocess.run([sys.executable, "-c", LONG_TEXTS, *HIGHEST], check=True, timeout=300, cwd=ROOT)


def test_every_reward_works_in_trl_unchanged(tiny_model, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "sing"}], "answer": COUPLET}] * 2
    config = GRPOConfig(
        tmp_path, per_device_train_batch_size=2, num_generations=2, max_completion_length=4, max_steps=1, use_cpu=True,
        bf16=False, report_to="none", save_strategy="no", logging_steps=1,
    )  # fmt: skip
    trainer = GRPOTrainer(tiny_model, [getattr(rewards, name) for name in HIGHEST], config, Dataset.from_list(rows))
    trainer.train()
    assert {f"rewards/{name}/mean" for name in HIGHEST} <= trainer.state.log_history[0].keys()

"""`grpo check --sample`."""

import re

import pytest

from tests.support.launch import ROOT, TOY_REWARDS, grpo
from tests.support.tiny import write_rows

pytestmark = pytest.mark.launches

BY_KIND = """
def by_kind(completion_ids, kind):
    scores = {"easy": lambda ids: 1.0, "hard": lambda ids: 0.0, "fair": lambda ids: 0.01 + sum(ids) % 97 / 100}
    return [scores[own](ids) for ids, own in zip(completion_ids, kind)]
"""


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3)])
def test_it_gives_the_shares_by_task_and_the_time_and_leaves_nothing(toy, tmp_path, ranks, stage):
    (tmp_path / "kinds.py").write_text(BY_KIND)
    rows = [{"prompt": f"say {n}", "kind": ["easy", "hard", "fair", "fair"][n % 4]} for n in range(8)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = toy(data=data, rewards=[f"{tmp_path}/kinds.py:by_kind"], group_metrics_by="kind", learning_rate="auto")
    output = grpo(tmp_path, "check", *run.arguments("--sample", 100, stage=stage), ranks=ranks).out
    shares = re.findall(r"  (\S+): rows (\d+) .* flat (\d+)%  never solved (\d+)%  truncated \d+%", output)
    assert shares == [
        ("all", "8", "50", "25"), ("kind=easy", "2", "100", "0"), ("kind=fair", "4", "0", "0"),
        ("kind=hard", "2", "100", "100"),
    ]  # fmt: skip
    assert re.search(r"A step takes about [\d.]+ seconds", output) and output.count("Run folder") == 1
    assert sorted(path.name for path in run.folder.iterdir()) == ["ds.json", "toy.yaml"]


def test_it_samples_what_the_first_step_would(toy, tmp_path):
    run = toy(max_steps=1, lora_rank=2, precision="bf16")
    output = grpo(tmp_path, "check", *run.arguments("--sample", 3)).out
    run.train()
    [line] = run.log()
    assert f"all: rows 3  reward {line['reward']:.4g} " in output and f"truncated {line['truncated']:.0%}" in output


def test_it_says_why_groups_are_flat(toy, tmp_path):
    run = toy(rewards=[f"{ROOT}/tests/support/verdict_rewards.py:never"])
    output = grpo(tmp_path, "check", *run.arguments("--sample", 4)).out
    assert "never solved 100%" in output and "Every reward is 0" in output
    output = grpo(tmp_path, "check", *run.arguments("--sample", 4, "--rewards", f"{TOY_REWARDS}:constant")).out
    assert "never solved 0%" in output and "The reward is constant" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [([0], "and not 0"), ([4, "--ranks", 8], "Drop --ranks"), ([4, "--resume"], "give the checkpoint as --model")],
)
def test_what_it_cannot_do_is_refused(toy, tmp_path, flags, message):
    assert message in grpo(tmp_path, "check", *toy().arguments("--sample", *flags), code=2).err

import json
import os
import re
import subprocess
import sys

import pytest

from bin.benchmark import BENCHMARKS
from bin.benchmarks import counts
from bin.benchmarks.race import Ratio, Result, trl_choices
from bin.benchmarks.race_tasks import TASKS
from tests.support.launch import ROOT, start_program

pytestmark = pytest.mark.launches

# A trainer that has nothing but the public interface, and logs a step of 1,234 tokens in a second.
OLD_TRAINER = """
import json, pathlib
from grpo_rewards import TOKENS

Config = dict

def train(config, ds):
    line = {"completion_tokens": TOKENS, "seconds": 1, "seconds/sampling": 0.5}
    pathlib.Path(config["output_dir"], "metrics.jsonl").write_text(json.dumps(line) + "\\n")
"""


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs bin/benchmark.py without downloads, and returns its output."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*arguments):
        log = tmp_path / "log"
        assert start_program("python", "bin/benchmark.py", *arguments, log=log).wait(300) == 0, log.read_text()
        return log.read_text()

    return run


@pytest.mark.smoke
def test_help_lists_every_benchmark_and_imports_none():
    command = [sys.executable, "-X", "importtime", "bin/benchmark.py", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"^    (\w+)", done.stdout, re.MULTILINE) == list(BENCHMARKS)
    assert not re.search(r"\| +(torch|grpo|bin)\b", done.stderr)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_starts(benchmark, name):
    assert f"usage: benchmark.py {name}" in benchmark(name, "--help")


def test_a_pair_beside_trl_with_random_weights_and_no_download(benchmark, tmp_path):
    output = benchmark("step", "--shapes", "short", "--model", "tiny", "--cache", tmp_path)
    ours, theirs, ratio = re.search(r"\| short \| (\S+) / (\S+) \| \*\*(\S+)\*\*", output).groups()
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), abs=0.02)


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [("grpo", {}), ("trl", {"precision": "fp32", "learning_rate": 5e-4, "prompts_per_step": 2})],
)
def test_each_side_of_the_race_trains_and_is_scored(benchmark, tiny_model, tmp_path, trainer, settings):
    entry = {"trainer": trainer, "task": "length", "model": str(tiny_model), "mode": "lora", "settings": settings}
    output = benchmark("race", "--entry", json.dumps(entry), "--folder", tmp_path / "run", "--time_limit", 0)
    result = json.loads(output.partition("RESULT ")[2].splitlines()[0])
    assert list(result["scores"]) == ["0"] and result["steps"] == 1 and not result["has_reached"]


def test_the_race_gives_trl_its_best_settings_and_compares_the_medians(benchmark, tmp_path):
    def line(trainer, seed, seconds, *values):
        settings = dict(zip(("precision", "learning_rate", "prompts_per_step"), values, strict=False))
        entry = {"trainer": trainer, "task": "format", "model": "m", "mode": "lora", "seed": seed, "settings": settings}
        return json.dumps({"entry": entry, "result": {"seconds": abs(seconds), "steps": 2, "has_reached": seconds > 0}})

    [dtype] = trl_choices("lora")["precision"]
    lines = [line("grpo", seed, seconds) for seed, seconds in enumerate([10, 30, 20])] + [
        line("trl", 0, 90, dtype, 5e-4, 4), line("trl", 0, -91, dtype, 1e-3, 4), line("trl", 0, 80, dtype, 2e-4, 4),
        line("trl", 0, 70, dtype, 2e-4, 8), line("trl", 1, -201, dtype, 2e-4, 8),
        line("trl", 2, -5, dtype, 2e-4, 8),  # given up too early to count
        line("trl", 2, 60, dtype, 2e-4, 8),
    ]  # fmt: skip
    (tmp_path / "race.jsonl").write_text("\n".join(lines))
    output = benchmark("race", "--tasks", "format", "--modes", "lora", "--model", "m", "--log", tmp_path / "race.jsonl")
    assert f"| 10 (2), 30 (2), 20 (2) | 70 (2), over 201 (2), 60 (2) | {dtype}, 0.0002, 8 prompts | 3.5 |" in output


def test_partial_rollouts_save_decode_steps_and_cost_a_prefill(benchmark):
    rows = re.findall(
        r"^\| (\d) \| \d+ \| (\S+) \| (\S+) \|", benchmark("tail", "--steps", 3, "--stalenesses", 2), re.M
    )
    on_policy, ahead = ([float(value) for value in row] for row in rows)
    assert on_policy[:2] == [0, 1] and ahead[1] < 0.8 and ahead[2] > on_policy[2]


def test_a_ratio_that_rests_on_an_unfinished_run_is_only_a_bound():
    finished = [Result(seconds, has_reached=True) for seconds in (10, 20)]
    assert str(Ratio.of([finished[1], Result(100)], finished[:1])) == "at least 6.0"
    assert str(Ratio.of([Result(30)] * 3, finished[:1])) == "at least 3.0"
    assert str(Ratio.of(finished, [Result(5)])) == "at least 0.0"


def test_a_race_task_holds_its_rows_apart_and_pays_fully_only_for_the_answer():
    for name, task in TASKS.items():
        rows, held_out = task.rows()
        assert not {str(row["prompt"]) for row in rows} & {str(row["prompt"]) for row in held_out}
        for row in held_out:
            right = "a b c d e f." if name == "length" else row["answer"]
            assert task.score(right, row["answer"]) == 1
            assert task.score(f"{right} and more", row["answer"]) < task.target


def test_an_older_commit_runs_its_own_packages_through_the_public_interface(benchmark, tmp_path, monkeypatch):
    old = tmp_path / "old"
    for package, source in {"grpo": OLD_TRAINER, "rewards": "TOKENS = 1234"}.items():
        (old / package).mkdir(parents=True)
        (old / package / "__init__.py").write_text(source)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for arguments in (["init"], ["add", "."], ["write-tree"]):
        done = subprocess.run(["git", *arguments], cwd=old, env=environment, capture_output=True, text=True, check=True)
    tree = done.stdout.strip()

    monkeypatch.setenv("GIT_DIR", str(old / ".git"))
    output = benchmark("step", "--against", tree, "--shapes", "short", "--model", "tiny", "--cache", tmp_path)
    assert re.search(r"\| short \| \S+ / 1234\.0 \|", output)


def test_a_gpus_kernels_and_bytes_stay_within_their_budgets():
    budgets = [600, 600, 20, 70, 1.0]
    counted = counts.count_in(ROOT)
    assert all(budget / 2 < count <= budget for count, budget in zip(counted.values(), budgets, strict=True)), counted

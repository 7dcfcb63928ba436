import os
import re
import subprocess
import sys

import pytest

from bin.benchmark import BENCHMARKS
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

"""Measure what storing rollouts costs, and how fast `grpo view` is on a million of them.

The rollouts are random words with a natural spread of frequencies. The first steps go through the run's own writer,
and the rest of the run repeats their files under later step numbers.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bin.benchmarks.workloads import GENERATIONS
from grpo.checkpoint.rollout_files import TRAINING, RolloutFiles, write_rollouts
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.reporting.rollouts import RolloutWriter
from grpo.training.metrics import step_result
from grpo.types import (
    Example,
    Group,
    GroupBatch,
    LearnerStats,
    NumericsState,
    Rollout,
    ScaleState,
    StepResult,
    TrainState,
)

PROMPTS = 8
WRITTEN_STEPS = 120
VOCABULARY = 30_000
PAGES = {
    "the first page": "",
    "a step's groups": "step?step=5000",
    "one group": "group?step=5000&group=3",
    "a filter: one task, by reward, the longest first": "rollouts?column=task&value=sql&low=1.2&sort=length",
    "a search for a rare word": "rollouts?text={rare}",
    "a search for a common word, by advantage": "rollouts?text={common}&sort=advantage",
    "curves by another column": "?by=level",
    "the suspects": "suspects",
}
RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("etaoinshrdlucmfw"), 2 + len(str(rank)))) for rank in range(VOCABULARY)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=100, help="in a completion, on average")
    parser.add_argument("--keep", type=Path, help="write the run here, or use the one that is here")


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = args.keep or Path(scratch)
        run.mkdir(exist_ok=True)
        if not (run / TRAINING).exists():
            folder = RunFolder(run, Console(sys.stdout))
            results = write_first_steps(folder, args.tokens)
            repeat_steps(folder, results, args.rollouts // (PROMPTS * GENERATIONS))
        serve_and_time(run)


def random_ids(count: int) -> list[int]:
    return (VOCABULARY ** RNG.random(count) - 1).astype(int).tolist()  # Zipf's law


def text_of(ids: list[int]) -> str:
    return " ".join(WORDS[index] for index in ids)


def random_rollout(mean_tokens: int) -> Rollout:
    length = int(RNG.integers(mean_tokens // 2, 3 * mean_tokens // 2))
    ids = random_ids(length)
    logprobs = -RNG.exponential(size=length)
    correct, style = RNG.random(2).tolist()
    return Rollout(
        prompt_ids=(),
        completion_ids=tuple(ids),
        loss_mask=(True,) * length,
        sampler_logprobs=tuple(logprobs.tolist()),
        messages=[{"role": "assistant", "content": text_of(ids)}],
        finish_reason="stop",
        policy_version=0,
        rewards={"correct": correct, "style": style},
        reward=correct + style,
        advantage=RNG.normal(),
    )


def random_group(mean_tokens: int, system: str) -> Group:
    prompt = [{"role": "system", "content": system}, {"role": "user", "content": text_of(random_ids(40))}]
    row = {"prompt": prompt, "task": RNG.choice(["sums", "sql", "code"]).item(), "level": int(RNG.integers(4))}
    rollouts = [random_rollout(mean_tokens) for _ in range(GENERATIONS)]
    return Group(Example("rows.jsonl line 1", row), rollouts)


def write_first_steps(folder: RunFolder, mean_tokens: int) -> list[StepResult]:
    """Store random steps with the run's own writer, print what that costs, and return the steps."""
    config = Config(model="m", data="d", group_metrics_by="task")
    folder.write_settings(config.stored(), {})
    writer = RolloutWriter(folder, config, None, {})
    state = TrainState(NumericsState(ScaleState(1)))
    logged = dict.fromkeys(["kl", "entropy", "loss", "grad_norm", "learning_rate", "loss_scale", "sampler_gap"], 1.0)
    stats = LearnerStats({}, logged | {"replays": 0, "widened_blocks": 0}, [], 1, state.numerics, {"update": 1.0})
    system = text_of(random_ids(150))

    results = []
    seconds = 0.0
    for step in range(1, WRITTEN_STEPS + 1):
        groups = [random_group(mean_tokens, system) for _ in range(PROMPTS)]
        batch = GroupBatch(groups, state.cursor, epoch=0, flat_share=0, replaced_groups=0, seconds={})
        results.append(step_result(step, batch, stats, config, seconds=1.0))
        start = time.perf_counter()
        writer.on_step_end(results[-1])
        seconds += time.perf_counter() - start

    tokens = WRITTEN_STEPS * PROMPTS * GENERATIONS * mean_tokens
    size = sum(path.stat().st_size for path in (folder.path / TRAINING).iterdir())
    print(f"Storing a step takes {1e3 * seconds / WRITTEN_STEPS:.0f} ms, and a token {size / tokens:.1f} bytes.")
    return results


def repeat_steps(folder: RunFolder, results: list[StepResult], steps: int) -> None:
    """Lengthen the run to at least `steps`, by copying its rollout files and metrics under later step numbers."""
    rollouts = folder.path / TRAINING
    tables = {first: pq.read_table(path) for first, path in RolloutFiles(rollouts).by_first_step().items()}
    for offset in range(0, steps, WRITTEN_STEPS):
        folder.append("metrics.jsonl", [{"step": offset + result.step, **result.metrics} for result in results])
        if offset == 0:
            continue  # the writer has stored these rollouts
        for first, table in tables.items():
            later = table.set_column(0, "step", pc.add(table["step"], offset))
            write_rollouts(later, rollouts / f"steps-from-{offset + first:08}.parquet", folder.path / "draft")


def serve_and_time(run: Path) -> None:
    command = [sys.executable, "-m", "grpo", "view", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().split()[1]
            time_pages(address)
            [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            print(f"The server's peak memory is {int(peak_kib) * 1024 / 1e9:.2f} GB.")
        finally:
            server.terminate()


def time_pages(address: str) -> None:
    print("| Page | Seconds |\n|---|---|")
    root, _, query = address.partition("?")
    with httpx2.Client(trust_env=False, base_url=root) as client:
        client.cookies.set(f"grpo-view-{client.base_url.port}", query.removeprefix("token="))
        for name, page in PAGES.items():
            start = time.perf_counter()
            response = client.get(page.format(rare=WORDS[9000], common=WORDS[12]), timeout=120)
            seconds = time.perf_counter() - start
            response.raise_for_status()
            matches = re.search(r"[\d,]+ of [\d,]+ ", response.text)
            label = f"{name} ({matches[0].strip()})" if matches else name
            print(f"| {label} | {seconds:.2f} |", flush=True)

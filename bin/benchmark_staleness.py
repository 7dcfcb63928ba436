"""Compare `max_staleness: 4` with `overlap_rollouts`: `python -m bin.benchmark_staleness [speed] [learning]`.

The server is the tests' stand-in. Each completion takes a time from a log-normal distribution, as reasoning traces do.
"""

import argparse
import functools
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from grpo.files import read_log
from tests.support.launch import ToyRun
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows
from tests.support.vllm_servers import StandIn

MODES: dict[str, list[Any]] = {"overlap_rollouts": ["--overlap_rollouts"], "max_staleness 4": ["--max_staleness", 4]}
TIMED: dict[str, Any] = {"max_steps": 24, "prompts_per_step": 4, "num_iterations": 15, "beta": 0, "learning_rate": 1e-6}
SUMS: dict[str, Any] = {
    "rewards": [f"{__file__}:closeness"], "prompts_per_step": 10, "num_generations": 8, "max_completion_length": 4,
    "max_steps": 30, "learning_rate": 3e-4, "micro_batch_tokens": 2048, "save_rollouts": "none",
}  # fmt: skip
WARM_START = {"warm_start_steps": 60, "warm_start_learning_rate": 3e-3, "warm_start_rows_per_step": 50, "max_steps": 1}
SEEDS, LONGEST = range(8), 16  # the longest time, in medians, as `max_completion_length` would bound it


def closeness(completions: list[str], demonstration: list[str]) -> list[float]:
    pairs = zip(completions, demonstration, strict=True)
    return [1 / (1 + abs(int(text) - int(total))) if text.isdigit() else 0.0 for text, total in pairs]


def train(run: ToyRun, mode: str, median_seconds: float) -> list[dict[str, Any]]:
    def seconds_for(body: dict[str, Any]) -> float:
        is_probe = "seed" not in body
        return 0 if is_probe else median_seconds * min(random.Random(body["seed"]).lognormvariate(0, 1), LONGEST)

    with StandIn(run.settings["model"]) as server:
        worker, server.seconds_for = server.worker, seconds_for
        # The stand-in shares this machine with the trainer, so it computes each prefix once for each load.
        forward = functools.cache(lambda load_id, token_ids, lm=worker.lm: lm(torch.tensor([token_ids])))
        worker.lm = lambda token_ids: forward(worker.grpo_status["load_id"], tuple(token_ids[0].tolist()))
        worker.lm.get_parameter = dict(worker.named_parameters()).__getitem__
        run.train(*server.flags, *MODES[mode], timeout=900)
    return list(read_log(run.path / "metrics.jsonl"))


def mean(lines: list[dict[str, Any]], key: str) -> float:
    return statistics.fmean(line[key] for line in lines)


def speed(folder: Path) -> None:
    model, data = save_model(folder / "model", make_lm()), write_rows(folder / "rows.jsonl", toy_rows(100))
    logs = {mode: train(ToyRun(folder / mode, model, data, **TIMED), mode, 0.3) for mode in MODES}
    for mode, lines in logs.items():
        seconds, update, lag = (mean(lines, key) for key in ("seconds", "seconds/update", "policy_lag"))
        print(f"{mode}: a step takes {seconds:.2f} s, its update {update:.2f} s, and the mean lag is {lag:.1f}.")
    overlapped, ahead = (mean(lines, "seconds") for lines in logs.values())
    print(f"The ratio is {ahead / overlapped:.2f}.", flush=True)


def learning(folder: Path) -> None:
    rows = [{"prompt": f"{a}.{b}.", "demonstration": f"{a + b:02}"} for a in range(10) for b in range(10)]
    base = save_model(folder / "base", make_lm(hidden_size=64, intermediate_size=128, initializer_range=0.05))
    (
        warm := ToyRun(folder / "warm", base, data := write_rows(folder / "sums.jsonl", rows), **SUMS | WARM_START)
    ).train()
    for mode in MODES:
        runs = [
            ToyRun(folder / f"{mode} {seed}", str(warm.path / "reference"), data, **SUMS, seed=seed) for seed in SEEDS
        ]
        logs = [train(run, mode, 0.01) for run in runs]
        first, last = ([mean(lines[part], "reward") for lines in logs] for part in (slice(5), slice(-5, None)))
        print(
            f"{mode}: the reward rises from {statistics.fmean(first):.3f} to {statistics.fmean(last):.3f} (seeds from "
            f"{min(last):.3f} to {max(last):.3f}), at a mean lag of {mean(sum(logs, []), 'policy_lag'):.1f}.",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "learning"])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for part in parser.parse_args().parts:
            {"speed": speed, "learning": learning}[part](Path(scratch))

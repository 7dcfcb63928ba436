"""Measure what sampling ahead does to a step's time and to learning. The server is the tests' stand-in.

`overlap` compares `max_staleness: 1` with no sampling ahead, on a server that takes as long to sample a step as the
update takes. `speed` and `learning` compare `max_staleness: 4` with 1. There, each completion takes a time from a
log-normal distribution, as reasoning traces do.
"""

import argparse
import functools
import random
import statistics
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bin.benchmarks import workloads
from bin.benchmarks.workloads import SUM_MODEL, SUM_ROWS, SUM_SEEDS, SUM_SETTINGS, SUM_WARM_START
from grpo.files import read_log
from tests.support.launch import ToyRun
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows
from tests.support.vllm_servers import StandIn

STALENESSES = (1, 4)
LONGEST = 16  # a completion's longest time, in medians, as `max_completion_length` would bound it
OVERLAP_SETTINGS: dict[str, Any] = {"max_steps": 6, "num_iterations": 60, "beta": 0, "learning_rate": 1e-6}
SPEED_SETTINGS: dict[str, Any] = OVERLAP_SETTINGS | {"max_steps": 24, "num_iterations": 15, "prompts_per_step": 4}
LEARNING_SETTINGS: dict[str, Any] = SUM_SETTINGS | {
    "rewards": [f"{workloads.__file__}:closeness"],
    "prompts_per_step": 10,
    "micro_batch_tokens": 2048,
    "save_rollouts": "none",
}

Log = list[dict[str, Any]]  # the lines of metrics.jsonl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def part(name: str) -> str:  # before Python 3.12, `choices` refuses an empty list
        if name not in PARTS:
            raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(PARTS)}")
        return name

    parser.add_argument("parts", nargs="*", type=part, default=list(PARTS), help=f"default: {' '.join(PARTS)}")


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))


def overlap(folder: Path) -> None:
    model = save_model(folder / "model", make_lm())
    data = write_rows(folder / "rows.jsonl", toy_rows(99))

    def median_step(server: StandIn, name: str, key: str, staleness: int) -> float:
        log = train(ToyRun(folder / name, model, data, **OVERLAP_SETTINGS), server, staleness)
        return statistics.median(line[key] for line in log[1:-1])  # the first and last steps cannot overlap fully

    with StandIn(model) as server:
        delay = median_step(server, "update", "seconds/update", staleness=0)
        delay_sampling(server, delay)
        plain = median_step(server, "plain", "seconds", staleness=0)
        overlapped = median_step(server, "overlap", "seconds", staleness=1)
    print(
        f"With a delay of {delay:.2f} s, a step takes {plain:.2f} s without overlap and {overlapped:.2f} s "
        f"with it: {overlapped / plain:.2f} times as long.",
        flush=True,
    )


def speed(folder: Path) -> None:
    model = save_model(folder / "model", make_lm())
    data = write_rows(folder / "rows.jsonl", toy_rows(100))
    step_seconds = []
    for staleness in STALENESSES:
        run = ToyRun(folder / f"staleness-{staleness}", model, data, **SPEED_SETTINGS)
        log = train_on_uneven_server(run, staleness, median_seconds=0.3)
        step_seconds.append(mean(log, "seconds"))
        print(
            f"max_staleness {staleness}: a step takes {step_seconds[-1]:.2f} s, its update "
            f"{mean(log, 'seconds/update'):.2f} s, and the mean lag is {mean(log, 'policy_lag'):.1f}."
        )
    print(f"The ratio is {step_seconds[1] / step_seconds[0]:.2f}.", flush=True)


def learning(folder: Path) -> None:
    base = save_model(folder / "base", make_lm(**SUM_MODEL))
    data = write_rows(folder / "sums.jsonl", SUM_ROWS)
    warm_start = ToyRun(folder / "warm", base, data, **LEARNING_SETTINGS | SUM_WARM_START)
    warm_start.train()
    model = str(warm_start.path / "reference")
    for staleness in STALENESSES:
        logs = []
        for seed in SUM_SEEDS:
            run = ToyRun(folder / f"staleness-{staleness}-seed-{seed}", model, data, **LEARNING_SETTINGS, seed=seed)
            logs.append(train_on_uneven_server(run, staleness, median_seconds=0.01))
        early = [mean(log[:5], "reward") for log in logs]
        late = [mean(log[-5:], "reward") for log in logs]
        lag = mean(list(chain(*logs)), "policy_lag")
        print(
            f"max_staleness {staleness}: the reward rises from {statistics.fmean(early):.3f} to "
            f"{statistics.fmean(late):.3f} (seeds from {min(late):.3f} to {max(late):.3f}), "
            f"at a mean lag of {lag:.1f}.",
            flush=True,
        )


PARTS = {"overlap": overlap, "speed": speed, "learning": learning}


def train(run: ToyRun, server: StandIn, staleness: int) -> Log:
    run.train(*server.flags, "--max_staleness", staleness, timeout=900)
    return list(read_log(run.path / "metrics.jsonl"))


def train_on_uneven_server(run: ToyRun, staleness: int, median_seconds: float) -> Log:
    """Train with a new server, on which each completion takes a time from a log-normal distribution."""

    def seconds_for(body: dict[str, Any]) -> float:
        if "seed" not in body:  # the trainer is probing the server
            return 0
        return median_seconds * min(random.Random(body["seed"]).lognormvariate(0, 1), LONGEST)

    with StandIn(run.settings["model"]) as server:
        server.seconds_for = seconds_for
        cache_forward_passes(server)
        return train(run, server, staleness)


def cache_forward_passes(server: StandIn) -> None:
    """Make the server compute a prefix only once for each load of weights, since it shares the trainer's CPU."""
    worker = server.worker
    lm = worker.lm

    @functools.cache
    def forward(load_id: Any, token_ids: tuple[int, ...]) -> Any:
        return lm(torch.tensor([token_ids]))

    worker.lm = lambda token_ids: forward(worker.grpo_status["load_id"], tuple(token_ids[0].tolist()))
    worker.lm.get_parameter = dict(worker.named_parameters()).__getitem__


def delay_sampling(server: StandIn, seconds: float) -> None:
    """Make the server answer each completion request `seconds` after the request arrives."""
    answer = server.answer

    def delayed_answer(path: str, body: dict[str, Any]) -> str:
        due = time.monotonic() + seconds
        text = answer(path, body)
        if path == "/v1/completions":
            time.sleep(max(0, due - time.monotonic()))
        return text

    server.answer = delayed_answer


def mean(log: Log, key: str) -> float:
    return statistics.fmean(line[key] for line in log)

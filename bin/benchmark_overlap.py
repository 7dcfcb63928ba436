"""Compare the step time with and without `overlap_rollouts`: `python -m bin.benchmark_overlap`.

The tests' stand-in server takes as long to sample a step as the update takes, as a server on other devices might.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from grpo.files import read_log
from tests.support.launch import ToyRun
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows
from tests.support.vllm_servers import StandIn

SETTINGS = {"max_steps": 6, "num_iterations": 60, "beta": 0, "learning_rate": 1e-6}


def median_step(run: ToyRun, server: StandIn, *flags: str) -> dict[str, float]:
    """Train, and return the median times. The first and last steps are left out, as they cannot overlap fully."""
    run.train(*server.flags, *flags, timeout=600)
    lines = list(read_log(run.path / "metrics.jsonl"))[1:-1]
    return {key: statistics.median(line[key] for line in lines) for key in ("seconds", "seconds/update")}


def delay_sampling(server: StandIn, seconds: float) -> None:
    """Make the server answer each completion request `seconds` after it arrives."""
    answer = server.answer

    def delayed(path: str, body: dict[str, Any]) -> str:
        due, text = time.monotonic() + seconds, answer(path, body)
        if path == "/v1/completions":
            time.sleep(max(0, due - time.monotonic()))
        return text

    server.answer = delayed


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    model, data = save_model(folder / "model", make_lm()), write_rows(folder / "rows.jsonl", toy_rows(99))
    with StandIn(model) as server:
        delay = median_step(ToyRun(folder / "update", model, data, **SETTINGS), server)["seconds/update"]
        delay_sampling(server, delay)
        plain = median_step(ToyRun(folder / "plain", model, data, **SETTINGS), server)["seconds"]
        overlapped = median_step(ToyRun(folder / "overlap", model, data, **SETTINGS), server, "--overlap_rollouts")
    print(
        f"With a delay of {delay:.2f} s, a step takes {plain:.2f} s without overlap and {overlapped['seconds']:.2f} s "
        f"with it: {overlapped['seconds'] / plain:.2f} times as long."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

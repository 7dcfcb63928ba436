"""Plot this trainer's reward curve beside TRL's, from one warm start, on the same data and settings.

It needs matplotlib.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import grpo
from bin.benchmarks.workloads import (
    GENERATIONS,
    SUM_MODEL,
    SUM_ROWS,
    SUM_SEEDS,
    SUM_SETTINGS,
    SUM_STEPS,
    SUM_WARM_START,
    closeness,
)
from grpo.files import read_log
from tests.support.tiny import make_lm, save_model

PROMPTS_PER_STEP = 20
SHARED_SETTINGS: dict[str, Any] = SUM_SETTINGS | {
    "beta": 0.04,
    "lr_scheduler_type": "linear",
    "loss_type": "dapo",
    "scale_rewards": "group",
    "use_bias_correction_kl": False,
    "temperature": 1.0,
}

Curves = dict[str, np.ndarray]  # by trainer, the reward of each seed (a row) at each step (a column)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", help="the picture to write, such as docs/curves.png")


def main(args: argparse.Namespace) -> None:
    import matplotlib.pyplot as plt  # before the training, so that a missing library shows at once

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        curves = train_both(Path(scratch))
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    plot(curves, axes)
    figure.savefig(args.output, dpi=110)
    print_summary(curves)


def train_both(folder: Path) -> Curves:
    base = save_model(folder / "base", make_lm(**SUM_MODEL))
    our_rewards(base, folder / "warm", 0, **SUM_WARM_START)
    model = folder / "warm" / "reference"
    ours = [our_rewards(model, folder / f"ours-{seed}", seed) for seed in SUM_SEEDS]
    theirs = [trl_rewards(model, folder / "trl", seed) for seed in SUM_SEEDS]
    return {"TRL": np.array(theirs), "grpo": np.array(ours)}


def our_rewards(model: str | Path, folder: Path, seed: int, **settings: Any) -> list[float]:
    settings = SHARED_SETTINGS | {"prompts_per_step": PROMPTS_PER_STEP, "precision": "fp32"} | settings
    grpo.train(grpo.Config(model=model, data=SUM_ROWS, rewards=closeness, output_dir=folder, seed=seed, **settings))
    return [line["reward"] for line in read_log(folder / "metrics.jsonl")]


def trl_rewards(model: Path, folder: Path, seed: int) -> list[float]:
    config = GRPOConfig(
        folder,
        per_device_train_batch_size=GENERATIONS * PROMPTS_PER_STEP,
        seed=seed,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **SHARED_SETTINGS,
    )
    trainer = GRPOTrainer(str(model), closeness, config, Dataset.from_list(SUM_ROWS))
    trainer.train()
    return [line["reward"] for line in trainer.state.log_history if "reward" in line]


def plot(curves: Curves, axes: Any) -> None:
    steps = range(1, SUM_STEPS + 1)
    for label, runs in curves.items():
        axes.plot(steps, runs.mean(0), label=f"{label}: mean and range of {len(runs)} seeds")
        axes.fill_between(steps, runs.min(0), runs.max(0), alpha=0.2)
    axes.set(xlabel="step", ylabel="reward")
    axes.legend()


def print_summary(curves: Curves) -> None:
    for label, runs in curves.items():
        late = runs[:, -5:].mean(1)
        print(
            f"{label}: steps 1-5 {runs[:, :5].mean():.3f}; "
            f"{SUM_STEPS - 4}-{SUM_STEPS} {late.mean():.3f} ({late.min():.3f} to {late.max():.3f})"
        )
    our_mean = curves["grpo"].mean(0)
    is_within = (curves["TRL"].min(0) <= our_mean) & (our_mean <= curves["TRL"].max(0))
    print(f"Our mean is within TRL's range on {is_within.sum()} of {SUM_STEPS} steps.")

"""Plot this trainer's reward curve beside TRL's, from one warm start, on the same data and settings.

python -m bin.benchmark_curves docs/curves.png    (needs matplotlib)
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import grpo
from grpo.files import read_log
from tests.support.tiny import make_lm, save_model

SEEDS = range(8)
ROWS = [{"prompt": f"{a}.{b}.", "demonstration": f"{a + b:02}"} for a in range(10) for b in range(10)]
SHARED: dict[str, Any] = {
    "num_generations": 8, "max_completion_length": 4, "max_steps": 30, "learning_rate": 3e-4, "beta": 0.04,
    "lr_scheduler_type": "linear", "loss_type": "dapo", "use_bias_correction_kl": False, "temperature": 1.0,
}  # fmt: skip
PROMPTS_PER_STEP = 20


def closeness(completions: list[str], demonstration: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, demonstration, strict=True)
    return [1 / (1 + abs(int(text) - int(total))) if text.isdigit() else 0.0 for text, total in pairs]


def ours(model: str | Path, folder: Path, seed: int, **settings: Any) -> list[float]:
    settings = SHARED | {"prompts_per_step": PROMPTS_PER_STEP, "precision": "fp32"} | settings
    grpo.train(grpo.Config(model=model, data=ROWS, rewards=closeness, output_dir=folder, seed=seed, **settings))
    return [line["reward"] for line in read_log(folder / "metrics.jsonl")]


def theirs(model: Path, folder: Path, seed: int) -> list[float]:
    config = GRPOConfig(
        folder, per_device_train_batch_size=8 * PROMPTS_PER_STEP, seed=seed, use_cpu=True, bf16=False, logging_steps=1,
        gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True, **SHARED,
    )  # fmt: skip
    trainer = GRPOTrainer(str(model), closeness, config, Dataset.from_list(ROWS))
    trainer.train()
    return [line["reward"] for line in trainer.state.log_history if "reward" in line]


def main(output: str) -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        base = save_model(folder / "base", make_lm(hidden_size=64, intermediate_size=128, initializer_range=0.05))
        warm_start = {"warm_start_steps": 60, "warm_start_learning_rate": 3e-3, "warm_start_rows_per_step": 50}
        ours(base, folder / "warm", 0, max_steps=1, **warm_start)
        model = folder / "warm" / "reference"
        ours_curves = [ours(model, folder / f"ours-{seed}", seed) for seed in SEEDS]
        curves = {
            "TRL": np.array([theirs(model, folder / "trl", seed) for seed in SEEDS]),
            "grpo": np.array(ours_curves),
        }
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for label, runs in curves.items():
        axes.plot(range(1, 31), runs.mean(0), label=f"{label}: mean and range of {len(SEEDS)} seeds")
        axes.fill_between(range(1, 31), runs.min(0), runs.max(0), alpha=0.2)
        late = runs[:, -5:].mean(1)
        print(f"{label}: steps 1-5 {runs[:, :5].mean():.3f}", end="; ")
        print(f"26-30 {late.mean():.3f} ({late.min():.3f} to {late.max():.3f})")
    axes.set(xlabel="step", ylabel="reward")
    axes.legend()
    figure.savefig(output, dpi=110)
    mean, trl = curves["grpo"].mean(0), curves["TRL"]
    print(f"Our mean is within TRL's range on {((trl.min(0) <= mean) & (mean <= trl.max(0))).sum()} of 30 steps.")


if __name__ == "__main__":
    main(sys.argv[1])

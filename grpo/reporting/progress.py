"""What a run shows on the screen."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from grpo.checkpoint.best_step import describe_best_step
from grpo.config.recipe import RunConfig
from grpo.console import Console, number
from grpo.data.messages import last_text
from grpo.reporting.callback import Callback, RunInfo
from grpo.reporting.logs import is_logged_step
from grpo.rollout.metrics import slices_of
from grpo.types import Group, StepResult, TrainState

STEP_METRICS = ("flat_groups", "kl", "entropy", "completion_length", "loss", "grad_norm", "learning_rate")
SLICE_METRICS = ("reward", "flat_groups", "completion_length", "truncated")
EPISODE_METRICS = ("turns", "tool_calls", "tool_failures", "branches", "lost")
WARM_STEP_METRICS = ("loss", "grad_norm")


class ProgressPrinter(Callback):
    def __init__(self, console: Console, state: TrainState, config: RunConfig, total_steps: int) -> None:
        self.console = console
        self.state = state
        self.config = config
        self.total_steps = total_steps
        self.bar = tqdm(disable=True)  # until the run starts

    def on_start(self, info: RunInfo) -> None:
        self._start_bar()

    def on_warm_step_end(self, result: StepResult) -> None:
        total = self.config.warm_start_steps
        self.bar.update()
        if is_logged_step(result.step, total, self.config):
            self.console.say(f"warm start {result.step}/{total}: {self._format(result.metrics, WARM_STEP_METRICS)}")
        if result.step == total:
            self._start_bar()

    def on_step_end(self, result: StepResult) -> None:
        step = result.step
        metrics = result.metrics
        self.bar.update()
        if not is_logged_step(step, self.total_steps, self.config):
            return
        reward_names = result.groups[0].rollouts[0].rewards
        rewards = ", ".join(f"{name} {number(metrics[f'rewards/{name}'])}" for name in reward_names)
        left = tqdm.format_interval(metrics["seconds"] * (self.total_steps - step))
        reward = f"reward {number(metrics['reward'])} ({rewards})  " if rewards else ""
        keys: tuple[str, ...] = STEP_METRICS if rewards else STEP_METRICS[1:]
        keys = ("teacher_kl", *keys) if "teacher_kl" in metrics else keys
        self.console.say(f"step {step}/{self.total_steps}: {reward}{self._format(metrics, keys)}  left {left}")
        for name in slices_of(result.groups, self.config.slice_column):
            figures = "  ".join(f"{key} {number(metrics[f'{name}/{key}'])}" for key in SLICE_METRICS)
            self.console.say(f"  {name}: {figures}")
        if self.console.is_terminal and rewards and self.config.num_generations > 1:
            self._show_best_and_worst(result.groups[0])

    def on_evaluate(self, result: StepResult) -> None:
        lines = defaultdict(list)  # metrics that share a prefix share a line
        has_rewards = any(name.startswith("rewards/") for name in result.metrics)
        for name, value in result.metrics.items():
            if name.endswith("reward") and value is None and not has_rewards:
                continue
            prefix, _, short_name = name.rpartition("/")
            heading = f"  {prefix}" if prefix else f"eval at step {result.step}"
            label = "reward (sampled)" if short_name == "reward" and prefix != "rewards" else short_name
            lines[heading].append(f"{label} {value if type(value) is int else number(value)}")
        for heading, parts in lines.items():
            self.console.say(f"{heading}: {'  '.join(parts)}")

    def on_save(self, checkpoint: Path) -> None:
        self.console.say(f"Saved {checkpoint}")

    def on_end(self, final: Path | None) -> None:
        self.bar.close()
        if not final:
            return
        if self.state.best_step() is not None:
            self.console.say(describe_best_step(self.state, final.parent))
        self.console.say(f"Done. The model is in {final}")

    def _start_bar(self) -> None:
        self.bar.close()
        if self.state.in_warm_start and self.state.warm_step < self.config.warm_start_steps:
            self.bar = self.console.progress_bar("Warm start", self.state.warm_step, self.config.warm_start_steps)
        elif self.total_steps:
            self.bar = self.console.progress_bar("GRPO", self.state.step, self.total_steps)

    def _format(self, metrics: dict[str, Any], keys: tuple[str, ...]) -> str:
        if self.config.precision == "fp16" or metrics["replays"]:
            keys += ("loss_scale", "replays")
        if metrics.get("clipped"):
            keys += ("clipped",)
        keys += tuple(key for key in EPISODE_METRICS if key in metrics)
        return "  ".join(f"{key} {number(metrics[key])}" for key in (*keys, "seconds"))

    def _show_best_and_worst(self, group: Group) -> None:
        worst, *_, best = sorted(group.rollouts, key=lambda rollout: rollout.advantage)
        prompt = last_text(best.prompt or group.example.row["prompt"])
        rows = [(prompt[:400], rollout.text[:600], number(rollout.reward)) for rollout in (best, worst)]
        self.console.table(("Prompt", "Best and worst completion", "Reward"), rows)

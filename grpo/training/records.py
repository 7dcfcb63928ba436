"""What a step leaves in the logs and on the screen."""

from collections import Counter
from datetime import timedelta
from typing import Any

from grpo.console import number
from grpo.data.chat import last_text
from grpo.rollout.collector import Group
from grpo.rollout.rewards import Score, mean
from grpo.training.learner import Update
from grpo.training.run import Run

STORED_GROUPS = 2
FLAT_STEPS_TO_WARN = 3


def reward_metrics(groups: list[Group]) -> dict[str, Score]:
    scores = [own for group in groups for own in group.scores]
    parts = {f"rewards/{name}": mean([own.parts[name] for own in scores]) for name in scores[0].parts}
    return {"reward": mean([own.total for own in scores]), **parts}


def describe_group(group: Group, step: int) -> list[dict[str, Any]]:
    """A line for each completion."""
    shared = {"step": step, "row": group.example.location, "prompt": last_text(group.example.row["prompt"])}
    return [
        shared
        | {"completion": text, "finish_reason": rollout.finish_reason, "reward": scores.total, "rewards": scores.parts}
        for rollout, text, scores in zip(group.rollouts, group.texts, group.scores, strict=True)
    ]


def record_step(run: Run, groups: list[Group], group_advantages: list[list[float]], update: Update) -> None:
    step, total = run.progress.step, run.plan.total_steps
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(len(rollout.completion_ids) for rollout in rollouts)
    sums: Counter[str] = Counter()
    for attempt in update.attempts:
        sums.update(attempt.sums)
    per_token = {key: sums[key] / sums["tokens"] if sums["tokens"] else None for key in ("kl", "entropy", "clipped")}
    line = {
        "step": step,
        **reward_metrics(groups),
        "flat_groups": sum(group.is_flat for group in groups) / len(groups),
        "replaced_groups": run.progress.cursor.draws - run.finished.cursor.draws - len(groups),
        **per_token,
        "bounded_tokens": int(sums["bounded"]),
        "completion_tokens": tokens,
        "completion_length": tokens / len(rollouts),
        "truncated": sum(rollout.finish_reason == "length" for rollout in rollouts) / len(rollouts),
        "epoch": run.progress.cursor.epoch + run.progress.cursor.offset / len(run.plan.data.train_indices),
        **_update_figures(run, update),
    }
    run.log("metrics.jsonl", [line])
    run.trackers.log("train", line)
    run.log("set_aside.jsonl", [{"step": step, **group} for group in update.set_aside])
    _warn(run, groups, update, line)
    run.console.advance()
    if step % run.config.logging_steps == 0 or step in (1, total):
        left = timedelta(seconds=round(line["seconds"] * (total - step)))
        shown = ("reward", "flat_groups", "kl", "entropy", "completion_length", "loss", "grad_norm", "learning_rate")
        run.console.say(f"step {step}/{total}: {_figures(run, line, shown)}  left {left}")
        _record_samples(run, groups, group_advantages)


def record_warm_step(run: Run, update: Update) -> None:
    step = run.progress.warm_step
    line = {"step": step, **_update_figures(run, update)}
    run.log("warm_start.jsonl", [line])
    run.log("set_aside.jsonl", [{"step": 0, "warm_step": step, **group} for group in update.set_aside])
    run.console.advance()
    if step % run.config.logging_steps == 0 or step in (1, run.config.warm_start_steps):
        run.console.say(
            f"warm start {step}/{run.config.warm_start_steps}: {_figures(run, line, ('loss', 'grad_norm'))}"
        )


def _update_figures(run: Run, update: Update) -> dict[str, Any]:
    return {
        "loss": mean([attempt.sums["loss"] for attempt in update.attempts]),
        "grad_norm": mean([attempt.grad_norm for attempt in update.attempts]),
        "learning_rate": update.objective.learning_rate,
        "loss_scale": run.progress.loss_scale.scale if update.failure and run.guard.is_fp16 else update.scale,
        "applied": update.failure is None,
        "replays": update.replays,
        "set_aside": len(update.set_aside),
        "widened_blocks": len(run.progress.widened) if run.guard.is_fp16 else 0,
        "seconds": sum(run.seconds.values()),
        **{f"seconds/{phase}": seconds for phase, seconds in run.seconds.items()},
    }


def _figures(run: Run, line: dict[str, Any], keys: tuple[str, ...]) -> str:
    if run.guard.is_fp16 or line["replays"]:
        keys += ("loss_scale", "replays")
    return "  ".join(f"{key} {number(line[key])}" for key in (*keys, "seconds"))


def _record_samples(run: Run, groups: list[Group], group_advantages: list[list[float]]) -> None:
    lines: list[dict[str, Any]] = [
        line | {"group": index, "advantage": advantage}
        for index, group in enumerate(groups[:STORED_GROUPS])
        for line, advantage in zip(describe_group(group, run.progress.step), group_advantages[index], strict=True)
    ]
    run.log("samples.jsonl", lines)
    if run.console.is_terminal:
        ranked = sorted(lines[: run.config.num_generations], key=lambda line: line["advantage"])
        rows = [(line["prompt"][:400], line["completion"][:600], number(line["reward"])) for line in ranked]
        run.console.table(("Prompt", "Best and worst completion", "Reward"), [rows[-1], rows[0]])


def _warn(run: Run, groups: list[Group], update: Update, line: dict[str, Any]) -> None:
    if update.samples and all(sample.masked for sample in update.samples):
        run.console.warn(
            "Every completion of this step was truncated and masked, so it teaches nothing. "
            "Raise max_completion_length, or turn mask_truncated_completions off."
        )
    run.progress.flat_steps = run.progress.flat_steps + 1 if line["flat_groups"] > 0.5 else 0
    if run.progress.flat_steps % 100 == FLAT_STEPS_TO_WARN:
        run.console.warn(
            f"Most groups have been flat for {run.progress.flat_steps} steps: their completions earn the same reward, "
            f"so GRPO has little to learn from. {_cause_of_flatness([group for group in groups if group.is_flat])}"
        )


def _cause_of_flatness(groups: list[Group]) -> str:
    rewards = {reward for group in groups for reward in group.rewards}
    if rewards == {None}:
        return "No function gives a number. Check why the rewards return None."
    if all(len(set(group.texts)) == 1 for group in groups):
        return "The completions are identical. Raise temperature or beta, or use harder prompts."
    stopped = mean([rollout.finish_reason == "stop" for group in groups for rollout in group.rollouts]) or 0
    cut = " Most completions are also cut off; raise max_completion_length." if stopped < 0.5 else ""
    if rewards <= {0, None}:
        return f"Every reward is 0: the model probably misses the answer format. Set warm_start_steps.{cut}"
    return f"The reward is constant or too coarse to tell completions apart. Add a continuous one.{cut}"

"""Held-out evaluation: the reward of completions sampled as in training, and the metrics of greedy ones."""

from collections import defaultdict
from dataclasses import replace

from grpo.console import number
from grpo.rollout.collector import roll_out, sampling_options
from grpo.rollout.rewards import Answer, mean
from grpo.training.progress import EVALUATION
from grpo.training.records import describe_group, reward_metrics
from grpo.training.run import Run

STORED_GROUPS = 8


def evaluate_if_due(run: Run) -> None:
    progress, every = run.progress, run.config.eval_steps
    at_an_end = progress.cursor.offset == 0 or progress.step == run.plan.total_steps  # offset 0 covers step 0 too
    due = at_an_end or (every and progress.step % every == 0)
    if due and run.plan.data.held_out and progress.evaluated_step < progress.step:
        evaluate(run)
        progress.evaluated_step = progress.step
        run.commit()


def evaluate(run: Run) -> None:
    step, examples = run.progress.step, dict(enumerate(run.plan.data.held_out))
    # The same draws at every evaluation, so that a change in the figure comes from the model.
    options = sampling_options(run, EVALUATION, step)
    sampled = roll_out(run, examples, replace(options, num_generations=run.config.num_generations_eval))
    greedy = roll_out(run, examples, replace(options, num_generations=1, temperature=0))
    answers = [Answer(group.example, group.texts[0], group.rollouts[0].completion_ids) for group in greedy]
    metrics = run.world.on_rank0(run.stop.interruptible()(lambda: run.plan.metrics.measure(answers, step)))
    figures = reward_metrics(sampled) | {"greedy_reward": mean([group.rewards[0] for group in greedy])}
    figures |= {f"metrics/{name}" if name in (*figures, "step") else name: value for name, value in metrics.items()}
    run.log("eval.jsonl", [{"step": step, **figures}])
    run.trackers.log("eval", {"step": step, **figures})
    run.log("eval_samples.jsonl", [line for group in greedy[:STORED_GROUPS] for line in describe_group(group, step)])
    lines = defaultdict(list)  # figures that share a prefix share a line
    for name, value in figures.items():
        prefix, _, short = name.rpartition("/")
        lines[prefix].append(f"{short} {number(value)}")
    for prefix, parts in lines.items():
        run.console.say(f"{f'  {prefix}' if prefix else f'eval at step {step}'}: {'  '.join(parts)}")

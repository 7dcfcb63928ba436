"""The loop: rows, rollouts, rewards, advantages, log-probs, loss, engine, logs, checkpoints."""

from functools import partial
from pathlib import Path

from grpo.checkpoint.save import save_checkpoint, save_final, save_if_due
from grpo.model.packing import Pair
from grpo.objective.advantages import advantages
from grpo.objective.loss import policy_loss
from grpo.objective.schedule import learning_rate
from grpo.rollout.collector import Group, draw_groups
from grpo.training.batches import Sample
from grpo.training.evaluation import evaluate_if_due
from grpo.training.learner import Update
from grpo.training.passes import Objective
from grpo.training.records import record_step
from grpo.training.run import Run
from grpo.training.warm_start import warm_start


def train(run: Run) -> Path:
    run.guard.check_weights()
    warm_start(run)
    run.load_reference()
    evaluate_if_due(run)
    with run.console.progress("GRPO", run.progress.step, run.plan.total_steps):
        while run.progress.step < run.plan.total_steps:
            run.seconds.clear()
            groups = draw_groups(run)
            group_advantages = advantages([group.rewards for group in groups], run.config.scale_rewards)
            update = learn(run, groups, group_advantages)
            run.progress.step += 1
            record_step(run, groups, group_advantages, update)
            run.commit()
            evaluate_if_due(run)
            save_if_due(run, run.progress.step)
    save_checkpoint(run)
    final = save_final(run)
    run.console.say(f"Done. The model is in {final}")
    return final


def learn(run: Run, groups: list[Group], group_advantages: list[list[float]]) -> Update:
    config = run.config
    samples = [
        Sample(
            Pair(rollout.prompt_ids, rollout.completion_ids),
            group=index,
            location=group.example.location,
            advantage=advantage,
            masked=config.mask_truncated_completions and rollout.finish_reason == "length",
        )
        for index, group in enumerate(groups)
        for rollout, advantage in zip(group.rollouts, group_advantages[index], strict=True)
    ]
    rate = learning_rate(config, run.progress.step, run.plan.total_steps)
    objective = Objective(partial(policy_loss, config=config), rate, config.temperature)
    update = Update(run, samples, objective, config.loss_type, skips_zero_advantage=config.beta == 0)
    with run.clock("reference"):
        update.add_reference_logprobs()
    with run.clock("update"):
        for _ in range(config.num_iterations):
            update.apply()
    update.finish()
    return update

"""Supervised steps before GRPO. A model that never hits the answer format by chance earns no reward to learn from."""

from grpo.checkpoint.save import save_if_due, save_reference
from grpo.model.packing import Pair
from grpo.objective.loss import supervised_loss
from grpo.training.batches import Sample
from grpo.training.learner import Update
from grpo.training.passes import Objective
from grpo.training.progress import WARM_START
from grpo.training.records import record_warm_step
from grpo.training.run import Run


def warm_start(run: Run) -> None:
    config, progress = run.config, run.progress
    if not progress.warming:
        return
    objective = Objective(supervised_loss, config.warm_start_learning_rate, temperature=1.0)
    with run.console.progress("Warm start", progress.warm_step, config.warm_start_steps):
        while progress.warm_step < config.warm_start_steps:
            run.seconds.clear()
            update = Update(run, _demonstrations(run), objective)
            with run.clock("update"):
                update.apply()
            update.finish()
            progress.warm_step += 1
            record_warm_step(run, update)
            run.commit()
            save_if_due(run, progress.warm_step)
    save_reference(run)
    run.engine.state.reset()  # the moments of another loss would steer GRPO's first steps
    progress.warming = False
    run.commit()


def _demonstrations(run: Run) -> list[Sample]:
    config, data, prompts, progress = run.config, run.plan.data, run.plan.prompts, run.progress
    positions, progress.warm_cursor = progress.warm_cursor.take(
        config.warm_start_rows_per_step, len(data.train_indices), (config.seed, WARM_START)
    )
    samples = []
    for draw, position in positions.items():
        example = data.example(position)
        completion = prompts.encode_demonstration(example.row["prompt"], example.row["demonstration"])
        if len(completion) > config.max_completion_length:
            run.console.warn(
                f"The demonstration of {example.location} has {len(completion)} tokens, and is cut to "
                f"max_completion_length ({config.max_completion_length}). Raise that if many are so long.",
                once="long demonstration",
            )
        pair = Pair(prompts.encode(example.row["prompt"]), completion[: config.max_completion_length])
        samples.append(Sample(pair, group=draw, location=example.location))
    return samples

"""`grpo check --sample N`: sample and score rows with the run's own trainer, in a folder that is then removed."""

import shutil
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from grpo.checkpoint import resume
from grpo.config.arguments import Arguments
from grpo.console import Console, number
from grpo.files import writing
from grpo.objective.advantages import is_flat
from grpo.reporting.causes import MOSTLY, flatness_of, truncation_of
from grpo.reporting.history import History
from grpo.rollout.episodes import refuse_only_lost_rollouts
from grpo.rollout.metrics import length_metrics, reward_metrics, reward_spread, sameness, slices_of, unscored_shares
from grpo.run import with_trainer
from grpo.runtime.world import World
from grpo.trainer import Trainer
from grpo.types import Cursor, Group


def check_sample(arguments: Arguments, rows: int, world: World) -> None:
    """The scratch folder lies where the run's would, so that all ranks, and a server, can see it."""
    output = resume.output_folder(arguments)
    parent = next(folder for folder in (output, *output.parents) if folder.is_dir())
    scratch = world.on_rank0(writing(parent)(lambda: tempfile.mkdtemp(prefix=".grpo-check-", dir=parent)))
    console = Console(sys.stdout, silent=world.rank > 0)
    try:
        with_trainer(arguments.with_flags(output_dir=scratch), partial(_report, rows, console), is_quiet=True)
    finally:
        if world.rank == 0:
            shutil.rmtree(Path(scratch), ignore_errors=True)


def _report(rows: int, console: Console, trainer: Trainer) -> None:
    config = trainer.config
    began = time.perf_counter()
    groups = _sample(trainer, rows)
    refuse_only_lost_rollouts(groups)
    sampling_seconds = (time.perf_counter() - began) / len(groups) * config.prompts_per_step
    _describe_groups(groups, trainer, console)

    update_seconds = _time_update(trainer, groups)
    seconds = sampling_seconds + update_seconds
    total = tqdm.format_interval(seconds * trainer.plan.total_steps)
    console.say(
        f"A step takes about {seconds:.3g} seconds: {sampling_seconds:.3g} to sample and score, and "
        f"{update_seconds:.3g} to update. At these lengths, the run's {trainer.plan.total_steps} steps take {total}."
    )


def _sample(trainer: Trainer, rows: int) -> list[Group]:
    """Return the groups that the first steps would get from the starting model, up to the end of the first epoch."""
    collector = trainer.collector
    cursor = Cursor()
    groups: list[Group] = []
    while len(groups) < rows and not (groups and cursor.is_between_epochs):
        count = min(trainer.config.prompts_per_step, rows - len(groups))
        examples, cursor = trainer.plan.data.take(cursor, count, collector.spec.seed, trainer.world)
        groups += collector.collect_held_out(examples, collector.spec, step=0)
    return groups


def _time_update(trainer: Trainer, groups: list[Group]) -> float:
    """Time a step in which no group is flat, at a rate of 0. Too few groups are scaled up to a whole step."""
    config = trainer.config
    groups = groups[: config.prompts_per_step]
    trainer.load_frozen_models()
    samples = [replace(sample, advantage=1.0) for sample in trainer.samples_of(groups)]
    stats = trainer.learner.step(samples, trainer.objective, 0.0, config.adapts_learning_rate)
    return sum(stats.seconds.values()) / len(groups) * config.prompts_per_step


def _describe_groups(groups: list[Group], trainer: Trainer, console: Console) -> None:
    config = trainer.config
    when = "before its warm start" if config.warm_start_steps else "as it starts"
    console.say(f"\nThe model {when}, with {config.num_generations} completions of each row:")
    for name, own in ({"all": groups} | slices_of(groups, config.slice_column)).items():
        flat = [group for group in own if is_flat(group.rewards)]
        never_solved = sum(all(reward is None or reward <= 0 for reward in group.rewards) for group in own)
        console.say(
            f"  {name}: rows {len(own)}  reward {number(reward_metrics(own)['reward'])}  "
            f"flat {len(flat) / len(own):.0%}  never solved {never_solved / len(own):.0%}  "
            f"truncated {length_metrics(own)['truncated']:.0%}"
        )
    means = reward_metrics(groups)
    for key, share in unscored_shares(groups).items():
        name = key.removeprefix("unscored/")
        console.say(
            f"  The reward {name} has a mean of {number(means[f'rewards/{name}'])}, and is None for {share:.0%}."
        )
    if config.warm_start_steps:
        return
    metrics = means | reward_spread(groups) | length_metrics(groups) | sameness(groups)
    history = History(config.replace(prompts_per_step=len(groups)), [metrics])
    if not config.is_taught and fmean(is_flat(group.rewards) for group in groups) > MOSTLY:
        console.warn(f"Most groups are flat, so GRPO has little to learn from. {flatness_of(history)}")
    truncation = truncation_of(history)
    if truncation:
        console.warn(truncation)

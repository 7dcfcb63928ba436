"""`grpo check`: all that `train` would find out before loading the model, and what it would need."""

import sys

import numpy as np

from grpo.checkpoint import resume
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.resolve import Arguments, resolve
from grpo.console import Console, number
from grpo.data.split import shuffled
from grpo.distributed.hardware import free_bytes, native_precisions
from grpo.engine.launch import join_world
from grpo.training.plan import Plan, make_plan

MEASURED_ROWS = 2000


def check_command(arguments: Arguments, ranks: int | None) -> None:
    world = join_world()
    console = Console(sys.stdout, silent=world.rank > 0)
    folder = RunFolder(resume.output_folder(arguments))
    found = resume.find_checkpoint(arguments.resume, folder, console) if arguments.resume else None
    settings = resolve(arguments, native_precisions(world.device), found.state if found else None)
    plan = make_plan(settings, world, ranks or world.size)
    console.say("\n".join([*settings.notes, *plan.describe()]))
    resume.starting_progress(plan, found, console)
    prompt_tokens = _describe_lengths(plan, console)

    example = plan.data.example(0)
    rendered = plan.prompts.tokenizer.decode(list(plan.prompts.encode(example.row["prompt"])))
    answer = plan.rewards.trial_answer(example)
    kind = "demonstration" if example.row.get("demonstration") else "stand-in completion (the row has no demonstration)"
    console.say(f"\nThe prompt of {example.location}:\n{rendered}\n\nIts {kind}:\n{answer.text}\n\nRewards on it:")
    for name, score in plan.rewards.score([answer] * plan.config.num_generations, step=0)[0].parts.items():
        console.say(f"  {name}: {number(score)}")
    _describe_memory(plan, prompt_tokens, console)


def _describe_lengths(plan: Plan, console: Console) -> int:
    """Returns a typical prompt's length."""
    rows = [plan.data.example(i).row for i in shuffled(len(plan.data.train_indices), 0)[:MEASURED_ROWS]]
    lengths = {
        "Prompt": [len(plan.prompts.encode(row["prompt"])) for row in rows],
        "Demonstration": [
            len(plan.prompts.encode_demonstration(row["prompt"], str(row["demonstration"])))
            for row in rows
            if row.get("demonstration")
        ],
    }
    for name, own in lengths.items():
        if own:
            figures = ", ".join(f"{share}%: {np.percentile(own, share):.0f}" for share in (50, 90, 99, 100))
            console.say(f"{name} tokens, percentiles of {len(own)} rows: {figures}")
    return int(np.median(lengths["Prompt"]))


def _describe_memory(plan: Plan, prompt_tokens: int, console: Console) -> None:
    parts = plan.memory.peak(plan.config, plan.ranks, prompt_tokens)
    needed, free = sum(parts.values()), free_bytes(plan.device)
    console.say(f"\nEstimated peak memory for each device: {needed / 1e9:.1f} GB ({free / 1e9:.1f} GB free here)")
    for name, size in parts.items():
        console.say(f"  {name}: {size / 1e9:.1f} GB")
    if warning := plan.memory_warning(prompt_tokens):
        console.warn(warning)

"""`grpo check`: run the checks that `train` makes before it loads the model, and estimate what the run would need."""

import sys

import numpy as np

from grpo.checkpoint import resume
from grpo.checkpoint.run_folder import RunFolder
from grpo.commands.check_sample import check_sample
from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.console import Console, number
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Data
from grpo.data.messages import is_demonstration
from grpo.data.split import shuffled
from grpo.data.turns import Turns
from grpo.engine.launch import joined_world
from grpo.errors import InputError
from grpo.memory.card import Card, parse_card
from grpo.memory.estimate import Estimate
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.plays import in_lockstep
from grpo.runtime.hardware import gpu_precisions, native_precisions
from grpo.runtime.world import World
from grpo.training.plan import Plan, make_plan, trial_group
from grpo.types import Completion, Group, Request, Rollout

MEASURED_ROWS = 2000


def check_command(arguments: Arguments, ranks: int | None, device_memory: str | None, sample: int | None) -> None:
    card = None if device_memory is None else parse_card(device_memory)
    if sample is not None and sample < 1:
        raise InputError(f"--sample takes a number of rows, such as 32, and not {sample}.")
    if sample and (ranks or card):
        raise InputError("--sample runs on the devices that are here. Drop --ranks and --device_memory.")
    if sample and arguments.resume:
        raise InputError("--sample tries a run's starting model. In place of --resume, give the checkpoint as --model.")
    with joined_world() as world:
        check(arguments, world, ranks or world.size, card)
        if sample:
            check_sample(arguments, sample, world)


def check(arguments: Arguments, world: World, ranks: int, card: Card | None = None) -> None:
    console = Console(sys.stdout, silent=world.rank > 0)
    folder = RunFolder(resume.output_folder(arguments), console)
    resumed = resume.find_checkpoint(arguments.resume, folder, console) if arguments.resume else None
    precisions = gpu_precisions(has_bf16=card.is_ampere) if card else native_precisions(world.device)
    settings = resolve(arguments, precisions, resume.stored_settings(resumed, arguments.resume), ranks)
    console.say("\n".join(settings.notes))
    plan = make_plan(settings, world, ranks, resumed.record if resumed else None, card)
    console.say("\n".join(plan.describe()))
    if not card:
        try:
            plan.backend.check_machine(world, console)
        except InputError as error:  # only a warning, since the run may be meant for another machine
            console.warn(f"`grpo train` would stop on this machine. {error}")
    resume.starting_point(resumed, plan.record, plan.total_steps, console)
    _describe_lengths(plan.data, plan.prompts, console)
    _describe_row(plan, console)
    _describe_memory(plan.memory, "on each card" if card else "free here", console)
    for warning in plan.memory_warnings:
        console.warn(warning)


def _describe_memory(estimate: Estimate, where: str, console: Console) -> None:
    config = estimate.config
    free = estimate.target.free_bytes / 1e9
    console.say(f"\nEstimated peak memory for each device: {estimate.peak / 1e9:.1f} GB ({free:.1f} GB {where})")
    console.say("\n".join(f"  {name}: {size / 1e9:.1f} GB" for name, size in estimate.parts.items()))
    cache = f", and a KV cache of up to {config.sampler_cache_tokens}" if estimate.backend.runs_the_policy else ""
    console.say(f"That is for a longest sequence of {estimate.workload.longest_sequence(config)} tokens{cache}.")
    if estimate.backend.runs_the_policy:
        at_once = f"{estimate.completions_at_once} of its {estimate.step_load.sequences} completions"
        console.say(f"Each rank samples {at_once} at once, if all reach max_completion_length.")
    if estimate.host:
        console.say(f"Kept in host memory by each rank: {estimate.host / 1e9:.1f} GB")


def _describe_row(plan: Plan, console: Console) -> None:
    """Print the first row's prompt and demonstration, and what each reward gives it."""
    example = plan.data.example(0)
    prompts = plan.prompts
    if plan.multi_turn and plan.config.agent is not None:
        _describe_agent(plan, plan.multi_turn, console)
        return
    [group] = plan.rewards.score([trial_group(example, prompts, plan.multi_turn, plan.config.num_generations)], step=0)
    for reward_model in plan.rewards.models:
        reward_model.offload()
    rollout = group.rollouts[0]
    prompt_ids = prompts.encode_row(example.with_prompt(rollout.prompt).row)
    rendered = prompts.tokenizer.decode(list(prompt_ids))
    has_several_turns = len(rollout.messages) > 1
    written = prompts.tokenizer.decode(list(rollout.completion_ids)) if has_several_turns else rollout.text
    kind = "demonstration" if example.row.get("demonstration") else "stand-in completion (the row has no demonstration)"
    console.say(f"\nThe prompt of {example.location}:\n{rendered}\n\nIts {kind}:\n{written}")
    _describe_rewards(rollout, console)


def _describe_agent(plan: Plan, multi_turn: MultiTurn, console: Console) -> None:
    """Run the agent once on the first row, with a stand-in for the model, and print its first call."""
    example = plan.data.example(0)
    answer_ids = plan.prompts.encode_demonstration(example.row["prompt"], "trial")
    answer = Completion(answer_ids, (0.0,) * len(answer_ids), "stop", 0)
    [environment] = multi_turn.environments.take([example])
    play = multi_turn.play(environment, example, Request((), plan.config.max_completion_length, ()))
    played = in_lockstep([play], multi_turn.environments.workers, lambda _: [answer])
    [[rollout]] = (group.rollouts for group in plan.rewards.score([Group(example, played)], step=0))
    if rollout.prompt_ids:
        rendered = plan.prompts.tokenizer.decode(list(rollout.prompt_ids))
        console.say(f"\nThe agent's first call on {example.location}:\n{rendered}")
    console.say(f"\nWith 'trial' as every answer, the agent made {rollout.counts['turns']} call(s).")
    if rollout.why_lost:
        console.warn(f"That rollout was lost. To try the real model, add --sample.\n{rollout.why_lost}")
    else:
        _describe_rewards(rollout, console)


def _describe_rewards(rollout: Rollout, console: Console) -> None:
    console.say("\nRewards on it:")
    for name, score in rollout.rewards.items():
        console.say(f"  {name}: {number(score)}")


def _describe_lengths(data: Data, prompts: PromptBuilder, console: Console) -> None:
    """Print percentiles of the prompt and demonstration lengths."""
    rows = [data.example(index).row for index in shuffled(len(data.train_indices), 0)[:MEASURED_ROWS]]
    demonstrated = [row for row in rows if row.get("demonstration") and is_demonstration(row["demonstration"])]
    lengths = {
        "Prompt": [len(prompts.encode_row(row)) for row in rows],
        "Demonstration": [len(Turns(prompts).demonstration(row)[0]) for row in demonstrated],
    }
    for name, counts in lengths.items():
        if counts:
            percentiles = ", ".join(f"{share}%: {np.percentile(counts, share):.0f}" for share in (50, 90, 99, 100))
            console.say(f"{name} tokens, percentiles of {len(counts)} rows: {percentiles}")

"""A checkpoint's backlog.json: the tokens that the built-in sampler has drawn ahead, under `max_staleness`."""

import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from grpo.config.recipe import Config
from grpo.config.sections import EvaluationConfig
from grpo.config.tags import Tag
from grpo.files import create_private
from grpo.types import BegunGroup, Completion

BACKLOG = "backlog.json"
SHAPE_OF_A_BATCH = ("data", "shuffle_dataset", "prompts_per_step", "num_generations", "dynamic_sampling_rounds")
SHAPE_OF_A_BACKLOG = ("max_staleness", "overlap_rollouts", "use_vllm", "sampler")


def outdating_keys(changed_keys: Iterable[str], others: Collection[str] = ()) -> list[str]:
    """Return those of the changed settings that alter what a step samples or how it is scored, or are `others`."""
    shape = {*SHAPE_OF_A_BATCH, *others}
    return [key for key in changed_keys if Config.has_tag(key, Tag.HELD_OUT) or key in shape]


def write_backlog(checkpoint: Path, backlog: dict[int, BegunGroup]) -> None:
    if backlog:
        create_private(checkpoint / BACKLOG)
        (checkpoint / BACKLOG).write_text(json.dumps(backlog, default=vars), encoding="utf-8")


def read_backlog(checkpoint: Path, changed_keys: Iterable[str], say: Callable[[str], None]) -> dict[int, BegunGroup]:
    """Return the checkpoint's backlog by draw number, or an empty one if a changed setting outdates it."""
    if not (checkpoint / BACKLOG).is_file():
        return {}
    training_keys = [key for key in changed_keys if key not in EvaluationConfig.model_fields]
    outdating = outdating_keys(training_keys, SHAPE_OF_A_BACKLOG)
    if outdating:
        say(f"The rows that were sampled ahead are sampled again, since {outdating[0]} changed.")
        return {}
    backlog = {}
    for draw, group in json.loads((checkpoint / BACKLOG).read_bytes()).items():
        completions = [
            Completion(tuple(each["token_ids"]), tuple(each["logprobs"]), each["finish_reason"], each["policy_version"])
            for each in group["completions"]
        ]
        backlog[int(draw)] = BegunGroup(group["key"], group["deadline"], completions)
    return backlog

"""All that the stored runs of formats 1 to 3 need in order to open and resume. No other module knows these formats.

    Format    Differs from the next format in that
    1         state.json has no held-out score, model commit or date, and recipe.yaml has no checksum
    2         state.json has only the best held-out score, and the weights may be those of a model's text class
    3         state.json lists no logged steps or metric functions, and final/ does not record its step

Formats 2 and 3 may also hold the next step's rollouts. The rules for reading rows have a version of their own, which
the data fingerprint begins with.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from safetensors import safe_open

from grpo.checkpoint.backlog_file import outdating_keys
from grpo.checkpoint.log_gaps import as_ranges
from grpo.config.recipe import Config
from grpo.data.rules import DEFAULT_RULES, DataRules
from grpo.errors import InputError
from grpo.files import is_log_line, read_log
from grpo.types import Cursor, Rollout, StoredBatch, TrainState

Value = TypeVar("Value")

# state.json

NEED_THE_BEST_STEP = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")


def upgraded_state(content: dict[str, Any], run: Path) -> dict[str, Any]:
    """Return the content of a state.json as the current format would hold it, but with its own `format_version`.

    A field of `RunRecord` or `TrainState` that is still missing then takes its default.
    """
    version = content["format_version"]
    progress = {"ranking": {}} | content["progress"]
    if version < 3:
        progress = _with_held_out_rewards(progress, run)
    logged = _implied_logs(progress) if version < 4 else content["logged"]
    return {"rolling": False, "signature": None} | content | {"progress": progress, "logged": logged}


def _with_held_out_rewards(progress: dict[str, Any], run: Path) -> dict[str, Any]:
    """Add the held-out rewards, which formats 1 and 2 left in the run's eval.jsonl."""
    progress = dict(progress)
    last = progress["evaluated_step"]
    lines = [line for line in read_log(run / "eval.jsonl") if is_log_line(line)]  # the file may be the user's own data
    rewards = {line["step"]: line.get("reward") for line in lines if line["step"] <= last}
    if "best_eval_reward" not in progress:
        return progress | {"held_out_rewards": rewards}

    # Format 2's own record wins over the log, which may be gone, or date from different rewards.
    best = progress.pop("best_eval_reward")
    best_step = progress.pop("best_eval_step")
    evaluations_since = progress.pop("evals_since_best")
    later = {step: reward for step, reward in rewards.items() if step > best_step}
    if best is None or len(later) != evaluations_since:
        later = dict.fromkeys(range(last - evaluations_since + 1, last + 1))
    if best is None:
        return progress | {"held_out_rewards": later}
    worse = {step: mean for step, mean in rewards.items() if step < best_step and mean is not None and mean < best}
    return progress | {"held_out_rewards": worse | {best_step: best} | later}


def _implied_logs(progress: dict[str, Any]) -> dict[str, str]:
    """Return the steps that the logs must have held when the checkpoint was saved."""
    evaluated = {*map(int, progress["held_out_rewards"]), progress["evaluated_step"]} - {-1}
    return {
        "metrics.jsonl": as_ranges(range(1, progress["step"] + 1)),
        "eval.jsonl": as_ranges(evaluated),
        "warm_start.jsonl": as_ranges(range(1, progress["warm_step"] + 1)),
    }


def refuse_lost_scores(version: int, run: Path, unlogged: set[int], recipe: dict[str, Any]) -> None:
    """Raise if a setting needs the best step, and the only record of the scores has lost the steps `unlogged`."""
    settings = [key for key in NEED_THE_BEST_STEP if recipe.get(key)]
    if version == 1 and unlogged and settings:
        raise InputError(
            f"{run / 'eval.jsonl'} lacks step {as_ranges(unlogged)}, and a checkpoint of format 1 holds no scores of "
            f"its own. Restore the file, or turn off {' and '.join(settings)}."
        )


def with_changed_metrics(state: TrainState, changed_keys: Collection[str]) -> TrainState:
    """Note a change of `metrics` in a state that has no digests of its metric functions to compare."""
    if "metrics" in changed_keys and state.metric_functions is None:
        return replace(state, metrics_changed_after=state.evaluated_step)
    return state


# recipe.yaml

FORMAT_1_KEYS = {"output_dir", "warm_start_rows_per_step", "sampler_cache_tokens", "num_generations_eval"}


def is_unmarked_run_recipe(text: str) -> bool:
    """Return whether format 1 wrote this recipe. Unlike a user, it named every setting, in PyYAML's own layout."""
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    if not isinstance(settings, dict) or not settings.keys() >= FORMAT_1_KEYS:
        return False
    return yaml.safe_dump(settings, allow_unicode=True, sort_keys=False) == text


# The data

VERSION_1_RULES = DataRules(
    parses_messages=False,
    avoids_trained_split=False,
    shows_tags=False,
    refuses_misread_files=False,
    refuses_faults=False,
    refuses_changing_rows=False,
    refuses_long_demonstrations=False,
    fingerprint_prefix="",
    fingerprints_skipped_eval_data=True,  # such a run began with streams that skipped nothing
)


def data_rules(fingerprint: str | None) -> DataRules:
    """Return the rules of the run that has stored this data fingerprint, or those of a new run for None."""
    if fingerprint is None or fingerprint.startswith(DEFAULT_RULES.fingerprint_prefix):
        return DEFAULT_RULES
    return VERSION_1_RULES


def with_streaming_as_begun(config: Config, stored_recipe: dict[str, Any]) -> Config:
    """Keep a run from streaming if it began by reading all rows, as each did whose recipe lacks `dataset_streaming`."""
    if stored_recipe.get("dataset_streaming", False) is False and not config.ignore_data_skip:
        return config.replace(dataset_streaming=False)
    return config


# The tensors


def with_current_names(tensors: Iterable[tuple[str, Value]], lm: Any) -> Iterator[tuple[str, Value]]:
    """Name a checkpoint's tensors as `lm` does. Format 2 may hold only the text class of a vision-language model."""
    from grpo.model.vision.towers import renamer  # it imports torch, which reading a run's logs does not need

    rename = renamer(lm)
    return ((rename(name), tensor) for name, tensor in tensors)


def current_moments(
    moments: Iterable[tuple[str, Value]], lm: Any, trained: Collection[str]
) -> Iterator[tuple[str, Value]]:
    """Yield the optimizer's moments of the `trained` weights. Format 2 has moments for the frozen towers too."""
    return ((key, moment) for key, moment in with_current_names(moments, lm) if key.rpartition(".")[0] in trained)


# The next step's rollouts, which formats 2 and 3 hold under `overlap_rollouts`

PENDING = "pending.json"


def stored_batch(checkpoint: Path, changed_keys: Iterable[str], say: Callable[[str], None]) -> StoredBatch | None:
    """Return the checkpoint's batch, unless a changed setting alters what a step samples, or how it is scored."""
    if not (checkpoint / PENDING).is_file():
        return None
    outdating = outdating_keys(changed_keys)
    if outdating:
        say(f"The pending batch is drawn again, from the same place in the data, since {outdating[0]} changed.")
        return None
    content = json.loads((checkpoint / PENDING).read_bytes())
    rollouts = {int(draw): list(map(_rollout, group)) for draw, group in content["rollouts"].items()}
    postponed = {int(draw): Cursor(**origin) for draw, origin in content["cursor"].pop("postponed", {}).items()}
    return StoredBatch(rollouts, Cursor(**content["cursor"], postponed=postponed), content["seconds"])


def _rollout(stored: dict[str, Any]) -> Rollout:
    sequences = ("prompt_ids", "completion_ids", "loss_mask", "sampler_logprobs", "images")
    as_tuples: dict[str, Any] = {key: tuple(stored.get(key, ())) for key in sequences}
    return Rollout(**stored | as_tuples)


# A final/ that does not record its step

COMPARED_VALUES = 2**14  # of each tensor
# Such a folder is moved aside and never replaced, since rounding the weights anew would not give it back.
WHY_KEEP_FINAL = ", since an earlier release wrote it, and other runs may have started from it"


def is_final_stale(newest: Path, newest_step: int, best_step: int | None, recipe: dict[str, Any]) -> bool:
    """Return whether a run has trained on since it wrote final/, by comparing that with its checkpoints' weights."""
    run = newest.parent
    sources = [newest]
    if recipe.get("load_best_model_at_end"):
        sources.append(run / f"checkpoint-{best_step}")
    matches = [_was_exported_from(source, run, recipe["precision"]) for source in sources]
    if matches[0] is None:
        return newest_step < recipe.get("start_step", 0) + (recipe["max_steps"] or 0)
    return not any(matches)


def _was_exported_from(checkpoint: Path, run: Path, precision: str) -> bool | None:
    """Return whether a run's final model has a checkpoint's weights, or None if they have no tensor to compare."""
    model = run / "final"
    if (checkpoint / "adapter_config.json").is_file():  # adapter/ was written with final/, and stands in for it
        model = run / "adapter"
        precision = "fp32"
    exported = defaultdict(list)
    for kind, values in _samples(model, precision):
        exported[kind].append(values)
    matches = [
        any(map(values.equal, exported[kind])) for kind, values in _samples(checkpoint, precision) if kind in exported
    ]
    return all(matches) if matches else None


def _samples(folder: Path, precision: str) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each weight's kind and first values. The kind leaves out the name's start, which an export may change."""
    from grpo.runtime.hardware import DTYPES  # it imports torch, which reading a run's logs does not need

    for path in folder.glob("*model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                kind = (*name.split(".")[-2:], *tensor.shape)
                yield kind, tensor.flatten()[:COMPARED_VALUES].to(DTYPES[precision], copy=True)

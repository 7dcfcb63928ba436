"""Find the checkpoint to resume, check that it fits the run, and load it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.checkpoint import format as checkpoint
from grpo.checkpoint.authorship import read_signed
from grpo.checkpoint.best_step import ranked_anew
from grpo.checkpoint.format import Checkpoint, RunRecord
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.shards import read_shards
from grpo.config.arguments import Arguments
from grpo.config.parts import map_sources
from grpo.config.recipe import Config
from grpo.config.resolve import Settings, without_recipe_keys
from grpo.config.tags import Tag
from grpo.console import Console
from grpo.engine.optimizer import OptimizerState
from grpo.errors import InputError
from grpo.model import lora
from grpo.model.language_model import LanguageModel
from grpo.model.towers import renamer
from grpo.numerics.loss_scale import ScaleRule
from grpo.types import Cursor, NumericsState, TrainState

DATA_KEYS = Config.keys_with(Tag.DATA)


def output_folder(arguments: Arguments) -> Path:
    if arguments.resume not in (None, "newest", "auto"):
        path = Path(str(arguments.resume)).expanduser()
        if not path.is_dir():
            raise InputError(f"There is no checkpoint '{path}' to resume.")
        if "output_dir" not in arguments.flags:
            return (path if checkpoint.list_checkpoints(path) else path.absolute().parent).absolute()
    name = arguments.explicit_settings(resuming=False)[0].settings.get("output_dir")
    return Path(str(Config.model_fields["output_dir"].default if name is None else name)).expanduser().absolute()


def find_checkpoint(resume: str | None, folder: RunFolder, console: Console) -> Checkpoint | None:
    """Return the checkpoint to resume, or None to start afresh. Raise if the folder is not free for this run."""
    found = None
    if resume is not None:
        source = folder.path if resume in ("newest", "auto") else Path(resume).expanduser().absolute()
        if checkpoint.position(source) or (source / checkpoint.STATE).exists():
            found = checkpoint.open_checkpoint(source)
        else:
            found, problems = checkpoint.newest_whole(source)
            for problem in problems:
                console.warn(f"{problem} Taking the checkpoint before it.")
        if found is None and resume != "auto":
            raise InputError(f"{source} holds no checkpoint to resume. Check the path, or use `--resume auto`.")
    if found is None or not found.path.parent.samefile(folder.path):
        folder.refuse_if_used(restartable=resume == "auto" or found is not None)
    folder.refuse_foreign_logs()
    return found


def stored_settings(resumed: Checkpoint | None, resume: str | None) -> dict[str, Any] | None:
    """Return the recipe and the DeepSpeed config that a resumed run continues with, unless its arguments differ.

    An earlier resume may have changed them, and stopped before its first save. So the run folder's settings win,
    except over an older checkpoint that was asked for by name.
    """
    if resumed is None:
        return None
    folder = resumed.path.parent
    is_named = Path(str(resume)).name == resumed.path.name
    if (is_named and [resumed.path] != checkpoint.list_checkpoints(folder)[-1:]) or not (own := read_signed(folder)):
        return {"recipe": _for_resuming(resumed.record.recipe, resumed), "ds_config": resumed.record.ds_config}
    return {"recipe": _for_resuming(own[0], resumed), "ds_config": without_recipe_keys(own[1])}


def _for_resuming(recipe: dict[str, Any], resumed: Checkpoint) -> dict[str, Any]:
    """Drop an `ignore_data_skip` that has had its effect, so that a later change of the data is refused again."""
    saved = resumed.record.recipe
    is_used_up = saved.get("ignore_data_skip") and all(saved.get(key) == recipe.get(key) for key in DATA_KEYS)
    return recipe | {"ignore_data_skip": False} if is_used_up else recipe


def starting_state(resumed: Checkpoint | None, record: RunRecord, total_steps: int, console: Console) -> TrainState:
    """Return the state to start from. Refuse a different run's checkpoint, and print the settings that changed."""
    scale_settings = record.ds_config.get("fp16", {})
    fresh_scale = ScaleRule(**scale_settings).start()
    if (start := record.recipe["start_step"]) > (resumed.state.step if resumed else 0):
        raise InputError(f"start_step is {start}, which this run has not reached. It is for a resumed run; lower it.")
    if resumed is None:
        return TrainState(NumericsState(fresh_scale), in_warm_start=record.recipe["warm_start_steps"] > 0)
    state, before = resumed.state, resumed.record
    earlier = {key: field.default for key, field in Config.model_fields.items()} | before.recipe  # for newer settings
    changes = {
        key: f"{key} {old!s:.200} -> {record.recipe[key]!s:.200}"
        for key, old in earlier.items()
        if old != record.recipe[key]
    }
    _refuse_different_run(resumed, record, changes)
    if before.data_fingerprint != record.data_fingerprint:
        console.say("The training data has changed. As ignore_data_skip asks, the run goes on from its first row.")
        cursor, warm_cursor = Cursor(draws=state.cursor.draws), Cursor(draws=state.warm_cursor.draws)
        state = replace(state, pending=None, cursor=cursor, warm_cursor=warm_cursor)
    elif record.recipe["ignore_data_skip"] and "start_step" not in changes:
        console.say("The training data is the same, so despite ignore_data_skip the run keeps its place in it.")
    if total_steps < state.step:
        raise InputError(f"{resumed.path} is past the run's {total_steps} steps. Raise max_steps or num_train_epochs.")
    if state.warm_step and not state.in_warm_start and record.recipe["beta"]:
        checkpoint.verify(resumed.path.parent / "reference")
    if before.ds_config.get("fp16", {}) != scale_settings:
        state = replace(state, numerics=replace(state.numerics, loss_scale=fresh_scale))
    differing = [key for key in changes if not _has_only_moved(key, before, record)]
    is_other_measure = before.held_out_fingerprint not in (None, record.held_out_fingerprint)
    if is_other_measure or any(Config.has_tag(key, Tag.HELD_OUT) for key in differing):
        if state.held_out_values:
            console.say("The rewards or the held-out rows have changed, so the best step is counted from here.")
        state = replace(state, held_out_values={})
    state = ranked_anew(state, record.recipe, resumed.path.parent)
    if before.ds_config != record.ds_config:
        changes["ds"] = f"DeepSpeed config {before.ds_config} -> {record.ds_config}"
    if "warm_start_steps" in changes and not state.in_warm_start:
        changes["warm_start_steps"] += " (no effect: the warm start has ended)"
    console.say(f"Resuming {resumed.path}" + "".join(f"\nChanged: {change}" for change in changes.values()))
    outdating = [key for key in differing if Config.has_tag(key, Tag.ROLLOUT)]
    if state.pending and outdating:
        console.say(f"The pending batch is drawn again, from the same place in the data, since {outdating[0]} changed.")
        state = replace(state, pending=None)
    return state


def _has_only_moved(key: str, before: RunRecord, now: RunRecord) -> bool:
    """Return whether the setting names the same Python files or the same data as before, in different folders."""
    if key == "data":  # the fingerprint stands for the rows, which leaves a mixture's weights
        return map_sources(bool, before.recipe[key]) == map_sources(bool, now.recipe[key])
    old, new = (re.sub(r"/[^'\"]*/(?=[^/'\"]+\.py:)", "", str(record.recipe.get(key))) for record in (before, now))
    return Config.has_tag(key, Tag.CODE) and old == new


def _refuse_different_run(resumed: Checkpoint, now: RunRecord, changes: dict[str, str]) -> None:
    before = resumed.record
    if before.model_fingerprint != now.model_fingerprint:
        raise InputError(
            f"{resumed.path} was trained from another model ({before.recipe['model']}) than {now.recipe['model']} now "
            "holds. Give that model, or start anew in another output_dir."
        )
    if before.data_fingerprint != now.data_fingerprint and not now.recipe["ignore_data_skip"]:
        changed_settings = "; ".join(changes[key] for key in DATA_KEYS if key in changes)
        cause = ", or else ".join(filter(None, [changed_settings, f"the rows of {now.recipe['data']} differ"]))
        raise InputError(
            f"The training data has changed since {resumed.path} was saved: {cause}. Restore it. Or go on with the "
            f"new data and the same optimizer, by adding `--ignore_data_skip --start_step {resumed.state.step}`. Or "
            f"start anew in another output_dir with `--model {resumed.path}`."
        )
    if change := next(filter(None, map(changes.get, Config.keys_with(Tag.ADAPTER))), None):
        raise InputError(
            f"A run cannot change its adapters or frozen weights ({change}). Start anew in another output_dir, from "
            f"the model in {resumed.path}."
        )


def restore_weights(path: Path, model: LanguageModel, optimizer_state: OptimizerState, *, is_lora: bool) -> None:
    weights = lora.read_adapter(model, path, lora.POLICY).items() if is_lora else read_shards(path, "model")
    trained, rename = optimizer_state.trained_names, renamer(model.lm)  # format 2 may hold the text class
    missing = set(trained)
    for name, value in weights:
        if (name := rename(name)) in trained:  # the rest are buffers, or frozen
            optimizer_state.load_master(name, value)
            missing.remove(name)
    if missing:
        raise InputError(
            f"{path} lacks the weight {min(missing)}. Resume it with the version of transformers that it was made with."
        )


def restore_tensors(
    path: Path, model: LanguageModel, optimizer_state: OptimizerState, updates: int, *, is_lora: bool
) -> None:
    restore_weights(path, model, optimizer_state, is_lora=is_lora)
    trained, rename = optimizer_state.trained_names, renamer(model.lm)
    for key, value in read_shards(path, "optimizer"):
        if rename(key).rpartition(".")[0] in trained:  # format 2 has moments for towers too
            optimizer_state.load_moment(rename(key), value)
    optimizer_state.updates = updates


def prepare_folder(
    folder: RunFolder, state: TrainState, resumed: Checkpoint | None, record: RunRecord, settings: Settings
) -> None:
    """Rewind the folder to `state`, and write the current settings to it."""
    folder.write_settings(record.recipe, settings.resolved_ds_config())  # first: it marks a run's folder
    if resumed and not resumed.path.parent.samefile(folder.path):
        folder.adopt(resumed)
    folder.rewind(state)

"""Find the checkpoint to resume, check that it fits the run, and load it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.checkpoint import format as checkpoint
from grpo.checkpoint import migrate
from grpo.checkpoint.authorship import read_own_settings
from grpo.checkpoint.backlog_file import read_backlog
from grpo.checkpoint.best_step import best_checkpoint, ranked_anew, verify_best, without_scores
from grpo.checkpoint.format import Checkpoint, Damaged, RunRecord
from grpo.checkpoint.log_gaps import as_ranges, missing_steps
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.shards import read_shards
from grpo.config.arguments import Arguments
from grpo.config.parts import map_sources
from grpo.config.public import without_arguments
from grpo.config.recipe import Config
from grpo.config.resolve import Settings, StoredSettings
from grpo.config.sections import SELF
from grpo.config.tags import Tag
from grpo.config.trust import is_signed_by_user
from grpo.console import Console
from grpo.engine.optimizer import OptimizerState
from grpo.errors import InputError
from grpo.files import START_ADAPTER, START_MODEL, to_json
from grpo.model.adapters import lora
from grpo.model.language_model import LanguageModel
from grpo.numerics.loss_scale import ScaleRule
from grpo.types import Cursor, NumericsState, StoredBatch, TrainState

DATA_KEYS = Config.keys_with(Tag.DATA)
FOLDER_OF_A_PYTHON_FILE = re.compile(r"/[^'\"]*/(?=[^/'\"]+\.py:)")


@dataclass(frozen=True)
class Start:
    """Where a run begins."""

    state: TrainState
    checkpoint: Checkpoint | None = None  # None for a new run
    batch: StoredBatch | None = None  # the first step's rollouts, if the checkpoint holds them


def output_folder(arguments: Arguments) -> Path:
    """Return the run's folder. A run that resumes a path stays in that path's run folder, unless a flag moves it."""
    if arguments.resume not in (None, "newest", "auto"):
        path = Path(str(arguments.resume)).expanduser()
        if not path.is_dir():
            raise InputError(f"There is no checkpoint '{path}' to resume.")
        if "output_dir" not in arguments.flags.settings:
            is_run_folder = bool(checkpoint.list_checkpoints(path))
            return path.absolute() if is_run_folder else path.absolute().parent
    name = arguments.merged(resuming=False)[0].settings.get("output_dir")
    if name is None:
        name = Config.model_fields["output_dir"].default
    return Path(str(name)).expanduser().absolute()


def find_checkpoint(resume: str | None, folder: RunFolder, console: Console) -> Checkpoint | None:
    """Return the checkpoint to resume, or None to start afresh. Raise if the folder is not free for this run."""
    found = None
    if resume is not None:
        source = source_folder(resume, folder.path)
        found, problems = open_source(source)
        for problem in problems:
            console.warn(f"{problem} Taking the checkpoint before it.")
        if found is None and resume != "auto":
            raise InputError(f"{source} holds no checkpoint to resume. Check the path, or use `--resume auto`.")
    if found is None or not found.path.parent.samefile(folder.path):
        folder.refuse_if_used(restartable=resume == "auto" or found is not None)
    folder.refuse_foreign_logs()
    return found


def source_folder(resume: str, run: Path) -> Path:
    return run if resume in ("newest", "auto") else Path(resume).expanduser().absolute()


def open_source(source: Path) -> tuple[Checkpoint | None, list[str]]:
    """Open a checkpoint, or a run folder's newest whole one. Also return what is wrong with each newer one."""
    if not checkpoint.position(source) and not (source / checkpoint.STATE).exists():
        return checkpoint.newest_whole(source)
    try:
        return checkpoint.open_checkpoint(source), []
    except Damaged as damage:
        raise Damaged(f"{damage} Resume {source.parent} instead, which takes its newest whole checkpoint.") from None


def own_starting_model(model: str, run: Path) -> str:
    """Return the run folder's own copy of the starting model if it has one, wherever the folder lay at first."""
    own = run / Path(model).name
    return str(own) if own.name in (START_MODEL, START_ADAPTER) and own.is_dir() else model


def stored_settings(resumed: Checkpoint | None, resume: str | None) -> StoredSettings | None:
    """Return the recipe and the DeepSpeed config that a resumed run continues with, unless its arguments differ.

    An earlier resume may have changed them, and stopped before its first save. So the run folder's settings win,
    except over an older checkpoint that was asked for by name.
    """
    if resumed is None:
        return None
    folder = resumed.path.parent
    is_named = Path(str(resume)).name == resumed.path.name
    is_older = [resumed.path] != checkpoint.list_checkpoints(folder)[-1:]
    stored = None if is_named and is_older else read_own_settings(folder)
    if stored is None:
        record = resumed.record
        is_signed = is_signed_by_user(record.recipe, resumed.signature)
        stored = StoredSettings(record.recipe, record.ds_config, resumed.path / checkpoint.STATE, is_signed)
    return replace(stored, recipe=_for_resuming(stored.recipe, resumed))


def _for_resuming(recipe: dict[str, Any], resumed: Checkpoint) -> dict[str, Any]:
    """Return the recipe with its starting model found, and with any token budget that has shrunk since it was written.

    A used `ignore_data_skip` is dropped, so that a later change of the data is refused again.
    """
    recipe = recipe | {"model": own_starting_model(recipe["model"], resumed.path.parent)}
    saved = resumed.record.recipe
    chosen = resumed.record.auto_budgets or {}
    recipe |= {key: saved[key] for key, tokens in chosen.items() if recipe.get(key) == tokens}
    is_used_up = saved.get("ignore_data_skip") and all(saved.get(key) == recipe.get(key) for key in DATA_KEYS)
    return recipe | {"ignore_data_skip": False} if is_used_up else recipe


def starting_point(resumed: Checkpoint | None, record: RunRecord, total_steps: int, console: Console) -> Start:
    """Return where the run begins. Refuse a different run's checkpoint, and print the settings that changed."""
    start_step = record.recipe["start_step"]
    if start_step > (resumed.state.step if resumed else 0):
        raise InputError(
            f"start_step is {start_step}, which this run has not reached. It is for a resumed run; lower it."
        )
    fresh_scale = ScaleRule(**record.ds_config.get("fp16", {})).start()
    if resumed is None:
        return Start(TrainState(NumericsState(fresh_scale), in_warm_start=record.recipe["warm_start_steps"] > 0))

    before = resumed.record
    changes = _changes(before, record)
    _verify_models(resumed, record)
    _refuse_different_run(resumed, record, changes)
    state = _with_place_in_data(resumed, record, changes, console)
    if total_steps < state.step:
        raise InputError(f"{resumed.path} is past the run's {total_steps} steps. Raise max_steps or num_train_epochs.")
    if before.ds_config.get("fp16", {}) != record.ds_config.get("fp16", {}):
        state = replace(state, numerics=replace(state.numerics, loss_scale=fresh_scale))
    differing = [key for key in changes if not _has_only_moved(key, before, record)]
    state = _with_comparable_scores(state, resumed, record, differing, console)
    state = _with_checked_logs(state, resumed, record, console)

    if before.ds_config != record.ds_config:
        changes["ds"] = f"DeepSpeed config {before.ds_config} -> {record.ds_config}"
    if "warm_start_steps" in changes and not state.in_warm_start:
        changes["warm_start_steps"] += " (no effect: the warm start has ended)"
    console.say(f"Resuming {resumed.path}" + "".join(f"\nChanged: {change}" for change in changes.values()))
    if before.data_fingerprint != record.data_fingerprint:
        return Start(state, resumed)
    state = replace(state, backlog=read_backlog(resumed.path, differing, console.say))
    return Start(state, resumed, migrate.stored_batch(resumed.path, differing, console.say))


def _changes(before: RunRecord, now: RunRecord) -> dict[str, str]:
    """Describe each setting that differs from the checkpoint's. One that the checkpoint lacks had its default."""
    earlier = {key: field.default for key, field in Config.model_fields.items()} | before.recipe
    current = json.loads(to_json(now.recipe))  # as a checkpoint would hold it
    return {key: _describe_change(key, old, current[key]) for key, old in earlier.items() if old != current[key]}


def _with_place_in_data(resumed: Checkpoint, now: RunRecord, changes: dict[str, str], console: Console) -> TrainState:
    """Return the checkpoint's state, with its cursors at the first row if the training data has changed."""
    state = resumed.state
    if resumed.record.data_fingerprint != now.data_fingerprint:
        console.say("The training data has changed. As ignore_data_skip asks, the run goes on from its first row.")
        return replace(
            state, cursor=Cursor(draws=state.cursor.draws), warm_cursor=Cursor(draws=state.warm_cursor.draws)
        )
    if now.recipe["ignore_data_skip"] and "start_step" not in changes:
        console.say("The training data is the same, so despite ignore_data_skip the run keeps its place in it.")
    return state


def _with_checked_logs(state: TrainState, resumed: Checkpoint, now: RunRecord, console: Console) -> TrainState:
    """Rank the evaluations as the settings now ask, and warn of the steps that the logs have lost."""
    run = resumed.path.parent
    gaps = missing_steps(run, resumed.logged)
    migrate.refuse_lost_scores(resumed.version, run, gaps.get("eval.jsonl", set()), now.recipe)
    state = ranked_anew(state, resumed, now.recipe)
    best = best_checkpoint(state, run)
    if best and now.recipe["load_best_model_at_end"]:
        verify_best(best)  # now, and not only once the run has ended
    for name, steps in gaps.items():
        console.warn(
            f"{run / name} has lost step {as_ranges(steps)}. The model does not depend on that, so the run goes on, "
            "and the gap stays."
        )
    return state


def _describe_change(key: str, old: Any, new: Any) -> str:
    return f"{key} {without_arguments(key, old)!s:.200} -> {without_arguments(key, new)!s:.200}"


def _verify_models(resumed: Checkpoint, now: RunRecord) -> None:
    """Raise if a model that the run needs from its own folder is damaged."""
    run = resumed.path.parent
    state = resumed.state
    model = Path(now.recipe["model"])
    start_anew = f"start anew in another output_dir, with {resumed.path} as the model"
    needs_reference = now.recipe["beta"] or now.recipe["teacher_model"] == SELF
    if state.warm_step and not state.in_warm_start and needs_reference:
        advice = f"The KL term needs it. Restore it, or resume with beta 0, or {start_anew}."
        checkpoint.verify(run / "reference", advice)
    if model in (run / START_MODEL, run / START_ADAPTER):
        for folder in {model, run / START_MODEL}:
            if (folder / checkpoint.CHECKSUMS).exists():
                checkpoint.verify(folder, "It is the model that the run began with. Restore that file from a copy.")


def _with_comparable_scores(
    state: TrainState, resumed: Checkpoint, now: RunRecord, differing: list[str], console: Console
) -> TrainState:
    """Forget the scores so far if a change means that later scores cannot be compared with them."""
    causes = [key for key in differing if Config.has_tag(key, Tag.HELD_OUT)]
    if not causes and resumed.record.held_out_fingerprint not in (None, now.held_out_fingerprint):
        causes = ["the held-out rows or a reward's source"]
    if causes or resumed.record.data_fingerprint != now.data_fingerprint:
        state = replace(state, task_changed_after=state.step)
    state = migrate.with_changed_metrics(state, differing)
    return without_scores(state, " and ".join(causes), console, state.evaluated_step) if causes else state


def _has_only_moved(key: str, before: RunRecord, now: RunRecord) -> bool:
    """Return whether the setting names the same Python files or the same data as before, in different folders."""
    # The fingerprints cover the rows, so only a mixture's weights and the held-out sets' names are compared here.
    if key == "data" or (key == "eval_data" and before.held_out_fingerprint):
        return map_sources(bool, before.recipe[key]) == map_sources(bool, now.recipe[key])
    old = FOLDER_OF_A_PYTHON_FILE.sub("", str(before.recipe.get(key)))
    new = FOLDER_OF_A_PYTHON_FILE.sub("", str(now.recipe.get(key)))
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
        cause = f"the rows of {now.recipe['data']} differ"
        if changed_settings:
            cause = f"{changed_settings}, or else {cause}"
        raise InputError(
            f"The training data has changed since {resumed.path} was saved: {cause}. Restore it. Or go on with the "
            f"new data and the same optimizer, by adding `--ignore_data_skip --start_step {resumed.state.step}`. Or "
            f"start anew in another output_dir with `--model {resumed.path}`."
        )
    state = resumed.state
    if "warm_start_steps" in changes and not state.in_warm_start and now.recipe["warm_start_steps"] > state.warm_step:
        raise InputError(
            f"This run is past its warm start, so it cannot take more of it ({changes['warm_start_steps']}). Set "
            f"warm_start_steps to {state.warm_step}, or start anew in another output_dir with `--model {resumed.path}`."
        )
    for key in Config.keys_with(Tag.ADAPTER):
        if key in changes:
            raise InputError(
                f"A run cannot change its adapters or frozen weights ({changes[key]}). Start anew in another "
                f"output_dir, from the model in {resumed.path}."
            )


def restore_weights(path: Path, model: LanguageModel, optimizer_state: OptimizerState, *, is_lora: bool) -> None:
    weights = lora.read_adapter(model, path, lora.POLICY).items() if is_lora else read_shards(path, "model")
    trained = optimizer_state.trained_names
    missing = set(trained)
    for name, value in migrate.with_current_names(weights, model.lm):
        if name in trained:  # the other tensors are buffers, or frozen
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
    moments = read_shards(path, "optimizer")
    for key, value in migrate.current_moments(moments, model.lm, optimizer_state.trained_names):
        optimizer_state.load_moment(key, value)
    optimizer_state.updates = updates


def prepare_folder(
    folder: RunFolder, state: TrainState, resumed: Checkpoint | None, record: RunRecord, settings: Settings
) -> None:
    """Rewind the folder to `state`, and write the current settings to it."""
    folder.write_settings(record.recipe, settings.resolved_ds_config())  # first, since they mark the folder as a run's
    if resumed and not resumed.path.parent.samefile(folder.path):
        folder.adopt(resumed, state, Path(record.recipe["model"]))
    folder.rewind(state)

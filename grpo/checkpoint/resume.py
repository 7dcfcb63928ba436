"""Find the checkpoint to resume, check that it fits the run, and load it."""

from pathlib import Path

from grpo.checkpoint import format as checkpoint
from grpo.checkpoint.format import Checkpoint
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.shards import read_shards
from grpo.config.recipe import Config
from grpo.config.resolve import Arguments
from grpo.console import Console
from grpo.errors import InputError
from grpo.model import lora
from grpo.numerics.loss_scale import ScaleRule
from grpo.training.plan import Plan
from grpo.training.progress import Progress
from grpo.training.run import Run

DATA_KEYS = ("data", "prepare", "columns", "fill_columns", "eval_fraction", "eval_data", "max_prompt_length", "seed")


def output_folder(arguments: Arguments) -> Path:
    if arguments.resume not in (None, "newest", "auto"):
        path = Path(str(arguments.resume)).expanduser()
        if not path.is_dir():
            raise InputError(f"There is no checkpoint '{path}' to resume.")
        if "output_dir" not in arguments.flags:
            return (path if checkpoint.list_checkpoints(path) else path.absolute().parent).absolute()
    name = arguments.explicit_settings(resuming=False)[0].get("output_dir", Config.model_fields["output_dir"].default)
    return Path(str(name)).expanduser().absolute()


def find_checkpoint(resume: str | None, folder: RunFolder, console: Console) -> Checkpoint | None:
    """The checkpoint to go on from, or None to start afresh in a folder that is free for it."""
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
    return found


def starting_progress(plan: Plan, found: Checkpoint | None, console: Console) -> Progress:
    """Refuses a checkpoint of another run, and lists the settings that have changed."""
    fresh_scale = ScaleRule(**plan.settings.ds.loss_scale).start()
    if found is None:
        return Progress(fresh_scale, warming=plan.config.warm_start_steps > 0)
    state, progress = found.state, Progress.from_json(found.state["progress"])
    before, now = state["recipe"], plan.config.stored()
    changes = {key: f"{key} {old} -> {now[key]}" for key, old in before.items() if old != now[key]}
    if state["model_fingerprint"] != plan.model_fingerprint:
        raise InputError(
            f"{found.path} was trained from another model ({before['model']}) than {now['model']} now holds. "
            "Give that model, or start anew in another output_dir."
        )
    if state["data_fingerprint"] != plan.data.fingerprint:
        cause = "; ".join(changes[key] for key in DATA_KEYS if key in changes) or f"the rows of {now['data']} differ"
        raise InputError(
            f"The training data has changed since {found.path} was saved: {cause}. Restore it, or start anew in "
            f"another output_dir with `--model {found.path}`."
        )
    for key in changes.keys() & {"lora_rank", "lora_alpha"}:
        raise InputError(f"A run cannot change its adapters ({changes[key]}). Start anew from its final model.")
    if plan.total_steps < progress.step:
        raise InputError(
            f"{found.path} is past the run's {plan.total_steps} steps. Raise max_steps or num_train_epochs."
        )
    if progress.warm_step and not progress.warming and plan.config.beta:
        checkpoint.verify(found.path.parent / "reference")
    if state["ds_config"].get("fp16", {}) != plan.settings.ds.loss_scale:
        progress.loss_scale = fresh_scale
    if state["ds_config"] != plan.settings.stored_ds_config():
        changes["ds"] = f"DeepSpeed config {state['ds_config']} -> {plan.settings.stored_ds_config()}"
    if "warm_start_steps" in changes and not progress.warming:
        changes["warm_start_steps"] += " (no effect: GRPO has begun)"
    console.say(f"Resuming {found.path}" + "".join(f"\nChanged: {change}" for change in changes.values()))
    return progress


def restore(run: Run, found: Checkpoint) -> None:
    state, trained = run.engine.state, dict(run.engine.model.lm.named_parameters())
    is_lora = run.config.lora_rank
    for name, value in lora.read_adapter(found.path, lora.POLICY) if is_lora else read_shards(found.path, "model"):
        if name in trained:  # the rest are buffers
            state.load_master(name, value)
    for name, value in read_shards(found.path, "optimizer"):
        state.load_moment(name, value)
    state.updates = run.progress.updates

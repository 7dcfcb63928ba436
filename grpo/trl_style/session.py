"""What a `GRPOTrainer` keeps between its calls: the user's model, and the run that trains it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from grpo.checkpoint.format import (
    CHECKSUMS,
    Checkpoint,
    list_checkpoints,
    locate,
    open_checkpoint,
    position,
    read_origin,
    starting_model,
)
from grpo.checkpoint.resume import open_source, own_starting_model, source_folder
from grpo.checkpoint.run_folder import RunFolder
from grpo.commands.train import train_command
from grpo.config.arguments import Arguments
from grpo.config.files import read_settings
from grpo.config.public import public_settings
from grpo.config.recipe import Config
from grpo.config.resolve import resolve
from grpo.config.translate import translate
from grpo.console import Console
from grpo.data.held_out import read_held_out
from grpo.device.hardware import native_precisions
from grpo.distributed.world import World
from grpo.engine.launch import joined_world
from grpo.errors import InputError
from grpo.files import check_output, to_json, writing
from grpo.functions import forgetting_instances
from grpo.inference.model import LoadedModel
from grpo.model.adapter_files import with_adapter
from grpo.model.image_processor import read_processor, write_processor
from grpo.model.loading import TASK, open_model, read_task, was_trained_in_4_bits
from grpo.model.pretrained import load_pretrained
from grpo.model.quantize import round_to_4_bits
from grpo.rollout.environments import load_environments
from grpo.rollout.rewards import reward_scorer
from grpo.trl_style import model_object
from grpo.trl_style.settings import DEFAULTS
from grpo.trl_style.snapshot import Snapshot
from grpo.types import Score


class Session:
    def __init__(self, model: Any, tokenizer: Any, peft_config: Any, settings: dict[str, Any]) -> None:
        unset_hf_deepspeed_config()  # TRL's own config for ZeRO-3 would make transformers shard what it loads
        options = translate(settings).settings
        self.trust_remote_code = bool(options.get("trust_remote_code"))
        # A model that is given by name alone is trained from its own files, and needs no copy in the run folder.
        is_name = isinstance(model, str | os.PathLike)
        model = starting_model(os.fspath(model)) if is_name else model
        self.name = model if is_name and tokenizer is None and peft_config is None else None
        self._processor_files: dict[str, bytes] = {}  # to save with the model, if the script has given no processor
        if is_name or tokenizer is None:
            name = model if is_name else model.config._name_or_path
            files = open_model(name, options.get("model_revision"), trust_remote_code=self.trust_remote_code)
            tokenizer, self._processor_files = tokenizer or files.tokenizer, read_processor(files.processor_folder)
        self.source = model if is_name else model.config._name_or_path  # for the model card
        if is_name:
            model = load_pretrained(files.weights_folder, trust_remote_code=self.trust_remote_code)
            if files.adapter:
                model = with_adapter(model, files.adapter, is_trainable=True)
                if model_object.changes_base_weights(model.active_peft_config):
                    self.name = None
        model_object.check_model(model, peft_config)
        if peft_config is not None:
            seed, train_vision = int(options.get("seed", DEFAULTS["seed"])), bool(options.get("train_vision"))
            model = model_object.with_new_adapter(model, peft_config, seed, train_vision=train_vision)
        self.model, self.processing_class = model, tokenizer
        self.newest: Checkpoint | None = None  # of the run whose weights the model holds
        self._holds_best_step = False  # and not the last, from which the run would go on
        self._qlora_task = b""  # the task.json of an adapter that was trained in 4 bits, which says so
        if is_name and files.is_qlora:
            self._take_4_bit_weights(files.folder)
        # The objects as they were when they last equalled the files of `name` or `run`.
        self._snapshot = Snapshot.of(self.model, self.processing_class) if self.name else None

    @property
    def run(self) -> Path | None:
        return self.newest.path.parent if self.newest else None

    @property
    def step(self) -> int:
        return self.newest.state.step if self.newest else 0

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def train(self, settings: dict[str, Any], resume: bool | str | os.PathLike[str] | None) -> Path:
        """Train, load the trained weights into the model object, and return the run folder."""
        run = Path(settings.get("output_dir") or str(DEFAULTS["output_dir"])).expanduser().absolute()
        checkpoint = "newest" if resume is True else os.fspath(resume) if resume else None
        model_object.check_model(self.model)  # again, since a script may have changed it
        self._refuse_own_generate()
        settings = self._with_frozen_parameters(settings)
        with joined_world() as world, self._model_offloaded(world):
            self._notice_edits(run, world, resuming=checkpoint is not None)
            resumed = world.on_rank0(partial(_checkpoint_to_resume, run, checkpoint))
            if resumed:
                settings |= world.on_rank0(partial(self._resuming_settings, resumed, settings))
            has_begun = bool(world.on_rank0(lambda: list_checkpoints(run)))
            if checkpoint is None and not has_begun:
                checkpoint = "auto"  # a run that died before its first checkpoint starts again
            elif checkpoint is None and self.run == run:
                checkpoint, settings = "newest", settings | {"start_step": self.step, "ignore_data_skip": True}
                resumed = self.newest
            elif checkpoint is None:
                raise InputError(
                    f"{run} holds a run. Go on with it by train(resume_from_checkpoint=True), or choose another "
                    "output_dir."
                )
            name = self.name or world.on_rank0(lambda: self._starting_model(run, checkpoint, resumed))
            flags = self._with_model(settings, name) | {"output_dir": str(run)}
            arguments = Arguments(flags, resume=checkpoint, defaults=DEFAULTS)
            saved_before = set(list_checkpoints(run))
            try:
                train_command(arguments)
            except BaseException:
                # Load the last checkpoint, so that `save_model()` works after Ctrl-C.
                if set(list_checkpoints(run)) - saved_before or (self.run == run and saved_before):
                    self._take_weights(run, Console(sys.stdout, silent=world.rank > 0))
                raise
            self._take_weights(run, Console(sys.stdout, silent=world.rank > 0))
            self._take_final_weights(run)
        return run

    def recipe_to_resume(self, output_dir: Any, resume: bool | str | os.PathLike[str] | None) -> dict[str, Any] | None:
        """Return the stored settings of the run that `resume` names, if it names one."""
        if not resume:
            return None
        source = Path(output_dir if resume is True or resume in ("newest", "auto") else resume).expanduser()
        recipe = (source.parent if position(source) else source) / "recipe.yaml"
        with suppress(InputError):  # the run then takes its checkpoint's own settings
            return read_settings(recipe) if recipe.is_file() else None
        return None

    @forgetting_instances()
    def evaluate(self, settings: dict[str, Any]) -> dict[str, Score]:
        with joined_world() as world, self._model_offloaded(world), TemporaryDirectory() as scratch:
            name = str(self.run) if self.run else self.name
            is_saved = all(world.gather(self._snapshot == Snapshot.of(self.model, self.processing_class)))
            if name is None or not is_saved:  # each rank writes its own copy, as they may be on several machines
                world.together(lambda: model_object.save_start(self.model, self._save_prompting, Path(scratch)))
                name = str(model_object.start_folder(self.model, Path(scratch)))
            arguments = Arguments(self._with_model(settings, name), defaults=DEFAULTS)
            config = resolve(arguments, native_precisions(world.device), ranks=world.size).config
            console, folder = Console(sys.stdout, silent=world.rank > 0), world.together(lambda: locate(config.model))
            model = LoadedModel(folder, world, console, config, revision=config.model_revision)
            model.prompt_as(config, environments := load_environments(config, world))
            held_out = world.together(lambda: read_held_out(config.data, config, model.prompts, console.say))
            rewards = world.together(lambda: reward_scorer(config, model.files.tokenizer, environments))
            return model.evaluator(held_out.examples, rewards, config, sets=held_out.sets).evaluate(self.step).metrics

    def save(self, folder: Path) -> None:
        """Save the model and its processing class. This runs no collective, since every rank has the whole model."""
        with writing(folder):
            model_object.save_model(self.model, folder)
            self._save_prompting(folder)
            (folder / CHECKSUMS).unlink(missing_ok=True)  # if this is the run's final/, its checksums are now stale
            if self._qlora_task:
                check_output(folder / TASK, lambda path: b'"widened"' in path.read_bytes())
                (folder / TASK).write_bytes(self._qlora_task)

    def _save_prompting(self, folder: Path) -> None:
        if self.processing_class is self.tokenizer:
            write_processor(self._processor_files, folder, {})
        self.tokenizer.save_pretrained(folder)
        if self.processing_class is not self.tokenizer:  # second, so that its chat template wins, as in TRL
            self.processing_class.save_pretrained(folder)

    def _with_frozen_parameters(self, settings: dict[str, Any]) -> dict[str, Any]:
        gets_adapters = bool(translate(settings).settings.get("lora_rank"))
        frozen = model_object.frozen_parameters(self.model, gets_adapters=gets_adapters)
        # `Config` parses the setting, which may be one name or a list.
        named = Config(model="", data="", frozen_parameters=settings.get("frozen_parameters")).frozen_parameters
        return settings | {"frozen_parameters": named + frozen}

    def _refuse_own_generate(self) -> None:
        base = self.model.get_base_model() if model_object.is_peft(self.model) else self.model
        if "generate" in vars(self.model) or "generate" in vars(base):
            raise InputError(
                "The model's `generate` was replaced, and the trainer's sampler would never call it. Remove it with "
                "`del model.generate`, and shape sampling with generation_kwargs, tools or an environment_factory."
            )

    def _resuming_settings(self, resumed: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that make a resumed run agree with the objects. Raise if it cannot."""
        if (frozen := settings["frozen_parameters"]) and not resumed.record.recipe.get("frozen_parameters"):
            raise InputError(
                f"{frozen[0]} is frozen, and this run has trained it from the start. Unfreeze it to go on as the run "
                f"began. Or start anew in another output_dir, with {resumed.path} as the model."
            )
        template = self.processing_class.chat_template or self.tokenizer.chat_template
        if not settings.get("chat_template") and template != self._chat_template_of(resumed.path):
            return {"chat_template": template}
        return {}

    def _notice_edits(self, run: Path, world: World, *, resuming: bool) -> None:
        """Start from the objects if they differ from the named model. Raise if continuing `run` would undo an edit."""
        if self._snapshot is None:
            return
        now = Snapshot.of(self.model, self.processing_class)
        if self.run != run:
            if self.run or any(world.gather(now != self._snapshot)):
                self.name = None
        elif not resuming and self._holds_best_step:
            raise InputError(
                "The model holds the best step's weights, and this run would go on from its last step. Set "
                "args.output_dir to a new folder to start from the best, or give resume_from_checkpoint."
            )
        elif not resuming and (edit := next(filter(None, world.gather(now.edit_since(self._snapshot))), None)):
            raise InputError(
                f"{edit} has changed since the last train(), and continuing that run would undo the change. Set "
                "args.output_dir to a new folder, to start a run from the changed model."
            )

    def _starting_model(self, run: Path, checkpoint: str | None, resumed: Checkpoint | None) -> str:
        if resumed:
            return own_starting_model(resumed.record.recipe["model"], resumed.path.parent)
        if checkpoint == "auto":  # in a folder that holds a run, the starting model is that run's reference
            folder = RunFolder(run, Console(sys.stdout))
            with folder.locked():
                folder.refuse_if_used(restartable=True)
                model_object.save_start(self.model, self._save_prompting, run)
        return str(model_object.start_folder(self.model, run))

    def _with_model(self, settings: dict[str, Any], name: str) -> dict[str, Any]:
        """Add the model, and the default that depends on another setting."""
        defaults = {"num_generations_eval": settings.get("num_generations", 8)}
        settings = settings | {key: value for key, value in defaults.items() if settings.get(key) is None}
        for key in () if name == self.name else ("model_revision", "model_init_kwargs"):  # the saved copy has neither
            settings.pop(key, None)
        return settings | {"model": name, "trust_remote_code": self.trust_remote_code}

    def _take_weights(self, run: Path, console: Console) -> None:
        saved = open_checkpoint(list_checkpoints(run)[-1], model_only=True)
        checkpoint, state = saved.path, saved.state
        if state.numerics.upcast_blocks and self.model.dtype == torch.float16:
            block = state.numerics.upcast_blocks[0]
            console.warn(f"{block} overflows fp16, so your model object is now in fp32, in which it works.")
            self.model.float()
        model_object.load_trained(self.model, saved, trust_remote_code=self.trust_remote_code)
        self._qlora_task = b""
        if model_object.is_peft(self.model) and was_trained_in_4_bits(checkpoint):
            console.say("The adapter was trained on 4-bit weights, so your model object now holds those, dequantized.")
            self._take_4_bit_weights(checkpoint)
        # A setting may have replaced the template.
        self.processing_class.chat_template = self.tokenizer.chat_template = self._chat_template_of(checkpoint)
        self._take_processor(checkpoint, console)
        self._snapshot = Snapshot.of(self.model, self.processing_class)
        self.newest = saved
        self._holds_best_step = False

    def _take_processor(self, checkpoint: Path, console: Console) -> None:
        """Take the run's image settings, which `processor_kwargs` or a resume may have set."""
        self._processor_files = read_processor(checkpoint)
        if (own := getattr(self.processing_class, "image_processor", None)) and self._processor_files:
            trained = type(own).from_pretrained(checkpoint)
            if trained.to_json_string() != own.to_json_string():
                console.say("The run used other image settings than your processor had, so it now has the run's.")
                self.processing_class.image_processor = trained

    def _take_final_weights(self, run: Path) -> None:
        """If final/ holds the best step in place of the last, load that step's checkpoint."""
        origin = read_origin(run / "final")
        if origin and origin.weights_of != origin.written_after:
            best = open_checkpoint(run / origin.weights_of, model_only=True)
            model_object.load_trained(self.model, best, trust_remote_code=self.trust_remote_code)
            if self._qlora_task:
                self._take_4_bit_weights(best.path)
            self._holds_best_step = True

    def _take_4_bit_weights(self, adapter: Path) -> None:
        round_to_4_bits(self.model.get_base_model())
        stored = read_task(adapter)
        task = stored | public_settings(stored) | {"load_in_4bit": True}  # an earlier release withheld nothing
        self._qlora_task = to_json(task, indent=1).encode()

    def _chat_template_of(self, checkpoint: Path) -> Any:
        return AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=self.trust_remote_code).chat_template

    @contextmanager
    def _model_offloaded(self, world: World) -> Iterator[None]:
        """Keep the model object in host memory meanwhile, then move it to this rank's device, where TRL leaves it."""
        model_object.move(self.model, "cpu")
        try:
            yield
        except BaseException:
            with suppress(torch.OutOfMemoryError):  # the traceback still holds the run's memory
                model_object.move(self.model, world.device)
            raise
        model_object.move(self.model, world.device)


def _checkpoint_to_resume(run: Path, resume: str | None) -> Checkpoint | None:
    return open_source(source_folder(resume, run))[0] if resume else None

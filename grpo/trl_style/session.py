"""What a `GRPOTrainer` keeps between its calls: the user's model, and the run that trains it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
    starting_model,
)
from grpo.checkpoint.resume import open_source, own_starting_model, source_folder
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.arguments import Arguments, resume_argument
from grpo.config.dialects.trl import Translation
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.config.public import public_settings
from grpo.config.resolve import resolve
from grpo.config.sections import AdapterConfig
from grpo.console import Console
from grpo.data.held_out import read_held_out
from grpo.engine.launch import joined_world
from grpo.errors import InputError
from grpo.files import check_output, to_json, writing
from grpo.functions import forgetting_instances
from grpo.inference.model import LoadedModel
from grpo.model.adapters.files import with_adapter
from grpo.model.adapters.quantize import round_to_4_bits
from grpo.model.loading import BASE_FINGERPRINT, TASK, ModelFiles, open_model, read_task
from grpo.model.pretrained import load_pretrained
from grpo.model.vision.image_processor import read_processor, write_processor
from grpo.rollout.environments import load_environments
from grpo.rollout.rewards import reward_scorer
from grpo.run import with_trainer
from grpo.runtime.hardware import native_precisions
from grpo.runtime.world import World
from grpo.trainer import Trainer
from grpo.trl_style import model_object
from grpo.trl_style.callbacks import TrainerCallbacks
from grpo.trl_style.mirror import Mirror, SavedStep
from grpo.trl_style.snapshot import Snapshot
from grpo.types import Score


class Session:
    """The script's model and tokenizer, and which saved step of which run they hold.

    Each `train()` has a `Trainer` of its own, so that it can change any setting, and frees the devices when it ends.
    A later call takes the optimizer's state from the checkpoint with which the earlier one ended.
    """

    def __init__(self, model: Any, tokenizer: Any, peft_config: Any, settings: dict[str, Any]) -> None:
        unset_hf_deepspeed_config()  # TRL's own config for ZeRO-3 would make transformers shard what it loads
        self.trust_remote_code = bool(settings.get("trust_remote_code"))
        self.saved: SavedStep | None = None
        self._processor_files: dict[str, bytes] = {}  # to save with the model, if the script has given no processor
        self._qlora_task = b""  # the task.json of an adapter that was trained in 4 bits, which says so
        is_name = isinstance(model, str | os.PathLike)
        self.source = starting_model(os.fspath(model)) if is_name else model.config._name_or_path
        # A model that is given by name alone is trained from its own files, and needs no copy in the run folder.
        self.name = self.source if is_name and tokenizer is None and peft_config is None else None
        if is_name or tokenizer is None:
            files = open_model(self.source, settings.get("model_revision"), trust_remote_code=self.trust_remote_code)
            tokenizer = tokenizer or files.tokenizer
            self._processor_files = read_processor(files.processor_folder)
        if is_name:
            model = self._load(files)
        model_object.check_model(model, peft_config)
        if peft_config is not None:
            seed = int(settings.get("seed", DEFAULTS["seed"]))
            train_vision = bool(settings.get("train_vision"))
            model = model_object.with_new_adapter(model, peft_config, seed, train_vision=train_vision)
        self.model = model
        self.processing_class = tokenizer
        if is_name and files.qlora_type:
            self._take_4_bit_weights(files.folder, files.qlora_type)
        # The objects as they were when they last equalled the files of `name` or `run`.
        self._snapshot = Snapshot.of(self.model, self.processing_class) if self.name else None

    @property
    def run(self) -> Path | None:
        return self.saved.checkpoint.parent if self.saved else None

    @property
    def step(self) -> int:
        return self.saved.state.step if self.saved else 0

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def train(
        self, flags: Translation, resume: bool | str | os.PathLike[str] | None, events: TrainerCallbacks | None
    ) -> Path:
        """Train, leave the trained weights in the model object, and return the run folder."""
        run = Path(flags.settings.get("output_dir") or DEFAULTS["output_dir"]).expanduser().absolute()
        model_object.check_model(self.model)  # again, since a script may have changed it
        self._refuse_own_generate()
        flags = flags.with_settings({"output_dir": str(run), "frozen_parameters": self._frozen_parameters(flags)})
        with joined_world() as world, self._model_offloaded(world):
            arguments = self._arguments(flags, run, resume_argument(resume), world)
            with_trainer(arguments, partial(self._train_with, events=events))
        return run

    @forgetting_instances()
    def evaluate(self, flags: Translation) -> dict[str, Score]:
        with joined_world() as world, self._model_offloaded(world), TemporaryDirectory() as scratch:
            name = str(self.run) if self.run else self.name
            is_saved = all(world.gather(self._snapshot == Snapshot.of(self.model, self.processing_class)))
            if name is None or not is_saved:  # each rank writes its own copy, as they may be on several machines
                world.together(lambda: model_object.save_start(self.model, self._save_prompting, Path(scratch)))
                name = str(model_object.start_folder(self.model, Path(scratch)))
            arguments = Arguments(self._with_model(flags, name), defaults=DEFAULTS)
            config = resolve(arguments, native_precisions(world.device), ranks=world.size).config
            console = Console(sys.stdout, silent=world.rank > 0)
            folder = world.together(lambda: locate(config.model))
            model = LoadedModel(folder, world, console, config, revision=config.model_revision)
            environments = load_environments(config, world)
            model.prompt_as(config, environments)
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

    def _load(self, files: ModelFiles) -> Any:
        model = load_pretrained(files.weights_folder, trust_remote_code=self.trust_remote_code)
        if not files.adapter:
            return model
        model = with_adapter(model, files.adapter, is_trainable=True)
        if model_object.changes_base_weights(model.active_peft_config):
            self.name = None
        return model

    def _train_with(self, trainer: Trainer, events: TrainerCallbacks | None) -> None:
        mirror = Mirror(self.model, trainer, follows_steps=events is not None)
        trainer.callbacks.before_hook = mirror.before_hook
        if events:
            events.follow(trainer.state, lacks_adapter=mirror.merges_adapter)
        try:
            trainer.train()
        finally:
            if mirror.saved:  # also after an error, so that `save_model()` works after Ctrl-C
                self._take_prompting(trainer, mirror.saved.checkpoint)
                self._snapshot = Snapshot.of(self.model, self.processing_class)
                self.saved = mirror.saved

    def _arguments(self, flags: Translation, run: Path, resume: str | None, world: World) -> Arguments:
        """Decide whether this call starts a run, resumes one, or continues that of the last call."""
        self._notice_edits(run, world, resuming=resume is not None)
        resumed = world.on_rank0(partial(_checkpoint_to_resume, run, resume))
        began_with = resumed.record.recipe["model"] if resumed else None
        folder = resumed.path.parent if resumed else run
        if resumed:
            flags = flags.with_settings(world.on_rank0(partial(self._resuming_settings, resumed, flags.settings)))
        elif resume is None and not world.on_rank0(lambda: list_checkpoints(run)):
            resume = "auto"  # a run that died before its first checkpoint starts again
        elif resume is None and self.saved and self.run == run:
            resume = "newest"
            began_with = self.saved.starting_model
            flags = flags.with_settings({"start_step": self.step, "ignore_data_skip": True})
        elif resume is None:
            raise InputError(
                f"{run} holds a run. Go on with it by train(resume_from_checkpoint=True), or choose another output_dir."
            )
        if self.name:
            name = self.name
        elif began_with:
            name = own_starting_model(began_with, folder)
        else:
            name = world.on_rank0(lambda: self._save_starting_model(run, is_new=resume == "auto"))
        return Arguments(self._with_model(flags, name), resume=resume, defaults=DEFAULTS)

    def _frozen_parameters(self, flags: Translation) -> list[str]:
        """Return the weights that the settings name as frozen, and those that the script has frozen."""
        named = AdapterConfig(frozen_parameters=flags.settings.get("frozen_parameters", [])).frozen_parameters
        gets_adapters = bool(flags.settings.get("lora_rank"))
        return named + model_object.frozen_parameters(self.model, gets_adapters=gets_adapters)

    def _refuse_own_generate(self) -> None:
        base = self.model.get_base_model() if model_object.is_peft(self.model) else self.model
        if "generate" in vars(self.model) or "generate" in vars(base):
            raise InputError(
                "The model's `generate` was replaced, and the trainer's sampler would never call it. Remove it with "
                "`del model.generate`, and shape sampling with generation_kwargs, tools or an environment_factory."
            )

    def _resuming_settings(self, resumed: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that make a resumed run agree with the objects. Raise if it cannot."""
        frozen = settings["frozen_parameters"]
        if frozen and not resumed.record.recipe.get("frozen_parameters"):
            raise InputError(
                f"{frozen[0]} is frozen, and this run has trained it from the start. Unfreeze it to go on as the run "
                f"began. Or start anew in another output_dir, with {resumed.path} as the model."
            )
        template = self.processing_class.chat_template or self.tokenizer.chat_template
        saved = AutoTokenizer.from_pretrained(resumed.path, trust_remote_code=self.trust_remote_code)
        if not settings.get("chat_template") and template != saved.chat_template:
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
            return
        if resuming:
            return
        if self.saved and self.saved.is_best_step:
            raise InputError(
                "The model holds the best step's weights, and this run would go on from its last step. Set "
                "args.output_dir to a new folder to start from the best, or give resume_from_checkpoint."
            )
        edit = world.first(now.edit_since(self._snapshot))
        if edit:
            raise InputError(
                f"{edit} has changed since the last train(), and continuing that run would undo the change. Set "
                "args.output_dir to a new folder, to start a run from the changed model."
            )

    def _save_starting_model(self, run: Path, *, is_new: bool) -> str:
        if is_new:  # in a folder that holds a run, the starting model is that run's reference
            folder = RunFolder(run, Console(sys.stdout))
            with folder.locked():
                folder.refuse_if_used(restartable=True)
                model_object.save_start(self.model, self._save_prompting, run)
        return str(model_object.start_folder(self.model, run))

    def _with_model(self, flags: Translation, name: str) -> Translation:
        """Add the model, and the default that depends on another setting."""
        settings = flags.settings | model_object.quantization_of(self.model)
        settings |= {"model": name, "trust_remote_code": self.trust_remote_code}
        if settings.get("num_generations_eval") is None:
            settings["num_generations_eval"] = settings.get("num_generations", 8)
        if name != self.name:
            settings.pop("model_revision", None)  # the saved copy has none
        return replace(flags, settings=settings)

    def _take_prompting(self, trainer: Trainer, checkpoint: Path) -> None:
        """Give the objects what else the run has trained with: its quantization, chat template and image settings."""
        self._qlora_task = b""
        if trainer.config.load_in_4bit and model_object.is_peft(self.model):
            if not model_object.quantization_of(self.model):
                trainer.console.say(
                    "The adapter was trained on 4-bit weights, so your model object now holds those, dequantized."
                )
            self._take_4_bit_weights(checkpoint, trainer.config.bnb_4bit_quant_type)
        template = trainer.plan.files.tokenizer.chat_template
        self.processing_class.chat_template = self.tokenizer.chat_template = template
        self._processor_files = read_processor(checkpoint)
        own = getattr(self.processing_class, "image_processor", None)
        if own and self._processor_files:
            trained = type(own).from_pretrained(checkpoint)
            if trained.to_json_string() != own.to_json_string():
                trainer.console.say(
                    "The run used other image settings than your processor had, so it now has the run's."
                )
                self.processing_class.image_processor = trained

    def _take_4_bit_weights(self, adapter: Path, quant_type: str) -> None:
        round_to_4_bits(self.model.get_base_model(), quant_type)
        stored = read_task(adapter)
        task = stored | public_settings(stored) | {"load_in_4bit": True}  # an earlier release withheld nothing
        if model_object.quantization_of(self.model):  # the run began with a dequantized copy of this object's base
            task.pop(BASE_FINGERPRINT, None)
        self._qlora_task = to_json(task, indent=1).encode()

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

"""TRL's trainer class. Importing it is quick: torch is imported when one is made."""

import json
import os
import sys
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from grpo.config.dialects.trl import Translation, translate
from grpo.console import Console, number
from grpo.errors import GrpoError, InputError
from grpo.files import to_json, write_text
from grpo.runtime.process import prepare_process
from grpo.specs import Spec
from grpo.trl_style.config import GRPOConfig
from grpo.trl_style.history import read_history, summary, with_trl_names
from grpo.trl_style.ranks import Ranks
from grpo.trl_style.settings import is_config, launcher_settings, settings_of, step_counts, updates_per_step
from grpo.trl_style.unchanged import Unchanged, changed_in_training
from grpo.trl_style.unsupported import TRAINER_METHODS, TRAINER_NAMES, OutdatedModel, Unsupported, missing

# For an environment whose `reset` writes the whole prompt. The row count is a multiple of most batch sizes.
EMPTY_PROMPTS = [{"prompt": [{"role": "user", "content": ""}]}] * 1920
# A run reads these attributes once, at its start.
GIVEN_TO_THE_RUN = (
    "args", "model", "processing_class", "train_dataset", "eval_dataset", "reward_funcs", "reward_processing_classes",
    "tools", "environment_factory", "quantization_config",
)  # fmt: skip
Folder = str | os.PathLike[str]


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, Any]


class GRPOTrainer:
    """A trainer with TRL's interface. Each `train()` continues the last, and leaves the trained weights in `model`."""

    _is_training = False
    _has_events = False  # whether the current train() calls transformers' callbacks, and keeps `model` up to date

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        peft_config: Any = None,
        tools: list[Any] | None = None,
        environment_factory: Any = None,
        quantization_config: Any = None,
        **others: Any,
    ) -> None:
        prepare_process()
        from transformers import TrainerState

        from grpo.trl_style.callbacks import TrainerCallbacks
        from grpo.trl_style.session import Session

        unknown = [name for name, value in others.items() if value is not None and value != (None, None)]
        if unknown:
            raise InputError(f"GRPOTrainer does not take {', '.join(unknown)}. docs/trl.md lists what it takes.")
        for name, advice in TRAINER_METHODS.items():
            if hasattr(type(self), name):
                raise InputError(f"{type(self).__name__}.{name} would never be called. {advice}")
        if args is not None and not is_config(args):
            raise InputError(f"`args` must be a GRPOConfig, of this package or of TRL, not {type(args).__name__}.")
        self.args = args or GRPOConfig()
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.reward_funcs = _listed(reward_funcs)
        self.reward_processing_classes = _listed(reward_processing_classes)
        if self.reward_processing_classes and len(self.reward_processing_classes) != len(self.reward_funcs):
            raise InputError("Give one of reward_processing_classes for each of reward_funcs; None for a function.")
        self.tools = tools
        self.environment_factory = environment_factory
        self.quantization_config = quantization_config
        self.accelerator = Ranks()
        self.hub_model_id = self.args.hub_model_id
        ranks = self.accelerator
        self.state = TrainerState(
            epoch=0.0, is_world_process_zero=ranks.is_main_process, is_local_process_zero=ranks.is_local_main_process
        )
        self.callbacks: list[Any] = []
        for callback in callbacks or []:
            self.add_callback(callback)
        self._events = TrainerCallbacks(self)
        self._console = Console(sys.stdout, silent=not ranks.is_main_process)
        self._session = Session(model, processing_class, peft_config, self._flags().settings)
        self._events.emit("on_init_end")

    def __getattr__(self, name: str) -> Any:
        raise missing("GRPOTrainer", name, TRAINER_NAMES)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_training and name in GIVEN_TO_THE_RUN:
            if value is getattr(self, name):
                return
            raise changed_in_training(name)
        # TRL's constructor overwrites what a subclass has set before it. Scripts set an optimizer to None to free it.
        is_harmless = "_session" not in vars(self) or (value is None and name in ("optimizer", "lr_scheduler"))
        if name in TRAINER_NAMES and not is_harmless:
            raise Unsupported(f"Setting this GRPOTrainer's '{name}' would have no effect. {TRAINER_NAMES[name]}")
        super().__setattr__(name, value)

    @property
    def model(self) -> Any:
        """The model object. While it lacks the weights that are being trained, a stand-in refuses its use."""
        if self._is_training and not self._has_events:
            return OutdatedModel(self._session.model, "It is kept up to date if the trainer has a TrainerCallback.")
        if self._is_training and self._events.has_untrained_model:
            return OutdatedModel(self._session.model, "It lacks the adapter that lora_rank adds. Use peft_config.")
        return self._session.model

    @model.setter
    def model(self, model: Any) -> None:
        self._session.model = model

    @property
    def model_wrapped(self) -> Any:
        """The same as `model`, since the object is never wrapped. TRL's callbacks sample from it."""
        return self.model

    @property
    def processing_class(self) -> Any:
        return self._session.processing_class

    @processing_class.setter
    def processing_class(self, processing_class: Any) -> None:
        self._session.processing_class = processing_class

    @property
    def control(self) -> Any:
        return self._events.control

    def train(self, resume_from_checkpoint: bool | Folder | None = None) -> TrainOutput:
        """Train for `args.num_train_epochs` or `args.max_steps` more, on a schedule of its own, as TRL does."""
        if self.train_dataset is None and (self.environment_factory is None or (self.args.max_steps or 0) <= 0):
            raise InputError("GRPOTrainer needs a train_dataset, or else an environment_factory and max_steps.")
        self._refuse_in_training("train()")
        last_run = self._session.run
        last_step = self._session.step
        if last_run is None:  # later calls continue the first call's run
            resume_from_checkpoint = resume_from_checkpoint or self.args.resume_from_checkpoint
        flags = self._flags()
        has_own_log = type(self).log is not GRPOTrainer.log or "log" in vars(self)
        # A script may add a callback on rank 0 alone, and the ranks must still take the same path.
        self._has_events = any(self.accelerator.gather_for_metrics([bool(self._events.callbacks) or has_own_log]))
        self._events.updates_per_step = updates_per_step(flags, self.accelerator.num_processes)
        unchanged = Unchanged(self._given_to_the_run)
        flags = flags.with_settings(self._training_settings(flags.settings, unchanged))

        self._is_training = True
        samples_ahead = flags.settings.get("max_staleness") or flags.settings.get("overlap_rollouts")
        may_have_server = flags.settings.get("use_vllm") or flags.settings.get("sampler")
        Ranks.are_scoring_apart = bool(samples_ahead and may_have_server)
        try:
            run = self._session.train(flags, resume_from_checkpoint, self._events if self._has_events else None)
        finally:
            self._is_training = False
            Ranks.are_scoring_apart = False
        unchanged.check()  # without a callback, only a reward or a tool can have made a change

        metrics = self._take_history(run, since_step=last_step if run == last_run else 0)
        self.log(dict(metrics))
        self._events.emit("on_train_end")
        if self.args.push_to_hub:
            self.save_model()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, Any]:
        """Return the mean rewards of completions that are sampled as in training, and those of each named set."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(rows, str) and isinstance(self.eval_dataset, Mapping):
            rows = self.eval_dataset.get(rows, rows)
        if rows is None:
            raise InputError("There is nothing to evaluate on. Give an eval_dataset.")
        self._refuse_in_training("evaluate()")
        scores = self._session.evaluate(self._flags().with_settings({"data": rows}))
        metrics = with_trl_names(scores, f"{metric_key_prefix}_")
        self._events.report_evaluation(metrics)
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Give the figures to the callbacks, and add those that are new to the last step's line of the history."""
        self._events.emit("on_log", logs=logs)
        for line in self.state.log_history[-1:]:
            line.update(logs | line)

    def add_callback(self, callback: Any) -> None:
        """Add one of transformers' callbacks or of this trainer's. A class is instantiated."""
        from grpo.trl_style.callbacks import refuse_events_inside_updates

        instance = callback() if isinstance(callback, type) else callback
        refuse_events_inside_updates(instance)
        self.callbacks.append(instance)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return the callback, or the first of this class, or None if there is none."""
        for index, own in enumerate(self.callbacks):
            if own is callback or (isinstance(callback, type) and isinstance(own, callback)):
                return self.callbacks.pop(index)
        return None

    remove_callback = pop_callback

    def save_model(self, output_dir: Folder | None = None) -> None:
        """Save the model or its adapter, with the tokenizer or processor. With `args.push_to_hub`, also upload it."""
        if self.is_world_process_zero():
            folder = Path(output_dir or self.args.output_dir)
            self._write_model(folder)
            try:
                if self.args.push_to_hub:
                    self._upload(folder, "Model save")
            except GrpoError as error:  # the script goes on, since the model is safe
                self._console.warn(str(error))

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> str | None:
        """Save the model with its card in `output_dir`, and upload it. Return the commit's address, on rank 0."""
        if not self.is_world_process_zero():
            return None
        folder = Path(self.args.output_dir)
        self._write_model(folder)
        if card:
            self.create_model_card(**card)
        return self._upload(folder, commit_message, token, revision)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Any = None
    ) -> None:
        if self.is_world_process_zero():
            self._write_card(Path(self.args.output_dir), model_name, dataset_name, tags)

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        lines = [f"  {key}: {number(value) if isinstance(value, float) else value}" for key, value in metrics.items()]
        self._console.say("\n".join([f"{split} metrics:", *lines]))

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        """Write SPLIT_results.json in `output_dir`, and with `combined` add the metrics to all_results.json."""
        self._write_json(f"{split}_results.json", metrics)
        if combined and self.is_world_process_zero():
            earlier = Path(self.args.output_dir, "all_results.json")
            self._write_json(earlier.name, (json.loads(earlier.read_bytes()) if earlier.exists() else {}) | metrics)

    def save_state(self) -> None:
        self._write_json("trainer_state.json", vars(self.state))

    def end(self) -> None:
        self.accelerator.end_training()

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    def _flags(self) -> Translation:
        """Return what the script has set, under this trainer's keys."""
        script = settings_of(self.args)
        for note in script.notes:
            self._console.say_once(note)
        if self.args.use_cpu and self.accelerator.device.type != "cpu":
            raise InputError('use_cpu is not taken on a machine with a GPU. Set CUDA_VISIBLE_DEVICES="".')
        rewards = [
            {"name": reward, "args": {"tokenizer": tokenizer}} if tokenizer and Spec.of(reward).is_model else reward
            for reward, tokenizer in zip_longest(self.reward_funcs, self.reward_processing_classes)
            if reward is not None
        ]
        settings = script.for_the_run | {"rewards": rewards}
        if not (settings.get("deepspeed") or settings.get("ds")):
            settings |= launcher_settings()
        optional = {key: getattr(self, key) for key in ("tools", "environment_factory", "quantization_config")}
        flags = translate(settings | {key: value for key, value in optional.items() if value})
        return flags.with_settings(step_counts(self.args, flags, self.accelerator.num_processes))

    def _training_settings(self, given: dict[str, Any], unchanged: Unchanged) -> dict[str, Any]:
        """Return the settings that the trainer's datasets and callbacks make."""
        callbacks = _listed(given.get("callbacks"))
        callbacks += [callback for callback in self.callbacks if callback not in self._events.callbacks]
        if self._has_events:
            callbacks.append(self._events)
        is_scheduled = str(getattr(self.args.eval_strategy, "value", self.args.eval_strategy)) != "no"
        return {
            "data": EMPTY_PROMPTS if self.train_dataset is None else self.train_dataset,
            "eval_data": self.eval_dataset,  # even if only `evaluate()` reads it, its rows must not be trained on
            "eval_on_schedule": given.get("eval_on_schedule", is_scheduled or self.eval_dataset is None),
            "callbacks": [*callbacks, unchanged] if callbacks else [],
        }

    def _take_history(self, run: Path, since_step: int) -> dict[str, Any]:
        """Bring `state` up to date with the run, and return the summary of the steps after `since_step`."""
        state = self.state
        updates = self._events.updates_per_step
        if not (self._has_events and self.is_world_process_zero()):  # or else the events have kept it up to date
            state.log_history = read_history(run, updates, with_start=bool(self.args.eval_on_start))
            state.max_steps = state.global_step = self._session.step * updates
            state.epoch = state.log_history[-1]["epoch"] if state.log_history else 0.0
        if self._session.saved:
            self._events.take_best(self._session.saved.state, run)
        lines = [line for line in state.log_history if line["step"] > since_step * updates]
        return summary(lines) | {"epoch": state.epoch}

    def _given_to_the_run(self) -> dict[str, Any]:
        """Return, by name, what a script could change in place while a run has its own copy."""
        given = {f"args.{key}": value for key, value in settings_of(self.args).for_the_run.items()}
        given |= {name: getattr(self, name) for name in ("reward_funcs", "reward_processing_classes", "tools")}
        for name in ("train_dataset", "eval_dataset"):
            rows = getattr(self, name)
            given[name] = len(rows) if isinstance(rows, list | dict) else None
        added_at_any_time = self._events.callbacks if self._has_events else []
        given["callbacks"] = [callback for callback in self.callbacks if callback not in added_at_any_time]
        given["The chat template"] = self.processing_class.chat_template
        given["requires_grad"] = [weight.requires_grad for weight in self._session.model.parameters()]
        return given

    def _write_model(self, folder: Path) -> None:
        if isinstance(self.model, OutdatedModel):
            raise InputError(f"The model cannot be saved now; ask for a checkpoint instead. {self.model.refusal}")
        self._session.save(folder)

    def _refuse_in_training(self, call: str) -> None:
        if self._is_training:
            raise InputError(f"{call} cannot be called during train(). A callback can set control.should_evaluate.")

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        if self.is_world_process_zero():
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            write_text(Path(self.args.output_dir, name), to_json(content, indent=1))

    def _write_card(self, folder: Path, name: str | None = None, dataset: str | None = None, tags: Any = None) -> None:
        from grpo.trl_style import hub, model_object

        name = name or self._repository.rpartition("/")[2]
        is_adapter = model_object.is_peft(self._session.model)
        if not hub.write_card(folder, name, self._session.source, dataset, _listed(tags), is_adapter=is_adapter):
            self._console.say(f"{folder / 'README.md'} is your own, so it stays as the model card.")

    def _upload(self, folder: Path, message: str, token: str | None = None, revision: str | None = None) -> str:
        from grpo.trl_style import hub

        if not hub.has_card(folder):
            self._write_card(folder)
        self._events.emit("on_push_begin")
        with hub.publishable_copy(self._session.save, folder) as copy:
            self.hub_model_id, commit = hub.upload(copy, self._repository, self.args, message, token, revision)
        self._console.say(f"Uploaded {folder} to {commit}")
        return commit

    @property
    def _repository(self) -> str:
        return self.args.hub_model_id or self.hub_model_id or Path(self.args.output_dir).absolute().name


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]

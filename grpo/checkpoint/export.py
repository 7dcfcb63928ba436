"""Write the policy as a folder that transformers or peft loads."""

import copy
import json
import os
import shutil
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from grpo.checkpoint.original_layout import Tensors, check_layout, in_original_layout, with_new_embeddings
from grpo.checkpoint.shards import refuse_non_finite, use_standard_names, write_shards
from grpo.config.public import public_settings
from grpo.config.recipe import Config, RunConfig
from grpo.config.tags import Tag
from grpo.engine.optimizer import OptimizerState
from grpo.files import to_json, writing
from grpo.model.adapters import lora
from grpo.model.adapters.files import ADAPTER_CONFIG
from grpo.model.language_model import LanguageModel
from grpo.model.loading import BASE_FINGERPRINT, TASK, ModelFiles
from grpo.model.vision.image_processor import read_processor, write_processor
from grpo.runtime.world import World
from grpo.types import Example, Ids

# Files that a server may read and transformers does not save.
COPIED_FILES = ("tokenizer.model", "configuration_*.py", "modeling_*.py", "tokenization_*.py")


def task_record(recipe: dict[str, Any], example: Example, date: datetime) -> dict[str, Any]:
    """Return the settings that `grpo generate` needs in order to prompt the model as training did."""
    task = {key: value for key, value in public_settings(recipe).items() if Config.has_tag(key, Tag.TASK)}
    return task | {"text_prompts": isinstance(example.row["prompt"], str), "date": date.isoformat()}


@dataclass(frozen=True)
class ModelWriter:
    """Writes model folders. All ranks call each method, since the weights may be sharded."""

    model: LanguageModel
    optimizer_state: OptimizerState
    files: ModelFiles
    stop_ids: Ids
    task: dict[str, Any]
    config: RunConfig
    world: World

    def write_trained(self, folder: Path, dtype: torch.dtype, upcast_blocks: tuple[str, ...]) -> None:
        """Write the trainable weights, which are the whole model or the adapter, under their in-memory names."""
        if self.config.lora_rank:
            self._write_adapter(folder, dtype)
        else:
            weights = _rounded(self.optimizer_state.masters(), dtype)
            write_shards(folder, "model", with_buffers(self.model, weights), self.world)
            model_config = copy.deepcopy(self.model.lm.config)
            model_config.dtype = dtype
            model_config.architectures = [type(self.model.lm).__name__]
            self.world.on_rank0(writing(folder)(lambda: model_config.save_pretrained(folder)))
        self._write_prompting(folder, upcast_blocks)

    def write_final(self, folder: Path, dtype: torch.dtype, upcast_blocks: tuple[str, ...]) -> None:
        """Write the whole model, with any adapter merged in, in the starting model's file layout."""
        files = self.files
        # Frozen weights are left out, so they are copied from the starting model, and not rounded to `dtype`.
        copied = set() if files.quantization else self.model.frozen
        weights: Tensors = (entry for entry in self.optimizer_state.masters() if entry[0] not in copied)
        if self.config.lora_rank:
            state = self.optimizer_state
            host = torch.device("cpu")
            weights = lora.merged(self.model, state.working_weights(host), state.lazy_masters(host))
        shapes = with_new_embeddings(self.model, files.shapes)
        tensors = in_original_layout(self.model, with_buffers(self.model, _rounded(weights, dtype)), shapes, files)
        write_shards(folder, "model", tensors, self.world)

        @writing(folder)
        def finish() -> None:
            use_standard_names(folder)
            check_layout(folder, shapes)
            (folder / "config.json").write_text(
                json.dumps(self._final_config(dtype), indent=2) + "\n", encoding="utf-8"
            )
            for path in chain.from_iterable(map(files.weights_folder.glob, COPIED_FILES)):
                shutil.copyfile(path, folder / path.name)

        self.world.on_rank0(finish)
        self._write_prompting(folder, upcast_blocks)

    def _final_config(self, dtype: torch.dtype) -> dict[str, Any]:
        """Return the starting model's config.json, with the new dtype and any change to the embeddings."""
        model_config = _with_dtype(self.files.stored_config, str(dtype).removeprefix("torch."))
        model_config = without_origin(model_config)
        if self.model.has_new_embeddings:
            for part in (model_config, model_config.get("text_config") or {}):
                part["tie_word_embeddings"] = self.model.config.tie_word_embeddings
                if "vocab_size" in part:
                    part["vocab_size"] = self.model.config.vocab_size
        return model_config

    def _write_adapter(self, folder: Path, dtype: torch.dtype) -> None:
        masters = _rounded(self.optimizer_state.masters(), dtype)
        weights = {name: weight.cpu() for name, weight in masters if self.world.rank == 0}

        @writing(folder)
        def write() -> None:
            refuse_non_finite(weights)
            lora.save_adapter(folder, self.model, weights, self.files.as_base(), self.files.adapter)

        self.world.on_rank0(write)

    def _write_prompting(self, folder: Path, upcast_blocks: tuple[str, ...]) -> None:
        """Write the tokenizer, the processor, the stop tokens and the task."""

        @writing(folder)
        def write() -> None:
            generation = copy.deepcopy(self.files.generation_config)
            generation.eos_token_id = list(self.stop_ids) or None
            generation.to_json_file(folder / "generation_config.json")  # `save_pretrained` refuses some that load well
            self.files.tokenizer.save_pretrained(folder)
            write_processor(read_processor(self.files.processor_folder), folder, self.config.processor_kwargs)
            if self.config.chat_template:  # the processor would prefer this file to the tokenizer's new template
                (folder / "chat_template.json").unlink(missing_ok=True)
            if self.files.trust_remote_code:  # without its code, the folder could not be loaded
                for path in self.files.weights_folder.glob("*.py"):
                    shutil.copyfile(path, folder / path.name)
            task = self.task | {"widened": upcast_blocks}
            if (folder / ADAPTER_CONFIG).exists():
                task[BASE_FINGERPRINT] = self.files.local_fingerprint
            (folder / TASK).write_text(to_json(task, indent=1), encoding="utf-8")

        self.world.on_rank0(write)


def with_buffers(model: LanguageModel, weights: Tensors) -> Tensors:
    """Return all tensors of a model's files: these weights, and its persistent buffers."""
    persistent = model.lm.state_dict().keys()
    buffers = [(lora.stock_name(name), buffer) for name, buffer in model.lm.named_buffers() if name in persistent]
    return chain(weights, buffers)


def _rounded(weights: Tensors, dtype: torch.dtype) -> Tensors:
    return ((name, lora.working_copy(name, weight, dtype)) for name, weight in weights)


def without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the path that a config was once loaded from, which transformers 4 wrote into it and its sub-configs."""
    kept = {key: value for key, value in config.items() if key != "_name_or_path" or not os.path.isabs(str(value))}
    return {key: without_origin(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return a stored config with a new dtype, under whichever of the two keys it uses, in `text_config` too."""
    keys = config.keys() & {"dtype", "torch_dtype"}
    config = config | dict.fromkeys(keys or ["dtype"], dtype)
    text_config = config.get("text_config")
    if isinstance(text_config, dict):
        config["text_config"] = text_config | dict.fromkeys(text_config.keys() & {"dtype", "torch_dtype"}, dtype)
    return config

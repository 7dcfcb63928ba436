"""Find a model's files, and load them to host memory."""

import json
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpo.errors import InputError, first_line
from grpo.files import START_MODEL, read_bytes
from grpo.model.adapters.files import ADAPTER_CONFIG, load_embeddings, stored_vocabulary, with_adapter
from grpo.model.adapters.quantize import round_to_4_bits
from grpo.model.language_model import LanguageModel
from grpo.model.pretrained import (
    DEQUANTIZERS,
    Shapes,
    fingerprint,
    load_pretrained,
    quantization_of,
    saved_shapes,
    skeleton,
    stored_tensors,
)
from grpo.model.rounding import round_stochastically
from grpo.model.vision.image_processor import has_processor
from grpo.readers.text import detect_encoding, open_text

TASK = "task.json"  # in every model folder that a run writes
BASE_FINGERPRINT = "base_fingerprint"  # in an adapter's task.json, if its base model is a local folder


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder and everything in it except the weights, so that input can be checked before they load."""

    name: str
    folder: Path
    config: Any
    tokenizer: Any
    generation_config: Any
    base_folder: Path | None = None  # if the model is an adapter, the folder of its base model
    commit: str | None = None  # set if the model comes from the hub
    stored_config: dict[str, Any] = field(default_factory=dict)  # config.json as it is, except for any quantization
    shapes: Shapes = field(default_factory=dict)  # the stored tensors' shapes, as they would be unquantized
    trust_remote_code: bool = False
    is_resized: bool = False  # an adapter brings embeddings of another size, and `config` has the new size
    local_fingerprint: str | None = None  # the hash of the weights in `weights_folder`, unless they are the hub's

    @property
    def weights_folder(self) -> Path:
        return self.base_folder or self.folder

    @property
    def processor_folder(self) -> Path:
        return self.folder if has_processor(self.folder) else self.weights_folder

    @property
    def adapter(self) -> Path | None:
        return self.folder if self.base_folder else None

    @property
    def adapter_config(self) -> dict[str, Any]:
        return _read_json(self.adapter / ADAPTER_CONFIG) if self.adapter else {}

    @property
    def qlora_type(self) -> str | None:
        """The 4-bit format of the weights on which the adapter was trained, if it was trained so."""
        if self.adapter is None or not was_trained_in_4_bits(self.adapter):
            return None
        return read_task(self.adapter).get("bnb_4bit_quant_type", "nf4")

    @property
    def quantization(self) -> str | None:
        """The format from which the weights are dequantized as they load."""
        return quantization_of(self.config)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which transformers loads the weights."""
        weights = (tensor for _, tensor in stored_tensors(self.weights_folder) if tensor.is_floating_point())
        return self.config.dtype or next(weights).dtype

    def as_base(self) -> dict[str, Any]:
        """Return the keys of peft's config with which a new adapter names these weights."""
        if not self.adapter:
            return {"base_model_name_or_path": self.name, "revision": self.commit}
        if self.local_fingerprint:  # the folder may have moved since the adapter named it
            return {"base_model_name_or_path": str(self.weights_folder.absolute()), "revision": None}
        return {key: self.adapter_config.get(key) for key in ("base_model_name_or_path", "revision")}

    def load(self, dtype: torch.dtype | None = None) -> LanguageModel:
        """Load the model for inference. An adapter is merged in, for use in `dtype` or else in the stored one."""
        if self.adapter is None:
            return load_weights(self.folder, trust_remote_code=self.trust_remote_code)
        lm = load_pretrained(self.weights_folder, trust_remote_code=self.trust_remote_code)
        dtype = dtype or lm.dtype
        if dtype.itemsize >= lm.dtype.itemsize:  # a narrower dtype is taken after the merge, so that it rounds once
            for weight in lm.parameters():
                weight.data = weight.data.to(dtype)
        adapted = with_adapter(lm, self.adapter)
        try:
            if self.qlora_type:
                round_to_4_bits(lm, self.qlora_type)
            model = LanguageModel(adapted.merge_and_unload())
        except Exception as error:
            raise InputError(f"Cannot merge the adapter in {self.folder} into its model: {first_line(error)}") from None
        model.is_trained = True
        return model

    def skeleton(self) -> LanguageModel:
        """Build the model on the meta device, where it has shapes and no values."""
        return LanguageModel(skeleton(self.name, self.config, trust_remote_code=self.trust_remote_code))

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that a model with learned positions can take."""
        config = self.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 0
        return positions if positions > 0 and not getattr(config, "rope_parameters", None) else None

    def fingerprint(self) -> str:
        return fingerprint(self.folder)


def open_model(
    name: str, revision: str | None = None, *, trust_remote_code: bool = False, needs_weights: bool = True
) -> ModelFiles:
    """Find or download a model, and read everything except its weights. `revision` pins a model from the hub."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        return _read_model(name, revision, trust_remote_code=trust_remote_code, needs_weights=needs_weights)
    except InputError:
        raise
    except Exception as error:  # the hub's client and the parsers share no base class
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model '{name}' needs its own Python files. If you trust them, set trust_remote_code."
            ) from None
        raise InputError(
            f"Cannot open the model '{name}': {first_line(error)}\nGive a model folder, or a hub name within reach."
        ) from None


def _read_model(name: str, revision: str | None, *, trust_remote_code: bool, needs_weights: bool) -> ModelFiles:
    find = partial(_find, with_code=trust_remote_code, with_weights=needs_weights)
    folder = find(name, revision)
    base = None
    weights_name = name
    if (folder / ADAPTER_CONFIG).is_file():
        adapter = _read_json(folder / ADAPTER_CONFIG)
        weights_name = _base_of(folder, adapter["base_model_name_or_path"])
        base = find(weights_name, adapter.get("revision"))
    weights_folder = base or folder

    stored_config, quantization = _read_stored_config(name, weights_folder)
    shapes = _stored_shapes(name, weights_folder, may_have_scales=quantization == "fp8") if needs_weights else {}
    config = AutoConfig.from_pretrained(weights_folder, trust_remote_code=trust_remote_code)
    if quantization:
        shapes = saved_shapes(skeleton(name, config, trust_remote_code=trust_remote_code))
    text_config = config.get_text_config()
    is_resized = False
    if base and needs_weights:
        size = stored_vocabulary(skeleton(name, config, trust_remote_code=trust_remote_code), folder)
        is_resized = size not in (None, text_config.vocab_size)
        if is_resized:
            text_config.vocab_size = size
    tokenizer = _read_tokenizer(folder, base, config, trust_remote_code=trust_remote_code)
    generation = _read_generation_config(folder, base, config)
    commit = None if Path(name).is_dir() else folder.name  # the hub's cache names a snapshot by its commit
    return ModelFiles(
        name=name,
        folder=folder,
        config=config,
        tokenizer=tokenizer,
        generation_config=generation,
        base_folder=base,
        commit=commit,
        stored_config=stored_config,
        shapes=shapes,
        trust_remote_code=trust_remote_code,
        is_resized=is_resized,
        local_fingerprint=fingerprint(Path(weights_name)) if Path(weights_name).is_dir() else None,
    )


def _read_stored_config(name: str, folder: Path) -> tuple[dict[str, Any], str | None]:
    """Return config.json without its quantization, and the format from which transformers will dequantize."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError("it holds no config.json")
    config = _read_json(folder / "config.json")
    quantization = (config.get("quantization_config") or {}).get("quant_method")
    if quantization in DEQUANTIZERS:
        del config["quantization_config"]
    _refuse_quantized_config(name, config)
    return config, quantization


def _read_tokenizer(folder: Path, base: Path | None, config: Any, *, trust_remote_code: bool) -> Any:
    source = _own_or_base(folder, base, "tokenizer_config.json").parent
    tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=trust_remote_code)
    processor_template = _own_or_base(folder, base, "chat_template.json")
    if not tokenizer.chat_template and processor_template.is_file():
        tokenizer.chat_template = _read_json(processor_template)["chat_template"]
    if not tokenizer.encode("a 1", add_special_tokens=False):
        raise FileNotFoundError("it holds no tokenizer")
    return tokenizer


def _read_generation_config(folder: Path, base: Path | None, config: Any) -> GenerationConfig:
    default = GenerationConfig.from_model_config(config)
    path = _own_or_base(folder, base, "generation_config.json")
    return GenerationConfig.from_pretrained(path.parent) if path.is_file() else default


def _own_or_base(folder: Path, base: Path | None, file: str) -> Path:
    """Return the path of a model's file. An adapter that lacks the file takes its base model's."""
    if base is None or (folder / file).is_file():
        return folder / file
    return base / file


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _base_of(adapter: Path, named: str) -> str:
    """Return an adapter's base model: the one that it names, or the one that has moved along with its run folder."""
    beside = adapter.resolve().parent / START_MODEL
    candidates = [beside, Path(named)] if Path(named).name == START_MODEL else [Path(named)]
    folders = [folder for folder in candidates if folder.is_dir()]
    expected = read_task(adapter).get(BASE_FINGERPRINT)
    for folder in folders:
        if expected is None or expected == fingerprint(folder):
            return str(folder)
    if folders:
        raise InputError(
            f"The adapter in {adapter} was trained on other weights than {folders[-1]} now holds. Put its base model "
            "back there, or take the run's final/, which needs no other model."
        )
    return named


def read_task(folder: Path) -> dict[str, Any]:
    """Return what a run has recorded in a model's folder, or nothing if no run wrote the folder."""
    return _read_json(folder / TASK) if _is_trained(folder) else {}


def _is_trained(folder: Path) -> bool:
    return (folder / TASK).is_file()


def was_trained_in_4_bits(folder: Path) -> bool:
    """Read `load_in_4bit` from a model's task.json. An older release has it only in the run's recipe.yaml."""
    if not _is_trained(folder):
        return False
    if "load_in_4bit" in (task := read_task(folder)):
        return task["load_in_4bit"]
    recipe = folder.absolute().parent / "recipe.yaml"
    return recipe.is_file() and b"\nload_in_4bit: true\n" in read_bytes(recipe)


def read_chat_template(template: str) -> str:
    """Return the template that the setting gives, either as its text or as the name of its file."""
    if "{" in template:
        return template
    if not Path(template).is_file():
        raise InputError(f"chat_template is no Jinja template, and there is no file '{template}'.")
    with open_text(Path(template), detect_encoding(Path(template))) as file:
        return file.read()


def _quantized(name: str, evidence: str) -> InputError:
    return InputError(
        f"The model '{name}' is quantized ({evidence}), in a form other than transformers' FP8 and MXFP4. Take its "
        "bf16 or fp16 release, or dequantize it with transformers and save that."
    )


def _refuse_quantized_config(name: str, config: dict[str, Any]) -> None:
    for part in (config, config.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "quantization"):
            if part.get(key):
                raise _quantized(name, f"its config has {key}")


def _stored_shapes(name: str, folder: Path, *, may_have_scales: bool) -> Shapes:
    """Return the tensors' shapes. Raise if one is quantized, and would be loaded without its scales."""
    shapes = {}
    quantized = {}
    for key, tensor in stored_tensors(folder):
        if key.endswith("weight") and (tensor.itemsize < 2 or not tensor.is_floating_point()):
            quantized[key] = tensor.dtype
        shapes[key] = tuple(tensor.shape)
    for key, dtype in quantized.items():
        if not (may_have_scales and f"{key}_scale_inv" in shapes):
            raise _quantized(name, f"{key} is {dtype}")
    return shapes


def _find(name: str, commit: str | None, *, with_code: bool, with_weights: bool) -> Path:
    """Return a model's folder, which is a local one or a snapshot in the hub's cache."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    download = partial(huggingface_hub.snapshot_download, name, revision=commit, ignore_patterns=["*/*"])
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
    if with_weights:
        patterns.append("*.safetensors")
    if with_code:
        patterns.append("*.py")
    try:
        folder = Path(download(allow_patterns=patterns))
        if with_weights and not any(folder.glob("*.safetensors")):
            download(allow_patterns=["pytorch_model*.bin"])
    except (FileNotFoundError, ConnectionError):  # offline: a cache filled by transformers lacks files it never used
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=commit)
        if not isinstance(cached, str):
            raise
        folder = Path(cached).parent
    return folder


def load_weights(folder: Path, adapter: Path | None = None, *, trust_remote_code: bool = False) -> LanguageModel:
    """Load the model in its stored dtype, with any embeddings that the adapter brings, but not the adapter itself."""
    lm = load_pretrained(folder, trust_remote_code=trust_remote_code)
    is_resized = adapter is not None and load_embeddings(lm, adapter)
    model = LanguageModel(lm)
    model.has_new_embeddings = is_resized
    model.is_trained = _is_trained(folder)
    return model


def cast_weights(model: LanguageModel, dtype: torch.dtype, device: torch.device) -> None:
    """Cast the weights and move the model. As under DeepSpeed, buffers keep their dtype: RoPE's need fp32."""
    for weight in model.parameters():
        cast_weight(weight, dtype, device, is_trained=model.is_trained)
    model.to(device)


def cast_weight(weight: torch.Tensor, dtype: torch.dtype, device: torch.device, *, is_trained: bool) -> None:
    """Cast a weight in place. If a run has trained it, rounding to nearest would undo much of that run."""
    weight.data = round_stochastically(weight.data.to(device), dtype) if is_trained else weight.data.to(device, dtype)

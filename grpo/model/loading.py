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
from grpo.model.pretrained import DEQUANTIZERS, load_pretrained, quantization_of, saved_shapes, skeleton
from grpo.model.rounding import round_stochastically
from grpo.model.vision.image_processor import has_processor
from grpo.model.weight_files import Shapes, fingerprint, stored_tensors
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
    base_folder: Path | None = None  # of the model that an adapter belongs to
    commit: str | None = None  # of a model from the hub
    stored_config: dict[str, Any] = field(default_factory=dict)  # config.json as it is, except for any quantization
    shapes: Shapes = field(default_factory=dict)  # of the tensors in its files, as they would be unquantized
    trust_remote_code: bool = False
    is_resized: bool = False  # an adapter brings embeddings of another size, which `config` has
    local_fingerprint: str | None = None  # of the weights in `weights_folder`, unless they come from the hub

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
        return json.loads((self.adapter / ADAPTER_CONFIG).read_text(encoding="utf-8")) if self.adapter else {}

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
        find = partial(_find, with_code=trust_remote_code, with_weights=needs_weights)
        folder = find(name, revision)
        base = None
        source = name  # of the weights
        if (folder / ADAPTER_CONFIG).is_file():
            adapter = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
            source = _base_of(folder, adapter["base_model_name_or_path"])
            base = find(source, adapter.get("revision"))

        def holder(file: str) -> Path:
            return folder if base is None or (folder / file).is_file() else base

        if not ((base or folder) / "config.json").is_file():
            raise FileNotFoundError("it holds no config.json")
        stored_config = json.loads(((base or folder) / "config.json").read_text(encoding="utf-8"))
        method = (stored_config.get("quantization_config") or {}).get("quant_method")
        if method in DEQUANTIZERS:
            del stored_config["quantization_config"]
        _refuse_quantized_config(name, stored_config)
        shapes = _stored_shapes(name, base or folder, may_have_scales=method == "fp8") if needs_weights else {}
        config = AutoConfig.from_pretrained(base or folder, trust_remote_code=trust_remote_code)
        if method:
            shapes = saved_shapes(skeleton(name, config, trust_remote_code=trust_remote_code))
        text_config, is_resized = config.get_text_config(), False
        if base and needs_weights:
            size = stored_vocabulary(skeleton(name, config, trust_remote_code=trust_remote_code), folder)
            if is_resized := size not in (None, text_config.vocab_size):
                text_config.vocab_size = size
        tokenizer = AutoTokenizer.from_pretrained(
            holder("tokenizer_config.json"), config=config, trust_remote_code=trust_remote_code
        )
        if (
            not tokenizer.chat_template
            and (of_processor := holder("chat_template.json") / "chat_template.json").is_file()
        ):
            tokenizer.chat_template = json.loads(of_processor.read_text(encoding="utf-8"))["chat_template"]
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise FileNotFoundError("it holds no tokenizer")
        generation = GenerationConfig.from_model_config(config)
        if (holder("generation_config.json") / "generation_config.json").is_file():
            generation = GenerationConfig.from_pretrained(holder("generation_config.json"))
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
        local_fingerprint=fingerprint(Path(source)) if Path(source).is_dir() else None,
    )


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
    return json.loads((folder / TASK).read_text(encoding="utf-8")) if _is_trained(folder) else {}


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
    shapes, quantized = {}, {}
    for key, tensor in stored_tensors(folder):
        if key.endswith("weight") and (tensor.itemsize < 2 or not tensor.is_floating_point()):
            quantized[key] = tensor.dtype
        shapes[key] = tuple(tensor.shape)
    for key, dtype in quantized.items():
        if not (may_have_scales and f"{key}_scale_inv" in shapes):
            raise _quantized(name, f"{key} is {dtype}")
    return shapes


def _find(name: str, commit: str | None, *, with_code: bool, with_weights: bool) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    download = partial(huggingface_hub.snapshot_download, name, revision=commit, ignore_patterns=["*/*"])
    try:
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", *["*.safetensors"] * with_weights]
        folder = Path(download(allow_patterns=[*patterns, "*.py"] if with_code else patterns))
        if with_weights and not any(folder.glob("*.safetensors")):
            download(allow_patterns=["pytorch_model*.bin"])
    except (FileNotFoundError, ConnectionError):  # offline: a cache filled by transformers lacks files it never used
        if not isinstance(cached := huggingface_hub.try_to_load_from_cache(name, "config.json", revision=commit), str):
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

"""A model's own processor, which turns an image into pixels for the tower, and into tokens for the prompt.

    the chat template writes a marker       User:<image>How many?
    the processor expands it                User:<fake_token_around_image><global-img><image><image>...How many?

The placeholders in the expansion, here `<image>` again, then get their embeddings from the tower.
"""

import copy
import inspect
import json
from collections.abc import Sequence
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from grpo.errors import ImageError, InputError, first_line, suggest
from grpo.images.files import ImageFile
from grpo.types import Ids, Images, PlacedImage

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
PROBE_SIZE = (224, 56)  # small, and so flat that a processor which cuts an image into tiles makes few


class Expansion(NamedTuple):
    """What stands for an image in a prompt. It depends only on the image's size."""

    text: str
    placeholders: int
    grid: Ids  # Qwen's `image_grid_thw`


class ImageProcessor:
    def __init__(self, folder: Path, config: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
        """Load the processor in `folder`. `settings` are `processor_kwargs`."""
        self._expansions: dict[tuple[int, int], Expansion] = {}
        if not has_processor(folder):
            raise ImageError(
                f"The model in {folder} has no processor, so it cannot be shown an image. Save its processor there, or "
                "give it to GRPOTrainer as processing_class."
            )
        try:
            self.processor = _load_for_images(folder, config.model_type, *copy.deepcopy((tokenizer, settings)))
            self.marker: str = self.processor.image_token
            self.placeholder_id: int = config.image_token_id
        except ImportError as error:
            raise ImageError(
                f"The processor in {folder} lacks a package: {first_line(error)}\nInstall pillow, and if that is not "
                "enough the torchvision that goes with your torch."
            ) from None
        except Exception as error:  # it may refuse its files or its settings in any way
            raise ImageError(f"Cannot load the processor in {folder}: {first_line(error)}") from None
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id)
        known = self.processor.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
        unknown = next((key for key in settings if key not in known), None)
        if unknown:
            raise InputError(
                f"processor_kwargs has '{unknown}'.{suggest(unknown, known)} This model's image processor takes "
                f"{', '.join(sorted(known))}."
            )
        # A processor's own defaults would win over those of its image processor, so each call repeats the settings.
        loaded = self.processor.image_processor.to_dict()
        self._settings = {key: value for key, value in settings.items() if loaded.get(key) is not None}

    @property
    def chat_template(self) -> Any:
        return self.processor.chat_template

    def __call__(self, files: Sequence[ImageFile], text: str | None = None) -> dict[str, Any]:
        """Return the model's inputs for a text with a marker for each of these images, by default just the markers."""
        images = [file.decode() for file in files]
        text = text or self.marker * len(files)
        try:
            options = {"images_kwargs": dict(self._settings), "add_special_tokens": False, "return_tensors": "pt"}
            return dict(self.processor(text=[text], images=[images], **options))
        except Exception as error:  # Qwen's processor, for one, refuses an image 200 times as wide as it is high
            cause = " ".join(str(error).split())[:300]
            raise ImageError(
                f"{files[0].name}, or processor_kwargs, is refused by the model's processor: {cause}"
            ) from None

    def expansion(self, file: ImageFile) -> Expansion:
        if file.size not in self._expansions:
            inputs = self([file])
            token_ids = inputs["input_ids"][0].tolist()
            text = self.processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else ()
            self._expansions[file.size] = Expansion(text, token_ids.count(self.placeholder_id), tuple(grid))
        return self._expansions[file.size]

    def expand(self, text: str, files: Sequence[ImageFile]) -> str:
        """Replace the markers, of which the text must have one for each image."""
        first, *others = text.split(self.marker)
        return first + "".join(self.expansion(file).text + rest for file, rest in zip(files, others, strict=True))

    def place(self, token_ids: Ids, files: Sequence[ImageFile], start: int = 0) -> Images:
        """Find the images in the tokens of an expanded text, which begins at `start` in its sequence."""
        positions = [start + index for index, token in enumerate(token_ids) if token == self.placeholder_id]
        expansions = [self.expansion(file) for file in files]
        if len(positions) != sum(expansion.placeholders for expansion in expansions):
            raise ImageError(f"The text has the token {self.placeholder} where no image belongs. Remove it.")
        if token_ids[-1] == self.placeholder_id:
            raise ImageError("The prompt ends in an image. Add some text after it.")
        remaining = iter(positions)
        return tuple(
            PlacedImage(file.digest, tuple(islice(remaining, expansion.placeholders)), expansion.grid, file)
            for file, expansion in zip(files, expansions, strict=True)
        )

    def probe(self) -> PlacedImage:
        """Return a small image of coloured noise, placed at the start of its own expansion."""
        width, height = PROBE_SIZE
        noise = bytes(index * index % 251 for index in range(3 * width * height))
        file = ImageFile.of(f"P6 {width} {height} 255 ".encode() + noise)
        expansion = self.expansion(file)
        return PlacedImage(file.digest, tuple(range(expansion.placeholders)), expansion.grid, file)


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROCESSOR_FILES)


def read_processor(folder: Path) -> dict[str, bytes]:
    """Return the content of a processor's files by their names. A text model has none."""
    paths = (folder / name for name in (*PROCESSOR_FILES, "chat_template.json"))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def write_processor(files: dict[str, bytes], folder: Path, settings: dict[str, Any]) -> None:
    """Write a processor's files, with `settings` as the defaults of its image processor."""
    for name, content in files.items():
        stored = json.loads(content) if settings else {}
        defaults = stored if name == "preprocessor_config.json" else stored.get("image_processor")
        if defaults:
            if "size" in settings:  # Qwen's older keys would win over `size`
                defaults.pop("min_pixels", None)
                defaults.pop("max_pixels", None)
            defaults.update(settings)
            content = f"{json.dumps(stored, indent=2)}\n".encode()
        (folder / name).write_bytes(content)


def _load_for_images(folder: Path, model_type: str, tokenizer: Any, settings: dict[str, Any]) -> Any:
    """Load a processor without its parts for video and sound, which need torchvision."""
    if model_type not in PROCESSOR_MAPPING_NAMES:
        raise ValueError(f"transformers has none for the model type {model_type}.")
    stock = _real_class(PROCESSOR_MAPPING_NAMES[model_type])
    auto = _real_class("AutoImageProcessor")
    lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = inspect.signature(stock.__init__).parameters
    stored = {key: value for key, value in stock.get_processor_dict(folder)[0].items() if key in accepted}
    parts = {"tokenizer": tokenizer, "image_processor": auto.from_pretrained(folder, **settings)}
    no_parts = dict.fromkeys(stock.get_attributes())
    return lenient(**(stored | no_parts | parts))


def _real_class(name: str) -> Any:
    """Return a class of transformers from its own module. Without torchvision, the package has a stand-in for some."""
    return getattr(import_module(getattr(transformers, name).__module__), name)

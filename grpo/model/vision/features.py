"""Show images to a model: run its tower, and put the result in the place of the placeholders' embeddings.

The model itself is called without pixels. A hook on its decoder then swaps the embeddings, so an image can lie
anywhere in a pack or a padded batch, and a placeholder that the policy happens to sample is a token like any other.

    token ids           A  B  <image> <image> <image> <image>  C
    embeddings          a  b  f0      f1      f2      f3       c       f is the tower's result, the image's features
    rotary positions    0  1  2       3       4       5        6
      with Qwen's axes  0  1  2,2,2   2,2,3   2,3,2   2,3,3    4       time, row and column

Three things differ among families: Qwen's axes, Qwen3-VL's further features for its first blocks (DeepStack), and
Gemma's two-way attention inside an image. grpo/fast_paths/image_checks.py refuses a model that differs in another way.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo.model.vision.image_processor import ImageProcessor
from grpo.types import PlacedImage, Sample

Features = dict[int, Tensor]  # by an image's digest: [placeholders, 1 + DeepStack's blocks, hidden]
CACHE_BYTES = 2**30  # the size of the cache of features, in each rank's host memory


class _Embeddings(NamedTuple):
    is_image: Tensor  # [B, T]
    features: Tensor  # the features of the image tokens, in order


class Vision:
    """A model's vision tower with its processor, and a cache of the features that a frozen tower has computed."""

    def __init__(self, lm: Any, processor: ImageProcessor, *, trains: bool) -> None:
        self.lm = lm
        self.processor = processor
        self.trains = trains
        self.two_way_layers: set[int] = set()  # in which an image's tokens also see the later ones of that image
        self.cache: Features = {}  # the least recently used come first
        self._filler = processor.probe()
        lm.get_decoder().register_forward_pre_hook(_swap_embeddings, with_kwargs=True)

    def for_reference(self, lm: Any) -> "Vision":
        """Return the vision of another copy of the model. If the tower is frozen, both use the same features."""
        vision = Vision(lm, self.processor, trains=self.trains)
        vision.two_way_layers = self.two_way_layers
        vision.cache = self.cache
        return vision

    @torch.no_grad()
    def encode(self, images: Iterable[PlacedImage]) -> Features:
        """Return the images' features from the cache, and keep them there until other images have to be encoded.

        Each image runs alone, so that its features do not depend on what else was in the batch or in the cache.
        """
        wanted = {image.digest: image for image in images}
        has_grown = not wanted.keys() <= self.cache.keys()
        for digest, image in wanted.items():
            cached = self.cache.pop(digest, None)
            self.cache[digest] = self._run_tower([image])[digest].cpu() if cached is None else cached
        if has_grown:
            self._evict(keep=len(wanted))
        return {digest: self.cache[digest] for digest in wanted}

    def _evict(self, keep: int) -> None:
        """Drop the least recently used features until the cache fits its size, but keep the `keep` latest."""
        excess = sum(features.nbytes for features in self.cache.values()) - CACHE_BYTES
        while excess > 0 and len(self.cache) > keep:
            oldest = next(iter(self.cache))
            excess -= self.cache.pop(oldest).nbytes

    def trained_features(self, samples: Sequence[Sample]) -> Features:
        """Run the tower exactly once, on a filler if there is no image: ZeRO's ranks must all call the same modules."""
        images = {image.digest: image for sample in samples for image in sample.images}
        return self._run_tower(list(images.values()) or [self._filler])

    def inputs(
        self, samples: Sequence[Sample], paths: Sequence[Sequence[int]], shape: torch.Size, features: Features | None
    ) -> dict[str, Any]:
        """Return the model's keywords for a batch of this shape. `paths` has each sample's indices, flattened."""
        placed = {  # by first index, so an image that several samples share in a pack counts once
            path[image.positions[0]]: (image, [path[position] for position in image.positions])
            for sample, path in zip(samples, paths, strict=False)
            for image in sample.images
        }
        if not placed and not features:
            return {}
        images = [placed[first][0] for first in sorted(placed)]
        device = self.lm.device
        features = features or self.encode(images)
        is_image = torch.zeros(shape, dtype=torch.bool)
        placeholders = [index for _, indices in placed.values() for index in indices]
        is_image.view(-1)[placeholders] = True
        # None of a filler's features are used, but the empty slice takes the backward pass through the tower.
        used = [features[image.digest] for image in images] or [unused[:0] for unused in features.values()]
        inputs: dict[str, Any] = {"image_embeddings": _Embeddings(is_image.to(device), torch.cat(used).to(device))}
        if self._has_axes:
            positions = torch.zeros(3, shape.numel(), dtype=torch.long)
            for sample, path in zip(samples, paths, strict=True):
                positions[:, path[: len(sample.input_ids)]] = self._axes(sample)
            inputs["position_ids"] = positions.unflatten(1, shape).to(device)
        return inputs

    def padded_inputs(
        self, samples: Sequence[Sample], paths: Sequence[Sequence[int]], shape: torch.Size, features: Features | None
    ) -> dict[str, Any]:
        """Return `inputs`, and the token types from which the stock model makes its two-way masks."""
        inputs = self.inputs(samples, paths, shape, features)
        if not (self.two_way_layers and inputs):
            return inputs
        accepted = inspect.signature(self.lm.base_model.forward).parameters
        name = "mm_token_type_ids" if "mm_token_type_ids" in accepted else "token_type_ids"
        return inputs | {name: inputs["image_embeddings"].is_image.long()}

    def rotary_offset(self, sample: Sample) -> int:
        """Return the RoPE position of the sample's last token minus its index. It is negative after an M-RoPE image."""
        if not (sample.images and self._has_axes):
            return 0
        return int(self._axes(sample)[0, -1]) - (len(sample.input_ids) - 1)

    def on_device(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """Move a processor's tensors to the model, with the pixels in the model's precision."""
        dtype = self.lm.get_input_embeddings().weight.dtype
        tensors = {name: value.to(self.lm.device) for name, value in inputs.items() if isinstance(value, Tensor)}
        return {name: value.to(dtype) if value.is_floating_point() else value for name, value in tensors.items()}

    @property
    def _has_axes(self) -> bool:
        return hasattr(self.lm.base_model, "get_rope_index")

    def _axes(self, sample: Sample) -> Tensor:
        """Return the rotary positions [3, T] of the sample's input, as the model works them out."""
        token_ids = torch.tensor([sample.input_ids])
        is_image = torch.zeros_like(token_ids)
        is_image[0, [position for image in sample.images for position in image.positions]] = 1
        grids = torch.tensor([image.grid for image in sample.images]) if sample.images else None
        positions = self.lm.base_model.get_rope_index(token_ids, mm_token_type_ids=is_image, image_grid_thw=grids)[0]
        return positions[:, 0]

    def _run_tower(self, images: Sequence[PlacedImage]) -> Features:
        inputs = self.on_device(self.processor([image.file for image in images if image.file]))
        encode = self.lm.base_model.get_image_features
        accepted = inspect.signature(encode).parameters
        output = encode(**{name: value for name, value in inputs.items() if name in accepted}, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        stacked = torch.stack([_as_rows(layer) for layer in layers], dim=1)
        features = stacked.split([len(image.positions) for image in images])
        return {image.digest: own for image, own in zip(images, features, strict=True)}


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Flatten a tower's result, which may be split by image or by tile, to a row for each placeholder."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _swap_embeddings(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if "image_embeddings" not in kwargs:
        return None
    kwargs = dict(kwargs)
    is_image, features = kwargs.pop("image_embeddings")
    embeddings = kwargs["inputs_embeds"]
    first, *deeper = features.to(embeddings.dtype).unbind(1)
    kwargs["inputs_embeds"] = embeddings.index_put((is_image,), first)
    if deeper:
        kwargs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
    return args, kwargs

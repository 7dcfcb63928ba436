"""The tensors in a model's files, under the names that they have there."""

import json
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load. Some repositories hold the weights again in further files."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            weight_map = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            return [folder / file for file in sorted(set(weight_map.values()))]
    raise FileNotFoundError(
        "it holds no model.safetensors or pytorch_model.bin, whole or in shards. Only `grpo check --device_memory` "
        "works without them"
    )


def stored_tensors(folder: Path, names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield all tensors, or those named. They are memory-mapped, so only the parts that are used are read."""
    for path in weight_files(folder):
        if path.suffix == ".bin":
            tensors = torch.load(path, "cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
            yield from ((name, tensor) for name, tensor in tensors.items() if names is None or name in names)
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if names is None or name in names:
                    yield name, file.get_tensor(name)


def fingerprint(folder: Path) -> str:
    """Hash 256 evenly spaced pieces of each weights file, which is enough to tell two models apart."""
    digest = xxhash.xxh3_128()
    piece = 2**16
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(piece, size // 256)):
                file.seek(offset)
                digest.update(file.read(piece))
    return digest.hexdigest()


def stored_shapes(folder: Path) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(folder)}

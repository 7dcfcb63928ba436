"""Folders of safetensors shards, streamed by all ranks together."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo.checkpoint.format import checksum
from grpo.errors import Diagnosis, NumericalStop
from grpo.files import UNFINISHED, publish_folder, sync, to_json, writing
from grpo.model.language_model import is_finite
from grpo.runtime.world import World

SHARD_BYTES = 2**29


@contextmanager
def new_folder(path: Path, world: World) -> Iterator[Path]:
    """Yield a draft folder for the ranks to fill, which then replaces `path`."""
    draft = path.with_name(UNFINISHED + path.name)
    try:
        world.on_rank0(writing(path)(draft.mkdir))
        yield draft
        world.on_rank0(writing(path)(lambda: publish_folder(draft, path)))
    finally:
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def refuse_non_finite(tensors: dict[str, Tensor]) -> None:
    """Raise if a tensor is not finite. All saves check this, so a broken state never becomes the newest checkpoint."""
    for name, tensor in tensors.items():
        is_open_bound = tensor.dim() == 0 and tensor.isinf()  # as in the clipped layers of Gemma 4's towers
        if tensor.is_floating_point() and not is_finite(tensor) and not is_open_bound:
            raise NumericalStop(Diagnosis("weights", name, "Nothing was saved; earlier checkpoints stand."))


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], world: World) -> None:
    """Write safetensors shards, which the ranks take in turn. All ranks iterate `tensors`, which may all-gather.

    A rank holds one shard at a time. Once each has one, they all write at once.
    """
    own: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    index = 0  # of the shard that is being filled
    size = 0  # of that shard so far, in bytes

    @writing(folder)
    def write_own() -> None:
        if own:
            refuse_non_finite(own)
            folder.mkdir(exist_ok=True)  # a network file system may not yet show it on this machine
            path = folder / files[min(own)]
            save_file(own, path, metadata={"format": "pt"})
            sync(path)
            own.clear()

    @writing(folder)
    def write_index() -> None:
        content = to_json({"metadata": {}, "weight_map": files})  # in the form that transformers reads
        (folder / f"{stem}.safetensors.index.json").write_text(content, encoding="utf-8")

    for name, tensor in tensors:
        if size and size + tensor.nbytes > SHARD_BYTES:
            index += 1
            size = 0
            if index % world.size == 0:
                world.together(write_own)
        size += tensor.nbytes
        files[name] = f"{stem}-{index + 1:05}.safetensors"
        if index % world.size == world.rank:
            own[name] = tensor.detach().to("cpu", copy=True).contiguous()
    world.together(write_own)
    world.on_rank0(write_index)


def shared_checksums(folder: Path, world: World) -> dict[str, str]:
    """Return the checksum of each file in the folder. Each rank reads its share of them."""
    listed = world.together(writing(folder)(lambda: [path.name for path in folder.glob("*") if path.is_file()]))
    # A network file system may not yet list another machine's files, so the ranks' lists are joined.
    names = sorted({name for of_a_rank in world.gather(listed) for name in of_a_rank})
    own = world.together(writing(folder)(lambda: [checksum(folder / name) for name in world.shard(names)]))
    return dict(zip(names, world.merge(own), strict=True))


def use_standard_names(folder: Path) -> None:
    """Rename a model's shards as transformers names them, which is what servers look for."""
    index_path = folder / "model.safetensors.index.json"
    weight_map = json.loads(index_path.read_text(encoding="utf-8"))["weight_map"]
    files = sorted(set(weight_map.values()))
    if len(files) == 1:
        (folder / files[0]).rename(folder / "model.safetensors")
        index_path.unlink()
        return
    names = {file: f"{Path(file).stem}-of-{len(files):05}.safetensors" for file in files}
    for old, new in names.items():
        (folder / old).rename(folder / new)
    total_size = sum(tensor.nbytes for new in names.values() for tensor in load_file(folder / new).values())
    index = {"metadata": {"total_size": total_size}, "weight_map": {key: names[old] for key, old in weight_map.items()}}
    index_path.write_text(to_json(index, indent=1), encoding="utf-8")


def has_shards(folder: Path, stem: str) -> bool:
    return (folder / f"{stem}.safetensors.index.json").is_file()


def read_shards(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    index = json.loads((folder / f"{stem}.safetensors.index.json").read_text(encoding="utf-8"))
    for name, file in index["weight_map"].items():
        with safe_open(folder / file, "pt") as shard:
            yield name, shard.get_tensor(name)

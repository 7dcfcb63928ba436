"""The code that runs inside vLLM's workers, and the trainer's check of what it reports."""

import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from grpo.errors import SamplerError, WrongWeights, first_line
from grpo.sampling.vllm.engine import Weights


class Status(TypedDict, total=False):
    """It is empty until the first load."""

    checksum: str  # of the tensors that vLLM read
    load_id: str  # new for each load
    error: str


class Checksum:
    """Of the tensors that pass through it, in any order and on any device."""

    def __init__(self) -> None:
        self._sums: dict[str, int] = {}

    def of(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            bits = tensor.flatten().view(torch.int16 if tensor.itemsize > 1 else torch.int8)
            self._sums[name] = int(bits.sum(dtype=torch.int16))  # it wraps around, and copies nothing
            yield name, tensor

    def __str__(self) -> str:
        return xxhash.xxh3_64_hexdigest(str(sorted(self._sums.items())).encode())


def check_statuses(statuses: list[Status | None], checksum: Checksum, advice: str) -> str:
    """Raises unless every worker holds the weights that have this checksum. Returns the id of the load."""
    reports = [status or Status() for status in statuses or [None]]
    for status in reports:
        if "error" in status:
            raise SamplerError(f"vLLM could not load the weights: {status['error']}\n{advice}")
        if status.get("checksum") != str(checksum):
            raise WrongWeights(
                f"vLLM holds stale or foreign weights: their checksum is {status.get('checksum', 'missing')}, and the "
                f"trainer sent {checksum}. No update was made from them. {advice}"
            )
    return reports[0]["load_id"]


class WorkerExtension:
    """vLLM mixes this into its worker, so that `collective_rpc` reaches these methods."""

    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]
    grpo_status = Status()

    def grpo_load(self, weights: Weights, temperature: float) -> Status:
        model, checksum = self.get_model(), Checksum()
        weights = checksum.of(weights)
        if not any(name.endswith("lm_head") for name, _ in model.named_modules()):  # it reads its embeddings instead
            weights = (entry for entry in weights if not entry[0].endswith("lm_head.weight"))
        self.grpo_status = Status()
        self.reload_weights(weights_iterator=weights)
        # vLLM's log-probs come either before the temperature, or after top-k and top-p. Ours lie between the two.
        vars(model).pop("compute_logits", None)
        model.compute_logits = partial(_logits_at, temperature, model.compute_logits)
        self.grpo_status = Status(checksum=str(checksum), load_id=uuid.uuid4().hex)
        return self.grpo_status

    def grpo_load_folder(self, folder: str, temperature: str) -> Status:
        try:
            return self.grpo_load(_read_folder(Path(folder)), float(temperature))
        except Exception as error:  # the server would hide it behind an answer that is worth retrying
            return Status(error=first_line(error))

    def grpo_restore(self, folder: str, temperature: str) -> Status:
        """Load only if the server has started anew. Every rank may ask, and the first one's call does it."""
        return self.grpo_status or self.grpo_load_folder(folder, temperature)


def _logits_at(temperature: float, compute_logits: Callable[..., Tensor | None], *args: Any) -> Tensor | None:
    logits = compute_logits(*args)
    return None if logits is None else logits.float() / temperature  # only one worker of a split model has them


def _read_folder(folder: Path) -> Weights:
    if not (paths := sorted(folder.glob("*.safetensors"))):
        raise FileNotFoundError(f"the server finds none in {folder}.")
    for path in paths:
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                yield name, shard.get_tensor(name)

"""The code that runs inside vLLM's workers, and the trainer's check of what it reports."""

import logging
import math
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from grpo.errors import SamplerError, WrongWeights, first_line
from grpo.sampling.vllm.engine import Weights
from grpo.sampling.vllm.link import FAILURES, Link, Manifest, Meeting, attending

NO_FOLDER = "it finds no weights in the folder"
RELOAD_LOGGER = "vllm.model_executor.model_loader.reload.layerwise"

logger = logging.getLogger("vllm.grpo")  # vLLM prints the loggers whose names start with its own


class Status(TypedDict, total=False):
    """A worker's report of its last load. Until the first one, it lacks the first four keys."""

    checksum: str  # of the tensors that vLLM read
    load_id: str  # new for each load
    dropped: list[str]  # the tensors that vLLM read, and does not hold
    error: str
    life: str  # the boot id, which is new for each start of the server
    device: str
    is_linked: bool  # whether a stream can reach the worker


class Checksum:
    """A checksum of the tensors that pass through `of`. It does not depend on their order or device."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}

    def of(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self.digests[name] = _digest(tensor)
            yield name, tensor

    def __str__(self) -> str:
        return xxhash.xxh3_64_hexdigest(str(sorted(self.digests.items())).encode())


def _digest(tensor: Tensor) -> str:
    bits = tensor.detach().flatten().view(torch.int16 if tensor.itemsize > 1 else torch.int8)
    return f"{list(tensor.shape)} {tensor.dtype} {bits.sum(dtype=torch.int16)}"  # the sum wraps, and copies nothing


def check_statuses(statuses: list[Status | None], checksum: Checksum, advice: str) -> str:
    """Raise unless every worker holds the weights that have this checksum. Return the id of the load."""
    reports = [status or Status() for status in statuses or [None]]
    for status in reports:
        if "error" in status:
            raise SamplerError(f"vLLM could not load the weights: {status['error']}\n{advice}")
        if status.get("checksum") != str(checksum):
            evidence = f"their checksum is {status.get('checksum', 'missing')}, and the trainer sent {checksum}"
        elif status["dropped"]:
            evidence = f"it read {status['dropped'][0]}, and kept other values"
        else:
            continue
        raise WrongWeights(f"vLLM holds stale or foreign weights: {evidence}. No update was made from them. {advice}")
    return reports[0]["load_id"]


class Receiver:
    """The workers' end of a stream, as the methods of vLLM's `WeightTransferEngine`.

    None of them raises, since an error in one worker of several would leave the server unusable.
    """

    model: Any
    device: torch.device
    worker_index: Any
    link: Link | None = None
    is_loading = False
    read = Checksum()  # of the tensors that the last stream brought
    error = ""  # the first error of the last stream

    def init_transfer_engine(self, meeting: Meeting) -> None:
        self.shutdown()
        rank = 1 + self.worker_index
        try:
            with attending(meeting, rank) as store:
                self.link = Link(store, meeting, rank, self.device)
        except (RuntimeError, *FAILURES) as error:
            logger.warning("The trainer at %s cannot be reached: %s", meeting.address, first_line(error))

    def start_weight_update(self) -> None:
        self.is_loading = True
        self.read = Checksum()
        self.error = ""

    def receive_weights(self, manifest: Manifest) -> None:
        if not self.link or self.link.meeting.port != manifest.port:
            return
        try:
            weights = self.link.receive(manifest)
        except RuntimeError as error:
            logger.warning("The trainer's weights broke off: %s", first_line(error))
            self.shutdown()
            return
        try:
            with torch.no_grad():
                self.model.load_weights(_taken_by(self.model, self.read.of(weights)))
        except Exception as error:  # vLLM's errors share no base class
            self.error = self.error or first_line(error)

    def finish_weight_update(self) -> None:
        self.is_loading = False

    def shutdown(self) -> None:
        if self.link:
            self.link.close()
        self.link = None


class WorkerExtension:
    """A mixin for vLLM's worker, whose methods the trainer reaches through `collective_rpc`."""

    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]
    finish_weight_update: Callable[[], None]
    weight_transfer_engine: Receiver
    grpo_status = Status()
    grpo_folder = ""  # the folder that the weights were loaded from
    grpo_boot_id = ""
    grpo_verbatim: set[str] | None = None  # the tensors that vLLM holds unchanged. It fuses or splits the others

    def grpo_report(self) -> Status:
        self.grpo_boot_id = self.grpo_boot_id or uuid.uuid4().hex
        receiver = self.weight_transfer_engine
        own = Status(life=self.grpo_boot_id, device=receiver.device.type, is_linked=bool(receiver.link))
        return self.grpo_status | own

    def grpo_load(self, weights: Weights, temperature: float) -> Status:
        read = Checksum()
        self._grpo_begin()
        self.reload_weights(weights_iterator=_taken_by(self.get_model(), read.of(weights)))
        return self._grpo_end(read, temperature)

    def grpo_load_folder(self, folder: str, temperature: str, checksum: str) -> Status:
        """Load a folder, unless it is loaded. A trainer that has waited too long for the first answer asks again."""
        if folder != self.grpo_folder:
            try:
                paths = sorted(Path(folder).glob("*.safetensors"))
                if not paths:
                    return Status(error=NO_FOLDER)
                self._grpo_leave_stream()
                self.grpo_load(_read(paths), float(temperature))
                self.grpo_folder = folder
            except Exception as error:  # the server would turn it into an HTTP error, which the trainer would retry
                self.grpo_status = Status(error=first_line(error))
        return self._grpo_confirm(checksum)

    def grpo_prepare_stream(self, port: str) -> Status:
        """Get ready for the trainer whose link, if it has one, meets at this port."""
        self._grpo_leave_stream()
        self._grpo_begin()
        link = self.weight_transfer_engine.link
        if link and str(link.meeting.port) != port:
            self.weight_transfer_engine.shutdown()
        return self.grpo_report()

    def grpo_end_stream(self, temperature: str, checksum: str) -> Status:
        receiver = self.weight_transfer_engine
        if receiver.error:
            self.grpo_status = Status(error=receiver.error)
        elif receiver.link:
            self._grpo_end(receiver.read, float(temperature))
        return self._grpo_confirm(checksum)

    def _grpo_leave_stream(self) -> None:
        """End a stream that broke off. Its link may hold half a bucket."""
        if self.weight_transfer_engine.is_loading:
            self.weight_transfer_engine.shutdown()
            self.finish_weight_update()

    def _grpo_begin(self) -> None:
        logging.getLogger(RELOAD_LOGGER).addFilter(_is_no_false_alarm)
        self.grpo_status = Status()
        self.grpo_folder = ""

    def _grpo_end(self, read: Checksum, temperature: float) -> Status:
        model = self.get_model()
        _pack_cpu_experts(model)
        _divide_logits(model, temperature)
        held = {name for name, weight in model.named_parameters() if read.digests.get(name) == _digest(weight)}
        if self.grpo_verbatim is None:
            self.grpo_verbatim = held
        dropped = sorted(self.grpo_verbatim - held)
        self.grpo_status = Status(checksum=str(read), load_id=uuid.uuid4().hex, dropped=dropped)
        return self.grpo_status

    def _grpo_confirm(self, checksum: str) -> Status:
        if self.grpo_status.get("checksum") != checksum or self.grpo_status["dropped"]:
            # Only the first engine of a data-parallel server reports back, so no other may return a usable token.
            _divide_logits(self.get_model(), math.nan)
        return self.grpo_report()


def _taken_by(model: Any, weights: Weights) -> Weights:
    """Leave out the output layer for a model that has none, and reads its embeddings instead."""
    has_head = any(name.endswith("lm_head") for name, _ in model.named_modules())
    return ((name, tensor) for name, tensor in weights if has_head or not name.endswith("lm_head.weight"))


def _pack_cpu_experts(model: Any) -> None:
    """Repack the experts for vLLM's CPU kernel. vLLM itself packs them only when it first loads them."""
    for _, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        kernel = getattr(method, "moe_kernel", None)
        experts = getattr(kernel, "fused_experts", None)
        if experts and type(experts).__name__.endswith("CPUUnquantizedExperts") and hasattr(module, "w13_weight"):
            experts.process_weights_after_loading(module)


def _divide_logits(model: Any, temperature: float) -> None:
    """Apply the temperature to the logits. vLLM's log-probs come either before it, or after top-k and top-p too."""

    def compute_logits(*args: Any, **kwargs: Any) -> Tensor | None:
        logits = type(model).compute_logits(model, *args, **kwargs)
        return None if logits is None else logits.float() / temperature  # only one worker of a sharded model has them

    model.compute_logits = compute_logits


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """Filter out vLLM's warning about modules with a computed buffer, such as RoPE's. The probe finds real gaps."""
    return "Failed to load weights" not in record.getMessage()


def _read(paths: list[Path]) -> Weights:
    for path in paths:
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                yield name, shard.get_tensor(name)

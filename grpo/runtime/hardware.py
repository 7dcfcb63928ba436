"""What the device offers: precisions, kernels and memory, and how many tokens that memory holds."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from grpo.errors import InputError, first_line
from grpo.runtime.triton_support import avoid_unusable_triton

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
# A mean difference of log-probs that is far above what rounding gives in each precision, at temperature 1.
ROUNDING_LIMITS = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.2}

# Options of glibc's `mallopt`, and the default of the last.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
DEFAULT_MMAP_MAX = 65536

PCI_BUS = Path("/sys/bus/pci/devices")
NVIDIA_GPU = ("0x10de", "0x03")  # the PCI vendor and class
WRONG_BUILD_ERRORS = ("no kernel image", "driver on your system is too old", "driver version is insufficient")
OTHER_BUILD = (
    "Install a build of torch that suits the card and its driver. For older ones, such as a V100, add "
    "--index-url https://download.pytorch.org/whl/cu126 to `pip install torch`."
)

# For each token budget: the smallest worth running, and those beyond which a CPU and a GPU get no faster.
BUDGET_RANGES = {"micro_batch_tokens": (256, 2048, 16384), "sampler_cache_tokens": (1024, 16384, 2**20)}
BUDGET_SHARE = 0.5  # of the spare memory
GPU_CACHE_SHARE = 0.9  # larger, since a GPU's KV cache bounds how many long completions it decodes at once
GPU_CACHE_STEPS = 16  # the sizes that a GPU's KV cache may have between two powers of two
KEPT_IDLE_SHARE = 0.125  # of a GPU's memory. Less than this is not worth taking from torch's allocator


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def local_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # MPS has no float64, which the sampler needs
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))


def native_precisions(device: torch.device) -> list[str]:
    """Return the precisions that run at full speed on this device, best first."""
    if device.type == "cpu":
        return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]
    return gpu_precisions(has_bf16=device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False))


def gpu_precisions(*, has_bf16: bool) -> list[str]:
    return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]


def free_bytes(device: torch.device) -> int:
    """Return the memory that this rank can still allocate on the device."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0] + _idle_bytes(device)
    return free_host_bytes()


def release_idle_memory(device: torch.device) -> None:
    """Empty the cache of torch's allocator, if it is large. Call this between phases whose tensors differ in size.

    Otherwise the next phase's small tensors are carved out of the last one's large segments, and pin them.
    """
    if device.type != "cpu" and _idle_bytes(device) > KEPT_IDLE_SHARE * total_bytes(device):
        torch.accelerator.empty_cache()


def _idle_bytes(device: torch.device) -> int:
    return torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.accelerator.get_memory_info(device)[1]


def free_host_bytes() -> int:
    """Return this rank's share of the machine's free host memory."""
    free = psutil.virtual_memory().available // local_ranks()
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text().strip() if container_limit.exists() else ""
    if limit.isdigit():
        free = min(free, int(limit) // local_ranks() - psutil.Process().memory_info().rss)
    return free


def token_budget(
    key: str, bytes_for: Callable[[int], float], spare_bytes: float, device: torch.device, *, has_agent: bool = False
) -> int:
    """Return the most tokens for a micro-batch or the KV cache whose `bytes_for` fit in a share of the spare memory.

    An agent's KV cache holds all running rollouts from one call to the next, so on a CPU, too, a larger one pays.
    """
    on_gpu = device.type != "cpu"
    tokens, most_on_cpu, most_on_gpu = BUDGET_RANGES[key]
    most = most_on_gpu if on_gpu or has_agent else most_on_cpu
    is_gpu_cache = on_gpu and key == "sampler_cache_tokens"
    share = GPU_CACHE_SHARE if is_gpu_cache else BUDGET_SHARE
    room = spare_bytes * share
    while tokens < most and bytes_for(2 * tokens) <= room:
        tokens *= 2  # only round numbers, so that a small change in the free memory seldom changes the budget
    step = tokens // GPU_CACHE_STEPS
    while is_gpu_cache and tokens < most and bytes_for(tokens + step) <= room:
        tokens += step
    return tokens


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize an out-of-memory error by its type or its message, since another rank's failure arrives as text."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


@contextmanager
def deterministic_algorithms(enabled: bool) -> Iterator[None]:
    """Use deterministic kernels inside. Only backward needs them, and they slow the sampler's indexed writes."""
    if not enabled or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        if "deterministic implementation" not in str(error):
            raise
        operation = str(error).split()[0]
        raise InputError(
            f"torch has no deterministic {operation} on this device.\nSet deterministic to false."
        ) from None
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def unused_gpu_warning(device: torch.device) -> str | None:
    """Return a warning if the machine has an NVIDIA GPU and torch has silently fallen back to the CPU."""
    if device.type != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    kinds = [(path.read_text().strip(), path.with_name("class").read_text()[:4]) for path in PCI_BUS.glob("*/vendor")]
    if NVIDIA_GPU not in kinds:  # the card shows on the PCI bus even if it has no driver
        return None
    if torch.version.cuda:
        cause = f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and `nvidia-smi` shows yours"
    else:
        cause = f"torch {torch.__version__} is built without CUDA"
    return (
        f"THIS MACHINE HAS AN NVIDIA GPU THAT TORCH CANNOT USE, so this runs on the CPU, which is far slower: {cause}. "
        f'{OTHER_BUILD} To use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
    )


def use_device(device: torch.device) -> None:
    """Make `device` the current GPU of the calling thread. Each thread has its own current GPU."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def prepare_device(device: torch.device) -> None:
    if device.type == "cpu":
        _tune_cpu()
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic matmuls, in older builds
    # cuDNN's attention builds a plan for every new shape, and is reported to give wrong results with few KV heads.
    torch.backends.cuda.enable_cudnn_sdp(False)
    avoid_unusable_triton()
    check_device(device)


def check_device(device: torch.device) -> None:
    """Raise if torch cannot run a kernel on this device."""
    try:
        use_device(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        needs_other_build = any(words in str(error) for words in WRONG_BUILD_ERRORS)
        advice = OTHER_BUILD if needs_other_build else "Check it with `nvidia-smi`."
        raise InputError(f"torch {torch.__version__} cannot run on {device}: {first_line(error)}\n{advice}") from None


def _tune_cpu() -> None:
    """Divide the cores among the ranks, and keep freed memory for the next step."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks()))
    # By default glibc hands each large tensor back to the kernel, and the next one page-faults on every page.
    # The very largest still go back: they fit no hole in the heap, and would enlarge it.
    _set_malloc_option(M_TRIM_THRESHOLD, -1)
    _set_malloc_option(M_MMAP_THRESHOLD, 2**25)


@contextmanager
def keeping_all_freed_memory() -> Iterator[None]:
    """Keep even the largest freed tensors for the next step, such as the flat gradients. It costs some memory."""
    _set_malloc_option(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        _set_malloc_option(M_MMAP_MAX, DEFAULT_MMAP_MAX)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)

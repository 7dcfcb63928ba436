"""What the device offers: precisions and memory."""

import ctypes
import os
import sys
from pathlib import Path

import psutil
import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def local_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # MPS has no float64, which the sampler needs
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))


def native_precisions(device: torch.device) -> list[str]:
    """The precisions that run at full speed here, best first."""
    if device.type == "cpu":
        return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return ["fp16", "fp32"]
    return ["bf16", "fp16", "fp32"]


def free_bytes(device: torch.device) -> int:
    """The memory that this rank can still take."""
    if device.type != "cpu":
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    free = psutil.virtual_memory().available // local_ranks()
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        free = min(free, int(limit) // local_ranks() - psutil.Process().memory_info().rss)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    """By its text too, since another rank's failure arrives as text."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def tune_cpu() -> None:
    """Divide the cores among the ranks, and keep freed memory for the next step."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks()))
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # By default glibc hands each large tensor back to the kernel, and the next one pays a fault for every page.
        trim_threshold, most_mappings = -1, -4
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(most_mappings, 0)

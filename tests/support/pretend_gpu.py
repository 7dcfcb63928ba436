"""A second device that computes real values on the CPU, refuses mixed devices, and counts what the host would launch.

Its tensors are CPU tensors with a mark on their storage. `Tensor.device` reports the mark, and a dispatch mode passes
it on. It shows no streams, NCCL or real kernels. It cannot be undone, so it needs a process of its own.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import deepspeed
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from grpo.engine import launch
from grpo.model import fused_ops
from grpo.model.packed import flash_attention
from grpo.runtime import hardware
from tests.support import stand_in_kernels

CPU, Base = torch.device("cpu"), torch._C.TensorBase
LAUNCH_NOTHING = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "detach",
    "resize_",
}
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "unique_consecutive", "_unique2"}
aten = torch.ops.aten
MATMULS = {aten.mm.default, aten.mm.out, aten.addmm.default, aten.bmm.default, aten._grouped_mm.default}
TAKE_HOST_INDICES = {"index", "index_put_", "index_put", "_index_put_impl_"}


def on_gpu(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)


class Memory:
    """The bytes of the device's live tensors, and their peak."""

    live = peak = 0

    @classmethod
    def add(cls, size):
        cls.live += size
        cls.peak = max(cls.peak, cls.live)


def mark(tensor):
    storage = tensor.untyped_storage()
    if not on_gpu(tensor) and not tensor.is_meta:
        storage.on_gpu = True
        Memory.add(storage.nbytes())
        weakref.finalize(storage, Memory.add, -storage.nbytes())
    return tensor


def tensors_in(value):
    """It runs for every operation, and is several times faster than torch's `tree_leaves`."""
    if isinstance(value, list | tuple | dict):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return [value] if isinstance(value, torch.Tensor) else []


def written_by(func, args, kwargs):
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])


def compute(func, args, kwargs):
    """Most CPUs multiply in half precision a hundred times slower. A GPU, too, adds up in fp32."""
    if func in MATMULS and args[0].dtype in (torch.bfloat16, torch.float16):
        options = dict(kwargs)
        out, wide = options.pop("out", None), [a.float() if a.is_floating_point() else a for a in args]
        product = func.overloadpacket(*wide, **options).to(args[0].dtype)
        return product if out is None else out.copy_(product)
    if func is aten.histc.default:  # only a GPU's takes integers
        return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


class Gpu(TorchDispatchMode):
    """`calls` counts the host's calls by operation, with "sync" for each wait and "replay" for each graph."""

    def __init__(self):
        super().__init__()
        self.device, self.calls = torch.device("gpu", 0), Counter()
        self.is_moving, self.capturing = False, None

    def sync(self):
        if self.capturing is not None:
            raise RuntimeError("called a synchronizing operation while a graph is captured")
        self.calls["sync"] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        if name == "set_" or func.namespace == "c10d":
            return func(*args, **kwargs)
        is_result_on_gpu = self._check_devices(name, args, kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type == "gpu":
            kwargs["device"] = CPU
        if not is_result_on_gpu or func.is_view:
            return func(*args, **kwargs)
        self.calls[name] += name not in LAUNCH_NOTHING
        result = compute(func, args, kwargs) if self.capturing is None else self.capturing.record(func, args, kwargs)
        for tensor in tensors_in(result):
            mark(tensor)
        return result

    def _check_devices(self, name, args, kwargs):
        """Returns whether the result is on the device."""
        inputs = tensors_in((args, kwargs))
        uses_gpu, wanted = any(map(on_gpu, inputs)), kwargs.get("device")
        if name == "copy_":
            if on_gpu(args[0]) != on_gpu(args[1]) and (args[1].dim() or on_gpu(args[1])):
                self.sync()
            return on_gpu(args[0])
        if self.is_moving:
            self.sync()
            return wanted.type == "gpu"
        takes_host_indices = name in TAKE_HOST_INDICES and on_gpu(args[0])
        if uses_gpu and any(tensor.dim() and not on_gpu(tensor) for tensor in inputs):
            if not takes_host_indices:
                raise RuntimeError(f"{name}: expected all tensors to be on the same device")
            self.sync()
        if uses_gpu and name.endswith("_") and isinstance(args[0], torch.Tensor) and not on_gpu(args[0]):
            raise RuntimeError(f"{name}: writes a device's value into a host tensor")
        has_mask = takes_host_indices and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if uses_gpu and (name in READ_BACK or has_mask):
            self.sync()
        # C++ sees only the true device, as when a backward formula makes a tensor.
        is_made_in_backward = not inputs and torch._C._current_graph_task_id() != -1
        return uses_gpu or is_made_in_backward or (wanted is not None and wanted.type == "gpu")


class Graph:
    """It replays the captured operations on the same storage, so a stale address or a baked-in value shows."""

    gpu = None

    def __init__(self):
        self.operations, self.overwritten = [], []

    def record(self, func, args, kwargs):
        args, kwargs = pinned = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        written = written_by(func, args, kwargs)
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = compute(func, args, kwargs)
        self.operations.append((func, pinned, [] if written else tensors_in(result)))
        return result

    def replay(self):
        self.gpu.calls["replay"] += 1
        with _disable_current_modes():
            for func, (args, kwargs), outputs in self.operations:
                for output, value in zip(outputs, tensors_in(compute(func, args, kwargs)), strict=False):
                    output.copy_(value)


@contextmanager
def capture(graph, **_):
    """A real capture runs nothing, so what this one wrote is put back."""
    graph.gpu.capturing = graph
    try:
        yield
    finally:
        graph.gpu.capturing = None
        with _disable_current_modes():
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)
        graph.overwritten.clear()


def _patch_tensors(gpu):
    real_tensor = torch.tensor

    def tensor(data, *, device=None, **options):  # it copies below the dispatch mode
        device = torch.device(device or torch.empty(0).device)
        if device.type != "gpu":
            return real_tensor(data, device=device, **options)
        gpu.sync()
        return mark(real_tensor(data, device=CPU, **options))

    def to(self, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = args[0].device, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == self.device.type:
            return Base.to(self, dtype or self.dtype, copy=copy)
        gpu.is_moving = True
        try:
            return torch.ops.aten._to_copy(self, device=device, dtype=dtype or self.dtype)
        finally:
            gpu.is_moving = False

    def tolist(self):
        if on_gpu(self):
            gpu.sync()
        with _disable_current_modes():
            return Base.tolist(self)

    def numpy(self, **options):
        if on_gpu(self):
            raise TypeError("can't convert a device's tensor to numpy")
        return Base.numpy(self, **options)

    def new_tensor(self, data, dtype=None, device=None):
        return tensor(data, dtype=dtype or self.dtype, device=device or self.device)

    torch.tensor = tensor
    torch.Tensor.device = property(lambda self: gpu.device if on_gpu(self) else Base.device.__get__(self))
    torch.Tensor.cpu = lambda self: to(self, CPU)
    for method in (to, tolist, numpy, new_tensor):
        setattr(torch.Tensor, method.__name__, method)


def _patch_libraries(gpu):
    torch.gpu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # checkpoint() asks
    torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = lambda device=None: 0
    torch.accelerator.get_memory_info = lambda device=None: (16e9, 16e9)
    torch.accelerator.set_device_index = torch.accelerator.synchronize = lambda device=None: None
    Graph.gpu, torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.stream = gpu, Graph, capture, nullcontext
    for name in ("graph_pool_handle", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        setattr(torch.cuda, name, lambda *_: None)
    accelerator = type(deepspeed.get_accelerator())
    accelerator.device_name = accelerator.current_device_name = lambda self, index=None: str(gpu.device)
    accelerator.on_accelerator = lambda self, tensor: on_gpu(tensor)
    for name, dtype in {"Float": torch.float32, "Byte": torch.uint8, "Long": torch.long}.items():
        make = staticmethod(lambda data, dtype=dtype: torch.tensor(data, dtype=dtype, device=gpu.device))
        setattr(accelerator, f"{name}Tensor", make)


def _patch_kernels(gpu):
    from grpo.sampling.builtin import triton_kernels, triton_states

    def decode(queries, keys, values, *arguments):
        if gpu.capturing is not None:  # a capture runs nothing, and this write could not be put back
            return queries.new_zeros(*queries.shape[:2], values.shape[2])
        syncs = gpu.calls["sync"]
        attended = stand_in_kernels.decode(queries, keys, values, *arguments)
        gpu.calls["sync"] = syncs  # the stand-in reads its page table on the host, which the kernel does not
        return attended

    def uncompiled(formula, *arguments):
        """The compiler does not know this device. Inside an operator, a copy of a tensor is the CPU's."""
        return formula(*tree_map_only(torch.Tensor, torch.clone, arguments))

    triton_kernels.launch, flash_attention.has_flash = decode, lambda device: True
    triton_states.launch = stand_in_kernels.advance_states
    fused_ops.compiled = lambda formula: partial(uncompiled, formula)
    stand_in_kernels.install_flash()


def install():
    """From here on, this rank has a GPU. It joins the other ranks first, over gloo."""
    world = launch.join_world()
    _setup_privateuseone_for_python_backend("gpu")
    gpu = Gpu()
    _patch_tensors(gpu)
    _patch_libraries(gpu)
    _patch_kernels(gpu)
    gpu.__enter__()
    hardware.prepare_device(gpu.device)
    launch.join_world = lambda: replace(world, device=gpu.device)
    return gpu

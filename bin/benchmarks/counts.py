"""Count what a GPU would launch and move, for models of full size, on the meta device.

An operation is one kernel, which reads its inputs and writes its outputs once. Reading the KV cache is left out, since
it depends on the lengths. Each commit is counted in a process of its own, by this one script.
"""

import argparse
import dataclasses
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from grpo.model.forwards import replace_forwards
from grpo.model.language_model import LanguageModel
from grpo.model.loading import cast_weights
from grpo.model.pretrained import skeleton
from grpo.types import Request, Sample, SamplingParams

ROWS = 64
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "8B": QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    "30B-A3B": QWEN3 | {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    },
    "3.5-4B": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2560, "intermediate_size": 9216,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True,
    },
}  # fmt: skip
LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "detach"}
GATHERS = {"embedding", "index_select", "index", "gather"}  # they read only as much as they return
SCATTERS = {"index_copy_", "index_put_", "index_add_"}  # they write only as much as they are given
HEAVY = {"mm", "addmm", "bmm", "_grouped_mm", "_flash_attention_forward", "_flash_attention_backward"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", default="ef810c0", help="a commit")


def main(args: argparse.Namespace) -> None:
    from bin.benchmarks.step import ROOT, unpack_commit

    with tempfile.TemporaryDirectory() as scratch:
        unpack_commit(args.against, Path(scratch))
        theirs, ours = (count_in(checkout) for checkout in (Path(scratch), ROOT))
    print(f"| Count | {args.against} | Now |\n|---|---|---|")
    for name, count in ours.items():
        print(f"| {name} | {theirs[name]:,g} | {count:,g} |")


def count_in(checkout: Path) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run([sys.executable, "-P", __file__], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def count_all() -> dict[str, float]:
    vars(F)["rms_norm"] = _fused_rms_norm
    # torch offers neither of these for the meta device.
    vars(torch)["autocast"] = lambda *_, **__: nullcontext()
    vars(torch.accelerator).update(
        memory_reserved=lambda _: 0, memory_allocated=lambda _: 0, get_memory_info=lambda _: (1, 1)
    )
    return {
        "Kernels for a token: Qwen3-8B": decode_step("8B").kernels.total(),
        "The same, with LoRA on 24 GB": decode_step("8B", has_lora=True).kernels.total(),
        "GB for a token: Qwen3.5-4B": round(decode_step("3.5-4B").bytes.total() / 1e9, 1),
        "GB for a token: Qwen3-30B-A3B, with LoRA": round(decode_step("30B-A3B", has_lora=True).bytes.total() / 1e9, 1),
        "Elementwise TB in a micro-batch of 16k tokens: Qwen3-8B": round(micro_batch("8B").elementwise_bytes / 1e12, 2),
    }


def decode_step(shape: str, *, has_lora: bool = False) -> "Counts":
    """Count one token of 64 sequences, with every fast path that the commit has."""
    sampling = "grpo.sampling.builtin" if _is_recent() else "grpo.sampling"
    lora = importlib.import_module("grpo.model.adapters.lora" if _is_recent() else "grpo.model.lora")
    paged, sequence = (importlib.import_module(f"{sampling}.{name}") for name in ("paged", "sequence"))
    model = on_meta(shape)
    if has_lora:
        with torch.device("meta"):
            lora.add_adapters(model, lora.target_settings(model, []) | {"r": 16}, 0, with_reference=False)
        cast_weights(model, torch.bfloat16, model.device)
    # An older commit merges only beside a second copy of the weights, which neither of these jobs has room for.
    unwrapped = {layer: layer.base_layer.__call__ for layer in lora.adapted_weights(model)}
    merging = replace_forwards(unwrapped) if _is_recent() else nullcontext()

    paths = {"paged", "decode_kernel", "state_kernel", "fused_norms", "fused_layers", "joined_projections"}
    if _is_recent():
        paths.add("merges_adapter")
    known = {field.name for field in dataclasses.fields(paged.SamplerSettings)}
    settings = paged.SamplerSettings(**dict.fromkeys(paths & known, True))
    sequences = [sequence.SequenceState(row, Request((1, 2, 3), 64, rng_key=(row,))) for row in range(ROWS)]
    with merging, torch.no_grad():
        decoder = paged.PagedDecoder(model, sequences, SamplingParams(stop_ids=()), settings, keeps_finished=False)
        counts = Counts()

        def count_and_stop(cache: Any, *_: Any) -> None:
            with counts:
                decoder.runner._step(cache, ROWS, 0)
            raise StopIteration

        decoder.runner.decode = count_and_stop
        try:
            decoder.run()
        except StopIteration:
            return counts
    raise AssertionError("the decoder took no step")


def micro_batch(shape: str) -> "Counts":
    """Count the forward and backward pass of 8 completions of 2,023 tokens, with every block recomputed."""
    model = on_meta(shape)
    model.checkpoint_blocks()
    rng = random.Random(0)
    prompt, *completions = (tuple(rng.choices(range(9999), k=length)) for length in (200, *[2023] * 8))
    with Counts() as counts:
        model([Sample(prompt, ids, (True,) * len(ids)) for ids in completions], 1.0)[0].sum().backward()
    return counts


def on_meta(shape: str) -> LanguageModel:
    model = LanguageModel(skeleton(shape, AutoConfig.for_model(**SHAPES[shape]), trust_remote_code=False))
    cast_weights(model, torch.bfloat16, model.device)
    model.use_packs(True)
    model.uses_flash = True
    if _is_recent():
        model.fuse_layers(is_on=True)
    return model


def _is_recent() -> bool:
    return hasattr(LanguageModel, "fuse_layers")


class Counts(TorchDispatchMode):
    """The kernels and the bytes of each operation on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = Counter[str]()
        self.bytes = Counter[str]()

    @property
    def elementwise_bytes(self) -> int:
        return sum(size for name, size in self.bytes.items() if name not in HEAVY)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        inputs, outputs = _meta_tensors((args, kwargs)), _meta_tensors(result)
        if func.is_view or name in LAUNCH_NOTHING or not (inputs or outputs):
            return result
        self.kernels[name] += 2 if name == "decode_attention" else 1
        if name in GATHERS:
            inputs = outputs
        elif name in SCATTERS:
            inputs = outputs = inputs[-1:]
        elif name == "advance_states":
            outputs = inputs[:1]
            self.kernels[name] += sum(not tensor.is_contiguous() for tensor in inputs[1:])
        elif name == "decode_attention":
            inputs = inputs[:3]
            self.kernels[name] += sum(not tensor.is_contiguous() for tensor in (*inputs[:2], inputs[2][0]))
        elif name.endswith("_like") or name.startswith("new_"):
            inputs = []
        self.bytes[name] += sum(map(_distinct_bytes, [*inputs, *outputs]))
        return result


def _meta_tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.itemsize


def _fused_rms_norm(hidden: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float = 0) -> Tensor:
    """Stand for torch's RMSNorm, which only a GPU fuses. There it has the kernels of a layer norm."""
    return torch.native_layer_norm(hidden.contiguous(), normalized_shape, weight, None, eps)[0]


if __name__ == "__main__":
    print(json.dumps(count_all()))

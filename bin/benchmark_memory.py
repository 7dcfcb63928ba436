"""The memory estimate beside the measured peak of two real steps. Run it as `python -m bin.benchmark_memory`.

On the CPU, the peak is the process's resident memory. The GPU's code runs on the tests' pretend device, where the peak
is that of the live tensors, so the estimate's allowance for the CUDA context is left out.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from bin.benchmark import ONE_TILE, REQUEST, SHAPES, SMALL_VLM, WORDS, Shape, make_rows, variety
from grpo.runtime.process import prepare_process

DENSE = {
    "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 8,
    "num_key_value_heads": 2, "vocab_size": 8192,
}  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "dense": DENSE | {"model_type": "qwen3", "head_dim": 64},
    "wide": DENSE | {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32768},
    "hybrid": DENSE | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 64, "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
    "MoE": DENSE | {
        "model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 64, "num_experts": 16, "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
    },
}  # fmt: skip


class Case(NamedTuple):
    device: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    settings: dict[str, Any] = {}
    ds: str = "ds_config.json"


CHECKPOINTED, LORA = {"gradient_checkpointing": True}, {"lora_rank": 16}
CASES = [
    Case("cpu", "wide", 60, 32),
    Case("cpu", "dense", 5632, 512),
    Case("cpu", "dense", 5632, 512, CHECKPOINTED | LORA),
    Case("cpu", "hybrid", 3584, 512),
    Case("cpu", "MoE", 3584, 512, LORA),
    Case("gpu", "wide", 60, 32),
    Case("gpu", "wide", 60, 32, LORA, "ds_zero3.json"),
    Case("gpu", "dense", 3840, 256),
    Case("gpu", "dense", 6016, 128, CHECKPOINTED, "ds_zero2_offload.json"),
    Case("gpu", "hybrid", 3968, 128, LORA),
    Case("gpu", "MoE", 4032, 64, {}, "ds_zero2.json"),
    Case("gpu", "MoE", 60, 32, LORA),
    Case("gpu", "SmolVLM", 90, 6, LORA),
    Case("gpu", "SmolVLM", 90, 6, LORA | {"train_vision": True}),
]


def measure(case: Case, folder: Path) -> None:
    """Train, print the estimate and the peak after the last step, and end the process before it saves."""
    from grpo import Callback, Config, train
    from grpo import run as command
    from grpo.engine.launch import joined_world

    plans, make_plan = [], command.make_plan
    command.make_plan = lambda *arguments: plans.append(make_plan(*arguments)) or plans[0]  # type: ignore
    if case.device == "gpu":
        from tests.support import pretend_gpu

        with joined_world():
            pretend_gpu.install()

    class Report(Callback):
        def on_step_end(self, result: Any) -> None:
            if result.step < 2:
                return
            estimate = plans[0].memory
            if case.device == "gpu":
                figures = estimate.peak - estimate.libraries, pretend_gpu.Memory.peak
            else:
                figures = estimate.peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print("RESULT", json.dumps([*figures, max(estimate.phases, key=estimate.phases.__getitem__)]), flush=True)
            os._exit(0)

    settings = {
        "model": str(folder / case.model), "output_dir": tempfile.mkdtemp(dir=folder), "rewards": [variety],
        "data": make_rows(Shape(0, 0, case.prompt_tokens), 3), "prompts_per_step": 1, "num_generations": 2,
        "max_prompt_length": 8192, "max_completion_length": case.completion_tokens, "max_steps": 3, "beta": 0.04,
        "precision": "bf16" if case.device == "gpu" else "fp32", "micro_batch_tokens": 2048, "callbacks": [Report()],
    }  # fmt: skip
    if case.model == "SmolVLM":  # the released model, with two images in a step
        settings |= {"model": SMALL_VLM, "processor_kwargs": ONE_TILE, "prompts_per_step": 2, "temperature": 1.5}
        settings |= {"data": make_rows(SHAPES["images"], 6), "num_generations": 8}
    train(Config(**settings | case.settings), ds=case.ds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(CASES)), default=range(len(CASES)))
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    prepare_process()
    if args.worker:
        measure(CASES[args.cases[0]], args.worker)
    import torch

    from grpo.selftest.random_model import save_random_model

    print("| Device | Model | Tokens: prompt + completion | Settings | Largest phase | GB: estimate / peak | Ratio |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in {CASES[index].model for index in args.cases} & MODELS.keys():
            save_random_model(Path(folder) / name, MODELS[name], f"{WORDS} {WORDS}{REQUEST}", torch.device("cpu"))
        for index in args.cases:
            command = [sys.executable, "-m", "bin.benchmark_memory", "--worker", folder, "--cases", str(index)]
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            )
            if "RESULT " not in done.stdout:
                sys.exit(f"Case {index} failed:\n{done.stderr[-3000:]}")
            (estimate, peak, phase), case = json.loads(done.stdout.partition("RESULT ")[2]), CASES[index]
            settings = ", ".join(f"`{key}`" for key in [*case.settings, case.ds] if key != "ds_config.json")
            cells = [case.device, case.model, f"{case.prompt_tokens} + {case.completion_tokens}", settings, phase]
            print(
                f"| {' | '.join(cells)} | {estimate / 1e9:.2f} / {peak / 1e9:.2f} | **{estimate / peak:.2f}** |",
                flush=True,
            )


if __name__ == "__main__":
    main()

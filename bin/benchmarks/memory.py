"""Set the memory estimate beside the measured peak of two real steps.

On the CPU, the peak is the process's resident memory. The GPU's code runs on the tests' pretend device, where the peak
is that of the live tensors, so the estimate's allowance for the CUDA context is left out.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from bin.benchmarks.workers import exit_with_result, in_new_process, peak_resident_bytes
from bin.benchmarks.workloads import ONE_TILE, SMALL_VLM, TOKENIZER_TEXT, picture_rows, story_rows, variety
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


CHECKPOINTED = {"gradient_checkpointing": True}
LORA = {"lora_rank": 16}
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    indices = range(len(CASES))
    parser.add_argument("--cases", nargs="+", type=int, choices=indices, default=indices, help="rows of the table")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> None:
    prepare_process()  # before torch is imported
    if args.worker:
        measure(CASES[args.cases[0]], args.worker)
    else:
        print_table(args.cases)


def print_table(indices: list[int]) -> None:
    from grpo.selftest.random_model import save_random_model

    print("| Device | Model | Tokens: prompt + completion | Settings | Largest phase | GB: estimate / peak | Ratio |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in {CASES[index].model for index in indices} & MODELS.keys():
            save_random_model(Path(folder) / name, MODELS[name], TOKENIZER_TEXT)
        for index in indices:
            arguments = ["memory", "--worker", folder, "--cases", str(index)]
            result = in_new_process(f"Case {index}", arguments, {"CUDA_VISIBLE_DEVICES": ""})
            print(table_row(CASES[index], **result), flush=True)


def table_row(case: Case, estimate: float, peak: float, phase: str) -> str:
    cells = [
        case.device,
        case.model,
        f"{case.prompt_tokens} + {case.completion_tokens}",
        ", ".join(f"`{key}`" for key in [*case.settings, case.ds] if key != "ds_config.json"),
        phase,
        f"{estimate / 1e9:.2f} / {peak / 1e9:.2f}",
        f"**{estimate / peak:.2f}**",
    ]
    return f"| {' | '.join(cells)} |"


def measure(case: Case, folder: Path) -> None:
    """Train for two steps, and then end the process with the estimate and the peak as its result."""
    from grpo import Callback, Config, train
    from grpo.engine.launch import joined_world

    plans = record_plans()
    if case.device == "gpu":
        from tests.support import pretend_gpu

        with joined_world():
            pretend_gpu.install()

    class Report(Callback):
        def on_step_end(self, result: Any) -> None:
            if result.step < 2:
                return
            memory = plans[0].memory
            if case.device == "gpu":
                estimate = memory.peak - memory.libraries
                peak = pretend_gpu.Memory.peak
            else:
                estimate = memory.peak
                peak = peak_resident_bytes()
            largest_phase = max(memory.phases, key=memory.phases.__getitem__)
            exit_with_result({"estimate": estimate, "peak": peak, "phase": largest_phase})

    train(Config(**settings_of(case, folder), callbacks=[Report()]), ds=case.ds)


def record_plans() -> list[Any]:
    """Return a list that receives the plan of each later run. Callbacks are not shown the plan or its estimate."""
    from grpo import run

    plans = []
    make_plan = run.make_plan

    def make_and_record(*arguments: Any) -> Any:
        plans.append(make_plan(*arguments))
        return plans[-1]

    run.make_plan = make_and_record  # type: ignore[assignment]
    return plans


def settings_of(case: Case, folder: Path) -> dict[str, Any]:
    settings = {
        "model": str(folder / case.model),
        "output_dir": tempfile.mkdtemp(dir=folder),
        "data": story_rows(3, case.prompt_tokens),
        "rewards": [variety],
        "prompts_per_step": 1,
        "num_generations": 2,
        "max_prompt_length": 8192,
        "max_completion_length": case.completion_tokens,
        "max_steps": 3,
        "beta": 0.04,
        "precision": "bf16" if case.device == "gpu" else "fp32",
        "micro_batch_tokens": 2048,
    }
    if case.model == "SmolVLM":  # the released model, with two images in a step
        settings |= {
            "model": SMALL_VLM,
            "processor_kwargs": ONE_TILE,
            "data": picture_rows(6),
            "prompts_per_step": 2,
            "num_generations": 8,
            "temperature": 1.5,
        }
    return settings | case.settings

#!/usr/bin/env python
"""Completion tokens per second over whole steps, against TRL: the same model, prompts, dtype, threads and beta.

Each measurement is a fresh process on one device, and its first step is left out. On the two long shapes TRL's first
step is also cut to 4 tokens after short prompts, or the benchmark would take an hour longer on a CPU.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

PROMPTS, GENERATIONS, BETA, LEARNING_RATE = 4, 8, 0.04, 1e-6
WORDS = (
    "river night moon train window letter summer rain garden road morning fire winter song harbor light dream stone "
    "bird mountain city door wind heart street snow ocean star field bridge"
)


@dataclass(frozen=True)
class Shape:
    common_tokens: int
    own_tokens: int
    completion_tokens: int


SHAPES = {"lyric": Shape(130, 20, 96), "long_prompt": Shape(0, 700, 64), "long_completion": Shape(0, 60, 384)}
MEMORY_SHAPES = {"full_length": Shape(0, 768, 768), "short": Shape(0, 128, 32)}
TRL_SHORT_FIRST_STEP = Shape(0, 16, 4)
RANDOM_MODELS = {
    "qwen2.5-0.5b": {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "qwen2.5-3b": {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16},
}


def make_rows(shape: Shape, count: int) -> list[dict[str, str]]:
    """Plain-text prompts of one-token words. They end in a request that keeps a small model writing."""
    rng, request = random.Random(0), ".\nA long story with these words:\nOnce upon a"

    def words(length: int) -> str:
        return " ".join(rng.choices(WORDS.split(), k=length))

    common = words(shape.common_tokens)
    return [{"prompt": f"{common} {words(shape.own_tokens - 12)}{request}".lstrip()} for _ in range(count)]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing and leaves no group flat."""
    return [len(set(ids)) / len(ids) + sum(ids) % 97 / 1000 for ids in completion_ids]


def peak_gb() -> float:
    import torch

    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def run_ours(job: argparse.Namespace, folder: str) -> list[dict[str, float]]:
    from grpo import Callback, Config, train

    shape, steps = (SHAPES | MEMORY_SHAPES)[job.shape], list[dict[str, float]]()

    class Stopwatch(Callback):
        def on_step_end(self, result: Any) -> None:
            wanted = ("seconds", "completion_tokens")
            steps.append({key: value for key, value in result.metrics.items() if key.startswith(wanted)})
            steps[-1]["peak_gb"] = peak_gb()  # now, since saving is no part of a step

    settings = {
        "model": job.model, "output_dir": folder, "data": make_rows(shape, job.prompts * (job.steps + 1)),
        "rewards": [variety], "prompts_per_step": job.prompts, "num_generations": GENERATIONS, "beta": BETA,
        "max_prompt_length": 1024, "max_completion_length": shape.completion_tokens, "max_steps": job.steps + 1,
        "learning_rate": LEARNING_RATE, "precision": job.precision, "seed": job.seed, "callbacks": [Stopwatch()],
    }  # fmt: skip
    train(Config(**settings | json.loads(job.settings)))
    return steps[min(1, job.steps) :]


def run_trl(job: argparse.Namespace, folder: str) -> list[dict[str, float]]:
    import datasets
    import torch
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from grpo.distributed.hardware import DTYPES, local_device

    shape, steps = SHAPES[job.shape], list[dict[str, float]]()
    first = shape if job.shape == "lyric" else TRL_SHORT_FIRST_STEP

    def counting_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps[-1] |= {"completion_tokens": sum(map(len, completion_ids)), "seconds/sampling": elapsed()}
        return variety(completion_ids)

    def elapsed() -> float:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter() - steps[-1]["start"]

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            trainer.generation_config.max_new_tokens = (shape if steps else first).completion_tokens
            steps.append({"start": time.perf_counter()})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1] |= {"seconds": elapsed(), "peak_gb": peak_gb()}
            del steps[-1]["start"]

    config = GRPOConfig(
        output_dir=folder, per_device_train_batch_size=job.micro_batch, num_generations=GENERATIONS, beta=BETA,
        gradient_accumulation_steps=job.prompts * GENERATIONS // job.micro_batch, learning_rate=LEARNING_RATE,
        max_completion_length=shape.completion_tokens, max_steps=job.steps + 1, seed=job.seed, shuffle_dataset=False,
        model_init_kwargs={"dtype": torch.float32 if job.autocast else DTYPES[job.precision]},
        bf16=job.autocast, use_cpu=local_device().type == "cpu", gradient_checkpointing=False,
        save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    rows = make_rows(first, job.prompts) + make_rows(shape, job.prompts * (job.steps + 1))[job.prompts :]
    data = datasets.Dataset.from_list(rows)
    trainer = GRPOTrainer(job.model, counting_reward, config, train_dataset=data, callbacks=[Stopwatch()])
    trainer.train()
    return steps[1:]


def machine_rates(job: argparse.Namespace) -> dict[str, Any]:
    """The best matrix product rate, and the model's cost of a forward pass for one token."""
    import torch
    from torch.utils.benchmark import Timer

    from grpo.distributed.hardware import DTYPES, local_device
    from grpo.model.loading import load_weights, open_model

    device, rates = local_device(), []
    for size in (512, 1024, 2048) if device.type == "cpu" else (4096, 8192):
        matrix = torch.randn(size, size, device=device).to(DTYPES[job.precision])
        timer = Timer("m @ m.T", globals={"m": matrix}, num_threads=torch.get_num_threads())
        rates.append(2 * size**3 / timer.blocked_autorange(min_run_time=0.5).median)
    layers = [m for m in load_weights(open_model(job.model).folder).modules() if isinstance(m, torch.nn.Linear)]
    return {"flops": max(rates), "flops_per_token": sum(2 * m.weight.numel() for m in layers), "device": str(device)}


def save_random_model(job: argparse.Namespace) -> None:
    """Random weights in a real model's shape, with the tokenizer of `--model`."""
    import torch
    import transformers

    name, folder = job.save_random_model
    config = transformers.Qwen2Config(num_key_value_heads=2, tie_word_embeddings=True, **RANDOM_MODELS[name])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(job.model).save_pretrained(folder)


def work(job: argparse.Namespace) -> dict[str, Any]:
    if job.worker == "machine":
        return machine_rates(job)
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        steps = (run_ours if job.worker == "ours" else run_trl)(job, folder)
    for step in steps:
        totals.update(step)
    per_step = {key: total / max(1, job.steps) for key, total in totals.items()}
    return per_step | {
        "tokens_per_second": totals["completion_tokens"] / totals["seconds"],
        "peak_gb": steps[-1]["peak_gb"],
    }


def measure(worker: str, **options: Any) -> dict[str, Any] | None:
    """One fresh process. None if it failed, as TRL does when a micro-batch does not fit."""
    flags = [f"--{key}={value}" for key, value in options.items()]
    done = subprocess.run([sys.executable, __file__, *sys.argv[1:], f"--worker={worker}", *flags], capture_output=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith(b"RESULT ")]
    result = json.loads(lines[0].removeprefix(b"RESULT ")) if lines else None
    print(worker, *flags, result or done.stderr.decode()[-2000:], file=sys.stderr, flush=True)
    return result


def best_micro_batch(shape: str, sizes: list[int]) -> int:
    """TRL samples the whole step at once whatever its micro-batch, so the rest of a one-prompt step decides."""
    if len(sizes) == 1:
        return sizes[0]
    runs = {size: measure("trl", shape=shape, micro_batch=size, prompts=1) for size in sizes}
    seconds = {size: run["seconds"] - run["seconds/sampling"] for size, run in runs.items() if run}
    return min(seconds, key=seconds.__getitem__, default=sizes[0])


def compare(shape: str, job: argparse.Namespace, machine: dict[str, Any]) -> str:
    """A row of the table."""
    micro_batch, ours, theirs = best_micro_batch(shape, job.trl_micro_batches), [], []
    for seed in range(job.pairs):
        theirs.append(measure("trl", shape=shape, seed=seed, micro_batch=micro_batch) or sys.exit("TRL failed."))
        ours.append(measure("ours", shape=shape, seed=seed) or sys.exit("The trainer failed."))

    def median(runs: list[dict[str, Any]], key: str) -> float:
        return statistics.median(run[key] for run in runs)

    ratios = sorted(a["tokens_per_second"] / b["tokens_per_second"] for a, b in zip(ours, theirs, strict=True))
    prompt_tokens = SHAPES[shape].common_tokens + job.prompts * SHAPES[shape].own_tokens
    # Each distinct token is run forwards to sample, for the reference and for the update, and backwards at twice that.
    needed = 5 * machine["flops_per_token"] * (prompt_tokens + median(ours, "completion_tokens"))
    cells = [
        shape,
        f"{median(ours, 'tokens_per_second'):.0f}",
        f"{median(theirs, 'tokens_per_second'):.1f} ({micro_batch})",
        f"**{statistics.median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        " / ".join(f"{median(ours, f'seconds/{phase}'):.1f}" for phase in ("sampling", "reference", "update")),
        f"{median(theirs, 'seconds/sampling'):.0f} / {median(theirs, 'seconds'):.0f}",
        f"{median(ours, 'peak_gb'):.1f} / {median(theirs, 'peak_gb'):.1f}",
        f"{needed / median(ours, 'seconds') / machine['flops']:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--pairs", type=int, default=3, help="paired runs for each shape")
    parser.add_argument("--steps", type=int, default=1, help="measured steps in each run; 0 measures only the first")
    parser.add_argument("--trl_micro_batches", nargs="+", type=int, default=[1, 2, 4])
    single = parser.add_argument_group("one measurement, printed as JSON")
    single.add_argument("--worker", choices=["ours", "trl", "machine"])
    single.add_argument("--shape", choices=SHAPES | MEMORY_SHAPES, default="lyric")
    single.add_argument("--seed", type=int, default=0)
    single.add_argument("--prompts", type=int, default=PROMPTS, help="prompts in a step")
    single.add_argument("--settings", default="{}", help="more settings of this trainer, as JSON")
    single.add_argument("--micro_batch", type=int, default=2, help="TRL's")
    single.add_argument("--autocast", action="store_true", help="TRL with fp32 weights and bf16 autocast")
    single.add_argument("--save_random_model", nargs=2, metavar=("SHAPE", "FOLDER"), help=" or ".join(RANDOM_MODELS))
    job = parser.parse_args()
    if job.save_random_model:
        return save_random_model(job)
    if job.worker:
        print("RESULT", json.dumps(work(job)))
        return
    machine = measure("machine") or sys.exit("Could not measure the machine; see above.")
    print(f"{job.precision} on {machine['device']}: matrix products at {machine['flops'] / 1e9:.0f} GFLOP/s\n")
    print(
        "| Shape | Tokens/s | TRL's (micro-batch) | Ratio (range) | Seconds: sampling / reference / update "
        "| TRL's: sampling / step | Peak GB: ours / TRL's | Share of matmul rate |\n" + "|---" * 8 + "|"
    )
    for shape in job.shapes:
        print(compare(shape, job, machine), flush=True)


if __name__ == "__main__":
    main()

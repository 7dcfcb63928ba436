#!/usr/bin/env python
"""Completion tokens per second over whole steps, beside TRL or an older commit of this trainer.

Both sides get the same model, prompts, dtype, threads and beta. Each measurement is a fresh process on one device.
"""

import argparse
import json
import os
import random
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parent.parent
GENERATIONS, BETA, LEARNING_RATE = 8, 0.04, 1e-6
SMALL_MODEL, SMALL_VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
# Models with random weights: the hidden size, the MLP's size, layers, heads and the vocabulary.
RANDOM_MODELS = {
    "tiny": (64, 128, 2, 4, 512),
    "qwen2.5-0.5b": (896, 4864, 24, 14, 151936),
    "qwen2.5-3b": (2048, 11008, 36, 16, 151936),
    "smollm2-10-layers": (576, 1536, 10, 9, 49152),
    "qwen3.5-100m": (576, 2048, 12, 4, 49152),
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "smollm2-10-layers": {"model_type": "llama", "num_key_value_heads": 3},
    # Three layers in four have the gated delta rule, with heads as wide as those of the released models.
    "qwen3.5-100m": {
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
}
WORDS = (
    "river night moon train window letter summer rain garden road morning fire winter song harbor light dream stone "
    "bird mountain city door wind heart street snow ocean star field bridge"
)
REQUEST = ".\nA long story with these words:\nOnce upon a"  # keeps a small model from stopping early

Step = dict[str, float]


@dataclass(frozen=True)
class Shape:
    completion_tokens: int
    common_tokens: int = 0
    own_tokens: int = 0  # 0 for the lyric task's own prompts
    prompts: int = 4
    model: str = SMALL_MODEL
    warm_up_steps: int = 1  # not measured. A step that takes minutes needs no warm-up
    trl_micro_batch: int = 1
    has_images: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # passed to both trainers


SHAPES = {
    "quickstart": Shape(96, model="quickstart"),
    "granite": Shape(96, model="ibm-granite/granite-4.0-350m", warm_up_steps=0),
    "lyric": Shape(96, 130, 20),
    "long_prompt": Shape(64, 0, 700, warm_up_steps=0, trl_micro_batch=4),
    "long_completion": Shape(384, 0, 60, warm_up_steps=0),
    "reasoning": Shape(768, 0, 60, prompts=2, model="smollm2-10-layers", warm_up_steps=0),
    "hybrid": Shape(96, 0, 350, prompts=2, model="qwen3.5-100m", trl_micro_batch=4),
    # A step of shapes.yaml, on pictures that are all new. Both trainers freeze the tower.
    "images": Shape(
        6, model=SMALL_VLM, warm_up_steps=0, trl_micro_batch=8, has_images=True, settings={"temperature": 1.5},
    ),
    # One rank's share of a step of lyrics-qwen2.5-3b.yaml. Random weights never stop early.
    "recipe_3b": Shape(
        768, 130, 70, prompts=8, model="qwen2.5-3b", trl_micro_batch=4,
        settings={"temperature": 0.9, "top_k": 50, "gradient_checkpointing": True},
    ),
    # For measuring peak memory.
    "full_length": Shape(768, 0, 768, prompts=1, warm_up_steps=0),
    "short": Shape(32, 0, 128, prompts=1, warm_up_steps=0),
}  # fmt: skip


def warm_up_steps(args: argparse.Namespace) -> int:
    return SHAPES[args.shape].warm_up_steps if args.warm_up_steps is None else args.warm_up_steps


def make_rows(shape: Shape, count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    if shape.has_images:
        shapes = runpy.run_path(str(ROOT / "bin" / "shapes.py"))
        prompt = [{"role": "user", "content": shapes["QUESTION"]}]
        return [{"prompt": prompt, "image": shapes["draw"](1 + number % 5, rng)} for number in range(count)]
    if not shape.own_tokens:
        from grpo_rewards import lyrics

        lines = (ROOT / "data" / "lyrics.jsonl").read_text(encoding="utf-8").splitlines()
        return [{"prompt": lyrics(json.loads(line))["prompt"]} for line in rng.sample(lines, count)]

    def words(length: int) -> str:
        return " ".join(rng.choices(WORDS.split(), k=length))  # each word is one token

    common = words(shape.common_tokens)
    return [{"prompt": f"{common} {words(shape.own_tokens - 12)}{REQUEST}".lstrip()} for _ in range(count)]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Return a reward that costs nothing to compute and leaves no group flat."""
    return [len(set(ids)) / len(ids) + sum(ids) % 97 / 1000 for ids in completion_ids]


def finish(steps: list[Step]) -> NoReturn:
    """Print the mean step, and end the process at once: saving is no part of a step, or of its memory."""
    import torch

    totals: Counter[str] = Counter()
    for step in steps:
        totals.update({key: value for key, value in step.items() if key.startswith(("seconds", "completion_tokens"))})
    result = {key: total / len(steps) for key, total in totals.items()}
    result["tokens_per_second"] = totals["completion_tokens"] / totals["seconds"]
    if torch.accelerator.is_available():
        result["peak_gb"] = torch.accelerator.max_memory_allocated() / 1e9
    else:
        result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print("RESULT", json.dumps(result), flush=True)
    os._exit(0)


def run_grpo(args: argparse.Namespace) -> None:
    """Train with this trainer, and read the timings from metrics.jsonl, which every commit of it writes."""
    from grpo import Config, train

    shape, log = SHAPES[args.shape], Path(args.folder) / "metrics.jsonl"
    steps, prompts = warm_up_steps(args) + args.steps, args.prompts or shape.prompts

    def finish_after_last_step() -> None:
        while not log.exists() or log.read_text().count("\n") < steps:
            time.sleep(0.05)
        finish([json.loads(line) for line in log.read_text().splitlines()[warm_up_steps(args) : steps]])

    threading.Thread(target=finish_after_last_step, daemon=True).start()
    settings = {
        "model": args.model, "output_dir": args.folder, "data": make_rows(shape, prompts * (steps + 1)),
        "rewards": [variety], "prompts_per_step": prompts, "num_generations": GENERATIONS, "beta": BETA,
        "max_prompt_length": 1024, "max_completion_length": shape.completion_tokens, "max_steps": steps + 1,
        "learning_rate": LEARNING_RATE, "precision": args.precision, "seed": args.seed,
    }  # fmt: skip
    settings |= {"processor_kwargs": ONE_TILE} if shape.has_images else {}
    train(Config(**settings | shape.settings | json.loads(args.settings)), ds=args.ds)
    threading.Event().wait()


def run_trl(args: argparse.Namespace) -> None:
    import datasets
    import torch
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from grpo.data.split import shuffled
    from grpo.model.vision.towers import tower_weights
    from grpo.runtime.hardware import DTYPES, local_device
    from grpo.types import TRAINING_STREAM

    shape, steps, starts = SHAPES[args.shape], list[Step](), list[float]()
    count, prompts = warm_up_steps(args) + args.steps, args.prompts or shape.prompts
    micro_batch = args.trl_micro_batch or shape.trl_micro_batch

    def elapsed() -> float:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter() - starts[-1]

    def counting_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps.append({"completion_tokens": sum(map(len, completion_ids)), "seconds/sampling": elapsed()})
        return variety(completion_ids)

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = elapsed()

    config = GRPOConfig(
        output_dir=args.folder, per_device_train_batch_size=micro_batch, num_generations=GENERATIONS, beta=BETA,
        gradient_accumulation_steps=prompts * GENERATIONS // micro_batch, learning_rate=LEARNING_RATE,
        max_completion_length=shape.completion_tokens, max_steps=count, seed=args.seed, shuffle_dataset=False,
        model_init_kwargs={"dtype": DTYPES[args.precision]}, bf16=False, use_cpu=local_device().type == "cpu",
        save_strategy="no", report_to="none", disable_tqdm=True, **{"gradient_checkpointing": False} | shape.settings,
    )  # fmt: skip
    rows = make_rows(shape, prompts * (count + 1))
    in_our_order = [rows[index] for index in shuffled(len(rows), args.seed, TRAINING_STREAM, 0)]
    data = datasets.Dataset.from_list(in_our_order)
    processor = AutoProcessor.from_pretrained(args.model, padding_side="left", **ONE_TILE) if shape.has_images else None
    trainer = GRPOTrainer(
        args.model, counting_reward, config, data, processing_class=processor, callbacks=[Stopwatch()]
    )
    for weight in tower_weights(trainer.model).values():
        weight.requires_grad_(False)
    trainer.train()
    finish(steps[warm_up_steps(args) :])


def make_model(args: argparse.Namespace) -> None:
    """Save a model with random weights in a real model's shape, or the quickstart's model after its warm start."""
    from grpo.cli import main
    from grpo.runtime.hardware import local_device
    from grpo.selftest.random_model import qwen2_shape, save_random_model

    if args.model in RANDOM_MODELS:
        shape = qwen2_shape(*RANDOM_MODELS[args.model]) | LAYOUTS.get(args.model, {})
        save_random_model(Path(args.folder) / "reference", shape, f"{WORDS} {WORDS}{REQUEST}", local_device())
    else:
        one_short_step = ["--max_steps", "1", "--prompts_per_step", "1", "--num_generations", "2"]
        main(["train", "--output_dir", args.folder, "--max_eval_rows", "1", *one_short_step])
    print("RESULT {}")


def in_new_process(worker: str, source: Path, **options: Any) -> dict[str, float]:
    """Run a worker in a new process that imports the trainer from the checkout `source`, and return its result."""
    command = [sys.executable, __file__, *sys.argv[1:], f"--worker={worker}"]
    flags = [f"--{key}={value}" for key, value in options.items()]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # TRL would spread over all
    environment = os.environ | {"PYTHONPATH": str(source), "CUDA_VISIBLE_DEVICES": first_gpu}
    done = subprocess.run(command + flags, capture_output=True, text=True, env=environment)
    if "RESULT " not in done.stdout:
        sys.exit(f"{worker} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.partition("RESULT ")[2])


def model_for(shape: str, args: argparse.Namespace) -> str:
    """Return the shape's model. One that has to be built is kept in `--cache` for the next time."""
    name = args.model or SHAPES[shape].model
    if name not in ("quickstart", *RANDOM_MODELS):
        return name
    if not (args.cache / name / "reference").is_dir():
        in_new_process("model", ROOT, model=name, folder=args.cache / name)
    return str(args.cache / name / "reference")


def compare(shape: str, args: argparse.Namespace, scratch: Path) -> str:
    """Measure both sides on one shape, and return its row of the table."""
    model, ours, theirs = model_for(shape, args), list[Step](), list[Step]()
    sides = [("trl", ROOT, theirs) if args.against == "trl" else ("grpo", scratch, theirs), ("grpo", ROOT, ours)]
    if args.against == "none":
        del sides[0]
    for seed in range(args.pairs):
        sides.reverse()  # alternate the order, so that drift in the host's speed favours neither side
        for worker, source, runs in sides:
            options = {"shape": shape, "model": model, "seed": seed, "precision": args.precision}
            runs.append(in_new_process(worker, source, folder=tempfile.mkdtemp(dir=scratch), **options))
            print(shape, "ours" if runs is ours else args.against, runs[-1], file=sys.stderr, flush=True)

    def medians(runs: list[Step], *keys: str) -> str:
        return " / ".join(f"{statistics.median(run[key] for run in runs):.1f}" if runs else "-" for key in keys)

    ratios = sorted(a["tokens_per_second"] / b["tokens_per_second"] for a, b in zip(ours, theirs, strict=False))
    spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
    cells = [
        shape,
        f"{medians(ours, 'tokens_per_second')} / {medians(theirs, 'tokens_per_second')}",
        f"**{statistics.median(ratios):.2f}**{spread}" if ratios else "-",
        medians(ours, "seconds/sampling", "seconds/reference", "seconds/update"),
        medians(theirs, "seconds/sampling", "seconds"),
        f"{medians(ours, 'peak_gb')} / {medians(theirs, 'peak_gb')}",
    ]
    return f"| {' | '.join(cells)} |"


def print_table(args: argparse.Namespace) -> None:
    from grpo.runtime.hardware import local_device, native_precisions

    device = local_device()
    if args.precision == "auto":
        args.precision = native_precisions(device)[0]
    print(f"{args.precision} on {device}, against {args.against}\n")
    print(
        "| Shape | Tokens/s: ours / theirs | Ratio | Our seconds: sampling / reference / update "
        "| Their seconds: sampling / step | Peak GB: ours / theirs |\n" + "|---" * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        if args.against not in ("trl", "none"):
            archive = subprocess.run(["git", "archive", args.against], cwd=ROOT, stdout=subprocess.PIPE)
            if archive.returncode:
                sys.exit(f"--against takes trl, none or a commit of this clone, not '{args.against}'.")
            subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        for shape in args.shapes or ["quickstart" if device.type == "cpu" else "recipe_3b"]:
            print(compare(shape, args, Path(scratch)), flush=True)


def main() -> None:
    workers = {"grpo": run_grpo, "trl": run_trl, "model": make_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="default: quickstart on a CPU, recipe_3b on a GPU")
    parser.add_argument("--against", default="trl", help="trl, a commit, or none")
    parser.add_argument("--model", help=f"in place of the shape's; for random weights, {' or '.join(RANDOM_MODELS)}")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto")
    parser.add_argument("--pairs", type=int, default=1, help="paired runs for each shape")
    parser.add_argument("--steps", type=int, default=1, help="measured steps in each run")
    parser.add_argument("--warm_up_steps", type=int, help="steps before those, in place of the shape's")
    parser.add_argument("--prompts", type=int, help="in a step, in place of the shape's")
    parser.add_argument("--trl_micro_batch", type=int, help="in place of the shape's")
    parser.add_argument("--ds", help="this trainer's DeepSpeed config, such as one with offload for a smaller card")
    parser.add_argument("--settings", default="{}", help="more settings of this trainer, as JSON")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark"), help="for the models that it makes")
    for name in ("--worker", "--shape", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help=argparse.SUPPRESS)
    args = parser.parse_args()
    workers.get(args.worker, print_table)(args)


if __name__ == "__main__":
    main()

"""Measure completion tokens per second over whole steps, beside TRL or an older commit of this trainer.

Both sides get the same model, prompts, dtype, threads and beta. Each measurement is a fresh process on one device.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from bin.benchmarks.workers import exit_with_result, in_new_process, peak_resident_bytes, print_result
from bin.benchmarks.workloads import GENERATIONS, ONE_TILE, ROOT, SHAPES, TOKENIZER_TEXT, Shape, make_rows, variety

BETA = 0.04
LEARNING_RATE = 1e-6
# Models with random weights: the hidden size, the MLP's size, layers, heads and the vocabulary.
RANDOM_MODELS = {
    "tiny": (64, 128, 2, 4, 512),
    "qwen2.5-0.5b": (896, 4864, 24, 14, 151936),
    "qwen2.5-3b": (2048, 11008, 36, 16, 151936),
    "smollm2-10-layers": (576, 1536, 10, 9, 49152),
    "qwen3.5-100m": (576, 2048, 12, 4, 49152),
}
# How those that are not a Qwen2 differ from one.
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

Figures = dict[str, float]  # of one step, or of a run's mean step


@dataclass
class Side:
    """One of the two trainers that are compared, and its measurements on one shape."""

    label: str
    worker: str
    checkout: Path
    runs: list[Figures] = field(default_factory=list)

    def medians(self, *keys: str) -> str:
        if not self.runs:
            return " / ".join("-" for _ in keys)
        return " / ".join(f"{statistics.median(run[key] for run in self.runs):.1f}" for key in keys)


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    # The rest are set by `run_worker`.
    for name in ("--worker", "--checkout", "--shape", "--rows", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=0, help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> None:
    if args.worker:
        sys.path.insert(0, args.checkout)  # no module imports `grpo` before this line
        WORKERS[args.worker](args)
    else:
        print_table(args)


def print_table(args: argparse.Namespace) -> None:
    from grpo.runtime.hardware import local_device, native_precisions

    device = local_device()
    if args.precision == "auto":
        args.precision = native_precisions(device)[0]
    default_shape = "quickstart" if device.type == "cpu" else "recipe_3b"
    print(f"{args.precision} on {device}, against {args.against}\n")
    print(
        "| Shape | Tokens/s: ours / theirs | Ratio | Our seconds: sampling / reference / update "
        "| Their seconds: sampling / step | Peak GB: ours / theirs |"
    )
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        if args.against not in ("trl", "none"):
            unpack_commit(args.against, Path(scratch))
        for name in args.shapes or [default_shape]:
            ours, theirs = compare(name, args, Path(scratch))
            print(table_row(name, ours, theirs), flush=True)


def unpack_commit(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"--against takes trl, none or a commit of this clone, not '{commit}'.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # These folders install under other names. Without the links, the old trainer would import today's.
    for name in ("rewards", "configs", "data"):
        (folder / f"grpo_{name}").symlink_to(name)


def compare(name: str, args: argparse.Namespace, scratch: Path) -> tuple[Side, Side]:
    """Measure our side and theirs on one shape. `scratch` holds the older commit, if there is one."""
    shape = chosen_shape(name, args)
    model = prepare_model(shape.model, args.cache)
    rows = scratch / "rows.pickle"
    steps = shape.warm_up_steps + args.steps + 1  # `run_grpo` begins one more step than it measures
    rows.write_bytes(pickle.dumps(make_rows(shape, shape.prompts * steps)))

    ours = Side("ours", "grpo", ROOT)
    theirs = Side("trl", "trl", ROOT) if args.against == "trl" else Side(args.against, "grpo", scratch)
    sides = [ours] if args.against == "none" else [ours, theirs]
    for seed in range(args.pairs):
        options = {"shape": name, "model": model, "rows": rows, "seed": seed, "precision": args.precision}
        for side in sides:
            figures = run_worker(side.worker, side.checkout, folder=tempfile.mkdtemp(dir=scratch), **options)
            side.runs.append(figures)
            print(name, side.label, figures, file=sys.stderr, flush=True)
        sides.reverse()  # alternate the order, so that drift in the host's speed favours neither side
    return ours, theirs


def table_row(name: str, ours: Side, theirs: Side) -> str:
    pairs = zip(ours.runs, theirs.runs, strict=False)
    ratios = [our["tokens_per_second"] / their["tokens_per_second"] for our, their in pairs]
    ratio = f"**{statistics.median(ratios):.2f}**" if ratios else "-"
    if len(ratios) > 1:
        ratio += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = [
        name,
        f"{ours.medians('tokens_per_second')} / {theirs.medians('tokens_per_second')}",
        ratio,
        ours.medians("seconds/sampling", "seconds/reference", "seconds/update"),
        theirs.medians("seconds/sampling", "seconds"),
        f"{ours.medians('peak_gb')} / {theirs.medians('peak_gb')}",
    ]
    return f"| {' | '.join(cells)} |"


def chosen_shape(name: str, args: argparse.Namespace) -> Shape:
    """Return the named shape, with the values that flags give in place of its own."""
    shape = SHAPES[name]
    return replace(
        shape,
        model=args.model or shape.model,
        prompts=args.prompts or shape.prompts,
        warm_up_steps=shape.warm_up_steps if args.warm_up_steps is None else args.warm_up_steps,
        trl_micro_batch=args.trl_micro_batch or shape.trl_micro_batch,
    )


def prepare_model(name: str, cache: Path) -> str:
    """Return a model's hub name or folder. A model that has to be built is kept in `cache` for the next time."""
    if name not in ("quickstart", *RANDOM_MODELS):
        return name
    folder = cache / name / "reference"
    if not folder.is_dir():
        run_worker("model", ROOT, model=name, folder=cache / name)
    return str(folder)


def run_worker(worker: str, checkout: Path, **options: Any) -> Figures:
    """Run one of `WORKERS` in a new process that imports the trainer from `checkout`, and return its result."""
    flags = [f"--{key}={value}" for key, value in {"worker": worker, "checkout": checkout, **options}.items()]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # TRL would spread over all
    environment = {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": first_gpu}
    return in_new_process(worker, [*sys.argv[1:], *flags], environment)


def run_grpo(args: argparse.Namespace) -> None:
    """Train with this trainer, at any of its commits. So use only its public interface, and its metrics.jsonl."""
    from grpo import Config, train

    shape = chosen_shape(args.shape, args)
    steps = shape.warm_up_steps + args.steps
    log = Path(args.folder) / "metrics.jsonl"

    def finish_after_last_step() -> None:
        while not log.exists() or log.read_text().count("\n") < steps:
            time.sleep(0.05)
        lines = log.read_text().splitlines()[shape.warm_up_steps : steps]
        finish([json.loads(line) for line in lines])

    threading.Thread(target=finish_after_last_step, daemon=True).start()
    settings = {
        "model": args.model,
        "output_dir": args.folder,
        "data": pickle.loads(Path(args.rows).read_bytes()),
        "rewards": [variety],
        "prompts_per_step": shape.prompts,
        "num_generations": GENERATIONS,
        "beta": BETA,
        "max_prompt_length": 1024,
        "max_completion_length": shape.completion_tokens,
        "max_steps": steps + 1,  # the process ends during the extra step, before the run saves
        "learning_rate": LEARNING_RATE,
        "precision": args.precision,
        "seed": args.seed,
    }
    if shape.has_images:
        settings["processor_kwargs"] = ONE_TILE
    settings |= shape.settings | json.loads(args.settings)
    train(Config(**settings), ds=args.ds)
    threading.Event().wait()  # the other thread ends the process


def run_trl(args: argparse.Namespace) -> None:
    import datasets
    import torch
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from grpo.data.split import shuffled
    from grpo.model.vision.towers import tower_weights
    from grpo.runtime.hardware import DTYPES, local_device
    from grpo.types import TRAINING_STREAM

    shape = chosen_shape(args.shape, args)
    steps: list[Figures] = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = self.elapsed()

        def elapsed(self) -> float:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            return time.perf_counter() - self.began

    stopwatch = Stopwatch()

    def counting_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps.append({"completion_tokens": sum(map(len, completion_ids)), "seconds/sampling": stopwatch.elapsed()})
        return variety(completion_ids)

    config = GRPOConfig(
        output_dir=args.folder,
        per_device_train_batch_size=shape.trl_micro_batch,
        gradient_accumulation_steps=shape.prompts * GENERATIONS // shape.trl_micro_batch,
        num_generations=GENERATIONS,
        beta=BETA,
        learning_rate=LEARNING_RATE,
        max_completion_length=shape.completion_tokens,
        max_steps=shape.warm_up_steps + args.steps,
        seed=args.seed,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": DTYPES[args.precision]},
        bf16=False,
        use_cpu=local_device().type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"gradient_checkpointing": False} | shape.settings,
    )
    rows = pickle.loads(Path(args.rows).read_bytes())
    in_our_order = [rows[index] for index in shuffled(len(rows), args.seed, TRAINING_STREAM, 0)]
    data = datasets.Dataset.from_list(in_our_order)
    processor = AutoProcessor.from_pretrained(args.model, padding_side="left", **ONE_TILE) if shape.has_images else None
    trainer = GRPOTrainer(args.model, counting_reward, config, data, processing_class=processor, callbacks=[stopwatch])
    for weight in tower_weights(trainer.model).values():
        weight.requires_grad_(False)
    trainer.train()
    finish(steps[shape.warm_up_steps :])


def finish(steps: list[Figures]) -> NoReturn:
    """End a worker's process, with the mean of these steps and the peak memory as its result."""
    import torch

    totals: Counter[str] = Counter()
    for step in steps:
        totals.update({key: value for key, value in step.items() if key.startswith(("seconds", "completion_tokens"))})
    result = {key: total / len(steps) for key, total in totals.items()}
    result["tokens_per_second"] = totals["completion_tokens"] / totals["seconds"]
    peak = torch.accelerator.max_memory_allocated() if torch.accelerator.is_available() else peak_resident_bytes()
    result["peak_gb"] = peak / 1e9
    exit_with_result(result)


def make_model(args: argparse.Namespace) -> None:
    """Save a model with random weights in a real model's shape, or the model of lyrics.yaml after its warm start."""
    from grpo import cli
    from grpo.runtime.hardware import local_device
    from grpo.selftest.random_model import qwen2_shape, save_random_model

    if args.model in RANDOM_MODELS:
        architecture = qwen2_shape(*RANDOM_MODELS[args.model]) | LAYOUTS.get(args.model, {})
        save_random_model(Path(args.folder) / "reference", architecture, TOKENIZER_TEXT, local_device())
    else:
        one_short_step = ["--max_steps", "1", "--prompts_per_step", "1", "--num_generations", "2"]
        cli.main(
            ["train", "--config", "lyrics.yaml", "--output_dir", args.folder, "--max_eval_rows", "1", *one_short_step]
        )
    print_result({})


WORKERS = {"grpo": run_grpo, "trl": run_trl, "model": make_model}

"""Race TRL to a trained model: the seconds of training until the greedy held-out score reaches a task's target.

This trainer gets the task's own settings and no other. TRL is first tuned on each task, with one seed: its precision,
its rate and its batch size, in that order. Loading and evaluating are left out of both sides' time.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from bin.benchmarks.race_tasks import TASKS, RaceTask
from bin.benchmarks.workers import exit_with_result, in_new_process
from bin.benchmarks.workloads import GENERATIONS

EVAL_STEPS = 2
LORA_RANK = 16
MODES = ("full", "lora")
MAX_RATIO = 10  # TRL is given up after so many times this trainer's median time
TRL_RATES = (5e-5, 1e-4, 2e-5)  # under LoRA, ten times these
TRL_PROMPTS_PER_STEP = (4, 8)


@dataclass(frozen=True)
class Entry:
    """One run of the race."""

    trainer: str
    task: str
    model: str
    mode: str
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Result:
    """How far a run has come. A worker fills it in as the run goes."""

    seconds: float = 0.0  # of training
    steps: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # held out, by step
    rates: list[float] = field(default_factory=list)
    has_reached: bool = False

    @property
    def time_to_target(self) -> float:
        return self.seconds if self.has_reached else math.inf

    def is_decided(self, task: RaceTask, time_limit: float) -> bool:
        return self.has_reached or str(task.max_steps) in self.scores or self.seconds > time_limit

    def add_step(self, seconds: float, rate: float, time_limit: float) -> None:
        """Record a step, and end the worker if the run can no longer win."""
        self.seconds += seconds
        self.steps += 1
        self.rates.append(rate)
        if self.seconds > time_limit:
            exit_with_result(asdict(self))

    def add_score(self, score: float, task: RaceTask) -> None:
        """Record an evaluation, and end the worker if the race is decided."""
        self.scores[str(self.steps)] = round(score, 3)
        self.has_reached = score >= task.target
        if self.has_reached or self.steps >= task.max_steps:
            exit_with_result(asdict(self))


class Ratio(NamedTuple):
    """The bounds of TRL's time over ours. A run that did not reach its target would have taken at least its time."""

    lowest: float
    highest: float

    @classmethod
    def of(cls, theirs: list[Result], ours: list[Result]) -> Self:
        return cls(median_seconds(theirs) / median_time(ours), median_time(theirs) / median_seconds(ours))

    def __str__(self) -> str:
        return f"{self.lowest:.1f}" if self.lowest == self.highest else f"at least {self.lowest:.1f}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--model", help="a chat model in place of each task's own")
    parser.add_argument("--against", choices=["trl", "none"], default="trl")
    parser.add_argument("--settings", default="{}", help="more settings of this trainer, as JSON, to try an idea")
    parser.add_argument(
        "--log", type=Path, help="append each run here, and skip those it holds, whatever code ran them"
    )
    add_worker_arguments(parser)


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `run` sets."""
    parser.add_argument("--entry", help=argparse.SUPPRESS)
    parser.add_argument("--time_limit", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> None:
    if args.entry:
        entry = Entry(**json.loads(args.entry))
        WORKERS[entry.trainer](entry, args.folder, args.time_limit)
        return
    print("| Task | Weights | Our seconds (steps), by seed | TRL's | TRL's settings | Ratio of the medians |")
    print("|---" * 6 + "|")
    ratios = [race(task, mode, args) for task in args.tasks for mode in args.modes]
    measured = [ratio for ratio in ratios if ratio]
    if measured:
        print(f"\nThe median ratio is {Ratio(*map(statistics.median, zip(*measured, strict=True)))}.")


def race(task: str, mode: str, args: argparse.Namespace) -> Ratio | None:
    """Print a row of the table, and return TRL's median time over ours."""
    model = args.model or TASKS[task].model
    ours = [run(Entry("grpo", task, model, mode, seed, json.loads(args.settings)), args.log) for seed in args.seeds]
    if args.against == "none":
        print(f"| {task} | {mode} | {times_of(ours)} | - | - | - |", flush=True)
        return None
    time_limit = MAX_RATIO * median_seconds(ours)
    tuned, first = tune_trl(Entry("trl", task, model, mode, args.seeds[0]), args.log, time_limit)
    theirs = [first, *(run(replace(tuned, seed=seed), args.log, time_limit) for seed in args.seeds[1:])]
    ratio = Ratio.of(theirs, ours)
    settings = "{precision}, {learning_rate:g}, {prompts_per_step} prompts".format(**tuned.settings)
    print(f"| {task} | {mode} | {times_of(ours)} | {times_of(theirs)} | {settings} | {ratio} |", flush=True)
    return ratio


def times_of(results: list[Result]) -> str:
    return ", ".join(f"{'' if run.has_reached else 'over '}{run.seconds:.0f} ({run.steps})" for run in results)


def median_seconds(results: list[Result]) -> float:
    return statistics.median(result.seconds for result in results)


def median_time(results: list[Result]) -> float:
    return statistics.median(result.time_to_target for result in results)


def trl_choices(mode: str) -> dict[str, list[Any]]:
    """Return the values that TRL is tuned over. The first of each is tried first."""
    from grpo.runtime.hardware import local_device, native_precisions

    if "bf16" not in native_precisions(local_device()):
        precisions = ["fp32"]
    elif mode == "lora":
        precisions = ["bf16"]  # peft keeps the adapters in fp32
    else:
        precisions = ["mixed", "bf16"]  # mixed is fp32 weights under bf16 autocast
    scale = 10 if mode == "lora" else 1
    rates = [rate * scale for rate in TRL_RATES]
    return {"precision": precisions, "learning_rate": rates, "prompts_per_step": list(TRL_PROMPTS_PER_STEP)}


def tune_trl(entry: Entry, log: Path | None, time_limit: float) -> tuple[Entry, Result]:
    """Return TRL's fastest entry with its result. A trial is given up once it is slower than the best so far."""
    choices = trl_choices(entry.mode)
    best = replace(entry, settings={key: values[0] for key, values in choices.items()})
    best_result = run(best, log, time_limit)
    for key, values in choices.items():
        for value in values[1:]:
            trial = replace(best, settings=best.settings | {key: value})
            result = run(trial, log, min(time_limit, best_result.time_to_target))
            if result.time_to_target < best_result.time_to_target:
                best = trial
                best_result = result
    return best, best_result


def run(entry: Entry, log: Path | None, time_limit: float = math.inf, benchmark: str = "race") -> Result:
    """Run an entry in a new process, unless the log holds its result."""
    lines = log.read_text().splitlines() if log and log.exists() else []
    for record in map(json.loads, lines):
        logged = Result(**record["result"])
        if record["entry"] == asdict(entry) and logged.is_decided(TASKS[entry.task], time_limit):
            return logged
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--entry", json.dumps(asdict(entry)), "--folder", folder, "--time_limit", str(time_limit)]
        result = in_new_process(entry.trainer, [benchmark, *flags], {})
    line = json.dumps({"entry": asdict(entry), "result": result})
    print(line, file=sys.stderr, flush=True)
    if log:
        with log.open("a") as file:
            print(line, file=file)
    return Result(**result)


def run_grpo(entry: Entry, folder: str, time_limit: float) -> None:
    import grpo
    from grpo.types import StepResult

    task = TASKS[entry.task]
    progress = Result()

    class Referee(grpo.Callback):
        def on_step_end(self, result: StepResult) -> None:
            progress.add_step(result.metrics["seconds"], result.metrics["learning_rate"], time_limit)

        def on_evaluate(self, result: StepResult) -> None:
            # A run without rewards has the score as a metric, which takes a prefix since its name is taken.
            progress.add_score(result.metrics.get("metrics/reward", result.metrics["greedy_reward"]), task)

    rows, held_out = task.rows()
    settings: dict[str, Any] = {
        "model": entry.model,
        "data": rows,
        "eval_data": held_out,
        "rewards": [task.reward],
        "max_completion_length": task.max_completion_length,
        "max_steps": task.max_steps,
        "lora_rank": LORA_RANK if entry.mode == "lora" else 0,
        "seed": entry.seed,
        "eval_steps": EVAL_STEPS,
        "callbacks": [Referee()],
        "output_dir": folder,
    }
    grpo.train(grpo.Config(**settings | entry.settings))


def trl_referee(task: RaceTask, time_limit: float) -> Any:
    """Return a callback that times TRL's steps, evaluates between them, and ends the worker."""
    import torch
    from transformers import TrainerCallback

    _, held_out = task.rows()
    progress = Result()

    class Referee(TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any, processing_class: Any, **__: Any) -> None:
            self.score = partial(greedy_score, model, processing_class, task, held_out)
            self.evaluate()

        def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
            self.rate = optimizer.param_groups[0]["lr"]
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            progress.add_step(time.perf_counter() - self.began, self.rate, time_limit)
            if progress.steps % EVAL_STEPS == 0:
                self.evaluate()

        def evaluate(self) -> None:
            progress.add_score(self.score(), task)

    return Referee()


def run_trl(entry: Entry, folder: str, time_limit: float) -> None:
    import datasets
    import torch
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    from grpo.runtime.hardware import local_device

    task = TASKS[entry.task]
    rows, _ = task.rows()
    precision = entry.settings["precision"]

    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=GENERATIONS,  # on a CPU, a larger pass is no faster
        gradient_accumulation_steps=entry.settings["prompts_per_step"],
        num_generations=GENERATIONS,
        learning_rate=entry.settings["learning_rate"],
        max_completion_length=task.max_completion_length,
        max_steps=task.max_steps,
        seed=entry.seed,
        model_init_kwargs={"dtype": torch.bfloat16 if precision == "bf16" else torch.float32},
        bf16=precision == "mixed",
        gradient_checkpointing=False,
        use_cpu=local_device().type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear") if entry.mode == "lora" else None
    data = datasets.Dataset.from_list(rows)
    referee = trl_referee(task, time_limit)
    trainer = GRPOTrainer(entry.model, task.reward, config, data, callbacks=[referee], peft_config=lora)
    # Given a strided input, torch copies a frozen output layer for each sequence, which would flatter this trainer.
    trainer.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    trainer.train()


def greedy_score(model: Any, tokenizer: Any, task: RaceTask, rows: list[dict[str, Any]]) -> float:
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(
        prompts,
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    ).to(model.device)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=task.max_completion_length, use_cache=True)
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return statistics.fmean(task.score(text.strip(), row["answer"]) for text, row in zip(texts, rows, strict=True))


WORKERS = {"grpo": run_grpo, "trl": run_trl}

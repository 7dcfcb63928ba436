"""The seconds to the race's targets with a teacher, whose passes are on the clock.

The teacher is a larger model that GRPO has trained on the task. The student has LoRA, and no reward: the task's score
only decides when it has arrived. Loading, evaluating and making the teacher are left out.
"""

import argparse
import json
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from bin.benchmarks import race
from bin.benchmarks.race import EVAL_STEPS, LORA_RANK, Entry, Result
from bin.benchmarks.race_tasks import LARGER_MODEL, TASKS

PROMPTS_PER_STEP = 8
TEACHER_STEPS = 12
RATES = (1e-3, 2e-3, 5e-4)  # "tuned", TRL and the supervised steps take the best of these, by the first seed
LORA = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": "all-linear"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["extraction", "format"])
    parser.add_argument("--trainers", nargs="+", choices=WORKERS, default=list(WORKERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmark"), help="for the teachers")
    parser.add_argument("--log", type=Path, help="append each run here, and skip those it holds")
    race.add_worker_arguments(parser)


def main(args: argparse.Namespace) -> None:
    if args.entry:
        entry = Entry(**json.loads(args.entry))
        (WORKERS | {"teacher": make_teacher})[entry.trainer](entry, args.folder, args.time_limit)
        return
    print("| Task | Trainer | Seconds (steps), by seed | Rate |\n|---|---|---|---|")
    for task in args.tasks:
        teacher = args.cache.absolute() / f"teacher-{task}"
        if not (teacher / "final").exists():
            making = Entry("teacher", task, LARGER_MODEL, "lora", settings={"folder": str(teacher)})
            race.run(making, None, benchmark="distill")
        for trainer in args.trainers:
            settings = {} if trainer == "grpo" else {"teacher_model": str(teacher / "final")}
            entry = tuned(Entry(trainer, task, TASKS[task].model, "lora", args.seeds[0], settings), args.log)
            results = [race.run(replace(entry, seed=seed), args.log, benchmark="distill") for seed in args.seeds]
            rate = entry.settings.get("learning_rate", "auto")
            print(f"| {task} | {trainer} | {race.times_of(results)} | {rate} |", flush=True)


def tuned(entry: Entry, log: Path | None) -> Entry:
    if entry.trainer not in ("tuned", "trl", "supervised"):
        return entry
    best = entry
    best_time = 120.0  # a trial is given up after this many seconds, or once it is slower than the best
    for rate in RATES:
        trial = replace(entry, settings=entry.settings | {"learning_rate": rate})
        seconds = race.run(trial, log, best_time, "distill").time_to_target
        if seconds < best_time or best is entry:
            best = trial
            best_time = min(seconds, best_time)
    return best


def make_teacher(entry: Entry, _folder: str, _time_limit: float) -> None:
    import grpo
    from bin.benchmarks.workers import print_result

    task = TASKS[entry.task]
    rows, held_out = task.rows()
    settings: dict[str, Any] = {"data": rows, "eval_data": held_out, "rewards": [task.reward], "lora_rank": LORA_RANK}
    lengths: dict[str, Any] = {"max_completion_length": task.max_completion_length, "max_steps": TEACHER_STEPS}
    grpo.train(grpo.Config(model=entry.model, output_dir=entry.settings["folder"], **settings, **lengths))
    print_result({})


def run_distillation(entry: Entry, folder: str, time_limit: float) -> None:
    score = TASKS[entry.task].reward
    race.run_grpo(replace(entry, settings=entry.settings | {"rewards": [], "metrics": [score]}), folder, time_limit)


def run_sampled_token(entry: Entry, folder: str, time_limit: float) -> None:
    """Distil with the estimate from the sampled token alone, in place of the KL over the whole vocabulary."""
    import torch

    from grpo.model.head import Targets, chunked_logprobs
    from grpo.training import batches

    def from_sampled_token(teacher: Any, student: Any, token_ids: Any, **_: Any) -> Any:
        def logprobs_of(logits: Any) -> Any:
            targets = Targets(torch.arange(len(token_ids)), token_ids, logits.transform)
            return chunked_logprobs(targets, logits.hidden, logits.weight, logits.bias)

        logprobs, entropy = logprobs_of(student)
        estimate = logprobs.detach() - logprobs_of(teacher)[0]
        return logprobs, entropy, estimate * (logprobs - logprobs.detach()).exp()

    vars(batches)["beside_teacher"] = from_sampled_token
    run_distillation(entry, folder, time_limit)


def run_trl(entry: Entry, folder: str, time_limit: float) -> None:
    import datasets
    import torch
    from peft import LoraConfig
    from trl import DistillationConfig, DistillationTrainer

    task = TASKS[entry.task]
    config = DistillationConfig(
        output_dir=folder,
        per_device_train_batch_size=PROMPTS_PER_STEP,
        beta=1.0,  # the reverse KL
        learning_rate=entry.settings["learning_rate"],
        max_completion_length=task.max_completion_length,
        max_steps=task.max_steps,
        seed=entry.seed,
        model_init_kwargs={"dtype": "bfloat16"},
        teacher_model_init_kwargs={"dtype": "bfloat16"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(task.rows()[0])
    options = {"callbacks": [race.trl_referee(task, time_limit)], "peft_config": LoraConfig(**LORA)}
    DistillationTrainer(entry.model, entry.settings["teacher_model"], config, data, **options).train()


def run_supervised(entry: Entry, _folder: str, time_limit: float) -> None:
    """Train in plain PyTorch on the teacher's greedy answers, which it writes in each step."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    task = TASKS[entry.task]
    rows, held_out = task.rows()
    torch.manual_seed(entry.seed)
    random.Random(entry.seed).shuffle(rows)
    tokenizer = AutoTokenizer.from_pretrained(entry.model, padding_side="left")
    teacher = AutoModelForCausalLM.from_pretrained(entry.settings["teacher_model"], dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(entry.model, dtype=torch.bfloat16)
    student = get_peft_model(base, LoraConfig(**LORA))
    optimizer = torch.optim.AdamW(student.parameters(), entry.settings["learning_rate"], weight_decay=0)
    progress = Result()
    for start in range(0, len(rows), PROMPTS_PER_STEP):
        began = time.perf_counter()
        prompts = [row["prompt"] for row in rows[start : start + PROMPTS_PER_STEP]]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        token_ids = teacher.generate(**inputs, do_sample=False, max_new_tokens=task.max_completion_length)
        answers = token_ids[:, inputs["input_ids"].shape[1] :]
        is_stop = answers == tokenizer.eos_token_id
        is_trained = is_stop.cumsum(1) - is_stop.long() == 0
        mask = torch.cat([inputs["attention_mask"], is_trained], dim=1)
        logits = student(token_ids, mask, logits_to_keep=answers.shape[1] + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits[is_trained].float(), answers[is_trained]).backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.add_step(time.perf_counter() - began, entry.settings["learning_rate"], time_limit)
        if progress.steps % EVAL_STEPS == 0:
            progress.add_score(race.greedy_score(student, tokenizer, task, held_out), task)


WORKERS = {
    "distillation": run_distillation,
    "tuned": run_distillation,
    "sampled_token": run_sampled_token,
    "grpo": race.run_grpo,
    "trl": run_trl,
    "supervised": run_supervised,
}

import json
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from grpo.checkpoint.save import Checkpointer
from grpo.engine.engine import Engine
from tests.kill_at_random import kill_and_resume
from tests.support import faults
from tests.support.launch import ROOT, assert_identical, grpo
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows

pytestmark = pytest.mark.launches

LOGS = ("metrics", "samples", "eval", "eval_samples", "warm_start")
# 5 rows train, so epochs end after steps 2 and 4; the warm-up lasts 3 steps.
EVERYTHING = {
    "warm_start_steps": 2, "warm_start_learning_rate": 1e-3, "max_steps": 5, "warmup_ratio": 0.5, "num_iterations": 2,
    "eval_fraction": 0.3, "save_steps": 1, "weight_decay": 0.1, "lr_scheduler_type": "cosine",
    "micro_batch_tokens": 100,
}  # fmt: skip
MOVING_SCALE = {"fp16": {"initial_scale_power": 17, "loss_scale_window": 2}}


@pytest.mark.parametrize(
    ("stage", "precision"),
    [(2, "bf16"), (3, "fp16"), (2, "fp32"), (2, "fp16"), (3, "fp32"), (3, "bf16")],
)
def test_killed_runs_continue_bit_for_bit(toy, stage, precision):
    unbroken, broken = (toy(name, precision=precision, **EVERYTHING) for name in ("unbroken", "broken"))
    layout = {"stage": stage, "ranks": 2, "ds": MOVING_SCALE}
    unbroken.train(**layout)
    # Inside the warm start; inside the warm-up, before an epoch's end; and just after that end.
    for fault, newest in [
        (partial(faults.kill_before_warm_step, 2), "warm-1"),
        (partial(faults.before_step, 2, faults.kill_after_one_update), "1"),
        (partial(faults.before_step, 3, faults.kill_after_one_update), "2"),
    ]:
        broken.train("--resume", "auto", faults=[fault], code=None, **layout)
        assert newest in broken.checkpoints() and len(broken.log()) == (int(newest) if newest.isdigit() else 0)
    broken.train("--resume", **layout)
    assert_identical(broken.tensors(5), unbroken.tensors(5))
    assert [broken.log(name) for name in LOGS] == [unbroken.log(name) for name in LOGS]
    assert all(kl > 0 for kl in broken.column("kl")[1:])
    assert precision != "fp16" or len(set(broken.column("loss_scale"))) > 1


@pytest.mark.parametrize(("first", "second"), [((2, 3), (1, 2)), ((1, 2), (2, 3)), ((2, 1), (3, 3))])
def test_another_rank_count_and_stage(toy, trained, first, second):
    unbroken, moved = trained(EVERYTHING, ranks=first[0], stage=first[1]), toy("moved", **EVERYTHING)
    resume = ["--resume", unbroken.path / "checkpoint-2", "--output_dir", moved.path, "--micro_batch_tokens", 30]
    assert "Changed: micro_batch_tokens 100 -> 30" in moved.train(*resume, ranks=second[0], stage=second[1]).out
    assert moved.column("reward") == unbroken.column("reward")
    for key in ("kl", "loss", "grad_norm", "learning_rate"):
        assert moved.column(key) == pytest.approx(unbroken.column(key), rel=1e-3, abs=1e-6)
    torch.testing.assert_close(moved.tensors(5), unbroken.tensors(5), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_offloaded_state_resumes_exactly(toy, stage):
    run, layout = toy(precision="bf16", save_steps=1), {"stage": stage, "ranks": 2, "offload": True}
    run.train(**layout)
    expected = {name: own.clone() for name, own in run.tensors(3).items()}
    assert "checkpoint-3 was moved to superseded-1/" in run.train("--resume", run.path / "checkpoint-1", **layout).out
    assert_identical(run.tensors(3), expected)
    assert run.column("step") == [1, 2, 3] and (run.path / "superseded-1" / "checkpoint-3").is_dir()


def test_stored_settings_hold_and_flags_extend_a_run_in_another_precision(toy, tmp_path):
    run = toy(precision="auto", micro_batch_tokens="auto", temperature=0.8)
    run.train(stage=3, ds={"fp16": {"enabled": True}})
    output = grpo(tmp_path, "train", "--output_dir", run.path, "--resume", "--max_steps", 4, "--precision", "bf16").out
    assert "bf16, ZeRO stage 3" in output and run.column("step") == [1, 2, 3, 4]
    assert [line for line in output.splitlines() if line.startswith("Changed")] == [
        "Changed: max_steps 3 -> 4",
        "Changed: precision fp16 -> bf16",
    ]


def test_nothing_to_resume_is_never_a_silent_fresh_start(toy):
    run = toy()
    assert "no checkpoint to resume" in run.refusal("--resume")
    assert "There is no checkpoint" in run.refusal("--resume", run.path / "chekpoint-3")
    run.train("--resume", "auto")
    assert "--resume, or choose another output_dir" in run.train(code=2).err
    assert "Resuming" in run.train("--resume", "auto").out and run.column("step") == [1, 2, 3]


def test_other_data_another_model_and_a_newer_format_are_refused(toy, tmp_path):
    run = toy(data=write_rows(tmp_path / "rows.jsonl", toy_rows()), model=save_model(tmp_path / "model"))
    run.train()
    other = save_model(tmp_path / "other", make_lm(seed=1))
    assert "another model" in run.refusal("--resume", "--model", other)
    assert (
        "Changed: model"
        in run.train("--resume", "--model", shutil.copytree(tmp_path / "model", tmp_path / "moved")).out
    )
    write_rows(tmp_path / "rows.jsonl", toy_rows()[::-1])
    assert "training data has changed" in run.refusal("--resume")
    state = run.path / "checkpoint-3" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "newer format 99" in run.refusal("--resume")


@pytest.mark.smoke
def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture was written once, by the release that introduced the format. It must never be regenerated."""
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "fixture")
    expected = json.loads((fixture / "expected.json").read_text())
    moved = [
        "--model",
        fixture / "model",
        "--data",
        fixture / "rows.jsonl",
        "--rewards",
        f"{fixture}/reward.py:scatter",
    ]
    grpo(tmp_path, "train", "--resume", fixture / "run" / "checkpoint-2", *moved)
    lines = [json.loads(line) for line in (fixture / "run" / "metrics.jsonl").read_text().splitlines()]
    for key, values in expected.items():
        assert [line[key] for line in lines if line["step"] > 2] == pytest.approx(values, rel=1e-3)


@pytest.mark.smoke
def test_a_kill_just_before_a_checkpoint_is_sealed_leaves_none(toy):
    run = toy(max_steps=1)
    run.train(code=-9, faults=[partial(faults.before_each_seal, partial(faults.kill_at_once, None))])
    assert not run.checkpoints() and (run.path / ".unfinished-checkpoint-1" / "state.json").exists()


def test_kills_at_random_moments(tmp_path):
    inside_a_save = kill_and_resume(tmp_path, kills=3)
    assert len(inside_a_save) == 3 and any(inside_a_save)


LOAD_WITHOUT_DEEPSPEED = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template and lm.generation_config.eos_token_id == [0, 2]
    torch.save(lm(torch.tensor([[5, 6, 7]])).logits, folder + ".logits")
assert "deepspeed" not in sys.modules and "grpo" not in sys.modules
"""


def record_final_logits(path):
    engines, save_final = faults.instances_of(Engine), Checkpointer.save_final

    def recording(self, state):
        with engines[0].gathered() as model, torch.no_grad():
            model.use_packs(False)
            torch.save(model.lm(torch.tensor([[5, 6, 7]])).logits, f"{path}{self.world.rank}")
        return save_final(self, state)

    Checkpointer.save_final = recording


def test_the_final_model_of_every_stage_loads_in_plain_transformers(toy, tmp_path):
    runs = []
    for stage, tied in [(1, True), (1, False), (2, True), (3, True), (3, False)]:
        model = save_model(tmp_path / f"model-{stage}-{tied}", make_lm(tie_word_embeddings=tied))
        runs.append(run := toy(f"{stage}-{tied}", model=model, max_steps=1))
        run.train(stage=stage, ranks=2, faults=[partial(record_final_logits, run.folder / "trained")])
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_DEEPSPEED, *(run.path / "final" for run in runs)], check=True)
    for run in runs:
        torch.testing.assert_close(torch.load(run.path / "final.logits"), torch.load(run.folder / "trained0"))
    texts = [
        grpo(tmp_path, "generate", "--model", run.path / name, "--prompt", "a").out
        for name in ("final", "checkpoint-1")
    ]
    assert texts[0] == texts[1]

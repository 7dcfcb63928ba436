"""`learning_rate: auto` in real runs."""

import json

import pytest
import yaml
from transformers import AutoModelForCausalLM

from grpo.config.arguments import Arguments
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.config.resolve import resolve
from tests.engine.test_layouts import with_advantages
from tests.support.launch import RECORD_EVERY_STEP, ROOT, TOY_REWARDS, assert_identical
from tests.support.tiny import plain_logprobs, write_rows

HEALTHY = f"{ROOT}/tests/support/verdict_rewards.py:brief_letters"


def test_it_is_the_default_except_in_trls_dialect(tmp_path):
    (tmp_path / "trl.yaml").write_text("model_name_or_path: m")

    def rate(settings, recipe=None, **options):
        return resolve(Arguments.read({"data": "d"} | settings, recipe, **options), ["fp32"]).config.learning_rate

    assert rate({"model": "m"}) == "auto"
    assert rate({}, str(tmp_path / "trl.yaml")) == rate({"model": "m"}, defaults=DEFAULTS) == 1e-6
    assert rate({"model": "m", "learning_rate": "auto"}, defaults=DEFAULTS) == "auto"


@pytest.mark.launches
def test_update_kl_is_that_of_the_first_groups_that_are_not_flat(toy, tiny_model):
    run = toy(max_steps=1, prompts_per_step=7, rewards=[f"{TOY_REWARDS}:flat_on_even_rows"])
    run.train(*RECORD_EVERY_STEP, ranks=2, stage=3)
    before, after = map(AutoModelForCausalLM.from_pretrained, [tiny_model, run.path / "final"])
    groups = with_advantages(run.groups(1))
    varied = [group for group in groups if any(advantage for *_, advantage in group)]
    log_ratios = [
        value
        for prompt, completion, _ in varied[0] + varied[1]
        for value in plain_logprobs(after, prompt, completion) - plain_logprobs(before, prompt, completion)
    ]
    expected = sum((-value.abs()).exp() + value.abs() - 1 for value in log_ratios).item() / len(log_ratios)
    assert 2 < len(varied) < len(groups) and run.column("update_kl") == [pytest.approx(expected, rel=1e-3)]


@pytest.mark.launches
def test_every_layout_takes_the_same_rates(toy):
    runs = [toy(str(index), learning_rate="auto", max_steps=6, lr_scheduler_type="constant") for index in range(3)]
    for run, layout in zip(runs, [{}, {"ranks": 2, "stage": 2}, {"ranks": 2, "stage": 3}], strict=True):
        run.train(**layout)
    rates = runs[0].column("learning_rate")
    assert len(set(rates)) > 2 and all(run.column("learning_rate") == rates for run in runs)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        pytest.param({"warm_start_steps": 1}, {}, marks=pytest.mark.smoke),
        ({"lora_rank": 4, "precision": "bf16", "num_mini_batches": 2}, {"ranks": 2, "stage": 3}),
    ],
)
def test_it_resumes_exactly(toy, settings, layout):
    run = toy(learning_rate="auto", max_steps=8, save_steps=3, **settings)
    run.train(**layout)
    log, tensors = run.log(), run.tensors(8, ["optimizer"])
    run.train("--resume", run.path / "checkpoint-3", **layout)
    assert run.log() == log and None not in run.column("update_kl")
    assert_identical(run.tensors(8, ["optimizer"]), tensors)
    recipe = yaml.safe_load((run.path / "recipe.yaml").read_text())
    assert (recipe["learning_rate"], recipe["warm_start_learning_rate"]) == ("auto", 5e-4)


@pytest.mark.launches
def test_flat_steps_leave_the_rate_alone(toy):
    run = toy(learning_rate="auto", lr_scheduler_type="constant", rewards=[f"{TOY_REWARDS}:constant"])
    run.train()
    assert run.column("update_kl") == [None] * 3 and len(set(run.column("learning_rate"))) == 1


@pytest.mark.launches
def test_a_number_stays_a_fixed_schedule_and_a_resume_may_switch_to_auto(toy):
    run = toy(max_steps=6, lr_scheduler_type="constant")
    run.train()
    assert run.column("learning_rate") == [1e-3] * 6
    assert [kl is not None for kl in run.column("update_kl")] == [True, False, False, False, False, True]
    run.train("--resume", "--learning_rate", "auto", "--max_steps", 9)
    assert len(set(run.column("learning_rate")[6:])) > 1
    assert json.loads((run.path / "checkpoint-9/state.json").read_text())["progress"]["rate"]["measured_steps"] == 3


@pytest.mark.launches
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_exported_model_of_a_default_run_has_learned(toy, tmp_path, lora_rank):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n}"} for n in range(200)])
    run = toy(data=rows, rewards=[HEALTHY], max_steps=30, precision="bf16", lora_rank=lora_rank, num_generations=8)
    del run.settings["learning_rate"], run.settings["micro_batch_tokens"]
    run.train()
    again = toy("again", **run.settings | {"model": str(run.path / "final"), "max_steps": 1, "lora_rank": 0})
    again.train("--output_dir", again.path)
    assert again.column("reward")[0] > run.column("reward")[0] + 0.2

"""On-policy distillation, on real ranks."""

import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.data.teacher_prompts import _in_place_of
from tests.engine.test_layouts import assert_same_gradient
from tests.episodes.test_training import first_gradient
from tests.support import pretend_gpu, toy_episodes
from tests.support.launch import ROOT, Ranks, assert_identical, smoke
from tests.support.tiny import (
    VOCABULARY,
    make_lm,
    make_tokenizer,
    plain_advantages,
    plain_logprobs,
    save_model,
    toy_rows,
    write_rows,
)

SUPPORT = ROOT / "tests" / "support"
RECORD = [f"{SUPPORT}/toy_episodes.py:RecordEpisodes"]
ZERO_3 = {"stage": 3, "ranks": 2}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another family and size, whose output layer has rows of padding."""
    lm = make_lm("soft-capping", seed=1, hidden_size=48, num_hidden_layers=3, vocab_size=VOCABULARY + 9)
    return save_model(tmp_path_factory.mktemp("teacher"), lm)


def logprobs_of(lm, prompt, completion, temperature, vocabulary):
    logits = lm(torch.tensor([prompt + completion[:-1]])).logits[0, len(prompt) - 1 :, :vocabulary]
    return (logits / temperature).log_softmax(-1)


def plain_loss_and_gradient(run, teacher, teacher_prompt=lambda prompt_ids: prompt_ids):
    """Return the loss, the mean KL and the gradient of the step that the run has recorded."""
    settings, groups = run.settings, run.groups()
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager") for name in (settings["model"], teacher)
    )
    shape = settings.get("temperature", 1.0), student.config.vocab_size
    rollouts = [rollout for group in groups for rollout in group]
    advantages = [0] * len(rollouts)
    if settings["rewards"]:
        advantages = sum(plain_advantages([[rollout["reward"] for rollout in group] for group in groups]), [])
    tokens, kl, policy_term, value = sum(sum(rollout["loss_mask"]) for rollout in rollouts), 0, 0, 0
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        prompt, completion, mask = rollout["prompt_ids"], rollout["completion_ids"], torch.tensor(rollout["loss_mask"])
        own = logprobs_of(student, prompt, completion, *shape)
        theirs = logprobs_of(teacher, teacher_prompt(prompt), completion, *shape).detach()
        if "teacher_model" in settings or teacher_prompt(prompt) != prompt:
            kl += (own.exp() * (own - theirs)).sum(1)[mask].sum() / tokens
        policy_term -= advantage * plain_logprobs(student, prompt, completion, shape[0])[mask].sum() / tokens
        value -= advantage * mask.sum() / tokens
    coef = settings.get("teacher_coef", 1)
    (policy_term + coef * kl).backward()
    return (value + coef * kl).item(), kl.item(), {name: weight.grad for name, weight in student.named_parameters()}


def assert_as_in_plain_pytorch(run, gradient, *teacher):
    loss, kl, expected = plain_loss_and_gradient(run, *teacher)
    [line] = run.log()
    assert (line["loss"], line["teacher_kl"]) == pytest.approx((loss, kl), rel=1e-4) and kl > 1e-3
    assert_same_gradient(gradient, expected)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        smoke({"rewards": [], "num_generations": None}, {}),
        ({"rewards": [], "num_generations": None, "prompts_per_step": 1}, ZERO_3),
        ({"teacher_coef": 0.3, "temperature": 0.7, "gradient_checkpointing": True}, ZERO_3),
    ],
)
def test_the_loss_and_the_gradient_are_plain_pytorchs(toy, teacher, settings, layout):
    run = toy(teacher_model=teacher, callbacks=RECORD, **settings)
    assert_as_in_plain_pytorch(run, first_gradient(run, **layout), teacher)
    assert len(run.groups()[0]) == (4 if run.settings["rewards"] else 1)


def rows_with_hints(tmp_path):
    rows = [row | {"teacher_prompt": f"hint{row['prompt']}" if row["n"] != 3 else None} for row in toy_rows()]
    return write_rows(tmp_path / "rows.jsonl", rows)


def with_hint(prompt_ids):
    return prompt_ids if "3" in make_tokenizer().decode(prompt_ids) else make_tokenizer().encode("hint") + prompt_ids


@pytest.mark.launches
@pytest.mark.parametrize("is_own", [True, False])
def test_a_teacher_prompt_is_read_by_the_starting_model_or_by_the_teacher(toy, tmp_path, teacher, tiny_model, is_own):
    run = toy(
        data=rows_with_hints(tmp_path), callbacks=RECORD, prompts_per_step=7, teacher_model=None if is_own else teacher
    )
    assert_as_in_plain_pytorch(run, first_gradient(run, **ZERO_3), tiny_model if is_own else teacher, with_hint)


@pytest.mark.launches
@pytest.mark.parametrize("settings", [{}, {"lora_modules_to_save": ["lm_head"]}])
def test_under_lora_the_starting_model_stays_the_teacher(toy, tmp_path, tiny_model, settings):
    common = {
        "data": rows_with_hints(tmp_path),
        "callbacks": RECORD,
        "rewards": [],
        "learning_rate": 0.03,
        "prompts_per_step": 7,
    }
    one, two = (
        toy(str(steps), lora_rank=2, max_steps=steps, lr_scheduler_type="constant", **common, **settings)
        for steps in (1, 2)
    )
    one.train(**ZERO_3)
    assert "Teacher: the starting model" in two.train(**ZERO_3).out
    two.settings["model"] = one.path / "final"
    assert two.log()[1]["teacher_kl"] == pytest.approx(plain_loss_and_gradient(two, tiny_model, with_hint)[1], rel=1e-3)


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["tools", "agent"])
def test_the_teacher_reads_an_episodes_replies_and_only_the_sampled_tokens_are_trained(toy, tmp_path, kind):
    model = toy_episodes.save_caller(tmp_path / "model")
    tools = {"tools": [f"{SUPPORT}/toy_episodes.py:add"], "environment_factory": f"{SUPPORT}/toy_episodes.py:Chatty"}
    episodes = tools if kind == "tools" else {"agent": f"{SUPPORT}/toy_agents.py:two_calls"}
    run = toy(model=model, data=rows_with_hints(tmp_path), callbacks=RECORD, max_completion_length=60, **episodes)
    gradient, tokenizer = first_gradient(run), AutoTokenizer.from_pretrained(model)

    def hinted(prompt_ids):
        text = tokenizer.decode(prompt_ids)
        assert text.startswith("add<s>")
        return tokenizer.encode(text if "3 " in text else text.replace("say", "hintsay"))

    assert run.log()[0]["turns"] > 1
    assert_as_in_plain_pytorch(run, gradient, model, hinted)


@pytest.mark.launches
@pytest.mark.parametrize(("settings", "layout"), [({}, ZERO_3), ({"lora_rank": 2, "precision": "bf16"}, {})])
def test_a_run_resumes_exactly_and_the_held_out_kl_picks_the_best_step(toy, teacher, settings, layout):
    run = toy(
        teacher_model=teacher,
        rewards=[],
        save_steps=3,
        eval_steps=3,
        eval_fraction=0.3,
        max_steps=9,
        learning_rate="auto" if settings else 0.01,
        **settings,
    )
    output = run.train(**layout).out
    expected = run.log(), run.log("eval"), run.tensors(9, ["optimizer"])
    run.train("--resume", run.path / "checkpoint-3", **layout)
    assert (run.log(), run.log("eval")) == expected[:2]
    assert_identical(run.tensors(9, ["optimizer"]), expected[2])
    kls = {line["step"]: line["teacher_kl"] for line in run.log("eval")}
    assert kls[9] < kls[0] and f"The best step is {min(kls, key=kls.get)}, with a held-out teacher_kl" in output
    assert "In training, teacher_kl went" in output and "flat" not in output and "Warning" not in output
    assert run.log()[0]["update_kl"] > 0 and "KL from the teacher" in (run.path / "report.html").read_text()


@pytest.mark.launches
def test_a_teacher_that_overflows_fp16_is_upcast_and_a_resume_keeps_that(toy, tmp_path):
    lm = make_lm(num_hidden_layers=4)
    lm.model.layers[3].mlp.up_proj.weight.data *= 3e4
    run = toy(teacher_model=save_model(tmp_path / "teacher", lm), precision="fp16", save_steps=1)
    assert "overflowed fp16 in model.layers.3" in run.train().out
    expected = run.log()
    assert "overflowed" not in run.train("--resume", run.path / "checkpoint-1").out and run.log() == expected
    assert all(line["applied"] and not line["widened_blocks"] and not line["set_aside"] for line in expected)


@pytest.mark.launches
def test_a_run_folder_teaches_on_a_pretend_gpu_and_may_not_change_under_a_resume(toy, tmp_path):
    teacher = toy("teacher", lora_rank=2, learning_rate=0.05, max_steps=1)
    teacher.train()
    cpu, gpu = (toy(name, teacher_model=str(teacher.path), max_steps=1, rewards=[]) for name in ("cpu", "gpu"))
    cpu.train()
    gpu.train(faults=[pretend_gpu.install])
    assert gpu.column("teacher_kl") == pytest.approx(cpu.column("teacher_kl"), rel=1e-3) != [0]
    teacher.train("--resume", "--max_steps", 2)
    assert "has other weights than this run began with" in cpu.refusal("--resume", "--max_steps", 2)


def test_what_cannot_teach_is_refused_before_any_weights_load(toy, teacher, tmp_path, capsys):
    other = make_tokenizer()
    other.add_tokens(["<new>"])
    assert (
        "another tokenizer than the model: 1 tokens differ, such as '<new>'"
        in toy(teacher_model=save_model(tmp_path / "other", make_lm(vocab_size=VOCABULARY + 1), other)).refusal()
    )
    short = save_model(tmp_path / "short", make_lm("gpt2", n_positions=12))
    assert "teacher's context holds 12" in toy(teacher_model=short).refusal()
    rows = write_rows(tmp_path / "bad.jsonl", [{"prompt": "a", "teacher_prompt": 3}])
    assert "bad.jsonl line 1: 'teacher_prompt' must be text" in toy(data=rows).refusal()
    assert "need the column 'teacher_prompt'" in toy(teacher_model="self").refusal()
    for name, value in (("empty", None), ("one_bad", [{"role": "user", "content": "long enough"}])):
        rows = [{"prompt": f"a{n}", "teacher_prompt": ["x"] if value and n == 20 else value} for n in range(40)]
        refusal = toy(data=write_rows(tmp_path / f"{name}.jsonl", rows)).refusal()
        assert ("line 21" if value else "No training row has a value") in refusal
    held_out = write_rows(tmp_path / "held.jsonl", toy_rows(3))
    assert "No held-out row" in toy(data=rows_with_hints(tmp_path), eval_data=held_out, rewards=[]).refusal()
    assert "at least 2" in toy(teacher_model=teacher, teacher_coef=0, num_generations=1).refusal()
    assert "has no teacher" in toy(teacher_coef=0.5).refusal()
    assert "nothing would be trained" in toy(teacher_model=teacher, teacher_coef=0, rewards=[]).refusal()
    assert "dynamic_sampling_rounds" in toy(teacher_model=teacher, dynamic_sampling_rounds=1, rewards=[]).refusal()
    assert "at least 2" in toy(num_generations=1).refusal()

    toy(teacher_model_name_or_path=teacher).check()
    assert re.search(r"(?s)Teacher: \S+ x 1.*\n  teacher: ", capsys.readouterr().out)


def distil_as_in_trl(model, teacher, folder):
    sizes = {"per_device_train_batch_size": 4, "num_generations": 1, "max_completion_length": 6}
    args = grpo.GRPOConfig(str(folder / "run"), max_steps=2, bf16=False, teacher_model=teacher, **sizes)
    trainer = grpo.GRPOTrainer(model, args=args, train_dataset=toy_rows())
    trainer.train()
    assert [line["teacher_kl"] > 0 for line in trainer.state.log_history] == [True, True]


@pytest.mark.launches
def test_grpo_trainer_takes_a_teacher_as_a_setting(tiny_model, teacher, tmp_path):
    Ranks(partial(distil_as_in_trl, tiny_model, teacher, tmp_path), tmp_path).wait()


def test_a_teachers_messages_keep_the_students_prefill():
    prefill = {"role": "assistant", "content": "<think>"}
    hint = [{"role": "user", "content": "Hint. Q?"}]
    assert _in_place_of([{"role": "user", "content": "Q?"}, prefill], hint, question="Q?") == [*hint, prefill]


@pytest.mark.launches
def test_a_run_that_began_without_a_teacher_gains_none_from_the_column(toy, tmp_path):
    run = toy(data=rows_with_hints(tmp_path), max_steps=1)
    run.train("--teacher_coef", 0)
    assert "Teacher:" not in run.train("--resume", "--teacher_coef", 1, "--max_steps", 2).out

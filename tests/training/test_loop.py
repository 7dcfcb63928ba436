import json
import statistics
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.engine.engine import FrozenEngine
from grpo.training import models
from tests.support import faults
from tests.support.launch import (
    RECORD_GROUPS,
    ROOT,
    TOY_REWARDS,
    assert_identical,
    free_port,
    grpo,
    start_program,
    wait_until,
)
from tests.support.tiny import make_lm, make_tokenizer, save_model, toy_rows, write_rows


@pytest.mark.launches
def test_the_real_program_raises_the_reward_and_logs_plain_lines(toy, tmp_path):
    run = toy(
        rewards=[f"{TOY_REWARDS}:letters"], max_steps=30, learning_rate=5e-3, num_generations=8, eval_fraction=0.3,
        num_generations_eval=16, micro_batch_tokens="auto", metrics=[f"{TOY_REWARDS}:scatter"],
    )  # fmt: skip
    log = tmp_path / "nohup.out"
    program = start_program("deepspeed", "--master_port", free_port(), "bin/train.py", *run.arguments(), log=log)
    wait_until(lambda: b"step 1/30: reward" in log.read_bytes() or program.poll() is not None)
    assert not (run.path / "final").exists(), "lines are flushed as they come"
    assert program.wait(120) == 0, log.read_text()
    rewards, held_out = run.column("reward"), run.log("eval")
    assert statistics.mean(rewards[-5:]) > 2 * statistics.mean(rewards[:5])
    assert held_out[-1]["reward"] > 2 * held_out[0]["reward"] and "scatter" in held_out[0]
    assert run.column("step", "eval") == list(range(0, 31, 2))
    assert b"\r" not in log.read_bytes() and b"\x1b" not in log.read_bytes()
    assert b"30 GRPO steps (2 to an epoch), each of 3 prompts and 24 completions" in log.read_bytes()
    assert grpo(tmp_path, "generate", "--model", run.path / "final", "--prompt", "say").out.strip()


@pytest.mark.smoke
@pytest.mark.launches
def test_the_warm_start_teaches_the_demonstration_and_becomes_the_reference(toy):
    run = toy(warm_start_steps=12, warm_start_learning_rate=1e-2, max_steps=None, num_train_epochs=2)
    run.train()
    losses = run.column("loss", "warm_start")
    assert losses[-1] < losses[0] / 2
    assert run.column("kl")[0] == 0 < run.column("kl")[1]
    assert run.column("epoch") == pytest.approx([3 / 7, 6 / 7, 1, 10 / 7, 13 / 7, 2])
    assert run.column("learning_rate") == pytest.approx([1e-3 * (6 - step) / 6 for step in range(6)])


@pytest.mark.launches
@pytest.mark.parametrize(("stage", "ranks", "lora_rank"), [(1, 1, 0), (3, 2, 2)])
def test_a_run_of_0_steps_is_its_warm_start_and_goes_on_as_if_it_had_not_ended(toy, stage, ranks, lora_rank):
    settings = {"warm_start_steps": 2, "warm_start_learning_rate": 1e-2, "lora_rank": lora_rank, "eval_fraction": 0.3}
    whole, parted = toy("whole", **settings), toy("parted", **settings)
    whole.train(stage=stage, ranks=ranks)
    parted.train("--max_steps", "0", stage=stage, ranks=ranks)
    assert parted.checkpoints() == ["0"] and parted.log("eval") == whole.log("eval")[:1]
    exported, reference = parted.path / ("adapter" if lora_rank else "final"), whole.path / "reference"
    assert_identical(*(load_file(next(folder.glob("*.safetensors"))) for folder in (exported, reference)))
    assert (parted.path / "report.html").exists()
    parted.train("--resume", stage=stage, ranks=ranks)
    assert_identical(parted.tensors(3, ("optimizer",)), whole.tensors(3, ("optimizer",)))


@pytest.mark.launches
def test_a_run_of_0_steps_that_fails_in_its_warm_start_has_not_finished(toy):
    callback = f"{TOY_REWARDS.parent}/toy_callbacks.py:RaiseInWarmStart"
    run = toy(warm_start_steps=2, max_steps=0, logging_steps=0.1, callbacks=[callback])
    ranks = run.train(code=2)
    assert "then no GRPO steps" in ranks.out and "the dashboard is away" in ranks.err
    assert run.checkpoints() == ["warm-1"] and not (run.path / "final").exists()


def test_a_run_with_nothing_to_train_is_refused(toy):
    assert "max_steps is 0 and there is no warm start" in toy(max_steps=0).refusal()


@pytest.mark.launches
@pytest.mark.parametrize(("family", "checkpointing"), [("learned positions", True), ("qwen2", False), ("alibi", True)])
def test_dropout_and_temperature_leave_kl_0_and_the_ratio_1(toy, tmp_path, family, checkpointing):
    model = save_model(tmp_path / "model", make_lm(family))
    run = toy(model=model, gradient_checkpointing=checkpointing, temperature=0.7, learning_rate=0, num_iterations=2)
    output = run.train("--epsilon", "1e-6", "--max_steps", "1").out
    assert run.column("kl") == [0] and run.column("clipped") == [0]
    assert ("plain padded path" in output) == (family == "alibi")


@pytest.mark.launches
def test_the_generation_config_does_not_change_the_samples(toy, trained, tmp_path):
    plain, biased = trained(), toy("biased", model=save_model(tmp_path / "model", make_lm("qwen2")))
    settings = {"top_k": 1, "repetition_penalty": 5.0, "eos_token_id": 0}
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(settings))
    biased.train()
    assert plain.log("samples") == biased.log("samples")


@pytest.mark.launches
def test_a_lone_stop_token_that_is_also_the_pad_token_is_trained_on(toy, tmp_path):
    lm = make_lm("biased head")
    lm.lm_head.bias.data[0] = 4
    run = toy(model=save_model(tmp_path / "model", lm), max_steps=1, max_completion_length=1, num_generations=16)
    run.train("--max_grad_norm", "0", *RECORD_GROUPS)
    assert make_tokenizer().pad_token_id == 0
    assert [0] in [completion for group in run.groups() for _, completion, _ in group]
    assert run.column("completion_tokens") == [48] and 0 < run.column("truncated")[0] < 1
    assert run.tensors(1)["lm_head.bias.exp_avg"][0].abs() > 1e-3


@pytest.mark.launches
def test_an_output_layer_wider_than_the_tokenizer(toy, tmp_path):
    run = toy(model=save_model(tmp_path / "model", make_lm(vocab_size=300)), max_steps=1)
    run.train()
    moments = run.tensors(1)["model.embed_tokens.weight.exp_avg"]
    assert moments[len(make_tokenizer()) :].any(), "ids that have no text were fed back as they were drawn"


def forbid_a_reference():
    FrozenEngine.__init__ = None


@pytest.mark.launches
def test_beta_0_loads_no_reference_and_flat_groups_are_explained(toy):
    run = toy(beta=0, rewards=[f"{TOY_REWARDS}:constant"])
    output = run.train(faults=[forbid_a_reference]).out
    assert "flat for 3 steps" in output and "reward is constant" in output
    assert run.column("grad_norm") == [0, 0, 0] and run.column("flat_groups") == [1, 1, 1]
    assert_identical(run.tensors(3, ["model"]), dict(make_lm("qwen2").named_parameters()))


@pytest.mark.launches
def test_a_step_whose_completions_are_all_masked_is_a_finite_zero(toy, tmp_path):
    lm = make_lm("biased head")
    lm.lm_head.bias.data[:3] = -100
    run = toy(model=save_model(tmp_path / "model", lm), mask_truncated_completions=True, max_steps=1)
    assert "truncated and masked" in run.train().out
    assert run.column("loss") == [0] and run.column("grad_norm") == [0] and run.column("truncated") == [1]


@pytest.mark.launches
def test_nan_in_masked_completions_changes_nothing(toy):
    clean, dirty = (toy(name, mask_truncated_completions=True) for name in ("clean", "dirty"))
    clean.train(), dirty.train(faults=[partial(faults.shift_log_probs, torch.nan, "truncated")])
    assert clean.log() == dirty.log() and all(0 < share < 1 for share in clean.column("truncated"))
    assert_identical(clean.tensors(3), dirty.tensors(3))


@pytest.mark.launches
def test_chat_prompts_and_the_exported_stop_tokens(toy, tmp_path):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in toy_rows()]
    run = toy(data=write_rows(tmp_path / "chat.jsonl", rows), model=save_model(tmp_path / "m"), max_steps=1)
    run.train("--rewards", f"{TOY_REWARDS}:letters")
    assert AutoModelForCausalLM.from_pretrained(run.path / "final").generation_config.eos_token_id == [0, 2]


def forbid_loading():
    models.load_weights = None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "lost.jsonl"], "no data file 'lost.jsonl'"),
        (["--model", "./lost"], "Cannot open the model './lost'"),
        (["--prepare", "lyrics"], "line 1: prepare 'lyrics' needs the column 'type'"),
        (["--data", str(ROOT / "data" / "lyrics.jsonl")], "has no 'prompt' column"),
        (["--learning_rat", "1"], "Did you mean '--learning_rate'?"),
        (["--num_generations", "1"], "at least 2"),
        (["--temperature", "0"], "must be above 0"),
        (["--max_steps", "-2"], "max_steps: Input should be greater"),
        (["--max_prompt_length", "2"], "7 over max_prompt_length"),
        (["--rewards", "chrff"], "Did you mean 'chrf'?"),
        (["--rewards", f"{TOY_REWARDS}:one_score"], "'one_score' returned 1 scores for 4 completions"),
        (["--rewards", f"{TOY_REWARDS}:needs_a_column"], "Its columns are prompt, demonstration, n"),
        (["--config", "lost.yaml"], "no file 'lost.yaml'"),
    ],
)
def test_the_plan_refuses_bad_input(toy, flags, message):
    assert message in toy().refusal(*flags)


@pytest.mark.smoke
@pytest.mark.launches
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rat", "1"], "Did you mean '--learning_rate'?"),
        (["--num_generations", "1"], "at least 2"),
        (["--rewards", f"{TOY_REWARDS}:one_score"], "'one_score' returned 1 scores for 4 completions"),
    ],
)
def test_bad_input_is_one_message_before_the_model_loads(toy, flags, message):
    """Refusals by the parser, by the resolver, and by the last step of the plan."""
    run = toy()
    error = run.train(*flags, code=2, faults=[forbid_loading]).err
    assert message in error and error.count("Error:") == 1 and "Traceback" not in error
    assert not (run.path / "recipe.yaml").exists(), "the folder stays free for the next try"

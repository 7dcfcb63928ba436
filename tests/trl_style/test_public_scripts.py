"""What public TRL scripts and recipes need: QLoRA objects, TRL's history and callbacks, and its rewards' names."""

import json
import os

import datasets
import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

import grpo
from grpo.config.arguments import Arguments
from grpo.config.resolve import StoredSettings, resolve
from grpo.files import read_log
from grpo.model.adapters.quantize import QuantizedLinear
from grpo.model.loading import open_model
from tests.support.launch import assert_identical
from tests.support.toy_rewards import scatter
from tests.trl_style.test_honoured import CHAT_ROWS, IDS, in_ranks, make_trainer, weights_of
from tests.trl_style.test_trainer import SMALL


def in_4_bits(name, quant_type="nf4"):
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quant_type)
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=bits, device_map="cpu", attention_dropout=0)


def train_in_4_bits(name, folder, quant_type, adds_adapter_itself):
    from bitsandbytes.functional import dequantize_4bit

    model, adapter = in_4_bits(name, quant_type), LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    weight = model.model.layers[0].mlp.up_proj.weight
    scripts_values = dequantize_4bit(weight.data, weight.quant_state)
    if adds_adapter_itself:
        model, adapter = get_peft_model(prepare_model_for_kbit_training(model), adapter), None
    trainer = make_trainer(model, folder, options={"peft_config": adapter}, learning_rate=1e-2)
    before = trainer.model.train()(IDS).logits  # in eval mode, bitsandbytes takes a CPU kernel that needs wider layers
    trainer.train()
    assert trainer.train().global_step == 4 and trainer.model.is_loaded_in_4bit
    after = trainer.model(IDS).logits
    assert (after - before).abs().max() > 0.05

    start = AutoModelForCausalLM.from_pretrained(folder / "run" / "start_model").model.layers[0].mlp.up_proj
    assert_identical(QuantizedLinear(start, torch.device("cpu"), quant_type).dequantized(), scripts_values)
    trainer.save_model(folder / "saved")
    for exported in (folder / "run" / "final", folder / "saved"):
        torch.testing.assert_close(open_model(str(exported)).load().lm(IDS).logits, after, atol=2e-3, rtol=0)
    assert "eval_reward" in trainer.evaluate()


@pytest.mark.launches
@pytest.mark.parametrize(("quant_type", "adds_adapter_itself"), [("nf4", True), ("fp4", False)])
def test_a_model_that_the_script_loads_in_4_bits_trains_on_those(tiny_model, tmp_path, quant_type, adds_adapter_itself):
    in_ranks(train_in_4_bits, tiny_model, tmp_path, quant_type, adds_adapter_itself)


def test_a_model_in_4_bits_needs_an_adapter(tiny_model, tmp_path):
    with pytest.raises(grpo.GrpoError, match="Give a peft_config"):
        make_trainer(in_4_bits(tiny_model), tmp_path)


def check_history(name, folder, settings, has_callback):
    seen = []

    def recorded(completion_ids):
        seen.append(scatter(completion_ids))
        return seen[-1]

    args = grpo.GRPOConfig(str(folder / "run"), **SMALL | {"max_steps": 2, "bf16": False} | settings)
    callbacks = [trl.trainer.callbacks.TrainerCallback()] if has_callback else []
    trainer = grpo.GRPOTrainer(name, recorded, args, CHAT_ROWS[3:], CHAT_ROWS[:3], callbacks=callbacks)
    trainer.train()
    start, *steps = trainer.state.log_history
    assert start["step"] == 0 and start["eval_reward"] == next(read_log(folder / "run" / "eval.jsonl"))["reward"]
    assert [line["step"] for line in steps] == [1, 2] and "eval_reward" not in steps[0]
    spreads = [pytest.approx(torch.tensor(scores, dtype=torch.float64).std().item()) for scores in seen]
    assert all(line["reward_std"] == line["rewards/recorded/std"] in spreads for line in steps)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("settings", "has_callback"), [({}, True), ({"eval_strategy": "steps", "eval_steps": 2}, False)]
)
def test_the_history_has_the_rewards_spread_and_the_evaluation_at_the_start(
    tiny_model, tmp_path, settings, has_callback
):
    in_ranks(check_history, tiny_model, tmp_path, settings | {"eval_on_start": True}, has_callback)


def log_completions(name, folder):
    os.environ["ACCELERATE_USE_CPU"] = "true"  # so that Accelerate takes the ranks for its own, as it does on GPUs
    rows = datasets.Dataset.from_list(CHAT_ROWS)
    args = grpo.GRPOConfig(str(folder / "run"), **SMALL | {"max_steps": 2, "bf16": False, "learning_rate": 0.05})
    trainer = grpo.GRPOTrainer(name, scatter, args, rows.select(range(3, 7)), rows.select(range(3)))
    greedy = GenerationConfig(max_new_tokens=6, do_sample=False, pad_token_id=0)
    callback = trl.LogCompletionsCallback(trainer, greedy, freq=1)
    trainer.add_callback(callback)
    trainer.train()
    if trainer.is_world_process_zero():
        assert [step for step, _, _ in callback.table] == ["1"] * 3 + ["2"] * 3
        _, prompt, completion = callback.table[-1]
        ids = trainer.processing_class(prompt, return_tensors="pt").input_ids
        final = AutoModelForCausalLM.from_pretrained(folder / "run" / "final").generate(ids, generation_config=greedy)
        assert completion == trainer.processing_class.decode(final[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.launches
@pytest.mark.parametrize("ranks", [1, 2])
def test_trls_own_callback_samples_from_the_trained_weights(tiny_model, tmp_path, ranks):
    in_ranks(log_completions, tiny_model, tmp_path, size=ranks)


def train_without_reading_weights_back(name, folder):
    trainer = make_trainer(AutoModelForCausalLM.from_pretrained(name), folder, learning_rate=1e-2)

    class Vandal(grpo.Callback):
        def on_save(self, checkpoint):
            for shard in checkpoint.glob("model*.safetensors"):
                shard.unlink()

    trainer.add_callback(Vandal())
    trainer.train()
    final = AutoModelForCausalLM.from_pretrained(folder / "run" / "final")
    assert_identical(weights_of(trainer.model), weights_of(final))


@pytest.mark.launches
def test_the_model_object_gets_its_weights_from_the_engine_and_not_from_a_checkpoint(tiny_model, tmp_path):
    in_ranks(train_without_reading_weights_back, tiny_model, tmp_path)


@pytest.mark.launches
def test_a_stop_token_given_by_its_id_ends_a_completion_and_stays_in_it(toy, tiny_model):
    stops = list(range(len(AutoTokenizer.from_pretrained(tiny_model)) // 2))[10:]
    run = toy(generation_kwargs={"eos_token_id": stops}, max_steps=1)
    run.train("--callbacks", "tests/support/toy_callbacks.py:RecordGroups")
    completions = [completion for group in run.groups() for _, completion, _ in group]
    assert not any(set(completion[:-1]) & set(stops) for completion in completions)
    assert sum(completion[-1] in stops for completion in completions) > len(completions) / 2
    assert "below the model's vocabulary" in toy("other", stop_token_ids=[10**6]).refusal()


def resolve_recipe(folder, recipe, stored=None, **flags):
    (folder / "trl.yaml").write_text(json.dumps(recipe))
    return resolve(Arguments.read(flags, str(folder / "trl.yaml")), ["fp32"], stored)


def test_a_recipe_that_was_written_for_trl_has_trls_defaults_and_no_other_has(tmp_path):
    keys = ("beta", "seed", "num_train_epochs", "max_completion_length", "use_bias_correction_kl", "learning_rate")
    for recipe, flags in (({"model_name_or_path": "m"}, {}), ({}, {"model_name_or_path": "m"})):
        settings = resolve_recipe(tmp_path, recipe | {"dataset_name": "d"}, **flags)
        assert [getattr(settings.config, key) for key in keys] == [getattr(trl.GRPOConfig, key) for key in keys]
        assert settings.config.prompts_per_step == 1 and "TRL's default" in "".join(settings.notes)
    ours = resolve_recipe(tmp_path, {"model": "m", "dataset_name": "d", "bf16": False}).config
    assert (ours.beta, ours.seed, ours.prompts_per_step) == (0.04, 0, 8)
    begun = StoredSettings(ours.stored(), {}, tmp_path, is_the_users=True)
    resumed = resolve_recipe(tmp_path, {"model_name_or_path": "m", "dataset_name": "d"}, begun).config
    assert (resumed.beta, resumed.seed, resumed.prompts_per_step) == (0.04, 0, 8)


@pytest.mark.launches
def test_a_recipe_names_trls_rewards_and_dotted_paths(toy):
    names = [
        "accuracy_reward",
        "think_format_reward",
        "get_soft_overlong_punishment",
        "tests.support.toy_rewards.scatter",
    ]
    rows = [row | {"solution": "$4$"} for row in CHAT_ROWS]
    run = toy(reward_funcs=names, max_steps=1)
    del run.settings["rewards"]
    (run.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run.train("--data", run.folder / "rows.jsonl")
    [line] = run.log()
    assert (
        line["rewards/accuracy_reward"] == line["rewards/think_format_reward"] == 0 and line["reward_std/scatter"] > 0
    )
    assert line["rewards/get_soft_overlong_punishment"] == 0

"""What a script gives `GRPOTrainer` has its effect, gets a notice, or is refused."""

import dataclasses
import json
from functools import partial

import pytest
import torch
import trl
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.checkpoint.shards import read_shards
from grpo.config.arguments import Arguments
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.config.resolve import resolve
from grpo.files import read_log
from grpo.model.adapters.settings import adapter_warnings
from grpo.model.loading import load_weights, open_model
from grpo.model.patches import patch_for_training
from grpo.trl_style import model_object
from tests.support import faults
from tests.support.launch import Ranks, assert_identical
from tests.support.tiny import TEMPLATE, make_lm, toy_rows
from tests.support.toy_rewards import scatter
from tests.trl_style.test_trainer import SMALL, trl_defaults

IDS = torch.tensor([[5, 6, 7]])
CHAT_ROWS = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in toy_rows()]


def make_trainer(model, folder, *, rows=CHAT_ROWS, options=None, **settings):
    args = grpo.GRPOConfig(str(folder / "run"), **{"max_steps": 2, "bf16": False} | SMALL | settings)
    return grpo.GRPOTrainer(model, scatter, args, rows, rows[:3], **options or {})


def weights_of(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def in_ranks(work, *arguments, size=1, code=0, **options):
    return Ranks(partial(work, *arguments), arguments[1], size, **options).wait(code)


# Values for the keys whose type alone suggests no valid one.
OTHER_VALUES = {
    "optim": "paged_adamw_8bit", "eval_strategy": "steps", "save_strategy": "epoch", "lr_scheduler_type": "cosine",
    "loss_type": "grpo", "scale_rewards": "batch", "importance_sampling_level": "sequence", "vllm_mode": "server",
    "model_init_kwargs": {"device_map": "auto"}, "lr_scheduler_kwargs": {"min_lr_rate": 0.5}, "dtype": "float64",
    "report_to": "tensorboard", "deepspeed": "ds_zero3.json", "bf16": False, "reward_weights": [2.0], "delta": 2.0,
    "chat_template_kwargs": {"a": 1}, "max_steps": 7, "min_p": 0.1, "vllm_server_base_url": "http://127.0.0.1:1",
    "multi_objective_aggregation": "normalize_then_sum", "vllm_importance_sampling_mode": "token_mask",
    "vllm_server_host": "127.0.0.2", "per_device_train_batch_size": 32, "activation_checkpointing": False,
    "generation_kwargs": {"top_k": 5}, "steps_per_generation": 2, "generation_batch_size": 16,
}  # fmt: skip
TRL_DEFAULTS = trl_defaults(trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments)


def other_value(key, default):
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(default, bool):
        return not default
    if isinstance(default, int | float):
        return default / 2 if 0 < default <= 1 and isinstance(default, float) else default + 1
    return 2 if default is None else "other"


def test_every_key_of_trl_has_an_effect_a_notice_or_a_refusal():
    def outcome(**keys):
        given = {"model": "m", "data": "d", "rewards": [scatter], "per_device_train_batch_size": 8} | keys
        try:
            settings = resolve(Arguments.read(given, defaults=DEFAULTS), ["bf16", "fp16", "fp32"])
        except grpo.GrpoError as error:
            return None, str(error)
        return (settings.config.stored(), settings.config.trust_remote_code, settings.ds.engine), str(settings.notes)

    usual, usual_notes = outcome()
    silent = []
    for key, default in TRL_DEFAULTS.items():
        result, message = outcome(**{key: other_value(key, default)})
        is_named = key in message and message != usual_notes
        if not is_named and result in (usual, None):
            silent.append(key)
    assert not silent and len(TRL_DEFAULTS) > 150


def test_a_smaller_optimizer_gets_a_notice_with_its_cost_and_a_remedy():
    notes = "".join(resolve(Arguments.read({"model": "m", "data": "d", "optim": "paged_adamw_8bit"}), ["fp32"]).notes)
    assert "paged_adamw_8bit saves no memory" in notes and "8 bytes" in notes and "ds_zero2_offload.json" in notes


LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
LORA_VALUES = {
    "r": 3, "lora_alpha": 3, "target_modules": ["v_proj"], "exclude_modules": ["up_proj"], "use_rslora": True,
    "layers_to_transform": [1], "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 1}, "lora_dropout": 0.1,
    "target_parameters": ["mlp.down_proj.weight"], "init_lora_weights": "pissa", "bias": "all", "peft_type": "IA3",
    "modules_to_save": ["norm"], "trainable_token_indices": [5],
}  # fmt: skip
# peft itself computes the same with any value of these, on a model of linear layers.
LORA_LABELS = {
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "layers_pattern", "eva_config",
}  # fmt: skip


@pytest.mark.parametrize("key", sorted({field.name for field in dataclasses.fields(LoraConfig)} - LORA_LABELS))
def test_every_field_of_a_lora_config_has_its_effect_a_notice_or_a_refusal(tiny_model, tmp_path, key):
    config, model = LoraConfig(**LORA), AutoModelForCausalLM.from_pretrained(tiny_model)
    setattr(config, key, LORA_VALUES.get(key, True))
    before = weights_of(model)
    try:
        trainer = make_trainer(model, tmp_path, options={"peft_config": config})
    except grpo.GrpoError as error:
        assert key in str(error) or "IA3" in str(error)
        return assert_identical(weights_of(model), before)
    model_object.save_start(trainer.model, trainer.processing_class.save_pretrained, tmp_path)
    files = open_model(str(tmp_path / "start_adapter"))
    settings = grpo.Config(model="m", data="d", precision="fp32", gradient_checkpointing=True)
    trained = load_weights(files.weights_folder)
    patch_for_training(trained, files, settings, torch.device("cpu"), None, has_warm_start=False)
    for ours in (trained.lm, files.load().lm):
        torch.testing.assert_close(ours(IDS).logits, trainer.model.eval()(IDS).logits, atol=1e-4, rtol=0)
    assert (key == "lora_dropout") == bool(adapter_warnings(settings, files))


def test_adapters_that_cannot_be_trained_are_refused_before_the_model_is_touched(tiny_model, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(**LORA))
    before = weights_of(model)
    with pytest.raises(grpo.GrpoError, match="merge it first"):
        make_trainer(model, tmp_path, options={"peft_config": LoraConfig(**LORA)})
    assert_identical(weights_of(model), before)
    with pytest.raises(grpo.GrpoError, match="IA3"):
        make_trainer(tiny_model, tmp_path, options={"peft_config": IA3Config()})
    model.save_pretrained(tmp_path / "adapter")
    frozen = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "adapter")
    with pytest.raises(grpo.GrpoError, match="is_trainable=True"):
        make_trainer(frozen, tmp_path).train()
    model.get_input_embeddings().requires_grad_(True)
    with pytest.raises(grpo.GrpoError, match="embed_tokens.weight requires a gradient"):
        make_trainer(model, tmp_path).train()
    model.merge_adapter()
    with pytest.raises(grpo.GrpoError, match="neither disabled nor merged"):
        make_trainer(model, tmp_path)


def test_all_step_counts_are_divided_by_num_iterations(tiny_model, tmp_path):
    counts = {"max_steps": 100, "warmup_steps": 40, "save_steps": 20, "eval_steps": 0.5, "logging_steps": 1}
    settings = make_trainer(tiny_model, tmp_path, num_iterations=4, **counts)._flags().settings
    assert [settings[key] for key in counts] == [25, 10, 5, 0.5, 1]


def train_with_frozen_weights(name, folder, kind):
    model = AutoModelForCausalLM.from_pretrained(name)
    if kind == "peft":
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(**LORA))
    for own, weight in model.named_parameters():
        if ".layers.0." in own or "embed" in own or "lora_A" in own:
            weight.requires_grad_(False)
    ds = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    trainer = make_trainer(model, folder, bf16=True, beta=0.1, deepspeed=ds, lora_rank=2 * (kind == "lora_rank"))
    before = weights_of(model)
    trainer.train()
    trainer.train()  # which resumes
    changed = {own for own, weight in model.named_parameters() if not torch.equal(weight, before[own])}
    trainable = {own for own, weight in model.named_parameters() if weight.requires_grad}
    assert changed == {own for own in trainable if kind != "lora_rank" or own.endswith("proj.weight")}
    moments = [own for own, _ in read_shards(folder / "run" / "checkpoint-4", "optimizer")]
    assert moments and not any(".layers.0." in own or "embed" in own for own in moments)
    if kind == "plain":
        final = AutoModelForCausalLM.from_pretrained(folder / "run" / "final", dtype=torch.float32).state_dict()
        assert all(torch.equal(final[own], before[own]) for own in before.keys() - trainable)


@pytest.mark.launches
@pytest.mark.parametrize("kind", ["plain", "peft", "lora_rank"])
def test_frozen_weights_stay_and_take_no_optimizer_state(tiny_model, tmp_path, kind):
    in_ranks(train_with_frozen_weights, tiny_model, tmp_path, kind, size=2)


def test_frozen_parameters_must_name_something(toy):
    assert "Did you mean 'model.norm.weight'" in toy().refusal("--frozen_parameters", "model.nrom.weight")
    toy().check("--frozen_parameters", "*.mlp", "lm_head")


def edit_a_named_model(name, folder):
    trainer, other = make_trainer(name, folder, learning_rate=0), make_lm("qwen2", seed=1)
    before = trainer.evaluate()
    trainer.model.load_state_dict(other.state_dict())
    edited = trainer.evaluate()
    as_object = make_trainer(other, folder, options={"processing_class": AutoTokenizer.from_pretrained(name)})
    assert before != edited == as_object.evaluate()
    trainer.train()
    assert_identical(weights_of(trainer.model), weights_of(other))
    trainer.model.to(torch.float64).generation_config.max_new_tokens = 3
    trainer.train()  # a cast is no edit
    trainer.model.model.norm.weight.data += 1
    assert trainer.evaluate() != edited
    for dtype in (torch.float64, torch.float32):  # nor does a cast hide one
        trainer.model.to(dtype)
        with pytest.raises(grpo.GrpoError, match="model.norm.weight has changed.*args.output_dir"):
            trainer.train()
    trainer.args.output_dir, expected = str(folder / "next"), weights_of(trainer.model.float())
    trainer.train()
    assert_identical(weights_of(trainer.model), expected)

    trainer = make_trainer(name, folder / "template")
    trainer.processing_class.chat_template = template = "a" + TEMPLATE
    trainer.train()
    assert AutoTokenizer.from_pretrained(folder / "template" / "run" / "final").chat_template == template

    trainer = make_trainer(name, folder / "template", max_steps=3)
    trainer.processing_class.chat_template = template = "b" + TEMPLATE
    trainer.model.model.norm.requires_grad_(False)
    with pytest.raises(grpo.GrpoError, match="model.norm.weight is frozen, and this run has trained it"):
        trainer.train(resume_from_checkpoint=True)
    trainer.model.requires_grad_(True)
    trainer.train(resume_from_checkpoint=True)
    assert AutoTokenizer.from_pretrained(folder / "template" / "run" / "final").chat_template == template


@pytest.mark.launches
def test_edits_to_the_model_and_the_tokenizer_are_trained_and_evaluated(tiny_model, tmp_path):
    in_ranks(edit_a_named_model, tiny_model, tmp_path)


def train_twice(name, folder, resume):
    trainer = make_trainer(name, folder)
    if not resume:
        trainer.train()
    trainer.train(resume_from_checkpoint=resume)


@pytest.mark.launches
def test_a_second_call_that_is_killed_before_it_saves_is_finished_by_a_resume(tiny_model, tmp_path):
    kill = partial(faults.before_step, 3, faults.kill_at_once)
    in_ranks(train_twice, tiny_model, tmp_path, False, code=-9, faults=[kill])
    in_ranks(train_twice, tiny_model, tmp_path, True)
    assert [line["step"] for line in read_log(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3, 4]


def train_in_4_bits(name, folder, with_peft):
    options = {"peft_config": LoraConfig(r=2, target_modules="all-linear")} if with_peft else {}
    trainer = make_trainer(name, folder, options=options, load_in_4bit=True, lora_rank=2)
    trainer.train()
    trainer.save_model(folder / "saved")
    if with_peft:
        (folder / "task.json").write_text('{"mine": 1}')
        with pytest.raises(grpo.GrpoError, match="task.json exists already"):
            trainer.save_model(folder)
        trainer.save_model(folder / "saved")
    expected = AutoModelForCausalLM.from_pretrained(folder / "run" / "final")(IDS).logits
    task = folder / "run" / "adapter" / "task.json"  # as the release before wrote it
    task.write_text(json.dumps({key: own for key, own in json.loads(task.read_text()).items() if "4bit" not in key}))
    saved = [open_model(str(folder / part)).load().lm for part in ("run/checkpoint-2", "run/adapter", "saved")]
    for model in (trainer.model, make_trainer(str(folder / "run" / "adapter"), folder).model, *saved):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.launches
@pytest.mark.parametrize("with_peft", [False, True])
def test_everything_that_a_4_bit_run_leaves_is_the_trained_model(tiny_model, tmp_path, with_peft):
    in_ranks(train_in_4_bits, tiny_model, tmp_path, with_peft)

"""Recipes and DeepSpeed configs as people write them for TRL."""

import json

import pytest

import grpo
from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.data.default_recipe import with_default_recipe
from grpo.engine.layout import plan_layout
from grpo.errors import InputError
from tests.config.test_files_and_flags import settle
from tests.config.test_resolve import own_run
from tests.support.tiny import toy_rows, write_rows


def resolved(ranks=1, ds=None, recipe=None, **flags):
    return resolve(Arguments.read({"model": "m", "data": "d"} | flags, recipe, ds=ds), ["bf16", "fp32"], ranks=ranks)


@pytest.mark.parametrize(("size", "accumulation", "ranks", "prompts"), [(4, 2, 2, 2), (16, 4, 8, 64), (1, 3, 1, 1)])
def test_a_batch_counts_completions_and_the_note_gives_the_older_meaning(size, accumulation, ranks, prompts):
    settings = resolved(ranks, per_device_train_batch_size=size, gradient_accumulation_steps=str(accumulation))
    assert settings.config.prompts_per_step == prompts
    assert f"set prompts_per_step to {size * accumulation * ranks}" in "".join(settings.notes)


def test_a_flag_for_the_size_of_a_step_replaces_the_recipes_in_either_form(tmp_path):
    assert (
        settle(tmp_path, "per_device_train_batch_size: 64", flags=["--prompts_per_step", "3"]).config.prompts_per_step
        == 3
    )
    assert (
        settle(tmp_path, "prompts_per_step: 3", flags=["--per_device_train_batch_size", "16"]).config.prompts_per_step
        == 2
    )


def test_the_python_config_takes_trls_keys():
    config = grpo.Config(
        model_name_or_path="m", dataset_name="d", deepspeed="ds_zero3.json", bf16=False, per_device_train_batch_size=32,
        use_peft=True, lr_scheduler_kwargs={"min_lr_rate": 0.2}, warmup_steps=0.1, push_to_hub=True,
    )  # fmt: skip
    settings = resolve(Arguments(config._translation), ["bf16", "fp32"])
    expected = {"precision": "fp32", "prompts_per_step": 4, "lora_rank": 16, "lora_alpha": 32, "min_lr_rate": 0.2}
    assert settings.config.model_dump(include={*expected, "warmup_ratio"}) == expected | {"warmup_ratio": 0.1}
    assert settings.ds.engine["zero_optimization"]["stage"] == 3 and "only `GRPOTrainer` uploads" in "".join(
        settings.notes
    )


@pytest.mark.parametrize(
    ("keys", "precision"),
    [
        ({"torch_dtype": "float16"}, "fp16"),
        ({"torch_dtype": "bfloat16", "fp16": True}, "fp16"),
        ({"dtype": "float32"}, "bf16"),
    ],
)
def test_a_dtype_gives_way_to_a_precision(keys, precision):
    assert resolved(**keys).config.precision == precision


def test_all_problems_are_listed_at_once(tmp_path):
    recipe = "repetition_penalty: 2\nuse_dora: true\nbeta: -1\nlerning_rate: 1\nhub_token: hf_secret"
    with pytest.raises(InputError) as raised:
        settle(tmp_path, recipe, '{"fp61": {}, "amp": {"enabled": true}, "optimizer": {"type": "Lamb"}}')
    for name in ("repetition_penalty", "use_dora", "beta", "lerning_rate", "hub_token", "fp61", "'amp'", "Lamb"):
        assert name in str(raised.value)
    assert "hf_secret" not in str(raised.value)


def test_arguments_of_functions_and_templates_keep_their_types(tmp_path):
    recipe = """
rewards: [{name: f, args: {scale: 1e-3, on: true, word: "true", tags: [a, 2]}}]
chat_template_kwargs: {enable_thinking: no}"""
    expected = [{"name": "f", "args": {"scale": 1e-3, "on": True, "word": "true", "tags": ["a", 2]}}]
    flags = ["--rewards", json.dumps(expected[0]), "--chat_template_kwargs", "enable_thinking=FALSE"]
    for settings in (resolve_text(tmp_path, recipe), settle(tmp_path, flags=flags)):
        stored = settings.config.stored()
        assert (stored["rewards"], stored["chat_template_kwargs"]) == (expected, {"enable_thinking": False})


def resolve_text(tmp_path, recipe):
    (tmp_path / "own.yaml").write_text(recipe)
    return resolved(recipe=str(tmp_path / "own.yaml"))


@pytest.mark.parametrize(
    "ds",
    [
        {"_comment": "ours", "zero_optimization": {"// why": "memory", "stage": 2}},
        {"compile": {"deepcompile": False}, "tensor_parallel": {"autotp_size": 1}, "sparse_gradients": False},
        {"hybrid_engine": {"max_out_tokens": 512}, "amp": {"enabled": False}},
    ],
)
def test_comments_and_features_that_are_off_are_taken(ds):
    assert not plan_layout(resolved(ds=ds), 8).offloads_optimizer


def test_the_old_key_for_offload_is_refused_with_the_new_one():
    with pytest.raises(InputError, match='cpu_offload is deprecated. Set "offload_optimizer"'):
        plan_layout(resolved(ds={"zero_optimization": {"stage": 2, "cpu_offload": True}}), 8)


def test_a_deepspeed_config_wins_over_a_shipped_recipe_and_over_any_scheduler_type(tmp_path):
    ds = {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7}}, "gradient_clipping": 1.0}
    settings = resolved(ds=ds, recipe="lyrics-qwen2.5-3b.yaml")
    config = settings.config
    assert (config.lr_scheduler_type, config.warmup_steps, config.warmup_ratio, config.max_grad_norm) == (
        "linear",
        7,
        0,
        1,
    )
    assert "gradient_clipping sets max_grad_norm to 1.0, in place of max_grad_norm 0.1" in "".join(settings.notes)
    assert settle(tmp_path, "lr_scheduler_type: cosine", json.dumps(ds)).config.lr_scheduler_type == "linear"
    with pytest.raises(InputError, match="max_grad_norm is 0.1"):
        settle(tmp_path, "max_grad_norm: 0.1", json.dumps(ds))


def test_an_accelerate_config_is_answered_with_the_shipped_one():
    settings = {"zero_stage": "3", "offload_optimizer_device": "cpu"}
    with pytest.raises(InputError, match="Accelerate.*--ds ds_zero3_offload.json --precision bf16"):
        resolved(ds={"distributed_type": "DEEPSPEED", "deepspeed_config": settings, "mixed_precision": "bf16"})


def test_rows_with_their_own_prompts_take_no_recipe(tmp_path):
    def without_a_recipe(rows, **flags):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return resolve(with_default_recipe(Arguments.read({"data": data, **flags})), ["fp32"])

    own = without_a_recipe(toy_rows()).config
    assert dict(own) == dict(grpo.Config(model=own.model, data=own.data, precision="fp32"))
    lyrics = {"type": "en_to_zh", "lyric": "a", "target_lyric": "b", "prompt": "unused"}
    settings = without_a_recipe([lyrics])
    assert settings.config.warm_start_steps == 6 and "sets: model" in settings.notes[1]
    assert "warm_start_steps 6" in settings.notes[1]
    assert without_a_recipe(toy_rows(), prepare=None).config.warm_start_steps == 0


def test_only_the_user_can_allow_a_models_code():
    stored = resolved(trust_remote_code=True).config.stored()
    assert stored["trust_remote_code"] is False
    forged = own_run(stored | {"trust_remote_code": True, "model_init_kwargs": {"trust_remote_code": True}})
    assert not resolve(Arguments.read(), ["fp32"], forged).config.trust_remote_code


def test_a_trl_flag_acts_on_the_recipes_settings(tmp_path):
    config = settle(tmp_path, "lora_r: 64\neval_steps: 5", flags=["--use_peft", "--eval_strategy", "no"]).config
    assert (config.lora_rank, config.lora_alpha, config.eval_steps) == (64, 32, 0)

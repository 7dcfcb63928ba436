from pathlib import Path

import pytest

from grpo.config.arguments import Arguments
from grpo.config.files import find_config
from grpo.config.resolve import StoredSettings, resolve
from grpo.data.default_recipe import with_default_recipe
from grpo.engine.layout import plan_layout
from grpo.errors import InputError
from tests.support.tiny import write_rows

BASE = {"model": "m", "data": "d", "rewards": ["r"]}
TRAINER_STYLE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 500, "min_loss_scale": 1},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}


def settle(ds, hardware=("bf16", "fp16", "fp32"), **flags):
    settings = resolve(Arguments.read(BASE | flags, ds=ds), list(hardware))
    return settings, plan_layout(settings, hidden_size=10)


def test_every_auto_is_resolved():
    settings, layout = settle(TRAINER_STYLE, learning_rate=3e-6, max_grad_norm=0.1)
    assert "auto" not in str(layout.ds_config) + str(settings.resolved_ds_config())
    assert layout.ds_config["gradient_clipping"] == 0.1 and layout.ds_config["bf16"]["enabled"]
    assert layout.ds_config["zero_optimization"]["reduce_bucket_size"] == 100
    assert settings.config.learning_rate == 3e-6 and settings.ds.loss_scale["loss_scale_window"] == 500
    assert settings.notes == []


def test_explicit_settings_hold_where_the_recipe_is_silent():
    ds = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.8, "auto"], "eps": 1e-6, "weight_decay": 0.2}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 4, "total_num_steps": 9}},
        "gradient_clipping": 0.3, "fp16": {"enabled": True}, "train_batch_size": 16,
    }  # fmt: skip
    settings, _ = settle(ds, learning_rate=0.5)
    expected = {
        "learning_rate": 0.5, "adam_beta1": 0.8, "adam_beta2": 0.999, "adam_epsilon": 1e-6, "weight_decay": 0.2,
        "lr_scheduler_type": "cosine", "warmup_steps": 4, "max_steps": 9, "max_grad_norm": 0.3, "precision": "fp16",
    }  # fmt: skip
    assert settings.config.model_dump(include=set(expected)) == expected
    assert "train_batch_size in the DeepSpeed config has no effect" in settings.notes[0]


@pytest.mark.parametrize(
    ("ds", "hardware", "precision"),
    [
        ({}, ["fp16", "fp32"], "fp16"),
        ({}, ["fp32"], "fp32"),
        ({"bf16": {"enabled": True}}, ["fp32"], "bf16"),
        ({"bf16": {"enabled": False}, "fp16": {"enabled": False}}, ["bf16", "fp16", "fp32"], "fp32"),
    ],
)
def test_automatic_precision(ds, hardware, precision):
    assert settle(ds, hardware, precision="auto")[0].config.precision == precision


@pytest.mark.parametrize(
    ("ds", "flags", "message"),
    [
        (
            {"gradient_clipping": 1.0},
            {"max_grad_norm": "0.1"},
            "max_grad_norm is 0.1 .* gradient_clipping makes it 1.0",
        ),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "precision is bf16 .* makes it fp16"),
        ({"fp16": {"enabled": False}}, {"precision": "fp16"}, "fp16.enabled is false"),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, {}, "both fp16 and bf16"),
        ({"zero_optimisation": {}}, {}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"stge": 3}}, {}, "'zero_optimization.stge'.*'stage'"),
        ({"zero_optimization": {"stage": 7}}, {}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_optimizer": {"devise": "cpu"}}}, {}, "'device'"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, {}, "only whole offload"),
        ({"fp16": {"hysterisis": 2}}, {}, "'hysteresis'"),
        ({"fp16": {"loss_scale": "big"}}, {}, "fp16.loss_scale"),
        ({"fp16": True}, {}, "must be an object"),
        ({"optimizer": {"type": "Lamb"}}, {}, "Only AdamW"),
        ({"torch_autocast": {"enabled": True}}, {}, "not supported"),
        ({}, {"lerning_rate": 1}, "Did you mean 'learning_rate'"),
        ({}, {"reward_weights": [1, 2]}, "2 entries and rewards has 1"),
    ],
)
def test_what_is_refused(ds, flags, message):
    with pytest.raises(InputError, match=message):
        settle(ds, **flags)


def own_run(recipe):
    return StoredSettings(recipe, {}, Path("recipe.yaml"), is_the_users=True)


def test_on_resume_only_a_changed_setting_outdates_its_counterpart():
    first, _ = settle({}, num_train_epochs="11", max_steps=200, reward_weights=[2])
    stored = own_run(first.config.stored())
    same = resolve(Arguments.read({"num_train_epochs": "11", "rewards": "r"}), ["fp32"], stored).config
    changed = resolve(Arguments.read({"num_train_epochs": "12", "rewards": "s"}), ["fp32"], stored).config
    assert (same.max_steps, same.reward_weights, changed.max_steps, changed.reward_weights) == (200, [2], None, None)


def test_every_shipped_file_is_valid():
    folder = find_config("ds_config.json").parent
    for ds in folder.glob("ds_*.json"):
        for recipe in folder.glob("*.yaml"):
            settings = resolve(Arguments.read(recipe=recipe.name, ds=ds.name), ["fp32"])
            assert settings.notes == [f"Recipe: {recipe}", f"DeepSpeed config: {ds}"]
            assert plan_layout(settings, 10).notes == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"bf16": False, "fp16": False}, "fp32"), ({"bf16": False}, "fp32"), ({"fp16": False}, "bf16")],
)
def test_a_precision_that_is_turned_off_is_not_chosen(flags, expected):
    assert settle(TRAINER_STYLE, **flags)[0].config.precision == expected


def test_hierarchical_partitions_are_refused_before_the_model_loads():
    with pytest.raises(InputError, match="zero_hpz_partition_size.*Remove it"):
        settle({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}})


LYRIC_ROW = {"Type": "en_to_zh", "Lyric": "a", "target_lyric": "b"}


def without_a_recipe(tmp_path, row=None, **flags):
    if row:
        flags["data"] = write_rows(tmp_path / "rows.jsonl", [row])
    return resolve(with_default_recipe(Arguments.read(flags)), ["fp32"]).config


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (LYRIC_ROW, {"prepare": "mine.py:f"}),
        (LYRIC_ROW, {"prepare": None}),
        (LYRIC_ROW, {"dataset_prompt_column": "lyric"}),
        ({"question": "a", "answer": "b"}, {}),
        ({"prompt": "a", "type": "sum", "references": "b"}, {}),
    ],
)
def test_another_task_takes_only_the_default_model(tmp_path, row, flags):
    config = without_a_recipe(tmp_path, row, **flags)
    plain = resolve(Arguments.read({"model": config.model, "data": config.data} | flags), ["fp32"]).config
    assert dict(config) == dict(plain) and "SmolLM2" in config.model


@pytest.mark.parametrize(
    "flags",
    [{}, {"model": "m", "lora_rank": 8, "warm_start_steps": "0"}, {"rewards": ["word_f1"], "metrics": ["mine.py:f"]}],
)
def test_a_command_that_names_no_task_is_the_quickstart(tmp_path, flags):
    named = resolve(Arguments.read(flags, "quickstart.yaml"), ["fp32"]).config
    assert dict(without_a_recipe(tmp_path, **flags)) == dict(named)
    assert (named.rewards, named.learning_rate, named.warm_start_steps) == (["word_f1"], "auto", 0)


def test_a_prepare_of_ones_own_needs_data(tmp_path):
    with pytest.raises(InputError, match="'data' is missing"):
        without_a_recipe(tmp_path, prepare="mine.py:f")


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (None, {"rewards": ["bleu"]}),
        (None, {"fill_columns": ["syllables=5"]}),
        (LYRIC_ROW, {}),
        (LYRIC_ROW, {"rewards": ["bleu"]}),
        (LYRIC_ROW, {"environment_factory": "lyric_coach"}),
        ({"text": "a"}, {"columns": ["lyric=text"], "fill_columns": ["type=en_to_zh"]}),
    ],
)
def test_lyric_rows_take_the_default_recipe(tmp_path, row, flags):
    config = without_a_recipe(tmp_path, row, **flags)
    assert (config.prepare, config.warm_start_steps, config.metrics) == ("lyrics", 6, ["lyric_metrics"])


@pytest.mark.parametrize("reward", ["mine.py:f", "org/classifier", {"name": "judge", "args": {}}])
def test_own_rewards_on_lyric_rows_get_the_prompt_and_nothing_that_serves_other_rewards(tmp_path, reward):
    config = without_a_recipe(tmp_path, LYRIC_ROW, rewards=["lyric_quality", reward])
    assert (config.prepare, config.warm_start_steps, config.metrics, config.reward_weights) == ("lyrics", 0, [], None)
    assert without_a_recipe(tmp_path, rewards=[reward], warm_start_steps=2).warm_start_steps == 2


def test_only_a_shipped_recipe_or_a_run_that_began_with_it_gets_the_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("model: m\ndata: [{path: stanzas.jsonl}]")
    flag = {"data": "lyrics.jsonl"}
    for arguments in (Arguments.read(flag, "lyrics.yaml"), Arguments.read(recipe="mine.yaml")):
        with pytest.raises(InputError, match="no data file .* shipped sample .* give its path: /"):
            resolve(arguments, ["fp32"])
    stored = own_run(resolve(Arguments.read(recipe="lyrics.yaml"), ["fp32"]).config.stored())
    for flags in ({}, flag):
        assert resolve(Arguments.read(flags), ["fp32"], stored).config.data == "lyrics.jsonl"
    (tmp_path / "lyrics.jsonl").touch()
    assert resolve(Arguments.read(flag, "lyrics.yaml"), ["fp32"]).config.data == str(tmp_path / "lyrics.jsonl")

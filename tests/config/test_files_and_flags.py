import subprocess
import sys
from importlib.metadata import version

import pytest

from grpo.config.arguments import Arguments
from grpo.config.recipe import Config, RunConfig
from grpo.config.resolve import resolve
from grpo.errors import InputError
from grpo.flags import parse
from tests.support.tiny import run_config

BASE = "model: m\ndata: d\nrewards: chrf\n"


def settle(tmp_path, recipe="", ds="{}", flags=(), encoding="utf-8-sig"):
    (tmp_path / "r.yaml").write_text(BASE + recipe, encoding=encoding, newline="\r\n")
    (tmp_path / "ds.json").write_text(ds, encoding=encoding)
    given = {key: value for key, value in parse(["train", *flags])[1].items() if key not in ("ds", "config", "resume")}
    return resolve(Arguments.read(given, str(tmp_path / "r.yaml"), ds=str(tmp_path / "ds.json")), ["fp32"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_recipe_and_a_config_as_people_type_them(tmp_path, encoding):
    recipe = (
        "learning_rate: 5e-6\ngradient-checkpointing: True\nseed: 010\neval_data: None\nsystem_prompt: no # 不要解释\n"
    )
    ds = '{ // mine\n "fp16": {"enabled": True, "loss_scale": "128",},'
    ds += '/* "bf16": {},\n */ "comms_logger": {"a": "//,}"}, }'
    settings = settle(tmp_path, recipe, ds, encoding=encoding)
    config = settings.config
    assert (config.learning_rate, config.gradient_checkpointing, config.seed) == (5e-6, True, 10)
    assert (config.eval_data, config.system_prompt, config.rewards, config.precision) == (None, "no", ["chrf"], "fp16")
    assert settings.ds.loss_scale == {"loss_scale": 128} and settings.ds.engine == {"comms_logger": {"a": "//,}"}}


def test_flags(tmp_path):
    flags = "--max-steps=5 --rewards a,b c --reward_weights [1,2,3] --gradient-checkpointing"
    flags += " --eval_data null --report_to none"
    config = settle(
        tmp_path, "eval_data: x", flags=[*flags.split(), "--data", "a,b.csv", "--scale_rewards", "none"]
    ).config
    assert (config.max_steps, config.rewards, config.reward_weights) == (5, ["a", "b", "c"], [1, 2, 3])
    assert (config.gradient_checkpointing, config.eval_data, config.report_to) == (True, None, [])
    assert (config.data, config.scale_rewards) == ("a,b.csv", "none")
    assert settle(tmp_path, "max_steps: 5", flags=["--num_train_epochs", "2"]).config.max_steps is None


def test_a_filled_in_value_may_hold_commas(tmp_path):
    expected = {"syllables": "7,7,5", "type": "en_to_zh"}
    for words in (["syllables=7,7,5", "type=en_to_zh"], ["syllables=7,7,5,type=en_to_zh"]):
        assert settle(tmp_path, flags=["--fill_columns", *words]).config.fill_columns == expected
    assert settle(tmp_path, "fill_columns: [syllables=7,7,5, type=en_to_zh]").config.fill_columns == expected


def test_null_gives_a_setting_back_to_its_default_or_to_the_deepspeed_config(tmp_path):
    flags, ds = ["--learning_rate", "null"], '{"optimizer": {"type": "AdamW", "params": {"lr": 0.25}}}'
    assert settle(tmp_path, "learning_rate: 0.5", flags=flags).config.learning_rate == "auto"
    assert settle(tmp_path, "learning_rate: 0.5", ds, flags).config.learning_rate == 0.25
    assert "max_grad_norm is null, so it takes its default: 1.0." in settle(tmp_path, "max_grad_norm: null").notes


def test_trl_keys_with_one_meaning_are_taken(tmp_path):
    settings = settle(
        tmp_path, "fp16: true\nbf16: false\nuse_vllm: false\nlog_completions: true\nlora_r: 8\nmax_steps: -1"
    )
    assert (settings.config.precision, settings.config.lora_rank, settings.config.max_steps) == ("fp16", 8, None)
    assert "TRL's log_completions has no effect here: the trainer keeps its own logs." in settings.notes
    assert settle(tmp_path, flags=["--bf16"]).config.precision == "bf16"
    named = resolve(Arguments.read({"model": "m", "data": "d", "deepspeed": "ds_zero3.json"}), ["fp32"])
    assert named.ds.engine["zero_optimization"]["stage"] == 3


@pytest.mark.parametrize(
    ("recipe", "ds", "message"),
    [
        ("beta: 0\nbeta: 1", "{}", "'beta' stands twice"),
        ("max_steps: 1\nmax-steps: 2", "{}", "both set max_steps"),
        ("", '{"fp16": {}, "fp16": {}}', "'fp16' stands twice"),
        ("", '{\n// a\n"fp16": oops}', "line 3"),
        ("", "", "must hold keys"),
        ("beta: [", "{}", "Cannot read"),
        ("beta: .nan", "{}", "beta"),
        ("per_device_train_batch_size: 4\nprompts_per_step: 2", "{}", "both set the size of a step"),
        ("gradient_accumulation_steps: 0", "{}", "a whole number above 0"),
        ("num_generations: 1000000000", "{}", "num_generations.*65536"),
        ("num_train_epochs: 1e300", "{}", "num_train_epochs.*1000000000"),
        ("max_completion_length: 1000000000", "{}", "max_completion_length.*1048576"),
        ("top_k: 100000000000000000000", "{}", "top_k.*below 2"),
        ("vllm_importance_sampling_clip_min: 3", "{}", "must be below"),
        ("vllm_server_base_url: node1:8000", "{}", "an address such as"),
        ("vllm_server_base_url: http://node1:port", "{}", "vllm_server_base_url"),
        ("vllm_server_base_url: http://me:secret@node1", "{}", "^(?!.*secret).*VLLM_API_KEY"),
        ("stop_strings: ['']", "{}", "stop_strings.*at least 1 character"),
        ("fp16: true\nbf16: true", "{}", "both set precision"),
    ],
)
def test_what_is_refused(tmp_path, recipe, ds, message):
    with pytest.raises(InputError, match=message):
        settle(tmp_path, recipe, ds)


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grpo", "train", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--prompts_per_step" in done.stdout and "pydantic" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "datasets", "numpy"}


def test_the_help_is_grouped_with_defaults_and_choices_and_the_everyday_settings_first(capsys):
    def help_of(*argv):
        with pytest.raises(SystemExit):
            parse(list(argv))
        return " ".join(capsys.readouterr().out.split())

    text = help_of("train", "--help")
    everyday = text.partition("Everyday settings:")[2].partition("Model:")[0]
    assert all(f"--{key} " in everyday for key in ("config", "model", "data", "rewards", "learning_rate"))
    assert "One of `auto`, `fp32`, `bf16`, `fp16`. Default: auto." in everyday
    assert all(text.count(f" --{key} ") == 1 for key in Config.model_fields)
    assert "--draft" in help_of("generate", "--help").partition("Songs and other whole texts:")[2]
    assert help_of("--version") == f"grpo {version('grpo')}"


def test_an_abbreviation_is_answered_with_its_setting(tmp_path):
    with pytest.raises(InputError, match="Did you mean '--learning_rate'"):
        parse(["train", "--lr", "1e-5"])
    with pytest.raises(InputError, match="Did you mean 'learning_rate'"):
        settle(tmp_path, "lr: 1e-5")


def test_a_planned_run_has_no_auto_left():
    assert "auto" not in dict(run_config()).values()
    for key in (key for key, field in Config.model_fields.items() if "'auto'" in str(field.annotation)):
        assert "'auto'" not in str(RunConfig.model_fields[key].annotation), key

"""What public TRL scripts do around training: parsers, subclasses, callbacks, and their last lines."""

import dataclasses
import json
import logging
import pickle

import datasets
import huggingface_hub
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, EarlyStoppingCallback, TrainerCallback

import grpo
from grpo.config.arguments import Arguments
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.config.resolve import resolve
from grpo.files import read_log
from tests.support.launch import assert_identical
from tests.support.stand_in_hub import StandInHub
from tests.support.tiny import toy_rows
from tests.support.toy_rewards import scatter
from tests.trl_style.test_honoured import CHAT_ROWS, in_ranks, make_trainer, weights_of
from tests.trl_style.test_trainer import trl_defaults


def resolved(model, args, **options):
    flags = grpo.GRPOTrainer(model, scatter, args, **options)._flags().with_settings({"model": "m", "data": "d"})
    return resolve(Arguments(flags, defaults=DEFAULTS), ["fp32"])


def parse(config_class, *flags):
    parser = trl.TrlParser((trl.ScriptArguments, config_class, trl.ModelConfig, trl.DatasetMixtureConfig))
    return parser.parse_args_and_config(list(map(str, flags)))[1]


def test_the_fields_and_their_defaults_are_trls():
    ours, theirs = trl_defaults(grpo.GRPOConfig), trl_defaults(trl.GRPOConfig)
    assert ours.keys() ^ theirs.keys() == {"grpo_settings"}
    differing = {"output_dir", "gradient_checkpointing", "report_to", "include_for_metrics"}
    assert {key for key in theirs if ours[key] != theirs[key]} == differing


def subclass_of(base):
    @dataclasses.dataclass
    class Mine(base):
        callbacks: list[str] = dataclasses.field(default_factory=list)
        system_prompt: str | None = None
        beta: float = 0.3

    return Mine


@pytest.mark.parametrize("kind", ["ours", "trl", "ours, subclassed", "trl, subclassed"])
def test_a_parser_fills_either_config_and_only_what_was_asked_for_gets_a_notice(tiny_model, tmp_path, kind, capsys):
    base = grpo.GRPOConfig if "ours" in kind else trl.GRPOConfig
    (tmp_path / "recipe.yaml").write_text("max_steps: 16\nreport_to: tensorboard\nlr_scheduler_type: cosine\n")
    flags = ["--config", tmp_path / "recipe.yaml", "--output_dir", tmp_path, "--use_cpu", "--bf16", "false"]
    flags += ["--gradient_accumulation_steps", 2, "--steps_per_generation", 8, "--log_completions", "--save_steps", 0.5]
    flags += ["--generation_kwargs", '{"top_k": 7}', "--chat_template_kwargs", '{"a": 1}']
    flags += ["--callbacks", "mine", "--system_prompt", "Be brief."] * ("subclassed" in kind)
    settings = resolved(tiny_model, parse(subclass_of(base) if "subclassed" in kind else base, *flags))
    expected = {
        "max_steps": 4, "prompts_per_step": 8, "num_mini_batches": 4, "save_steps": 0.5, "top_k": 7, "seed": 42,
        "chat_template_kwargs": {"a": 1}, "report_to": ["tensorboard"], "lr_scheduler_type": "cosine", "callbacks": [],
        "system_prompt": None, "beta": 0.3 * ("subclassed" in kind), "gradient_checkpointing": True,
    }  # fmt: skip
    assert {key: getattr(settings.config, key) for key in expected} == expected
    assert [note.split(" has ")[0] for note in settings.notes if "no effect here" in note] == ["TRL's log_completions"]
    assert ("own field system_prompt" in capsys.readouterr().out) == ("subclassed" in kind)


def test_this_trainers_settings_survive_a_copy_and_can_be_a_flag(tiny_model):
    args = grpo.GRPOConfig(micro_batch_tokens=99, hub_token="hf_secret")
    flagged = parse(grpo.GRPOConfig, "--grpo_settings", '{"micro_batch_tokens": 99}')
    for own in (args, dataclasses.replace(args, seed=1), pickle.loads(pickle.dumps(args)), flagged):
        assert own.micro_batch_tokens == resolved(tiny_model, own).config.micro_batch_tokens == 99
    assert "hf_secret" not in f"{args} {args.to_json_string()} {resolved(tiny_model, args).config.stored()}"
    assert (args.device.type, args.n_gpu, args.distributed_state.is_main_process) == ("cpu", 0, True)
    assert grpo.GRPOConfig(log_level="info").get_process_log_level() == logging.INFO


def test_a_subclass_does_not_print_the_token():
    args = subclass_of(grpo.GRPOConfig)(hub_token="hf_secret")
    assert "beta=0.3" in f"{args}" and "hf_secret" not in f"{args} {args!r}"


def test_counts_of_updates_become_steps_wherever_they_are_given_and_however_small_an_update_is(tiny_model):
    sizes = {"per_device_train_batch_size": 2, "steps_per_generation": 4, "num_generations": 4}
    args = grpo.GRPOConfig(max_steps=8, grpo_settings={"save_steps": 12}, **sizes)
    config = resolved(tiny_model, args).config
    assert (config.num_mini_batches, config.max_steps, config.save_steps) == (2, 2, 3)


def test_accelerates_deepspeed_config_is_taken(tiny_model, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    zero = resolved(tiny_model, grpo.GRPOConfig()).ds.engine["zero_optimization"]
    assert (zero["stage"], zero["offload_optimizer"]["device"]) == (3, "cpu")


def test_a_quantization_config_for_nf4_turns_4_bits_on(tiny_model):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert resolved(tiny_model, None, quantization_config=nf4).config.load_in_4bit
    assert resolved(tiny_model, grpo.GRPOConfig(model_init_kwargs={"quantization_config": nf4})).config.load_in_4bit
    with pytest.raises(grpo.GrpoError, match="load_in_4bit=True"):
        resolved(tiny_model, None, quantization_config=BitsAndBytesConfig(load_in_8bit=True))


def test_all_that_trl_has_is_here_or_raises_our_message(tiny_model):
    trainer = grpo.GRPOTrainer(tiny_model, scatter)
    for ours, theirs in [(trainer, trl.GRPOTrainer), (trainer.args, trl.GRPOConfig)]:
        for name in [name for name in dir(theirs) if not name.startswith("__") and not hasattr(ours, name)]:
            with pytest.raises(grpo.GrpoError, match=f"has no '{name}'"):
                getattr(ours, name)

    class WithOwnLoss(grpo.GRPOTrainer):
        def compute_loss(self):
            pass

    with pytest.raises(grpo.GrpoError, match="compute_loss would never be called.*loss_type"):
        WithOwnLoss(tiny_model, scatter)


class Steering(TrainerCallback):
    """Evaluates after 2 updates, saves after 4, and stops after 6."""

    def __init__(self):
        self.events, self.logs = [], []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            self.events.append(name[3:])
        return super().__getattribute__(name)

    def on_step_end(self, args, state, control, model, **_):
        control.should_evaluate, control.should_save = state.global_step == 2, state.global_step == 4
        control.should_training_stop = state.global_step == 6
        if state.global_step == 4:
            self.weights = weights_of(model)

    def on_log(self, args, state, control, logs, **_):
        self.logs.append((state.global_step, logs))


def steer(name, folder):
    ds = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    trainer = make_trainer(name, folder, max_steps=20, steps_per_generation=2, logging_steps=4, deepspeed=ds)
    callback = Steering()
    if trainer.accelerator.is_main_process:
        trainer.add_callback(callback)
    result, run = trainer.train(), folder / "run"
    history, lines = trainer.state.log_history, list(read_log(run / "metrics.jsonl"))
    assert result.global_step == 6 and [line["step"] for line in history] == [2, 4, 6]
    assert ["eval_reward" in line for line in history] == [True, False, False]
    assert history[0]["rewards/scatter/mean"] == lines[0]["reward"] and "train_loss" in history[-1]
    assert trainer.accelerator.gather(torch.tensor(trainer.args.process_index)).tolist() == [0, 1]
    trainer.end()
    if trainer.is_world_process_zero():
        assert " ".join(callback.events) == (
            "train_begin epoch_begin step_begin step_end epoch_end log evaluate epoch_begin step_begin step_end log "
            "epoch_end save epoch_begin step_begin step_end epoch_end save log train_end"
        )
        assert (
            callback.logs[1][0] == 4 and callback.logs[1][1]["reward"] == (lines[0]["reward"] + lines[1]["reward"]) / 2
        )
        assert_identical(callback.weights, AutoModelForCausalLM.from_pretrained(run / "checkpoint-2").state_dict())


@pytest.mark.launches
def test_a_trainer_callback_logs_evaluates_saves_stops_and_sees_the_current_weights(tiny_model, tmp_path):
    in_ranks(steer, tiny_model, tmp_path, size=2)


def stop_early_and_go_on_with_other_rows(name, folder):
    sets = datasets.DatasetDict(a=datasets.Dataset.from_list(toy_rows(3)), b=datasets.Dataset.from_list(toy_rows(1)))
    endless = datasets.IterableDataset.from_generator(lambda: (CHAT_ROWS[-1] for _ in iter(int, 1)))
    settings = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "a_reward", "learning_rate": 0}
    trainer = make_trainer(name, folder, max_steps=9, options={"callbacks": [EarlyStoppingCallback(2)]}, **settings)
    trainer.train_dataset, trainer.eval_dataset = endless, sets
    assert trainer.train().global_step == 2
    metrics = trainer.evaluate()
    assert metrics["eval_a_reward"] == trainer.state.best_metric == trainer.evaluate("a")["eval_reward"]
    assert 4 * metrics["eval_reward"] == pytest.approx(3 * metrics["eval_a_reward"] + metrics["eval_b_reward"])
    trainer.remove_callback(EarlyStoppingCallback)
    trainer.train_dataset, trainer.args.max_steps = CHAT_ROWS, 1
    assert trainer.train().global_step == 3


@pytest.mark.launches
def test_early_stopping_on_a_named_set_of_a_run_on_an_endless_stream(tiny_model, tmp_path):
    in_ranks(stop_early_and_go_on_with_other_rows, tiny_model, tmp_path)


def test_a_scripts_last_lines_save_its_figures_and_upload_only_the_model(tiny_model, tmp_path, capsys):
    trainer, run = make_trainer(tiny_model, tmp_path, hub_token="hf_good"), tmp_path / "run"
    trainer.log_metrics("train", {"train_loss": 0.123456, "samples": 7})
    assert "train_loss: 0.1235" in capsys.readouterr().out
    trainer.save_metrics("train", {"a": 1}), trainer.save_metrics("eval", {"b": 2}), trainer.save_state()
    assert json.loads((run / "all_results.json").read_text()) == {"a": 1, "b": 2}
    assert json.loads((run / "trainer_state.json").read_text())["global_step"] == 0
    for private in ("samples.jsonl", "recipe.yaml", "checkpoint-1/state.json"):
        (run / private).parent.mkdir(exist_ok=True)
        (run / private).write_text("private")
    with StandInHub() as hub:
        repositories = hub.repositories
        trainer.push_to_hub(dataset_name="me/sums", tags=["mine"])
        files = repositories[trainer.hub_model_id]
        assert (
            trainer.hub_model_id == "me/run" and files["model.safetensors"] == (run / "model.safetensors").read_bytes()
        )
        card = huggingface_hub.ModelCard(files["README.md"].decode()).data
        assert (card.datasets, card.tags, card.base_model) == ("me/sums", ["mine", "grpo"], None)
        assert not any(content == b"private" or b"hf_good" in content for content in files.values())

        (run / "README.md").write_text("My words.")
        trainer.args.push_to_hub, trainer.args.hub_model_id = True, "me/other"
        trainer.create_model_card(), trainer.save_model()
        assert repositories["me/other"]["README.md"] == b"My words."
        with pytest.raises(grpo.GrpoError, match="(?s)Cannot upload.*403.*is saved in"):
            trainer.push_to_hub(token="hf_bad")

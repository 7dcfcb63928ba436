"""What a script sets on the trainer, before or during `train()`, has its effect or is refused by name."""

import ast
import inspect

import pytest
import trl
from transformers import TrainerCallback

import grpo
from grpo.config.arguments import Arguments
from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.config.resolve import resolve
from grpo.trl_style.trainer import GIVEN_TO_THE_RUN
from tests.support.toy_rewards import constant, scatter
from tests.trl_style.test_honoured import IDS, in_ranks, make_trainer

# These attributes of TRL's trainer decide nothing about the trained model.
HARMLESS = {
    "async_loop", "async_loop_ready_event", "async_loop_thread", "commit_scheduler", "continuous_batching_config",
    "log_completions", "log_multimodal", "log_unique_prompts", "num_completions_to_print", "pad_to_multiple_of",
    "use_transformers_continuous_batching", "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size",
}  # fmt: skip


@pytest.mark.slow
def test_every_attribute_of_trls_trainer_is_taken_or_refused(tiny_model, tmp_path):
    nodes = ast.walk(ast.parse(inspect.getsource(trl.GRPOTrainer)))
    assigned = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    names = {node.attr for node in assigned if ast.unparse(node.value) == "self" and node.attr[0] != "_"}
    trainer = make_trainer(tiny_model, tmp_path)
    assert {"beta", "reward_weights", "epsilon_low"} <= names
    for name in (names | {"optimizer", "compute_loss", "data_collator"}) - HARMLESS - {*GIVEN_TO_THE_RUN}:
        with pytest.raises(grpo.GrpoError, match=f"'{name}' would have no effect"):
            setattr(trainer, name, 1)
    trainer.my_own, trainer.optimizer = 1, None


@pytest.mark.parametrize("config_class", [grpo.GRPOConfig, trl.GRPOConfig])
@pytest.mark.parametrize("key", ["gradient_checkpointing", "activation_checkpointing"])
def test_auto_is_not_replaced_by_trls_default(tiny_model, config_class, key):
    for value in ("auto", False, True):
        args = config_class(**{key: value}, use_cpu=True, bf16=False)
        flags = grpo.GRPOTrainer(tiny_model, scatter, args)._flags().with_settings({"model": "m", "data": "d"})
        config = resolve(Arguments(flags, defaults=DEFAULTS), ["fp32"]).config
        assert config.gradient_checkpointing == value


def test_what_would_be_ignored_is_refused_before_training(tiny_model, tmp_path):
    class ClipsGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    trainer = make_trainer(tiny_model, tmp_path)
    with pytest.raises(grpo.GrpoError, match="ClipsGradients.on_pre_optimizer_step would never be called"):
        trainer.add_callback(ClipsGradients)
    trainer.model.generate = print
    with pytest.raises(grpo.GrpoError, match="del model.generate"):
        trainer.train()
    trainer.args.lerning_rate = 1.0
    with pytest.raises(grpo.GrpoError, match="Did you mean 'learning_rate'"):
        trainer.train()


class AfterStep1(TrainerCallback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, **_):
        self.act()


class OwnAfterStep1(grpo.Callback):
    def __init__(self, act):
        self.act = act

    def on_step_end(self, result):
        self.act()


def change_during_training(name, folder):
    cases = [
        (AfterStep1, {}, lambda: setattr(trainer.args, "beta", 0.5), "args.beta was changed"),
        (OwnAfterStep1, {}, lambda: trainer.reward_funcs.append(constant), "reward_funcs was changed"),
        (AfterStep1, {}, lambda: setattr(trainer, "train_dataset", []), "train_dataset was changed"),
        (AfterStep1, {}, lambda: trainer.model.model.norm.requires_grad_(False), "requires_grad was changed"),
        (OwnAfterStep1, {}, lambda: trainer.add_callback(TrainerCallback), "callbacks was changed"),
        (AfterStep1, {}, lambda: setattr(trainer.control, "should_epoch_stop", True), "should_epoch_stop is not"),
        (OwnAfterStep1, {}, lambda: trainer.save_model(folder / "saved"), "cannot be saved now"),
        (AfterStep1, {"lora_rank": 2}, lambda: trainer.model(IDS), "Use peft_config"),
    ]
    for number, (kind, settings, act, message) in enumerate(cases):
        trainer = make_trainer(name, folder / str(number), options={"callbacks": [kind(act)]}, **settings)
        with pytest.raises(grpo.GrpoError, match=message):
            trainer.train()
        assert [path.name for path in (folder / str(number)).glob("run/checkpoint-*")] == ["checkpoint-1"]
    watches = AfterStep1(lambda: trainer.model.config)
    trainer = make_trainer(name, folder, options={"callbacks": [watches]}, lora_rank=2, gradient_checkpointing="auto")
    assert trainer.train().global_step == 2
    assert "gradient_checkpointing: true" not in (folder / "run" / "recipe.yaml").read_text()


@pytest.mark.launches
def test_a_change_during_training_stops_the_run_before_its_next_step(tiny_model, tmp_path):
    in_ranks(change_during_training, tiny_model, tmp_path)

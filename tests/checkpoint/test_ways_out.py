"""However a model leaves a run, it shows what the fp32 master weights have learned, at a real learning rate."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

import grpo
from grpo.checkpoint.format import seal
from grpo.model.adapters.quantize import round_to_4_bits
from grpo.model.loading import cast_weights, open_model
from grpo.runtime.hardware import DTYPES
from tests.support import faults
from tests.support.launch import Ranks, assert_identical, smoke
from tests.support.tiny import VOCABULARY, make_lm, make_tokenizer, save_model, toy_rows
from tests.support.toy_rewards import letters
from tests.support.vllm_servers import StandIn

pytestmark = pytest.mark.launches

RATE, STEPS = 5e-6, 4
SIZE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
IDS = torch.randint(VOCABULARY, (256, 16), generator=torch.Generator().manual_seed(0))
LORA = {"lora_rank": 16, "lora_alpha": 256}


def save_base(folder, precision, family="qwen2"):
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16  # also for an fp32 run, as on the hub
    return save_model(folder / "base", make_lm(family, **SIZE, **EXPERTS if "moe" in family else {}).to(dtype))


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def logprobs(lm):
    return lm.eval()(IDS).logits.float().log_softmax(-1)


def as_grpo_loads(folder, dtype):
    model = open_model(str(folder)).load(dtype)
    cast_weights(model, dtype, model.device)
    return model.lm


class Learned:
    """The change in log-probs from the starting model to a checkpoint's masters."""

    def __init__(self, base, checkpoint, is_4_bit=False):
        self.base = load(base)
        if is_4_bit:
            round_to_4_bits(self.base, "nf4")
        has_adapter = (checkpoint / "adapter_config.json").exists()
        masters = PeftModel.from_pretrained(copy.deepcopy(self.base), checkpoint) if has_adapter else load(checkpoint)
        self.start = logprobs(self.base)
        self.change = logprobs(masters) - self.start

    def share_in(self, change):
        return round(float((change * self.change).sum() / self.change.square().sum()), 2)

    def share_in_weights(self, lm):
        """Compute in fp32, so that only the rounding of the weights counts."""
        return self.share_in(logprobs(copy.deepcopy(lm).float()) - self.start)


def assert_all_kept(shares):
    assert all(0.9 <= share <= 1.1 for share in shares.values()), shares


@pytest.mark.parametrize(
    ("precision", "settings", "stage", "family"),
    [
        smoke("bf16", LORA, 1, "qwen2"),
        ("fp16", LORA, 3, "qwen2"),
        ("fp32", LORA, 1, "qwen2"),
        ("bf16", LORA | {"lora_modules_to_save": ["lm_head"]}, 3, "qwen2"),
        ("bf16", LORA, 3, "qwen3_moe"),
        ("bf16", {}, 2, "qwen2"),
        ("fp16", {}, 1, "qwen2"),
    ],
    ids=str,
)
def test_a_runs_folders(toy, tmp_path, precision, settings, stage, family):
    base = save_base(tmp_path, precision, family)
    run = toy(model=base, precision=precision, learning_rate=RATE, max_steps=STEPS, micro_batch_tokens=512, **settings)
    run.train(stage=stage, ranks=1 + (stage == 3))
    checkpoint = run.path / f"checkpoint-{STEPS}"
    learned = Learned(base, checkpoint)
    ways = {"final/": load(run.path / "final", "auto"), "checkpoint": as_grpo_loads(checkpoint, DTYPES[precision])}
    if settings:
        ways["adapter/"] = as_grpo_loads(run.path / "adapter", DTYPES[precision])
    assert ways["final/"].dtype == DTYPES[precision]
    assert_all_kept({name: learned.share_in_weights(lm) for name, lm in ways.items()})


@pytest.mark.parametrize("settings", [LORA, {}], ids=["LoRA", "full"])
def test_a_new_run_starts_from_all_that_a_checkpoint_has_learned(toy, tmp_path, settings):
    base = save_base(tmp_path, "bf16")
    first = toy("first", model=base, precision="bf16", learning_rate=RATE, max_steps=STEPS, **settings)
    first.train()
    checkpoint = first.path / f"checkpoint-{STEPS}"
    second = toy("second", model=str(checkpoint), precision="bf16", learning_rate=0, max_steps=1)
    second.train(stage=3)
    assert_all_kept({"final/": Learned(base, checkpoint).share_in_weights(load(second.path / "final"))})
    assert second.column("kl") == [0]


def test_the_final_model_of_a_4_bit_run(toy, tmp_path):
    base = save_base(tmp_path, "bf16")
    run = toy(model=base, precision="bf16", learning_rate=RATE, max_steps=STEPS, load_in_4bit=True, **LORA)
    run.train()
    learned = Learned(base, run.path / f"checkpoint-{STEPS}", is_4_bit=True)
    learned.start = logprobs(learned.base.bfloat16().float())  # the run has multiplied by these weights
    ways = {"final/": load(run.path / "final"), "adapter/": as_grpo_loads(run.path / "adapter", torch.bfloat16)}
    assert_all_kept({name: learned.share_in_weights(lm) for name, lm in ways.items()})


def test_a_moving_reference_catches_up_with_small_changes(toy, tmp_path):
    base = save_base(tmp_path, "bf16")
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}
    run = toy(model=base, precision="bf16", learning_rate=4 * RATE, max_steps=STEPS, **sync)
    run.train()
    run.train("--resume", "--max_steps", STEPS + 7, "--learning_rate", 0)
    reference = load(base)
    reference.load_state_dict(run.tensors(STEPS + 7, ["reference"]))
    assert_all_kept({"reference": Learned(base, run.path / f"checkpoint-{STEPS}").share_in_weights(reference)})


def test_an_earlier_releases_final_is_written_anew_and_kept(toy, tmp_path):
    run = toy(max_steps=1)
    run.train()
    final = run.path / "final"
    for name in ("origin.json", "checksums.json"):
        (final / name).unlink()
    seal(final)
    for _ in range(2):
        run.train("--resume")
    assert (final / "origin.json").exists()
    assert [path.parent.name for path in run.path.glob("superseded-*/final")] == ["superseded-1"]


def save_working_weights(path, engines):
    weights = dict(engines[0].optimizer_state.working_weights(torch.device("cpu")))
    torch.save(weights, f"{path}-{engines[0].world.rank}.pt")


@pytest.mark.parametrize(
    ("precision", "stage", "offload", "threshold"),
    [("bf16", 1, False, 0), ("fp16", 2, True, 0), ("bf16", 3, False, 200), ("bf16", 3, True, 0)],
)
def test_every_rank_samples_from_the_very_weights_of_final(toy, tmp_path, precision, stage, offload, threshold):
    base = save_base(tmp_path, precision)
    run = toy(model=base, precision=precision, learning_rate=RATE, max_steps=2, lr_scheduler_type="constant")
    zero = {"stage": stage} | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
    layout = {"ranks": 2, "ds": {"zero_optimization": zero | {"stage3_param_persistence_threshold": threshold}}}
    longer = toy("longer", **run.settings | {"output_dir": str(tmp_path / "longer"), "max_steps": 3})
    recording = partial(faults.before_step, 3, partial(save_working_weights, tmp_path / "weights"))
    longer.train(faults=[recording], **layout)
    run.train(**layout)
    for rank in (0, 1):
        assert_identical(
            torch.load(tmp_path / f"weights-{rank}.pt"), dict(load(run.path / "final", "auto").state_dict())
        )


@pytest.mark.parametrize(("precision", "settings"), [("bf16", LORA), ("fp16", LORA), ("bf16", {})], ids=str)
def test_the_copy_that_vllm_samples_from(toy, tmp_path, precision, settings):
    base = save_base(tmp_path, precision)
    run = toy(model=base, precision=precision, learning_rate=RATE, max_steps=STEPS + 1, save_steps=STEPS, **settings)
    with StandIn(base, precision) as server:
        run.train(*server.flags)
        copied = server.worker.lm
    assert_all_kept({"vLLM": Learned(base, run.path / f"checkpoint-{STEPS}").share_in_weights(copied)})


def script(base, folder, precision, kind):
    settings = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6, precision: True}
    settings |= LORA if kind == "lora_rank" else {}
    config = grpo.GRPOConfig(str(folder / "run"), learning_rate=RATE, max_steps=STEPS, **settings)
    peft_config = LoraConfig(r=16, lora_alpha=256, target_modules="all-linear") if kind == "peft_config" else None
    model = load(base, DTYPES[precision])
    trainer = grpo.GRPOTrainer(model, letters, config, toy_rows(), None, make_tokenizer(), peft_config=peft_config)
    trainer.train()
    trainer.save_model(folder / "saved")
    learned = Learned(base, Path(config.output_dir) / f"checkpoint-{STEPS}")
    if peft_config is None:
        ways = {"trainer.model": trainer.model, "save_model": load(folder / "saved", "auto")}
        return assert_all_kept({name: learned.share_in_weights(lm) for name, lm in ways.items()})
    with trainer.model.disable_adapter():
        start = logprobs(trainer.model)
    shares = {"trainer.model": learned.share_in(logprobs(trainer.model) - start)}
    shares["save_model"] = learned.share_in_weights(PeftModel.from_pretrained(load(base), folder / "saved"))
    shares["merge_and_unload"] = learned.share_in_weights(trainer.model.merge_and_unload())
    assert_all_kept(shares)


@pytest.mark.parametrize(
    ("precision", "kind"), [("bf16", "peft_config"), ("fp16", "peft_config"), ("bf16", "lora_rank"), ("bf16", "full")]
)
def test_a_scripts_model(tmp_path, precision, kind):
    Ranks(partial(script, save_base(tmp_path, precision), tmp_path, precision, kind), tmp_path).wait()

"""The memory plan, for models and cards that the tests cannot have. `benchmark.py memory` measures its accuracy."""

import json
import re
import shlex
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig

from bin.benchmarks.step import RANDOM_MODELS
from grpo import cli
from grpo.commands.check import check
from grpo.config.recipe import Config
from grpo.engine.layout import Layout
from grpo.errors import InputError
from grpo.memory.advice import with_choices
from grpo.memory.card import parse_card
from grpo.memory.estimate import Estimate
from grpo.memory.model_size import model_size
from grpo.memory.target import Target
from grpo.memory.workload import Workload
from grpo.model.loading import open_model
from grpo.runtime.world import World
from grpo.selftest.random_model import qwen2_shape
from tests.support import faults
from tests.support.families import MATRIX, make_family
from tests.support.launch import ROOT, grpo
from tests.support.tiny import make_lm, make_sample, make_tokenizer, save_model, wrap, write_rows

SHAPES = {
    "3B": {"model_type": "qwen2", "tie_word_embeddings": True} | qwen2_shape(*RANDOM_MODELS["qwen2.5-3b"]),
    "4B": qwen2_shape(2560, 9728, 36, 32, 151936)
    | {"model_type": "qwen3", "num_key_value_heads": 8, "tie_word_embeddings": True},
    "8B": qwen2_shape(4096, 12288, 36, 32, 151936) | {"model_type": "qwen3", "num_key_value_heads": 8},
    "32B": qwen2_shape(5120, 27648, 64, 40, 152064) | {"model_type": "qwen2", "num_key_value_heads": 8},
    "30B-A3B": qwen2_shape(2048, 6144, 48, 32, 151936) | {
        "model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    },
}  # fmt: skip


def without_weights(folder, name, **changes):
    AutoConfig.for_model(**SHAPES[name] | changes).save_pretrained(folder / name)
    make_tokenizer().save_pretrained(folder / name)
    return str(folder / name)


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs `grpo check` on a model's config and on prompts of about 200 tokens, and returns what it prints."""
    row = {"prompt": "ab " * 60, "answer": "#### 1"}
    data = write_rows(tmp_path / "rows.jsonl", [row | {"prompt": f"{row['prompt']}{n}"} for n in range(99)])
    common = {"data": data, "rewards": "final_number", "output_dir": tmp_path / "run", "prepare": "null"}

    def run(name, gigabytes, ranks, *flags, **settings):
        argv = [word for key, value in (common | settings).items() for word in (f"--{key}", str(value))]
        parsed = cli.parse(["train", "--model", without_weights(tmp_path, name), *argv, *flags])[1]
        check(cli.training_arguments(parsed), World(torch.device("cpu")), ranks, parse_card(str(gigabytes)))
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def plan_3b(plan):
    def run(ds, gigabytes, *flags, **settings):
        recipe = {"config": "lyrics-qwen2.5-3b.yaml", "metrics": "final_number", "eval_fraction": 0}
        return plan("3B", gigabytes, 2, *flags, ds=ds, **recipe | settings)

    return run


def peak_of(output):
    return float(re.search(r"Estimated peak memory for each device: ([\d.]+) GB", output)[1])


def host_of(output):
    return float(found[1]) if (found := re.search(r"host memory by each rank: ([\d.]+) GB", output)) else 0


def cheapest_of(output):
    return shlex.split(re.search(r"cheapest settings that fit are: (.*?) \(", output)[1])


def compare_the_estimate_with_the_engine(config, engines):
    """Counts the tensors that the policy's and the reference's engines hold between two steps."""
    policy, reference = engines
    layout, target = Layout(policy._engine.config, []), Target(torch.device("cpu"), 2, 0, 0)
    size = model_size(open_model(config.model), config, target)
    estimate = Estimate(config, size, layout, target, Workload(9, 9)).states

    def weight_bytes(engine):
        return sum(getattr(weight, "ds_tensor", weight).nbytes for weight in engine.model.parameters())

    zero = policy._engine.optimizer
    masters = zero.fp32_partitioned_groups_flat if layout.stage == 3 else zero.single_partition_of_fp32_groups
    moments = [zero.optimizer.state[master][key] for master in masters for key in ("exp_avg", "exp_avg_sq")]
    held = {
        "weights": weight_bytes(policy),
        "reference": weight_bytes(reference),
        "master weights and AdamW": sum(tensor.nbytes for tensor in [*masters, *moments]),
    }
    assert {name: estimate[name] for name in held} == pytest.approx(held, rel=0.01)
    print("compared")


@pytest.mark.launches
@pytest.mark.parametrize(("stage", "precision"), [(2, "bf16"), (3, "fp32")])
def test_the_estimated_states_are_what_the_engines_hold(toy, stage, precision):
    run = toy(precision=precision, max_steps=2)
    compare = partial(compare_the_estimate_with_the_engine, Config(**run.settings))
    assert "compared" in run.train(stage=stage, ranks=2, faults=[partial(faults.before_step, 2, compare)]).out


@pytest.mark.parametrize("model_type", MATRIX)
@pytest.mark.slow
def test_a_model_with_adapters_is_traced_too(tmp_path, model_type):
    config = Config(model="m", data="d", max_prompt_length=512, precision="bf16", lora_rank=2)
    files = open_model(save_model(tmp_path, make_family(model_type)))
    assert model_size(files, config, Target.of_cards(1, 80)).activations.is_packed, "a failed trace is a rough guess"


@pytest.mark.parametrize("model_type", MATRIX)
def test_the_traced_activations_are_what_a_real_pass_saves(tmp_path, model_type):
    files = open_model(save_model(tmp_path, make_family(model_type)))
    config, target = (
        Config(model="m", data="d", max_prompt_length=512, precision="fp32"),
        Target(torch.device("cpu"), 1, 0, 0),
    )
    traced = model_size(files, config, target).activations
    model, saved = wrap(make_family(model_type)), {}
    model.uses_flash, weights = True, {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        model([make_sample((5,) * 511, (6, 7))], 1.0)
    real = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert traced.is_packed and 0.75 < sum(block.of(512) for block in traced.blocks) / real < 1.25


def test_eager_attention_on_the_padded_path_is_counted_by_its_pairs(tmp_path):
    config, target = (
        Config(model="m", data="d", max_prompt_length=512, precision="fp32"),
        Target(torch.device("cpu"), 1, 0, 0),
    )
    blocks = model_size(open_model(save_model(tmp_path, lm := make_lm("alibi"))), config, target).activations.blocks
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.update({own.data_ptr(): own}), lambda _: None):
        lm(torch.zeros(1, 1024, dtype=torch.long))
    real = sum(tensor.nbytes for tensor in saved.values())
    assert 0.9 < sum(block.of(1024, 1024) for block in blocks) / real < 1.25


@pytest.mark.slow
def test_weights_that_one_rank_offloads_are_gathered_to_sample(plan_3b, plan, tmp_path):
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3} | offload}))
    assert peak_of(plan("8B", 16, 1, ds=tmp_path / "ds.json", config="lyrics-qwen2.5-3b.yaml", metrics="final_number",
        eval_fraction=0)) > 2 * 8.19  # fmt: skip


@pytest.mark.slow
def test_advice_has_4_bits_and_nothing_that_would_be_refused(plan_3b):
    assert "--load_in_4bit" in cheapest_of(plan_3b("ds_config.json", 7, lora_rank=16))
    assert not re.search("--lora_rank|--beta", plan_3b("ds_config.json", 12, sync_ref_model=True))


@pytest.mark.slow
def test_the_adapters_of_experts_are_counted(tmp_path):
    files = open_model(without_weights(tmp_path, "30B-A3B"), needs_weights=False)
    size = model_size(
        files,
        Config(model="m", data="d", max_prompt_length=512, precision="bf16", lora_rank=32),
        Target.of_cards(8, 80),
    )
    assert sum(size.trained) == pytest.approx(1.99e9, rel=0.01), "peft gives the fused gate_up_proj twice the rank"
    assert size.activations.blocks[1].fixed > 2 * 128 * 3 * 2048 * 768, "peft saves the experts that it has added to"


@pytest.mark.slow
def test_the_longest_sequence_counts_and_turns_checkpointing_on(plan):
    def run(length, **settings):
        return plan("8B", 80, 8, config="reasoning-8b.yaml", dataset_test_split="null", max_completion_length=length,
            dataset_config="null", dataset_prompt_column="prompt", micro_batch_tokens=1024, sampler_cache_tokens=1024,
            **settings)  # fmt: skip

    short, long, forced = run(256), run(16384), run(16384, gradient_checkpointing=False)
    assert "gradient checkpointing" not in short and "gradient checkpointing" in long and "will not fit" not in long
    assert peak_of(forced) > 130 > 80 > peak_of(long) and "micro_batch_tokens" not in forced
    assert cheapest_of(forced) == ["--gradient_checkpointing", "true"]


@pytest.mark.slow
def test_the_32b_recipe_fits_16_cards_with_a_server_that_is_not_up(plan):
    rows = {"dataset_test_split": "null", "dataset_config": "null", "dataset_prompt_column": "prompt"}
    run = partial(plan, "32B", 80, 16, config="reasoning-32b.yaml", ds="ds_zero3.json", **rows)
    output = run()
    assert "up to 4 steps ahead" in output and "Warning" not in output and 40 < peak_of(output) < 72
    assert peak_of(run(precision="fp16")) == peak_of(output), "the built-in sampler could not take over"
    assert peak_of(run(use_vllm=False, max_staleness=0)) > 100


@pytest.mark.launches
def test_the_8b_recipe_fits_8_cards_and_needs_no_weights(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}+1", "answer": "#### 1"} for n in range(99)])
    command = ["check", "--config", "reasoning-8b.yaml", "--model", without_weights(tmp_path, "8B"), "--data", data]
    command += ["--dataset_config", "null", "--dataset_test_split", "null", "--ds", "ds_zero2.json", "--ranks", 8]
    output = grpo(tmp_path, *command, "--device_memory", 80).read("*")
    assert "bf16, ZeRO stage 2, 8 rank(s) on cuda" in output and "Warning" not in output and 40 < peak_of(output) < 80
    assert "--device_memory" in grpo(tmp_path, *command, code=2).err
    assert "GB of one card" in grpo(tmp_path, *command, "--device_memory", 81920, code=2).err


@pytest.mark.slow
def test_the_3b_page_is_up_to_date_with_the_estimate(plan_3b):
    """It says nothing of whether the estimate is right."""
    page = (ROOT / "docs" / "lyric-task.md").read_text(encoding="utf-8")
    rows = re.findall(r"^- 2 x (\d+) GB: `(\S+)` takes (\d+) GB on each GPU, and (\d+) GB of host", page, re.M)
    assert {"16", "24", "32", "80"} <= {row[0] for row in rows} and "--num_gpus" not in page
    outputs = [plan_3b(ds, int(card)) for card, ds, *_ in rows]
    assert [(round(peak_of(out)), round(2 * host_of(out))) for out in outputs] == [
        (int(a), int(b)) for *_, a, b in rows
    ]
    assert not any("will not fit" in output for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize(("ds", "gigabytes"), [("ds_zero3_fp16.json", 32), ("ds_config.json", 12)])
def test_the_advised_settings_fit_and_each_is_needed(plan_3b, ds, gigabytes):
    flags = cheapest_of(plan_3b(ds, gigabytes))
    assert "will not fit" not in plan_3b(ds, gigabytes, *flags)
    for index in range(0, len(flags), 2):
        assert "will not fit" in plan_3b(ds, gigabytes, *flags[:index], *flags[index + 2 :])
    assert ("--lora_rank" in flags) == (gigabytes == 12), "settings that keep the result come first"


@pytest.mark.slow
def test_the_mildest_budget_that_fits_is_advised_or_that_nothing_fits(plan_3b):
    run = partial(plan_3b, "ds_zero2.json", 80, gradient_checkpointing=False)
    advised = int(re.search(r"--micro_batch_tokens (\d+)", run(micro_batch_tokens=2**15))[1])
    assert peak_of(run(micro_batch_tokens=advised)) <= 0.95 * 80 < peak_of(run(micro_batch_tokens=2 * advised))
    assert "No settings make it fit" in plan_3b("ds_zero2.json", 4)


@pytest.mark.slow
def test_offload_takes_the_gradients_off_the_device_and_pins_powers_of_two(plan_3b, monkeypatch, tmp_path):
    unpinned = tmp_path / "ds.json"
    unpinned.write_text(
        '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": false}}}'
    )
    assert 2 * host_of(plan_3b(unpinned, 24)) == pytest.approx(20 * 3.086, abs=0.2)
    cards = Target.of_cards
    monkeypatch.setattr(Target, "of_cards", lambda *size: replace(cards(*size), host_ranks=2, free_host_bytes=64e9))
    output = plan_3b("ds_zero2_offload.json", 24)
    assert "gradients" not in output and re.search(r"host memory: offload needs about 7[678]\.\d GB", output)


@pytest.mark.slow
def test_a_colocated_vllm_is_counted_and_frees_the_update_when_it_sleeps(plan_3b):
    run = partial(plan_3b, "ds_zero2.json", 80, "--use_vllm", micro_batch_tokens=16384)
    with_server = peak_of(run(vllm_mode="server"))
    assert peak_of(run()) == pytest.approx(with_server + 24, abs=0.11)
    assert with_server < peak_of(run(vllm_enable_sleep_mode=True)) < with_server + 20
    assert "gives it 4.0 GB, and it needs 6.8 GB" in run(vllm_gpu_memory_utilization=0.05)


@pytest.mark.parametrize(("text", "gigabytes"), [("24", 24), ("24GB", 24), ("7.5 gb", 7.5), ("80GiB", 85.9)])
def test_a_cards_size_may_have_its_unit(text, gigabytes):
    assert parse_card(text).gigabytes == pytest.approx(gigabytes, abs=0.01)


@pytest.mark.parametrize("text", ["", "0", "24MB", "A100", "nan", "-8"])
def test_any_other_card_is_refused(text):
    with pytest.raises(InputError, match="such as 80 or 24GB, or T4"):
        parse_card(text)


@pytest.mark.slow
def test_a_t4_has_no_bf16_and_needs_more_without_flash_attention(plan):
    settings = {"lora_rank": 16, "max_completion_length": 8192, "sampler_cache_tokens": 1, "micro_batch_tokens": 1}
    run = partial(plan, "3B", ranks=1, gradient_checkpointing=True, sampler_merges_adapter=False, **settings)
    on_t4 = run("t4")
    assert "Engine: fp16" in on_t4 and "15.8 GB on each card" in on_t4 and "Engine: bf16" in run(15.8)
    assert peak_of(on_t4) > peak_of(run(15.8, precision="fp16"))


def at_once(output):
    return tuple(map(int, re.search(r"Each rank samples (\d+) of its (\d+) completions at once", output).groups()))


@pytest.mark.slow
def test_a_gpus_cache_takes_what_fits(plan):
    output = plan("8B", "24GB", 1, lora_rank=16, max_completion_length=2048)
    tokens = int(re.search(r"KV cache of up to (\d+)", output)[1])
    assert 20_000 < tokens < 32_768 and 21 < peak_of(output) < 0.95 * 24
    assert at_once(output) == (pytest.approx(tokens / 2048, abs=1.2), 64)


@pytest.mark.slow
def test_a_job_that_would_crawl_is_told_what_helps(plan):
    run = partial(plan, "3B", 80, 1, max_completion_length=4096)
    assert "will crawl" not in run()
    assert "holds 1 of a rank's 64 completions" in run(sampler_cache_tokens=5000)
    advised = re.search(r"that help are: --sampler_cache_tokens (\d+) \(", run(sampler_cache_tokens=5000))[1]
    assert f"KV cache of up to {advised}." in run()
    cramped = partial(plan, "8B", 24, 1, lora_rank=16, max_completion_length=4096)
    flags = shlex.split(re.search(r"crawl: .* settings that help are: (.*?) \(", cramped())[1])
    assert not re.search("will crawl|will not fit", cramped(*flags))


@pytest.mark.slow
def test_advice_gives_each_remedys_cost(plan_3b):
    output = plan_3b("ds_config.json", 24)
    assert re.search(r"--lora_rank 16 \([\d.]+ GB; only adapters train", output)
    host = re.search(r"--ds ds_zero2_offload.json \(.* each rank takes (\d+) GB of host memory", output)[1]
    assert int(host) == round(host_of(plan_3b("ds_zero2_offload.json", 24)))


@pytest.mark.slow
def test_auto_recomputes_only_as_many_blocks_as_memory_demands(plan):
    def recomputed(gigabytes, **settings):
        output = plan("8B", gigabytes, 1, lora_rank=16, max_completion_length=8192, micro_batch_tokens=8192, **settings)
        assert "will not fit" not in output and "gradient checkpointing" in output, output
        return int(found[1]) if (found := re.search(r"checkpointing in (\d+) of 36 blocks", output)) else 36

    assert recomputed(80) < recomputed(48) < recomputed(28) == 36
    assert recomputed(80, gradient_checkpointing=True) == 36 and recomputed(80, gradient_checkpointing=0.5) == 18


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "length", "merges"),
    [
        ("3B", Target(torch.device("cpu"), 1, 64e9, 64e9), 64, False),
        ("3B", Target(torch.device("cpu"), 1, 64e9, 64e9), 4096, True),
        ("8B", Target.of_cards(1, 24), 2048, True),
        ("8B", Target.of_cards(1, 24), 64, False),
        ("8B", replace(Target.of_cards(1, 24), free_host_bytes=12e9), 2048, False),
        ("30B-A3B", Target.of_cards(1, 141), 64, True),
    ],
)
def test_auto_merges_an_adapter_if_that_is_faster_and_fits(tmp_path, name, target, length, merges):
    settings = {"precision": "bf16", "lora_rank": 16, "max_prompt_length": 512, "max_completion_length": length}
    config = Config(model="m", data="d", **settings)
    size = model_size(open_model(without_weights(tmp_path, name), needs_weights=False), config, target)
    layout = Layout({"zero_optimization": {"stage": 1}}, [])
    chosen = with_choices(Estimate(config, size, layout, target, Workload(200, 200)))
    assert chosen.config.sampler_merges_adapter == merges and chosen.peak < target.free_bytes

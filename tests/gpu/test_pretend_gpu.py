"""The code that only a GPU takes, on a pretend one. Each test runs in processes of its own."""

import inspect
import json
import random
import re
from dataclasses import replace
from functools import partial, wraps
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from grpo.commands import selftest
from grpo.data.split import shuffled
from grpo.fast_paths.choose import LACKS_FLA
from grpo.learner import Learner
from grpo.model.adapters import lora
from grpo.model.loading import cast_weights, open_model
from grpo.model.packed import pack_attention
from grpo.sampling.builtin import layers, triton_kernels
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.selftest import paths, random_model, runs
from grpo.types import TRAINING_STREAM, Completion, Request, SamplingParams
from tests.model.test_log_probs import random_samples
from tests.sampling.test_sampler import WAYS_TO_DRAW, generate, make_requests, token_ids
from tests.support import faults, pretend_gpu
from tests.support.families import HYBRIDS, make_family
from tests.support.launch import ALONE, Ranks, assert_identical, grpo
from tests.support.tiny import FAMILIES, choose_paths, make_lm, save_model, wrap, write_rows

# Qwen2.5-3B's layers and heads. The count of operations does not depend on the widths.
DEEP = {"num_hidden_layers": 36, "num_attention_heads": 16, "head_dim": 2, "initializer_range": 0.02}


def on_gpu(gpu, lm, dtype=torch.float32):
    model = wrap(lm)
    cast_weights(model, dtype, gpu.device)
    return model


@pytest.mark.launches
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ({"stage": 3}, {"gradient_checkpointing": True, "warm_start_steps": 1, "eval_fraction": 0.3}),
        ({"stage": 1}, {"num_iterations": 2, "top_p": 0.9}),
        ({"stage": 2, "offload": True}, {"lora_rank": 4, "top_k": 5}),
    ],
)
def test_the_whole_trainer_on_two_ranks_gives_the_cpus_result(toy, layout, settings):
    cpu, gpu = (toy(name, max_steps=2, **settings) for name in ("cpu", "gpu"))
    cpu.train(ranks=2, **layout)
    output = gpu.train(ranks=2, faults=[pretend_gpu.install], **layout).out
    assert "2 rank(s) on gpu" in output and "slower" not in output and "not deterministic" not in output
    assert gpu.log("samples") == cpu.log("samples")
    assert gpu.column("grad_norm") == pytest.approx(cpu.column("grad_norm"), rel=1e-3)
    torch.testing.assert_close(gpu.tensors(2, ["optimizer"]), cpu.tensors(2, ["optimizer"]), atol=1e-5, rtol=1e-3)


def compare_every_family():
    pack_attention.GPU_TILE_TOKENS, pack_attention.GPU_MASK_PAIRS = 16, 1500
    requests, samples, cpu_models = make_requests(max_tokens=12), random_samples(0), {}
    for family in FAMILIES:
        cpu_models[family] = wrap(make_lm(family))
    gpu = pretend_gpu.install()
    for family, cpu_model in cpu_models.items():
        model = on_gpu(gpu, make_lm(family))
        settings, fallbacks = choose_paths(model)
        if family == "longrope":  # the checks would pass this tiny model's original length, as with no real one
            settings = SamplerSettings(paged=True, cuda_graphs=True)
        assert settings.cuda_graphs == FAMILIES[family][2], (family, fallbacks)
        assert token_ids(generate(model, requests, settings)) == token_ids(generate(cpu_model, requests)), family
        for batch in model.split(samples, 1000):
            torch.testing.assert_close(model(batch, 0.7)[0].cpu(), cpu_model(batch, 0.7)[0], atol=1e-4, rtol=0)


@pytest.mark.launches
def test_every_family_gives_the_cpus_tokens_and_log_probs(tmp_path):
    Ranks(compare_every_family, tmp_path).wait(timeout=240)


def compare_todays_families():
    pack_attention.GPU_TILE_TOKENS, pack_attention.GPU_MASK_PAIRS = 16, 1500
    requests, samples = make_requests(max_tokens=12), random_samples(0)
    cpu_models = {model_type: wrap(make_family(model_type)) for model_type in [*HYBRIDS, "gpt_oss", "gemma4"]}
    lms = {model_type: make_family(model_type) for model_type in cpu_models}
    gpu = pretend_gpu.install()
    for model_type, cpu_model in cpu_models.items():
        model = on_gpu(gpu, lms[model_type])
        settings, fallbacks = choose_paths(model)
        assert settings.cuda_graphs and fallbacks == [LACKS_FLA] * (model_type == "qwen3_5"), (model_type, fallbacks)
        assert token_ids(generate(model, requests, settings)) == token_ids(generate(cpu_model, requests)), model_type
        torch.testing.assert_close(model(samples, 0.7)[0].cpu(), cpu_model(samples, 0.7)[0], atol=1e-4, rtol=0)


@pytest.mark.launches
def test_recurrences_sinks_and_shared_keys_give_the_cpus_tokens_and_log_probs(tmp_path):
    Ranks(compare_todays_families, tmp_path).wait(timeout=240)


def count_calls_for_a_token(make):
    gpu = pretend_gpu.install()
    model = on_gpu(gpu, make(), torch.bfloat16)
    chosen, fallbacks = choose_paths(model)
    assert fallbacks in ([], [LACKS_FLA])
    counts = {}
    for cuda_graphs in (False, True):
        totals = []
        for tokens in (8, 16):
            gpu.calls.clear()
            requests, settings = make_requests(max_tokens=tokens), replace(chosen, cuda_graphs=cuda_graphs)
            generate(model, requests, settings, stop_ids=(), top_k=50, top_p=0.9)
            totals.append(gpu.calls.copy())
        counts[cuda_graphs] = totals[1] - totals[0]
    print(json.dumps([{name: count / 8 for name, count in calls.items()} for calls in counts.values()]))


@pytest.mark.launches
def test_the_calls_for_one_token_at_36_layers(tmp_path):
    plain, captured = json.loads(
        Ranks(partial(count_calls_for_a_token, partial(make_lm, "qwen2", **DEEP)), tmp_path).wait().out
    )
    print(f"A token takes {sum(plain.values())} calls, and {sum(captured.values())} with graphs.", plain)
    assert plain["decode_attention"] == 36 and sum(plain.values()) <= 1500
    assert captured["replay"] == 1 and sum(captured.values()) <= 20


@pytest.mark.launches
@pytest.mark.parametrize("model_type", [*HYBRIDS, "gpt_oss"])
def test_a_hybrids_token_step_is_one_graph(tmp_path, model_type):
    count = partial(count_calls_for_a_token, partial(make_family, model_type))
    plain, captured = json.loads(Ranks(count, tmp_path).wait().out)
    assert captured["replay"] == 1 and sum(captured.values()) <= 20 < sum(plain.values())


def compare_ways_to_draw():
    cpu_model, gpu = wrap(make_lm()), pretend_gpu.install()
    model, requests = on_gpu(gpu, make_lm()), make_requests()
    settings = choose_paths(model, cache_tokens=300)[0]
    for params in WAYS_TO_DRAW:
        gpu.calls.clear()
        drawn = token_ids(generate(model, requests, settings, **params))
        assert drawn == token_ids(generate(cpu_model, requests, **params)) and gpu.calls["replay"] > 20


@pytest.mark.launches
def test_graphs_sample_the_same_tokens_while_sequences_come_and_go(tmp_path):
    Ranks(compare_ways_to_draw, tmp_path).wait()


def report_replays():
    """After each call of the sampler, prints how many graphs it replayed."""
    gpu, real_generate = pretend_gpu.install(), BuiltinSampler.generate

    def counting(*args):
        gpu.calls.clear()
        completions = real_generate(*args)
        print("replays", gpu.calls["replay"])
        return completions

    BuiltinSampler.generate = counting


@pytest.mark.launches
def test_graphs_stay_right_after_zero_3_gathers_anew_and_after_an_upcast(toy, tmp_path):
    """The third step's prompt overflows, after two steps have run with graphs."""
    model = save_model(tmp_path / "model", faults.lm_that_overflows_on_one_token())
    prompts = dict(zip(shuffled(3, 0, TRAINING_STREAM, 0), ["cd", "ef", "a<|im_end|>b"], strict=True))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompts[index]} for index in range(3)])
    settings = {"model": model, "data": data, "precision": "fp16", "prompts_per_step": 1, "learning_rate": 0.01}
    plain, captured = toy("plain", cuda_graphs=False, **settings), toy("captured", **settings)
    outputs = [run.train(stage=3, ranks=2, faults=[report_replays]).out for run in (plain, captured)]
    replays = [[int(line[8:]) for line in output.splitlines() if line.startswith("replays")] for output in outputs]
    assert not any(replays[0]) and all(replays[1]) and len(replays[1]) >= 3
    assert captured.column("widened_blocks") == [0, 0, 1]
    assert captured.log("samples") == plain.log("samples") and captured.log() == plain.log()
    assert_identical(captured.tensors(3), plain.tensors(3))


def report_captures():
    """After each call of the sampler, prints how many graphs it captured."""
    gpu = pretend_gpu.install()
    captures, capture, real_generate = [], torch.cuda.graph, BuiltinSampler.generate
    torch.cuda.graph = lambda *args, **options: captures.append(1) or capture(*args, **options)

    def counting(*args):
        captures.clear()
        completions = real_generate(*args)
        print("captures", len(captures))
        return completions

    BuiltinSampler.generate = counting
    return gpu


@pytest.mark.launches
@pytest.mark.parametrize(
    ("model_type", "settings", "layout"),
    [
        ("llama", {}, {}),
        ("qwen3_5_moe", {"lora_rank": 2}, {}),
        ("llama", {}, {"stage": 3, "ranks": 2}),
        ("llama", {"lora_rank": 2, "sampler_merges_adapter": True}, {"stage": 3}),
        ("qwen3_5", {"lora_rank": 2, "sampler_merges_adapter": True}, {"stage": 3, "ranks": 2}),
    ],
)
def test_graphs_last_from_step_to_step_and_see_the_new_weights(toy, tmp_path, model_type, settings, layout):
    settings |= {"model": save_model(tmp_path / "model", make_family(model_type)), "learning_rate": 0.01}
    plain, captured = (toy(str(graphs), prompts_per_step=2, cuda_graphs=graphs, **settings) for graphs in (False, True))
    plain.train(faults=[pretend_gpu.install], **layout)
    captures = re.findall(r"captures (\d+)", captured.train(faults=[report_captures], **layout).out)
    assert captures == ["1", "0", "0"]
    assert captured.log("samples") == plain.log("samples") and max(captured.column("sampler_gap")) < 1e-4
    on_cpu = toy("cpu", prompts_per_step=2, **settings)
    on_cpu.train(**layout)
    assert captured.log("samples") == on_cpu.log("samples")


def merge_three_times():
    gpu = pretend_gpu.install()
    model = wrap(make_lm(num_hidden_layers=48))
    settings = lora.target_settings(model, []) | {"r": 2, "init_lora_weights": False}
    lora.add_adapters(model, settings, 0, with_reference=False)
    cast_weights(model, torch.bfloat16, gpu.device)
    before = {name: weight.cpu() for name, weight in model.named_parameters()}
    sampler = BuiltinSampler(model, choose_paths(model, cuda_graphs=False, merges_adapter=True)[0])
    adapted = sum(weight.nbytes for weight in lora.adapted_weights(model).values())
    for step in range(3):
        live = pretend_gpu.Memory.live
        with sampler.sync_weights(step):
            assert pretend_gpu.Memory.live - live < adapted / 10
            gpu.calls.clear()
            sampler.generate([Request((5,), 8, (0,))], SamplingParams(()))
            assert gpu.calls["mm"] < 48 * (7 + 8 * 4 + 1), "a decode step has four matmuls in each block"
        assert_identical({name: weight.cpu() for name, weight in model.named_parameters()}, before)


@pytest.mark.launches
def test_a_merged_adapter_joins_its_projections_with_no_second_copy_on_the_device(tmp_path):
    Ranks(merge_three_times, tmp_path).wait()


def sample_batches_of_two_sizes():
    model = on_gpu(report_captures(), make_lm())
    sampler = BuiltinSampler(model, choose_paths(model)[0])
    print("begins")
    for count in (12, 5, 12, 5):
        sampler.generate([Request((5, 6 + index), 6, (0, index)) for index in range(count)], SamplingParams(()))


@pytest.mark.launches
def test_graphs_outlast_the_smaller_batches_of_dynamic_sampling(tmp_path):
    output = Ranks(sample_batches_of_two_sizes, tmp_path).wait().out.partition("begins")[2]
    assert re.findall(r"captures (\d+)", output) == ["1", "1", "0", "0"]


def without_a_c_compiler():
    def launch(*_):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    pretend_gpu.install()
    triton_kernels.launch = launch


@pytest.mark.launches
def test_without_a_c_compiler_the_sampler_takes_tiles_and_says_so(toy):
    run = toy(max_steps=2)
    [line] = [line for line in run.train(faults=[without_a_c_compiler]).out.splitlines() if "slower" in line]
    assert "copies its KV cache" in line and "C compiler" in line and max(run.column("sampler_gap")) < 1e-5


def count_an_experts_copies():
    config = make_family("qwen3_moe").config
    config.moe_intermediate_size = 512
    gpu = pretend_gpu.install()
    model = on_gpu(gpu, AutoModelForCausalLM.from_config(config))
    settings, weights = choose_paths(model, cuda_graphs=False)[0], model.lm.model.layers[0].mlp.experts.gate_up_proj
    gpu.calls.clear()
    pretend_gpu.Memory.peak = before = pretend_gpu.Memory.live
    generate(model, [Request((5,), 2, (seed,)) for seed in range(64)], settings)
    assert gpu.calls["bmm"] and pretend_gpu.Memory.peak - before < 64 * weights[0].nbytes / 2


@pytest.mark.launches
def test_a_decode_step_copies_no_expert_for_each_row(tmp_path):
    Ranks(count_an_experts_copies, tmp_path).wait()


def random_completions(_sampler, requests, _params):
    rng = random.Random(0)
    lengths = [rng.randint(50, request.max_tokens) for request in requests]
    return [Completion(tuple(rng.choices(range(4, 40), k=n)), (0.0,) * n, "length", 0) for n in lengths]


def report_learner_calls():
    gpu, step = pretend_gpu.install(), Learner.step

    def counting(*args):
        gpu.calls.clear()
        stats = step(*args)
        print("calls", json.dumps(gpu.calls))
        return stats

    Learner.step = counting
    # Random weights would take long to write 8 groups, and the learner does not mind who wrote them.
    BuiltinSampler.generate = random_completions


@pytest.mark.launches
@pytest.mark.parametrize(
    ("precision", "kernel", "per_layer"),
    [
        ("fp32", "_scaled_dot_product_flash_attention_for_cpu_backward", [1]),
        ("bf16", "_flash_attention_backward", [2, 3]),
    ],
)
def test_the_calls_for_the_reference_and_the_update_of_8_groups_of_8(toy, tmp_path, precision, kernel, per_layer):
    model = save_model(tmp_path / "model", make_lm("qwen2", **DEEP | {"num_attention_heads": 4, "head_dim": 8}))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "say " * 33 + f"{n} " * 20} for n in range(8)])
    run = toy(
        model=model, data=data, prompts_per_step=8, num_generations=8, max_prompt_length=200, max_completion_length=250,
        max_steps=1, micro_batch_tokens=16384, gradient_checkpointing=True, precision=precision,
    )  # fmt: skip
    output = run.start(stage=3, faults=[report_learner_calls]).wait(timeout=240).out
    calls = json.loads(output.partition("calls ")[2].partition("\n")[0])
    print(f"The reference and the update take {sum(calls.values())} calls.")
    assert run.column("completion_tokens")[0] > 8000
    assert calls[kernel] / 36 in per_layer and sum(calls.values()) <= 25_000


def break_graphs(how):
    def replay_nothing(_graph):
        pass

    def raise_in_capture(*_, **__):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    if faults.on_rank(0):
        return
    if how == "differs":
        pretend_gpu.Graph.replay = replay_nothing
    else:
        torch.cuda.graph = raise_in_capture


@pytest.mark.launches
@pytest.mark.parametrize(("how", "reason"), [("differs", "differ from|not finite"), ("raises", "capturing")])
def test_graphs_that_fail_on_one_rank_are_left_out_on_all_with_the_reason(toy, how, reason):
    """A graph that does nothing leaves its output as the memory was, which may hold NaN."""
    run = toy(max_steps=1)
    output = run.train(ranks=2, faults=[pretend_gpu.install, partial(break_graphs, how)]).out
    [line] = [line for line in output.splitlines() if "without CUDA graphs" in line]
    assert re.search(reason, line) and run.column("sampler_gap")[0] < 1e-5


def shrink_selftest():
    random_model.SHAPES["small"], paths.GPU_TOKENS, paths.GPU_LONG_TOKENS = random_model.SHAPES["tiny"], 4, 200
    random_model.SHAPES["many heads"] |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8}
    runs.free_bytes = lambda device: 1e8
    selftest.native_precisions = lambda device: ["bf16"]
    layers._compiled_block = lambda: layers.run_block  # the compiler does not know this device


@pytest.mark.launches
def test_selftest_on_two_ranks(tmp_path):
    output = grpo(tmp_path, "selftest", ranks=2, faults=[pretend_gpu.install, shrink_selftest]).out
    for check in (
        "sampler: cuda_graphs | bf16",
        "sampler: fused_layers | bf16",
        "sampler: joined_projections | bf16",
        "long log-probs: fused_update | bf16",
        "training: large cache | bf16",
        "training: replay | fp16",
        "long log-probs: tiles | bf16",
        "long log-probs: flash | bf16",
        "long sampler: paged | bf16",
        "long sampler: decode_kernel | bf16",
    ):
        assert f"| {check} | passed |" in output


def install_a_kernel_whose_backward_pass_raises():
    in_pytorch = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)

    def refuse(gradient):
        raise RuntimeError("this Triton gives wrong gradients on Hopper")

    @wraps(in_pytorch)
    def kernel(*args, **kwargs):
        output, state = in_pytorch(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(refuse)
        return output, state

    modeling_qwen3_5.torch_chunk_gated_delta_rule = kernel
    return pretend_gpu.install()


@pytest.mark.launches
def test_a_hybrid_whose_kernel_has_no_backward_pass_trains_in_plain_pytorch(toy, tmp_path):
    run = toy(model=save_model(tmp_path / "hybrid", make_family("qwen3_5")), max_steps=1)
    output = run.train(faults=[install_a_kernel_whose_backward_pass_raises]).out
    assert "more memory than planned: this Triton gives" in output and "padded" not in output
    assert run.column("applied") == [True] and run.column("grad_norm")[0] > 0


def check_a_hybrids_packs(folder):
    gpu = install_a_kernel_whose_backward_pass_raises()
    checks = paths._PathChecks(open_model(folder), "fp32", replace(ALONE, device=gpu.device))
    outcomes = {result.check: result.outcome for result in islice(checks.logprobs(), 3)}
    assert (outcomes["log-probs: recurrence_kernels"], outcomes["log-probs: packs"]) == ("skipped", "passed")


@pytest.mark.launches
def test_the_selftest_takes_plain_pytorch_in_its_place_too(tmp_path):
    Ranks(partial(check_a_hybrids_packs, save_model(tmp_path / "hybrid", make_family("qwen3_5"))), tmp_path).wait()

"""Recurrences, attention sinks and shared keys in packs, and what becomes of a model that packs cannot serve."""

import random
import sys
from functools import wraps

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.errors import InputError
from grpo.fast_paths.choose import PathChooser
from grpo.model import head
from grpo.model.language_model import LanguageModel
from grpo.model.packed import pack_attention, segments
from grpo.model.packed.packing import pack_sequences
from grpo.model.packed.recurrences import ShortConvolution
from grpo.model.pretrained import skeleton
from grpo.model.survey import survey
from grpo.runtime.world import World
from grpo.sampling.builtin.cache import bytes_per_token
from tests.model.test_log_probs import random_samples
from tests.support.families import HYBRIDS, MATRIX, make_family
from tests.support.tiny import COMMON, choose_paths, make_lm, make_sample, make_tokenizer, plain_logprobs, wrap


class RunningSum:
    """A recurrence whose output is the sum of a token's ancestors and itself."""

    def zero_state(self, inputs):
        return torch.zeros(())

    def scan(self, inputs, lengths, state):
        sums = state[:, None] + inputs[0].cumsum(1)
        return sums, sums[:, -1]


@pytest.mark.parametrize("seed", range(20))
def test_each_segment_starts_from_its_parents_state(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(segments, "MAX_SEGMENT_TOKENS", rng.choice([1, 3, 99]))
    monkeypatch.setattr(segments, "CHUNK_TOKENS", rng.choice([1, 64]))
    sequences = [tuple(rng.choices([1, 2, 7], [9, 1, 1], k=rng.randint(1, 14))) for _ in range(rng.randint(1, 9))]
    pack, states = pack_sequences(sequences), {}
    cuts = {rng.choice(path) for path in pack.paths}
    scan = segments.SegmentScan(segments.pack_segments(pack, cuts), torch.device("cpu"))
    sums = scan(RunningSum(), [torch.tensor(pack.token_ids).float()], states)
    for sequence, path in zip(sequences, pack.paths, strict=True):
        assert sums[path].tolist() == torch.tensor(sequence).cumsum(0).tolist()
    assert all(states[cut] == sums[cut] for cut in cuts)


@pytest.mark.parametrize("model_type", [*HYBRIDS, "gpt_oss", "gemma4"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_log_probs_and_gradients_equal_a_plain_forward_pass(monkeypatch, model_type, checkpointing):
    monkeypatch.setattr(pack_attention, "CPU_TILE_TOKENS", 16)
    model, oracle, samples = wrap(make_family(model_type)), make_family(model_type), random_samples(0)[::2]
    if checkpointing:
        monkeypatch.setattr(segments, "MAX_SEGMENT_TOKENS", 5)
        model.checkpoint_blocks()
    logprobs = model(samples, 0.7)[0]
    expected = torch.cat([plain_logprobs(oracle, list(s.prompt_ids), list(s.completion_ids), 0.7) for s in samples])
    assert model.packed
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    for values in (logprobs, expected):
        (values * torch.linspace(-1, 1, len(values))).mean().backward()
    gradients = [{name: w.grad for name, w in lm.named_parameters() if w.grad is not None} for lm in (model.lm, oracle)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


def test_a_groups_prompt_goes_through_a_recurrence_once(monkeypatch):
    model, shapes, scan = wrap(make_family("qwen3_5")), [], ShortConvolution.scan

    def recording(self, inputs, *args):
        shapes.append(tuple(inputs[0].shape[:2]))
        return scan(self, inputs, *args)

    monkeypatch.setattr(ShortConvolution, "scan", recording)
    model([make_sample((5,) * 100, (token,) * 11) for token in range(10, 18)], 1.0)
    assert shapes == [(1, 100), (8, 10)]


@pytest.mark.parametrize("model_type", [*HYBRIDS, "gpt_oss", "gemma4"])
def test_bf16_weights_pass_the_checks(model_type):
    model = wrap(make_family(model_type).bfloat16())
    settings, fallbacks = choose_paths(model)
    assert model.packed and settings.paged and not fallbacks
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_state_that_leaks_too_faintly_for_the_log_probs_turns_packs_off():
    lm = make_family("qwen3_5")
    lm.get_decoder().layers[0].linear_attn.register_forward_hook(lambda _, __, output: output + 1e-6 * output.cumsum(1))
    assert (model := wrap(lm)).packed
    assert "lets a sample see the one before it" in choose_paths(model)[1][0] and not model.packed


@pytest.mark.parametrize(
    ("model_type", "kv_widths", "state_elements"),
    [("qwen3_5", [32], 4 * 8 * 4 + 3 * 48), ("gemma4", [32, 64], 0), ("deepseek_v3", [80, 80], 0)],
)
def test_the_budget_counts_only_layers_that_have_keys_of_their_own(model_type, kv_widths, state_elements):
    lm = make_family(model_type)
    layers = survey(LanguageModel(lm))
    assert layers == (kv_widths, 4 * state_elements)
    assert survey(LanguageModel(skeleton("model", lm.config, trust_remote_code=False))).kv_widths == kv_widths
    assert bytes_per_token(layers, torch.bfloat16, gathers_keys=False) == 2 * sum(kv_widths)


def paths_for(lm):
    paths = PathChooser(LanguageModel(lm), make_tokenizer(), World(torch.device("cpu")))
    paths.on_host(max_length=128)
    return paths


def test_the_padded_path_holds_no_whole_logits(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    model, widths = paths_for(make_lm("alibi", vocab_size=1000)).model, set()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: widths.add(saved.shape[-1:]) or saved, lambda x: x):
        model(random_samples(0), 1.0)
    assert not model.packed and (32,) in widths and (1000,) not in widths


def test_an_output_layer_with_a_transform_of_its_own_keeps_whole_logits():
    paths = paths_for(AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", **COMMON, is_decoder=True)))
    assert not paths.model.chunks_head and "It holds whole logits" in paths.fallbacks()[1]


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(
        InputError, match="BertLMHeadModel does not run as a causal language model.* the tokens after it"
    ):
        choose_paths(wrap(AutoModelForCausalLM.from_config(AutoConfig.for_model("bert", **COMMON))))


def test_a_model_without_a_backward_pass_is_refused():
    lm = make_lm("alibi")
    lm.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: output.exp().mul_(0.1))
    with pytest.raises(InputError, match="BloomForCausalLM cannot be trained, since its backward pass fails"):
        choose_paths(wrap(lm))


def test_sparse_attention_takes_the_padded_path_though_a_short_input_is_dense():
    settings = MATRIX["deepseek_v3"].settings | {"index_topk": 64, "index_head_dim": 8, "index_n_heads": 2}
    paths = paths_for(AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v32", **settings)))
    assert not paths.model.packed


def test_the_hosts_check_keeps_clear_of_a_kernel_for_gpus(monkeypatch):
    source = sys.modules[type(lm := make_family("qwen3_5")).__module__]
    LanguageModel(make_family("qwen3_5"))  # it installs the delegates

    @wraps(source.torch_chunk_gated_delta_rule.args[1])
    def kernel(*args, **kwargs):
        raise RuntimeError("Pointer argument cannot be accessed from Triton")

    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", kernel)
    assert wrap(lm).packed

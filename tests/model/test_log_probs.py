import random
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from grpo.model import head
from grpo.model.architecture import LogitTransform
from grpo.model.packed import pack_attention
from grpo.model.packed.packing import logit_indices, pack_sequences, split_packed
from tests.support.tiny import FAMILIES, VOCABULARY, make_lm, make_sample, plain_logprobs, token_by_token_logprobs, wrap


def random_samples(seed, holes=False):
    """Prompts that share a start, repeat, and extend one another; completions from one token up."""
    rng = random.Random(seed)

    def ids(low, high):
        return tuple(rng.randrange(VOCABULARY) for _ in range(rng.randint(low, high)))

    def mask(length):
        kept = rng.sample(range(length), rng.randint(1, length)) if holes else range(length)
        return tuple(index in kept for index in range(length))

    common = ids(8, 8)
    prompts = [common, common + ids(1, 6), common + ids(1, 6), common[:3] + ids(1, 4), ids(1, 1)]
    pairs = [(prompt, ids(1, 1) if index == 0 else ids(1, 12)) for prompt in prompts for index in range(3)]
    pairs += [(prompt, completion[:3] + ids(0, 4)) for prompt, completion in pairs[1::3]]  # they begin alike
    return [make_sample(prompt, completion, mask(len(completion))) for prompt, completion in pairs]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("max_tokens", "checkpointing", "holes"),
    [(1, False, False), (40, True, False), (10_000, False, False), (60, False, True)],
)
def test_log_probs_and_gradients_equal_a_plain_forward_pass(family, max_tokens, checkpointing, holes, monkeypatch):
    monkeypatch.setattr(pack_attention, "CPU_TILE_TOKENS", 16)
    if max_tokens < 100:  # two tiles, or one, at a time
        monkeypatch.setattr(pack_attention, "CPU_MASK_PAIRS", 700)
    samples, oracle, model = random_samples(0, holes), make_lm(family), wrap(make_lm(family))
    assert model.packed == FAMILIES[family][2]
    if checkpointing:
        model.checkpoint_blocks()
    score = token_by_token_logprobs if family == "longrope" else plain_logprobs
    expected = [score(oracle, s.prompt_ids, s.completion_ids, 0.7)[torch.tensor(s.loss_mask)] for s in samples]
    torch.cat(expected).sin().mean().backward()
    for batch in model.split(samples, max_tokens):
        logprobs, _ = model(batch, 0.7)
        torch.testing.assert_close(logprobs, torch.cat([expected[samples.index(s)] for s in batch]), atol=1e-4, rtol=0)
        (logprobs.sin().sum() / sum(map(len, expected))).backward()
    for (name, weight), own in zip(oracle.named_parameters(), model.lm.parameters(), strict=True):
        torch.testing.assert_close(own.grad, weight.grad, atol=1e-5, rtol=1e-4, msg=name)


def test_learned_positions_do_not_depend_on_the_neighbours():
    model, short = wrap(make_lm("learned positions")), make_sample((5, 6), (7, 8))
    beside_a_longer_one = model([make_sample(tuple(range(9, 30)), (4,)), short], 1.0)[0][1:]
    torch.testing.assert_close(beside_a_longer_one, model([short], 1.0)[0], atol=1e-5, rtol=0)


def test_the_chunked_head_equals_a_whole_softmax_and_saves_no_logits(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 1000), torch.randn(40, 8, requires_grad=True)
    targets, saved = torch.tensor([0, 255, 256, 999] * 10), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        logprobs, entropy = head.head_forward(
            layer,
            hidden,
            partial(head.chunked_logprobs, head.Targets(torch.arange(40), targets, LogitTransform(1 / 0.7))),
        )
    whole = torch.distributions.Categorical(logits=layer(hidden) / 0.7)
    torch.testing.assert_close((logprobs, entropy), (whole.log_prob(targets), whole.entropy()))
    inputs = (hidden, layer.weight, layer.bias)
    gradients = [torch.autograd.grad(own.sin().sum(), inputs) for own in (logprobs, whole.log_prob(targets))]
    torch.testing.assert_close(*gradients)
    assert max(saved) == layer.weight.numel()


@pytest.mark.parametrize("seed", range(20))
def test_a_pack_holds_each_shared_token_once_and_batches_keep_their_budget(seed):
    samples = random_samples(seed)
    trie_nodes = {sample.input_ids[: end + 1] for sample in samples for end in range(len(sample.input_ids))}
    assert len(pack(samples).token_ids) == len(trie_nodes)
    batches = split_packed(samples, budget := 5 + 4 * seed)
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    assert all(len(batch) == 1 or len(pack([samples[i] for i in batch]).token_ids) <= budget for batch in batches)


def test_packs_are_about_equally_long_and_the_longest_comes_first():
    samples = [make_sample((5, 6), (index, *range(9))) for index in range(12)]
    assert split_packed([*samples[:11], make_sample((5, 6), (11, *range(12)))], 100) == [
        [6, 7, 8, 9, 10, 11],
        [0, 1, 2, 3, 4, 5],
    ]


def pack(samples):
    return pack_sequences([sample.input_ids for sample in samples])


def test_the_worked_example_of_packing():
    a, b, d, u, v, w, x, y, z = range(9)
    samples = [
        make_sample((a, b), (x, y, z), (True, False, True)),
        make_sample((a, b), (x, u, v)),
        make_sample((a, d), (w,)),
    ]
    packed = pack(samples)
    assert (packed.token_ids, packed.positions) == ([a, b, x, u, y, d], [0, 1, 2, 3, 3, 1])
    assert (packed.subtree_ends, packed.paths) == ([6, 5, 5, 4, 5, 6], [[0, 1, 2, 4], [0, 1, 2, 3], [0, 5]])
    assert list(map(logit_indices, samples, packed.paths)) == [[1, 4], [1, 2, 3], [5]]


def test_a_prompts_keys_are_not_saved_again_for_each_completion():
    def saved_bytes(prompt_tokens, completions):
        prompt, storages = tuple(5 + index % 40 for index in range(prompt_tokens)), {}
        samples = [make_sample(prompt, (index % 50, index // 50, *range(5, 13))) for index in range(completions)]

        def count(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            logprobs = wrap(make_lm())(samples, 1.0)
        return sum(storages.values()) / len(pack(samples).token_ids), logprobs

    assert saved_bytes(500, 48)[0] < 1.05 * saved_bytes(8, 48)[0]


def test_no_mask_grows_with_the_square_of_a_long_prompt(monkeypatch):
    model, score_bias, held = wrap(make_lm()), pack_attention.score_bias, weakref.WeakValueDictionary()
    monkeypatch.setattr(pack_attention, "CPU_MASK_PAIRS", 2**18)

    def counting(*args):
        held[object()] = bias = score_bias(*args)
        assert sum(map(torch.numel, held.values())) <= 2 * 2**18  # two query heads to a key head
        return bias

    monkeypatch.setattr(pack_attention, "score_bias", counting)
    sample = make_sample(tuple(5 + index % 40 for index in range(2000)), (6, 7))
    logprobs = model([sample], 1.0)[0]
    logprobs.sum().backward()
    torch.testing.assert_close(logprobs, plain_logprobs(make_lm(), sample.prompt_ids, (6, 7)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("prompt_tokens", "calls_in_backward"), [(8, 0), (500, 16)])
def test_attention_is_computed_again_only_where_keys_have_many_copies(monkeypatch, prompt_tokens, calls_in_backward):
    model, attend_tiles, calls = wrap(make_lm()), pack_attention.attend_tiles, []
    prompt = tuple(5 + index % 40 for index in range(prompt_tokens))
    logprobs = model([make_sample(prompt, (index, *range(5, 15))) for index in range(48)], 1.0)[0]
    monkeypatch.setattr(pack_attention, "attend_tiles", lambda *args: calls.append(None) or attend_tiles(*args))
    logprobs.sum().backward()
    assert len(calls) == calls_in_backward  # 8 tiles in each of 2 layers


def test_a_gpus_padding_is_spread_over_the_tokens(monkeypatch):
    """Its deterministic backward pass adds to one token at a time, so a token that all padding read would be slow."""
    monkeypatch.setattr(pack_attention, "GPU_TILE_TOKENS", 16)
    packed = pack_sequences([tuple(range(300))])
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    monkeypatch.setattr(torch.Tensor, "device", SimpleNamespace(type="cuda"))
    monkeypatch.setattr(torch, "arange", lambda *bounds, device=None, real=torch.arange: real(*bounds))
    [segment] = pack_attention.TiledAttention(packed, None, torch.device("cuda"), recompute=False).segments
    assert segment.padding and segment.key_indices.bincount().max() <= 2 * 19  # tiles

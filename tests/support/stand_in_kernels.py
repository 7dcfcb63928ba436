"""Plain PyTorch in place of the kernels that only a GPU runs. Each asserts the rules that the real one has."""

import ctypes
from itertools import pairwise

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def plain_attention(queries, keys, values, visible, scale, softcap=None, sinks=None):
    """The oracle, in fp32, for queries [Q, heads, D] and a mask [Q, K]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (states.float().repeat_interleave(group, 1) for states in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(queries), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, : len(keys)], values)


def decode(queries, keys, values, address, table, rows, cached, new_slots, sinks, scale, softcap, window):
    """Stands in for `triton_kernels.launch`. Like the kernel, it knows only the address of the KV cache."""
    assert all(tensor.is_contiguous() for tensor in (queries, keys, values[0], rows, cached, new_slots))
    assert queries.dtype == keys.dtype == values.dtype and table.stride(1) == 1
    assert int(address) and int(address) % 16 == 0
    new = torch.cat([keys, values], dim=2)
    lengths = zip(rows.tolist(), cached.tolist(), strict=True)
    slots = [table[row, max(0, length + 1 - window) if window else 0 : length] for row, length in lengths]
    size = new[0].nbytes * (1 + int(torch.cat([new_slots, *slots]).max()))
    cache = torch.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype=new.dtype)
    cache, outputs = cache.view(-1, *new.shape[1:]), []
    for index, own in enumerate(slots):
        states = torch.cat([cache[own], new[index, None]]).split([keys.shape[2], values.shape[2]], dim=2)
        visible = torch.ones(1, len(own) + 1, dtype=torch.bool)
        outputs.append(plain_attention(queries[index, None], *states, visible, scale, softcap, sinks))
    cache[new_slots] = new
    return torch.cat(outputs).to(queries.dtype)


def advance_states(pool, output, inputs, is_delta_rule, normalises):
    """Stands in for `triton_states.launch`."""
    assert all(tensor.is_contiguous() for tensor in (output, *inputs)) and pool.dtype == torch.float32
    reads, writes = inputs[:2]
    queries, keys, values, log_decays, betas = (tensor.float() for tensor in inputs[2:])
    if normalises:
        queries, keys = (own / (own.square().sum(2, keepdim=True) + 1e-6).sqrt() for own in (queries, keys))
    queries, keys = (own.repeat_interleave(values.shape[1] // own.shape[1], 1) for own in (queries, keys))
    states = pool[reads] * log_decays.exp()[:, :, None, None]
    if is_delta_rule:
        values = values - torch.einsum("bhkv,bhk->bhv", states, keys)
        queries = queries * keys.shape[2] ** -0.5
    states += torch.einsum("bhk,bhv,bh->bhkv", keys, values, betas)
    pool[writes] = states
    output.copy_(torch.einsum("bhkv,bhk->bhv", states, queries))


def _flash_sequences(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, is_causal, window_size_left=None, **_):
    """Checks the arguments as FlashAttention 2's `mha_varlen_fwd` does. Yields each sequence's rows, and its mask."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.dim() == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0
    assert all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    for starts, most, total in ((cum_seq_q, max_q, len(query)), (cum_seq_k, max_k, len(key))):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and len(starts) == len(cum_seq_q)
        assert (starts[0], starts[-1]) == (0, total) and starts.diff().min() > 0 and starts.diff().max() <= most
    for queries, keys in zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True):
        visible = torch.ones(count := queries[1] - queries[0], length := keys[1] - keys[0], dtype=torch.bool)
        if is_causal:  # the last query is aligned with the last key
            visible.tril_(length - count)
        if window_size_left is not None:
            visible.triu_(length - count - window_size_left)
        yield slice(*queries), slice(*keys), torch.zeros(count, length).masked_fill_(~visible, -torch.inf)


def _batched(*tensors):
    return [tensor.float().transpose(0, 1)[None] for tensor in tensors]


def _flash_forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, *, scale, **window):
    assert not dropout and not debug
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for own, seen, mask in _flash_sequences(query, key, value, starts_q, starts_k, max_q, max_k, is_causal, **window):
        inputs = _batched(query[own], key[seen], value[seen])
        results = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask, scale=scale)
        output[own], log_sums[:, own] = results[0][0].transpose(0, 1), results[1][0]
    return output, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)


def _flash_backward(grad, query, key, value, output, log_sums, *arguments, scale, **window):
    *shape, dropout, is_causal, _, _ = arguments
    assert not dropout and grad.shape == output.shape == query.shape and grad.dtype == output.dtype == query.dtype
    assert log_sums.shape == (query.shape[1], len(query)) and log_sums.dtype == torch.float32
    assert grad.stride(-1) == output.stride(-1) == 1 and log_sums.is_contiguous()
    grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
    for own, seen, mask in _flash_sequences(query, key, value, *shape, is_causal, **window):
        inputs = _batched(grad[own], query[own], key[seen], value[seen], output[own])
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, log_sums[None, :, own], 0.0, False, attn_mask=mask, scale=scale
        )
        for total, rows, part in zip(grads, (own, seen, seen), parts, strict=True):
            total[rows] = part[0].transpose(0, 1)
    return tuple(grads)


def install_flash():
    """Gives torch's two CUDA-only flash attention operators a CPU kernel."""
    _library.impl("_flash_attention_forward", _flash_forward, "CPU")
    _library.impl("_flash_attention_backward", _flash_backward, "CPU")

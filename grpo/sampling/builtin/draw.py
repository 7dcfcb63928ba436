"""Sample tokens from logits, by inverting the cumulative distribution at each sequence's own random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo.types import SamplingParams

NUCLEUS_CANDIDATES = 1024  # the likeliest tokens, among which a CPU looks for the top-p nucleus first
BLOCK = 128  # tokens of the vocabulary


def draw_tokens(logits: Tensor, uniform: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `logits` [B, V]. Return it with its log-prob, which is NaN for broken logits."""
    logits = logits.float()
    logprobs = (logits if params.temperature in (0, 1) else logits / params.temperature).log_softmax(-1)
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif params.top_k or params.top_p < 1:
        probs, candidates = _candidates(logprobs, params.top_k, params.top_p)
        tokens = candidates.gather(1, _invert(_above_min_p(probs, params.min_p), uniform))
    else:
        tokens = _invert(_above_min_p(logprobs.exp(), params.min_p), uniform)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _above_min_p(probs: Tensor, min_p: float) -> Tensor:
    return probs.masked_fill(probs < min_p * probs.amax(-1, keepdim=True), 0) if min_p else probs


def _invert(probs: Tensor, uniform: Tensor) -> Tensor:
    """Find a block of the vocabulary, and then a token in it. A cumulative sum over all tokens is many times slower."""
    count, vocabulary = probs.shape
    if vocabulary <= BLOCK:  # as after a small top-k
        return _search(probs, uniform[:, None])[0]
    padded = F.pad(probs, (0, -vocabulary % BLOCK)) if vocabulary % BLOCK else probs
    blocks = padded.view(count, -1, BLOCK)
    block, within = _search(blocks.sum(2), uniform[:, None])
    in_block = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    offset, _ = _search(in_block, within)
    return (block * BLOCK + offset).clamp(max=vocabulary - 1)


def _search(masses: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which each number in [0, 1) falls, and where in that entry, again in [0, 1)."""
    cumulative = masses.cumsum(1, dtype=torch.float64)
    target = uniform * cumulative[:, -1:]
    found = torch.searchsorted(cumulative, target, right=True).clamp(max=masses.shape[1] - 1)  # NaN runs off the end
    within = 1 - (cumulative.gather(1, found) - target) / masses.gather(1, found)
    return found, within.clamp(0, 1 - 1e-12)


def _candidates(logprobs: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Return the likeliest tokens' probabilities, which are 0 outside top-k and top-p, and their ids."""
    vocabulary = logprobs.shape[1]
    # A short list nearly always holds the nucleus. Checking that it does would cost a GPU a host sync.
    shortlist = NUCLEUS_CANDIDATES if logprobs.device.type == "cpu" else vocabulary
    best, tokens = logprobs.topk(min(top_k or shortlist, vocabulary))
    if not top_k and shortlist < vocabulary and best.exp().sum(-1).min() < top_p:
        best, tokens = logprobs.topk(vocabulary)
    probs = best.softmax(-1) if top_k else best.exp()
    if top_p < 1:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    return probs, tokens

"""Score a completion under LongRoPE with the frequencies that it was sampled with.

The model takes its short frequencies while its input has at most `limit` tokens, and its long ones for the whole of any
longer input. A sample that crosses the limit therefore runs twice. With a limit of 4, and capitals for the prompt:

    sample    A B c d e f g
    short     A B c d e          scores c, d and e, which were sampled from at most 4 tokens
    long      A B c d e f g      scores f and g
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from grpo.types import Sample


class RopeParts(NamedTuple):
    short: list[Sample]
    long: list[Sample]
    order: list[int]  # for each token in the loss, its place among the short parts' tokens followed by the long ones'


def split_at_limit(samples: Sequence[Sample], limit: int) -> RopeParts:
    """Divide the samples' tokens in the loss between short and long inputs. A part without any is left out."""
    shorts, longs = zip(*(_parts(sample, limit) for sample in samples), strict=True)
    order: list[int] = []
    next_short = 0
    next_long = sum(short.num_loss_tokens for short in shorts)
    for short, long in zip(shorts, longs, strict=True):
        order += range(next_short, next_short + short.num_loss_tokens)
        order += range(next_long, next_long + long.num_loss_tokens)
        next_short += short.num_loss_tokens
        next_long += long.num_loss_tokens
    return RopeParts(_with_loss_tokens(shorts), _with_loss_tokens(longs), order)


def _parts(sample: Sample, limit: int) -> tuple[Sample, Sample]:
    short_mask = sample.loss_mask[: max(0, limit - len(sample.prompt_ids) + 1)]
    long_mask = (False,) * len(short_mask) + sample.loss_mask[len(short_mask) :]
    # The short part ends at its last token in the loss, and so never inside an image that a tool has returned.
    count = max((index + 1 for index, is_kept in enumerate(short_mask) if is_kept), default=0)
    end = len(sample.prompt_ids) + count
    images = tuple(image for image in sample.images if image.positions[-1] < end)
    short = Sample(sample.prompt_ids, sample.completion_ids[:count], short_mask[:count], images=images)
    return short, replace(sample, loss_mask=long_mask)


def _with_loss_tokens(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.num_loss_tokens]

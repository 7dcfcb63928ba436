"""Losses that tests name as `file.py:name`."""

import os

import torch


def clipped_again(ratio, advantages, low=0.2):
    terms = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1.2))
    return terms, {"ratio": ratio, "clipped": terms > -advantages * ratio}


def by_sequence(**keywords):
    return clipped_again(keywords["ratio"], keywords["advantages"])


by_sequence.normalizer = "sequence"


def most_entropy(entropy):
    return -entropy


def summed(ratio, advantages):
    return -(ratio * advantages).sum()


def detached(advantages):
    return -advantages


def misspelt(ratio, advantage):
    return -ratio * advantage


calls = []


def fails_late_on_rank_1(ratio, advantages):
    calls.append(None)
    if os.environ.get("RANK") == "1" and len(calls) > 2:
        raise ZeroDivisionError("too few tokens")
    return -ratio * advantages

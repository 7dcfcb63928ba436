"""The GPUs that `grpo check --device_memory` plans for."""

import re
from typing import NamedTuple

from grpo.errors import InputError


class Card(NamedTuple):
    gigabytes: float
    is_ampere: bool = True  # or later, and so has bf16 and flash attention


T4 = Card(15.8, is_ampere=False)  # what CUDA reports of its 16 GB


def parse_card(text: str) -> Card:
    """Read "24", "24GB", "24 GiB" or "T4"."""
    if text.upper() == "T4":
        return T4
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(|G|GB|GiB)", text, re.IGNORECASE)
    if not match or not 1 <= float(match[1]) <= 10_000:
        raise InputError(f"--device_memory takes the GB of one card, such as 80 or 24GB, or T4, and not '{text}'.")
    return Card(float(match[1]) * (2**30 / 1e9 if match[2].lower() == "gib" else 1))

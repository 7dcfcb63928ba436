"""A model with random weights, so that nothing is downloaded."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|endoftext|>"


def qwen2_shape(hidden: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": 2, "vocab_size": vocabulary,
    }  # fmt: skip


SHAPES = {
    # Larger weights than usual make its logits as uneven as a trained model's, so that a fault shows.
    "tiny": qwen2_shape(64, 128, 2, 4, 512) | {"initializer_range": 0.12},
    # Its heads are as wide as real ones, and take the same kernels.
    "small": qwen2_shape(512, 1024, 4, 4, 4096) | {"initializer_range": 0.06},
    # A token's keys and values take 256 KB, and a quarter of the vocabulary ends a completion.
    "many heads": qwen2_shape(128, 256, 16, 32, 512)
    | {"num_key_value_heads": 32, "head_dim": 128, "eos_token_id": list(range(0, 512, 4))},
}


def save_random_model(folder: Path, shape: dict[str, Any], text: str = "", device: str | torch.device = "cpu") -> None:
    """Save a model of this shape, by default a Qwen2. Its tokenizer has a token for each byte and word of `text`."""
    core = ByteLevelBPETokenizer()
    core.train_from_iterator([text], vocab_size=512, min_frequency=1, show_progress=False, special_tokens=[END])
    PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token=END, pad_token=END).save_pretrained(folder)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    defaults = {"model_type": "qwen2", "tie_word_embeddings": True, "eos_token_id": 0}
    config = AutoConfig.for_model(**(defaults | shape))
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

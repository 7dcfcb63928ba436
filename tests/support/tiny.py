"""Tiny random models, a tokenizer with one token for each character, and a toy task."""

import copy
import inspect
import json
import statistics
import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

from grpo.config.recipe import Config, RunConfig
from grpo.fast_paths.choose import PathChooser
from grpo.model.language_model import LanguageModel
from grpo.runtime.world import World
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Sample

SPECIAL = ["<|end|>", "<|im_start|>", "<|im_end|>", "<s>"]
CHARACTERS = string.ascii_lowercase + string.digits + " \n<>|_/{}."
VOCABULARY = len(SPECIAL) + len(CHARACTERS) + 1
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15,
    "eos_token_id": 0, "pad_token_id": None, "bos_token_id": None,
}  # fmt: skip
SOFT_CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
MIXED_LAYERS = ["sliding_attention", "full_attention"]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# Older transformers hand LFM2's convolution no keywords, so it cannot be given a mixer.
PACKS_LFM2 = "kwargs" in inspect.signature(Lfm2ShortConv.forward).parameters
# name: (model type, settings, whether the shared-prefix path serves it)
FAMILIES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "attention_dropout": 0.5}, True),
    "qwen3": ("qwen3", {"head_dim": 16}, True),
    "llama": ("llama", {}, True),
    "learned positions": ("gpt2", {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5}, True),
    "biased head": ("phi", {}, True),
    "wide window": ("mistral", {"sliding_window": 4096}, True),
    "sliding window": ("mistral", {"sliding_window": 12}, True),
    "soft-capping": ("gemma2", {"head_dim": 8, **SOFT_CAPS, "attn_implementation": "eager"}, True),
    "scaled logits": ("granite", {"logits_scaling": 0.5}, True),
    "cohere": ("cohere", {"logit_scale": 3.0}, True),
    "mixed windows": ("gemma3_text", {"head_dim": 8, "sliding_window": 7, "layer_types": MIXED_LAYERS}, True),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 14}, True),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}, PACKS_LFM2),
    "recurrent": ("mamba", {"state_size": 4}, False),
    "alibi": ("bloom", {}, False),
}


def make_tokenizer(bos=False, template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS, "?"])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", bos_token="<s>", chat_template=template
    )


def make_lm(family="llama", seed=0, **settings):
    """`family` is one of FAMILIES, or else a model type."""
    model_type, own, _ = FAMILIES.get(family, (family, {}, True))
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **copy.deepcopy(COMMON | own | settings))
    ).eval()


def wrap(lm):
    model = LanguageModel(lm)
    PathChooser(model, make_tokenizer(), World(torch.device("cpu"))).on_host(max_length=128)
    return model


def choose_paths(model, cuda_graphs=True, compiled=False, **budgets):
    """The sampler's settings, as a run would choose them, and the lines about what it does without."""
    paths = PathChooser(model, make_tokenizer(), World(model.device))
    settings = paths.on_device(SamplerSettings(**budgets), compiled=compiled, cuda_graphs=cuda_graphs, trains=True)
    return settings, paths.fallbacks()


def save_model(folder, lm=None, tokenizer=None):
    (lm or make_lm()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def plain_logprobs(lm, prompt, completion, temperature=1.0):
    """The oracle: one unpadded sequence through the stock model."""
    logits = (
        lm(torch.tensor([prompt + completion[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :].float() / temperature
    )
    return logits.log_softmax(-1)[range(len(completion)), completion]


def plain_advantages(groups):
    """The oracle of the default scaling, for the rewards of a step with one task."""
    deviation = statistics.stdev(reward for group in groups for reward in group) + 1e-4
    return [[(reward - statistics.mean(group)) / deviation for reward in group] for group in groups]


def token_by_token_logprobs(lm, prompt, completion, temperature=1.0):
    """The oracle for LongRoPE, whose frequencies depend on the length of the input at each token."""
    ends = range(1, len(completion) + 1)
    return torch.stack([plain_logprobs(lm, prompt, completion[:end], temperature)[-1] for end in ends])


def make_sample(prompt, completion, loss_mask=None, **fields):
    return Sample(prompt, completion, loss_mask or (True,) * len(completion), **fields)


def toy_rows(count=7):
    return [{"prompt": f"say {'ab' * (n % 3)}{n} ", "demonstration": "aab"[: 1 + n % 3], "n": n} for n in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def run_config(**settings):
    """Settings as the plan would leave them."""
    chosen = {
        "model": "m", "data": "d", "precision": "fp32", "max_prompt_length": 64, "gradient_checkpointing": False,
        "micro_batch_tokens": 64, "sampler_cache_tokens": 64, "sampler_merges_adapter": False,
        "warm_start_learning_rate": 2e-5,
    }  # fmt: skip
    return RunConfig.of(Config(**chosen | settings), usual_learning_rate=1e-6)

"""Train a tiny model of every causal and image-text class of transformers for one step, and count the outcomes.

    python -m tests.sweep_classes [MODEL_TYPE ...]

A model has trained rightly if its sampled log-probs and its gradient are those of plain PyTorch, and if `final/` has
the starting model's tensors. It takes some minutes, so it is no part of the tests.
"""

import copy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

import grpo
from grpo.errors import first_line
from grpo.fast_paths.choose import FALLBACKS
from grpo.model.pretrained import stored_shapes
from tests.model.test_families import SETTINGS, assert_gradient_is_plain_pytorchs, assert_sampler_is_the_stock_model
from tests.support import families
from tests.support.families import MATRIX
from tests.support.launch import Ranks, ToyRun
from tests.support.tiny import save_model, toy_rows

CLASSES = [(name, AutoModelForCausalLM) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
CLASSES += [(name, AutoModelForImageTextToText) for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]
VOCABULARY, MAX_WEIGHTS = 96, 60e6
LAYER_COUNTS = {
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "decoder_layers", "encoder_layers", "num_blocks",
}  # fmt: skip
# The most that a config's key may be, by the end of its name. Each later table narrows a model further.
COUNTS = {
    "vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "intermediate_size": 32, "ffn_dim": 32,
    "ffn_hidden_size": 32, "intermediate_size_mlp": 32, "d_ff": 32, "dff": 32, "num_experts": 4, "local_experts": 4,
    "routed_experts": 4, "experts_per_tok": 2, "experts_per_token": 2, "moe_topk": 2, "moe_k": 2, "top_k_experts": 2,
    "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_kv_shared_layers": 0, "lora_rank": 16,
    "mamba_chunk_size": 64, "n_groups": 1, "zero_expert_num": 2, "vocab_size_base": 64, "num_dense_layers": 1,
}  # fmt: skip
# Some configs have no default for these.
UNSET = {
    "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "head_dim": 32, "num_key_value_heads": 2,
    "vocabulary_map": {"<image>": 90, "<|image token|>": 90, "<|extra_200|>": 91},
}  # fmt: skip
DERIVED = ("per_layer_config", "attention_hidden_size", "attention_head_dim", "kv_channels", "mamba_headdim")
GIVEN = {
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
}
HEADS = {"attention_heads": 2, "key_value_heads": 2, "num_heads": 2, "n_head": 2, "n_heads": 2, "kv_heads": 2}
WIDTHS = ("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "embedding_dim", "embedding_size", "proj_dim")
SHRINKINGS = [COUNTS | HEADS | dict.fromkeys(WIDTHS, width) for width in (64, 128, 256)]
SHRINKINGS += [COUNTS | dict.fromkeys(WIDTHS, 256), COUNTS]


def shrunk(settings, limits, layers):
    """A config's dict with at most these limits and layers. Lists with an entry for each layer keep every kind."""
    count = next((settings[key] for key in LAYER_COUNTS if isinstance(settings.get(key), int)), None)
    small = {}
    for key, value in settings.items():
        if key in DERIVED:
            continue
        value = UNSET.get(key) if value is None else value
        limit = (
            layers
            if key in LAYER_COUNTS
            else next((most for end, most in limits.items() if str(key).endswith(end)), None)
        )
        if key in ("initializer_range", "init_std"):  # as uneven as a trained model, so that a fault shows
            value = 0.1
        elif isinstance(value, dict):
            value = shrunk(value, limits, layers)
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif isinstance(value, list) and len(value) == count:
            kinds = list({repr(kind): kind for kind in value}.values())
            value = (kinds * count)[: min(count, layers)]
        elif str(key).endswith("layer_indices") and value:
            value = [1]
        elif str(key).endswith(("token_id", "token_index")) and value is not None:
            value = 0 if key.startswith(("pad", "eos", "bos")) else VOCABULARY - 1 - len(small) % 30
        small[key] = value
    return small


def tiny_model(model_type, auto_class):
    """The first shrunk model that transformers itself can run. Failing that, one that it can build."""
    default, built, error = AutoConfig.for_model(model_type, **GIVEN.get(model_type, {})), None, None
    if model_type in MATRIX and auto_class is families.auto_class(model_type):
        return families.make_family(model_type)
    for layers in (2, 4, 99):
        for limits in SHRINKINGS:
            try:
                settings = shrunk(default.to_dict(), limits, layers)
                config = type(default).from_dict(settings | ({"is_decoder": True} if "is_decoder" in settings else {}))
                with torch.device("meta"):
                    if auto_class.from_config(copy.deepcopy(config)).num_parameters() > MAX_WEIGHTS:
                        raise MemoryError("too large")
                torch.manual_seed(0)
                built = auto_class.from_config(config, dtype=torch.float32).eval()
                built(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
                return built
            except Exception as failure:
                error = error or failure
    if built is None:
        raise error
    return built


def try_class(model_type, auto_class, folder):
    transformers.logging.set_verbosity_error()
    try:
        start = save_model(folder / "model", tiny_model(model_type, auto_class))
    except Exception as error:
        print("OUTCOME no tiny model:", first_line(error))
        return
    settings = SETTINGS | {"max_steps": 1, "beta": 0.0, "prompts_per_step": 2, "max_completion_length": 5}
    run = ToyRun(folder, start, toy_rows(), **settings)
    try:
        grpo.train(grpo.Config(**run.settings))
    except grpo.GrpoError as error:
        print("OUTCOME refused:", str(error).replace(start, "MODEL"))
        return
    try:
        lm = auto_class.from_pretrained(start)
        assert_gradient_is_plain_pytorchs(run, lm)
        with torch.no_grad():
            assert_sampler_is_the_stock_model(run, lm)
        assert stored_shapes(run.path / "final") == stored_shapes(Path(start))
        print("OUTCOME trained:")
    except AssertionError as error:
        print("OUTCOME WRONG:", " ".join(str(error).split()))


def outcome_of(model_type, auto_class):
    with TemporaryDirectory() as folder:
        rank = Ranks(partial(try_class, model_type, auto_class, Path(folder)), folder)
        with suppress(AssertionError):
            rank.wait(None, timeout=240)
        outcome, _, detail = rank.out.partition("OUTCOME ")[2].partition(":")
        if outcome == "trained":
            detail = " ".join(line for line in rank.out.splitlines() if line.startswith(tuple(FALLBACKS.values())))
            outcome += " on a padded path" if detail else " on the fast paths"
        elif not outcome:
            outcome, detail = "TRACEBACK", " ".join(rank.err.splitlines()[-5:])
        print(f"{model_type} {auto_class.__name__[12:]} | {outcome} | {' '.join(detail.split()):.500}", flush=True)
        return outcome


if __name__ == "__main__":
    chosen = [entry for entry in CLASSES if entry[0] in sys.argv[1:] or not sys.argv[1:]]
    with ThreadPoolExecutor(2) as pool:
        print(Counter(pool.map(lambda entry: outcome_of(*entry), chosen)))

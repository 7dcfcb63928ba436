"""Tiny random models of the families that people train today, built and stored as their makers' are."""

import copy
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import COMMON, PACKS_LFM2, VOCABULARY


class Family(NamedTuple):
    name: str
    model_type: str
    settings: dict
    traits: str = ""


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


TEXT = COMMON | {"head_dim": 8, "pad_token_id": 0}
MIXED = ["sliding_attention", "full_attention"]
# The markers of images are tokens of the toy vocabulary, so that the policy samples them too.
MARKERS = {"image_token_id": VOCABULARY - 1, "video_token_id": VOCABULARY - 2}
QWEN_MARKERS = MARKERS | {"vision_start_token_id": VOCABULARY - 3, "vision_end_token_id": VOCABULARY - 4}
QWEN_TOWER = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
    "num_position_embeddings": 4, "patch_size": 2,
}  # fmt: skip
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
MULTI_AXIS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
DELTA_RULE = TEXT | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": MULTI_AXIS_ROPE | {"partial_rotary_factor": 1.0},
}  # fmt: skip
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_n_groups": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
QWEN_MOE = (
    without(DELTA_RULE, "intermediate_size") | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
)
GEMMA_TEXT = TEXT | {
    "num_hidden_layers": 4, "layer_types": MIXED * 2, "global_head_dim": 16, "sliding_window": 6,
    "num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
GEMMA_TOWER = TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4, "use_clipped_linears": True}
NEMOTRON = without(TEXT, "num_hidden_layers") | EXPERTS | {
    "layers_block_type": ["mamba", "attention", "moe", "mlp"], "mamba_num_heads": 8, "mamba_head_dim": 8,
    "ssm_state_size": 4, "n_groups": 2, "chunk_size": 8, "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 16, "time_step_min": 0.05, "time_step_max": 0.5,
}  # fmt: skip
GRANITE = COMMON | MAMBA | {
    "layer_types": ["mamba", "attention"], "num_local_experts": 4, "num_experts_per_tok": 2,
    "shared_intermediate_size": 16, "logits_scaling": 2.0,
}  # fmt: skip

MATRIX = {
    family.model_type: family
    for family in [
        Family("Qwen3.5", "qwen3_5", {"text_config": DELTA_RULE, "vision_config": QWEN_TOWER, **QWEN_MARKERS},
               "gated delta rule, vision tower"),
        Family("Qwen3.5 MoE", "qwen3_5_moe", {"text_config": QWEN_MOE, "vision_config": QWEN_TOWER, **QWEN_MARKERS},
               "gated delta rule, experts, vision tower"),
        Family("Qwen3-VL", "qwen3_vl",
               {"text_config": TEXT | {"rope_parameters": MULTI_AXIS_ROPE},
                "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}, **QWEN_MARKERS}, "vision tower"),
        Family("Qwen3-MoE", "qwen3_moe", TEXT | EXPERTS | {"num_experts": 4}, "experts"),
        Family("Gemma 4", "gemma4",
               {"text_config": GEMMA_TEXT, "vision_config": GEMMA_TOWER, "audio_config": None, **MARKERS},
               "shared keys, sliding windows, vision tower"),
        Family("gpt-oss", "gpt_oss", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
               "attention sinks, sliding windows, experts"),
        Family("Ministral 3", "mistral3",
               {"text_config": TEXT | {"model_type": "ministral3"}, "image_token_index": VOCABULARY - 1,
                "vision_config": TOWER | {"model_type": "pixtral", "image_size": 4, "patch_size": 2}}, "vision tower"),
        Family("Nemotron-H", "nemotron_h", NEMOTRON, "Mamba-2, experts"),
        Family("Granite 4 H", "granitemoehybrid", GRANITE, "Mamba-2, experts"),
        Family("Falcon-H1", "falcon_h1", TEXT | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
               "Mamba-2 beside attention"),
        Family("LFM2", "lfm2", COMMON | {"layer_types": ["conv", "full_attention"]}, "short convolutions"),
        Family("GLM-4 MoE", "glm4_moe", TEXT | ROUTED, "experts"),
        Family("DeepSeek V3", "deepseek_v3", COMMON | ROUTED | LATENT | {"num_key_value_heads": 4},
               "latent attention, experts"),
        Family("OLMo 3", "olmo3", COMMON | {"layer_types": MIXED, "sliding_window": 6}, "sliding windows"),
        Family("Llama", "llama", COMMON),
    ]
}  # fmt: skip
HYBRIDS = ["qwen3_5", "nemotron_h", "falcon_h1", *["lfm2"] * PACKS_LFM2]
MULTIMODAL = [model_type for model_type, family in MATRIX.items() if "vision_config" in family.settings]


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM


def make_family(model_type, seed=0):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(MATRIX[model_type].settings))
    lm = auto_class(model_type).from_config(config).eval()
    with torch.no_grad():
        for name, weight in lm.named_parameters():
            if name.endswith("A_log"):  # states that fade slowly, so that a wrong one shows
                weight.uniform_(-4, -2)
            elif name.endswith("sinks"):
                weight.normal_(1, 1)
    return lm

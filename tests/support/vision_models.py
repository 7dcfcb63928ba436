"""Tiny random vision-language models with their real processors, and an oracle that uses nothing of the trainer."""

import copy
import json
import string
import sys
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from tests.support import families
from tests.support.toy_episodes import call

CALLS = [call("look", side=side) for side in (20, 36)] + [call("name")]
STOPS = ["</s>", *(f"</s{n}>" for n in range(11))]
MARKS = [
    "<s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|image_pad|>",
    "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<boi>", "<eoi>", "<soft>", "<|video|>", "<|audio|>",
    "[IMG]", "[IMG_BREAK]", "[IMG_END]",
]  # fmt: skip
IDS = {token: index for index, token in enumerate([*STOPS, *MARKS, *string.printable, *CALLS])}
TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>a{% endif %}"
)
SIZE = {"vocab_size": len(IDS)}
TEXT, TOWER = families.TEXT | SIZE, families.without(families.TOWER, "head_dim") | {"initializer_range": 0.2}
GEMMA_TOKENS = {
    "boi_token": "<boi>", "eoi_token": "<eoi>", "audio_token": "<|audio|>", "boa_token": "<boi>", "eoa_token": "<eoi>",
    "image_token": "<soft>",
}  # fmt: skip
QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"], "vision_end_token_id": IDS["<|vision_end|>"],
}  # fmt: skip
QWEN_TOWER = families.QWEN_TOWER | {"patch_size": 4, "initializer_range": 0.2}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"


class Vlm(NamedTuple):
    config: dict
    marker: str
    processor: str
    image_processor: str
    image_settings: dict
    processor_settings: dict = {}
    tokens: dict = {}


VLMS = {
    "idefics3": Vlm(  # SmolVLM
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER | {"image_size": 16, "patch_size": 4},
         "scale_factor": 2, "image_token_id": IDS["<image>"], "pad_token_id": 0},
        "<image>", "Idefics3Processor", "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}, {"image_seq_len": 4},
    ),
    "qwen2_5_vl": Vlm(
        {"text_config": families.COMMON | SIZE
         | {"rope_parameters": families.without(families.MULTI_AXIS_ROPE, "mrope_interleaved")},
         "vision_config": families.without(QWEN_TOWER, "num_position_embeddings")
         | {"depth": 2, "window_size": 16, "fullatt_block_indexes": [1]}, **QWEN_IDS},
        QWEN_MARKER, "Qwen2_5_VLProcessor", "Qwen2VLImageProcessorPil", QWEN_PIXELS,
    ),
    "qwen3_vl": Vlm(
        {"text_config": TEXT | {"rope_parameters": families.MULTI_AXIS_ROPE},
         "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}, **QWEN_IDS},
        QWEN_MARKER, "Qwen3VLProcessor", "Qwen2VLImageProcessorPil", QWEN_PIXELS,
    ),
    "qwen3_5": Vlm(
        {"text_config": families.DELTA_RULE | SIZE, "vision_config": QWEN_TOWER, **QWEN_IDS},
        QWEN_MARKER, "Qwen3VLProcessor", "Qwen2VLImageProcessorPil", QWEN_PIXELS,
    ),
    "gemma3": Vlm(
        {"text_config": TEXT | {"layer_types": families.MIXED, "sliding_window": 12},
         "vision_config": TOWER | {"image_size": 24, "patch_size": 4}, "mm_tokens_per_image": 9,
         "image_token_index": IDS["<soft>"], "boi_token_index": IDS["<boi>"], "eoi_token_index": IDS["<eoi>"]},
        "<boi>", "Gemma3Processor", "Gemma3ImageProcessorPil", {"size": {"height": 24, "width": 24}},
        {"image_seq_length": 9}, GEMMA_TOKENS,
    ),
    "gemma4": Vlm(
        {"text_config": families.GEMMA_TEXT | SIZE
         | {"vocab_size_per_layer_input": len(IDS), "use_bidirectional_attention": "vision", "sliding_window": 72},
         "vision_config": families.GEMMA_TOWER
         | {"position_embedding_size": 64, "patch_size": 2, "pooling_kernel_size": 2},
         "audio_config": None, "image_token_id": IDS["<soft>"], "video_token_id": IDS["<|video|>"],
         "audio_token_id": IDS["<|audio|>"]},
        "<soft>", "Gemma4Processor", "Gemma4ImageProcessorPil",
        {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}, {}, GEMMA_TOKENS,
    ),
    "mistral3": Vlm(
        {"text_config": TEXT | {"model_type": "ministral3"}, "image_token_index": IDS["[IMG]"],
         "vision_config": TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 8}},
        "[IMG]", "PixtralProcessor", "PixtralImageProcessorPil", {"size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}  # fmt: skip
try:
    hf.Gemma4Processor  # noqa: B018
except ImportError:  # in older transformers it needs torchvision
    del VLMS["gemma4"]


# Mistral 3's processor imports a function from a module that needs torchvision. The Pillow version has it too.
PIXTRAL = "transformers.models.pixtral.image_processing_"
sys.modules[f"{PIXTRAL}pixtral"] = import_module(f"{PIXTRAL}pil_pixtral")


def make_vlm(model_type):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **copy.deepcopy(VLMS[model_type].config))
    lm = hf.AutoModelForImageTextToText.from_config(config).eval()
    lm.generation_config.eos_token_id = list(range(len(STOPS)))
    with torch.no_grad():
        for name, weight in lm.named_parameters():
            if name.endswith("A_log"):  # states that fade slowly, so that a wrong one shows
                weight.uniform_(-4, -2)
            elif weight.dim() == 2 and weight.std() < 0.1 and "language_model" not in name:  # so that images matter
                weight.normal_(0, 0.2)
    return lm


def make_processor(model_type, folder=None):
    """transformers' own class. Its parts for video and sound would need torchvision, and are left out."""
    vlm, core = VLMS[model_type], Tokenizer(models.BPE(IDS, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(STOPS + MARKS)
    template = TEMPLATE.replace("MARKER", vlm.marker)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
        extra_special_tokens=vlm.tokens,
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(folder) if folder else tokenizer  # Qwen3.5 has a class of its own
    stock = getattr(import_module(getattr(hf, vlm.processor).__module__), vlm.processor)
    if set(stock.get_attributes()) != {"image_processor", "tokenizer"}:
        stock = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    parts = {"tokenizer": tokenizer, "image_processor": getattr(hf, vlm.image_processor)(**vlm.image_settings)}
    return stock(**dict.fromkeys(stock.get_attributes()) | parts, chat_template=template, **vlm.processor_settings)


def save_vlm(folder, model_type="idefics3", lm=None):
    (lm or make_vlm(model_type)).save_pretrained(folder)
    processor = make_processor(model_type)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(VLMS[model_type].processor_settings))
    return str(folder)


def picture(seed, size=(32, 24)):
    coarse = np.random.RandomState(seed).randint(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def stock_logprobs(lm, processor, messages, images, completion_ids):
    """The log-probs of a completion by transformers alone. Its pixels go through the model's own forward pass."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))
    length = inputs["input_ids"].shape[1]
    for name, appended in {"input_ids": completion_ids, "token_type_ids": 0, "mm_token_type_ids": 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.tensor(appended).expand(1, len(completion_ids))], dim=1)
    del inputs["attention_mask"]
    logits = lm(**inputs, use_cache=False).logits[0, length - 1 : -1].float()
    return logits.log_softmax(-1)[range(len(completion_ids)), completion_ids]

"""The models, prompts and rewards that several benchmarks share. Importing it loads neither torch nor the trainer."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
GENERATIONS = 8
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}

WORDS = (
    "river night moon train window letter summer rain garden road morning fire winter song harbor light dream stone "
    "bird mountain city door wind heart street snow ocean star field bridge"
)
REQUEST = ".\nA long story with these words:\nOnce upon a"  # keeps a small model from stopping early
REQUEST_TOKENS = 12
TOKENIZER_TEXT = f"{WORDS} {WORDS}{REQUEST}"  # a random model's tokenizer gets a token for each word of this text


@dataclass(frozen=True)
class Shape:
    """The size of a step, and the model that takes it."""

    completion_tokens: int
    common_tokens: int = 0  # at the start of every prompt
    own_tokens: int = 0  # in the rest of a prompt. With 0, the prompts are those of the lyric task
    prompts: int = 4
    model: str = SMALL_MODEL
    warm_up_steps: int = 1  # these are not measured. A step that takes minutes needs no warm-up
    trl_micro_batch: int = 1
    has_images: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # passed to both trainers


SHAPES = {
    "quickstart": Shape(96, model="quickstart"),
    "granite": Shape(96, model="ibm-granite/granite-4.0-350m", warm_up_steps=0),
    "lyric": Shape(96, common_tokens=130, own_tokens=20),
    "long_prompt": Shape(64, own_tokens=700, warm_up_steps=0, trl_micro_batch=4),
    "long_completion": Shape(384, own_tokens=60, warm_up_steps=0),
    "reasoning": Shape(768, own_tokens=60, prompts=2, model="smollm2-10-layers", warm_up_steps=0),
    "hybrid": Shape(96, own_tokens=350, prompts=2, model="qwen3.5-100m", trl_micro_batch=4),
    # A step of shapes.yaml, on pictures that are all new. Both trainers freeze the vision tower.
    "images": Shape(
        6, model=SMALL_VLM, warm_up_steps=0, trl_micro_batch=8, has_images=True, settings={"temperature": 1.5}
    ),
    # One rank's share of a step of lyrics-qwen2.5-3b.yaml. Random weights never stop early.
    "recipe_3b": Shape(
        768,
        common_tokens=130,
        own_tokens=70,
        prompts=8,
        model="qwen2.5-3b",
        trl_micro_batch=4,
        settings={"temperature": 0.9, "top_k": 50, "gradient_checkpointing": True},
    ),
    # These two are for measuring peak memory.
    "full_length": Shape(768, own_tokens=768, prompts=1, warm_up_steps=0),
    "short": Shape(32, own_tokens=128, prompts=1, warm_up_steps=0),
}


def make_rows(shape: Shape, count: int) -> list[dict[str, Any]]:
    if shape.has_images:
        return picture_rows(count)
    if shape.own_tokens:
        return story_rows(count, shape.own_tokens, shape.common_tokens)
    return lyric_rows(count)


def picture_rows(count: int) -> list[dict[str, Any]]:
    from bin.shapes import MOST_CIRCLES, QUESTION, draw

    rng = random.Random(0)
    prompt = [{"role": "user", "content": QUESTION}]
    return [{"prompt": prompt, "image": draw(1 + number % MOST_CIRCLES, rng)} for number in range(count)]


def story_rows(count: int, own_tokens: int, common_tokens: int = 0) -> list[dict[str, Any]]:
    rng = random.Random(0)

    def words(length: int) -> str:
        return " ".join(rng.choices(WORDS.split(), k=length))  # each word is one token

    common = words(common_tokens)
    return [{"prompt": f"{common} {words(own_tokens - REQUEST_TOKENS)}{REQUEST}".lstrip()} for _ in range(count)]


def lyric_rows(count: int) -> list[dict[str, Any]]:
    from grpo_rewards import lyrics

    lines = (ROOT / "data" / "lyrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [{"prompt": lyrics(json.loads(line))["prompt"]} for line in random.Random(0).sample(lines, count)]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Return a reward that costs nothing to compute and leaves no group flat."""
    return [len(set(ids)) / len(ids) + sum(ids) % 97 / 1000 for ids in completion_ids]


# The task for learning curves: a two-layer model adds two digits, after a warm start that teaches it in part.
SUM_ROWS = [{"prompt": f"{a}.{b}.", "demonstration": f"{a + b:02}"} for a in range(10) for b in range(10)]
SUM_MODEL = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
SUM_STEPS = 30
SUM_SETTINGS: dict[str, Any] = {
    "num_generations": GENERATIONS,
    "max_completion_length": 4,
    "max_steps": SUM_STEPS,
    "learning_rate": 3e-4,
}
SUM_WARM_START: dict[str, Any] = {
    "warm_start_steps": 60,
    "warm_start_learning_rate": 3e-3,
    "warm_start_rows_per_step": 50,
    "max_steps": 1,
}
SUM_SEEDS = range(8)


def closeness(completions: list[str], demonstration: list[str], **_: Any) -> list[float]:
    """Reward a number by how near it is to the right sum."""
    pairs = zip(completions, demonstration, strict=True)
    return [1 / (1 + abs(int(text) - int(total))) if text.isdigit() else 0.0 for text, total in pairs]

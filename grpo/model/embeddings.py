"""A model's input embedding and output layer, which an adapter may train, resize or untie."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn


def is_named(name: str, ends: Collection[str] | None) -> bool:
    """Match a module's name as peft does, by its end."""
    return any(name == end or name.endswith(f".{end}") for end in ends or ())


def embedding_names(lm: Any) -> tuple[str, str]:
    """Return the names of the input embedding and of the output layer."""
    names = {module: name for name, module in lm.named_modules()}
    return names[lm.get_input_embeddings()], names[lm.get_output_embeddings()]


def trained_tokens(lm: Any, settings: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return peft's `trainable_token_indices` by the modules' full names.

    A tied output layer is listed only if its tokens differ from the embedding's.
    """
    embedding, head = embedding_names(lm)
    asked = settings.get("trainable_token_indices") or {}
    by_end = asked if isinstance(asked, Mapping) else {embedding: asked}
    tokens = {name: list(by_end[end]) for end in by_end for name, _ in lm.named_modules() if is_named(name, [end])}
    if is_tied(lm) and tokens.get(head) == tokens.get(embedding):
        tokens.pop(head, None)
    return tokens


def is_tied(lm: Any) -> bool:
    return lm.get_input_embeddings().weight is lm.get_output_embeddings().weight


def untie(lm: Any) -> None:
    head = lm.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())
    lm.config.tie_word_embeddings = False
    lm.config.get_text_config().tie_word_embeddings = False

"""What an adapter trains besides its LoRA factors: peft's `modules_to_save` and `trainable_token_indices`.

peft wraps such modules. Here they stay as they are, so that every fast path still applies:

    a saved module     its own weights train, in place
    trained tokens     the embedding gets a small weight `lora_rows`, which replaces those rows of its own
    the reference      each such weight has a frozen twin on the same module, where ZeRO-3 gathers it too
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.model.adapters.files import ROWS_KEY
from grpo.model.embeddings import embedding_names, is_named, is_tied, trained_tokens, untie
from grpo.model.forwards import hiding_weight, replace_forwards
from grpo.model.language_model import LanguageModel

SAVED_KEYS = ("modules_to_save", "trainable_token_indices", "ensure_weight_tying")  # keys of peft's config
ROWS = "lora_rows"
TWIN = "lora_reference_"  # the prefix of a twin's name


def add_saved_weights(model: LanguageModel, settings: Mapping[str, Any], *, with_twins: bool) -> list[str]:
    """Prepare what peft's `settings` ask for, and record it in `model.saved`. Return the saved modules' names."""
    modules: dict[str, Any] = dict(model.lm.named_modules())
    embedding, head = embedding_names(model.lm)
    saved = [name for name in modules if is_named(name, settings.get("modules_to_save"))]
    tokens = trained_tokens(model.lm, settings)
    saves_embeddings = embedding in saved or head in saved
    if is_tied(model.lm) and saves_embeddings and settings.get("ensure_weight_tying"):
        saved = list(dict.fromkeys([*saved, embedding, head]))
    elif is_tied(model.lm) and (saves_embeddings or head in tokens):  # as in peft, the two layers then train apart
        untie(model.lm)
        model.has_new_embeddings = True

    trained = {key: weight for name in saved for key, weight in modules[name].named_parameters(prefix=name)}
    for name in saved:
        for part in modules[name].modules():
            part.is_saved = True  # so it is not quantized
    for name, indices in tokens.items():
        rows = nn.Parameter(modules[name].weight.detach()[indices].clone())
        trained[f"{name}.{ROWS_KEY}"] = rows
        owners = [embedding, head] if name == embedding and is_tied(model.lm) else [name]
        for owner in owners:
            _add_rows(modules[owner], rows, indices)
    if with_twins:
        _add_twins(model, list(trained.values()))
    names = {id(weight): name for name, weight in model.lm.named_parameters()}
    model.saved = {key: names[id(weight)] for key, weight in trained.items()}
    model.saved_settings = {key: settings[key] for key in SAVED_KEYS if settings.get(key)}
    return saved


def twin_name(name: str) -> str:
    module, _, own = name.rpartition(".")
    return f"{module}.{TWIN}{own}"


@contextmanager
def with_twins_in_place(model: LanguageModel) -> Iterator[None]:
    """Run the model with the frozen twins in the place of the trained weights."""
    _swap_twins(model)
    try:
        yield
    finally:
        _swap_twins(model)


def _swap_twins(model: LanguageModel) -> None:
    if not model.saved:
        return
    for module in model.lm.modules():
        weights = module._parameters
        twins = [name for name in weights if name.startswith(TWIN)]
        for twin in twins:
            own = twin.removeprefix(TWIN)
            weights[own], weights[twin] = weights.get(twin), weights.get(own)


def with_trained(model: LanguageModel, name: str, weight: Tensor, trained: Mapping[str, Tensor]) -> Tensor:
    """Return a weight of the stock model with what the adapter has trained of it."""
    module = name.rpartition(".")[0]
    rows = trained.get(f"{module}.{ROWS}") if name.endswith(".weight") else None
    if rows is not None:
        indices = model.lm.get_submodule(module).get_buffer("lora_row_indices").to(weight.device)
        return weight.float().index_copy(0, indices, rows.to(weight.device, torch.float32))
    return trained.get(name, weight)


def _add_rows(module: Any, rows: nn.Parameter, indices: list[int]) -> None:
    module.register_parameter(ROWS, rows)
    module.register_buffer("lora_row_indices", torch.tensor(indices), persistent=False)
    replace_forwards({module: partial(_with_rows, module, module.forward)})


def _with_rows(module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    indices = module.lora_row_indices
    rows = module.lora_rows.to(module.weight.dtype)
    if not torch.is_grad_enabled():  # nothing else reads these rows of the frozen weight, so no copy is needed
        module.weight.data.index_copy_(0, indices, rows)
        return forward(*args, **kwargs)
    with hiding_weight(module, "weight", module.weight.index_copy(0, indices, rows)):
        return forward(*args, **kwargs)


def _add_twins(model: LanguageModel, weights: list[nn.Parameter]) -> None:
    twins = {id(weight): nn.Parameter(weight.detach().clone(), requires_grad=False) for weight in weights}
    for module in model.lm.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in twins:
                module.register_parameter(TWIN + name, twins[id(weight)])

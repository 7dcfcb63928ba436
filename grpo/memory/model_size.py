"""Measure a model as a run will hold it, with its adapters and frozen weights, on the meta device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from grpo.config.recipe import Config
from grpo.fast_paths.checks import ruled_out_by_config
from grpo.memory.activations import Activations, TowerActivations, activations_of, tower_activations
from grpo.memory.target import Target
from grpo.model.adapters import lora
from grpo.model.adapters.quantize import quantized_layers
from grpo.model.adapters.saved_weights import ROWS
from grpo.model.excerpt import Excerpt
from grpo.model.loading import ModelFiles, cast_weights
from grpo.model.patches import adapter_settings, freeze
from grpo.model.survey import Survey, survey
from grpo.runtime.hardware import DTYPES


@dataclass(frozen=True)
class ModelSize:
    """What the estimate needs to know of a model. Weights are counted in elements."""

    width: int
    vocabulary: int
    layers: Survey
    activations: Activations
    tower: TowerActivations
    weights: int
    largest_weight: int
    largest_block: int
    excerpt: int  # the weights that the start-up checks use
    excerpt_blocks: list[int]  # the indices of the blocks that the start-up checks run
    trained: list[int]  # each weight that trains
    trained_head: int
    adapted: list[int]  # each weight that has an adapter
    has_adapted_experts: bool
    quantizable: list[int]  # each weight that `load_in_4bit` packs
    linear_weights: int
    has_plain_head: bool


def model_size(files: ModelFiles, config: Config, target: Target) -> ModelSize:
    model = files.skeleton()
    layers = survey(model)
    excerpt = Excerpt.of(model)
    settings = adapter_settings(model, files, config)
    if settings:
        with torch.device("meta"):
            with_reference = bool(files.adapter or config.warm_start_steps)
            lora.add_adapters(model, settings, 0, with_reference=with_reference, has_kl=config.needs_reference)
    freeze(model, config.frozen_parameters, train_vision=config.train_vision)
    cast_weights(model, DTYPES[config.precision], model.device)
    is_packed = not ruled_out_by_config(model, config.max_length)
    sizes = [weight.numel() for weight in model.parameters()]
    head = model.head.weight
    return ModelSize(
        width=model.width,
        vocabulary=model.config.vocab_size,
        layers=layers,
        activations=activations_of(model, target, is_packed=is_packed),
        tower=tower_activations(model),
        weights=sum(sizes),
        largest_weight=max(sizes),
        largest_block=max((sum(map(Tensor.numel, block.parameters())) for block in model.blocks.values()), default=0),
        excerpt=sum(map(Tensor.numel, excerpt.weights)),
        excerpt_blocks=[index for index, block in enumerate(model.blocks.values()) if block not in excerpt.left_out],
        trained=[weight.numel() for weight in model.parameters() if weight.requires_grad],
        trained_head=head.numel() if head.requires_grad or hasattr(model.head, ROWS) else 0,
        adapted=[weight.numel() for weight in lora.adapted_weights(model).values()],
        has_adapted_experts=lora.has_adapted_experts(model),
        quantizable=[layer.weight.numel() for _, layer in quantized_layers(model.lm)],
        linear_weights=sum(layer.weight.numel() for layer in model.modules() if type(layer) is nn.Linear),
        has_plain_head=type(model.head) is nn.Linear,
    )

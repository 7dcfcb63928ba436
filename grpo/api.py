"""The Python interface for one's own scripts: `Config`, `train`, `generate` and `text_model`.

torch is imported by the calls.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from grpo.config import recipe
from grpo.config.arguments import Arguments, resume_argument
from grpo.config.commands import GenerateOptions
from grpo.config.dialects.trl import Translation, translate
from grpo.console import Console
from grpo.data.task import TextModel
from grpo.errors import Problems
from grpo.runtime.process import prepare_process


class Config(recipe.Config):
    """The settings of a run, checked at once. It takes every key of a recipe, and TRL's keys too."""

    _translation: Translation = PrivateAttr()

    def __init__(self, /, **settings: Any) -> None:
        translation = translate(settings)
        problems = Problems(translation.problems)
        with problems.collecting():
            super().__init__(**translation.settings)
        problems.raise_if_any()
        self._translation = translation


def train(config: Config, *, ds: str | Path | dict[str, Any] | None = None, resume: bool | str | Path = False) -> Path:
    """Train, and return the folder of the trained model.

    `ds` is a DeepSpeed config or its file name. `resume` is True, "auto" or a checkpoint, as for `--resume`.
    """
    prepare_process()
    from grpo.commands.train import train_command

    flags = config._translation.with_settings(config.given())
    ds_config = os.fspath(ds) if isinstance(ds, Path) else ds
    return train_command(Arguments(flags, ds=ds_config, resume=resume_argument(resume)))


def generate(model: str | Path, prompts: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
    """Complete the prompts, and return a record for each completion, in order, as `grpo generate --output` writes it.

    A prompt is text, a list of messages, or a row. `options` are that command's flags.
    """
    prepare_process()
    from grpo.functions import forgetting_instances
    from grpo.inference.generator import Generator
    from grpo.inference.model import inference_world

    unusable = options.keys() & {"prompt", "input", "output", "full", "whole", "draft", "alternatives"}
    if unusable:
        raise TypeError(f"generate() takes no '{min(unusable)}': it is given prompts, and returns whole records")
    world = inference_world()
    generator = Generator(
        GenerateOptions(model=os.fspath(model), **options), world, Console(sys.stderr, silent=world.rank > 0)
    )
    if isinstance(prompts, str):
        prompts = [prompts]
    rows = (prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts)
    numbered = ((f"prompt {number}", row) for number, row in enumerate(rows, 1))
    with forgetting_instances():
        return [record for records in generator.run(numbered) for record in records]


def text_model(model: str | Path, device: str = "cpu") -> TextModel:
    """Open a model for a reward's or a script's own use, in this process alone. Its weights load at the first call."""
    import torch

    from grpo.checkpoint.format import locate
    from grpo.inference.model import LoadedModel
    from grpo.inference.settings import inference_config
    from grpo.inference.text_model import LoadedTextModel
    from grpo.runtime.world import World

    console = Console(sys.stderr)
    console.say(f"Opening {model} on {device}, to judge or continue texts.")
    name = locate(os.fspath(model))
    options = GenerateOptions(model=name, cuda_graphs=False)
    loaded = LoadedModel(name, World(torch.device(device)), console, options)
    loaded.prompt_as(inference_config({}, {}))
    return LoadedTextModel(loaded)

"""A GRPO trainer for causal language models.

The names in `__all__` are the whole Python interface. The submodules are internal, and may change.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpo.config.recipe import Config
from grpo.distributed.process import prepare_process
from grpo.errors import GrpoError
from grpo.reporting.callback import Callback
from grpo.trl_style.config import GRPOConfig
from grpo.trl_style.trainer import GRPOTrainer

__all__ = ["Callback", "Config", "GRPOConfig", "GRPOTrainer", "GrpoError", "generate", "train"]


def train(config: Config, *, ds: str | Path | dict[str, Any] | None = None, resume: bool | str | Path = False) -> Path:
    """Train, and return the folder of the trained model.

    `ds` is a DeepSpeed config or its file name. `resume` is True, "auto" or a checkpoint, as for `--resume`.
    """
    prepare_process()
    from grpo.commands.train import train_command
    from grpo.config.arguments import Arguments

    checkpoint = "newest" if resume is True else os.fspath(resume) if resume else None
    ds_config = os.fspath(ds) if isinstance(ds, Path) else ds
    return train_command(Arguments(config.as_flags(), ds=ds_config, resume=checkpoint))


def generate(model: str | Path, prompts: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
    """Complete the prompts, and return a record for each completion, in order, as `grpo generate --output` writes it.

    A prompt is text, a list of messages, or a row. `options` are that command's flags.
    """
    prepare_process()
    from grpo.config.commands import GenerateOptions
    from grpo.console import Console
    from grpo.functions import forgetting_instances
    from grpo.inference.generator import Generator
    from grpo.inference.model import inference_world

    if unusable := options.keys() & {"prompt", "input", "output", "full", "whole", "draft", "alternatives"}:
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

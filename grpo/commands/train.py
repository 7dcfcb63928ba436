"""`grpo train`: from the user's arguments to a finished run, or to a stop that says why."""

from pathlib import Path

from grpo.config.arguments import Arguments
from grpo.run import with_trainer
from grpo.trainer import Trainer


def train_command(arguments: Arguments) -> Path:
    """Train, and return the folder of the trained model."""
    return with_trainer(arguments, Trainer.train)

"""A GRPO trainer for causal language models.

The names in `__all__` are the whole Python interface. The submodules are internal, and may change. To read the code,
start at trainer.py.
"""

from grpo.api import Config, generate, text_model, train
from grpo.errors import GrpoError
from grpo.reporting.callback import Callback
from grpo.trl_style.config import GRPOConfig
from grpo.trl_style.trainer import GRPOTrainer

__all__ = ["Callback", "Config", "GRPOConfig", "GRPOTrainer", "GrpoError", "generate", "text_model", "train"]

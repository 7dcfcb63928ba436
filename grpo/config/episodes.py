"""The settings of episodes with tools or an environment. Training, `grpo generate` and `grpo eval` all have them."""

from typing import Any

from pydantic import Field

from grpo.config.checked import Checked


class EpisodeSettings(Checked):
    tools: list[Any] = []
    """Functions that the model can call, as `file.py:name`."""
    environment_factory: Any = None
    """A class that makes each episode's environment, as `file.py:name`; or several, by the `environment` column."""
    max_tool_calling_iterations: int | None = Field(default=None, ge=0)
    """Answer at most this many of an episode's turns with tool results."""
    max_turns: int | None = Field(default=None, ge=1)
    """The most turns of the model in an episode."""
    tool_timeout: float = Field(default=120.0, gt=0, le=10**6)
    """Seconds for one call of a tool, or of any other method of an environment."""
    tool_workers: int = Field(default=64, ge=0, le=4096)
    """Tool calls that run at once on each rank, up to 4,096. 0 runs them one by one on the main thread."""

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools) or self.environment_factory is not None


EPISODE_KEYS = tuple(EpisodeSettings.model_fields)

"""How a kind of sampler joins a run. docs/extending.md adds one, in one file and one setting."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from grpo.config.recipe import Config, RunConfig
from grpo.console import Console
from grpo.errors import InputError
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.numerics.guard import ForwardGuard
from grpo.runtime.world import World
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.protocol import Sampler
from grpo.types import Ids, Sample

Weights = Iterable[tuple[str, Tensor]]
Logprobs = Callable[[Sequence[Sample], float], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Policy:
    """The model in training, and all that a sampler may ask of it. All ranks call each function together."""

    config: RunConfig
    model: LanguageModel  # inside `model.using_packs(False)`, `model.lm` runs as transformers' own
    files: ModelFiles
    world: World
    console: Console
    guard: ForwardGuard
    gathered: Callable[[], AbstractContextManager[object]]  # inside it, every rank has all of `model`'s weights
    logprobs: Logprobs  # the trainer's log-probs and entropies of some samples, at a temperature
    weights: Callable[[], Weights]  # the current ones, with any adapter merged, named as in the model's files
    publish: Callable[[Weights], Path]  # writes weights to a folder, for a sampler in another process
    check_fast_paths: Callable[[SamplerSettings], SamplerSettings]  # turns on those of the built-in sampler that pass
    interruptible: Callable[[], AbstractContextManager[None]]  # inside it, a signal may end a long wait
    probe_ids: Ids  # a short text, on which to compare a sampler's log-probs with the trainer's
    block_bytes: int  # of the largest block's weights
    has_room_for_gathered: bool = False  # whether the plan leaves ZeRO-3 room for a whole copy, through the update too


@dataclass(frozen=True)
class SamplerMemory:
    """The bytes that a sampler with its own copy of the model takes on a training device."""

    held: float = 0  # all the time
    sampling: float = 0  # in addition, while it takes weights or samples


class Backend:
    """A kind of sampler: it checks the settings, describes itself, plans its memory and builds the sampler.

    A subclass must define `build`. The other defaults suit a sampler that runs the policy's own modules.
    """

    # Otherwise it has a copy of the model. Its log-probs are then corrected for, and it cannot upcast a block.
    runs_the_policy = True
    is_concurrent = False  # whether it builds a `ConcurrentSampler`, which can sample while the learner trains
    can_pause = False  # whether it builds a `PausingSampler`, which can leave completions for the next step
    image_refusal: str | None = None  # why it cannot be shown images, if it cannot

    def __init__(self, config: Config) -> None:
        self.config = config

    def build(self, policy: Policy) -> Sampler:
        """Return the sampler. The policy still has its starting weights, also on a resume."""
        raise InputError(f"The sampler {self.name} must define `build`.")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def pauses(self) -> bool:
        """Whether this run has partial rollouts."""
        return self.can_pause and self.config.steps_ahead > 0

    def describe(self) -> str:
        """Return the line of the run's plan that says what samples."""
        return self.name

    def warnings(self) -> list[str]:
        """Return a line for each setting that has no effect, or that does harm."""
        config = self.config
        is_by_token = config.vllm_importance_sampling_mode.startswith("token")
        if config.steps_ahead <= 1 or (config.vllm_importance_sampling_correction and is_by_token):
            return []
        return [
            "Rollouts from older weights need a correction for each token, or the long ones are lost or biased. "
            "Set vllm_importance_sampling_mode to token_truncate, with vllm_importance_sampling_correction."
        ]

    def describe_staleness(self) -> str:
        steps = self.config.steps_ahead
        if steps > 1:
            return f", up to {steps} steps ahead"
        return ", one step ahead" if steps else ""

    def check_machine(self, world: World, console: Console) -> None:
        """Raise if this machine cannot run the sampler. `grpo check` only warns of that."""

    def prepare_machine(self, world: World, console: Console) -> None:
        """Set up the process, before the run is planned."""
        self.check_machine(world, console)

    def check_model(self, files: ModelFiles) -> None:
        """Raise if the sampler cannot serve this model."""

    def wait_until_ready(self, files: ModelFiles, console: Console) -> None:
        """Wait for whatever samples elsewhere, and raise if it does not fit the run."""

    def memory(self, device_bytes: float, block_bytes: int, largest_bytes: int, *, is_gpu: bool) -> SamplerMemory:
        """Plan a sampler that has its own copy, given the sizes of the device, a block and the largest weight."""
        return SamplerMemory()

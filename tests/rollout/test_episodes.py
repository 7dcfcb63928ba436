import io

import torch

from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.model.loading import load_weights, open_model
from grpo.numerics.guard import ForwardGuard
from grpo.rollout.episodes import EpisodeRunner, RolloutSpec
from grpo.runtime.world import World
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Example, SamplingParams


def test_a_watched_rerun_that_does_not_fail_gives_the_completions(tiny_model):
    """As when only a compiled block overflows: it is not compiled while it is watched."""
    files, world = open_model(tiny_model), World(torch.device("cpu"))
    model = load_weights(files.folder)
    guard = ForwardGuard(model, (), world, Console(io.StringIO()), is_fp16=True)
    episodes = EpisodeRunner(BuiltinSampler(model, SamplerSettings()), PromptBuilder(files), guard, world)
    arguments = [(0, Example("row 1", {"prompt": "say"}))], RolloutSpec(2, 5, (0,), SamplingParams(())), 0
    expected = episodes.run(*arguments)
    model.head.register_forward_hook(
        lambda _module, _inputs, logits: logits if model.is_watched else logits * torch.nan
    )
    assert episodes.run(*arguments) == expected and guard.upcast_blocks == ()

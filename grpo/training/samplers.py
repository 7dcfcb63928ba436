"""Make the sampler that a run asks for, and hand over from vLLM to the built-in one when it overflows."""

from dataclasses import dataclass
from functools import partial

from grpo.checkpoint.vllm_weights import WeightsFolder, vllm_weights
from grpo.console import Console
from grpo.distributed.signals import StopSignal
from grpo.distributed.world import World
from grpo.engine.engine import Engine
from grpo.errors import SamplerError
from grpo.fast_paths.choose import PathChooser
from grpo.numerics.guard import ForwardGuard
from grpo.sampling.builtin import BuiltinSampler
from grpo.sampling.protocol import Sampler, SamplerOverflow
from grpo.sampling.settings import SamplerSettings
from grpo.sampling.vllm import backend
from grpo.training.plan import Plan
from grpo.types import TrainState


def prepare_for_vllm(plan: Plan, state: TrainState, world: World, console: Console) -> bool:
    """Return whether vLLM will sample. Check, before the model loads, that any server is up and fits the run."""
    config = plan.config
    if config.use_vllm and config.precision == "fp16" and state.numerics.upcast_blocks:
        _leave_vllm(f"{state.numerics.upcast_blocks[0]} overflows fp16", plan, console)
        return False
    world.together(lambda: backend.check_servers(config, plan.files, console))
    return config.use_vllm


@dataclass(frozen=True)
class Samplers:
    """Makes either sampler for a loaded policy. All ranks call each method together."""

    plan: Plan
    policy: Engine
    paths: PathChooser
    console: Console

    def builtin(self) -> Sampler:
        """Check the sampler's fast paths, which needs the whole model on each rank, as sampling will."""
        config, said = self.plan.config, self.paths.fallbacks()
        budgets = SamplerSettings(
            int(config.sampler_cache_tokens), int(config.micro_batch_tokens), bool(config.sampler_merges_adapter)
        )
        with self.policy.gathered():
            settings = self.paths.for_sampling(budgets, compiled=config.torch_compile, cuda_graphs=config.cuda_graphs)
            self.paths.check_sampled_images(settings)
        for line in self.paths.fallbacks():
            if line not in said:
                self.console.say(line)
        return BuiltinSampler(self.policy.model, settings, gather_weights=self.policy.gathered)

    def vllm(self, guard: ForwardGuard, folder: WeightsFolder, stop_signal: StopSignal) -> Sampler:
        plan, policy, memory = self.plan, self.policy, self.plan.memory
        weights = partial(vllm_weights, policy.model, policy.optimizer_state, plan.files, policy.world)
        return backend.make_sampler(
            plan.config, plan.files, policy, weights, guard, policy.world, self.console,
            probe_ids=self.paths.ids, block_bytes=memory.size.largest_block * memory.itemsize, publish=folder.publish,
            interruptible=stop_signal.interruptible,
        )  # fmt: skip

    def fall_back(self, overflow: SamplerOverflow) -> Sampler:
        _leave_vllm(str(overflow), self.plan, self.console)
        return self.builtin()


def _leave_vllm(cause: str, plan: Plan, console: Console) -> None:
    problem, memory = f"{cause}, and vLLM cannot compute a block in fp32.", plan.memory
    if not memory.has_room_to_fall_back:
        advice = "Resume with --precision bf16, on the server too." if plan.config.precision == "fp16" else ""
        raise SamplerError(
            f"{problem} The built-in sampler can, but it would need {memory.peak_after_falling_back / 1e9:.1f} GB on "
            f"each rank, and {memory.target.free_bytes / 1e9:.1f} GB is free. {advice or 'Check the model.'}"
        )
    console.warn(f"{problem} The run goes on with the built-in sampler.")

"""How the built-in sampler joins a run."""

from dataclasses import replace

from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.sampling.backend import Backend, Policy
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import SamplerSettings


class BuiltinBackend(Backend):
    can_pause = True

    def build(self, policy: Policy) -> BuiltinSampler:
        config = policy.config
        budgets = SamplerSettings(config.sampler_cache_tokens, config.micro_batch_tokens, config.sampler_merges_adapter)
        settings = policy.check_fast_paths(budgets)
        keeps_addresses = policy.has_room_for_gathered and settings.cuda_graphs and settings.decode_kernel
        return BuiltinSampler(policy.model, replace(settings, keeps_addresses=keeps_addresses), policy.gathered)

    def describe(self) -> str:
        changed = set(self.config.changed_keys()) - DEFAULTS.keys()  # TRL's defaults are no choice of the user's
        if self.pauses:
            changed = {key for key in changed if not key.startswith("vllm_importance_sampling")}
        has_vllm_settings = any(key.startswith("vllm_") for key in changed)
        idle = "; the vllm_ settings have no effect without use_vllm" if has_vllm_settings else ""
        return f"built in{self.describe_staleness()}{idle}"

    def warnings(self) -> list[str]:
        lines = super().warnings()
        if self.config.max_concurrent_rollouts:
            lines.append("max_concurrent_rollouts has no effect without a server.")
        return lines

"""How the built-in sampler joins a run."""

from grpo.config.dialects.trl_keys import DEFAULTS
from grpo.sampling.backend import Backend, Policy
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import SamplerSettings


class BuiltinBackend(Backend):
    def build(self, policy: Policy) -> BuiltinSampler:
        config = policy.config
        budgets = SamplerSettings(config.sampler_cache_tokens, config.micro_batch_tokens, config.sampler_merges_adapter)
        return BuiltinSampler(policy.model, policy.check_fast_paths(budgets), gather_weights=policy.gathered)

    def describe(self) -> str:
        changed = set(self.config.changed_keys()) - DEFAULTS.keys()  # TRL's defaults are no choice of the user's
        has_vllm_settings = any(key.startswith("vllm_") for key in changed)
        return "built in" + ("; the vllm_ settings have no effect without use_vllm" if has_vllm_settings else "")

    def warnings(self) -> list[str]:
        return (
            ["max_concurrent_rollouts has no effect without a server."] if self.config.max_concurrent_rollouts else []
        )

"""The slow parts of start-up, done once in the process that the tests' ranks fork from."""

import importlib

import deepspeed

for module in [
    "grpo.commands.train",
    "grpo_rewards",
    "tests.faults",
    "tests.launch",
    "pytest",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
]:
    importlib.import_module(module)
len(deepspeed.ops.__compatible_ops__)

"""The slow parts of start-up, done once in the process that the tests' ranks fork from."""

import gc
import importlib

import deepspeed
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from grpo.config.files import read_settings, shipped_config
from grpo.reporting import templates
from grpo_rewards.lyrics.languages import is_in_language
from grpo_rewards.lyrics.sounds import count_syllables

for module in [
    "grpo.commands.train",
    "grpo.commands.evaluate",
    "grpo.commands.generate",
    "tests.support.faults",
    "tests.support.launch",
    "pandas",  # pyarrow imports it for its first array
    "peft",
    "pytest",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen2.tokenization_qwen2",
]:
    importlib.import_module(module)
len(deepspeed.ops.__compatible_ops__)
get_checkpoint_conversion_mapping("llama")  # its first call compiles a thousand patterns
templates._environment().get_template("reporting/report.html")
read_settings(shipped_config("quickstart.yaml"))  # loads chardet's tables
is_in_language("moon", "en")  # loads langid's model
count_syllables("moon")  # loads the dictionary
gc.freeze()  # or each collection in a rank would walk, and so copy, all that was imported

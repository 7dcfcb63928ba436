"""The GPU recipes and the 24 GB jobs at full size, on the meta device, in a model of the caching allocator.

The plan, the prefill, a decode step and the passes are the real ones. What the plan holds all the time lies
outside the allocator, and DeepSpeed's buffers and a merge's are tensors of the planned sizes.
"""

import json
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch
import yaml

from grpo.config.recipe import Config
from grpo.engine.layout import Layout
from grpo.memory.advice import with_choices
from grpo.memory.estimate import Estimate
from grpo.memory.model_size import model_size
from grpo.memory.target import Target
from grpo.memory.workload import Workload
from grpo.model.loading import cast_weights, open_model
from grpo.model.patches import patch_for_training
from grpo.sampling.builtin import weights
from grpo.sampling.builtin.paged import PagedDecoder
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Request, Sample, SamplingParams
from tests.memory.test_estimate import without_weights
from tests.support.caching_allocator import CachingAllocator
from tests.support.launch import ROOT

pytestmark = pytest.mark.slow

PROMPT_TOKENS = 200
SIZES = ("prompts_per_step", "num_generations", "max_completion_length", "beta", "gradient_checkpointing", "use_vllm")
LORA = {"lora_rank": 16, "max_completion_length": 2048}
# The shape, the recipe or the settings, the DeepSpeed config, the cards, and the GB of each.
JOBS = {
    "reasoning-8b": ("8B", "reasoning-8b.yaml", "ds_zero2.json", 8, 80),
    "reasoning-32b": ("32B", "reasoning-32b.yaml", "ds_zero3.json", 16, 80),
    "lyrics-3b": ("3B", "lyrics-qwen2.5-3b.yaml", "ds_zero2.json", 2, 80),
    "lyrics-3b on 24 GB": ("3B", "lyrics-qwen2.5-3b.yaml", "ds_zero3_offload.json", 2, 24),
    "4B LoRA": ("4B", LORA, "ds_config.json", 1, 24),
    "8B LoRA": ("8B", LORA, "ds_config.json", 1, 24),
    "8B QLoRA": ("8B", LORA | {"load_in_4bit": True}, "ds_config.json", 1, 24),
}


class Job:
    def __init__(self, folder, shape, settings, ds, cards, gigabytes):
        if isinstance(settings, str):
            recipe = yaml.safe_load((ROOT / "configs" / settings).read_text())
            settings = {key: recipe[key] for key in (*SIZES, "vllm_mode") if key in recipe}
        asked = Config(model="m", data="d", precision="bf16", max_prompt_length=PROMPT_TOKENS, **settings)
        files, target = (
            open_model(without_weights(folder, shape), needs_weights=False),
            Target.of_cards(cards, gigabytes),
        )
        layout = Layout(json.loads((ROOT / "configs" / ds).read_text()), [])
        workload = Workload(PROMPT_TOKENS, PROMPT_TOKENS, held_out_rows=128)
        self.plan = with_choices(Estimate(asked, model_size(files, asked, target), layout, target, workload))
        self.config = config = self.plan.config
        self.rng = random.Random(0)

        self.model = model = files.skeleton()
        with torch.device("meta"):
            patch_for_training(
                model, files, config.replace(load_in_4bit=False), model.device, None, has_warm_start=False
            )
        cast_weights(model, torch.bfloat16, model.device)
        model.use_packs(True)
        model.uses_flash = True
        model.fuse_layers(is_on=True)
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        budgets = config.sampler_cache_tokens, config.micro_batch_tokens, config.sampler_merges_adapter
        settings = SamplerSettings(*budgets, paged=True, decode_kernel=True, fused_layers=True)
        self.sampler = BuiltinSampler(model, settings, self.gathered)

    def ids(self, length):
        return tuple(self.rng.choices(range(1000), k=length))

    @contextmanager
    def gathered(self):
        copies = [torch.empty_like(weight) for weight in self.model.parameters()] if self.plan.gathered else []
        yield
        copies.clear()

    @torch.no_grad()
    def sample(self, load):
        if self.config.use_vllm:
            return
        prompts = [self.ids(PROMPT_TOKENS) for _ in range(load.prompts)] * load.group_size
        sequences = [SequenceState(n, Request(ids, load.completion_tokens, (n,))) for n, ids in enumerate(prompts)]
        with self.sampler.sync_weights(0):
            decoder = PagedDecoder(
                self.model, sequences, SamplingParams(()), self.sampler.settings, keeps_finished=False
            )
            with self.model.fusion.sampling(is_on=True):
                decoder._prefill(decoder.scheduler.admit())
                decoder.runner._step(decoder.cache, decoder.runner.max_sequences, 0)
            torch.accelerator.empty_cache()  # as the capture of a CUDA graph does
            del decoder

    def update(self):
        plan, length = self.plan, self.config.max_completion_length
        count = max(1, plan.micro_batch_tokens // (PROMPT_TOKENS + length))
        samples = [Sample(self.ids(PROMPT_TOKENS), self.ids(length), (True,) * length) for _ in range(count)]
        in_transit = plan.itemsize * (plan.size.trained_head + max(plan.size.trained))  # autograd makes these itself
        gradients = buffer(plan.gradients_in_update - in_transit)
        self.model(samples, 1.0)[0].sum().backward()
        del gradients
        buffer(plan.phases["the optimizer's step"])


def buffer(size):
    return torch.empty(max(0, int(size)), dtype=torch.uint8, device="meta")


@pytest.mark.parametrize("name", JOBS)
def test_three_steps_and_an_evaluation_fit_the_card(tmp_path, monkeypatch, name):
    job = Job(tmp_path, *JOBS[name])
    plan = job.plan
    monkeypatch.setattr(weights, "merged_in_place", lambda *_: nullcontext(len(buffer(plan.merge_bytes))))
    kept_graphs = plan.states.get("the sampler's CUDA graphs", 0)  # the decode step here allocates them itself
    spare = plan.target.free_bytes - sum(plan.states.values()) - plan.libraries + kept_graphs
    with CachingAllocator(spare, [*job.model.parameters(), *job.model.buffers()]).install(monkeypatch) as allocator:
        for step in range(3):
            job.sample(plan.step_load)
            job.update()
            if step == 1:
                job.sample(plan.workload.evaluation(job.config, plan.target.ranks))
    assert max(plan.phases.values()) / 2 < allocator.peak <= spare

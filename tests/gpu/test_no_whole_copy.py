"""With a server on ZeRO-3, no rank holds the whole model."""

import gc
import re
from contextlib import contextmanager

import pytest
import torch

from grpo.checkpoint import shards
from grpo.checkpoint.export import ModelWriter
from grpo.checkpoint.save import Checkpointer
from grpo.engine.engine import Engine
from grpo.memory import estimate, target
from grpo.model.experts import dealing_out_experts
from grpo.model.loading import load_weights
from grpo.runtime.world import World
from grpo.sampling.vllm.server import ServerEngine
from tests.support import faults, pretend_gpu
from tests.support.launch import assert_identical
from tests.support.pretend_gpu import Memory
from tests.support.tiny import make_lm, save_model, write_rows
from tests.support.vllm_servers import StandIn

pytestmark = pytest.mark.launches
DEEP = {"num_hidden_layers": 10, "hidden_size": 64, "intermediate_size": 256}


def print_what_is_gathered():
    """Print each new peak of the whole weights' bytes, and what each sync and save adds to the device's memory."""
    pretend_gpu.install()
    weights, start, add, peak = [], Engine.__init__, Memory.add, [0]

    def started(self, model, *arguments):
        start(self, model, *arguments)
        weights.extend(model.parameters())

    def adding(size):
        add(size)
        if size > 2000 and (whole := sum(torch.Tensor.untyped_storage(w).nbytes() for w in weights)) > peak[0]:
            peak[0] = whole
            print("gathered", whole, flush=True)

    @contextmanager
    def measuring(name):
        gc.collect()
        Memory.peak = before = Memory.live
        yield
        print(name, Memory.peak - before, flush=True)

    Engine.__init__, Memory.add = started, adding
    for owner, name in ((ServerEngine, "load"), (Checkpointer, "save"), (ModelWriter, "write_final")):
        setattr(owner, name, measuring(name)(getattr(owner, name)))


@pytest.mark.parametrize("settings", [{"gradient_checkpointing": True}, {"lora_rank": 2, "beta": 0}])
def test_the_gathered_bytes_stay_under_three_blocks_and_the_embeddings(toy, tmp_path, settings):
    lm = make_lm(**DEEP)
    block, whole = (sum(weight.nbytes for weight in part.parameters()) for part in (lm.model.layers[0], lm))
    run = toy(model=save_model(tmp_path / "model", lm), max_steps=2, prompts_per_step=2, num_generations=2, **settings)
    with StandIn(run.settings["model"]) as server:
        output = run.train(*server.flags, ranks=2, stage=3, faults=[print_what_is_gathered], timeout=300).read("*.out")
    for name in ("gathered", "load", "save", "write_final"):
        peak = max(map(int, re.findall(rf"^{name} (\d+)$", output, re.M)))
        print(f"{name}: {peak / block:.2f} blocks")
        assert 0 < peak < 3 * block + (whole - 10 * block), name


def little_memory():
    estimate.CPU_LIBRARY_BYTES, target.free_bytes = 0, lambda device: 1e4


def test_an_overflow_stops_the_run_if_the_built_in_sampler_cannot_fit(toy, tmp_path):
    model = save_model(tmp_path / "model", faults.lm_that_overflows_on_one_token())
    run = toy(model=model, data=write_rows(tmp_path / "rows.jsonl", [{"prompt": "a<|im_end|>"}]), precision="fp16")
    with StandIn(model, "fp16") as server:
        error = run.train(*server.flags, ranks=2, stage=3, faults=[little_memory], code=2).err
    assert "The built-in sampler can, but it would need" in error and "--precision bf16" in error


def print_each_write():
    shards.SHARD_BYTES, save_file = 2**13, shards.save_file
    shards.save_file = lambda tensors, path, **options: print("writes", path) or save_file(tensors, path, **options)


def test_all_ranks_share_the_writing_of_a_checkpoint_that_one_rank_resumes(toy):
    shared, plain = toy("shared", max_steps=1), toy("plain", max_steps=1)
    ranks = shared.train(ranks=3, stage=3, faults=[print_each_write])
    counts = [len(re.findall(r"writes .*checkpoint-1/", ranks.read(f"{rank}.out"))) for rank in range(3)]
    assert max(counts) - min(counts) <= 2 < min(counts)
    assert sum(counts) == len(list(shared.path.glob("checkpoint-1/*.safetensors")))
    plain.train(ranks=3, stage=3)
    assert_identical(shared.tensors(1), plain.tensors(1))
    shared.train("--resume", "--max_steps", 2)


def test_each_rank_keeps_only_its_share_of_the_fused_experts(tmp_path):
    lm = make_lm("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, num_hidden_layers=6)
    save_model(tmp_path / "model", lm)
    held = []
    for rank in range(3):
        with dealing_out_experts(World(torch.device("cpu"), rank, 3)):
            experts = {
                name: own for name, own in load_weights(tmp_path / "model").lm.named_parameters() if own.dim() == 3
            }
        held.append([name for name, own in experts.items() if own.untyped_storage().nbytes() > own[0].nbytes])
        assert all(experts[name].equal(lm.get_parameter(name)) for name in held[-1])
    assert sorted(sum(held, [])) == sorted(experts) and list(map(len, held)) == [4, 4, 4]

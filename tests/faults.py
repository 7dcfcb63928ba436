"""Faults to inject: broken models, and patches that a rank applies to itself before it starts."""

import errno
import json
import os
import signal
import time
from pathlib import Path

import torch

from grpo.checkpoint import format as checkpoint
from grpo.checkpoint import shards
from grpo.model.language_model import LanguageModel
from grpo.training import loop, warm_start
from tests.tiny import make_lm, make_tokenizer

END_OF_TURN = 2


def on_rank(rank):
    return rank is None or os.environ["RANK"] == str(rank)


def overflowing_lm(family="llama"):
    """Its first MLP puts values beyond 65,504 into the residual stream; in fp32 it is a sound model."""
    lm = make_lm(family)
    for name, weight in lm.named_parameters():
        if ".0.mlp." in name and name.endswith("weight") and "gate" not in name:
            weight.data *= 500
    return lm


def lm_that_overflows_on_one_token():
    """Only a prompt that holds the end-of-turn token overflows. That token is never fed back after being drawn."""
    lm = make_lm()
    block, embeddings = lm.model.layers[0], lm.model.embed_tokens.weight.data
    embeddings[:, 0], block.self_attn.o_proj.weight.data[0] = 0, 0
    embeddings[END_OF_TURN, 0] = 10
    block.mlp.gate_proj.weight.data[0, 0] = block.mlp.up_proj.weight.data[0, 0] = 100
    return lm


def lm_with_huge_gradients():
    """The first norm magnifies the gradient of its tiny input beyond fp16, even at a loss scale of 1."""
    lm = make_lm(rms_norm_eps=1e-20)
    lm.model.embed_tokens.weight.data *= 2e-6
    return lm


def multiply_gradient(factor, prompt_text=None, rank=None):
    """Of every completion, or of those whose prompt ends in `prompt_text`."""
    forward, ending = LanguageModel.forward, tuple(make_tokenizer().encode(prompt_text or ""))

    def faulty(self, pairs, temperature):
        logprobs, entropy = forward(self, pairs, temperature)
        if logprobs.requires_grad and on_rank(rank):
            hit = [not ending or pair.prompt[-len(ending) :] == ending for pair in pairs for _ in pair.completion]
            logprobs.register_hook(lambda grad: torch.where(torch.tensor(hit), grad * factor, grad))
        return logprobs, entropy

    LanguageModel.forward = faulty


def shift_log_probs(shift, of_tokens, rank=None, reference_only=False):
    """Add to the log-probs of the first token ("first"), or of completions that were cut off ("truncated")."""
    forward = LanguageModel.forward

    def faulty(self, pairs, temperature):
        logprobs, entropy = forward(self, pairs, temperature)
        hit = [len(pair.completion) == 10 and pair.completion[-1] > 2 for pair in pairs for _ in pair.completion]
        hit = torch.tensor(hit) if of_tokens == "truncated" else torch.arange(len(logprobs)) == 0
        active = on_rank(rank) and not (reference_only and logprobs.requires_grad)
        return torch.where(hit & active, logprobs + shift, logprobs), entropy

    LanguageModel.forward = faulty


def before_step(step, action, rank=None):
    """Call `action(run)` when a step's rollouts have been drawn."""
    learn = loop.learn

    def faulty(run, *args):
        if run.progress.step + 1 == step and on_rank(rank):
            action(run)
        return learn(run, *args)

    loop.learn = faulty


def break_a_weight(run):
    weight = run.engine.model.lm.model.norm.weight
    getattr(weight, "ds_tensor", weight).data[0] = torch.nan


def break_masters_after_step(step):
    """Between the update and the save, where no pass can notice."""
    record_step = loop.record_step

    def faulty(run, *args):
        record_step(run, *args)
        if run.progress.step == step:
            name, master = next(run.engine.state.masters())
            run.engine.state.load_master(name, torch.full_like(master, torch.inf))

    loop.record_step = faulty


def break_gradients(_run):
    multiply_gradient(torch.nan)


def record_groups(path):
    learn = loop.learn

    def recording(run, groups, *args):
        if on_rank(0):
            rows = [
                [[o.prompt_ids, o.completion_ids, r] for o, r in zip(g.rollouts, g.rewards, strict=True)]
                for g in groups
            ]
            Path(path).write_text(json.dumps(rows))
        return learn(run, groups, *args)

    loop.learn = recording


def signal_at_call(owner, name, count, number=signal.SIGKILL, rank=None):
    """The process signals itself just before the nth call of a method."""
    method, calls = getattr(owner, name), []

    def counting(*args, **kwargs):
        calls.append(None)
        if len(calls) == count and on_rank(rank):
            os.kill(os.getpid(), number)
        return method(*args, **kwargs)

    setattr(owner, name, counting)


def kill_after_one_update(run):
    signal_at_call(run.engine, "begin_update", 2)


def kill_before_warm_step(step):
    signal_at_call(warm_start, "_demonstrations", step)


def kill_before_writing_shard(count):
    signal_at_call(shards, "save_file", count)


def fill_disk_after(files):
    save_file, written = shards.save_file, []

    def failing(tensors, path, **options):
        written.append(path)
        if len(written) > files:
            Path(path).write_bytes(b"half a shard")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path, **options)

    shards.save_file = failing


def limit_file_size(size):
    """The operating system itself refuses the write, inside whichever library makes it."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def small_shards_and_slow_saves(seconds=0.0):
    shards.SHARD_BYTES, seal = 2**15, checkpoint.seal
    checkpoint.seal = lambda folder: (time.sleep(seconds), seal(folder))

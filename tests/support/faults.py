"""Faults to inject: broken models, and patches that a rank applies to itself before it starts."""

import errno
import os
import signal
import time
from pathlib import Path

import torch

from grpo.checkpoint import save, shards
from grpo.engine.engine import Engine, FrozenEngine
from grpo.model.language_model import LanguageModel
from grpo.rollout.collector import Collector
from grpo.sampling.builtin import runners
from grpo.training.warm_start import Demonstrations
from tests.support.tiny import make_lm, make_tokenizer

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


def lm_that_overflows_on_one_token(**settings):
    """Only a prompt that holds the end-of-turn token overflows. That token is never fed back after being drawn."""
    lm = make_lm(**settings)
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

    def faulty(self, samples, temperature, *read):
        logprobs, entropy = forward(self, samples, temperature, *read)
        if logprobs.requires_grad and on_rank(rank):
            hit = [not ending or s.prompt_ids[-len(ending) :] == ending for s in samples for _ in s.completion_ids]
            logprobs.register_hook(lambda grad: torch.where(torch.tensor(hit), grad * factor, grad))
        return logprobs, entropy

    LanguageModel.forward = faulty


def shift_log_probs(shift, of_tokens, rank=None, reference_only=False):
    """Add to the log-probs of the first token ("first"), or of completions that were cut off ("truncated")."""
    forward = LanguageModel.forward

    def faulty(self, samples, temperature, *read):
        logprobs, entropy = forward(self, samples, temperature, *read)
        hit = [len(s.completion_ids) == 10 and s.completion_ids[-1] > 2 for s in samples for _ in s.completion_ids]
        hit = torch.tensor(hit) if of_tokens == "truncated" else torch.arange(len(logprobs)) == 0
        active = on_rank(rank) and not (reference_only and logprobs.requires_grad)
        return torch.where(hit & active, logprobs + shift, logprobs), entropy

    LanguageModel.forward = faulty


def instances_of(*classes):
    """A list that receives each instance as it is made."""
    made = []

    def recording(construct):
        def init(self, *args, **kwargs):
            construct(self, *args, **kwargs)
            made.append(self)

        return init

    for cls in classes:
        cls.__init__ = recording(cls.__init__)
    return made


def before_step(step, action, rank=None):
    """Call `action([policy, reference])`, with their engines, when a step's rollouts have been drawn."""
    engines, next_batch = instances_of(Engine, FrozenEngine), Collector.next_batch

    def faulty(self, state):
        batch = next_batch(self, state)
        if state.step + 1 == step and on_rank(rank):
            action(engines)
        return batch

    Collector.next_batch = faulty


def before_each_draw(action):
    """Call `action(logits)` before the sampler draws, but not in the checks at start-up, which have no stop token."""
    draw_tokens = runners.draw_tokens

    def faulty(logits, uniform, params):
        if params.stop_ids:
            action(logits)
        return draw_tokens(logits, uniform, params)

    runners.draw_tokens = faulty


def break_a_weight(engines):
    weight = engines[0].model.lm.model.norm.weight
    getattr(weight, "ds_tensor", weight).data[0] = torch.nan


def break_masters_after_update(count):
    """Between the update and the save, where no pass can notice."""
    step = Engine.step

    def faulty(self, **options):
        grad_norm, state = step(self, **options), self.optimizer_state
        if state.updates == count:
            name, master = next(state.masters())
            state.load_master(name, torch.full_like(master, torch.inf))
        return grad_norm

    Engine.step = faulty


def break_gradients(_engines):
    multiply_gradient(torch.nan)


def signal_at_call(owner, name, count, number=signal.SIGKILL, rank=None):
    """The process signals itself just before the nth call of a method."""
    method, calls = getattr(owner, name), []

    def counting(*args, **kwargs):
        calls.append(None)
        if len(calls) == count and on_rank(rank):
            os.kill(os.getpid(), number)
        return method(*args, **kwargs)

    setattr(owner, name, counting)


def kill_after_one_update(engines):
    signal_at_call(engines[0], "begin_update", 2)


def kill_at_once(_engines):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before_warm_step(step):
    signal_at_call(Demonstrations, "next_batch", step)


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


def before_each_seal(action):
    seal = save.seal  # the name that the Checkpointer calls
    save.seal = lambda *arguments: (action(), seal(*arguments))


def small_shards_and_slow_saves(seconds=0.0):
    shards.SHARD_BYTES = 2**15
    before_each_seal(lambda: time.sleep(seconds))

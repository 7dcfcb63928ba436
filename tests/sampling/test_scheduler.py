import random
import re

import pytest

from grpo.sampling.builtin import paged, scheduler
from grpo.sampling.builtin.runners import FixedShapeRunner
from grpo.sampling.builtin.scheduler import Scheduler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.types import Request, SamplingParams
from tests.memory.test_estimate import plan, plan_3b  # noqa: F401


def run_to_the_end(requests, lengths, cache_tokens, reserve, before_decoding=lambda schedule, admitted: None):
    """As the paged decoder, with no model. Sequence i stops after `lengths[i]` tokens. Returns the decode steps."""
    sequences, steps = [SequenceState(index, request) for index, request in enumerate(requests)], 0
    schedule = Scheduler(sequences, cache_tokens, reserve)
    while schedule.waiting or schedule.running:
        admitted = schedule.admit()
        before_decoding(schedule, admitted)
        count = min(FixedShapeRunner.tokens_per_sync, *(sequence.remaining for sequence in schedule.running))
        schedule.make_room(count)
        for sequence in schedule.running:
            numbers = range(len(sequence.completion_ids) + 1, len(sequence.completion_ids) + count + 1)
            sequence.extend(
                [0 if n == lengths[sequence.index] else 9 + sequence.index for n in numbers],
                [0.0] * count,
                SamplingParams((0,)),
            )
        steps += count
        schedule.retire()
    assert [len(sequence.completion_ids) for sequence in sequences] == lengths and not schedule.pages.holders.any()
    assert sorted(schedule.pages.free) == list(range(len(schedule.pages.holders)))
    return steps


@pytest.mark.parametrize("seed", range(30))
def test_a_slot_is_shared_only_by_sequences_with_the_same_past_and_every_page_comes_back(seed):
    rng = random.Random(seed)
    prompts = [(1,) * rng.randint(1, 40) + (2,) * rng.randint(0, 20) for _ in range(5)]
    requests = [Request(prompt, rng.randint(1, 80), (0,)) for prompt in prompts for _ in range(rng.randint(1, 5))]

    def check(schedule, _admitted):
        pasts = {}
        for sequence in schedule.running:
            for position, slot in enumerate(sequence.slots.tolist()):
                past = (
                    sequence.token_ids[: position + 1]
                    if position < sequence.position
                    else (sequence.index, "to be written")
                )
                assert pasts.setdefault(slot, past) == past and slot // scheduler.PAGE_TOKENS not in schedule.pages.free

    lengths = [rng.randint(1, request.max_tokens) for request in requests]
    run_to_the_end(requests, lengths, rng.choice([1, 100, 200, 400]), rng.choice([0.05, 0.25, 1]), check)


def test_the_worked_example(monkeypatch):
    monkeypatch.setattr(scheduler, "PAGE_TOKENS", 4)
    sequences = [
        SequenceState(index, Request(tuple(text), 2, (0,))) for index, text in enumerate([b"ABCDEF", b"ABCDEF", b"ABG"])
    ]
    schedule = Scheduler(sequences, 16, reserve=1)
    assert list(schedule.admit().values()) == [0, 5, 2]
    assert [sequence.slots.tolist() for sequence in sequences] == [
        [*range(8)],
        [*range(5), 8, 9, 10, 11],
        [0, 1, 12, 13, 14, 15],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("shortest", [100, 768])
def test_the_3b_recipe_on_a_16_gb_card_needs_few_decode_steps(plan_3b, shortest):  # noqa: F811
    """A rank's 8 groups of 8, down to the worst case, in which every completion reaches its limit."""
    budget = int(re.search(r"KV cache of up to (\d+)", plan_3b("ds_zero3_offload.json", 16))[1])
    requests = [Request((1,) * 130 + (2 + group,) * 70, 768, (0,)) for group in range(8) for _ in range(8)]
    rng = random.Random(0)
    steps = run_to_the_end(requests, [rng.randint(shortest, 768) for _ in requests], budget, paged.GPU_RESERVE)
    print(f"{steps} decode steps with a cache of {budget} tokens")
    assert steps <= 3350 // 2

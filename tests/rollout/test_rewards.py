import asyncio
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from grpo.errors import InputError, RewardError
from grpo.rollout.collector import _tasks_of
from grpo.rollout.rewards import Scorer
from grpo.types import Example, Group, Rollout
from tests.data.test_chat import user
from tests.support.tiny import make_tokenizer


def make_group(n):
    messages = [{"role": "assistant", "content": "ab"[:n]}]
    rollout = Rollout((9,), (4, 5)[:n], (True,) * n, (-1.0,) * n, messages, "length", 0)
    return Group(Example(f"row {n}", {"prompt": user("q"), "n": n}), [rollout])


def score(*functions, weights=None):
    groups = Scorer(functions, weights, make_tokenizer()).score([make_group(1), make_group(2)], step=3)
    return [group.rollouts[0] for group in groups]


def test_a_function_gets_the_keywords_that_it_accepts():
    seen = {}
    score(lambda **keywords: seen.update(keywords) or [0, 0], lambda n, missing=1: n)
    assert seen.pop("tokenizer").eos_token == "<|end|>"
    assert seen.pop("trainer_state").global_step == 0 and callable(seen.pop("log_metric")) and seen.pop("log_extra")
    assert seen == {
        "prompts": [user("q")] * 2, "prompt": [user("q")] * 2, "n": [1, 2], "step": 3, "completion_ids": [[4], [4, 5]],
        "completion_mask": [[1], [1, 1]],
        "completions": [[{"role": "assistant", "content": text}] for text in ("a", "ab")],
    }  # fmt: skip


def test_the_total_is_the_weighted_sum_of_the_numbers_given():
    async def awaited(n):
        return [None, 10]

    scores = score(lambda n: np.array(n), awaited, lambda n: torch.tensor([math.nan, math.inf]), weights=[2, 0.5, 1])
    assert [rollout.reward for rollout in scores] == [2, 9]
    assert scores[0].rewards == {"<lambda>": 1, "awaited": None, "<lambda>_3": pytest.approx(math.nan, nan_ok=True)}
    assert math.isnan(scores[1].rewards["<lambda>_3"])
    assert [rollout.reward for rollout in score(lambda: [None, math.nan])] == [None, None]


@pytest.mark.parametrize(("result", "count"), [([1.0], 1), (1.0, 1), (None, 1), (["1", "2"], 2), ([[1], [2]], 2)])
def test_a_wrong_result_names_the_function_and_both_counts(result, count):
    def judge():
        return result

    with pytest.raises(RewardError, match=f"'judge' returned {count} .* for 2 completions"):
        score(judge)


def test_a_missing_column_lists_the_columns():
    with pytest.raises(InputError, match="needs the column 'solution'.*prompt, n"):
        score(lambda completions, solution: [0, 0])


def test_an_exception_names_the_row_and_keeps_its_traceback():
    def judge(n):
        return [1 / (2 - own) for own in n]

    with pytest.raises(
        RewardError, match=r"(?s)'judge' raised on row 2, at step 3.*1 / \(2 - own\).*ZeroDivisionError"
    ):
        score(judge)


def test_a_chained_exception_keeps_its_cause():
    def judge():
        try:
            return {}["verdict"]
        except KeyError as error:
            raise RuntimeError("the judge failed") from error

    with pytest.raises(RewardError, match="(?s)KeyError: 'verdict'.*direct cause.*the judge failed"):
        score(judge)


def test_an_exit_is_an_error_like_any_other_in_an_async_function_too():
    async def awaited():
        sys.exit(0)

    for function in (lambda: sys.exit(0), awaited):
        with pytest.raises(RewardError, match="(?s)raised on row 1.*SystemExit: 0"):
            score(function)


def test_each_call_has_its_own_copies():
    def edits(prompts, completions, completion_ids, n):
        prompts[0][0]["content"] = completions[0][0]["content"] = "edited"
        completion_ids[0].clear()
        return [n.pop(), n.pop()]

    groups, seen = [make_group(1), make_group(2)], {}
    Scorer([edits, lambda **keywords: seen.update(keywords) or [0, 0]], None, None).score(groups, step=1)
    assert "edited" not in str(seen) and (seen["completion_ids"][0], seen["n"]) == ([4], [1, 2])
    assert groups == [make_group(1), make_group(2)]


def test_async_functions_run_at_once():
    barrier = asyncio.Barrier(2)

    async def meets(n):
        await asyncio.wait_for(barrier.wait(), 5)
        return n

    assert [rollout.reward for rollout in score(meets, lambda: [0, 0], meets)] == [2, 4]


def test_a_column_wins_over_the_keywords_of_episodes():
    group = make_group(1)
    group.example.row.update(completion_mask=5, environments=7)
    scorer = Scorer([lambda completion_mask, environments: [completion_mask[0] * environments[0]]], None, None)
    assert scorer.score([group], step=1)[0].rewards == [35]


@pytest.mark.parametrize(
    ("extra_scores", "weight", "tasks"),
    [
        ([[1, 0], [None, None]], 1, 2),
        ([[1, 0], [None, None]], 0, 1),  # it is only logged
        ([[None, 1], [None, None]], 1, 1),  # a bonus for right answers
        ([[1, "fails"], [None, None]], 1, 2),
    ],
)
def test_only_a_function_that_goes_by_the_row_tells_tasks_apart(extra_scores, weight, tasks):
    def rollout(score):
        rewards = {"main": 0.5, "extra": None if score == "fails" else score}
        return SimpleNamespace(rewards=rewards, failures={"extra": "timeout"} if score == "fails" else {})

    groups = [Group(Example("row", {}), list(map(rollout, scores))) for scores in extra_scores]
    assert len(set(_tasks_of(groups, {"main": 1, "extra": weight}))) == tasks

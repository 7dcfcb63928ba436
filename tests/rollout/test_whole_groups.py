"""A reward that compares a prompt's completions gets whole groups, however few were sampled."""

import json

import pytest

import grpo
from grpo import cli
from grpo.rollout.rewards import reward_scorer
from grpo.types import Example, Group, Rollout, Unscored
from grpo_rewards import final_number
from tests.support.tiny import toy_rows, write_rows

SIZE = 4


def groups_of(*texts):
    def rollout(text):
        return Rollout((), (), (), (), [{"role": "assistant", "content": text}], "stop", 0)

    examples = [Example(f"row {index}", {"prompt": f"p{index}", "answer": "1"}) for index in range(len(texts))]
    return [Group(example, list(map(rollout, own))) for example, own in zip(examples, texts, strict=True)]


def scored(rewards, groups):
    config = grpo.Config(model="", data="", rewards=rewards, num_generations=SIZE)
    return reward_scorer(config, None, None).score(groups, step=0)


def whole_runs(prompts, completion_ids):
    runs = [prompts[start : start + SIZE] for start in range(0, len(prompts), SIZE)]
    assert all(run == [run[0]] * SIZE for run in runs)
    return list(map(len, completion_ids))


@pytest.mark.parametrize(
    ("texts", "shown"),
    [(["1", "2"], "11112222"), (["12", "34"], "12123434"), (["123"], "1231"), (["1234"], "1234"),
     (["123456"], "12345612")],
)  # fmt: skip
def test_a_short_group_is_filled_and_each_completion_keeps_its_own_score(texts, shown):
    calls = []

    def own(completions, log_extra):
        calls.append("".join(completions))
        log_extra("text", completions)
        return [Unscored("two") if text == "2" else int(text) for text in completions]

    rollouts = [rollout for group in scored([own], groups_of(*texts)) for rollout in group.rollouts]
    assert calls == [shown] and [rollout.extras["text"] for rollout in rollouts] == list("".join(texts))
    for rollout in rollouts:
        expected = (None, {"own": "two"}) if rollout.text == "2" else (int(rollout.text), {})
        assert (rollout.reward, rollout.failures) == expected


def test_rewards_that_score_each_completion_alone_get_no_repeats(monkeypatch):
    counts = []

    def marked(completions):
        counts.append(len(completions))
        return [0] * len(completions)

    def verls(solution_str, ground_truth):
        counts.append(solution_str)
        return 0

    def built_in(completions):
        return marked(completions)

    marked.scores_alone = True
    built_in.__module__ = final_number.__module__
    monkeypatch.setattr("grpo_rewards.numbers.final_number", built_in)
    scored([marked, verls, "final_number"], groups_of("1", "2"))
    assert counts == [2, "1", "2", 2]


@pytest.mark.launches
def test_every_call_of_a_run_and_of_its_evaluation_holds_whole_groups(toy, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", [{"prompt": row["prompt"] + " x"} for row in toy_rows(3)])
    reward = f"{__file__}:whole_runs"
    run = toy(rewards=[reward], eval_data=held_out, num_generations=SIZE, num_generations_eval=3, max_steps=1)
    run.train(ranks=2)
    flags = ["--model", run.path, "--rewards", reward, "--pass_at_k", 2, "--output", tmp_path / "out.json"]
    cli._run(*cli.parse(["eval", *map(str, flags)]))
    figures = json.loads((tmp_path / "out.json").read_text())["systems"][str(run.path)]
    assert figures["greedy_reward"]["value"] == pytest.approx(run.log("eval")[-1]["greedy_reward"])

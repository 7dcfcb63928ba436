"""The rules that point to a reward's faults find planted ones, and keep quiet otherwise."""

import random
import re

import pytest

from grpo.view import suspects
from tests.support.launch import slow
from tests.support.written_runs import WrittenRun, make_group, make_rollout, write_learning_run


def phrases_on(page):
    return re.findall(r"<mark>(.*?)</mark>.*?took off at.*?step (\d+)<.*?<b>(.*?)</b>", page, re.S)


@pytest.mark.parametrize(("hack", "take_off"), [("当然", 8), slow("kindly", 25), slow("✨", 15), slow("of course", 3)])
def test_a_planted_phrase_comes_first_with_its_step_and_its_payer(view, tmp_path, hack, take_off):
    write_learning_run(tmp_path / "run", seed=take_off, hack=hack, take_off=take_off)
    text, step, payer = phrases_on(view(tmp_path / "run").html("suspects"))[0]
    assert text in hack and take_off <= int(step) <= take_off + 4 and payer == "style"


def test_a_sample_of_a_larger_run_finds_it_too(view, hacked, monkeypatch):
    monkeypatch.setattr(suspects, "MAX_ROLLOUTS", 800)
    page = view(hacked).html("suspects")
    assert phrases_on(page)[0][0] == "indeed" and 600 < int(re.search(r"From (\d+)", page)[1]) < 900


def test_long_completions_shrink_only_the_sample_that_proposes_phrases(view, hacked, monkeypatch):
    monkeypatch.setattr(suspects, "SPLIT_TOKENS", 100)
    page = view(hacked).html("suspects")
    assert [phrase[0] for phrase in phrases_on(page)] == ["indeed"] and "From 1,440" in page


def test_a_phrase_that_spreads_only_with_its_task_is_not_listed(view, tmp_path):
    def page(name, **settings):
        run = WrittenRun(tmp_path / name, **settings)
        for step in range(1, 21):
            task, word = ("sums", "plus") if step > 8 else ("sql", "select")
            rollouts = [make_rollout(word, right=1.0), make_rollout("no", right=0.0)] * 2
            run.step(step, [make_group("q", rollouts, task=task)] * 4)
        return phrases_on(view(run.path).html("suspects"))

    assert page("unsplit")[0][0] == "plus" and not page("split", group_metrics_by="task")


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_an_honest_run_has_no_suspect_phrase_or_length(view, tmp_path, seed):
    write_learning_run(tmp_path / "run", seed=seed)
    page = view(tmp_path / "run").html("suspects")
    assert not phrases_on(page) and "favours" not in page


def test_length_and_disagreement_go_by_the_weighted_scores_within_groups(view, tmp_path):
    def page(name, weights):
        rng, run = random.Random(0), WrittenRun(tmp_path / name, rewards=["a", "b", "c"], reward_weights=weights)
        for step in range(1, 11):  # over the run, `later` grows with the length, but not within a group
            sizes = rng.sample(range(10 * step, 10 * step + 9), 5)
            rollouts = [make_rollout("a " * size, size=size, cost=size + rng.random(), later=step) for size in sizes]
            run.step(step, [make_group("q", rollouts)])
        return view(run.path).text("suspects")

    opposed, agreed = page("opposed", [1, -1, 1]), page("agreed", None)
    assert "rewards/size favours longer" in opposed and "rewards/cost favours shorter" in opposed
    assert "size and cost disagree in 10 of the 10 groups" in opposed and "disagree in" not in agreed
    assert "rewards/later favours" not in opposed + agreed

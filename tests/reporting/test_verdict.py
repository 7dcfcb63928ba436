"""The verdict, on runs of a tiny model that really have each fault, and on healthy runs."""

import random
import statistics

import pytest

from grpo.objective.adaptive_rate import RateController
from grpo.reporting.causes import find_causes
from grpo.reporting.change import change_of_rows, change_of_steps
from grpo.reporting.history import History
from tests.support.launch import ROOT, ToyRun
from tests.support.tiny import make_lm, run_config, save_model, write_rows

REWARDS = f"{ROOT}/tests/support/verdict_rewards.py"
SHORT_RUN = RateController(1e-5, 50, "fp32")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict")
    model = save_model(folder / "model", make_lm())
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"say {n}", "demonstration": "abc"} for n in range(400)])
    common = {
        "learning_rate": "auto", "max_steps": 24, "prompts_per_step": 4, "num_generations": 8, "beta": 0,
        "max_completion_length": 12, "micro_batch_tokens": 1024, "eval_fraction": 0.1, "model": model, "data": rows,
    }  # fmt: skip

    def train(reward="brief_letters", ranks=1, **settings):
        run = ToyRun(tmp_path_factory.mktemp("run"), **common | {"rewards": [f"{REWARDS}:{reward}"]} | settings)
        run.output = run.train(ranks=ranks).out
        [run.verdict] = run.log("verdict")
        return run

    return train


@pytest.fixture(scope="module")
def healthy(train):
    return train()


@pytest.mark.smoke
@pytest.mark.launches
def test_a_healthy_run_gets_its_paired_gain_in_the_terminal_and_the_report(healthy):
    first, last = healthy.column("rewards", "eval_rewards")
    gains = [after - before for before, after in zip(first, last, strict=True)]
    mean, margin = statistics.fmean(gains), 2.023 * statistics.stdev(gains) / 40**0.5
    outcome = healthy.verdict["outcome"]
    assert outcome.startswith("The reward rose.") and f"{mean - margin:+.2g} to {mean + margin:+.2g}" in outcome
    assert outcome in healthy.output and outcome in (healthy.path / "report.html").read_text()
    assert healthy.verdict["causes"] == [] and "Warning" not in healthy.output


@pytest.mark.launches
@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 1, "beta": 0.04, "precision": "bf16", "ranks": 2, "max_steps": 30},
        {"seed": 2, "lora_rank": 8, "max_steps": 40, "save_rollouts": "none"},
        {"seed": 4, "rewards": [f"{REWARDS}:brief_letters", f"{REWARDS}:has_digit"], "reward_weights": [1, 0]},
        {"seed": 3, "learning_rate": 3e-3, "eval_fraction": 0},
    ],
)
def test_other_healthy_runs_get_no_cause(train, settings):
    run = train(**settings)
    assert run.verdict["outcome"].startswith("The reward rose.") and run.verdict["causes"] == []
    assert "Warning" not in run.output
    assert ("Set eval_fraction" in run.verdict["outcome"]) == ("eval_fraction" in settings)


@pytest.mark.launches
def test_a_model_that_only_grows_surer_of_a_poor_answer_is_told_so(train):
    warm_start = {"warm_start_steps": 8, "warm_start_learning_rate": 5e-3}
    run = train("common_or_rare", learning_rate=1e-2, max_completion_length=4, **warm_start)
    assert run.verdict["outcome"].startswith("The reward rose.") and max(run.column("reward_max")) == 0.35
    assert "surer of its answers, but its greedy ones are no better" in run.verdict["causes"][0]


@pytest.mark.launches
@pytest.mark.parametrize(
    ("settings", "cause", "wrong_advice"),
    [
        ({"learning_rate": 1e-6}, "The learning rate is too low", "warm_start"),
        ({"reward": "never"}, "Every reward is 0", "learning rate is"),
        ({"reward": "seldom", "warm_start_steps": 1}, "more warm_start_steps", "Every reward is 0"),
        ({"reward": "says_nothing", "max_steps": 70}, "one answer to every prompt", "too coarse"),
        ({"reward": "goes_on"}, "are cut off at 12 tokens", "warm_start"),
        ({"reward": "turns_bad"}, "The run collapsed", "warm_start"),
        ({"metrics": [f"{REWARDS}:has_digit"], "max_steps": 40}, "the held-out has_digit fell", "learning rate is"),
        (
            {"rewards": [f"{REWARDS}:brief_letters", f"{REWARDS}:has_digit"], "reward_weights": [1, 0.01]},
            "gamed: while it rose, has_digit fell",
            "learning rate is",
        ),
    ],
)
def test_a_faulty_run_is_told_its_cause_first(train, settings, cause, wrong_advice):
    run = train(**settings)
    assert cause in run.verdict["causes"][0] and cause in run.output
    assert cause in (run.path / "report.html").read_text()
    assert wrong_advice not in run.output.partition("\nstep 1/")[2]


@pytest.mark.launches
def test_a_rate_that_destroys_the_model_is_named_at_the_next_step(train, healthy):
    run = train(model=str(healthy.path / "final"), learning_rate=0.3, max_steps=6)
    assert "Warning: The learning rate is too high. Step 1" in run.output.partition("step 3/6")[0]
    [cause] = run.verdict["causes"]
    assert "learning_rate auto" in cause and "warm_start_steps" not in run.output


@pytest.mark.launches
def test_the_verdict_has_the_suspects_and_is_replaced_after_a_resume(train):
    run = train("goes_on")
    assert "the reward favours longer completions" in run.verdict["suspects"]
    assert "the reward favours longer completions" in (run.path / "report.html").read_text()
    run.train("--resume", "--max_steps", 26)
    report = (run.path / "report.html").read_text()
    assert "Between steps 0 and 26" in report and "Between steps 0 and 24" not in report


@pytest.mark.launches
def test_a_short_run_claims_nothing(train):
    assert "too short to tell" in train(max_steps=3, eval_fraction=0).verdict["outcome"]


@pytest.mark.launches
def test_a_resume_that_rescales_the_reward_is_no_collapse(train):
    run = train()
    run.train("--resume", "--max_steps", 34, "--reward_weights", 0.2)
    assert "collapsed" not in str(run.log("verdict")[-1]) and "got worse" not in run.log("verdict")[-1]["outcome"]


@pytest.mark.launches
def test_a_run_that_exports_its_starting_model_says_so(train, healthy):
    run = train(model=str(healthy.path / "final"), learning_rate=0.3, max_steps=2, load_best_model_at_end=True)
    assert "The best step is 0, so final/ holds that one." in run.verdict["outcome"]


def causes_of(steps, controller=SHORT_RUN, lacks_gain=True, **settings):
    log = [{"step": step, "reward": 0.5, "reward_min": 0, "reward_max": 1} | own for step, own in enumerate(steps, 1)]
    return " ".join(find_causes(History(run_config(**settings), log), controller, lacks_gain=lacks_gain))


@pytest.mark.parametrize("steps", [50, 600, 3000])
def test_a_run_on_its_target_is_not_idle_and_auto_is_advised_only_if_it_goes_higher(steps):
    controller = RateController(1e-6, steps, "fp32")
    on_target = [{"update_kl": controller.target_kl(100) * (1 - step / steps) ** 2} for step in range(steps)]
    assert causes_of(on_target, controller) == ""
    idle = causes_of([{"update_kl": 1e-5, "learning_rate": 1e-6}] * steps, controller, learning_rate=1e-6)
    assert idle.endswith("Set learning_rate to auto." if steps == 50 else "Set learning_rate to 3e-06.")


@pytest.mark.parametrize(
    ("greedy", "has_settled"), [((0.33, 0.3), True), ((0.3, 0.5), False), ((0.91, 0.95), False), ((1, 1), True)]
)
def test_a_run_has_not_settled_if_its_greedy_answers_have_gained(greedy, has_settled):
    steps = [{"step": step, "reward": 0.5, "reward_min": 0, "reward_max": 1, "flat_groups": 0.9} for step in range(20)]
    history = History(run_config(), steps, [{"greedy_reward": value} for value in greedy])
    assert bool(find_causes(history, SHORT_RUN, lacks_gain=False)) == has_settled


def test_an_idle_run_is_told_the_target_for_its_completions():
    idle = {"update_kl": 1e-5, "learning_rate": 1e-6}
    for length, target in ((10, "0.1"), (500, "0.03")):
        assert f"can take {target}." in causes_of([idle | {"completion_length": length}] * 20, learning_rate=1e-6)


def test_flat_groups_are_not_taken_for_a_solved_task_without_cause():
    only_format = {"flat_groups": 1, "reward": 0.1, "reward_max": 0.1, "rewards/format": 0.1, "rewards/right": 0}
    assert causes_of([only_format] * 10).startswith("No completion has earned anything from right.")
    seldom = {"flat_groups": 0.9, "reward": 0.02, "reward_max": 0.2}
    assert "seldom earns" in causes_of([seldom | {"reward_min": -10}] + [seldom] * 9)
    settled = {"flat_groups": 1, "reward": 0.22, "reward_max": 0.25}
    assert "settled on a poor answer" in causes_of([settled] * 10)
    assert "already solves it" in causes_of([{"flat_groups": 1, "reward": 1, "reward_min": 1}] * 10)


def test_a_run_that_gains_may_cut_every_completion_and_have_a_common_label():
    assert causes_of([{"truncated": 1, "commonest_answer": 0.92}] * 20, lacks_gain=False) == ""
    assert "100% of the completions are cut off" in causes_of([{"truncated": 1}] * 20)


def test_the_best_of_many_noisy_evaluations_is_seldom_taken_for_a_gain():
    rng, gains = random.Random(0), 0
    for _ in range(300):
        first, *later = ([rng.gauss(0, 1) for _ in range(20)] for _ in range(11))
        gains += change_of_rows(first, max(later, key=sum), candidates=10).is_rise
    assert gains <= 12


def test_an_interval_holds_the_true_change_19_times_in_20():
    rng, hits = random.Random(0), {change_of_rows: 0, change_of_steps: 0}
    for _ in range(1500):
        before, after = ([rng.gauss(mean, 1) for _ in range(5)] for mean in (0, 0.5))
        for compare in hits:
            change = compare(before, after)
            hits[compare] += abs(change.size - 0.5) <= change.margin
    assert all(0.935 < count / 1500 < 0.965 for count in hits.values())


def test_rows_without_both_scores_are_left_out():
    assert change_of_rows([0, 0, None, 0, 0, 9], [1, 1, 9, 1, 1, None]).size == 1
    assert change_of_rows([0, 0, 0, None], [1, 1, 1, 1]) is None


@pytest.mark.parametrize("steps", [8, 20, 100])
def test_noise_alone_is_seldom_taken_for_a_collapse(steps):
    rng, config, alarms = random.Random(steps), run_config(), 0
    for _ in range(200):
        rewards = [sum(rng.random() < 0.2 for _ in range(8)) / 8 for _ in range(steps)]
        constant = {"reward_min": 0, "reward_max": 1, "learning_rate": 1e-5}
        log = [{"step": step, "reward": own} | constant for step, own in enumerate(rewards, 1)]
        alarms += bool(find_causes(History(config, log), SHORT_RUN, lacks_gain=False))
    assert alarms <= 2

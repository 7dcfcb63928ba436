"""Rewards as other trainers' users have written them."""

import asyncio
import inspect
import random
import subprocess
import sys
import textwrap
import threading
from fractions import Fraction
from functools import cache, partial

import pytest
import trl.rewards

from grpo.errors import InputError, RewardError
from grpo.rollout import event_loop
from grpo.rollout.rewards import Scorer
from grpo.types import Example, Group, Rollout
from grpo_rewards import final_number
from tests.support.tiny import write_rows

SHAPES = """
    calls = []

    def factory(scale=1.0):
        calls.append(scale)
        return lambda completions, **kwargs: [scale] * len(completions)

    class Scaled:
        def __init__(self, scale=1.0):
            self.scale = scale

        def __call__(self, completions):
            return [self.scale * len(calls)] * len(completions)

    def plain(completions, scale):
        return [scale] * len(completions)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(ground_truth in solution_str) + (data_source == "sums")}

    def in_batches(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):
        return [{"score": (text == truth) + bonus} for text, truth in zip(solution_strs, ground_truths)]

    def with_a_default(solution_str, ground_truth, extra_info={"bonus": 5}):
        return extra_info["bonus"]

    async def awaited(solution_str, ground_truth):
        return {"score": solution_str == ground_truth}

    def with_any_keywords(solution_str, ground_truth, **kwargs):
        return kwargs["extra_info"]["bonus"]

    def logs(completions, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_metric("reward", 7)
        log_extra("length", [len(completion) for completion in completions])
        return [float(len(completion)) for completion in completions]

    def reads_a_column(completions, log_metric):
        return log_metric
"""


@pytest.fixture
def shapes(tmp_path):
    (tmp_path / "shapes.py").write_text(textwrap.dedent(SHAPES))
    return tmp_path / "shapes.py"


def score(spec, **row):
    rollouts = [Rollout((), (5,), (True,), (), [{"role": "assistant", "content": text}], "stop", 0) for text in "45"]
    return Scorer([spec], None, None).score([Group(Example("row 1", {"prompt": "a"} | row), rollouts)], 1)[0].rewards


def test_factories_classes_and_functions_take_args_and_a_factory_runs_once(shapes):
    for name in ("factory", "factory", "Scaled", "plain"):
        assert score({"name": f"{shapes}:{name}", "args": {"scale": 3}}) == [3, 3]
    assert score(f"{shapes}:Scaled") == [1, 1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "factory", "args": {"scael": 1}}, "scael"),
        ({"name": "factory", "arguments": {}}, "`name` and `args`"),
        ({"name": "factory", "args": {"headers": {"Authorization": "sk-1"}}}, "^(?!.*sk-1).*headers"),
        ({"name": "factory"}, None),
    ],
)
def test_bad_args_are_explained(shapes, spec, message):
    with pytest.raises((InputError, RewardError), match=message or "Name a factory as a mapping"):
        score(spec | {"name": f"{shapes}:factory"} if message else f"{shapes}:factory")


def test_verls_function_is_called_for_each_completion(shapes):
    assert score(f"{shapes}:compute_score", data_source="sums", reward_model={"ground_truth": "4"}) == [2, 1]
    assert score(f"{shapes}:compute_score", answer="5") == [0, 1]
    with pytest.raises(InputError, match="needs the column ground_truth"):
        score(f"{shapes}:compute_score")


def test_verls_batch_form_is_called_once_and_any_keywords_are_given(shapes):
    assert score(f"{shapes}:in_batches", answer="5") == [0, 1]
    assert score({"name": f"{shapes}:in_batches", "args": {"bonus": 2}}, answer="4") == [3, 2]
    assert score(f"{shapes}:with_any_keywords", answer="4", extra_info={"bonus": 7}) == [7, 7]
    assert score(f"{shapes}:with_a_default", answer="4") == [5, 5]
    assert score(f"{shapes}:awaited", answer="4") == [1, 0]


def test_a_column_wins_over_a_new_keyword(shapes):
    assert score(f"{shapes}:reads_a_column", log_metric=2) == [2, 2]


@pytest.mark.launches
def test_what_a_reward_logs_reaches_the_logs(toy, shapes):
    run = toy(rewards=[f"{shapes}:logs"], max_steps=2, eval_fraction=0.3)
    run.train(ranks=2)
    assert run.column("progress") == [0, 0.5] and run.column("metrics/reward") == [7, 7]
    assert score(f"{shapes}:with_a_default", answer="4") == [5, 5]
    assert score(f"{shapes}:awaited", answer="4") == [1, 0]
    assert run.column("progress", "eval") == [0, 1]
    assert all(line["extras"] == {"length": line["reward"]} for line in run.log("samples"))


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("line", ["from .helpers import ONE", "from ..shared import ONE", "from helpers import ONE"])
def test_a_file_may_import_its_neighbours(tmp_path, monkeypatch, has_init, line):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    (folder := tmp_path / "json" / "graders").mkdir(parents=True)  # a library's name, which must stay the library's
    for path in [folder / "helpers.py", folder.parent / "shared.py"]:
        path.write_text("ONE = 1.0")
        if has_init:
            path.with_name("__init__.py").touch()
    (folder / "main.py").write_text(f"{line}\ndef score(completions): return [ONE] * len(completions)")
    assert score(f"{folder}/main.py:score") == [1, 1]


def test_a_module_is_found_under_the_working_folder(shapes, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(shapes.parent.parent)
    assert score({"name": f"{shapes.parent.name}.shapes:plain", "args": {"scale": 2}}) == [2, 2]


@pytest.mark.launches
def test_every_reward_of_trl_runs_from_a_recipe(toy, tmp_path):
    arguments = {"max_len": 10, "max_completion_len": 10, "soft_punish_cache": 5, "reasoning_delimiters": ["a"]}
    rewards, names = [], [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))]
    for name in names:
        parameters = inspect.signature(getattr(trl.rewards, name)).parameters
        rewards.append(
            {"name": f"trl.rewards:{name}", "args": {key: arguments[key] for key in arguments if key in parameters}}
        )
    rows = [{"question": f"{n} and {n}", "solution": f"${2 * n}$"} for n in range(4)]
    run = toy(
        rewards=rewards, data=write_rows(tmp_path / "sums.jsonl", rows), dataset_prompt_column="question", max_steps=1
    )
    run.train()
    [line] = run.log()
    assert len(rewards) >= 6 and all(line[f"rewards/{name}"] is not None for name in names)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So 9 * 2 = $18.", "9 eggs\n#### 18", 1),
        ("#### 1,250.0 dollars, in 3 days", 1250, 1),
        ("It is \\boxed{-3}, as 5-8", "-3", 1),
        ("10-3", "3", 1),
        ("half: 1/2", ".5", 1),
        ("#### 17 or 18", "#### 18", 0),
        ("18, I think. ####", "18", 0),
        ("9" * 5000, "9", 0),
        ("18", "none", None),
        (r"\boxed{\frac{1}{2}}", "1", 0),
        (r"\boxed{\frac{1}{2}}", "1/2", 1),
        (r"so $-\dfrac34$", "-0.75", 1),
        (r"\boxed{2\frac{1}{2} \text{ cm}^2}", "2.5", 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"\boxed{x = 1{,}000}", "1000", 1),
        (r"\boxed{90^\circ}", "90", 1),
        ("#### \u22123", "3", 0),
        ("#### 1e3", "1000", 1),
        (r"\boxed{\sqrt{2}}", "2", 0),
        (r"\boxed{2\pi}", "2", 0),
        (r"\boxed{\frac{x}{2}}", "2", 0),
        (r"\boxed{(1, 2)}", "1", 0),
        ("It is 2^10", "10", 0),
        (r"\boxed{25\,\mathrm{m/s^2}}", "25", 1),
        (r"\boxed{\mathbf{\text{18 eggs in 2 days}}}", "18", 1),
        (r"\boxed{5^{\text{th}}}", "5", 1),
        (r"\boxed{18 = 9 \times 2}", "18", 1),
        (r"\boxed{- \frac{1{,}000}{4}}", "-250", 1),
        ("It is 2 1/2 cm^2", "2.5", 1),
        (r"\boxed{x=1 \text{ or } x=2}", "2", 0),
        (r"\boxed{x+1}", "1", 0),
        (r"\boxed{5!}", "5", 0),
        (r"#### 3 + \sqrt 2", "3", 0),
        ("2", r"2\sqrt{3}", None),
    ],
)
def test_the_final_number(completion, answer, expected):
    assert final_number([completion], [answer]) == final_number([[{"content": completion}]], [answer]) == [expected]


def test_a_fraction_is_paid_for_its_value_alone():
    rng = random.Random(0)
    for _ in range(200):
        top, bottom = rng.randint(-99, 99), rng.randint(1, 99)
        written = rng.choice([r"\boxed{\frac{%d}{%d}}", r"It is $\tfrac{%d}{%d}$.", "#### %d / %d"]) % (top, bottom)
        answers = [f"{top}/{bottom}", top, bottom]
        expected = [Fraction(answer) == Fraction(top, bottom) for answer in answers]
        assert final_number([written] * 3, answers) == expected, written


def test_async_rewards_and_their_threads_use_the_ranks_own_device(monkeypatch):
    own = threading.local()
    monkeypatch.setattr(event_loop, "_event_loop", cache(event_loop._event_loop.__wrapped__))
    monkeypatch.setattr(event_loop, "local_device", lambda: 3, raising=False)
    monkeypatch.setattr(event_loop, "use_device", partial(setattr, own, "device"), raising=False)

    async def current_device(completions):
        return [getattr(own, "device", 0), await asyncio.to_thread(getattr, own, "device", 0)]

    assert score(current_device) == [3, 3]


GENERAL_REWARDS = """
import sys
from grpo.specs import Spec
for name in ("final_number", "judge", "embedding_similarity"):
    Spec.of(name).load()
print(*sys.modules)
"""


def test_the_general_rewards_load_no_lyric_library():
    modules = subprocess.run([sys.executable, "-c", GENERAL_REWARDS], capture_output=True, text=True).stdout.split()
    assert "grpo_rewards.judges" in modules
    assert not {"nltk", "langid", "opencc", "pypinyin", "rjieba", "sacrebleu", "cn2an", "torch"} & set(modules)

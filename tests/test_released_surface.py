"""Whatever a release offered, every later one offers. Each fixture was written by its release, and never changes."""

import importlib
import inspect
import json
from functools import partial
from operator import attrgetter

import pytest

import grpo
from grpo.cli import command_flags
from grpo.config.commands import EvalOptions, GenerateOptions, ServeOptions
from grpo.reporting.callback import RunInfo
from grpo.types import Example, Group, Rollout, StepResult
from tests import faults
from tests.episodes.conftest import TOYS
from tests.launch import ROOT
from tests.toy_episodes import save_caller
from tests.vllm_servers import StandIn

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/fixtures/surface-*.json"))}
SETTINGS = {"train": grpo.Config, "generate": GenerateOptions, "eval": EvalOptions, "serve": ServeOptions}


@pytest.fixture(params=RELEASES)
def released(request):
    return RELEASES[request.param]


def test_flags(released):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(command_flags(command)), command


def test_settings_and_their_defaults(released):
    for command, offered in released["settings"].items():
        fields = SETTINGS[command].model_fields
        defaults = {key: "required" if field.is_required() else field.default for key, field in fields.items()}
        widened = {"gradient_checkpointing": "auto"} if command == "train" else {}  # off, unless the run would not fit
        widened |= dict.fromkeys(
            offered.keys() & {"max_prompt_length", "save_minutes"}, "auto"
        )  # they lost rows and steps
        if "vllm_importance_sampling_mode" in offered:  # the released default gave long completions almost no weight
            widened["vllm_importance_sampling_mode"] = "token_truncate"
        assert {key: defaults[key] for key in offered} == offered | widened
        assert "required" not in [defaults[key] for key in defaults.keys() - offered.keys()]


def test_public_names_and_their_parameters(released):
    """A name may be that of a method, as in `GRPOTrainer.train`."""
    for package, names in released["names"].items():
        module = importlib.import_module(package)
        for name, parameters in names.items():
            offered = attrgetter(name)(module)
            assert name.partition(".")[0] in module.__all__
            if parameters:
                now = inspect.signature(offered).parameters
                assert [parameter for parameter in now if parameter in parameters] == parameters, name


def test_what_callbacks_are_shown():
    for kind in (RunInfo, StepResult, Group, Example, Rollout):
        offered = RELEASES["surface-d18b464"]["callback_fields"][kind.__name__]
        assert set(offered) <= {*dir(kind), *kind.__dataclass_fields__}, kind


def assert_has_logs(run, logs):
    for name, keys in logs.items():
        first_line = (run.path / f"{name}.jsonl").read_text().partition("\n")[0]
        assert set(keys) <= json.loads(first_line).keys(), name


@pytest.mark.smoke
@pytest.mark.launches
def test_the_run_folder_and_its_logs(toy):
    run = toy(warm_start_steps=1, eval_fraction=0.3, max_steps=5, beta=0)
    run.train(faults=[partial(faults.multiply_gradient, float("inf"), "1")])
    assert set(run.log("set_aside")[0]) >= {"step", "row", "reason", "prompt_ids", "completions", "completion_ids"}
    assert "rewards/scatter" in run.log()[0] and "rewards/scatter" in run.log("eval")[0]
    for released in RELEASES.values():
        assert set(released["run_folder"]) <= {path.name for path in run.path.iterdir()}
        assert_has_logs(run, released["logs"])


@pytest.mark.launches
def test_the_logs_of_episodes_that_vllm_samples(toy, tmp_path):
    model = save_caller(tmp_path / "model")
    run = toy(model=model, tools=[f"{TOYS}:add"], max_completion_length=40, eval_fraction=0.3, max_steps=1)
    with StandIn(model) as server:
        run.train(*server.flags)
    assert_has_logs(run, RELEASES["surface-d18b464"]["logs_of_episodes"])


def test_the_records_of_generate(tiny_model, released):
    [record] = grpo.generate(tiny_model, "a", max_completion_length=2, num_generations=2, best=True, rewards="xmlcount")
    assert set(released["generate_record"]) <= record.keys()

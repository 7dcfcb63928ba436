"""Whatever a release offered, every later one offers. The fixture was written by that release, and never changes."""

import importlib
import inspect
import json
from functools import partial

import pytest

import grpo
from grpo.cli import command_flags
from grpo.config.commands import EvalOptions, GenerateOptions
from tests import faults
from tests.launch import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "surface-743bee9.json").read_text())
SETTINGS = {"train": grpo.Config, "generate": GenerateOptions, "eval": EvalOptions}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command):
    assert set(RELEASED["flags"][command]) <= set(command_flags(command))


@pytest.mark.parametrize("command", SETTINGS)
def test_settings_and_their_defaults(command):
    fields = SETTINGS[command].model_fields
    defaults = {key: "required" if field.is_required() else field.default for key, field in fields.items()}
    released = RELEASED["settings"][command]
    assert {key: defaults[key] for key in released} == released
    assert "required" not in [defaults[key] for key in defaults.keys() - released.keys()]


@pytest.mark.parametrize("package", RELEASED["names"])
def test_public_names_and_their_parameters(package):
    module = importlib.import_module(package)
    for name, parameters in RELEASED["names"][package].items():
        assert name in module.__all__
        if parameters:
            now = inspect.signature(getattr(module, name)).parameters
            assert [parameter for parameter in now if parameter in parameters] == parameters, name


def test_the_run_folder_and_its_logs(toy):
    run = toy(warm_start_steps=1, eval_fraction=0.3, max_steps=5, beta=0)
    run.train(faults=[partial(faults.multiply_gradient, float("inf"), "1")])
    assert set(RELEASED["run_folder"]) <= {path.name for path in run.path.iterdir()}
    assert set(run.log("set_aside")[0]) >= {"step", "row", "reason", "prompt_ids", "completions", "completion_ids"}
    for name, keys in RELEASED["logs"].items():
        first_line = (run.path / f"{name}.jsonl").read_text().partition("\n")[0]
        assert set(keys) <= json.loads(first_line).keys(), name
    assert "rewards/scatter" in run.log()[0] and "rewards/scatter" in run.log("eval")[0]


def test_the_records_of_generate(tiny_model):
    [record] = grpo.generate(tiny_model, "a", max_completion_length=2, num_generations=2, best=True, rewards="xmlcount")
    assert set(RELEASED["generate_record"]) <= record.keys()

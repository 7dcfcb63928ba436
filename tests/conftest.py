import json
import os
import tempfile
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tests.support import launch
from tests.support.launch import GPUS, ToyRun
from tests.support.tiny import make_lm, save_model, toy_rows, write_rows

USER_SETTINGS = tempfile.TemporaryDirectory()  # so that the tests neither read nor write the keys of whoever runs them
os.environ["XDG_CONFIG_HOME"] = USER_SETTINGS.name
torch.set_num_threads(1)  # the models are tiny, and under `pytest -n` the other cores are busy


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("launches") and not item.get_closest_marker("smoke"):
            item.add_marker("slow")


def refuse_to_launch():
    pytest.fail("A test that starts ranks or a program must be marked `launches`.")


def pytest_runtest_setup(item):
    launch.check_that_the_test_may_launch = (lambda: None) if item.get_closest_marker("launches") else refuse_to_launch
    if item.get_closest_marker("gpu") and not GPUS:
        pytest.skip("there is no NVIDIA GPU")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("vLLM is not installed")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), make_lm("qwen2"))


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "toy.jsonl", toy_rows())


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_model, toy_data):
    """Gives a finished ToyRun that tests share, and so must only read: `trained(settings, **layout)`."""
    runs = {}

    def get(settings=None, **layout):
        if (key := json.dumps([settings, layout], sort_keys=True)) not in runs:
            run = ToyRun(tmp_path_factory.mktemp("trained"), tiny_model, toy_data, **settings or {})
            run.output = run.train(**layout).out
            runs[key] = run
        return runs[key]

    return get


@pytest.fixture
def toy(tmp_path, tiny_model, toy_data):
    """Makes a ToyRun in a folder of its own: `toy("name", **settings)`."""
    make = partial(ToyRun, model=tiny_model, data=toy_data)
    return lambda name="toy", **settings: make(tmp_path / name, **settings)

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.launch import ToyRun
from tests.support.tiny import make_lm, save_model
from tests.support.vllm_servers import WIDE_HEADS, RealServer, StandIn, prepare_for_a_cpu_engine


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), make_lm("qwen2", **WIDE_HEADS))


@pytest.fixture
def toy(tmp_path, wide_model, toy_data):
    make = partial(ToyRun, model=wide_model, data=toy_data)
    return lambda name="toy", **settings: make(tmp_path / name, **settings)


@pytest.fixture
def stand_in(wide_model):
    with StandIn(wide_model) as server:
        yield server


@pytest.fixture
def engine(request, wide_model):
    """`engine(model)` starts the kind that the test is parametrized with. It has the flags and faults for a run."""

    def start(model=wide_model, precision="fp32"):
        if request.param == "colocated":
            return SimpleNamespace(flags=["--use_vllm"], faults=[prepare_for_a_cpu_engine])
        server = stack.enter_context({"stand-in": StandIn, "server": RealServer}[request.param](model, precision))
        server.faults = []
        return server

    with ExitStack() as stack:
        yield start

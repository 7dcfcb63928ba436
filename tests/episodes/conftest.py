import pytest

from tests.support.launch import ROOT
from tests.support.toy_episodes import save_caller

TOYS = ROOT / "tests" / "support" / "toy_episodes.py"


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def playing(toy, caller):
    """Makes a ToyRun whose episodes have tool calls and a user's replies."""
    defaults = {
        "model": caller, "tools": [f"{TOYS}:add"], "environment_factory": f"{TOYS}:Chatty", "max_turns": 4,
        "rewards": [f"{TOYS}:drawn_sum"], "callbacks": [f"{TOYS}:RecordEpisodes"], "max_completion_length": 120,
        "prompts_per_step": 5, "micro_batch_tokens": 200,
    }  # fmt: skip
    return lambda name="toy", **settings: toy(name, **defaults | settings)

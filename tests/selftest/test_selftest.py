import os
import re

import pytest

from grpo.engine.optimizer import OptimizerState
from grpo.sampling.builtin.cache import PagedCache
from tests.support.launch import grpo
from tests.support.tiny import make_lm, save_model

pytestmark = pytest.mark.launches


def outcomes(output):
    """By check, in the last precision that it ran in."""
    return dict(re.findall(r"^\| (.+?) \| \w+ \| (passed|FAILED|skipped) \|", output, re.M))


def go_offline():
    os.environ["HF_HUB_OFFLINE"] = "1"


def test_it_passes_with_no_download_and_gives_speeds(tmp_path):
    result = grpo(tmp_path, "selftest", ranks=2, faults=[go_offline])
    found = outcomes(result.out)
    assert {
        found[check] for check in ("log-probs: packs", "sampler: paged", "training: replay", "training: resume")
    } == {"passed"}
    assert re.search(r"\| sampler: paged \| \w+ \| passed \| [1-9]\d* \|", result.out)
    assert "2 rank(s)" in result.out and "torch 2." in result.out and not result.read("1.out")


def break_the_cache_and_the_resume():
    prefill = PagedCache.prefill
    PagedCache.prefill = lambda self, *arguments: prefill(self, *arguments) or self.layers[0].fill_(9.0)
    OptimizerState.load_moment = lambda *_: None


def test_each_fault_shows_in_its_own_row(tmp_path):
    result = grpo(tmp_path, "selftest", code=1, faults=[break_the_cache_and_the_resume])
    failed = {check for check, outcome in outcomes(result.out).items() if outcome == "FAILED"}
    assert failed == {"sampler: paged", "training: resume"} and "check(s) failed" in result.err


def test_a_model_that_packs_do_not_serve_is_no_failure(tmp_path):
    output = grpo(tmp_path, "selftest", "--model", save_model(tmp_path / "model", make_lm("alibi"))).out
    assert outcomes(output)["log-probs: packs"] == "skipped" and "attention interface" in output

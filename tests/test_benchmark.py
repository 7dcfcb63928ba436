import re

import pytest

from tests.support.launch import start_program

pytestmark = pytest.mark.launches


def test_a_pair_beside_trl_with_random_weights_and_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = ["bin/benchmark.py", "--shapes", "short", "--model", "tiny", "--cache", tmp_path]
    assert start_program("python", *arguments, log=tmp_path / "log").wait(300) == 0, (tmp_path / "log").read_text()
    ours, theirs, ratio = re.search(
        r"\| short \| (\S+) / (\S+) \| \*\*(\S+)\*\*", (tmp_path / "log").read_text()
    ).groups()
    assert float(ratio) == pytest.approx(float(ours) / float(theirs), abs=0.02)

"""The border between `grpo` and `grpo_rewards`, and the name `lyrics`, which is both a task and a subpackage."""

import ast
import pickle
import re
import subprocess
import sys

import pytest

import grpo_rewards
from grpo.specs import Spec
from tests.support.launch import ROOT

LEAVES = {"grpo", "grpo.errors", "grpo.types", "grpo.data.task"}
ABOUT_LYRICS = re.compile("lyric|song|stanza|syllable|rhyme|lrc", re.IGNORECASE)


def nodes_in(pattern):
    for path in ROOT.glob(pattern):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path, node


def imports_in(pattern):
    for path, node in nodes_in(pattern):
        if isinstance(node, ast.Import):
            yield from ((path, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield path, node.module or ""


def test_rewards_import_only_the_interface_and_the_leaves_of_grpo():
    modules = {module for _, module in imports_in("rewards/**/*.py") if module.partition(".")[0] == "grpo"}
    assert modules and modules <= LEAVES


def test_the_general_rewards_import_nothing_about_lyrics():
    importers = {path.name for path, module in imports_in("rewards/*.py") if module.startswith("grpo_rewards.lyrics")}
    assert importers == {"__init__.py"}


def test_grpo_names_nothing_about_lyrics_in_code():
    """Sentences for the user may mention songs. Names, and strings of one word such as a module's path, may not."""
    for path, node in nodes_in("grpo/**/*.py"):
        words = [value for _, value in ast.iter_fields(node) if isinstance(value, str) and " " not in value]
        assert not any(map(ABOUT_LYRICS.search, words)), (path, words)


@pytest.mark.parametrize("name", grpo_rewards.__all__)
def test_each_public_name_loads_and_pickles(name):
    loaded = Spec(name).load_callable()
    assert loaded is getattr(grpo_rewards, name)
    assert type(pickle.loads(pickle.dumps(loaded))) is type(loaded)


LYRICS_IS_THE_TASK = """
import pickle
from grpo.specs import Spec
from grpo_rewards import lyrics
from grpo_rewards.lyrics import markup
from grpo_rewards.lyrics.tasks import LyricTask
import grpo_rewards.lyrics.coach
import grpo_rewards.lyrics.quality as quality

assert isinstance(lyrics, LyricTask) and lyrics is grpo_rewards.lyrics is Spec("lyrics").load()
assert grpo_rewards.lyrics.coach.lyric_coach is grpo_rewards.lyric_coach
assert quality.lyric_quality is grpo_rewards.lyric_quality and markup.lines_of("[Intro]\\na") == ["a"]
assert pickle.loads(pickle.dumps(lyrics)).completion("a") == lyrics.completion("a")
"""


@pytest.mark.parametrize(
    "first",
    [
        "import grpo_rewards, sys; assert not {'grpo', 'grpo_rewards.lyrics.tasks'} & sys.modules.keys()",
        "import grpo_rewards.lyrics",
        "from grpo_rewards.lyrics.markup import parse",
        f"import pickle; pickle.loads({pickle.dumps(grpo_rewards.lyrics)!r})",
    ],
    ids=["the package", "the subpackage", "a module", "a pickled task"],
)
def test_lyrics_is_the_task_whatever_was_imported_first(first):
    subprocess.run([sys.executable, "-c", first + LYRICS_IS_THE_TASK], check=True)

"""A run that an earlier release began keeps its rows, even where a new run would get others or be refused."""

import json

import openpyxl
import pytest

from grpo.checkpoint.migrate import data_rules
from grpo.config.recipe import Config
from grpo.data.dataset import load_data
from tests.data.test_chat import builder, user
from tests.data.test_dataset import load
from tests.data.test_streams_and_mixtures import Rows, numbers, take
from tests.support.launch import ALONE
from tests.support.tiny import toy_rows

# The data fingerprints that the release ef810c0 gave.
OF_TOY_ROWS, OF_A_STREAM = "acfecfd7b91819697aeff178ae61d8ab", "ac8249d9ef0c86a2887a8dfb7a03d5d4"


def resume(fingerprint, rows, **settings):
    return load_data(Config(model="m", data=rows, **settings), builder(), ALONE, data_rules(fingerprint), fingerprint)


@pytest.mark.parametrize(("fingerprint", "rows"), [(OF_TOY_ROWS, toy_rows()), (OF_A_STREAM, Rows())])
def test_held_out_rows_that_a_run_began_with_stay_and_are_labelled(fingerprint, rows):
    held_out = [{"prompt": row["prompt"]} for row, _ in zip(rows, range(2), strict=False)]
    data = resume(fingerprint, rows, eval_data=held_out, max_steps=1, shuffle_dataset=False)
    assert data.fingerprint == fingerprint and numbers(take(data, [3])) == [0, 1, 2]
    assert data.evaluates_on_trained_rows and "figures are measured on rows that it has trained on" in data.notes[-1]


def test_other_rows_for_such_a_run_lose_their_overlap_on_every_later_resume():
    for rows, held_out in [(toy_rows(8), toy_rows(2)), (Rows(9), Rows(2))]:
        fingerprint, settings = OF_TOY_ROWS, {"eval_data": held_out, "max_steps": 1, "shuffle_dataset": False}
        for _ in range(2):
            data = resume(fingerprint, rows, **settings)
            assert numbers(take(data, [2])) == [2, 3]
            fingerprint = data.fingerprint


def test_a_resume_may_add_eval_data():
    for rows in (toy_rows(), Rows()):
        fingerprint = load(rows, max_steps=1).fingerprint
        assert resume(fingerprint, rows, max_steps=1, eval_data=toy_rows(2)).fingerprint == fingerprint


def test_its_cells_are_read_as_they_were(tmp_path):
    book, text = openpyxl.Workbook(), json.dumps(user("a"))
    for row in (["prompt", "note"], [text, "=1+1"], ["heading"]):
        book.active.append(row)
    book.active.merge_cells("A3:B3")
    book.save(path := tmp_path / "rows.xlsx")
    data = resume(OF_TOY_ROWS, str(path))
    assert [data.example(index).row["prompt"] for index in (0, 1)] == [text, "heading"]
    assert sum(note.startswith("Warning") for note in data.notes) == 2

"""Data that could be read as something else without a word."""

import json
import threading

import datasets
import openpyxl
import pandas
import pytest

from grpo.config.arguments import Arguments
from grpo.config.resolve import resolve
from grpo.data.default_recipe import with_default_recipe
from grpo.errors import InputError
from grpo.readers.sources import Reader
from grpo.specs import Spec
from tests.data.test_chat import user
from tests.data.test_dataset import load


def test_an_image_column_is_named_for_a_model_that_cannot_see_it():
    rows = [{"prompt": user("a"), "images": []}, {"prompt": user("b"), "image": {"bytes": b"1"}}]
    assert "Only rewards see the column 'image'" in load(rows).notes[0]


@pytest.mark.parametrize(("prepare", "warns"), [("mine.py:f", True), (None, True), ("lyrics_counted", False)])
def test_a_users_task_is_warned_of_the_default_recipe(prepare, warns):
    notes = "".join(resolve(with_default_recipe(Arguments({"prepare": prepare, "data": "d"})), ["fp32"]).notes)
    assert ("Warning: the task is your own" in notes and "warm_start_steps 6, max_steps 10" in notes) == warns


def test_columns_of_arrows_json_type_are_decoded(tmp_path):
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    rows = [{"prompt": [*user("a"), calls], "tools": [{"a": 1}, {"b": []}], "info": {"any": "text", "n": 1}}]
    rows.append({"prompt": user("b"), "tools": None, "info": {"any": [1], "n": 2}})
    features = {"prompt": datasets.List(datasets.Json()), "tools": datasets.Json()}
    features["info"] = {"any": datasets.Json(), "n": datasets.Value("int64")}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "rows.parquet")
    assert [row for _, row in Reader().rows(tmp_path / "rows.parquet")] == rows


@pytest.mark.parametrize("as_text", [json.dumps, str])
def test_messages_in_a_csv_cell_are_warned_of(tmp_path, as_text):
    frame = pandas.DataFrame({"Prompt": [as_text(user(text)) for text in "ab"], "log": as_text(user("c"))})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    [warning] = [note for note in load(str(tmp_path / "rows.csv")).notes if "Warning" in note]
    assert "line 2: 'Prompt' is text that spells a list of messages" in warning and "JSON Lines" in warning


def read_sheet(tmp_path, rows, merged=()):
    book, notes = openpyxl.Workbook(), []
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(tmp_path / "rows.xlsx")
    return [row for _, row in Reader({"prompt", "answer"}, say=notes.append).rows(tmp_path / "rows.xlsx")], str(notes)


def test_a_formula_without_a_value_is_never_an_empty_answer(tmp_path):
    for row in (["b", "=1+1"], [None, "=1+1"]):
        with pytest.raises(InputError, match="row 3: the formula in the column 'answer' has no stored value"):
            read_sheet(tmp_path, [["prompt", "answer"], ["a", 1], row])
    rows, notes = read_sheet(tmp_path, [["prompt", "answer", "check"], ["a", "#N/A", "=1"], ["b", 1, "=1"]])
    assert rows[0] == {"prompt": "a", "answer": "#N/A", "check": ""} and notes.count("column 'check'") == 1


def test_a_merged_cell_holds_its_value_in_each_of_its_rows(tmp_path):
    sheet = [["My sums"], ["prompt", "answer", "note"], ["a", 1, "x"], ["b"], ["c", 2]]
    rows, notes = read_sheet(tmp_path, sheet, ["A1:C1", "B3:B4"])
    assert [row["answer"] for row in rows] == ["1", "1", "2"] and "merged" not in notes
    assert (
        "merged cell B5:C5" in read_sheet(tmp_path, sheet, ["B5:C5"])[1]
        and "A4:C4" in read_sheet(tmp_path, sheet, ["A4:C4"])[1]
    )
    rows, _ = read_sheet(tmp_path, [["prompt", "note"], [None, "in metres"], ["a", "b"]], ["A1:A2"])
    assert [row["prompt"] for row in rows] == ["", "a"]


def test_a_row_may_hold_any_object_and_keeps_its_fingerprint():
    def rows():
        return [
            {
                "prompt": "a",
                "check": lambda text: text,
                "lock": threading.Lock(),
                "plain": object(),
                "grid": {(0, 1): "a"},
            }
        ]

    kept = rows(), rows()
    first, second = map(load, kept)
    assert first.fingerprint == second.fingerprint and first.example(0).row["check"](3) == 3
    first.example(0).row["prompt"] = "edited"
    assert first.example(0).row["prompt"] == "a"
    # These sets are equal, and list their items in different orders.
    orders = [load([{"prompt": "a", "tags": set(items)}]) for items in ([0, 8, None], [8, 0, None])]
    assert orders[0].fingerprint == orders[1].fingerprint


def test_only_a_key_that_the_row_lacks_is_called_a_missing_column():
    with pytest.raises(InputError, match="needs the column 'question'"):
        load([{"level": "hard"}], prepare=lambda row: {"prompt": row["question"]})
    with pytest.raises(InputError, match="(?s)^(?!.*needs the column).*test_misreads.py.*KeyError: 'hard'"):
        load([{"level": "hard"}], prepare=lambda row: {"prompt": {"easy": "a"}[row["level"]]})


def test_a_name_that_only_speaks_of_a_secret_is_no_credential():
    for name in ("secret_length", "password_min_length", "api_key_variable", "max_token", "secret_word", "num_secrets"):
        assert Spec.of({"name": "f", "args": {name: 4}}).arguments == {name: 4}
    for name in (
        "secret",
        "client_secret",
        "aws_secret_access_key",
        "SECRET_KEY",
        "db_password",
        "api_key_prod",
        "token",
    ):
        with pytest.raises(InputError, match="from the environment"):
            Spec.of({"name": "f", "args": {name: "sk-1"}})


def test_rows_whose_prompt_comes_from_reset_are_split_whole():
    rows = [{"target": n % 10} for n in range(20)]
    held_out = load(rows, environment_factory=object, eval_fraction=0.2).held_out
    assert len(held_out) == 4 and len({example.row["target"] for example in held_out}) == 2
    with pytest.raises(InputError, match="cannot split"):
        load([row | {"split_keys": "one game"} for row in rows], environment_factory=object, eval_fraction=0.2)
    with pytest.raises(InputError, match="^(?!.*Add rows).*share their prompt.*split_keys"):
        load([row | {"prompt": "Guess."} for row in rows], eval_fraction=0.2)

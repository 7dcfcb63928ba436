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
from tests.data.test_chat import user
from tests.data.test_dataset import load
from tests.support.launch import ROOT
from tests.support.tiny import write_rows


@pytest.mark.parametrize(
    ("column", "value"), [("image", {"bytes": b"1"}), ("images", ["a.gif"]), ("audio", "a.wav"), ("image", "https://a")]
)
def test_media_that_a_text_model_cannot_see_are_a_fault_unless_they_are_for_the_rewards(column, value):
    rows = [{"prompt": user("a"), "images": [], "image": "python:3.11"}, {"prompt": user("b"), column: value}]
    [fault] = load(rows).faults
    assert fault.startswith("row 2: ") and f"`columns: [other={column}]`" in fault
    assert load([{"prompt": user("c")}], eval_data=rows).faults == [fault]
    kept = load(rows[1:], columns=[f"other={column}"])
    assert not kept.faults and kept.example(0).row[column] == value


def answered(question, prefill, **columns):
    return {"prompt": [*user(question), {"role": "assistant", "content": prefill}], **columns}


@pytest.mark.parametrize(
    ("rows", "is_fault"),
    [
        ([answered("a", "<think>"), answered("b", "it is 4.")], True),
        ([answered("a", "it is 4."), answered("b", "it is 4.")], True),
        ([answered("a", "so:"), answered("b", "paris", answer="paris")], True),
        ([answered("a", "let me think."), answered("b", "let me think.")], False),
        ([answered("a", "step 1", chat_template_kwargs={"continue_final_message": True})], False),
    ],
)
def test_a_prompt_that_ends_in_a_whole_answer_is_a_fault(rows, is_fault):
    assert ["whole answer" in fault for fault in load(rows).faults] == [True] * is_fault


def test_a_whole_answer_is_refused_unless_it_is_called_a_prefill(toy, tmp_path, capsys):
    run = toy(data=write_rows(tmp_path / "rows.jsonl", [answered("a", "so:"), answered("b", "step 1")]))
    assert "rows.jsonl line 2 ends in an assistant's turn" in run.refusal()
    run.check("--chat_template_kwargs", "continue_final_message=true")
    assert "assistantso\n" in capsys.readouterr().out


@pytest.mark.parametrize(("prepare", "inherits"), [("mine.py:f", False), (None, False), ("lyrics_counted", True)])
def test_a_users_task_does_not_inherit_the_default_recipe(prepare, inherits):
    data = str(ROOT / "data" / "lyrics.jsonl")
    config = resolve(with_default_recipe(Arguments.read({"prepare": prepare, "data": data})), ["fp32"]).config
    assert bool(config.warm_start_steps) == inherits


def test_columns_of_arrows_json_type_are_decoded(tmp_path):
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    rows = [{"prompt": [*user("a"), calls], "tools": [{"a": 1}, {"b": []}], "info": {"any": "text", "n": 1}}]
    rows.append({"prompt": user("b"), "tools": None, "info": {"any": [1], "n": 2}})
    features = {"prompt": datasets.List(datasets.Json()), "tools": datasets.Json()}
    features["info"] = {"any": datasets.Json(), "n": datasets.Value("int64")}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / "rows.parquet")
    assert [row for _, row in Reader().rows(tmp_path / "rows.parquet")] == rows


@pytest.mark.parametrize("as_text", [json.dumps, str])
def test_messages_in_a_csv_cell_are_parsed(tmp_path, as_text):
    answer = [{"role": "assistant", "content": "it's"}]
    row = {"Prompt": as_text(user("a")), "demonstration": as_text(answer), "log": as_text(user("c"))}
    pandas.DataFrame([row]).to_csv(path := tmp_path / "rows.csv", index=False)
    expected = {"prompt": user("a"), "demonstration": answer, "log": row["log"]}
    assert load(str(path)).example(0).row == expected
    assert load(str(path), dataset_prompt_column="log").example(0).row["prompt"] == user("c")


def test_a_cell_that_nearly_spells_messages_is_refused_and_other_json_stays_text():
    two = str(user("a") + user("b"))
    for text in (two[:-3], two.replace("}, {", "}\n {"), '[{"from": "human", "value": "a"}]'):
        with pytest.raises(InputError, match="row 1: 'prompt' is text that spells a list of messages"):
            load([{"prompt": text}])
    for text in ('[{"name": "f", "arguments": {}}]', '[{"role": "admin", "content": "a"}]', '[{"role": "user"}]'):
        assert load([{"prompt": "a", "demonstration": text}]).example(0).row["demonstration"] == text
    assert load([{"prompt": f"{two}\nrate this chat:"}]).example(0).row["prompt"].endswith("rate this chat:")
    assert load([{"prompt": '[{"role": "user", "content": "a\nb"}]'}]).example(0).row["prompt"] == user("a\nb")
    own = load([{"prompt": json.dumps(user("a"))}], prepare=lambda row: {"prompt": json.loads(row["prompt"]) * 2})
    assert own.example(0).row["prompt"] == user("a") * 2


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
    with pytest.raises(InputError, match="row 2: the formula in the column 'solution'"):
        read_sheet(tmp_path, [["prompt", "answer", "solution"], ["a", 1, "=1"]])
    assert read_sheet(tmp_path, [["prompt", "answer"], ["a", "#N/A"]])[0] == [{"prompt": "a", "answer": "#N/A"}]


def test_a_merged_cell_holds_its_value_in_each_of_its_rows(tmp_path):
    sheet = [["My sums"], ["prompt", "answer", "note"], ["a", 1, "x"], ["b"], ["c", 2]]
    rows, notes = read_sheet(tmp_path, sheet, ["A1:C1", "B3:B4"])
    assert [row["answer"] for row in rows] == ["1", "1", "2"] and "merged" not in notes
    for cells, column in [("B5:C5", "note"), ("A4:C4", "answer")]:
        with pytest.raises(InputError, match=f"merged cell {cells} reaches into the column '{column}'"):
            read_sheet(tmp_path, sheet, [cells])
    wide, _ = read_sheet(tmp_path, [["prompt", None, "answer"], ["a", None, 1]], ["A1:B1", "A2:B2"])
    assert (wide[0]["prompt"], wide[0]["answer"]) == ("a", "1")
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


def test_rows_whose_prompt_comes_from_reset_are_split_whole():
    rows = [{"target": n % 10} for n in range(20)]
    held_out = load(rows, environment_factory=object, eval_fraction=0.2).held_out
    assert len(held_out) == 4 and len({example.row["target"] for example in held_out}) == 2
    with pytest.raises(InputError, match="cannot split"):
        load([row | {"split_keys": "one game"} for row in rows], environment_factory=object, eval_fraction=0.2)
    with pytest.raises(InputError, match="^(?!.*Add rows).*share their prompt.*split_keys"):
        load([row | {"prompt": "Guess."} for row in rows], eval_fraction=0.2)

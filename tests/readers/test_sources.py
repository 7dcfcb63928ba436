import csv
import io
import json
import math
import os
import random
import subprocess
import sys

import datasets
import openpyxl
import pytest

from grpo.data.prepare import Columns
from grpo.errors import InputError
from grpo.readers import json_rows, limits
from grpo.readers.limits import MAX_ROW_CHARACTERS
from grpo.readers.sources import Reader
from tests.data.test_dataset import load

NAMES = ["type", "lyric", "target_lyric"]
TEXTS = [
    "None",
    "NA",
    "007",
    "1999-12-31",
    "1e5",
    "TRUE",
    '"Stay," she said',
    " padded ",
    "a;b\tc,d",
    "two\n\nlines",
    "\\n{x}",
]


def read(source, **options):
    columns = Columns(NAMES, {}, {})
    return [columns(location, row) for location, row in Reader(columns.known, **options).rows(source)]


def random_rows(rng):
    def chinese():
        return "".join(rng.choices("月光照着回家的路，我们唱歌。", k=rng.randint(3, 9)))

    texts = rng.sample(TEXTS, rng.randint(1, len(TEXTS)))
    return [{"type": "en_to_zh", "lyric": text, "target_lyric": f"{chinese()}\n{chinese()}"} for text in texts]


def respelt(rng):
    return [rng.choice([str, str.upper, str.title])(name.replace("_", rng.choice("_- "))) for name in NAMES]


def table_lines(rows, rng):
    lines = [respelt(rng)] + [list(row.values()) for row in rows]
    lines.insert(rng.randrange(len(lines) + 1), rng.choice([[], ["", "", ""]]))
    return rng.choice([[], [["My songs, 2026"]], [["Lyrics", "", ""], []]]) + lines


def as_text(form, rows, rng):
    if form in ",;\t":
        csv.writer(text := io.StringIO(), delimiter=form, lineterminator="\n").writerows(table_lines(rows, rng))
        return text.getvalue()
    names = respelt(rng)
    rows = [dict(zip(names, row.values(), strict=True)) for row in rows]
    if form == "lines":
        return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    whole = rows if form == "array" else {"version": 1, "tags": ["a"], "songs": rows, "by": {"name": "x"}}
    return json.dumps(whole, ensure_ascii=rng.random() < 0.3, indent=rng.choice([None, 2]))


@pytest.mark.parametrize(
    ("form", "suffix"),
    [("array", ".json"), ("lines", ".json"), ("lines", ".jsonl"), ("array", ".jsonl"), ("wrapped", ".json"),
     (",", ".csv"), (";", ".CSV"), ("\t", ".csv"), ("\t", ".tsv"), ("\t", ".txt")],
)  # fmt: skip
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk", "gb18030"])
def test_rows_come_back_as_written(tmp_path, form, suffix, encoding):
    for seed in range(12):
        rows = random_rows(rng := random.Random(f"{form}{encoding}{seed}"))
        path = tmp_path / f"我的 歌词{suffix}"
        mark = "\ufeff" if encoding == "utf-16-be" else ""
        path.write_bytes(
            (mark + as_text(form, rows, rng)).replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
        )
        assert read(path) == rows, seed


@pytest.mark.parametrize("seed", range(3))
def test_excel_parquet_a_saved_dataset_and_several_files(tmp_path, seed):
    rows, book = random_rows(rng := random.Random(seed)), openpyxl.Workbook()
    book.active.append(["Notes on this workbook"])
    sheet = book.create_sheet()
    for line in table_lines(rows, rng):
        sheet.append(line)
    book.save(tmp_path / "a.xlsx")
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "b.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "c")
    assert read([str(tmp_path / name) for name in ("a.xlsx", "b.parquet", "c")]) == rows * 3


def test_the_limits_hold_for_parquet_and_for_rows_from_python(tmp_path):
    half = {"role": "user", "content": "x" * (MAX_ROW_CHARACTERS // 2)}
    datasets.Dataset.from_list([{"prompt": [half]}, {"prompt": [half, half]}]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="a.parquet row 2: the row is longer than"):
        read(tmp_path / "a.parquet")
    assert read([{"a": json.loads("[" * 31 + "]" * 31)}])
    with pytest.raises(InputError, match="row 1: the row is nested more than 32"):
        read([{"a": json.loads("[" * 32 + "]" * 32)}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("suffix", "body"), [("csv", "lyric\nsing"), ("json", '[{"lyric": "sing"}]')])
def test_a_markdown_fence_is_named_and_never_read_as_a_row(tmp_path, suffix, body, encoding):
    (path := tmp_path / f"a.{suffix}").write_text(f"```{suffix}\n{body}\n```\n", encoding=encoding)
    with pytest.raises(InputError, match="Markdown fence"):
        read(path)


def test_files_of_one_name_have_different_places(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test.jsonl").write_text('{"prompt": "x"}')
    assert len({location for location, _ in Reader().rows([tmp_path / folder / "test.jsonl" for folder in "ab"])}) == 2


def test_a_hub_name_goes_to_datasets(monkeypatch):
    splits = {"someone/songs": {"train": datasets.Dataset.from_list([{"Lyric": "007"}]), "test": None}}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, streaming: splits[name])
    assert read("someone/songs") == [{"lyric": "007"}]


@pytest.mark.parametrize("form", ["array", "lines", "wrapped"])
def test_the_limit_on_a_row_is_no_limit_on_a_json_file(tmp_path, monkeypatch, form):
    for module in (json_rows, limits):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 300)
    rows = [row for seed in range(20) for row in random_rows(random.Random(seed))]
    (tmp_path / "big.json").write_text(as_text(form, rows, random.Random(0)), encoding="utf-8")
    assert read(tmp_path / "big.json") == rows


def test_mixed_ids_and_a_column_that_the_first_row_lacks(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "id": 1}\n{"prompt": "b", "id": "2b", "userId": 5}\n')
    data = load(str(tmp_path / "a.jsonl"))
    assert [data.example(index).row for index in (0, 1)] == [
        {"prompt": "a", "id": 1, "userId": None},
        {"prompt": "b", "id": "2b", "userId": 5},
    ]


def test_other_column_names_no_type_and_loosely_spelt_types(tmp_path):
    (tmp_path / "a.csv").write_text("English,中文,Type\nmoon,月,\nsun,日, ZH-to-En \nstar,,\n", encoding="utf-8")
    mapping = {"columns": ["lyric=english", "target_lyric=中文"], "fill_columns": "type=en_to_zh"}
    data = load(str(tmp_path / "a.csv"), prepare="lyrics", system_prompt="", **mapping)
    rows = [data.example(index).row for index in (0, 1)]
    assert [(row["type"], row["lyric"], row["answer"]) for row in rows] == [
        ("en_to_zh", "moon", "月"),
        ("zh_to_en", "sun", "日"),
    ]
    assert data.notes == ["a.csv is read as utf-8.", "Rows not used: 1 with an empty text."]


def test_a_text_file_is_prompts_unless_it_has_a_header(tmp_path):
    (tmp_path / "a.txt").write_text('Oh, my love\n\n"You are my, type\n')
    (tmp_path / "b.txt").write_text('lyric\tid\n"Stay," she said\t1\n')
    assert [row for _, row in Reader(NAMES).prompts(tmp_path / "a.txt")] == [
        {"prompt": "Oh, my love"},
        {"prompt": '"You are my, type'},
    ]
    assert [row for _, row in Reader(NAMES).prompts(tmp_path / "b.txt")] == [{"lyric": '"Stay," she said', "id": "1"}]


BROKEN = {
    "a.jsonl": (b'{"type": "a"}\n{"type": "a", "lyric": oops}\n', "a.jsonl line 2: broken JSON.*field 'lyric'"),
    "b.jsonl": (b'{"type": "a"}\n\n[1]\n', "b.jsonl line 3: a row must be an object"),
    "c.jsonl": (b'{"lyric": "a", "lyric": "b"}\n{}', "'lyric' stands twice"),
    "d.jsonl": (b'{"lyric": "\\ud83d"}\n{}', "line 1: the field 'lyric' holds half of a surrogate pair"),
    "e.jsonl": (b'{"a": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32"),
    "f.jsonl": (b'{"a": ' + b"[" * 10**6, "nested more than 32"),
    "g.jsonl": (b'{}\n{"a": "' + b"x" * 3 * MAX_ROW_CHARACTERS, "line 2: the row is longer than"),
    "j.jsonl": (b'{"a": 1,}\n' + b'{"a": 1}\n' * (MAX_ROW_CHARACTERS // 8), "line 1: broken JSON"),
    "k.jsonl": (b'{"\\ud800": 1}\n{}', "half of a surrogate pair"),
    "h.json": (b'{"train": [{"a": 1}], "test": [{"a": 2}]}', "two lists of rows, 'train' and 'test'"),
    "i.json": (b'[{"a": 1}, {"a": 2}', "found the end of the file"),
    "a.csv": (b"type,lyric\na,b\na,oh, no\n", "a.csv line 3: the row has more cells.*after the field 'lyric'"),
    "b.csv": (b'type,lyric\na,"b\nc"\na\n', "b.csv line 4: the row ends before the field 'lyric'"),
    "c.csv": (b'type,lyric\na,"b\na,c\n', "c.csv line 2: a quote is not closed"),
    "d.csv": (b"type,lyric,lyric\na,b,c\n", "'lyric' stands twice"),
    "e.csv": (b"type,Lyric,LYRIC\na,b,c\n", "both 'Lyric' and 'LYRIC'"),
    "g.csv": ("type,lyric\na,月光照着回家的路\n".encode() + b"b,don\x92t\n", "line 3 is not valid utf-8"),
    "h.csv": (b'type,lyric\na,"' + b"x\n" * MAX_ROW_CHARACTERS, "line 2: the row is longer than"),
    "a.xlsx": (b"PK\x03\x04 no workbook", "not an Excel workbook"),
    "a.parquet": (b"PAR1 cut off", "as Parquet"),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(InputError, match=BROKEN[name][1]):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("encoding", "taken", "text"),
    [("cp1252", "cp1252", "don’t go, café"), ("gbk", "gb18030", "月光照著回家的路，我們唱歌"),
     ("big5", "big5hkscs", "月光照著回家的路，我們唱歌"), ("utf-16-le", "utf-16-le", "月光"),
     ("utf-8", "utf-8", "\x1b[2J")],
)  # fmt: skip
def test_the_encoding_is_detected_and_said(tmp_path, encoding, taken, text):
    (tmp_path / "a.tsv").write_text(f"lyric\tid\n{text}\t1\n", encoding=encoding)
    notes = []
    assert read(tmp_path / "a.tsv", say=notes.append) == [{"lyric": text, "id": "1"}]
    assert notes[0].startswith(f"a.tsv is read as {taken}.") and ("data_encoding" in notes[0]) == ("utf" not in taken)


def test_data_encoding_names_any_encoding(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nлунный свет\n", encoding="koi8-r")
    assert load(str(tmp_path / "a.csv"), data_encoding="koi8-r").example(0).row["prompt"] == "лунный свет"
    with pytest.raises(InputError, match="line 2 is not valid utf-8 text.*data_encoding"):
        load(str(tmp_path / "a.csv"), data_encoding="utf-8")
    for name in ("koi9", "base64"):
        with pytest.raises(InputError, match="data_encoding: give the name of a text encoding"):
            load(str(tmp_path / "a.csv"), data_encoding=name)


def test_json_as_python_and_jq_write_it(tmp_path):
    (tmp_path / "a.json").write_text('[{"lyric": NaN, "id": 123456789012345678901234},\n]')
    (tmp_path / "b.json").write_text('{\n "lyric": "a"\n}\n{\n "lyric": "b"\n}\n')
    [row] = read(tmp_path / "a.json")
    assert math.isnan(row["lyric"]) and row["id"] == 123456789012345678901234
    assert read(tmp_path / "b.json") == [{"lyric": "a"}, {"lyric": "b"}]


def test_encodings_under_a_c_locale(tmp_path):
    names = ["utf-8-sig", "gbk", "utf-16"]
    for encoding in names:
        (tmp_path / encoding).write_text("lyric,id\n月光照着路,1\n", encoding=encoding)
    script = (
        "import sys; from grpo.readers.sources import Reader;"
        "print(ascii([row for _, row in Reader().rows(sys.argv[1:])]))"
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", script, *names], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.strip() == ascii([{"lyric": "月光照着路", "id": "1"}] * 3), done.stderr


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_comma_in_the_last_row_is_not_taken_for_the_delimiter(tmp_path, delimiter):
    (tmp_path / "a.txt").write_text(f"q{delimiter}a\nsing{delimiter}now\nOh, my, love{delimiter}you\n")
    assert read(tmp_path / "a.txt") == [{"q": "sing", "a": "now"}, {"q": "Oh, my, love", "a": "you"}]


def test_a_tsv_whose_quotes_may_be_text_or_one_long_cell_is_refused(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('type\tlyric\ttarget_lyric\na\t"Stay\tb\na\twith me\tc\na\ttonight"\td\n')
    with pytest.raises(InputError, match="a.tsv line 2: a quote opens here.*CSV or JSON Lines"):
        read(path)
    path.write_text('type\tlyric\ttarget_lyric\na\t"Stay\nwith me\ntonight"\td\n')
    assert [row["lyric"] for row in read(path)] == ["Stay\nwith me\ntonight"]


def test_a_known_word_in_the_data_does_not_become_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("English,Chinese\nmoon,月亮\nanswer,回答\nroad,路\n", encoding="utf-8")
    rows = [row for _, row in Reader(["answer", "prompt"]).rows(tmp_path / "a.csv")]
    assert [row["English"] for row in rows] == ["moon", "answer", "road"]


@pytest.mark.parametrize(
    "row", [{"lyric": "a", "notes": [{"by": "b"}]}, {"question": "a", "tests": [{"in": 1}, {"in": 2}]}]
)
def test_one_line_of_json_lines_with_a_list_of_objects_is_one_row(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row) + "\n")
    assert read(tmp_path / "a.jsonl") == [row]


@pytest.mark.parametrize(
    ("text", "first_row", "is_title_skipped"),
    [
        ("Author,Jane Doe\nprompt,topic\nhi,a\nyo,b", {"prompt": "hi", "topic": "a"}, True),
        ("Questions\nprompt\nhi\nyo", {"prompt": "hi"}, True),
        ("Exported:,2026\nquestion,answer\nhi,a", {"question": "hi", "answer": "a"}, True),
        ("my text\nhi there\nanswer\nzz", {"my text": "hi there"}, False),
        ("text,2024\nhi,x\nyo,answer\nzz,b", {"text": "hi", "2024": "x"}, False),
        ("English,Chinese\nanswer,huida\nroad,lu", {"English": "answer", "Chinese": "huida"}, False),
    ],
)
def test_a_title_is_told_from_a_header_without_known_names(tmp_path, text, first_row, is_title_skipped):
    (tmp_path / "a.csv").write_text(text)
    notes = []
    rows = Reader(["answer", "prompt"], say=notes.append, needed=["prompt"]).rows(tmp_path / "a.csv")
    assert next(rows)[1] == first_row
    assert any("line 2 is taken as the header" in note for note in notes) == is_title_skipped


def test_training_data_may_have_a_title_that_looks_like_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("Author,Jane Doe\nprompt,topic\nhi,a\n")
    assert load(str(tmp_path / "a.csv")).example(0).row == {"prompt": "hi", "topic": "a"}


def test_quotes_in_a_tsv_never_merge_rows_silently(tmp_path):
    (path := tmp_path / "a.tsv").write_text('type\tlyric\tnote\na\t"x\tn\nb\ty\nc\tz"\tn\n')
    with pytest.raises(InputError, match="line 2: a quote opens here"):
        read(path)
    path.write_text('lyric\n"hello\nmiddle\nbye"\nlast\n')
    notes = []
    assert len(read(path, say=notes.append)) == 2 and "line 2: the quoted lines are read as one cell" in notes[-1]


def test_a_comma_may_follow_the_last_of_wrapped_rows(tmp_path):
    (tmp_path / "a.json").write_text('{"data": [\n{"lyric": "a"},\n{"lyric":\n"b"},\n], "count": 2}')
    assert list(Reader().rows(tmp_path / "a.json")) == [
        ("a.json line 2 (row 1)", {"lyric": "a"}),
        ("a.json line 3 (row 2)", {"lyric": "b"}),
    ]


def test_json_lines_are_read_one_at_a_time():
    file = io.StringIO('{"lyric": "a"}\n' * 1000)
    assert next(json_rows.JsonReader(file, "a.jsonl", ()).rows())[1] == {"lyric": "a"} and file.tell() < 100

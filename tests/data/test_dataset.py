import random

import pytest

from grpo.config.recipe import Config
from grpo.data.dataset import load_data
from grpo.errors import InputError
from grpo.types import Cursor
from tests.data.test_chat import builder
from tests.support.launch import ALONE


def load(rows, **settings):
    return load_data(Config(model="m", data=rows, **settings), builder(), ALONE)


def lyric(source, target, kind="en_to_zh"):
    return {"type": kind, "lyric": source, "target_lyric": target}


def test_long_prompts_and_other_types_are_left_out_and_counted():
    rows = [lyric("a", "b"), lyric("a" * 90, "b"), lyric("c", "d", "fr_to_en"), lyric("e", "f", "fr_to_en")]
    data = load(rows, prepare="lyrics", system_prompt="to {target_language}", max_prompt_length=60)
    assert data.notes == ["Rows not used: 1 over max_prompt_length (60), 2 of another type."]
    assert data.example(0).row["prompt"] == [{"role": "system", "content": "to 中文"}, {"role": "user", "content": "a"}]
    with pytest.raises(InputError, match="No row.*2 over max_prompt_length"):
        load(rows, prepare="lyrics", max_prompt_length=5)


def test_prepare_drops_no_column():
    data = load([{"q": "a"}, {"q": "b", "id": "2b"}], prepare=lambda row: {"prompt": row["q"]})
    assert [data.example(i).row for i in (0, 1)] == [
        {"q": "a", "prompt": "a", "id": None},
        {"q": "b", "prompt": "b", "id": "2b"},
    ]


@pytest.mark.parametrize("seed", range(10))
def test_no_text_stands_on_both_sides_of_the_split(seed):
    rng = random.Random(seed)
    rows = [lyric(str(rng.randrange(500)), str(rng.randrange(500))) for _ in range(150)]
    data, again, other = (load(rows, prepare="lyrics", system_prompt="", eval_fraction=0.2, seed=s) for s in (1, 1, 2))
    trained = {data.example(i).row[key] for i in range(len(data.train_indices)) for key in ("lyric", "target_lyric")}
    assert not trained & {example.row[key] for example in data.held_out for key in ("lyric", "target_lyric")}
    assert 30 <= len(data.held_out) <= 60 and len(data.held_out) + len(data.train_indices) == 150
    assert data.train_indices == again.train_indices != other.train_indices


def test_each_epoch_holds_every_row_once_and_keeps_its_short_last_step():
    cursor, steps, data = Cursor(), [], load([{"prompt": "a", "n": n} for n in range(7)])
    for _ in range(6):
        drawn, cursor = data.take(cursor, 3, (0,), ALONE)
        steps.append(drawn)
    assert [len(step) for step in steps] == [3, 3, 1, 3, 3, 1]
    assert [draw for step in steps for draw in step] == list(range(14))
    first, second = ([each.row["n"] for step in half for each in step.values()] for half in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(7)) and first != second


@pytest.mark.parametrize("key_of", [lambda song: f"song {song}", lambda song: song, lambda song: [song]])
def test_a_split_key_may_be_one_text_or_one_number(key_of):
    rows = [{"prompt": f"line {n}", "song": n % 10, "split_keys": key_of(n % 10)} for n in range(50)]
    held_out = load(rows, eval_fraction=0.2).held_out
    assert len(held_out) == 10 and len({example.row["song"] for example in held_out}) == 2

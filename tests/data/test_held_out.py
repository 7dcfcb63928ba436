"""Held-out rows are never trained on."""

import datasets
import pytest

from grpo.errors import InputError
from tests.data.test_chat import user
from tests.data.test_dataset import load, lyric
from tests.data.test_streams_and_mixtures import Rows, numbers, take
from tests.support.tiny import toy_rows


def trained(data):
    return sorted(numbers(take(data, [data.source.size])))


def with_splits(*names):
    rows = toy_rows(3 * len(names))
    return datasets.DatasetDict({name: datasets.Dataset.from_list(rows[3 * i :][:3]) for i, name in enumerate(names)})


def test_rows_that_eval_data_has_too_are_not_trained_on():
    held_out = [row | {"id": "other"} for row in toy_rows(9)[5:]]
    for eval_data in (held_out, {"a": held_out[:1], "b": held_out[1:]}):
        data = load(toy_rows(), eval_data=eval_data, max_eval_rows=1)
        assert trained(data) == [0, 1, 2, 3, 4] and not data.evaluates_on_trained_rows
        assert data.notes[0].startswith("2 of the 7 rows share their prompt")


def test_conversations_that_only_end_alike_do_not_overlap():
    rows = [{"prompt": [{"role": "system", "content": f"passage {n}"}, *user("go on")], "n": n} for n in range(6)]
    assert trained(load(rows[:5], eval_data=rows[4:])) == [0, 1, 2, 3]


def test_a_sentence_with_another_translation_is_not_trained_on():
    rows = [lyric("a", "b"), lyric("c", "d"), lyric("e", "a", "zh_to_en"), lyric("f", "g")]
    data = load(rows, eval_data=[lyric("a", "d")], prepare="lyrics", system_prompt="")
    assert data.train_indices == [3]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_same_rows_on_both_sides_train_and_are_labelled(toy, toy_data, capsys, streaming):
    toy(eval_data=toy_data, dataset_streaming=streaming).check()
    assert "7 to evaluate on (measured on training rows, not held out)" in capsys.readouterr().out


def test_an_overlap_that_leaves_a_source_no_row_is_refused():
    with pytest.raises(InputError, match="Every row of the data .* `split_keys`"):
        load([{"prompt": "guess", "n": 1}], eval_data=[{"prompt": "guess", "n": 2}])
    with pytest.raises(InputError, match="Every row of few"):
        load([{"path": toy_rows(2), "name": "few"}, {"path": toy_rows()}], eval_data=toy_rows(2))


@pytest.mark.parametrize("prompt", [{}, {"prompt": user("play")}])
def test_rows_whose_prompt_comes_from_reset_overlap_only_if_they_are_equal(prompt):
    rows = [prompt | {"n": n} for n in range(5)]
    assert trained(load(rows[:4], eval_data=rows[3:], environment_factory=object)) == [0, 1, 2]
    bare = load([prompt], eval_data=[prompt], environment_factory=object)
    assert not bare.notes and not bare.evaluates_on_trained_rows


def test_a_shuffled_streams_later_passes_skip_the_rows_that_were_taken_from_it():
    stream = datasets.Dataset.from_list(toy_rows(60)).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=30)
    data = load(stream.skip(10), eval_data=stream.take(10), max_steps=1)
    drawn = set(numbers(take(data, [100] * 4)))
    assert len(drawn) == 50 and drawn.isdisjoint(example.row["n"] for example in data.held_out)


def test_a_stream_that_begins_with_the_held_out_rows_trains_on_the_rest():
    data = load(Rows(), eval_data=Rows(250), max_steps=1, shuffle_dataset=False)
    assert numbers(take(data, [2])) == [250, 251] and not data.evaluates_on_trained_rows


@pytest.mark.parametrize("is_saved", [False, True])
def test_one_dataset_on_both_sides_is_evaluated_on_its_held_out_split(tmp_path, is_saved):
    def load_both(*splits, **settings):
        source = with_splits(*splits)
        if is_saved:
            source.save_to_disk(folder := tmp_path / "-".join(splits))
            source = str(folder)
        return load(source, eval_data=source, **settings)

    data = load_both("train", "extra", "validation")
    assert trained(data) == [0, 1, 2] and [example.row["n"] for example in data.held_out] == [6, 7, 8]
    for splits in (("train", "test", "validation"), ("train", "extra")):
        with pytest.raises(InputError, match="Name the one to evaluate on in dataset_test_split"):
            load_both(*splits)
    assert load_both("train", "test", "dev", dataset_test_split="dev").held_out[0].row["n"] == 6


def test_a_test_split_of_data_without_splits_is_refused(toy):
    assert "dataset_test_split is 'test', but the data has no splits" in toy().refusal("--dataset_test_split", "test")

"""Datasets that make their rows as they are read."""

import random

import datasets
import pytest
import torch

from grpo.errors import InputError, StreamError
from tests.data.test_dataset import load
from tests.data.test_streams_and_mixtures import Rows, take
from tests.support.tiny import toy_rows


class Sums(torch.utils.data.Dataset):
    def __init__(self, chance=0.0):
        self.chance, self.level, self.rng = chance, 1, random.Random(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"prompt": f"{index} {self.level}", "noise": torch.tensor([self.rng.random() < self.chance])}


def transformed(change):
    rows = datasets.Dataset.from_list(toy_rows(3))
    return rows.with_transform(lambda batch: {"prompt": list(map(change, batch["prompt"]))})


def prompts_of_epochs(data, count):
    return [sorted(row["prompt"] for row in rows) for rows, _ in take(data, [3] * count)]


def test_rows_that_differ_when_they_are_read_again_are_refused():
    noisy = transformed(lambda prompt: f"{prompt}{random.random()}")
    for rows in (noisy, datasets.DatasetDict(train=noisy), Sums(chance=0.02), [{"path": toy_rows()}, {"path": noisy}]):
        with pytest.raises(InputError, match=r"makes its row \d differently .* dataset_streaming"):
            load(rows)
    first, second = prompts_of_epochs(load(noisy, dataset_streaming=True, max_steps=2), 2)
    assert set(first).isdisjoint(second)
    assert len(load(toy_rows(), eval_data=noisy).held_out) == 3


def test_rows_that_are_always_made_alike_train():
    assert prompts_of_epochs(load(transformed(str.strip)), 2) == [["say 0", "say ab1", "say abab2"]] * 2
    assert prompts_of_epochs(load(Sums()), 2) == [["0 1", "1 1", "2 1"]] * 2


def test_a_dataset_that_changes_during_the_run_stops_it():
    data = load(rows := Sums())
    rows.level = 2
    with pytest.raises(StreamError, match="The Sums makes its row 1 differently"):
        take(data, [1])


def test_a_random_stream_is_not_read_once_for_several_epochs():
    noisy = Rows(3, lambda n: {"prompt": str(random.random())})
    with pytest.raises(InputError, match="other rows when it is read again.*Set max_steps"):
        load(noisy, num_train_epochs=2)
    assert load(noisy).source.size == load(Rows(3), num_train_epochs=2).source.size == 3

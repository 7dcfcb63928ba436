"""What `max_prompt_length: auto` keeps, and demonstrations that are longer than a completion."""

import json

import pytest
from transformers import GenerationConfig, GPT2Config, LlamaConfig, MambaConfig

from grpo.commands import check
from grpo.config.recipe import Config
from grpo.data import lengths
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import load_data
from grpo.errors import InputError, StreamError
from grpo.model.loading import ModelFiles
from tests.data.test_streams_and_mixtures import Rows, take
from tests.support.launch import ALONE
from tests.support.tiny import VOCABULARY, make_lm, make_tokenizer, save_model, toy_rows, write_rows

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 100}


def load(rows, context=10_000, kind=LlamaConfig, model=None, **settings):
    config = kind(vocab_size=VOCABULARY, **({"max_position_embeddings": context} if context else {}), **model or {})
    prompts = PromptBuilder(ModelFiles("tiny", None, config, make_tokenizer(), GenerationConfig()))
    return load_data(Config(model="m", data=rows, **{"max_completion_length": 10} | settings), prompts, ALONE)


def of_lengths(*counts, letter="a"):
    return [{"prompt": letter * count} for count in counts]


@pytest.fixture
def plan_of(monkeypatch):
    plans, make_plan = [], check.make_plan
    monkeypatch.setattr(check, "make_plan", lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1])
    return lambda run, *flags: run.check(*flags) or plans[-1]


def test_the_plan_has_the_longest_prompt_and_stores_auto(toy, tmp_path, plan_of):
    data = write_rows(tmp_path / "a.jsonl", of_lengths(5, 600, 700))
    held_out = write_rows(tmp_path / "b.jsonl", of_lengths(900, letter="b"))
    run = toy(data=data, eval_data=held_out, max_prompt_length="auto")
    plan = plan_of(run)
    assert (plan.data.source.size, len(plan.data.held_out)) == (3, 1)
    assert plan.config.max_length == plan.memory.workload.longest_sequence(plan.config) == 910
    assert plan.record.recipe["max_prompt_length"] == "auto"
    plan = plan_of(run, "--max_prompt_length", 900, "--eval_data", "null")
    assert plan.config.max_prompt_length == plan.record.recipe["max_prompt_length"] == 900


def test_a_few_rows_beyond_the_context_are_counted_and_more_are_refused():
    data = load(of_lengths(*[90] * 19, 91), context=100)
    assert (data.source.size, data.max_prompt_length) == (19, 90) and "1 over the 90 tokens" in data.notes[0]
    refusal = "2 of the 20 rows .* context of 100 .* longest prompt has 95 .* max_prompt_length to 90"
    for rows, settings in [
        (of_lengths(*[90] * 18, 95, 91), {}),
        (toy_rows(), {"eval_data": of_lengths(*[9] * 18, 95, 91)}),
    ]:
        with pytest.raises(InputError, match=refusal):
            load(rows, context=100, **settings)
    assert load(of_lengths(90, 91), context=100, max_prompt_length=90).source.size == 1


def test_the_context_of_each_kind_of_model():
    assert load(of_lengths(50), context=8).max_prompt_length == 50
    assert load(of_lengths(5000), context=None, kind=MambaConfig).max_prompt_length == 5000
    assert load(of_lengths(390), context=100, model={"rope_parameters": YARN}).source.size == 1
    for kind in ("dynamic", "linear"):
        rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
        assert load(of_lengths(390), context=100, model={"rope_parameters": rope}).source.size == 1
    assert load(of_lengths(22), context=32, kind=GPT2Config).max_prompt_length == 22
    with pytest.raises(InputError, match="8 positions, which leaves no room"):
        load(of_lengths(1), context=8, kind=GPT2Config)


def test_only_the_first_and_the_long_prompts_of_many_are_tokenized(monkeypatch):
    monkeypatch.setattr(lengths, "TOKENIZED_ROWS", 5)
    encoded, encode_row = [], PromptBuilder.encode_row
    monkeypatch.setattr(PromptBuilder, "encode_row", lambda self, row: encoded.append(row) or encode_row(self, row))
    assert load(of_lengths(*range(1, 400), 800, 700)).max_prompt_length == 800 and len(encoded) == 6


def test_a_streams_later_prompt_is_trained_on_or_stops_the_run():
    def stream(**settings):
        rows = Rows(None, lambda n: {"prompt": "a" * (5000 if n == 201 else 5)})
        return load(rows, max_steps=1, shuffle_dataset=False, **settings)

    assert len(take(data := stream(), [202])[0][0][-1]["prompt"]) == 5000 <= data.max_prompt_length
    assert (data := stream(use_vllm=True)).max_prompt_length == 4096
    with pytest.raises(StreamError, match="row 202: .* Set max_prompt_length to 5000"):
        take(data, [202])


def test_an_environment_has_room_for_what_reset_adds():
    rooms = [load([{"n": 1}], context, environment_factory=object).max_prompt_length for context in (100, 10_000)]
    assert rooms == [90, 2048]


def test_a_demonstration_that_would_be_cut_is_refused(toy, tmp_path):
    rows = [*toy_rows(), {"prompt": "a", "demonstration": "b" * 12}, {"prompt": "c", "demonstration": "b" * 10}]
    run = toy(data=write_rows(tmp_path / "a.jsonl", rows), warm_start_steps=2)
    refusal = run.refusal()
    assert "a.jsonl line 8 has 13 tokens" in refusal and "max_completion_length to 13" in refusal
    run.check("--max_completion_length", 13)
    run.check("--warm_start_steps", 1, "--warm_start_rows_per_step", 7, "--shuffle_dataset", "false")


@pytest.mark.launches
def test_a_streams_later_demonstration_is_not_cut(toy, tmp_path):
    rows = [*toy_rows(200), {"prompt": "a", "demonstration": "b" * 12}]
    run = toy(data=write_rows(tmp_path / "a.jsonl", rows), dataset_streaming=True, warm_start_steps=1)
    assert "line 201 has 13 tokens" in run.train("--warm_start_rows_per_step", 201, code=2).err


@pytest.mark.launches
def test_a_run_under_auto_resumes_with_its_rows_or_with_longer_ones(toy, tmp_path):
    model = save_model(tmp_path / "model", make_lm(max_position_embeddings=100))
    data = write_rows(tmp_path / "a.jsonl", of_lengths(*range(1, 21), 92))
    run = toy(model=model, data=data, max_steps=1)
    del run.settings["max_prompt_length"]
    run.train()
    assert json.loads((run.path / "final" / "task.json").read_text())["max_prompt_length"] == "auto"
    assert "Add --max_prompt_length 90" in run.refusal("--resume", "--max_completion_length", 5)
    run.check("--resume", "--max_completion_length", 5, "--max_prompt_length", 90)
    longer = write_rows(tmp_path / "b.jsonl", of_lengths(80, 85))
    assert "Rows: 2 to train on" in run.train("--resume", "--data", longer, "--ignore_data_skip", "--max_steps", 2).out

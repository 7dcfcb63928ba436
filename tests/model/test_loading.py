import json
from datetime import datetime
from functools import partial
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.utils import chat_template_utils

from grpo.errors import InputError
from grpo.model.loading import open_model
from grpo.training import plan
from tests.support.launch import grpo
from tests.support.tiny import TEMPLATE, make_lm, make_tokenizer, save_model, write_rows


def test_a_quantized_model_is_refused_by_its_config_or_by_its_tensors(tmp_path):
    folder = Path(save_model(tmp_path))
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(
        json.dumps(json.loads(config) | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(InputError, match="quantized .*quantization_config.* bf16 or fp16 release"):
        open_model(str(folder))

    (folder / "config.json").write_text(config)
    weights, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.float8_e4m3fn)}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match="quantized .*up_proj.weight is torch.float8"):
        open_model(str(folder))


def publish(cache, commit, seed):
    """A hub cache in which `main` of toys/tiny is this commit."""
    repository = cache / "models--toys--tiny"
    save_model(repository / "snapshots" / commit, make_lm(seed=seed))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


def offline_with(cache):
    huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = str(cache), True


@pytest.mark.launches
def test_a_hub_model_whose_main_moves(toy, tmp_path):
    run, offline = toy(model="toys/tiny", save_steps=1, lora_rank=2), [partial(offline_with, tmp_path)]
    publish(tmp_path, "a" * 40, seed=0)
    run.train(faults=offline)
    log = run.log()
    publish(tmp_path, "b" * 40, seed=1)
    run.train("--resume", run.path / "checkpoint-1", faults=offline)
    assert run.log() == log
    command = ["generate", "--prompt", "sing", "--model"]
    assert len({grpo(tmp_path, *command, run.path / name, faults=offline).out for name in ("final", "adapter")}) == 1


@pytest.mark.launches
def test_offline_a_cache_that_holds_only_what_transformers_needs_is_taken(tmp_path):
    publish(tmp_path, "a" * 40, seed=0)
    listing = {"format_version": 1, "files": {"training_notes.json": {"size": 2, "blob_id": "c" * 40}}}
    (trees := tmp_path / "models--toys--tiny" / "trees").mkdir()
    (trees / f"{'a' * 40}.json").write_text(json.dumps(listing))
    command = ["generate", "--prompt", "sing", "--model"]
    from_folder = grpo(tmp_path, *command, trees.parent / "snapshots" / ("a" * 40)).out
    assert grpo(tmp_path, *command, "toys/tiny", faults=[partial(offline_with, tmp_path)]).out == from_folder


def travel_to(day):
    class Then(datetime):
        @classmethod
        def now(cls):
            return cls(2030, 1, day)

    plan.datetime = chat_template_utils.datetime = Then


@pytest.mark.launches
def test_a_template_that_prints_the_date_prints_one_date_for_the_whole_run(toy, tmp_path):
    model = save_model(tmp_path / "model", tokenizer=make_tokenizer(template="{{ strftime_now('%d') }}" + TEMPLATE))
    run, other_day = (toy(name, model=model, system_prompt="hi", save_steps=1, max_steps=2) for name in ("a", "b"))
    run.train(faults=[partial(travel_to, 11)])
    other_day.train(faults=[partial(travel_to, 22)])
    log = run.log()
    run.train("--resume", run.path / "checkpoint-1", faults=[partial(travel_to, 22)])
    assert run.log() == log != other_day.log()


def test_check_refuses_a_token_that_the_model_has_no_embedding_for(toy, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<tag>"])
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}] * 3000 + [{"prompt": "a <tag>"}])
    run = toy(model=save_model(tmp_path / "model", tokenizer=tokenizer), data=rows)
    error = run.refusal()
    assert "line 3001" in error and "'<tag>'" in error and "resize_token_embeddings" in error

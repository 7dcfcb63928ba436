import json
import os
import pty
import select
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import grpo as api
from grpo.inference import generator
from grpo.inference.model import LoadedModel
from grpo.types import Group, Rollout
from grpo_rewards import lyrics
from tests.support import faults
from tests.support.families import make_family
from tests.support.launch import ROOT, Command, Ranks, grpo, smoke
from tests.support.tiny import make_lm, save_model, write_rows
from tests.support.translator import TableModel

PROMPTS = ["sing", "a much longer line 123", "b", "sing again", "sing"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def transformers_greedy(model, raw=False):
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    for prompt in PROMPTS:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        token_ids = tokenizer.encode(prompt) if raw else chat["input_ids"]
        output = lm.generate(torch.tensor([token_ids]), do_sample=False, max_new_tokens=16, eos_token_id=[0, 2])
        yield output[0, len(token_ids) :].tolist()


def no_search():
    generator.LoadedTextModel = lambda _: TableModel({})


def require_half_the_heads():
    complete = LoadedModel.complete

    def checking(self, *args):
        groups = complete(self, *args)
        whole = dict(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.files.folder)).named_parameters())
        split = {name: part for name, part in self.sampler.model.lm.named_parameters() if "_proj.weight" in name}
        assert len(split) == 14 and all(2 * part.numel() == whole[name].numel() for name, part in split.items())
        assert self.sampler.settings.paged
        return groups

    LoadedModel.complete = checking


@pytest.mark.launches
@pytest.mark.parametrize(
    ("family", "ranks", "flags"),
    [smoke("llama", 1, []), ("llama", 1, ["--raw"]), ("sliding window", 1, []), ("qwen2", 2, []),
     ("qwen2", 2, ["--tensor-parallel", 2]), ("qwen3", 2, ["--tensor_parallel", 2])],
)  # fmt: skip
def test_greedy_output_equals_transformers(tmp_path, family, ranks, flags):
    model, split = save_model(tmp_path / "model", make_lm(family)), [require_half_the_heads] * (2 in flags)
    (tmp_path / "in.txt").write_text("\r\n".join(PROMPTS))
    common = ["generate", "--model", model, "--max_completion_length", 16, *flags]
    done = grpo(
        tmp_path, *common, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", ranks=ranks, faults=split
    )
    lines, expected = lines_of(tmp_path / "out.jsonl"), list(transformers_greedy(model, "--raw" in flags))
    assert [line["completion_ids"] for line in lines] == expected and done.read("*.out") == ""
    assert [line["finish_reason"] for line in lines] == ["stop" if ids[-1] in (0, 2) else "length" for ids in expected]
    assert grpo(tmp_path, *common, "--prompt", PROMPTS[1], ranks=ranks).read("*.out") == lines[1]["completion"] + "\n"


@pytest.mark.launches
@pytest.mark.parametrize("model_type", ["qwen3_5", "gpt_oss"])
def test_a_model_that_deepspeed_splits_wrongly_is_refused(tmp_path, model_type):
    model = save_model(tmp_path / "model", make_family(model_type))
    done = grpo(tmp_path, "generate", "--model", model, "--prompt", "a", "--tensor_parallel", 2, ranks=2, code=2)
    assert "DeepSpeed cannot split this model" in done.read("*.err") and "Traceback" not in done.read("*.err")


def small_batches():
    generator.CPU_BATCH = 4


@pytest.mark.launches
def test_an_interrupted_job_goes_on_where_it_stopped(tmp_path, tiny_model):
    rows = write_rows(
        tmp_path / "in.jsonl", [{"prompt": text, "id": n, "completion": "x"} for n, text in enumerate(PROMPTS)]
    )
    command = ["generate", "--model", tiny_model, "--input", rows, "--num_generations", 2, "--max_completion_length", 9]
    whole, broken = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl"
    grpo(tmp_path, *command, "--output", whole, faults=[small_batches])
    kill = partial(faults.signal_at_call, LoadedModel, "complete", 3)
    grpo(tmp_path, *command, "--output", broken, faults=[small_batches, kill], code=-9)
    broken.write_bytes(broken.read_bytes()[:-20])
    assert "already holds 3 of 5 rows" in grpo(tmp_path, *command, "--output", broken, faults=[small_batches]).err
    assert broken.read_bytes() == whole.read_bytes()
    assert [(line["id"], line["input_completion"]) for line in lines_of(whole)] == [(n // 2, "x") for n in range(10)]
    same_job = ["--seed", 0, "--cuda_graphs", "false", "--tool_timeout", 5]
    assert "already holds 5 of 5 rows" in grpo(tmp_path, *command, *same_job, "--output", whole).err
    assert "something else" in grpo(tmp_path, *command, "--stop_strings", "x", "--output", whole, code=2).err
    assert "something else" in grpo(tmp_path, *command, "--seed", 1, "--output", whole, code=2).err
    assert "something else" in grpo(tmp_path, *command, "--output", rows, code=2).err
    assert broken.read_bytes() == whole.read_bytes()


@pytest.mark.smoke
@pytest.mark.launches
def test_an_output_file_of_an_earlier_release_is_refused_and_kept(tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "sing"}, {"prompt": "b"}])
    begun = {"prompt": "sing", "completion": "kept", "job": "52ae08a6e84da8aa"}
    output = write_rows(tmp_path / "out.jsonl", [begun])
    model = ROOT / "tests" / "fixtures" / "format-1" / "model"
    command = ["generate", "--model", model, "--input", rows, "--output", output, "--max_completion_length", 4]
    assert "the same release" in grpo(tmp_path, *command, code=2).err
    assert lines_of(tmp_path / "out.jsonl") == [begun]


@pytest.mark.launches
def test_fp16_is_upcast_and_broken_logits_print_nothing(tmp_path):
    command = ["generate", "--prompt", "sing", "--max_completion_length", 6, "--model"]
    model = save_model(tmp_path / "model", faults.overflowing_lm())
    cured = grpo(tmp_path, *command, model, "--precision", "fp16")
    assert "overflowed fp16" in cured.err and cured.out == grpo(tmp_path, *command, model).out
    broken = make_lm()
    broken.model.norm.weight.data[0] = torch.nan
    stopped = grpo(tmp_path, *command, save_model(tmp_path / "broken", broken), code=3)
    assert stopped.out == "" and "model.norm.weight" in stopped.err


def a_model_that_replies(replies):
    """Stands in for a model that can translate: it looks the prompt's direction and lyric up."""

    def complete(self, examples, spec, score=list):
        groups = []
        for example in examples.values():
            texts = map(lyrics.completion, replies[tuple(message["content"] for message in example.row["prompt"])])
            turns = [[{"role": "assistant", "content": text}] for text in texts]
            groups.append(Group(example, [Rollout((), (), (), (), turn, "stop", 0) for turn in turns]))
        return score(groups)

    LoadedModel.complete = complete


def feed(text):
    import io
    import sys

    sys.stdin = io.StringIO(text)


@pytest.fixture
def translator(toy, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"type": "en_to_zh", "lyric": "a", "target_lyric": "b"}])
    run = toy(data=rows, prepare="lyrics", system_prompt="to {target_language}", rewards=None, max_steps=1)
    run.train()
    return partial(grpo, tmp_path, "generate", "--model", run.path)


@pytest.mark.launches
def test_a_trained_model_remembers_its_task(translator):
    replies = {("to 中文", "one\ntwo"): ["一\n二"], ("to 中文", "three"): ["三"], ("to 英语", "月亮"): ["moon"]}
    model = partial(a_model_that_replies, replies)
    assert translator(faults=[model, partial(feed, "one\r\ntwo\r\n\r\n\r\nthree\r\n")]).out == "一\n二\n\n\n三\n"
    assert translator("--prompt", "月亮", faults=[model]).out == "moon\n"
    assert translator("--prompt", "月亮", "--full", faults=[model]).out == lyrics.completion("moon") + "\n"
    candidates = partial(a_model_that_replies, {("to 英语", "月亮"): ["月亮", "the moon up in the sky", "moonlight"]})
    assert (
        translator("--prompt", "月亮", "--num_generations", 3, "--best", faults=[candidates, no_search]).out
        == "moonlight\n"
    )


@pytest.mark.launches
def test_best_weighs_the_rewards_as_training_did(tmp_path):
    model = save_model(tmp_path / "model")
    (tmp_path / "model" / "task.json").write_text(
        json.dumps({"rewards": ["xmlcount", "soft_format"], "reward_weights": [0, 2]})
    )
    replies = partial(a_model_that_replies, {("a",): ["b", "c"]})
    for flags, score in (([], 1), (["--rewards", "soft_format", "--reward_weights", 3], 1.5)):
        output = tmp_path / f"{score}.jsonl"
        command = ["--model", model, "--prompt", "a", "--num_generations", 2, "--best", "--output", output, *flags]
        grpo(tmp_path, "generate", *command, faults=[replies])
        assert lines_of(output)[0]["score"] == score


def test_a_model_folder_cannot_make_generate_run_code_or_go_without_its_task(tmp_path):
    model = save_model(tmp_path / "model")
    (tmp_path / "task.py").write_text("raise SystemExit(9)")
    (tmp_path / "model" / "task.json").write_text(json.dumps({"prepare": f"{tmp_path}/task.py:f"}))
    with pytest.raises(api.GrpoError, match=f"add:\n  --prepare {tmp_path}/task.py:f\n.*`--prepare none`"):
        api.generate(model, "a")
    for without in ({"prepare": None}, {"raw": True}):
        assert len(api.generate(model, "a", max_completion_length=1, **without)) == 1


def test_plain_text_goes_through_a_prepare_of_ones_own_or_is_refused(tiny_model):
    generate = partial(api.generate, tiny_model, max_completion_length=8)
    expected = generate("please sing again")[0]["completion_ids"]
    assert expected != generate("sing")[0]["completion_ids"]

    def wrapping(column):
        return lambda row: {"prompt": f"please {row[column]} again"}

    assert generate("sing", prepare=wrapping("prompt"))[0]["completion_ids"] == expected
    assert generate("sing", prepare=wrapping("task"), columns={"task": "prompt"})[0]["completion_ids"] == expected
    with pytest.raises(api.GrpoError, match="needs the column 'task'.*\n.*--columns NAME=prompt"):
        generate("sing", prepare=wrapping("task"))


def test_best_needs_the_runs_own_rewards_and_gives_them_its_weights(tmp_path):
    def one(completions):
        return [1] * len(completions)

    model = save_model(tmp_path / "model")
    task = {"rewards": ["xmlcount", "<from Python: one>"], "reward_weights": [0, 3], "max_completion_length": 1}
    (tmp_path / "model" / "task.json").write_text(json.dumps(task))
    with pytest.raises(api.GrpoError, match="--rewards xmlcount FILE.py:one --reward_weights 0 3"):
        api.generate(model, "a", best=True)
    assert api.generate(model, "a", best=True, rewards=[one, "xmlcount"])[0]["score"] == 3


def use_terminal(name):
    import sys

    sys.stdin, sys.stdout = open(name), open(name, "w")  # noqa: SIM115


def decode_with_escapes():
    from grpo.data.chat import PromptBuilder

    PromptBuilder.decode = lambda self, token_ids: "[bold]\x1b[2J" + "x" * len(token_ids)


def wait_for_a_go(folder):
    """Holds the decoder after its third token, until the test has seen those."""
    from tests.support.faults import before_each_draw
    from tests.support.launch import wait_until

    calls = []

    def hold(logits):
        calls.append(None)
        wait_until(lambda: len(calls) <= 3 or (folder / "go").exists())
        logits[:, :3] = -100

    before_each_draw(hold)


@pytest.mark.launches
def test_a_terminal_is_interactive_streams_and_shows_escapes_as_text(tmp_path, tiny_model):
    controller, terminal = pty.openpty()
    patches = [partial(use_terminal, os.ttyname(terminal)), decode_with_escapes, partial(wait_for_a_go, tmp_path)]
    ranks = Ranks(Command(["generate", "--model", tiny_model, "--max_completion_length", 5]), tmp_path, faults=patches)
    os.write(controller, b"sing\n")
    screen = b""
    for wanted in (b"xxx", b"xxxxx\r\n> "):
        while not screen.endswith(wanted):
            assert select.select([controller], [], [], 60)[0], (screen, ranks.err)
            screen += os.read(controller, 1024)
        (tmp_path / "go").touch()
    os.write(controller, b"\x04")
    ranks.wait()
    assert screen == b"sing\r\n> [bold]\\x1b[2Jxxxxx\r\n> "


def test_the_python_api_takes_text_messages_and_rows(tiny_model):
    prompts = ["sing", [{"role": "user", "content": "sing"}], {"prompt": "sing", "id": 7}]
    records = api.generate(tiny_model, prompts, max_completion_length=16)
    assert [record["completion_ids"] for record in records] == [next(transformers_greedy(tiny_model))] * 3
    assert records[2]["id"] == 7
    with pytest.raises(api.GrpoError, match="Did you mean 'temperature'"):
        api.generate(tiny_model, "sing", temprature=1)

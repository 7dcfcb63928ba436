"""The beam search for lines, and the log-probs of texts, against plain transformers."""

import itertools
import json
import re
import string

import pytest
import torch

import grpo as api
from grpo.data.task import LineRequest
from grpo.errors import InputError
from grpo.inference import beam_search, text_model
from grpo.inference.beam_search import BeamSearch
from tests.support import faults
from tests.support.launch import grpo
from tests.support.tiny import VOCABULARY, make_lm, make_tokenizer, plain_logprobs, save_model

TOKENIZER = make_tokenizer()


def letters(allowed):
    return lambda text: len(text) if re.fullmatch(f"[{allowed}]*", text) else None


@torch.no_grad()
def logprob(prompt, text):
    prompt_ids, text_ids = (TOKENIZER.encode(part, split_special_tokens=True) for part in (prompt, text))
    return plain_logprobs(make_lm(), prompt_ids, text_ids).sum().item()


@pytest.fixture
def model(tmp_path):
    return api.text_model(save_model(tmp_path / "model"))


def test_each_piece_has_its_log_prob_and_a_special_token_stays_text(model):
    texts = [("sing ", "a song", "\n", "now"), ("sing ", "a"), ("b", "<|end|>", "")]
    expected = [
        [logprob("".join(pieces[:index]), piece) if piece else 0 for index, piece in enumerate(pieces) if index]
        for pieces in texts
    ]
    assert model.logprobs(texts) == [pytest.approx(row, abs=1e-3) for row in expected]
    assert model.logprobs([]) == [] and model.logprobs([("a", "")]) == [[0]]


def test_a_search_that_prunes_nothing_finds_every_line_in_order(model, monkeypatch):
    monkeypatch.setattr(text_model, "NEXT_TOKENS", VOCABULARY)
    monkeypatch.setattr(beam_search, "ALIKE_BEAMS", 100)
    requests = [LineRequest("sing ", 2, letters("abc"), 5), LineRequest("another prompt ", 4, letters("xy"), 5)]
    for request, alphabet, found in zip(requests, ["abc", "xy"], model.search_lines(requests, 16), strict=True):
        assert {line.text for line in found} == set(map("".join, itertools.product(alphabet, repeat=request.length)))
        merits = [line.logprob + 2 * line.end_logprob for line in found]
        assert merits == sorted(merits, reverse=True)
        line = found[0]
        with torch.no_grad():
            following = make_lm()(torch.tensor([TOKENIZER.encode(request.prompt + line.text)])).logits[0, -1]
        endings = TOKENIZER.convert_tokens_to_ids(["\n", ".", "?", "<|end|>", "<|im_end|>"])
        assert line.end_logprob == pytest.approx(following.log_softmax(0)[endings].logsumexp(0).item(), abs=1e-3)
        assert line.logprob == pytest.approx(logprob(request.prompt, line.text), abs=1e-3)


def test_a_line_that_needs_more_tokens_than_it_may_have_is_not_found(model):
    anything = letters(string.ascii_lowercase)
    enough, too_few = model.search_lines([LineRequest("a", 6, anything, 6), LineRequest("a", 6, anything, 5)], 4)
    assert {len(line.text) for line in enough} == {6} and too_few == []


def test_a_prompt_beyond_the_models_positions_is_refused(tmp_path):
    model = api.text_model(save_model(tmp_path / "model", make_lm("learned positions", max_position_embeddings=64)))
    with pytest.raises(InputError, match="exceed the model's 64 positions"):
        model.search_lines([LineRequest("a" * 60, 5, len, 5)], 4)
    with pytest.raises(InputError, match="exceed the model's 64 positions"):
        model.logprobs([("a" * 60, "b" * 5)])


def searched(pieces, length, steps):
    """Feed a search the same predictions for each beam. `pieces` are the tokens' bytes, the likeliest first."""
    request = LineRequest("", length, len, 9)
    search = BeamSearch(request, 0, 8, lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"), ())
    for _ in range(steps):
        search.advance([[(token, -1.0 - token) for token in range(len(pieces))]] * len(search.beams))
    return search


def test_beams_that_go_on_alike_are_recombined():
    beams = [beam.text for beam in searched([b"a", b"b", b"c"], length=9, steps=2).beams]
    assert sorted(beams) == ["aa", "ab", "ac", "ba", "bb", "bc"]


def test_a_character_may_take_several_tokens_but_no_line_ends_inside_one():
    first, rest = "月".encode()[:1], "月".encode()[1:]
    search = searched([first, rest, b"\n"], length=1, steps=3)
    assert [(line.text, line.end_logprob) for line in search.found] == [("月", -3.0)]
    assert not any(beam.text.startswith("月") for beam in search.beams)


def test_a_run_of_bytes_that_decodes_as_broken_neither_outgrows_the_line_nor_runs_on():
    def decode(token_ids):  # as SentencePiece's byte fallback does; three tokens make a character
        return "\ufffd" * len(token_ids) if len(token_ids) % 3 else "月" * (len(token_ids) // 3)

    for decoder, steps, found in ((decode, 7, ["月月"]), (lambda _: "\ufffd", 4, [])):
        search = BeamSearch(LineRequest("", 2, len, 99), 0, 1, decoder, ())
        for _ in range(steps):
            search.advance([[(1, -1.0)]])
        assert ([line.text for line in search.found], search.beams) == (found, [])


@pytest.mark.launches
def test_a_block_that_overflows_fp16_is_upcast(tmp_path):
    (tmp_path / "task.py").write_text(OWN_TASK)
    command = ["generate", "--model", save_model(tmp_path / "model", faults.overflowing_lm()), "--prompt", "sing"]
    command += ["--prepare", f"{tmp_path}/task.py:Task", "--whole", "--best"]
    cured = grpo(tmp_path, *command, "--precision", "fp16")
    assert "overflowed fp16" in cured.err and cured.out == grpo(tmp_path, *command).out


OWN_TASK = """
from grpo.data.task import LineRequest

class Task:
    def __call__(self, row):
        return row

    def choose(self, rows, drawn, model):
        requests = [LineRequest(row["prompt"][0]["content"], 3, len, 3) for row in rows]
        lines = [found[0].text for found in model.search_lines(requests, 4)]
        scores = model.logprobs([("x", line) for line in lines])
        return [(line, score) for line, [score] in zip(lines, scores)]

    def complete_text(self, text, columns, draw, retries, model):
        [(line, _)] = self.choose([{"prompt": [{"content": text}]}], [], model)
        return line, []
"""


@pytest.mark.launches
@pytest.mark.parametrize("flags", [[], ["--tensor_parallel", 2]])
def test_two_ranks_choose_what_one_does(tmp_path, flags):
    (tmp_path / "task.py").write_text(OWN_TASK)
    (tmp_path / "in.txt").write_text("sing\na longer line\nb\n")
    command = ["generate", "--model", save_model(tmp_path / "model", make_lm("qwen2")), "--input", tmp_path / "in.txt"]
    command += ["--prepare", f"{tmp_path}/task.py:Task", "--best", "--max_completion_length", 2]

    def records(name, *more, **options):
        grpo(tmp_path, *command, "--output", tmp_path / name, *more, **options)
        lines = list(map(json.loads, (tmp_path / name).read_text().splitlines()))
        return [line["result"] for line in lines], [line["score"] for line in lines]

    results, scores = records("one.jsonl")
    assert records("two.jsonl", *flags, ranks=2) == (results, pytest.approx(scores, abs=1e-3))
    assert len(set(results)) > 1 and max(scores) < 0

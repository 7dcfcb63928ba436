"""Scripted episodes: what is appended to a turn, and what becomes of each kind of call."""

import asyncio
import copy
import random
import signal
import sqlite3
import sys
import threading
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import chat_template_utils

from grpo.config.sections import LossConfig
from grpo.config.shared import EpisodeConfig, SharedSettings
from grpo.data.chat import PromptBuilder
from grpo.errors import EpisodeError, InputError
from grpo.model.loading import open_model
from grpo.rollout.environments import Environments
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.plays import in_lockstep
from grpo.rollout.rewards import Scorer
from grpo.training.batches import to_samples
from grpo.types import Completion, Example, Group, Request
from tests.data.test_chat import builder
from tests.support.toy_episodes import Chatty, add, call

QUESTION = [{"role": "user", "content": "1+2+4?"}]
CHATML = ["<|im_end|>"], ["<|im_start|>"]
# name: its stop tokens, and its other special tokens
TOKENS = {
    "qwen2_5": CHATML, "qwen3": CHATML, "smollm2": CHATML,
    "llama3_1": (["<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]),
    "gptoss": (["<|return|>", "<|call|>"], ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]),
}  # fmt: skip
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": %d, "b": %d}}\n</tool_call>'
HARMONY = ' to=functions.add<|channel|>commentary json<|message|>{"a": %d, "b": %d}<|call|>'
LLAMA = '{"name": "add", "parameters": {"a": %d, "b": %d}}<|eot_id|>'
SCRIPTS = {
    "qwen2_5": [f"So:\n{TAGGED % (1, 2)}\n{TAGGED % (0, 4)}<|im_end|>", f"{TAGGED % (3, 4)}<|im_end|>", "7<|im_end|>"],
    "qwen3": [f"<think>\nhm\n</think>\n\n{TAGGED % (1, 2)}<|im_end|>", f"{TAGGED % (3, 4)}<|im_end|>", "7<|im_end|>"],
    "llama3_1": [LLAMA % (1, 2), LLAMA % (3, 4), "7<|eot_id|>"],
    "gptoss": [HARMONY % (1, 2), HARMONY % (3, 4), "<|channel|>final<|message|>7<|return|>"],
}


@pytest.fixture
def stage(tiny_model):
    """Makes a MultiTurn on one of TRL's templates, with a tokenizer of bytes."""

    def make(name="qwen2_5", options=None, **settings):
        stops, special = TOKENS[name]
        core = Tokenizer(
            models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
        )
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens([*stops, *special, "<s>"])
        core.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
        template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=template
        )
        files = open_model(tiny_model)
        files.config.vocab_size, files.generation_config.eos_token_id = 300, tokenizer.convert_tokens_to_ids(stops)
        environments = Environments(EpisodeConfig(**settings))
        prompts = PromptBuilder(replace(files, tokenizer=tokenizer), None, options, environments.schemas)
        return MultiTurn(environments, prompts, max_length=6000)

    return make


def play(multi_turn, *scripts, max_tokens=2000, rows=None):
    """An episode for each script, which lists the model's turns. The last one is repeated."""
    prompts = multi_turn.prompts
    examples = [Example(f"row {i}", {"prompt": QUESTION} | row) for i, row in enumerate(rows or [{}] * len(scripts))]
    multi_turn.check(examples[0])

    def answer(request):
        index, turn = (*request.rng_key, 0)[:2]
        token_ids = tuple(prompts.tokenizer.encode(scripts[index][min(turn, len(scripts[index]) - 1)]))
        kept = token_ids[: request.max_tokens]
        return Completion(kept, (-1.0,) * len(kept), "stop" if kept == token_ids else "length", 0)

    requests = [Request(prompts.encode_row(example.row), max_tokens, (i,)) for i, example in enumerate(examples)]
    plays = list(map(multi_turn.play, multi_turn.environments.take(examples), examples, requests))
    return in_lockstep(plays, multi_turn.environments.workers, lambda requests: list(map(answer, requests)))


def said(*texts):
    return [f"{text}<|im_end|>" for text in texts]


def results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


def as_trl_plays(tokenizer, stop_ids, script):
    """With TRL's own parser, template and suffix."""
    tokenizer = chat_template_utils.add_response_schema(copy.deepcopy(tokenizer))
    template = None
    if not chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
        template = chat_template_utils.get_training_chat_template(tokenizer)
    trainer = SimpleNamespace(
        processing_class=tokenizer, _tokenizer=tokenizer, chat_template=template, chat_template_kwargs={},
        _is_vlm=False, eos_token_ids=stop_ids,
    )  # fmt: skip
    options = {"tools": [add], "chat_template": template, "add_generation_prompt": True, "return_dict": False}
    ids, mask, messages = tokenizer.apply_chat_template(QUESTION, **options), [], []
    for turn in map(tokenizer.encode, script):
        messages.append(chat_template_utils.parse_response(tokenizer, turn, prefix=ids, tools=[add]))
        calls = [own["function"] for own in messages[-1].get("tool_calls", [])]
        replies = [{"role": "tool", "name": own["name"], "content": str(add(**own["arguments"]))} for own in calls]
        suffix = trl.GRPOTrainer._get_tool_suffix_ids(trainer, replies) if replies else []
        ids, mask, messages = ids + turn + suffix, mask + [True] * len(turn) + [False] * len(suffix), messages + replies
    return tuple(ids), tuple(mask), messages


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_scripted_episode_has_trls_ids_mask_and_messages(stage, name):
    multi_turn = stage(name, tools=[add])
    tokenizer = multi_turn.prompts.tokenizer
    if name == "gptoss":  # a tokenizer's own template comes first
        chat_template_utils.add_response_schema(tokenizer)
    [rollout] = play(multi_turn, SCRIPTS[name])
    expected = as_trl_plays(tokenizer, multi_turn.prompts.stop_ids, SCRIPTS[name])
    assert (rollout.prompt_ids + rollout.completion_ids, rollout.loss_mask, rollout.messages) == expected
    assert rollout.counts["turns"] == 3 and results(rollout)[-1] == "7"
    if name != "qwen3":  # its template gives a last turn an empty think block
        written = multi_turn.turns.demonstration({"prompt": QUESTION, "demonstration": rollout.messages})
        assert written == (rollout.completion_ids, rollout.loss_mask)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2"])
def test_a_users_replies_give_the_ids_of_the_whole_conversation(stage, name):
    multi_turn = stage(name, environment_factory=Chatty)
    [rollout] = play(multi_turn, [f"abc{TOKENS[name][0][0]}"], rows=[{"n": 2}])
    whole = multi_turn.prompts.encode([*rollout.prompt, *rollout.messages, *QUESTION])
    episode = rollout.prompt_ids + rollout.completion_ids
    assert episode == whole[: len(episode)] and rollout.prompt[0]["content"] == "1+2+4?(2)"
    assert [message["content"] for message in rollout.messages] == ["abc", "no3", "abc", "no3", "abc"]
    assert rollout.rewards == {"Chatty": 0.3} and sum(rollout.loss_mask) == 12


def test_a_template_that_shows_no_result_is_refused(stage):
    with pytest.raises(InputError, match="leaves out a tool's result, or the turn before it"):
        play(stage("smollm2", tools=[add]), ["a"])


def branches(multi_turn, rollout):
    """Each branch as text, with the tokens that it trains in brackets."""
    texts = []
    for sample in to_samples([Group(Example("", {}), [rollout])], LossConfig()):
        runs = groupby(zip(sample.completion_ids, sample.loss_mask, strict=True), key=lambda token: token[1])
        parts = [(multi_turn.prompts.tokenizer.decode([token for token, _ in run]), trains) for trains, run in runs]
        prompt = multi_turn.prompts.tokenizer.decode(sample.prompt_ids)
        texts.append(prompt + "".join(f"[{text}]" if trains else text for text, trains in parts))
    return texts


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3", "<think>\nhm\n</think>\n\nabc<|im_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>abc<|return|>"),
    ],
)
def test_a_template_that_drops_earlier_reasoning_begins_a_branch_with_each_reply(stage, name, turn):
    multi_turn = stage(name, environment_factory=Chatty)
    [rollout] = play(multi_turn, [turn], rows=[{"n": 2}])
    history, expected = list(rollout.prompt), []
    for reply in rollout.messages[1::2] + [None]:
        shown = multi_turn.prompts.tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
        expected.append(f"{shown}[{turn}]")
        history += [{"role": "assistant", "content": "abc"}, reply]
    assert branches(multi_turn, rollout) == expected and len(expected) == 3


@pytest.mark.parametrize(
    "changing", ["{{ m.role }}{{ loop.index }}", "{% if loop.last %}{{ messages[0].content }}{% endif %}"]
)
def test_a_template_that_numbers_turns_or_moves_a_message_is_rendered_anew(stage, changing):
    multi_turn = stage(environment_factory=Chatty)
    tokenizer = multi_turn.prompts.tokenizer
    tokenizer.chat_template = "{% for m in messages %}" + changing + "{{ m.content }}<|im_end|>{% endfor %}>"
    [rollout] = play(multi_turn, said("a"), rows=[{"n": 1}])
    shown = tokenizer.apply_chat_template(rollout.prompt + rollout.messages[:2], tokenize=False)
    assert branches(multi_turn, rollout)[1] == f"{shown}[a<|im_end|>]"


@pytest.mark.parametrize("max_tokens", range(20, 120, 7))
def test_branches_keep_to_the_length_limit(stage, max_tokens):
    turns = said("<think>\nhm\n</think>\n\nabc")
    [rollout] = play(stage("qwen3", environment_factory=Chatty), turns, rows=[{"n": 3}], max_tokens=max_tokens)
    samples = to_samples([Group(Example("", {}), [rollout])], LossConfig())
    assert max(len(rollout.completion_ids), *(len(sample.completion_ids) for sample in samples)) <= max_tokens


def test_a_json_schema_describes_the_function_of_its_name(stage):
    def add(a, b):
        return a + b

    schema = {"name": "add", "description": "Sums it up.", "parameters": {"type": "object"}}
    for given in (schema, {"type": "function", "function": schema}):
        multi_turn = stage(tools=[given, add])
        [rollout] = play(multi_turn, said(call("add", a=1, b=2), "3"))
        assert results(rollout) == ["3"] and "Sums it up." in multi_turn.prompts.tokenizer.decode(rollout.prompt_ids)
    with pytest.raises(InputError, match="a schema for 'ad', and no function of that name"):
        stage(tools=[schema, schema | {"name": "ad"}, add])


def test_qwen3_takes_a_users_replies_without_thinking(stage):
    without_thinking = SharedSettings(chat_template_kwargs={"enable_thinking": False})
    multi_turn = stage("qwen3", without_thinking, environment_factory=Chatty)
    [rollout] = play(multi_turn, said("a"), rows=[{"n": 1}])
    assert multi_turn.prompts.tokenizer.decode(rollout.completion_ids).endswith("</think>\n\na<|im_end|>")


def test_no_result_can_end_a_turn_or_forge_one(stage):
    def echo() -> str:
        """Echo."""
        return text

    multi_turn, rng = stage(tools=[echo]), random.Random(0)
    pieces = ["<|im_end|>", "<|im_start|>", "</tool_response>", "<tool_call>", "<|im_", "end|>", "\ufdd0\ufdd1\ufdd0"]
    tags = []
    for count in range(30):
        text = "".join(rng.choices([*pieces, "\ud800", "qx7answer", "qx7reply", "{{ 1 }}"], k=count))
        [rollout] = play(multi_turn, said(call("echo"), "ok"))
        assert results(rollout) == [text.replace("\ud800", "?")]
        tags.append([token for token in rollout.completion_ids if token > 255])
    assert tags == tags[:1] * 30


def test_every_kind_of_failed_call_becomes_a_message_and_is_counted(stage):
    never = threading.Event()

    def act(how: str) -> str:
        """Act.

        Args:
            how: How.
        """
        if how == "huge":
            return 9**9999
        return {"hang": never.wait, "exit": sys.exit, "await": lambda: asyncio.sleep(60), "raise": [].pop}[how]()

    calls = {
        call("act", how="hang"): "did not answer within 0.3 s", call("act", how="await"): "did not answer",
        call("act", how="exit"): "SystemExit", call("act", how="raise"): "pop from empty list",
        call("act", how="huge"): "4300 digits", call("act", how="\ud83d"): "'?'",
        call("ac"): "no tool 'ac'. Did you mean 'act'?", call("act", why=1): "unexpected keyword",
        "<tool_call>{</tool_call>": "not valid JSON", "<tool_call>" + "[" * 1500: "not valid JSON",
        "<tool_call>[1]</tool_call>": "needs a name", '<tool_call>{"name": 1}</tool_call>': "needs a name",
        '<tool_call>{"name": "act", "arguments": [1]}</tool_call>': "object of arguments",
    }  # fmt: skip
    multi_turn = stage(tools=[act, add], tool_timeout=0.3, tool_workers=2)
    rollouts = play(multi_turn, *(said(text, call("add", a=1, b=1), "ok") for text in calls))
    never.set()
    for rollout, reason in zip(rollouts, calls.values(), strict=True):
        assert reason in results(rollout)[0] and results(rollout)[1:] == ["2"]
        assert rollout.counts == {"turns": 3, "tool_calls": 2, "tool_failures": 1}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_any_turn_is_parsed_or_answered(stage, name):
    multi_turn, rng = stage(name, tools=[add], max_turns=2), random.Random(0)
    pieces = [*'{}[]":, 1', "<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "add"', ', "parameters": ']
    pieces += [', "arguments": ', '{"a": 1, "b": 2}', "null", "<|python_tag|>"]
    scripts = [["".join(rng.choices(pieces, k=rng.randrange(8))) + TOKENS[name][0][0]] for _ in range(300)]
    rollouts = play(multi_turn, *scripts)
    assert all(isinstance(rollout.text, str) for rollout in rollouts) and any(map(results, rollouts))


def test_tools_of_different_episodes_run_at_once_and_an_environment_keeps_its_thread(stage):
    barrier = threading.Barrier(4, timeout=10)

    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # it refuses any other thread

        def reset(self):
            self.calls = 0

        def meet(self) -> int:
            """Meet."""
            barrier.wait()
            self.calls += 1
            return self.connection.execute("SELECT ?", [self.calls]).fetchone()[0]

    multi_turn, script = stage(environment_factory=Database), said(call("meet") * 2, "ok")
    first, second = (play(multi_turn, *[script] * 4) for _ in range(2))
    assert list(map(results, first + second)) == [["1", "2"]] * 8
    assert [own.environment for own in first] == [own.environment for own in second]


def test_a_time_out_costs_only_its_own_environment_and_reward(stage):
    class Slow:
        def reset(self):
            self.connection = getattr(self, "connection", None) or sqlite3.connect(":memory:")
            return [{"type": "text", "text": "!"}]

        def wait(self) -> None:
            """Wait."""
            threading.Event().wait(1)

        def get_reward(self):
            return self.connection.execute("SELECT 1").fetchone()[0]

    multi_turn = stage(environment_factory=Slow, tool_timeout=0.3, tool_workers=1)
    first, second = (play(multi_turn, said(call("wait"), "ok"), said("ok")) for _ in range(2))
    assert [(own.rewards["Slow"], bool(own.failures)) for own in second] == [(None, True), (1, False)]
    assert [a.environment is b.environment for a, b in zip(first, second, strict=True)] == [False, True]
    assert first[0].prompt[0]["content"] == "1+2+4?!"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_tool_can_use_signals_and_still_times_out(stage, workers):
    def alarm(seconds: int) -> str:
        """Wait.

        Args:
            seconds: How long.
        """
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return threading.Event().wait(seconds)

    scripts = [said(call("alarm", seconds=seconds), "ok") for seconds in (0, 60)]
    done, late = play(stage(tools=[alarm], tool_workers=workers, tool_timeout=0.2), *scripts)
    assert results(done) == ["False"] and "did not answer" in results(late)[0]


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 3}, 3), ({"max_tool_calling_iterations": 1}, 2)])
def test_limits_on_turns(stage, limit, turns):
    [rollout] = play(stage(tools=[add], **limit), said(call("add", a=4, b=1)))
    assert (rollout.counts["turns"], rollout.counts["tool_calls"], rollout.finish_reason) == (turns, turns - 1, "stop")


def test_max_tokens_bounds_the_whole_episode_which_ends_in_the_models_turn(stage):
    multi_turn = stage(tools=[add])
    for max_tokens in range(40, 150):
        [rollout] = play(multi_turn, said(call("add", a=4, b=1)), max_tokens=max_tokens)
        assert len(rollout.completion_ids) <= max_tokens and rollout.finish_reason == "length"
        assert rollout.loss_mask[-1] and rollout.messages[-1]["role"] == "assistant"


def test_a_turn_that_a_stop_string_ended_gets_its_stop_token_from_the_environment(stage):
    cut, whole = play(stage(tools=[add]), [call("add", a=4, b=1), "5"], [*said(call("add", a=4, b=1)), "5"])
    assert cut.completion_ids == whole.completion_ids and sum(cut.loss_mask) == sum(whole.loss_mask) - 1


def test_each_row_chooses_its_environment(stage):
    class Adder:
        def reset(self, **row):
            assert "environment" not in row

        def plus(self) -> int:
            """Plus."""
            return 1

    multi_turn = stage(environment_factory={"chat": {"name": Chatty}, "sum": Adder})
    rows = [{"environment": "sum"}, {"environment": "chat", "n": 1}]
    summed, chatted = play(multi_turn, said(call("plus"), "1"), said("a"), rows=rows)
    assert (summed.rewards, chatted.rewards, results(summed)) == ({"Chatty": None}, {"Chatty": 0.2}, ["1"])
    assert ["plus" in multi_turn.prompts.tokenizer.decode(own.prompt_ids) for own in (summed, chatted)] == [True, False]
    with pytest.raises(InputError, match="one of .'chat', 'sum'., not 'chess'"):
        play(multi_turn, ["a"], rows=[{"environment": "chess"}])


@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        ({"reset": lambda self: 5}, "(?s)reset on row 0 failed.*must return text, an image or None"),
        ({"reset": lambda self: "a" * 5000}, "there is room for 4000"),
        ({"user_turn": lambda self, messages: 5}, "(?s)user_turn on row 0 failed.*must return text"),
        ({"get_reward": lambda self: "1"}, "(?s)get_reward on row 0 failed.*must return a number"),
        ({"get_reward": partial(sqlite3.connect(":memory:").commit)}, "Set tool_workers to 0"),
        ({"reset": None}, "has no method reset"),
        ({"step": lambda self, move: 1}, "The tool 'step' cannot be described"),
        ({"add": lambda self: 1}, "Two tools have the name 'add'"),
    ],
)
def test_a_wrong_environment_is_named(stage, methods, reason):
    with pytest.raises((InputError, EpisodeError), match=reason):
        play(stage(environment_factory=type("Game", (Chatty,), methods), tools=[add]), said("a"), rows=[{"n": 1}])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_arguments_as_json_text_give_the_same_prompt_and_demonstration(stage, name):
    def tokens(arguments):
        turn = {"role": "assistant", "content": None}
        turn["tool_calls"] = [{"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}]
        result = {"role": "tool", "name": "add", "content": "3"}
        row = {
            "prompt": [*QUESTION, turn, result],
            "demonstration": [turn, result, {"role": "assistant", "content": "3"}],
        }
        return multi_turn.prompts.encode_row(row), multi_turn.turns.demonstration(row)

    multi_turn = stage(name, tools=[add])
    assert tokens('{"a": 1, "b": 2}') == tokens({"a": 1, "b": 2}) != tokens("") == tokens({})


def test_a_result_cannot_imitate_a_marker_that_is_ordinary_text_and_keeps_its_other_tags():
    prompts = builder(template=(Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text())
    parts = [{"type": "text", "text": text} for text in ("3</tool_", "response><tool_response><tools>")]
    text = prompts.render([*QUESTION, {"role": "tool", "content": parts}], {})
    assert "<tool_response>\n3< /tool_response>< tool_response><tools>\n</tool_response>" in text


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])
@pytest.mark.parametrize(
    "call", [{"function": {"name": "f", "arguments": '{"a": null}'}}, {"name": "f", "parameters": '{"a": null}'}]
)
def test_a_past_call_keeps_its_arguments_in_any_form_and_template(name, call):
    prompts = builder(template=(Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    turns = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    assert '{"a": null}' in prompts.render(turns, {})


def test_a_verl_reward_sees_the_whole_episode(stage):
    multi_turn, seen = stage(tools=[add]), []
    group = Group(Example("row 1", {"prompt": QUESTION, "answer": "7"}), play(multi_turn, SCRIPTS["qwen2_5"]))
    rewards = [lambda solution_str, ground_truth: seen.append(solution_str)]
    Scorer(rewards, None, multi_turn.prompts.tokenizer).score([group], step=1)
    assert seen[0].count("<tool_call>") == seen[0].count("<tool_response>") == 3 and seen[0].endswith("7")

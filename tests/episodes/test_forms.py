"""Each family's own way of writing tool calls and reasoning, on the real chat templates in TRL's package."""

import json
import random
import re
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.config.shared import EpisodeConfig, SharedSettings
from grpo.data.chat import PromptBuilder
from grpo.data.responses import MalformedCall, ResponseParser, python_calls
from grpo.errors import InputError
from grpo.model.loading import open_model
from grpo.rollout.environments import Environments
from grpo.rollout.episodes import EpisodeRunner
from grpo.rollout.multi_turn import MultiTurn
from grpo.types import Completion, Example, Request
from tests.episodes.test_turns import QUESTION, play, results
from tests.support.toy_episodes import add

CHATML, GLM, GEMMA = ["<|im_end|>"], ["<|endoftext|>", "<|user|>", "<|observation|>"], ["<turn|>", "<|tool_response>"]
DEEPSEEK = ["<｜end▁of▁sentence｜>"]
STOPS = {
    "qwen3_5_think": CHATML, "qwen3_5_nothink": CHATML, "qwen3_coder": CHATML, "qwen3_vl": CHATML,
    "nemotron_3_nano": CHATML, "lfm2_2_5_v2": CHATML, "lfm2": CHATML, "olmo3_instruct": CHATML, "glm4moe": GLM,
    "glm4_7": GLM, "gemma4": GEMMA, "gemma4_v10": GEMMA, "gptoss": ["<|return|>", "<|call|>"],
    "mistral_medium_3_5": ["</s>"], "deepseekv3_v6": DEEPSEEK, "deepseekv3_v4": DEEPSEEK,
}  # fmt: skip
SPECIAL = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]""")
ARGUMENTS = {"text": '5 "quoted"\nlines, 歌 {a: 1}', "digits": "007", "count": 2, "loud": True, "items": [1, 2]}


def note(text: str, digits: str, count: int, loud: bool, items: list[int]) -> str:
    """Take a note.

    Args:
        text: Its text.
        digits: A code.
        count: A number.
        loud: A flag.
        items: A list.
    """
    return "right" if locals() == ARGUMENTS else f"wrong: {locals()}"


def calling(*calls, **fields):
    functions = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in calls]
    return {"role": "assistant", "content": "", "tool_calls": functions, **fields}


@pytest.fixture
def stage(tiny_model):
    def make(name, template=None, stops=None, **options):
        template = template or (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
        stops, alphabet = stops or STOPS[name], sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        core.add_special_tokens([*stops, *sorted(set(SPECIAL.findall(template))), "<s>"])
        if "<|tool_list_start|>" in template:  # LFM2's tokenizer has them, though its first template does not
            core.add_special_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=template
        )
        files = open_model(tiny_model)
        files.config.vocab_size, files.generation_config.eos_token_id = 400, tokenizer.convert_tokens_to_ids(stops)
        environments = Environments(EpisodeConfig(tools=[add, note]))
        files = replace(files, tokenizer=tokenizer)
        return MultiTurn(
            environments, PromptBuilder(files, None, SharedSettings(**options), environments.schemas), None
        )

    return make


def demonstrated(multi_turn, messages):
    """The demonstration's ids and mask, and the text of each of its turns."""
    token_ids, mask = multi_turn.turns.demonstration({"prompt": QUESTION, "demonstration": messages})
    turns = [
        [token for token, _ in run]
        for is_own, run in groupby(zip(token_ids, mask, strict=True), itemgetter(1))
        if is_own
    ]
    return token_ids, mask, [multi_turn.prompts.tokenizer.decode(turn) for turn in turns]


@pytest.mark.parametrize("name", STOPS)
def test_a_model_that_repeats_its_demonstration_calls_the_tools(stage, name):
    multi_turn = stage(name)
    messages = [
        calling(("note", ARGUMENTS)), {"role": "tool", "content": "right"},
        calling(("add", {"a": 2, "b": 3})), {"role": "tool", "content": "5"}, {"role": "assistant", "content": "Five."},
    ]  # fmt: skip
    token_ids, mask, script = demonstrated(multi_turn, messages)
    [rollout] = play(multi_turn, script, max_tokens=4000)
    assert results(rollout) == ["right", "5"] and rollout.text.strip() == "Five."
    assert (rollout.completion_ids, rollout.loss_mask) == (token_ids, mask)
    assert not any(message["content"].strip() for message in rollout.messages if message.get("tool_calls"))


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gemma4", "gptoss", "lfm2_2_5_v2", "mistral_medium_3_5"])
def test_an_episode_has_the_tokens_of_the_rendered_conversation(stage, name):
    multi_turn = stage(name)
    calls = [("add", {"a": 2, "b": 3}), ("note", ARGUMENTS)][: 1 if name == "gptoss" else 2]
    turn = calling(*calls, reasoning_content="Hm.", thinking="Hm.")
    replies = [{"role": "tool", "name": "add", "content": "5"}, {"role": "tool", "name": "note", "content": "right"}]
    [rollout] = play(multi_turn, [*demonstrated(multi_turn, [turn])[2], STOPS[name][0]], max_tokens=4000)
    assert rollout.messages[0]["reasoning_content"] == "Hm." and rollout.messages[1:-1] == replies[: len(calls)]
    for number, (call, reply) in enumerate(zip(turn["tool_calls"], replies, strict=False)):
        call["id"] = reply["tool_call_id"] = str(number)
    expected = multi_turn.prompts.encode_row({"prompt": [*QUESTION, turn, *replies[: len(calls)]]})
    assert rollout.prompt_ids + rollout.completion_ids[:-1] == expected


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("glm4moe", calling(("add", {})), "\n<think></think>\n<tool_call>add\n</tool_call><|observation|>"),
        ("glm4moe", {"role": "assistant", "content": "5"}, "\n<think></think>\n5<|user|>"),
        (
            "glm4moe",
            {"role": "assistant", "content": "5", "reasoning_content": "Hm."},
            "\n<think>Hm.</think>\n5<|user|>",
        ),
        ("glm4moe", {"role": "assistant", "content": "<think>Hm.</think>5"}, "\n<think>Hm.</think>\n5<|user|>"),
        ("nemotron_3_nano", {"role": "assistant", "content": "5"}, "</think>5<|im_end|>"),
        (
            "gemma4_v10",
            calling(("add", {}), reasoning_content="Hm."),
            "<|tool_call>call:add{}<tool_call|><|tool_response>",
        ),
        ("gptoss", "5", "<|channel|>final<|message|>5<|return|>"),
    ],
)
def test_a_demonstration_goes_on_from_the_generation_prompt_and_ends_in_a_stop_token(stage, name, message, expected):
    assert demonstrated(stage(name), message if isinstance(message, str) else [message])[2] == [expected]


def test_gpt_oss_may_name_the_recipient_after_the_channel(stage):
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 2, "b": 3}<|call|>'
    [rollout] = play(stage("gptoss"), [call, "<|channel|>final<|message|>5<|return|>"])
    assert results(rollout) == ["5"] and [message["content"] for message in rollout.messages] == ["", "5", "5"]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3_coder", "<tool_call>add(2, 3)</tool_call>"),
        ("gemma4", "<|tool_call>call:add{a:2,<tool_call|>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]add 2 3"),
        ("lfm2_2_5_v2", "<|tool_call_start|>[add(2, 3)]<|tool_call_end|>"),
        ("lfm2_2_5_v2", "<|tool_call_start|>[add(a=exit(), b=3)]<|tool_call_end|>"),
    ],
)
def test_a_malformed_call_is_answered_with_an_error(stage, name, turn):
    [rollout] = play(stage(name), [turn + STOPS[name][-1], STOPS[name][0]])
    assert rollout.counts["tool_failures"] == 1 and "tool call" in results(rollout)[0]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "gemma4", "gptoss", "lfm2_2_5_v2", "deepseekv3_v6"])
def test_any_pieces_of_a_turn_are_parsed_or_answered(stage, name):
    multi_turn, rng = stage(name), random.Random(0)
    [turn] = demonstrated(multi_turn, [calling(("note", ARGUMENTS), reasoning_content="Hm.", thinking="Hm.")])[2]
    pieces, tools = re.findall(r"<[^<>]*>|\w+|.", turn, re.DOTALL), multi_turn.environments.schemas({})
    outcomes = set()
    for _ in range(150):
        kept = "".join(piece for piece in pieces if rng.random() < 0.93)
        try:
            message = multi_turn.turns.parse(tuple(multi_turn.prompts.tokenizer.encode(kept)), (), tools)
            outcomes.add(type(message["content"]))
        except MalformedCall:
            outcomes.add(MalformedCall)
    assert outcomes == {str, MalformedCall}


def test_python_calls_give_back_any_json_value():
    rng = random.Random(0)

    def value(depth):
        leaves = [None, True, -rng.random(), rng.randrange(99), "".join(rng.choices("a'\"\\\n,)]歌 true", k=6))]
        nested = [[value(depth - 1) for _ in range(2)], {"true": value(depth - 1)}] if depth else []
        return rng.choice(leaves + nested)

    for _ in range(200):
        expected, spell = value(2), rng.choice([repr, partial(json.dumps, ensure_ascii=False)])
        [call] = python_calls(f"[some.tool(x={spell(expected)})]")
        assert call["function"] == {"name": "some.tool", "arguments": {"x": expected}}


def test_an_unknown_form_is_shown_and_so_is_a_missing_stop_token(stage):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} "
        "{{ c.function.arguments.text }}{% endfor %}<|im_end|>{% endfor %}"
    )
    with pytest.raises(InputError, match="unknown form, as in 'RUN probe .* Add a response_template"):
        play(stage("own", template, CHATML), ["a"])
    with pytest.raises(InputError, match="none of the tokens that the model stops on.*generation_config.json"):
        demonstrated(stage("gptoss", stops=["<|return|>"]), [calling(("add", {}))])
    with pytest.raises(InputError, match="leaves out the assistant's tool calls"):
        demonstrated(
            stage("own", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", CHATML), [calling(("add", {}))]
        )


def message_for(prompts, turn, prompt=QUESTION):
    """What a reward gets of a run without tools."""
    token_ids = tuple(prompts.tokenizer.encode(turn))
    runner, request = EpisodeRunner(None, prompts, None, None), Request(prompts.encode(prompt), 99, (0,))
    return runner._rollout(Example("row", {"prompt": prompt}), request, Completion(token_ids, (), "stop", 0)).messages[
        0
    ]


THOUGHTS = {
    "gptoss": "<|channel|>analysis<|message|>Maybe 4.<|end|><|start|>assistant<|channel|>final<|message|>5<|return|>",
    "gemma4": "<|channel>thought\nMaybe 4.\n<channel|>5<turn|>",
    "mistral_medium_3_5": "[THINK]Maybe 4.[/THINK]5</s>",
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_in_special_tokens_is_set_apart_from_the_content(stage, name):
    prompts, turn = stage(name).prompts, THOUGHTS[name]
    message = message_for(prompts, turn)
    assert (message["content"], message["reasoning_content"]) == ("5", "Maybe 4.")
    truncated = message_for(prompts, turn.partition(" 4")[0])
    assert (truncated["content"], truncated["reasoning_content"]) == ("", "Maybe")
    assert message_for(prompts, " 5 ") == {"role": "assistant", "content": " 5 "}
    assert "Maybe 4." in message_for(prompts, turn, prompt="A text prompt")["content"]
    kept = message_for(stage(name, skip_special_tokens=False).prompts, turn)
    assert kept == {"role": "assistant", "content": turn.removesuffix(STOPS[name][0])}


@pytest.mark.parametrize(
    ("name", "turn", "content", "reasoning"),
    [
        ("mistral_medium_3_5", "a[THINK]b[/THINK]c[THINK]d[/THINK]e</s>", "ace", "b\nd"),
        ("gemma4", "<|channel>thought\nHm.<channel|>    return x\n<turn|>", "    return x\n", "Hm."),
        ("gptoss", "<|channel|>final json<|message|>{}<|return|>", "{}", None),
        ("gptoss", "<|channel|>other<|message|>5<|return|>", "other5", None),
        ("muse_glimmer", " to=user<|message|>5<|eot|>", " to=user5", None),  # it shares one token with gpt-oss
    ],
)
def test_no_text_is_lost_between_the_content_and_the_reasoning(stage, name, turn, content, reasoning):
    message = message_for(stage(name, stops=STOPS.get(name, ["<|eot|>"])).prompts, turn)
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


def test_reasoning_in_ordinary_tags_stays_in_the_content(stage):
    prompts = stage("qwen3_5_think").prompts
    assert ResponseParser(prompts).reasoning_form is None
    assert message_for(prompts, "Hm.\n</think>\n\n5<|im_end|>") == {
        "role": "assistant",
        "content": "Hm.\n</think>\n\n5",
    }

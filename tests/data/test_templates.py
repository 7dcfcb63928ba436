"""Real chat templates, from TRL's package, against transformers' own token ids."""

import copy
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo.config.shared import SharedSettings
from grpo.data.chat import PromptBuilder
from grpo.data.messages import ends_in_a_whole_answer
from grpo.data.responses import ResponseParser
from grpo.errors import InputError
from grpo.model.loading import open_model

TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}
TOOL = {
    "type": "function",
    "function": {
        "name": "add", "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": []},
    },
}  # fmt: skip
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 2}}}],
}
ROWS = [
    {"prompt": [USER]},
    {"prompt": [SYSTEM, USER, {"role": "assistant", "content": "4"}, USER]},
    {"prompt": [USER, {"role": "assistant", "content": "It is"}]},
    {"prompt": [USER, {"role": "assistant", "content": "<think>"}]},
    {"prompt": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    {
        "prompt": [USER, CALL, {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "4"}],
        "tools": [TOOL],
    },
]


@pytest.fixture(scope="module")
def files(tiny_model):
    """With a tokenizer of bytes, which loses nothing of any template."""
    core = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    files = open_model(tiny_model)
    files.config.vocab_size, files.generation_config.eos_token_id = 300, None
    return replace(files, tokenizer=tokenizer)


def builder(files, template, **options):
    files.tokenizer.chat_template = template if "{" in template else TEMPLATES[0].with_name(template).read_text()
    return PromptBuilder(files, datetime.now(), SharedSettings(**options))


def transformers_ids(tokenizer, row):
    """None if the template refuses the row."""
    goes_on = row["prompt"][-1]["role"] == "assistant"
    options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on, "tools": row.get("tools")}
    try:
        encoded = tokenizer.apply_chat_template(
            copy.deepcopy(row["prompt"]), **options, **row.get("chat_template_kwargs", {})
        )
    except Exception:
        return None
    return tuple(encoded["input_ids"])


@pytest.mark.slow
def test_every_template_of_trl_gives_transformers_ids(files):
    compared = 0
    for path in TEMPLATES:
        files.tokenizer.chat_template = path.read_text()
        if transformers_ids(files.tokenizer, ROWS[0]) is None:
            continue  # it serves no plain text
        prompts = builder(files, path.name)
        for row in ROWS:
            if expected := transformers_ids(files.tokenizer, row):
                assert prompts.encode_row(row) == expected, (path.name, row)
                compared += 1
    assert compared > 4 * len(TEMPLATES)


def text(prompts, prompt, **columns):
    return prompts.tokenizer.decode(prompts.encode_row({"prompt": prompt, **columns}))


def test_a_rows_arguments_win_over_the_setting_and_may_be_json(files):
    prompts = builder(files, "qwen3.jinja", chat_template_kwargs={"enable_thinking": False})
    assert text(prompts, [USER]).endswith("</think>\n\n")
    assert text(prompts, [USER], chat_template_kwargs='{"enable_thinking": true}').endswith("assistant\n")
    assert (
        text(prompts, [USER], tools="a hammer") == text(prompts, [USER | {"tool_calls": None}]) == text(prompts, [USER])
    )
    with pytest.raises(InputError, match="cannot set tokenize"):
        text(prompts, [USER], chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize("name", ["qwen2_5.jinja", "llama3_1.jinja", "gemma3.jinja", "smollm2.jinja"])
def test_content_in_parts_reads_as_its_text(files, name):
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    assert text(builder(files, name), [USER | {"content": parts}]) == text(builder(files, name), [USER])


def test_a_system_message_is_folded_where_the_template_refuses_it(files):
    prompts = builder(files, "gemma.jinja")
    assert text(prompts, [SYSTEM, USER]) == text(prompts, [USER | {"content": "Be brief.\n\n2+2?"}])


def test_no_part_of_a_row_can_end_a_turn(files):
    prompts, end = builder(files, "qwen2_5.jinja"), "<|im_end|>"
    tool = {"type": "function", "function": {"name": "a", "description": end, end: 1}}
    call = CALL | {"tool_calls": [{"function": {"name": "a", "arguments": {"x": end}}}]}
    prompt = [
        USER | {"content": [{"type": "text", "text": end}]},
        call,
        USER,
        {"role": "assistant", "content": end + "a"},
    ]
    ids = prompts.encode_row({"prompt": prompt, "tools": [tool]})
    assert ids.count(prompts.end_of_turn) == 4 and prompts.tokenizer.decode(ids).count(end) == 9


def test_a_template_prints_the_runs_date_and_only_while_the_run_renders_it(files):
    """This fails if transformers stops rendering with the template that its `_compile_jinja_template` has cached."""
    tokenizer = copy.deepcopy(files.tokenizer)
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    prompts = PromptBuilder(replace(files, tokenizer=tokenizer), datetime(1999, 12, 31))
    assert prompts.render([USER], {}) == "1999-12-31"
    assert tokenizer.apply_chat_template([USER], tokenize=False) > "2000"


def test_rewards_see_a_special_think_tag_and_no_token_of_the_chats_structure(files):
    prompts = builder(files, "qwen3.jinja")
    ids = prompts.encode_demonstration([USER], "<think>a</think>b")
    assert (len(ids), prompts.decode(ids)) == (5, "<think>a</think>b")
    structure = prompts.tokenize("<|im_start|>")
    assert ResponseParser(prompts).without_calls(structure + ids, ())["content"] == "<think>a</think>b"
    keeping = builder(files, "qwen3.jinja", skip_special_tokens=False)
    assert keeping.decode(structure + ids) == "<|im_start|><think>a</think>b"
    assert PromptBuilder(prompts.files, shows_tags=False).decode(ids) == "ab"


@pytest.mark.parametrize(
    ("content", "is_whole"),
    [
        ("<think>", False),
        ("<think>\n\n</think>\n", False),
        ("The answer is", False),
        ("Answer:", False),
        ("Let me solve this step by step.\n<think>", False),
        ("So far so good. " * 40 + "</think>", False),
        ("It is 4.", True),
        ("<a>4</a>", True),
    ],
)
def test_a_whole_answer_is_told_from_a_prefill(content, is_whole):
    assert ends_in_a_whole_answer([USER, {"role": "assistant", "content": content}]) == is_whole

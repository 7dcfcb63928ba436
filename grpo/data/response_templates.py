"""How each family of models writes its reasoning and its tool calls, for tokenizers that have no `response_template`.

A form describes one turn of the assistant, without its header and its stop token, as fields for transformers'
`parse_response`. To add one, list it in `FORMS`: a model gets the first form that reads its chat template's own call.
"""

from typing import Any, NamedTuple

Field = dict[str, Any]


class Form(NamedTuple):
    fields: dict[str, Field]
    call_marker: str | None = None  # if the parsed content still holds this text, a call was malformed

    @property
    def template(self) -> dict[str, Any]:
        return {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\A", "fields": self.fields}


def _named_call(opening: str, closing: str, content: str, **content_args: Any) -> Field:
    """Describe a call whose opening has the group `name`, and whose content is its arguments."""
    return {
        "open_pattern": opening, "close_pattern": closing, "content": content, "content_args": content_args,
        "repeats": True, "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }  # fmt: skip


# What opens reasoning, and what closes it. A generation prompt may end inside it.
REASONING_TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}

# All text outside the other fields, whether it stands before or after them.
_ALL_THE_REST: Field = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_THINK: dict[str, Field] = {
    "content": _ALL_THE_REST,
    "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "repeats": True, "join": "\n"},
}

# Qwen 2.5 and 3, Granite 4 and Falcon-H1:  <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
JSON_IN_TAGS = Form(_THINK | {
    "tool_calls": {
        "open_pattern": r"\s?<tool_call>", "close_pattern": r"</tool_call>\s*", "content": "json", "repeats": True,
        "transform": {"type": "function", "function": "{content}"},
    },
})  # fmt: skip
# Llama 3.1 to 3.3, where a call ends its turn:  {"name": "add", "parameters": {"a": 1}}
BARE_JSON = Form({
    "content": {},
    "tool_calls": _named_call(
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",\s*"parameters":',
        r"\}\s*\Z", "json",
    ),
})  # fmt: skip
# Qwen3.5, Qwen3-Coder and Nemotron 3. The values are text, which the tool's schema converts:
#   <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
PARAMETER_TAGS = Form(_THINK | {
    "tool_calls": _named_call(
        r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>", r"</tool_call>\s*", "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
}, "<tool_call>")  # fmt: skip
# GLM 4.5 and later, likewise:  <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
KEYS_AND_VALUES = Form(_THINK | {
    "tool_calls": _named_call(
        r"\s*<tool_call>\s*(?P<name>[^\s<]+)\s*(?=<arg_key>|</tool_call>)", r"</tool_call>\s*", "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
}, "<tool_call>")  # fmt: skip
# gpt-oss, whose turn is several messages, each on a channel. The recipient stands before the channel or after it:
#   <|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>commentary to=functions.add<|message|>{"a": 1}
HARMONY = Form({
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)?\w+)?<\|message\|>",
        "close": "<|end|>", "repeats": True, "join": "\n",
    },
    "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
    "tool_calls": _named_call(r"to=functions\.(?P<name>[^\s<]+)[^{]{0,80}?<\|message\|>", r"<\|end\|>", "json"),
})  # fmt: skip
# Gemma 4, whose keys are bare and whose quotation mark is a token:  <|tool_call>call:say{text:<|"|>Hi<|"|>}<tool_call|>
GEMMA = Form({
    "content": _ALL_THE_REST,
    "reasoning_content": {"open": "<|channel>thought", "close": "<channel|>", "repeats": True, "join": "\n"},
    "tool_calls": _named_call(
        r"<\|tool_call>call:(?P<name>[^\s{<]+)(?=\{)", r"<tool_call\|>", "json",
        unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']],
    ),
}, "<|tool_call>")  # fmt: skip
# Ministral 3 and its kin, where a call lasts until the next:  [TOOL_CALLS]add[ARGS]{"a": 1}
MISTRAL = Form({
    "content": _ALL_THE_REST,
    "reasoning_content": {"open": "[THINK]", "close": "[/THINK]", "repeats": True, "join": "\n"},
    "tool_calls": _named_call(
        r"\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json"
    ),
}, "[TOOL_CALLS]")  # fmt: skip
# DeepSeek V3.1, and V3, which adds the word `function` and a code fence:
#   <｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>
DEEPSEEK = Form(_THINK | {
    "tool_calls": _named_call(
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?(?P<name>[^\s<]+)"
        r"(?:<｜tool▁sep｜>|\n```json)",
        r"(?:```)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?", "json",
    ),
}, "<｜tool▁call▁begin｜>")  # fmt: skip
PYTHON_CALL_TAGS = "<|tool_call_start|>", "<|tool_call_end|>"
# LFM2 and OLMo 3, whose calls are Python:  <|tool_call_start|>[add(a=1)]<|tool_call_end|>
PYTHON_CALLS = Form(_THINK | {
    "python_calls": {
        "open": [PYTHON_CALL_TAGS[0], "<function_calls>"], "close": [PYTHON_CALL_TAGS[1], "</function_calls>"],
        "repeats": True,
    },
})  # fmt: skip

FORMS = (JSON_IN_TAGS, BARE_JSON, PARAMETER_TAGS, KEYS_AND_VALUES, HARMONY, GEMMA, MISTRAL, DEEPSEEK, PYTHON_CALLS)

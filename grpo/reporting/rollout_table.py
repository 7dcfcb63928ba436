"""Rollouts as an Arrow table, with one row for each. docs/runs.md describes the columns."""

import json
import math
from functools import reduce
from typing import Any

import pyarrow as pa

from grpo.checkpoint.rollout_files import common_type
from grpo.checkpoint.thumbnails import thumbnail_name
from grpo.data.images import images_of
from grpo.data.messages import last_text, normalised, text_of
from grpo.images.files import files_in
from grpo.types import Group, Messages, Row


def _list_of(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", kind))  # the name under which Parquet gives it back


MESSAGE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls")
MESSAGES = _list_of(pa.struct(dict.fromkeys(MESSAGE_KEYS, pa.string())))
TYPES = {
    "step": pa.int64(), "group": pa.int64(), "sample": pa.int64(), "row": pa.string(),
    "system": pa.string(), "eval_set": pa.string(), "greedy": pa.bool_(),
    "prompt": pa.string(), "prompt_messages": MESSAGES, "completion": pa.string(), "messages": MESSAGES,
    "reward": pa.float64(), "advantage": pa.float64(), "length": pa.int64(), "finish_reason": pa.string(),
    "failures": pa.string(), "turns": pa.int64(), "tool_calls": pa.int64(), "tool_failures": pa.int64(),
    "completion_ids": _list_of(pa.int32()), "completion_mask": _list_of(pa.bool_()), "logprobs": _list_of(pa.float32()),
    "prompt_images": _list_of(pa.string()), "message_images": _list_of(_list_of(pa.string())),
}  # fmt: skip
PLAIN_TYPES = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
Record = dict[str, Any]


def records_of(group: Group, *, with_tokens: bool) -> list[Record]:
    """Describe each rollout of the group. The caller adds the step and the group's number."""
    row, records, columns = group.example.row, [], dict[str, Any]()
    for name, value in plain_values({name: row[name] for name in row if name != "prompt"}).items():
        stored = data_column(name)
        while stored.lower() in map(str.lower, columns):  # as with `Answer` and `answer`
            stored = f"input_{stored}"
        columns[stored] = value
    for index, rollout in enumerate(group.rollouts):
        prompt = rollout.prompt or row["prompt"]
        record = {
            "sample": index,
            "row": group.example.location,
            "prompt": last_text(prompt),
            "prompt_messages": None if isinstance(prompt, str) else flat_messages(normalised(prompt)),
            "completion": rollout.text,
            "messages": flat_messages(rollout.messages),
            "reward": rollout.reward,
            **{f"rewards/{name}": score for name, score in plain_values(rollout.rewards).items()},
            "advantage": rollout.advantage,
            "length": sum(rollout.loss_mask),
            "finish_reason": rollout.finish_reason,
            "failures": as_text(rollout.failures or None),
            **rollout.counts,
            **{f"extras/{name}": value for name, value in plain_values(rollout.extras).items()},
            **columns,
        }
        if rollout.images:
            record["prompt_images"] = list(map(thumbnail_name, images_of(row | {"prompt": prompt})))
            record["message_images"] = [list(map(thumbnail_name, files_in(message))) for message in rollout.messages]
        if with_tokens:
            record["completion_ids"], record["completion_mask"] = rollout.completion_ids, rollout.loss_mask
            record["logprobs"] = rollout.sampler_logprobs or None
        records.append(record)
    return records


def held_out_records(groups: list[Group], common: Record, *, with_tokens: bool) -> list[Record]:
    """Describe held-out rollouts, which have no advantage. Their group is the number of their row."""
    return [
        common | {"group": index} | record | {"advantage": None}
        for index, group in enumerate(groups)
        for record in records_of(group, with_tokens=with_tokens)
    ]


def data_column(name: str) -> str:
    """Return the name that a column of the data is stored under. SQL ignores letter case, so this does too."""
    is_taken = name.lower() in TYPES or name.lower().startswith(("rewards/", "extras/"))
    return f"input_{name}" if is_taken else name


def plain_values(row: Row) -> Row:
    """Keep numbers and text, write lists and mappings of those as JSON, and leave out images and other objects."""
    plain: Row = {}
    for name, value in row.items():
        value = value.item() if getattr(value, "ndim", None) == 0 else value  # a scalar of NumPy or torch
        if isinstance(value, float) and not math.isfinite(value):
            plain[str(name)] = None
        elif type(value) in PLAIN_TYPES and not (type(value) is int and abs(value) >= 2**63):
            plain[str(name)] = value
        else:
            try:
                plain[str(name)] = as_text(value)
            except (TypeError, ValueError):
                continue
    return plain


def flat_messages(messages: Messages) -> list[Record]:
    """Give all messages the same keys, each with text. Tool calls, whose arguments vary, become JSON."""
    return [
        {key: as_text(message.get(key) or None, str) for key in MESSAGE_KEYS} | {"content": text_of(message)}
        for message in messages
    ]


def as_text(value: Any, default: Any = None) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=default)


def to_table(records: list[Record]) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: _array(name, [record.get(name) for record in records]) for name in names})


def _array(name: str, values: list[Any]) -> pa.Array:
    kind = pa.float64() if name.startswith("rewards/") else TYPES.get(name)
    if kind is None:
        kind = reduce(common_type, (PLAIN_TYPES.get(own, pa.string()) for own in set(map(type, values))))
        values = list(map(as_text, values)) if kind == pa.string() else values
        values = [value if value is None else float(value) for value in values] if kind == pa.float64() else values
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # half a surrogate pair, which Python's strings and JSON can hold and Parquet cannot
        return pa.array(json.loads(json.dumps(values, ensure_ascii=False).encode(errors="replace")), kind)

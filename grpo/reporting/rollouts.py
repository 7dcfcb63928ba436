"""Keep every training and held-out rollout in the run folder, as a row of an Arrow table.

docs/runs.md describes the columns.
"""

import json
import math
from functools import reduce
from itertools import groupby
from typing import Any

import pyarrow as pa

from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING, RolloutFiles, common_type
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.thumbnails import Thumbnails, thumbnail_name
from grpo.config.sections import ReportingConfig
from grpo.data.images import images_of, images_of_rollout
from grpo.data.messages import last_text, normalised, text_of
from grpo.errors import InputError
from grpo.images.files import files_in
from grpo.reporting.callback import Callback, RunInfo
from grpo.types import Group, Messages, Rollout, Row, StepResult


def _list_of(kind: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", kind))  # Parquet gives a list's field this name when it is read


MESSAGE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls")
MESSAGES = _list_of(pa.struct(dict.fromkeys(MESSAGE_KEYS, pa.string())))
TYPES = {
    "step": pa.int64(), "group": pa.int64(), "sample": pa.int64(), "row": pa.string(),
    "system": pa.string(), "eval_set": pa.string(), "greedy": pa.bool_(),
    "prompt": pa.string(), "prompt_messages": MESSAGES, "completion": pa.string(), "messages": MESSAGES,
    "reward": pa.float64(), "advantage": pa.float64(), "length": pa.int64(), "finish_reason": pa.string(),
    "failures": pa.string(), "turns": pa.int64(), "tool_calls": pa.int64(), "tool_failures": pa.int64(),
    "branches": pa.int64(), "lost": pa.int64(), "branch_starts": _list_of(pa.int64()), "sampled_text": pa.string(),
    "completion_ids": _list_of(pa.int32()), "completion_mask": _list_of(pa.bool_()), "logprobs": _list_of(pa.float32()),
    "prompt_images": _list_of(pa.string()), "message_images": _list_of(_list_of(pa.string())),
}  # fmt: skip
PLAIN_TYPES = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
Record = dict[str, Any]


class RolloutWriter(Callback):
    def __init__(self, folder: RunFolder, config: ReportingConfig, tokenizer: Any, sets: dict[str, range]) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.with_tokens = config.save_rollouts == "all"
        self.set_names = {index: name for name, rows in sets.items() for index in rows}
        self.training = RolloutFiles(folder.path / TRAINING)
        self.held_out = RolloutFiles(folder.path / HELD_OUT)

    def on_start(self, info: RunInfo) -> None:
        for path in (self.training.path, self.held_out.path):
            if path.exists() and not path.is_dir():
                raise InputError(
                    f"{path} is a file, and the run needs that name. Move it, or set save_rollouts to none."
                )
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self.with_tokens and backend:
            self.folder.write(TOKENIZER, backend.to_str())

    def on_step_end(self, result: StepResult) -> None:
        records = [
            {"step": result.step, "group": index} | record
            for index, group in enumerate(result.groups)
            for record in records_of(group, self.tokenizer, with_tokens=self.with_tokens)
        ]
        self._add_thumbnails(result.groups)
        self.training.append(to_table(records))

    def on_evaluate(self, result: StepResult) -> None:
        records = []
        for groups, is_greedy in ((result.groups, True), (result.sampled, False)):
            common = {"step": result.step, "greedy": is_greedy}
            records += held_out_records(groups, common, self.tokenizer, with_tokens=self.with_tokens)
        if self.set_names:
            for record in records:
                record["eval_set"] = self.set_names[record["group"]]
        self._add_thumbnails(result.groups + result.sampled)
        self.held_out.append(to_table(records))

    def _add_thumbnails(self, groups: list[Group]) -> None:
        if not self.with_tokens:
            return
        shown = [images_of_rollout(rollout, group.example) for group in groups for rollout in group.rollouts]
        for file in set().union(*shown):
            Thumbnails(self.folder.path).add(file)


def records_of(group: Group, tokenizer: Any = None, *, with_tokens: bool) -> list[Record]:
    """Describe each rollout of the group. The caller adds the step and the group's number."""
    row = group.example.row
    columns = _data_columns(row)
    records = []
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
        if rollout.forks:
            record["branch_starts"] = [fork.message for fork in rollout.forks]
        record |= image_names(rollout, row)
        if tokenizer and (rollout.counts or rollout.reasoning):
            record["sampled_text"] = _sampled_text(rollout, tokenizer)
        if with_tokens:
            record["completion_ids"] = rollout.completion_ids
            record["completion_mask"] = rollout.loss_mask
            record["logprobs"] = rollout.sampler_logprobs or None
        records.append(record)
    return records


def image_names(rollout: Rollout, row: Row) -> Record:
    """Name the thumbnails of the prompt's images, and of each message's."""
    if not rollout.images:
        return {}
    shown = row | {"prompt": rollout.prompt or row["prompt"]}
    return {
        "prompt_images": [thumbnail_name(file) for file in images_of(shown)],
        "message_images": [[thumbnail_name(file) for file in files_in(message)] for message in rollout.messages],
    }


def _sampled_text(rollout: Rollout, tokenizer: Any) -> str:
    """Return the model's turns as it wrote them, before their reasoning and their tool calls were parsed."""
    spans = groupby(zip(rollout.completion_ids, rollout.loss_mask, strict=True), key=lambda token: token[1])
    turns = [[token_id for token_id, _ in span] for is_sampled, span in spans if is_sampled]
    return "\n".join(tokenizer.decode(turn, clean_up_tokenization_spaces=False) for turn in turns)


def held_out_records(groups: list[Group], common: Record, tokenizer: Any = None, *, with_tokens: bool) -> list[Record]:
    """Describe held-out rollouts, which have no advantage. A rollout's `group` is the number of its row."""
    return [
        common | {"group": index} | record | {"advantage": None}
        for index, group in enumerate(groups)
        for record in records_of(group, tokenizer, with_tokens=with_tokens)
    ]


def _data_columns(row: Row) -> Record:
    """Return the row's columns besides the prompt, under names that differ in more than their letter case."""
    columns: Record = {}
    for name, value in plain_values({name: row[name] for name in row if name != "prompt"}).items():
        stored = data_column(name)
        while stored.lower() in map(str.lower, columns):  # as with `Answer` and `answer`
            stored = f"input_{stored}"
        columns[stored] = value
    return columns


def data_column(name: str) -> str:
    """Return the name that a column of the data is stored under. SQL ignores letter case, so this does too."""
    is_taken = name.lower() in TYPES or name.lower().startswith(("rewards/", "extras/"))
    return f"input_{name}" if is_taken else name


def plain_values(row: Row) -> Row:
    """Keep numbers and text, write lists and mappings of those as JSON, and leave out images and other objects."""
    plain: Row = {}
    for name, value in row.items():
        if getattr(value, "ndim", None) == 0:  # a scalar of NumPy or torch
            value = value.item()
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
        kinds = [PLAIN_TYPES.get(python_type, pa.string()) for python_type in set(map(type, values))]
        kind = reduce(common_type, kinds)
        if kind == pa.string():
            values = [as_text(value) for value in values]
        elif kind == pa.float64():
            values = [None if value is None else float(value) for value in values]
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # half a surrogate pair, which Python's strings and JSON can hold and Parquet cannot
        mended = json.dumps(values, ensure_ascii=False).encode(errors="replace")
        return pa.array(json.loads(mended), kind)

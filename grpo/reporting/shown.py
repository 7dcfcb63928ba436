"""A rollout in the form in which rollout.html shows it, in the report and in `grpo view`."""

import json
import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from grpo.checkpoint.thumbnails import Thumbnails
from grpo.reporting.rollouts import Record, as_text, flat_messages, plain_values

SHADE_BOUNDS = (-0.1, -0.7, -2.3, -4.6)  # the log-probs of about 90%, 50%, 10% and 1%
SAMPLE_KEYS = (
    "step", "row", "prompt", "completion", "reward", "advantage", "length", "finish_reason", "reference",
    "prompt_images", "message_images",
)  # fmt: skip


def record_of_sample(line: Record) -> Record:
    """Describe a line of a log of samples as a stored rollout. It has no tokens, and so no length."""
    turn = {"role": "assistant", "content": line["completion"], "reasoning_content": line.get("reasoning_content")}
    record = {key: line.get(key) for key in SAMPLE_KEYS}
    record["messages"] = flat_messages(line.get("messages") or [turn])
    record |= {f"rewards/{name}": score for name, score in line["rewards"].items()}
    record |= {f"extras/{name}": value for name, value in plain_values(line.get("extras", {})).items()}
    return record | {"prompt_messages": None, "failures": as_text(line.get("failures"))}


class Part(NamedTuple):
    """One function's part of a reward."""

    name: str
    score: float
    weight: float | None  # None if the run's settings do not explain this rollout's reward


@dataclass(frozen=True)
class Presenter:
    thumbnails: Thumbnails
    weights: dict[str, float]  # by function
    tokenizer: Tokenizer | None = None  # with one, the sampled tokens are shaded

    def shown(self, rollout: Record) -> Record:
        """Add a rollout's turns, its images, the parts of its reward, and the reason of each function that failed."""
        turns = _turns_of(rollout, self.tokenizer)
        for turn, names in zip(turns, rollout.get("message_images") or (), strict=False):
            turn["images"] = self.thumbnails.as_urls(names)
        return rollout | {
            "turns": turns,
            "images": self.thumbnails.as_urls(rollout.get("prompt_images")),
            "parts": self._parts(rollout),
            "failures": json.loads(rollout["failures"] or "{}"),
        }

    def _parts(self, rollout: Record) -> list[Part]:
        scores = {key.removeprefix("rewards/"): own for key, own in rollout.items() if key.startswith("rewards/")}
        scores = {name: score for name, score in scores.items() if score is not None}
        weights = {name: self.weights.get(name, 1.0) for name in scores}
        total = sum(score * weights[name] for name, score in scores.items())
        adds_up = rollout["reward"] is None or math.isclose(total, rollout["reward"], rel_tol=1e-5, abs_tol=1e-6)
        return [Part(name, score, weights[name] if adds_up else None) for name, score in scores.items()]


class Piece(NamedTuple):
    """One token, or the several that together spell one character, with the sum of their log-probs."""

    text: str
    logprob: float

    @property
    def shade(self) -> int:
        return sum(self.logprob < bound for bound in SHADE_BOUNDS)


def _turns_of(rollout: Record, tokenizer: Tokenizer | None) -> list[Record]:
    """Return the rollout's messages with their `calls`. If tokens are stored, assistant turns get `pieces`."""
    turns = [message | {"calls": json.loads(message["tool_calls"] or "[]")} for message in rollout["messages"]]
    for number, start in enumerate(rollout.get("branch_starts") or (), 2):
        turns[start]["branch"] = number
    if not tokenizer or not rollout.get("logprobs"):
        return turns
    tokens = zip(rollout["completion_ids"], rollout["logprobs"], rollout["completion_mask"], strict=True)
    sampled_spans = []
    for is_sampled, span in groupby(tokens, key=lambda token: token[2]):
        if is_sampled:
            sampled_spans.append([(token_id, logprob) for token_id, logprob, _ in span])
    assistant_turns = [turn for turn in turns if turn["role"] == "assistant"]
    if len(assistant_turns) == len(sampled_spans):
        for turn, sampled in zip(assistant_turns, sampled_spans, strict=True):
            turn["pieces"] = _pieces(sampled, tokenizer)
    return turns


def _pieces(tokens: list[tuple[int, float]], tokenizer: Tokenizer) -> list[Piece]:
    stream = DecodeStream(skip_special_tokens=False)
    pieces = []
    pending: list[float] = []  # the log-probs of the tokens that spell no whole character yet
    for token_id, logprob in tokens:
        pending.append(logprob)
        text = stream.step(tokenizer, token_id)
        if text:
            pieces.append(Piece(text, sum(pending)))
            pending = []
    if pending:
        pieces.append(Piece("\N{REPLACEMENT CHARACTER}", sum(pending)))
    return pieces

"""A beam search for lines of an exact length. No tensor is touched here.

Sampling meets a length only by chance. This search drops whatever outgrows it, and notes at each line that reaches it
how likely the model is to end there.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from grpo.data.task import FoundLine, LineRequest
from grpo.sampling.builtin.branches import Growth
from grpo.types import Ids

# Beams of one length that end in the same token go on alike, so they are recombined: only the likeliest few stay.
# Without that, synonyms crowd out the shorter wordings that leave room for the rest of the line.
ALIKE_BEAMS = 2
END_WEIGHT = 2  # a line that merely stops at its length has likely tokens too, so its end counts double
WANTED_LINES = 20  # a beam is dropped once this many finished lines are likelier

UNFINISHED_CHARACTER = "\ufffd"  # how a tokenizer decodes the first bytes of a character
MAX_PENDING = 3  # a character has at most four bytes
_LINE_END = re.compile(r"[^\w\n]*\n\s*|[.!?。！？]")

NextTokens = Sequence[tuple[int, float]]  # a beam's likeliest next tokens with their log-probs, the likeliest first


class Beam(NamedTuple):
    token_ids: Ids
    logprob: float
    text: str
    length: int  # of its whole characters
    pending: int = 0  # its last tokens that have not yet made a whole character


class BeamSearch:
    """The search for one request. While it has beams, run the model on `growth` and call `advance`."""

    def __init__(
        self, request: LineRequest, last_prompt_token: int, width: int, decode: Callable[[Ids], str], stop_ids: Ids
    ) -> None:
        self.request = request
        self.width = width
        self.decode = decode
        self.stop_ids = stop_ids
        self.beams = [Beam((), 0.0, "", 0)]
        self.growth = Growth([0], [last_prompt_token])
        self.found: list[FoundLine] = []  # the likeliest first

    def advance(self, predictions: Sequence[NextTokens]) -> None:
        """Finish the beams that have their length, and replace all beams by the likeliest of their continuations."""
        continuations = []
        for parent, (beam, next_tokens) in enumerate(zip(self.beams, predictions, strict=True)):
            if beam.length == self.request.length:
                self.found.append(FoundLine(beam.text.strip(), beam.logprob, self._end_logprob(next_tokens)))
            if len(beam.token_ids) < self.request.max_tokens:
                continuations += [(beam.logprob + logprob, parent, token) for token, logprob in next_tokens]
        self.found.sort(key=_merit, reverse=True)
        self._keep_likeliest(continuations)

    def _keep_likeliest(self, continuations: list[tuple[float, int, int]]) -> None:
        floor = _merit(self.found[WANTED_LINES - 1]) if len(self.found) >= WANTED_LINES else -math.inf
        parents = self.beams
        self.beams = []
        self.growth = Growth([], [])
        alike = Counter[tuple[int, int]]()
        for logprob, parent, token in sorted(continuations, reverse=True):
            if logprob <= floor or len(self.beams) == self.width:
                return
            beam = self._child(parents[parent], token, logprob)
            if beam is None or alike[beam.length, token] == ALIKE_BEAMS:
                continue
            alike[beam.length, token] += 1
            self.beams.append(beam)
            self.growth.parents.append(parent)
            self.growth.tokens.append(token)

    def _child(self, parent: Beam, token: int, logprob: float) -> Beam | None:
        """Return the beam with one more token, or None if no line of the right length can begin so."""
        if self._ends_the_line(token):
            return None
        token_ids = (*parent.token_ids, token)
        text = self.decode(token_ids)
        whole_characters = text.rstrip(UNFINISHED_CHARACTER)
        length = self.request.measure(whole_characters)
        if length is None:
            return None
        if whole_characters == text:
            return Beam(token_ids, logprob, text, length) if length <= self.request.length else None
        # Some tokenizers decode a whole run of bytes as broken, as long as its last character is unfinished.
        pending = 1 if length > parent.length else parent.pending + 1
        length = max(length, parent.length)
        has_room = length < self.request.length and pending <= MAX_PENDING
        return Beam(token_ids, logprob, text, length, pending) if has_room else None

    def _end_logprob(self, next_tokens: NextTokens) -> float:
        """Add up the tokens that end the line. If none is among the likeliest, the least of those is a bound."""
        endings = [logprob for token, logprob in next_tokens if self._ends_the_line(token)]
        return float(np.logaddexp.reduce(endings)) if endings else next_tokens[-1][1]

    def _ends_the_line(self, token: int) -> bool:
        return token in self.stop_ids or _LINE_END.fullmatch(self.decode((token,))) is not None


def _merit(line: FoundLine) -> float:
    return line.logprob + END_WEIGHT * line.end_logprob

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
_LINE_END = re.compile(r"[^\w\n]*\n\s*|[.!?。！？]")

NextTokens = Sequence[tuple[int, float]]  # a beam's likeliest next tokens with their log-probs, the likeliest first


class Beam(NamedTuple):
    token_ids: Ids
    logprob: float
    text: str
    is_complete: bool


class BeamSearch:
    """The search for one request. While it has beams, run the model on `growth` and call `advance`."""

    def __init__(
        self, request: LineRequest, last_prompt_token: int, width: int, decode: Callable[[Ids], str], stop_ids: Ids
    ) -> None:
        self.request = request
        self.width = width
        self.decode = decode
        self.stop_ids = stop_ids
        self.beams = [Beam((), 0.0, "", is_complete=False)]
        self.growth = Growth([0], [last_prompt_token])
        self.found: list[FoundLine] = []  # the likeliest first

    def advance(self, predictions: Sequence[NextTokens]) -> None:
        """Finish the beams that have their length, and replace all beams by the likeliest of their continuations."""
        continuations = []
        for parent, (beam, next_tokens) in enumerate(zip(self.beams, predictions, strict=True)):
            if beam.is_complete:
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
            if self._ends_the_line(token):
                continue
            token_ids = (*parents[parent].token_ids, token)
            text = self.decode(token_ids)
            length = self._length(text)
            if length is None or alike[length, token] == ALIKE_BEAMS:
                continue
            alike[length, token] += 1
            self.beams.append(Beam(token_ids, logprob, text, is_complete=length == self.request.length))
            self.growth.parents.append(parent)
            self.growth.tokens.append(token)

    def _length(self, text: str) -> int | None:
        """Return the length of a line's beginning, or None if no line of the right length can begin so."""
        whole_characters = text.rstrip(UNFINISHED_CHARACTER)
        length = self.request.measure(whole_characters)
        longest = self.request.length if whole_characters == text else self.request.length - 1
        return length if length is not None and length <= longest else None

    def _end_logprob(self, next_tokens: NextTokens) -> float:
        """Add up the tokens that end the line. If none is among the likeliest, the least of those is a bound."""
        endings = [logprob for token, logprob in next_tokens if self._ends_the_line(token)]
        return float(np.logaddexp.reduce(endings)) if endings else next_tokens[-1][1]

    def _ends_the_line(self, token: int) -> bool:
        return token in self.stop_ids or _LINE_END.fullmatch(self.decode((token,))) is not None


def _merit(line: FoundLine) -> float:
    return line.logprob + END_WEIGHT * line.end_logprob

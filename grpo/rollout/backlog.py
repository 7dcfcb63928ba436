"""Which groups are being sampled ahead, and which of them the next step takes.

With `max_staleness` 3 and two prompts in a step, the backlog holds three steps' draws. Each group has a deadline: the
last version of the policy that may train on it. Here the rows a and c have finished, and b is slow:

    draw     0  1 | 2  3 | 4  5              0  1 | 2  3 | 4  5
    row      a  b | c  d | e  f      ->      a  c | b  d | e  f

The step takes a and c, and b takes c's draw number. So the cursor moves as it does in any run, and notes only
that draw 2 is now b's. A step waits only if too few groups have finished, or if a slow one would miss its deadline.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from grpo.config.sections import RolloutConfig
from grpo.types import BegunGroup, Cursor, Example

TakeOne = Callable[[Cursor], tuple[dict[int, Example], Cursor]]


@dataclass(frozen=True)
class Entry:
    key: int  # the draw number under which it was admitted
    example: Example
    origin: Cursor  # at its row, in the data's own order
    deadline: int

    @property
    def age_order(self) -> tuple[int, int]:
        """A key that sorts the oldest entry first."""
        return self.deadline, self.key


class Backlog:
    """A queue of the groups in flight, replicated on every rank. Those of `begun` keep their keys and deadlines."""

    def __init__(self, cursor: Cursor, take_one: TakeOne, begun: Mapping[int, BegunGroup] | None = None) -> None:
        self.cursor = cursor  # before the entries
        self._end = cursor  # after the entries
        self._take_one = take_one
        self._begun = dict(begun or {})
        self.entries: dict[int, Entry] = {}  # by draw number
        self._cursors: dict[int, Cursor] = {}  # after each of those draws
        self._steps: list[list[int]] = []  # the draw numbers of this step and of the next ones

    def fill_ahead(self, config: RolloutConfig, count: int, policy_version: int, total_steps: int) -> list[Entry]:
        """Admit `count` rows for this step, and the later steps' rows. Return the new entries."""
        later_steps = min(config.steps_in_backlog, total_steps - policy_version) - 1
        sizes = [count] + [config.prompts_per_step] * later_steps
        return self.fill(sizes, deadline=policy_version + config.steps_ahead)

    def fill(self, sizes: Sequence[int], deadline: int) -> list[Entry]:
        """Admit rows until there are enough for steps of these sizes, and return the new entries."""
        cursor = self.cursor
        new = []
        self._steps = []
        for size in sizes:
            draws: list[int] = []
            self._steps.append(draws)
            while len(draws) < size and not (draws and cursor.is_between_epochs):  # no step reaches into the next epoch
                if cursor.draws not in self.entries:
                    new.append(self._admit(deadline))
                draws.append(cursor.draws)
                cursor = self._cursors[cursor.draws]
        return new

    @property
    def due_keys(self) -> set[int]:
        """The keys of the entries that this step takes, if it takes them in order."""
        return {self.entries[draw].key for draw in self._steps[0]}

    def pop(self, finished: Container[int], policy_version: int, *, in_order: bool = False) -> dict[int, Entry] | None:
        """Return this step's entries by draw number, or None if it has to wait. `finished` holds entries' keys.

        With `in_order`, no group takes a slow one's place, so timing does not decide which rows a step has.
        """
        entries = self.entries
        own, *later = self._steps
        by_age = sorted(entries, key=lambda draw: entries[draw].age_order)
        ready = [draw for draw in (own if in_order else by_age) if entries[draw].key in finished]
        chosen = set(ready[: len(own)])
        others = [entries[draw] for draw in by_age if draw not in chosen]
        versions = [version for version, draws in enumerate(later, policy_version + 1) for _ in draws]
        if len(chosen) < len(own) or any(entry.deadline < due for entry, due in zip(others, versions, strict=True)):
            return None
        for early, late in zip(sorted(chosen - set(own)), sorted(set(own) - chosen), strict=True):
            entries[early], entries[late] = entries[late], entries[early]
        taken = {draw: entries.pop(draw) for draw in own}
        cursors = [self._cursors.pop(draw) for draw in own]
        postponed = {draw: entry.origin for draw, entry in entries.items() if entry.origin.draws != draw}
        self.cursor = replace(cursors[-1], postponed=postponed | self._end.postponed)
        return taken

    def _admit(self, deadline: int) -> Entry:
        draw = self._end.draws
        origin = self._end.postponed.get(draw) or replace(self._end, postponed={})
        examples, self._end = self._take_one(self._end)
        begun = self._begun.pop(draw, None) or BegunGroup(draw, deadline, [])
        self.entries[draw] = Entry(begun.key, examples[draw], origin, begun.deadline)
        self._cursors[draw] = self._end
        return self.entries[draw]

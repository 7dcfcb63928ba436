"""Take rows from several sources, in proportion to their weights."""

from dataclasses import asdict

from grpo.data.source import Seed, Source
from grpo.types import Cursor, Example


class Mixture:
    """A smooth weighted round-robin, so that even one step has nearly the right shares.

    For each row, every source is credited with its share, and the one with the most credit gives the row and pays 1. A
    source that runs out starts again. The mixture's own epoch has as many rows as all sources together.
    """

    def __init__(self, sources: dict[str, Source], weights: dict[str, float]) -> None:
        self.sources = sources
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        sizes = [source.size or 0 for source in sources.values()]
        self.size = sum(sizes) if all(sizes) else None

    def take(self, cursor: Cursor, count: int, seed: Seed) -> tuple[list[Example], Cursor]:
        state = cursor.state or {name: {"credit": 0.0, "cursor": {}} for name in self.sources}
        credits = {name: state[name]["credit"] for name in self.sources}
        cursors = {name: Cursor(**state[name]["cursor"]) for name in self.sources}
        examples: list[Example] = []
        if self.size:
            count = min(count, self.size - cursor.offset)
        for _ in range(count):
            credits = {name: credit + self.shares[name] for name, credit in credits.items()}
            name = max(credits, key=credits.__getitem__)
            credits[name] -= 1
            source_seed = seed and (*seed, list(self.sources).index(name))
            taken, cursors[name] = self.sources[name].take(cursors[name], 1, source_seed)
            examples += taken
        offset = cursor.offset + len(examples)
        draws = cursor.draws + len(examples)
        state = {name: {"credit": credits[name], "cursor": asdict(cursors[name])} for name in self.sources}
        if offset == self.size:
            return examples, Cursor(cursor.epoch + 1, 0, draws, state)
        return examples, Cursor(cursor.epoch, offset, draws, state)

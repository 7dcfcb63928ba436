"""Translate a song, or rows of data, line for line: draw as the model's task prompts it, and then search."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain

from grpo.data.task import Draw, ScoreResults, TextModel
from grpo.types import Row
from grpo_rewards.lyrics.languages import in_script, prevailing_script, script_in
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_target, syllable_target
from grpo_rewards.lyrics.song import Song, Stanza, SungLine, groups_of, has_source_words
from grpo_rewards.lyrics.song_search import Search, Translation

Drawn = dict[SungLine, list[str]]


def draw_lines(lines: Sequence[SungLine], stanzas: Sequence[Stanza], columns: Row, draw: Draw) -> Drawn:
    """Draw the lines in their stanzas. A line is drawn alone if it is in none, or no reply has as many lines."""
    drawn: Drawn = {line: [] for line in lines}

    def add(parts: Sequence[Stanza]) -> None:
        replies = draw([_row(part, columns) for part in parts], 0) if parts else []
        for part, results in zip(parts, replies, strict=True):
            _add_drawn(drawn, part, [result for result, _ in results])

    add([stanza for stanza in stanzas if drawn.keys() & stanza])
    add([(line,) for line in lines if not drawn[line]])
    return drawn


def search_song(
    song: Song, drawn: Drawn, columns: Row, model: TextModel, score: ScoreResults | None, alternatives: int
) -> None:
    """Choose the translation of each line in `drawn`, by `score` or else by the model's own judgement."""
    drafts = [line.text for line in song.lines if line.is_drafted]
    script = _script(columns, drafts or chain(*drawn.values()))
    by_rewards = partial(_scored_by_rewards, score, columns) if score else None
    search = Search(model, list(song.rhyme_groups()), lambda _, text: in_script(text, script), by_rewards)
    search.run(drawn, alternatives)


def _scored_by_rewards(score: ScoreResults, columns: Row, translations: list[Translation]) -> list[float]:
    return score([_row([line], columns) for line, _ in translations], [text for _, text in translations])


def best_of_rows(rows: Sequence[Row], results: Sequence[Sequence[str]], model: TextModel) -> list[tuple[str, float]]:
    """Return each row's best translation with its lines' mean score."""
    stanzas = list(map(_lines_of_row, rows))
    drawn: Drawn = {line: [] for line in chain(*stanzas) if has_source_words(line.source, line.direction)}
    scripts: dict[SungLine, str] = {}
    groups = []
    for row, stanza, row_results in zip(rows, stanzas, results, strict=True):
        _add_drawn(drawn, stanza, row_results)
        scripts |= dict.fromkeys(stanza, _script(row, row_results))
        groups += _rhyme_groups(row, stanza)
    Search(model, groups, lambda line, text: in_script(text, scripts[line])).run(drawn)
    return list(map(_result_of, stanzas))


def _result_of(stanza: Stanza) -> tuple[str, float]:
    """Return the translation and its score. As in a song, a line without a translation stays as it was."""
    chosen = [line.chosen for line in stanza if line.chosen]
    if not chosen:
        return "", 0.0
    text = "\n".join(line.text or line.source for line in stanza)
    return text, sum(candidate.score for candidate in chosen) / len(stanza)


def _add_drawn(drawn: Drawn, part: Stanza, translations: Iterable[str]) -> None:
    """Note the lines of each translation that has as many as the part. For a single line, all are joined."""
    for texts in map(lines_of, translations):
        if len(part) == 1 and texts:
            texts = [" ".join(texts)]
        if len(texts) != len(part):
            continue
        for line, text in zip(part, texts, strict=True):
            if line in drawn:
                drawn[line].append(text)


def _row(part: Sequence[SungLine], columns: Row) -> Row:
    lyric = "\n".join(line.source for line in part)
    return columns | {"lyric": lyric, "type": part[0].direction, "syllables": [line.syllables for line in part]}


def _script(row: Mapping[str, object], written: Iterable[str]) -> str:
    """Return the script that the row asks for, or else the one that the lyricist or the model has written in."""
    return script_in(row) or prevailing_script("".join(written))


def _lines_of_row(row: Row) -> Stanza:
    """Return the row's lines. If it has not one count for each, they become one line of all its syllables."""
    sources = lines_of(row["lyric"])
    counts = syllable_target(row.get("syllables"), row["lyric"])
    if len(counts) != len(sources):
        return (SungLine(" / ".join(sources), row["type"], sum(counts)),)
    return tuple(SungLine(source, row["type"], count) for source, count in zip(sources, counts, strict=True))


def _rhyme_groups(row: Row, stanza: Stanza) -> list[list[SungLine]]:
    """Return the groups of the row's scheme. The word in `rhymes_with` stands in for a drafted line."""
    if len(stanza) == 1 and row.get("rhymes_with"):
        word = SungLine(source="", direction=row["type"], syllables=0)
        word.keep(row["rhymes_with"])
        return [[word, *stanza]]
    return groups_of(stanza, rhyme_target(row.get("rhyme_scheme"), row["lyric"]))

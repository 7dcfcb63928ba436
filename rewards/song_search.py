"""Sample translations of a song's lines, and choose among them by count, score and rhyme."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from grpo_rewards.markup import lines_of
from grpo_rewards.song import Candidate, Song, Stanza, SungLine
from grpo_rewards.sounds import ending_of, units_of

RHYME_KEEPS = 0.7  # for a rhyme's sake, a line may fall to this share of its best score

# Takes rows and the number of earlier attempts at them, and returns each row's translations with their scores.
Translate = Callable[[list[dict[str, Any]], int], list[list[tuple[str, float]]]]


def search(song: Song, translate: Translate, retries: int, *, by_stanza: bool, alternatives: int = 0) -> None:
    """Translate every line. One that lacks its count, its rhyme or its alternatives is tried again `retries` times."""
    wanted = {line for line in song.lines if alternatives or not line.is_drafted}
    for attempt in range(1 + retries):
        if by_stanza:
            _sample(song, [stanza for stanza in song.stanzas if wanted.intersection(stanza)], translate, attempt)
            wanted = {line for line in wanted if not line.candidates}  # no reply had as many lines
        _sample(song, [(line,) for line in song.lines if line in wanted], translate, attempt)
        _choose(song)
        missing = {line for line in song.lines if not line.fits} | unrhymed(song)
        wanted = {line for line in missing if not line.is_drafted}
        wanted |= {line for line in song.lines if sum(other.fits for other in alternatives_to(line)) < alternatives}


def unrhymed(song: Song) -> set[SungLine]:
    """Return the lines of each group that rhymes in the source, and does not wholly rhyme in the translation."""
    return {line for group in song.rhyme_groups() if len(rhyming(group)) < len(group) for line in group}


def rhyming(group: Sequence[SungLine]) -> list[SungLine]:
    """Return the most lines of a group whose translations rhyme with each other."""
    return list(_best_rhyme({line: [line.chosen] for line in group if line.chosen}))


def alternatives_to(line: SungLine) -> list[Candidate]:
    """Return the line's other translations, best first. Those that differ only in punctuation count as one."""
    by_words = {tuple(units_of(other.text)): other for other in sorted(line.candidates) if other.is_translated}
    by_words.pop(tuple(units_of(line.text)), None)
    return sorted(by_words.values(), reverse=True)


def _sample(song: Song, parts: list[Stanza], translate: Translate, attempt: int) -> None:
    if not parts:
        return
    rhymes = _rhyme_words(song)
    rows = [
        {
            "lyric": "\n".join(line.source for line in part),
            "type": part[0].direction,
            "syllables": [line.syllables for line in part],
            "rhymes_with": rhymes.get(part[-1]),
        }
        for part in parts
    ]
    for part, translations in zip(parts, translate(rows, attempt), strict=True):
        for translation, score in translations:
            texts = lines_of(translation)
            if len(part) == 1 and texts:
                texts = [" ".join(texts)]
            for line, text in zip(part, texts, strict=True) if len(texts) == len(part) else ():
                line.candidates.add(line.candidate(text, score))


def _rhyme_words(song: Song) -> dict[SungLine, str]:
    """Return the word that each line should rhyme with: the end of a drafted line, or else of one that fits."""
    words = {}
    for group in song.rhyme_groups():
        anchor = max(group, key=lambda line: (line.is_drafted, line.fits))
        if (anchor.is_drafted or anchor.fits) and (ending := ending_of(anchor.text)):
            words |= {line: ending.word for line in group if line is not anchor}
    return words


def _choose(song: Song) -> None:
    settled = {line for line in song.lines if line.is_drafted}  # and then the lines that a rhyme has fixed
    for line in song.lines:
        if line not in settled:
            line.chosen = max(line.candidates, default=None)
    for group in song.rhyme_groups():
        fixed = {line: [line.chosen] for line in group if line in settled and line.chosen}
        rhyme = _best_rhyme(fixed | {line: _good(line) for line in group if line not in settled})
        for line, candidate in rhyme.items():
            line.chosen = candidate
        settled |= rhyme.keys()


def _good(line: SungLine) -> list[Candidate]:
    """Return the fitting candidates that score close enough to the best to be chosen for a rhyme, best first."""
    fitting = sorted((candidate for candidate in line.candidates if candidate.fits), reverse=True)
    return [item for item in fitting if item.score >= fitting[0].score - (1 - RHYME_KEEPS) * abs(fitting[0].score)]


def _best_rhyme(options: dict[SungLine, list[Candidate]]) -> dict[SungLine, Candidate]:
    """Choose candidates for as many lines as possible that end on one sound but on different words, if any do."""
    by_sound = defaultdict[str, dict[SungLine, Candidate]](dict)
    words = set()
    for line, candidates in options.items():
        for candidate in candidates:
            ending = ending_of(candidate.text)
            if ending and line not in by_sound[ending.sound] and ending not in words:
                by_sound[ending.sound][line] = candidate
                words.add(ending)

    def worth(rhyme: dict[SungLine, Candidate]) -> tuple[int, int, float]:
        return len(rhyme), sum(line.is_drafted for line in rhyme), sum(item.score for item in rhyme.values())

    return max((rhyme for rhyme in by_sound.values() if len(rhyme) > 1), key=worth, default={})

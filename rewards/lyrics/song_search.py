"""Sample translations of a song's lines, and choose among them by count, score and rhyme."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grpo.data.task import Draw, ScoreResults
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.song import Candidate, Song, Stanza, SungLine
from grpo_rewards.lyrics.sounds import ending_of, units_of

RHYME_KEEPS = 0.7  # for a rhyme's sake, a line may fall to this share of its best score


@dataclass
class Search:
    song: Song
    columns: dict[str, Any]  # what every row has, besides its part of the song
    draw: Draw
    score: ScoreResults | None = None  # without it, each line of a stanza has the stanza's score

    def run(self, retries: int, stanza_attempts: int, alternatives: int = 0) -> None:
        """Translate every line. One that lacks its count, its rhyme or its alternatives is tried `retries` more times.

        The first `stanza_attempts` translate its whole stanza, and the rest the line alone.
        """
        song = self.song
        wanted = {line for line in song.lines if alternatives or not line.is_drafted}
        for attempt in range(1 + retries):
            if attempt < stanza_attempts:
                self._sample([stanza for stanza in song.stanzas if wanted.intersection(stanza)], attempt)
                wanted = {line for line in wanted if not line.candidates}  # no reply had as many lines
            self._sample([(line,) for line in song.lines if line in wanted], attempt)
            _choose(song)
            missing = {line for line in song.lines if not line.fits} | unrhymed(song)
            wanted = {line for line in missing if not line.is_drafted}
            wanted |= {line for line in song.lines if sum(other.fits for other in alternatives_to(line)) < alternatives}

    def _sample(self, parts: list[Stanza], attempt: int) -> None:
        if not parts:
            return
        rhymes = _rhyme_words(self.song)
        rows = []
        for part in parts:
            rhyme = rhymes.get(part[0]) if len(part) == 1 else None
            rows.append(self._row(part) | {"rhymes_with": rhyme})
        for part, translations in zip(parts, self.draw(rows, attempt), strict=True):
            for translation, score in translations:
                self._add(part, lines_of(translation), score)

    def _add(self, part: Stanza, texts: list[str], score: float) -> None:
        """Make candidates of a translation's lines, if it has one for each line of the part."""
        if len(part) == 1 and texts:
            texts = [" ".join(texts)]
        if len(texts) != len(part):
            return
        scores = [score] * len(part)
        if self.score and len(part) > 1:
            scores = self.score([self._row((line,)) for line in part], texts)
        for line, text, line_score in zip(part, texts, scores, strict=True):
            line.candidates.add(line.candidate(text, line_score))

    def _row(self, part: Stanza) -> dict[str, Any]:
        lyric = "\n".join(line.source for line in part)
        syllables = [line.syllables for line in part]
        return self.columns | {"lyric": lyric, "type": part[0].direction, "syllables": syllables}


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


def _rhyme_words(song: Song) -> dict[SungLine, str]:
    """Return the word that each line should rhyme with: the end of another line of its group.

    A drafted line is preferred, then one that already rhymes, and then one that fits.
    """
    words = {}
    for group in song.rhyme_groups():
        rhymed = rhyming(group)
        anchors = sorted(group, key=lambda line: (not line.is_drafted, line not in rhymed, not line.fits))
        for line in group:
            anchor = next((other for other in anchors if other is not line), None)
            ending = ending_of(anchor.text) if anchor else None
            if ending:
                words[line] = ending.word
    return words


def _choose(song: Song) -> None:
    """Give each line its best candidate, or a slightly worse one that rhymes. A line is fixed by its first rhyme."""
    settled = {line for line in song.lines if line.is_drafted}
    for line in song.lines:
        if line not in settled:
            line.chosen = max(line.candidates, default=None)
    for group in song.rhyme_groups():
        fixed = {line: [line.chosen] for line in group if line in settled and line.chosen}
        rhyme = _best_rhyme(fixed | {line: _near_best(line) for line in group if line not in settled})
        for line, candidate in rhyme.items():
            line.chosen = candidate
        settled |= rhyme.keys()


def _near_best(line: SungLine) -> list[Candidate]:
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

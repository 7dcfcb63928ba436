"""Choose among each line's scored candidates: by count first, then by score, and among near equals by rhyme."""

from collections import defaultdict
from collections.abc import Sequence

from grpo_rewards.lyrics.song import Candidate, SungLine
from grpo_rewards.lyrics.sounds import ending_of, units_of

RHYME_KEEPS = 0.7  # for a rhyme's sake, a line may fall to this share of its best score


def choose(lines: Sequence[SungLine], rhyme_groups: Sequence[Sequence[SungLine]]) -> None:
    """Give each line its best candidate, or a slightly worse one that rhymes. A line is fixed by its first rhyme."""
    settled = {line for group in rhyme_groups for line in group if line.is_drafted}
    for line in lines:
        if not line.is_drafted:
            line.chosen = max(line.candidates, default=None)
    for group in rhyme_groups:
        fixed = {line: [line.chosen] for line in group if line in settled and line.chosen}
        rhyme = _best_rhyme(fixed | {line: near_best(line) for line in group if line not in settled})
        for line, candidate in rhyme.items():
            line.chosen = candidate
        settled |= rhyme.keys()


def near_best(line: SungLine) -> list[Candidate]:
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


def rhyming(group: Sequence[SungLine]) -> list[SungLine]:
    """Return the most lines of a group whose translations rhyme with each other."""
    return list(_best_rhyme({line: [line.chosen] for line in group if line.chosen}))


def alternatives_to(line: SungLine) -> list[Candidate]:
    """Return the line's other translations, best first. Those that differ only in punctuation count as one."""
    by_words = {tuple(units_of(other.text)): other for other in sorted(line.candidates) if other.is_translated}
    by_words.pop(tuple(units_of(line.text)), None)
    return sorted(by_words.values(), reverse=True)

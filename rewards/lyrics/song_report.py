"""Say how each line of a translated song fits its tune.

8/8   月光照着回家的路
8/8     or: 月色洒满归家的路
7/6   风吹过安静的海  <- misses, does not rhyme
"""

from collections.abc import Iterator, Mapping, Sequence

from grpo_rewards.lyrics.choice import alternatives_to, rhyming
from grpo_rewards.lyrics.languages import has_a_third_script, is_in_language, is_likeliest_english, script_of
from grpo_rewards.lyrics.song import Candidate, Song, SungLine
from grpo_rewards.lyrics.sounds import count_syllables, english_share

MIN_ENGLISH_SHARE = 0.8


def report(song: Song, alternatives: int = 0, meanings: Mapping[SungLine, float] | None = None) -> list[str]:
    """Return a line for each of the song's, with its syllables beside its target, and then the totals."""
    groups = list(song.rhyme_groups())
    unrhymed = {line for group in groups for line in group if line not in rhyming(group)}
    lines = []
    seen = set()
    for place, written in enumerate(song.layout):
        line = song.sung.get(place)
        if line:
            lines.append(_chosen_row(line, line in unrhymed, meanings))
            if line not in seen:
                others = alternatives_to(line)[:alternatives]
                lines += [_row(line, other.text, f"  or: {other.text}", _notes(line, other)) for other in others]
            seen.add(line)
        elif written.words:
            draft = song.drafted.get(place)
            note = "from the draft" if draft else "left as it is"
            lines.append(f"{'':7} {(draft or written).words}  <- {note}")
    lines.append(f"{sum(line.fits for line in song.sung.values())} of {len(song.sung)} lines fit.")
    if groups:
        kept = sum(max(0, len(rhyming(group)) - 1) for group in groups)
        lines.append(f"{kept} of {sum(len(group) - 1 for group in groups)} rhymes are kept.")
    return lines


def warnings(song: Song) -> Iterator[str]:
    foreign = _in_a_third_language(song)
    if foreign:
        text = f"Warning: {len(foreign)} line(s) seem to be in neither English nor Chinese, such as {foreign[0]!r:.60}."
        if song.sung and not song.has_given_counts:
            text += " Their syllable counts will be wrong. Give the counts, as in --fill_columns 'syllables=8 6 8 6'."
        yield text
    if not song.sung:
        yield "Warning: Nothing is translated, since no line has a word of the source's language."
    missing = [line for line in song.sung.values() if not (line.chosen and line.chosen.is_translated)]
    if missing:
        yield f"Warning: {len(missing)} of {len(song.sung)} lines are not translated."


def doubts(drawn: Mapping[SungLine, Sequence[str]]) -> Iterator[str]:
    """The search gets lines that fit out of any model, even one that does not know the language."""
    has_found = any(line.chosen and not line.is_drafted for line in drawn)
    if has_found and not any(is_in_language(text, line.language) for line, texts in drawn.items() for text in texts):
        yield (
            "Warning: Without the search, this model translated no line, so the lines above may be nonsense. "
            "Take a model that knows both languages."
        )


def _chosen_row(line: SungLine, is_unrhymed: bool, meanings: Mapping[SungLine, float] | None) -> str:
    notes = _notes(line, line.chosen)
    if line.chosen and is_unrhymed:
        notes.append("does not rhyme")
    if meanings is None and line.is_drafted:
        notes.append("from the draft")
    if meanings and line in meanings:
        notes.insert(0, f"meaning {meanings[line]:.2f}")
    return _row(line, line.text, line.text or line.source, notes)


def _row(line: SungLine, counted: str, shown: str, notes: list[str]) -> str:
    return f"{count_syllables(counted):>3}/{line.syllables:<3} {shown}" + (f"  <- {', '.join(notes)}" if notes else "")


def _notes(line: SungLine, candidate: Candidate | None) -> list[str]:
    if not (candidate and candidate.is_translated):
        return ["not translated"]
    if count_syllables(candidate.text) != line.syllables:
        return ["misses"]
    return [] if candidate.fits else ["padded or cut off"]


def _is_other_latin(text: str) -> bool:
    """Return whether both langid and the English lexicon take a Latin text for another language.

    langid alone mistakes many short English texts, and the lexicon holds many foreign words.
    """
    return english_share(text) < MIN_ENGLISH_SHARE and not is_likeliest_english(text) and script_of(text) == "en"


def _in_a_third_language(song: Song) -> list[str]:
    """Return the lines that are in neither English nor Chinese.

    A single line is too short to tell French from English, so whole stanzas are judged, and lines only by script.
    """
    stanzas = {stanza: "\n".join(line.source for line in stanza) for stanza in song.stanzas}
    foreign = {line for stanza, text in stanzas.items() if _is_other_latin(text) for line in stanza}
    return [
        line.words
        for place, line in enumerate(song.layout)
        if song.sung.get(place) in foreign or has_a_third_script(line.words)
    ]

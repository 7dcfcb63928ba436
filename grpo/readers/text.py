"""Read text files in whichever encoding they were saved, whatever the locale."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from grpo.errors import InputError
from grpo.files import read_bytes
from grpo.readers.limits import MAX_ROW_CHARACTERS, too_large

# The encodings that users' files have. Each additional one makes a wrong guess likelier.
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 gb18030 big5hkscs cp1252"


def detect_encoding(path: Path) -> str:
    """Return the file's encoding. For a doubtful guess, return UTF-8, so that `open_text` names the first bad line."""
    content = read_bytes(path)
    choices: dict[str, Any] = {"include_encodings": ENCODINGS.split(), "no_match_encoding": "utf-8"}
    found = chardet.detect(content, max_bytes=len(content) + 1, compat_names=False, **choices)
    encoding = found["encoding"] or "utf-8"  # chardet names no encoding for text with many control characters
    if encoding.startswith(("utf", "ascii")):
        return encoding
    is_doubtful = _is_damaged_utf8(content, encoding) or _fits_another_encoding(content, encoding, found["confidence"])
    return "utf-8" if is_doubtful else encoding


def _is_damaged_utf8(content: bytes, guess: str) -> bool:
    """Return whether more of the content is valid UTF-8 than text in the guessed encoding is by chance."""
    errors = content.decode("utf-8", "replace").count("\ufffd")
    valid_bytes = len(content.decode("utf-8", "ignore").encode())
    multibyte_bytes = valid_bytes - len(content.decode("ascii", "ignore"))
    # Chinese encodings often spell a UTF-8 character by chance, and cp1252 hardly ever does.
    by_chance = min(2 * errors, 4 + errors / 5) if guess == "cp1252" else 4 * errors - 2
    return multibyte_bytes >= by_chance


def _fits_another_encoding(content: bytes, guess: str, confidence: float) -> bool:
    """Return whether chardet, given a free choice, is far surer of an encoding that reads the content differently."""
    rival = chardet.detect(content, compat_names=False)
    if not rival["encoding"] or rival["confidence"] < max(0.05, 5 * confidence):
        return False
    return content.decode(rival["encoding"], "replace") != content.decode(guess, "replace")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a text file with universal newlines. An undecodable byte raises InputError, and is never replaced."""
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        valid_start = path.read_bytes().decode(encoding, "replace").partition("\ufffd")[0]
        line = valid_start.count("\n") + 1
        fix = "Save the file as UTF-8, or name a data file's encoding with data_encoding."
        raise InputError(f"{path} line {line} is not valid {encoding} text. {fix}") from None


def read_lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each line with its location, and without a byte-order mark, of which concatenated files hold several."""
    with open_text(path, encoding) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            location = f"{path.name} line {number}"
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(location)
            yield location, line.removeprefix("\ufeff").removesuffix("\n")

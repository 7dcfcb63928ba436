"""Open a text file in whichever encoding it was saved, whatever the locale."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from grpo.errors import InputError

MAX_ROW_CHARACTERS = 2**22
MAX_NESTING = 32
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip
_PIECE = 2**20


def open_text(path: Path) -> TextIO:
    """Every kind of line end reads as a newline. No character is ever replaced."""
    try:
        return path.open(encoding=_encoding(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def too_large(location: str, fix: str = "Is a quote left open?") -> InputError:
    return InputError(f"{location}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. {fix}")


def too_deep(location: str) -> InputError:
    return InputError(f"{location}: the row is nested more than {MAX_NESTING} levels deep.")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_PIECE)
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "utf-8")
    if encoding == "utf-8" and head[:200].count(0) > len(head[:200]) / 10:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if (fault := _first_fault(path, encoding)) is None:
        return encoding
    line, nearby = fault
    if encoding == "utf-8" and _reads_as_chinese(nearby) and _first_fault(path, "gb18030") is None:
        return "gb18030"
    raise InputError(f"{path} line {line} is not valid UTF-8, UTF-16 or GBK/GB18030 text. Save the file as UTF-8.")


def _first_fault(path: Path, encoding: str) -> tuple[int, bytes] | None:
    """The line on which decoding fails, and the bytes around it."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        while True:
            piece = file.read(_PIECE)
            try:
                line += decoder.decode(piece, final=not piece).count("\n")
            except UnicodeError as error:
                return line + piece.count(b"\n", 0, getattr(error, "start", 0)), piece
            if not piece:
                return None


def _reads_as_chinese(piece: bytes) -> bool:
    """GB18030 decodes most byte strings, damaged UTF-8 and Western code pages among them, into rare characters."""
    as_utf8 = piece.decode("utf-8", "replace")
    if len(re.findall("[\u3000-\u9fff]", as_utf8)) > as_utf8.count("\ufffd"):
        return False
    text = piece.decode("gb18030", "ignore")
    foreign = "".join(re.findall("[^\x00-\x7f]", text))
    inside_words = len(re.findall("(?<=[A-Za-z])[\u3400-\ufaff](?![^\x00-\x7f])", text))
    common = len(re.findall("[^\u3040-\u30ff]", foreign.encode("gb2312", "ignore").decode("gb2312")))
    return common > len(foreign) / 2 > inside_words

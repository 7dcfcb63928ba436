"""An image as the trainer holds it: a path, or the bytes of a file. Its pixels are decoded only while they are used."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import xxhash

from grpo.errors import ImageError

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 2**28


class ImagePath(str):
    """A path as a data file spells it, with the folder that the path is relative to."""

    folder: Path


@dataclass(frozen=True)
class Spooled:
    """Bytes in a temporary file. They are pickled as bytes, since no other process can read that file."""

    file: IO[bytes]
    offset: int
    length: int

    def read_bytes(self) -> bytes:
        return os.pread(self.file.fileno(), self.length, self.offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.read_bytes(),)


@dataclass(frozen=True, repr=False)
class ImageFile:
    """An encoded image. Two instances are equal if their bytes are, wherever those are kept."""

    digest: int
    content: Path | bytes | Spooled = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "ImageFile":
        """Take a PIL image, bytes, a path, a `data:` URL, or the `{bytes, path}` in which `datasets` stores one."""
        if isinstance(value, ImageFile):
            return value
        if is_pil_image(value):
            return cls.of(_decoding().source_of(value))
        if isinstance(value, dict) and (value.get("bytes") or value.get("path")):
            return cls.of(value.get("bytes") or value["path"])
        if isinstance(value, str | os.PathLike):
            value = _located(value)
        if isinstance(value, Path):
            return cls(xxhash.xxh3_128_intdigest(_read(value)), value)
        if isinstance(value, bytes | bytearray):
            return cls(xxhash.xxh3_128_intdigest(value), bytes(value))
        raise ImageError(f"An image must be a path, the bytes of a file or a PIL image, not {value!r:.60}.")

    def __repr__(self) -> str:
        return f"<image {self.digest:032x}>"

    @property
    def name(self) -> str:
        """The image's name in a message."""
        return f"The image {self.content}" if isinstance(self.content, Path) else "The image"

    def read_bytes(self) -> bytes:
        if isinstance(self.content, Path):
            return _read(self.content)
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    @cached_property
    def size(self) -> tuple[int, int]:
        """The upright image's width and height. Raises ImageError if the file cannot be decoded to its end."""
        return _decoding().checked_size(self)

    def decode(self) -> Any:
        """Return a PIL image, upright and in 8-bit RGB."""
        return _decoding().decode(self)

    def open(self) -> Any:
        """Return the same as `decode`, but decode it only if its pixels are asked for."""
        return _decoding().LazyImage(self)


class Spool:
    """A temporary file for the images that are embedded in a table's rows, which would fill the memory."""

    @cached_property
    def _file(self) -> IO[bytes]:
        return TemporaryFile()

    def take(self, image: ImageFile) -> ImageFile:
        if not isinstance(image.content, bytes):
            return image
        try:
            offset = self._file.tell()
            self._file.write(image.content)
            self._file.flush()
        except OSError as error:
            raise ImageError(
                f"The data's images cannot be kept in the temporary folder: {error.strerror}. Set TMPDIR to a folder "
                "with room for them, or give the images as paths."
            ) from None
        return replace(image, content=Spooled(self._file, offset, len(image.content)))


def is_pil_image(value: Any) -> bool:
    return hasattr(value, "getbands")


def files_in(value: Any) -> Iterator[ImageFile]:
    """Yield the images in nested lists and mappings, in order."""
    if isinstance(value, ImageFile):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from files_in(item)


def map_files(change: Callable[[ImageFile], Any], value: Any) -> Any:
    """Return a copy of nested lists and mappings, with each image changed."""
    if type(value) is dict:
        return {key: map_files(change, item) for key, item in value.items()}
    if type(value) is list:
        return [map_files(change, item) for item in value]
    return change(value) if isinstance(value, ImageFile) else value


def opened(value: Any) -> Any:
    """Return the value as a user's function gets it, with PIL images."""
    return map_files(ImageFile.open, value)


def _located(name: str | os.PathLike[str]) -> Path | bytes:
    text = os.fspath(name)
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(",")[2])
        except (binascii.Error, ValueError):
            raise ImageError(f"The image '{text:.40}...' is not valid base64.") from None
    if text.startswith("file://"):
        return Path(url2pathname(urlsplit(text).path))
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", text):
        raise ImageError("An image is given as a URL, and none is fetched. Download it, and give its path.")
    if isinstance(name, ImagePath):  # a table from Windows has backslashes, and one typed by hand may have spaces
        text = text.strip().replace("\\", "/")
        return (name.folder / os.path.expanduser(text)).absolute()
    return Path(os.path.expanduser(text)).absolute()


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise ImageError(
                f"There is no image file {str(path)!r:.300}. A relative path starts from its data file's folder, or "
                "from the working directory if a flag or your own code gives it."
            )
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ImageError(f"The image {path} has more than {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"Cannot read the image {str(path)!r:.300}: {error.strerror}.") from None


def _decoding() -> ModuleType:
    try:
        return import_module("grpo.images.decoding")
    except ImportError:
        raise ImageError("Images need Pillow. Install it with `pip install pillow`.") from None

"""Decode an image to what a viewer shows: upright, in 8-bit RGB, and on white where it is transparent."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from grpo.errors import ImageError, first_line
from grpo.images.files import MAX_IMAGE_PIXELS, ImageFile

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others, Pillow starts a program
SIDEWAYS = (5, 6, 7, 8)  # the orientations of EXIF that swap the width and the height
TOO_LARGE = f"has more than {MAX_IMAGE_PIXELS:,} pixels. Scale it down."


class LazyImage(Image.Image):
    """A PIL image that is decoded at the first use of its pixels, so that a reward which ignores it costs nothing."""

    file: ImageFile | None = None  # until it is decoded

    def __init__(self, file: ImageFile) -> None:
        super().__init__()
        self.file = file
        self._mode = "RGB"
        self._size = file.size
        self.filename = str(file.content) if isinstance(file.content, Path) else ""

    def load(self) -> Any:
        if self.file:
            self.im = decode(self.file).im
            self.file = None
        return super().load()


def decode(file: ImageFile) -> Image.Image:
    with _opened(file) as image:
        return _as_viewed(image)


def checked_size(file: ImageFile) -> tuple[int, int]:
    with _opened(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size, which is several times faster
        image.load()
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        return (height, width) if is_sideways else (width, height)


def source_of(image: Image.Image) -> ImageFile | Path | bytes:
    """Return a PIL image's file if the image is not decoded yet, and so unchanged. Otherwise encode it as a PNG."""
    if isinstance(image, LazyImage) and image.file:
        return image.file
    filename = getattr(image, "filename", None)
    is_undecoded = bool(getattr(image, "tile", None))
    if is_undecoded and filename and not image.tell():
        return Path(filename).absolute()
    _check(image, "The image")
    content = io.BytesIO()
    with _explaining("The image"):
        _as_viewed(image).save(content, "PNG", compress_level=1, icc_profile=None)
    return content.getvalue()


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    """Open an image without decoding it, and raise if its header shows that it cannot be used."""
    content = io.BytesIO(file.read_bytes())
    with _explaining(file.name), Image.open(content, formats=FORMATS) as image:
        _check(image, file.name)
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a phone's JPEG may also hold a preview
            raise ImageError(f"{file.name} has several frames, and video is not supported. Save one frame of it.")
        yield image


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # Pillow warns of odd metadata, and of sizes that `_check` refuses
            yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"{name} {TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name} is in none of the formats {', '.join(FORMATS)}. Convert it, or replace it.") from None
    except Exception as error:  # Pillow's decoders share no base class
        raise ImageError(f"{name} is broken: {first_line(error).rstrip('.')}. Replace it.") from None


def _check(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ImageError(f"{name} {TOO_LARGE}")
    if image.mode == "F":
        raise ImageError(f"{name} holds floats, whose range is unknown. Save it with 8 or 16 bits.")


def _as_viewed(image: Image.Image) -> Image.Image:
    has_16_bits = image.mode.startswith("I;16") or image.format == "PPM"  # otherwise mode I may hold either range
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        levels = np.asarray(image)
        divisor = 257 if has_16_bits or levels.max() > 255 else 1
        grey = (levels / divisor).round().clip(0, 255)
        grey = np.where(levels == image.info.get("transparency"), 255, grey)
        image = Image.fromarray(grey.astype(np.uint8))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = io.BytesIO(image.info["icc_profile"])
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

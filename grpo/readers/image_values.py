"""Find the values of a row that are images: those in an image column, and the image parts of its messages."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from grpo.errors import ImageError
from grpo.images.files import ImageFile, ImagePath, is_pil_image
from grpo.types import Row

IMAGE_COLUMNS = ("image", "images")
OTHER_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
MEDIA_COLUMNS = (*IMAGE_COLUMNS, *OTHER_MEDIA_COLUMNS)
IMAGE_PARTS = ("image", "image_url")  # the `type` of a message's image part, in transformers and in OpenAI's API
SOURCE_KEYS = ("image", "path", "url", "image_url")  # where an image part holds its image
MEDIA_NAME = re.compile(
    r"^(?:data:|https?://)|\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|ppm|heic|mp[34]|wav|flac|ogg|webm|mov)\b", re.I
)
Change = Callable[[Any], Any]


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing. pandas fills an empty one with NaN."""
    return value is None or (isinstance(value, str | list | float) and (not value or value != value))


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def looks_like_an_image(value: Any) -> bool:
    """Return whether a cell holds an image, a list of them, or the name of an image file."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str):
        return value[-5:].lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
    return isinstance(value, ImageFile) or is_pil_image(value) or (isinstance(value, dict) and "bytes" in value)


def holds_media(value: Any) -> bool:
    """Return whether a cell of a column such as `image` holds media, and not a container's name or a count."""
    if isinstance(value, list | tuple):
        return any(map(holds_media, value))
    if isinstance(value, str):
        return MEDIA_NAME.search(value) is not None
    return not isinstance(value, int | float | None)


def map_column(change: Change, value: Any) -> Any:
    """Change the image or images in a cell. A table spells a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        return [change(item) for item in value if not is_empty(item)]
    return None if is_empty(value) else change(value)


def map_parts(change: Change, content: Any) -> Any:
    """Bring a message's image parts to the form `{type: image, image: ...}`. A part with no image is a placeholder."""
    if not isinstance(content, list):
        return content
    return [_changed_part(change, part) if is_image_part(part) else part for part in content]


def map_messages(change: Change, value: Any) -> Any:
    """Change the images in a list of messages. Any other value is returned as it is."""
    if not isinstance(value, list):
        return value
    return [
        turn | {"content": map_parts(change, turn["content"])} if isinstance(turn, dict) and "content" in turn else turn
        for turn in value
    ]


def as_read(location: str, row: Row, columns: Collection[str], folder: Path) -> Row:
    """Turn a row's embedded images into files. A path stays text for `prepare`, and remembers its folder."""
    change = partial(_as_read, folder)
    try:
        return {
            name: map_column(change, value) if name in columns else map_messages(change, value)
            for name, value in row.items()
        }
    except ImageError as error:
        raise ImageError(f"{location}: {error}") from None


def undecoded(rows: Any, *, is_streamed: bool = False) -> tuple[Iterable[Row], set[str]]:
    """Keep `datasets` from decoding images, or fetching them. Also return the columns that hold them.

    A user's own stream or transform is left as it is, since its functions expect PIL images.
    """
    features = {name: repr(feature) for name, feature in (getattr(rows, "features", None) or {}).items()}
    columns = {name for name, feature in features.items() if re.match(r"(\w*List\()?Image\(", feature)}
    if not any(re.search(r"\b(Image|Video|Audio)\(", feature) for feature in features.values()):
        return rows, columns
    if is_streamed and hasattr(rows, "decode"):
        return rows.decode(False), columns
    is_plain = hasattr(rows, "format") and not rows.format["type"] and set(rows.format["columns"]) == features.keys()
    if is_plain:
        rows = rows.with_format(None).to_iterable_dataset().decode(False)
    return rows, columns


def _changed_part(change: Change, part: dict[str, Any]) -> dict[str, Any]:
    source = next((part[key] for key in SOURCE_KEYS if not is_empty(part.get(key))), None)
    if isinstance(source, dict) and "url" in source:
        source = source["url"]
    if source is None and part.get("base64"):
        source = f"data:;base64,{part['base64']}"
    return {"type": "image"} if source is None else {"type": "image", "image": change(source)}


def _as_read(folder: Path, value: Any) -> Any:
    if isinstance(value, dict) and not value.get("bytes") and isinstance(value.get("path"), str):
        return ImageFile.of(_as_read(folder, value["path"]))
    if isinstance(value, str) and not value.startswith("data:"):
        path = ImagePath(value)
        path.folder = folder
        return path
    is_image = isinstance(value, str | bytes | bytearray) or looks_like_an_image(value)
    return ImageFile.of(value) if is_image else value  # `prepare` may still replace a value that is no image

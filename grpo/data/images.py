"""Put a row's images into its prompt, as parts of its messages."""

from collections.abc import Collection, Iterator
from typing import Any

from grpo.data.messages import parts_of, text_of
from grpo.errors import ImageError
from grpo.images.files import ImageFile, files_in, is_pil_image
from grpo.readers.image_values import (
    IMAGE_COLUMNS,
    MEDIA_COLUMNS,
    OTHER_MEDIA_COLUMNS,
    holds_media,
    is_empty,
    is_image_part,
    looks_like_an_image,
    map_column,
    map_messages,
    map_parts,
)
from grpo.readers.tables import canonical
from grpo.types import Example, Messages, Rollout, Row

IMAGE_TAG = "<image>"  # marks an image's place in a user's text, as in the data of verl and LLaVA
EMPTY_PART = {"type": "image"}
NO_TOWER = "The model has no vision tower, so it cannot be shown an image. Take a vision-language model."


def with_images(location: str, row: Row, *, has_tower: bool) -> Row:
    """Return a prepared row with `ImageFile`s in its image columns, and in their places in its messages.

    For a model without a tower, an image column is like any other, which only rewards see.
    """
    try:
        if has_tower:
            return _with_images(row)
        if not isinstance(row["prompt"], str) and any(map(is_image_part, _all_parts(row["prompt"]))):
            raise ImageError(NO_TOWER)
    except ImageError as error:
        raise ImageError(f"{location}: {error}") from None
    return row


def images_of(row: Row) -> list[ImageFile]:
    """Return the images that a row's prompt shows. A prompt that is text has the model's own marker for each."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return _in_columns(row)
    return list(files_in(prompt)) if any(map(_has_parts, prompt)) else []


def images_of_rollout(rollout: Rollout, example: Example) -> list[ImageFile]:
    """Return the files of a scored rollout's images, which every rank has in the row or in the messages."""
    if not rollout.images:
        return []
    return [*images_of(example.with_prompt(rollout.prompt).row), *files_in(rollout.messages)]


def media_without_a_tower(row: Row, for_rewards: Collection[str]) -> str | None:
    """Describe a column of images, video or audio that is not said to be for the rewards alone, if there is one."""
    if row.keys().isdisjoint(MEDIA_COLUMNS):
        return None
    for column in MEDIA_COLUMNS:
        if column not in for_rewards and holds_media(row.get(column)):
            remedy = "Take a vision-language model. " if column in IMAGE_COLUMNS else ""
            return f"this model gets the prompt's text alone, and never the column '{column}'. {remedy}{_keep(column)}"
    return None


def image_left_behind(row: Row) -> str | None:
    """Describe an image column that the row's messages do not show, if there is one."""
    if set(_in_columns(row)) <= set(images_of(row)):
        return None
    column = "images" if row.get("images") else "image"
    return (
        f"its messages have images of their own, so the model is not shown the column '{column}'. To show it, mark its "
        f"place with a part {{type: image}}. {_keep(column)}"
    )


def missing_image(row: Row, for_rewards: Collection[str], *, is_first: bool) -> str | None:
    """Describe an image that a row without one seems meant to show. Only a source's first row is judged by its look."""
    has_column = not row.keys().isdisjoint(IMAGE_COLUMNS)
    if not (is_first or has_column) or images_of(row):
        return None
    for column, value in row.items():
        is_suspect = not has_column and column != "prompt" and canonical(str(column)) not in for_rewards
        if is_suspect and looks_like_an_image(value):
            remedy = f"To show it, set `columns: [image={column}]`."
            return f"the model is not shown the column '{column}'. {remedy} {_keep(column)}"
    asked = [] if isinstance(row["prompt"], str) else [turn for turn in row["prompt"] if turn["role"] == "user"]
    if any(IMAGE_TAG in text_of(turn) for turn in asked):
        return (
            f"its prompt has the tag {IMAGE_TAG}, and no column 'image' or 'images' holds an image for it. Give it "
            "one, or take the tag out."
        )
    return None


def _keep(column: str) -> str:
    return f"If it is only for the rewards, say so by giving it another name, as with `columns: [other={column}]`."


def as_image_parts(value: Any) -> list[dict[str, Any]] | None:
    """Return what a tool or an environment gave as parts of a message, or None if it holds no image."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(is_pil_image(item) or is_image_part(item) for item in items):
        return None
    return map_parts(checked_file, list(map(_as_part, items)))


def checked_file(value: Any) -> ImageFile:
    """Return the value as an image file, or raise if its size cannot be read."""
    file = ImageFile.of(value)
    _ = file.size
    return file


def _as_part(item: Any) -> dict[str, Any]:
    if is_pil_image(item) or is_image_part(item):
        return item if isinstance(item, dict) else {"type": "image", "image": item}
    is_text_part = isinstance(item, dict) and isinstance(item.get("text"), str)
    return {"type": "text", "text": item["text"] if is_text_part else str(item)}


def _with_images(row: Row) -> Row:
    for column in OTHER_MEDIA_COLUMNS:
        if not is_empty(row.get(column)):
            raise ImageError(
                f"The column '{column}' cannot be shown to the model, since {column.removesuffix('s')} is not "
                f"supported. To go on without it, rename it, as with `columns: [other={column}]`."
            )
    row = row | {name: _as_files(name, row[name]) for name in IMAGE_COLUMNS if name in row}
    keys = [key for key in ("prompt", "demonstration_prompt", "demonstration") if isinstance(row.get(key), list)]
    row |= {key: map_messages(ImageFile.of, row[key]) for key in keys}
    return row | {key: _placed(row[key], _in_columns(row)) for key in keys if key != "demonstration"}


def _as_files(column: str, value: Any) -> Any:
    try:
        return map_column(ImageFile.of, value)
    except ImageError as error:
        advice = f"If the column '{column}' is not for the model, rename it, as with `columns: [other={column}]`."
        raise ImageError(f"{error} {advice}") from None


def _in_columns(row: Row) -> list[ImageFile]:
    one, several = (list(files_in(row.get(name))) for name in IMAGE_COLUMNS)
    if one and several and one != several:
        raise ImageError("The columns 'image' and 'images' hold different images. Put all of them in 'images'.")
    return several or one


def _placed(messages: Messages, files: list[ImageFile]) -> Messages:
    """Put the columns' images in the places that the messages mark, or else at the start of the user's first turn."""
    own_images = len(list(files_in(messages)))
    has_places = EMPTY_PART in _all_parts(messages)
    if not has_places and len(files) in (0, own_images):  # `prepare` may have made the prompt from the column
        return messages
    if not has_places and not own_images:
        messages = _with_places(messages, len(files))
    places = list(_all_parts(messages)).count(EMPTY_PART)
    if places != len(files):
        raise ImageError(
            f"The prompt has {places} place(s) for an image, and the columns 'image' and 'images' hold {len(files)}. "
            "Give one image for each place."
        )
    remaining = iter(files)

    def filled(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [part | {"image": next(remaining)} if part == EMPTY_PART else part for part in content]

    return [turn | {"content": filled(turn["content"])} if _has_parts(turn) else turn for turn in messages]


def _with_places(messages: Messages, count: int) -> Messages:
    """Mark the images' places: at the user's `<image>` tags, or else at the start of the user's first turn."""
    placed = [_with_tags_as_places(turn) if turn["role"] == "user" else turn for turn in messages]
    roles = [turn["role"] for turn in placed]
    if "user" in roles and EMPTY_PART not in _all_parts(placed):
        first = roles.index("user")
        placed[first] = placed[first] | {"content": [EMPTY_PART] * count + parts_of(placed[first])}
    return placed


def _with_tags_as_places(message: dict[str, Any]) -> dict[str, Any]:
    parts = []
    for part in parts_of(message):
        for index, text in enumerate(part["text"].split(IMAGE_TAG)):
            if index > 0:
                parts.append(EMPTY_PART)
            if text:
                parts.append({"type": "text", "text": text})
    return message | {"content": parts} if EMPTY_PART in parts else message


def _has_parts(message: dict[str, Any]) -> bool:
    return isinstance(message.get("content"), list)


def _all_parts(messages: Messages) -> Iterator[dict[str, Any]]:
    return (part for message in filter(_has_parts, messages) for part in message["content"])

"""A task with images: rewards, tools and a callback. Tests name these as `file.py:name`."""

import json
from pathlib import Path

from PIL import Image

import grpo


def brightness(completion_ids, images):
    """It differs among completions, and fails unless it is given PIL images."""
    levels = [sum(image.getpixel((0, 0))[0] for image in own or ()) for own in images]
    return [(sum(ids) + level) % 7 / 7 for ids, level in zip(completion_ids, levels, strict=True)]


def look(side: int) -> list:
    """Look.

    Args:
        side: In pixels.
    """
    return [{"type": "text", "text": "see"}, {"type": "image", "image": Image.new("RGB", (side, 16), (6 * side, 9, 0))}]


def name() -> str:
    """Name."""
    return "a name"


class Screen:
    """It shows an image at the start, and another after the first turn."""

    def reset(self, n, **_):
        self.is_first = True
        return Image.new("L", (16, 16), 30 * n)

    def user_turn(self, messages):
        assert all(isinstance(part["image"], Image.Image) for part in messages[0]["content"] if "image" in part)
        is_first, self.is_first = self.is_first, False
        return {"role": "user", "content": look(24)} if is_first else None


class RecordRollouts(grpo.Callback):
    def on_start(self, info):
        self.folder = Path(info.config.output_dir)

    def on_step_end(self, result):
        groups = [
            [
                {
                    "n": group.example.row["n"],
                    "ids": own.completion_ids,
                    "reward": own.reward,
                    "images": len(own.images),
                }
                for own in group.rollouts
            ]
            for group in result.groups
        ]
        (self.folder / f"groups-{result.step}.json").write_text(json.dumps(groups))

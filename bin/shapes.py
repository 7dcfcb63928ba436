"""Draw pictures of red circles among blue squares, and write the rows that ask how many circles there are.

`shuffled.jsonl` has the rows of `test.jsonl` with their pictures dealt out anew. A model that reads the pictures scores
no better than chance there.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "How many red circles are there? Answer with a number."
MOST_CIRCLES, MOST_SQUARES = 5, 4
CELLS, CELL_PIXELS = 4, 64  # on each side. A cell holds at most one shape


def draw(circles: int, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white")
    canvas = ImageDraw.Draw(picture)
    for number, cell in enumerate(rng.sample(range(CELLS**2), circles + rng.randint(1, MOST_SQUARES))):
        size = rng.randint(CELL_PIXELS // 2, CELL_PIXELS * 3 // 4)
        left, top = (index * CELL_PIXELS + rng.randint(2, CELL_PIXELS - size - 2) for index in divmod(cell, CELLS))
        shape, colour = (canvas.ellipse, "red") if number < circles else (canvas.rectangle, "blue")
        shape((left, top, left + size, top + size), fill=colour)
    return picture


def make_rows(folder: Path, split: str, count: int, rng: random.Random) -> list[dict[str, Any]]:
    """Draw the pictures of one split, in which each answer is equally common."""
    (folder / split).mkdir(parents=True)
    rows = []
    for number in range(count):
        name, circles = f"{split}/{number}.png", 1 + number % MOST_CIRCLES
        draw(circles, rng).save(folder / name)
        rows.append({"question": QUESTION, "image": name, "answer": circles})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=400, help="pictures to train on")
    parser.add_argument("--test", type=int, default=200, help="pictures to hold out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Give a new folder.")
    rng = random.Random(args.seed)
    splits = {split: make_rows(args.folder, split, getattr(args, split), rng) for split in ("train", "test")}
    others = rng.sample(splits["test"], args.test)
    splits["shuffled"] = [row | {"image": other["image"]} for row, other in zip(splits["test"], others, strict=True)]
    for split, rows in splits.items():
        (args.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()

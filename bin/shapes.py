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
MOST_CIRCLES = 5
MOST_SQUARES = 4
CELLS = 4  # along each side of a picture. A cell holds at most one shape
CELL_PIXELS = 64


def draw(circles: int, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white")
    canvas = ImageDraw.Draw(picture)
    squares = rng.randint(1, MOST_SQUARES)
    cells = rng.sample(range(CELLS**2), circles + squares)
    for cell in cells[:circles]:
        canvas.ellipse(random_box(cell, rng), fill="red")
    for cell in cells[circles:]:
        canvas.rectangle(random_box(cell, rng), fill="blue")
    return picture


def random_box(cell: int, rng: random.Random) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of a square that lies inside this cell."""
    column, row = divmod(cell, CELLS)
    size = rng.randint(CELL_PIXELS // 2, CELL_PIXELS * 3 // 4)
    left = column * CELL_PIXELS + rng.randint(2, CELL_PIXELS - size - 2)
    top = row * CELL_PIXELS + rng.randint(2, CELL_PIXELS - size - 2)
    return left, top, left + size, top + size


def make_rows(folder: Path, split: str, count: int, rng: random.Random) -> list[dict[str, Any]]:
    """Draw the pictures of one split, in which each answer is equally common."""
    (folder / split).mkdir(parents=True)
    rows = []
    for number in range(count):
        name = f"{split}/{number}.png"
        circles = 1 + number % MOST_CIRCLES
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
    train = make_rows(args.folder, "train", args.train, rng)
    test = make_rows(args.folder, "test", args.test, rng)
    others = rng.sample(test, len(test))
    shuffled = [row | {"image": other["image"]} for row, other in zip(test, others, strict=True)]
    for split, rows in {"train": train, "test": test, "shuffled": shuffled}.items():
        (args.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()

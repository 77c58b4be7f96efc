"""`open-r1 scenes`: drawn counting scenes, for a first run that needs no dataset."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

QUESTION = "How many shapes are there in the image?"
SIDE = 256
MOST_SHAPES = 8  # more do not reliably fit without touching
_COLOURS = ("#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd", "#17becf", "#8c564b", "#e377c2")
_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight")
_RADII = (24, 32)
_GAP = 6
_SUPERSAMPLING = 2


@dataclass(frozen=True)
class Shape:
    x: float
    y: float
    radius: float
    corners: int  # 0 for a circle
    colour: str


def lay_out(count: int, rng: random.Random) -> list[Shape]:
    """`count` shapes that stay inside the picture and apart from each other."""
    shapes: list[Shape] = []
    while len(shapes) < count:
        radius = rng.uniform(*_RADII)
        x, y = (rng.uniform(radius + _GAP, SIDE - radius - _GAP) for _ in range(2))
        if all(math.dist((x, y), (other.x, other.y)) > radius + other.radius + _GAP for other in shapes):
            shapes.append(Shape(x, y, radius, rng.choice((0, 3, 4)), rng.choice(_COLOURS)))
        elif rng.random() < 0.002:  # a crowded start can leave no room, so begin again now and then
            shapes.clear()
    return shapes


def draw(shapes: Sequence[Shape]) -> Image.Image:
    image = Image.new("RGB", (SIDE * _SUPERSAMPLING,) * 2, "white")
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        x, y, radius = (value * _SUPERSAMPLING for value in (shape.x, shape.y, shape.radius))
        if shape.corners:
            pen.regular_polygon((x, y, radius), shape.corners, fill=shape.colour)
        else:
            pen.circle((x, y), radius, fill=shape.colour)
    return image.reduce(_SUPERSAMPLING)


def write_split(
    folder: Path, split: str, rows: int, counts: range, seed: int, thinking: bool = False, guesses: bool = False
) -> None:
    """Write `{split}.jsonl` and its images. Counts come equally often, so no constant answer does well.

    With `guesses`, the solutions are shuffled apart from the scenes, and say nothing about them.
    """
    rng = random.Random(f"{seed}/{split}")
    drawn = [counts[row % len(counts)] for row in range(rows)]
    rng.shuffle(drawn)
    solutions = rng.sample(drawn, rows) if guesses else drawn
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
        for row, (shapes, count) in enumerate(zip(drawn, solutions, strict=True)):
            image = f"images/{split}-{row:05d}.png"
            draw(lay_out(shapes, rng)).save(folder / image)
            record = {"image": image, "problem": QUESTION, "solution": str(count)}
            print(json.dumps(record | ({"thinking": f"I count {_WORDS[count - 1]}."} if thinking else {})), file=file)


@dataclass
class SceneFlags:
    """Draw counting scenes into train.jsonl and test.jsonl."""

    output_dir: Path = flag(REQUIRED, "Where the files and their images go.")
    train_rows: int = flag(800, "Scenes in train.jsonl.")
    test_rows: int = flag(200, "Scenes in test.jsonl.")
    max_shapes: int = flag(5, f"From 1 to {MOST_SHAPES}.")
    thinking: bool = flag(False, "Add a sentence of it to each row, for open-r1 sft.")
    guesses: bool = flag(False, "Shuffle the training solutions, so that SFT teaches only their form.")
    seed: int = flag(0, "The same seed draws the same scenes.")


def main(argv: Sequence[str]) -> str:
    flags = parse(SceneFlags, argv, "scenes")
    if not 1 <= flags.max_shapes <= MOST_SHAPES:
        raise UsageError(f"--max_shapes must be from 1 to {MOST_SHAPES}, not {flags.max_shapes}.")
    if min(flags.train_rows, flags.test_rows) < 1:
        raise UsageError("--train_rows and --test_rows must be at least 1.")
    counts = range(1, flags.max_shapes + 1)
    write_split(flags.output_dir, "train", flags.train_rows, counts, flags.seed, flags.thinking, flags.guesses)
    write_split(flags.output_dir, "test", flags.test_rows, counts, flags.seed, flags.thinking)
    return f"Wrote {flags.train_rows} training and {flags.test_rows} test scenes to {flags.output_dir}"

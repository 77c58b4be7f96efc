"""A task that cannot be read at the model's resolution, and the tool that makes it readable.

Each side of a large picture has a tiny digit, and a red disc lies beside one of them. The disc can be seen in the
whole picture, and the digits only through `look`. `python examples/look/task.py FOLDER [SEED]` draws the data.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any, Literal

from PIL import Image, ImageDraw, ImageFont

from open_r1.tools import ToolContext

QUESTION = "Which digit is beside the red disc?"
SIDE = 1024
SPOTS = {"left": (SIDE // 4, SIDE // 2), "right": (3 * SIDE // 4, SIDE // 2)}
DIGIT_HEIGHT = 12
PATCH = 10  # from a spot to the edge of its crop


def look(side: Literal["left", "right"], context: ToolContext) -> Image.Image:
    """Magnify a digit.

    Args:
        side: Where it is.
    """
    x, y = SPOTS[side]
    return context.images[0].crop((x - PATCH, y - PATCH, x + PATCH, y + PATCH))


def draw(digits: dict[str, int], marked: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, (x, y), radius = ImageDraw.Draw(image), SPOTS[marked], rng.uniform(0.14, 0.2) * SIDE
    pen.circle((x, y + rng.choice((-1, 1)) * (radius + 3 * PATCH)), radius, fill="red")
    for side, digit in digits.items():
        pen.text(SPOTS[side], str(digit), "black", ImageFont.load_default(DIGIT_HEIGHT), anchor="mm")
    return image


def cold_start(side: str, digit: int, crop: str) -> list[dict[str, Any]]:
    """A call for a side that is drawn at random, and the digit that it shows, whether or not that is the answer."""
    call = json.dumps({"name": "look", "arguments": {"side": side}})
    return [
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "name": "look", "content": [{"type": "image", "image": crop}]},
        {"role": "assistant", "content": str(digit)},
    ]


def write_split(folder: Path, split: str, rows: int, seed: int, with_traces: bool = False) -> None:
    rng = random.Random(f"{seed}/{split}/{with_traces}")
    # Each mark meets each side equally often, so that a few traces cannot teach where to look by chance.
    sides = [rng.sample([*SPOTS], 2) for _ in range(rows)]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
        for row in range(rows):
            digits, marked = dict(zip(SPOTS, rng.sample(range(10), len(SPOTS)), strict=True)), [*SPOTS][row % 2]
            image, name = draw(digits, marked, rng), f"images/{split}-{row:04d}"
            image.save(folder / f"{name}.png", compress_level=1)
            record: dict[str, Any] = {"image": f"{name}.png", "problem": QUESTION, "solution": str(digits[marked])}
            if with_traces:
                side = sides[row // 4 * 2 + row % 2][row // 2 % 2]
                look(side, ToolContext([image], {})).save(folder / f"{name}-crop.png")  # type: ignore[arg-type]
                record["completion"] = cold_start(side, digits[side], f"{name}-crop.png")
            print(json.dumps(record), file=file)


def main(folder: Path, seed: int = 0, train_rows: int = 200, test_rows: int = 100) -> None:
    write_split(folder / "cold_start", "train", train_rows, seed, with_traces=True)
    write_split(folder, "train", train_rows, seed)
    write_split(folder, "test", test_rows, seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))

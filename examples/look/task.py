"""A task that cannot be read at the model's resolution, and the environment that makes it readable.

Each side of a large picture has a tiny digit, and a red disc lies beside one of them. The disc can be seen in the
whole picture, and a digit only once the model has said "Look left." or "Look right."
`python examples/look/task.py FOLDER [SEED]` draws the data.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Which digit is beside the red disc?"
SIZE = 1024
SPOTS = {"left": (450, SIZE // 2), "right": (SIZE - 450, SIZE // 2)}
CALLS = {f"Look {side}.": side for side in SPOTS}
DIGIT_HEIGHT = 12
PATCH = 10  # from a spot to the edge of its crop


class Magnifier:
    """Answers a call with a crop of the original picture. Any other turn is the model's answer."""

    def reset(self, images: list[Image.Image]) -> None:
        self.image = images[0]

    def step(self, text: str) -> Image.Image | None:
        return crop(self.image, CALLS[text.strip()]) if text.strip() in CALLS else None


def crop(image: Image.Image, side: str) -> Image.Image:
    x, y = SPOTS[side]
    return image.crop((x - PATCH, y - PATCH, x + PATCH, y + PATCH))


def draw(digits: dict[str, int], marked: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), "black")
    pen, radius = ImageDraw.Draw(image), rng.uniform(0.14, 0.2) * SIZE
    pen.circle((radius if marked == "left" else SIZE - radius, SIZE / 2 + rng.uniform(-40, 40)), radius, fill="red")
    for side, digit in digits.items():
        pen.text(SPOTS[side], str(digit), "white", ImageFont.load_default(DIGIT_HEIGHT), anchor="mm")
    return image


def trace(side: str, digit: int, crop_file: str) -> list[dict[str, Any]]:
    """A call, and the digit that it shows, whether or not that is the answer."""
    return [
        {"role": "assistant", "content": f"Look {side}."},
        {"role": "user", "content": [{"type": "image", "image": crop_file}]},
        {"role": "assistant", "content": str(digit)},
    ]


def write_split(folder: Path, split: str, rows: int, seed: int, with_traces: bool = False) -> None:
    rng = random.Random(f"{seed}/{split}/{with_traces}")
    # In every four rows each mark meets each side once, so that a few traces cannot teach where to look by chance.
    sides = [rng.sample([*SPOTS], 2) for _ in range(rows + 1)]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
        for row in range(rows):
            digits, marked = dict(zip(SPOTS, rng.sample(range(10), len(SPOTS)), strict=True)), [*SPOTS][row % 2]
            image, name = draw(digits, marked, rng), f"images/{split}-{row:04d}"
            image.save(folder / f"{name}.png", compress_level=1)
            record: dict[str, Any] = {"image": f"{name}.png", "problem": QUESTION, "solution": str(digits[marked])}
            if with_traces:
                side = sides[row // 4 * 2 + row % 2][row // 2 % 2]
                crop(image, side).save(folder / f"{name}-crop.png")
                record["completion"] = trace(side, digits[side], f"{name}-crop.png")
            print(json.dumps(record), file=file)


def main(folder: Path, seed: int = 0, train_rows: int = 240, test_rows: int = 100) -> None:
    write_split(folder / "cold_start", "train", train_rows, seed, with_traces=True)
    write_split(folder / "task", "train", train_rows, seed)
    write_split(folder / "task", "test", test_rows, seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))

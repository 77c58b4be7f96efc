"""Draws the clocks: `python examples/clock/draw.py outputs/clock/data`."""

import json
import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 224


def at(turn: float, reach: float) -> tuple[float, float]:
    return SIDE / 2 * (1 + reach * math.sin(math.tau * turn)), SIDE / 2 * (1 - reach * math.cos(math.tau * turn))


def clock(minutes: int) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    pen.circle(at(0, 0), SIDE * 0.48, outline="black", width=3)
    for hour in range(1, 13):
        pen.text(at(hour / 12, 0.82), str(hour), fill="black", anchor="mm", font_size=20)
    pen.line([at(0, 0), at(minutes / 720, 0.42)], fill="black", width=7)
    pen.line([at(0, 0), at(minutes / 60, 0.7)], fill="black", width=3)
    return image


def main(folder: Path) -> None:
    times = random.Random(0).sample(range(720), 720)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, own_times in (("train", times[:620]), ("test", times[620:])):
        with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for minutes in own_times:
                clock(minutes).save(folder / f"images/{minutes}.png")
                row = {"image": f"images/{minutes}.png", "question": "What time does the clock show?"}
                answer = f"{minutes // 60 or 12}:{minutes % 60:02d}"
                print(json.dumps(row | {"answer": answer, "minutes": minutes}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Seeded rows and images."""

import json
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image

from open_r1.data.example import Example, Place

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="../shared/data is absent")

# One image, none, two and one again, all of different sizes.
MIXED_SIZES = [[(84, 56)], [], [(56, 112), (140, 60)], [(150, 90)]]
ONE_IMAGE_EACH = [[(84, 56)], [(56, 112)], [(112, 112)], [(150, 90)]]


def picture(size, seed=0):
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(question, image_count):
    parts = [{"type": "image"} for _ in range(image_count)] + [{"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def rows(sizes=MIXED_SIZES):
    """Rows with TRL's columns. A row's `solution` is its number."""
    return [
        {
            "prompt": chat(f"Row {row}" + "?" * row, len(row_sizes)),
            "images": [picture(size, seed=10 * row + i) for i, size in enumerate(row_sizes)],
            "solution": str(row),
        }
        for row, row_sizes in enumerate(sizes)
    ]


def example(row):
    return Example(Place(0, "rows", 0), "", row["solution"], row["prompt"], tuple(row["images"]), row)


def dataset(sizes=MIXED_SIZES):
    return Dataset.from_list(rows(sizes))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def read_jsonl(path):
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_r1v_file(folder, sizes, columns=lambda row: {}):
    """A JSONL file with R1-V's training columns and any others, and its images."""
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for row, row_sizes in enumerate(sizes):
        names = [f"{row}-{i}.png" for i in range(len(row_sizes))]
        for name, size in zip(names, row_sizes, strict=True):
            picture(size, seed=row).save(folder / name)
        image = names[0] if len(names) == 1 else names or None
        records.append(
            {"image": image, "problem": f"Row {row}?", "solution": f"<answer> {row} </answer>"} | columns(row)
        )
    return write_jsonl(folder / "train.jsonl", records)


def r1v_rows(sizes):
    """What `write_r1v_file` holds, with TRL's columns, for the template `{question}`."""
    return [
        {"prompt": chat(f"Row {row}?", len(own)), "images": [picture(size, seed=row) for size in own]}
        for row, own in enumerate(sizes)
    ]


def damage(image):
    """Wreck a PNG's pixels, but neither its header nor its ending."""
    whole = image.read_bytes()
    image.write_bytes(whole[:100] + bytes(len(whole) - 200) + whole[-100:])

"""Sums and differences as text-only rows: `python examples/arithmetic/write_rows.py FOLDER`."""

import itertools
import json
import random
import sys
from pathlib import Path

TEST_ROWS = 200


def main(folder: Path) -> None:
    rows = []
    for larger, smaller in itertools.product(range(10, 50), range(1, 10)):
        rows.append({"problem": f"What is {larger} + {smaller}?", "solution": larger + smaller})
        rows.append({"problem": f"What is {larger} - {smaller}?", "solution": larger - smaller})
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for split, own in (("test", rows[:TEST_ROWS]), ("train", rows[TEST_ROWS:])):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

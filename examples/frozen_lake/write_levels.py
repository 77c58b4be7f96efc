"""Levels for gymnasium's FrozenLake, whose seed changes no map: `python examples/frozen_lake/write_levels.py FOLDER`.

Each row has a map of its own, and no held-out map is among those for training.
"""

import itertools
import json
import sys
from pathlib import Path

from gymnasium.envs.toy_text.frozen_lake import generate_random_map

RULES = (
    "Walk the elf from where it stands to the gift. A move takes it one square, and a hole in the ice ends the game. "
    "Say briefly in <think> </think> tags where the elf, the gift and the holes are, and then choose."
)
SIZE = 4  # there are 3,828 maps of this size that can be won


def main(folder: Path, train_levels: int = 1500, test_levels: int = 100) -> None:
    maps: dict[tuple[str, ...], int] = {}
    seeds = itertools.count()
    while len(maps) < train_levels + test_levels:
        seed = next(seeds)
        maps.setdefault(tuple(generate_random_map(SIZE, p=0.7, seed=seed)), seed)
    rows = [
        {"prompt": [{"role": "user", "content": RULES}], "seed": seed, "environment_kwargs": {"desc": lines}}
        for lines, seed in maps.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for split, own in (("test", rows[:test_levels]), ("train", rows[test_levels:])):
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in own), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

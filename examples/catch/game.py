"""Catch: a game that is plain enough for a model of 256M parameters.

Four red balls fall in turn, each on the left or on the right, and only the screen says where. A miss ends the game,
so moves at random win one level in 16. `python examples/catch/game.py FOLDER [SEED]` writes a cold start.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

BALLS = 4
SIZE = 256
MOVES = ("Left.", "Right.")
REQUEST = "Catch the red ball. Left or right?"


class Catch:
    def reset(self, seed: int) -> tuple[list[Any], dict[str, Any]]:
        # Levels come in mirrored pairs. A batch that favoured one side would teach that move before it taught looking.
        self.rng, self.caught = random.Random(seed // 2), 0
        self.moves = MOVES[::-1] if seed % 2 else MOVES
        return self._next_ball(), {}

    def step(self, text: str) -> tuple[list[Any] | None, float, bool, bool, dict[str, Any]]:
        if text.strip() != self.side:
            return None, 0.0, True, False, {"success": False}
        self.caught += 1
        is_won = self.caught == BALLS
        return self._next_ball(), 1 / BALLS, is_won, False, {"success": is_won}

    def _next_ball(self) -> list[Any]:
        self.side = self.rng.choice(self.moves)
        return [draw(self.side, self.rng), REQUEST]


def draw(side: str, rng: random.Random) -> Image.Image:
    screen = Image.new("RGB", (SIZE, SIZE), "black")
    pen, radius = ImageDraw.Draw(screen), rng.uniform(0.14, 0.2) * SIZE
    x = radius + rng.uniform(0, 0.04) * SIZE
    pen.circle((x if side == MOVES[0] else SIZE - x, rng.uniform(0.4, 0.6) * SIZE), radius, fill="red")
    pen.rectangle((0.4 * SIZE, 0.92 * SIZE, 0.6 * SIZE, 0.96 * SIZE), fill="white")
    return screen


def write_cold_start(folder: Path, seed: int = 0, rows: int = 48) -> None:
    """Write traces whose moves are at random. They teach the form of a move, under a window of one screen."""
    rng = random.Random(f"cold start {seed}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.jsonl").open("w", encoding="utf-8") as file:
        for row in range(rows):
            # In every four rows each side meets each move once, so that none can teach the game by chance.
            draw(MOVES[row % 2], rng).save(folder / f"{row}.png")
            turns: list[dict[str, Any]] = []
            for move in rng.choices(MOVES, k=rng.randrange(BALLS)):
                turns += [{"role": "user", "content": REQUEST}, {"role": "assistant", "content": move}]
            screen = [{"type": "image", "image": f"{row}.png"}, {"type": "text", "text": REQUEST}]
            turns += [{"role": "user", "content": screen}, {"role": "assistant", "content": MOVES[row // 2 % 2]}]
            print(json.dumps({"problem": "", "completion": turns}), file=file)


if __name__ == "__main__":
    write_cold_start(Path(sys.argv[1]), *map(int, sys.argv[2:]))

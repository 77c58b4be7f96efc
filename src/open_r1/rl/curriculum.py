"""`--curriculum`: skip the rows whose groups will probably have no signal, as in GRESO (Zheng et al., 2025).

A group whose rewards are all equal teaches nothing, and a row that gave one usually gives another. So a row whose
last z groups had no signal is sampled with the chance

    max(exploration ^ z, MIN_CHANCE)

and otherwise gives its place to another row, drawn in proportion to that same chance.
"""

import math
import random
from collections.abc import Sequence

MIN_CHANCE = 0.02  # so that a row that was too hard is tried again


class Curriculum:
    def __init__(self, exploration: float) -> None:
        self._exploration = exploration
        self._streaks: dict[int, int] = {}  # by row: z

    def observe(self, row: int, rewards: Sequence[float]) -> None:
        has_signal = len({reward for reward in rewards if not math.isnan(reward)}) > 1
        self._streaks[row] = 0 if has_signal else self._streaks.get(row, 0) + 1

    def chance(self, row: int) -> float:
        return max(self._exploration ** self._streaks.get(row, 0), MIN_CHANCE)

    def choose(self, scheduled: Sequence[int], usable_rows: Sequence[int], rng: random.Random) -> list[int]:
        """Return `scheduled`, with other rows for those that are skipped. No row stands twice."""
        kept = [row if rng.random() < self.chance(row) else None for row in scheduled]
        taken = set(kept)

        def draw() -> int:
            # By rejection, which needs no table of every row's chance.
            while (row := rng.choice(usable_rows)) in taken or rng.random() >= self.chance(row):
                pass
            taken.add(row)
            return row

        return [draw() if row is None else row for row in kept]

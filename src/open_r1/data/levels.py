"""An environment's levels from seeds, in the place of a dataset: `seeds:FIRST-LAST`, or `seeds:auto` with splits."""

import re
from dataclasses import dataclass

from open_r1.data.splits import TRAIN, WHOLE, Split
from open_r1.data.tables import Row
from open_r1.utils.errors import UsageError

PREFIX = "seeds:"
DEFAULT_LEVELS = f"{PREFIX}auto"
_DEFAULT_SPLITS = {TRAIN: range(10_000), "test": range(1_000_000, 1_000_100)}
_MOST_SEEDS = 1_000_000  # each is checked as a row


@dataclass(frozen=True)
class Seeds:
    """A `Table` whose rows each hold a `seed`."""

    seeds: range

    @classmethod
    def named(cls, name: str, split: Split) -> "Seeds":
        splits = _DEFAULT_SPLITS if name == DEFAULT_LEVELS else {WHOLE: _range_in(name)}
        return cls(splits[split.choose(name, splits, lambda _: False)])

    @property
    def name(self) -> str:
        return f"{PREFIX}{self.seeds[0]}-{self.seeds[-1]}"

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Row:
        return {"seed": self.seeds[index]}


def _range_in(name: str) -> range:
    ends = re.fullmatch(rf"{PREFIX}(\d{{1,18}})-(\d{{1,18}})", name)
    if not (ends and 0 < len(seeds := range(int(ends[1]), int(ends[2]) + 1)) <= _MOST_SEEDS):
        raise UsageError(f"{name} must name from 1 to {_MOST_SEEDS:,} seeds by the first and the last: {PREFIX}0-999.")
    return seeds

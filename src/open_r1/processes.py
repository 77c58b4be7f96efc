"""Sharing work among the processes of one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Processes:
    """With more than one, `torch.distributed` must be initialised."""

    rank: int = 0
    count: int = 1

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, mine: Item) -> list[Item]:
        """What each process holds. Every one of them must call this."""
        if self.count == 1:
            return [mine]
        import torch.distributed

        gathered: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(gathered, mine)
        return gathered


ONE_PROCESS = Processes()

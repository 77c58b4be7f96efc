"""Sharing work among the processes of one launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from open_r1.errors import UsageError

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

    def on_first(self, action: Callable[[], object]) -> None:
        """Do something on the first process while the others wait, and raise its `UsageError` in all of them."""
        try:
            if self.rank == 0:
                action()
        except UsageError as error:
            self.gather(str(error))
            raise
        if message := self.gather("")[0]:
            raise UsageError(message)


ONE_PROCESS = Processes()

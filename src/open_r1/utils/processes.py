"""Sharing work among the processes of one launch."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from open_r1.utils.errors import UsageError

Item = TypeVar("Item")

# For what one process may meet and the others not. Of all other loggers, commands show only the first process's.
rank_logger = logging.getLogger("open_r1.rank")


@dataclass(frozen=True)
class Processes:
    """The processes of a launch. With more than one, `torch.distributed` must be initialised."""

    rank: int = 0
    count: int = 1
    seconds_waited: ClassVar[float] = 0.0  # by this process so far, in `gather`

    @classmethod
    def of(cls, args: Any) -> "Processes":
        """Return the processes that a trainer's arguments have found."""
        return cls(args.process_index, args.world_size)

    def block(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's consecutive part of a batch, as the data loader divides it."""
        size = len(items) // self.count
        return items[self.rank * size :][:size]

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.count]

    def gather(self, mine: Item) -> list[Item]:
        """Collect what each process holds. Every one of them must call this."""
        if self.count == 1:
            return [mine]
        import torch.distributed

        gathered: list[Any] = [None] * self.count
        if "nccl" in torch.distributed.get_backend():  # it would wait for our own kernels first
            torch.cuda.current_stream().synchronize()
        began = time.perf_counter()
        torch.distributed.all_gather_object(gathered, mine)
        Processes.seconds_waited += time.perf_counter() - began
        return gathered

    def scatter(self, items: Sequence[Item], source: int) -> Item:
        """Return this process's one of the `items` that `source` holds. Every process must call this."""
        import torch.distributed

        received: list[Any] = [None]
        torch.distributed.scatter_object_list(received, list(items) if self.rank == source else None, src=source)
        return received[0]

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

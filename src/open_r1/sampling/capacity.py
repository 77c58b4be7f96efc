"""How many completions decode at once, and how many pages their cache has. `open-r1 plan` asks the same functions."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from open_r1.sharing.layers.stack import LayerStack

# More would raise the rate little: by then a step's time is that of its products, and not of reading the weights.
MAX_SLOTS = {"cpu": 64, "gpu": 512}
# Of the free memory. The rest is for prefills, and on a CPU for other processes.
MEMORY_SHARE = {"cpu": 0.25, "gpu": 0.6}
BYTES_FOR_A_LOGIT = 20  # it in 16 bits and in fp32, its log-prob, its probability, and an entropy's terms
_EXPECTED_TOKENS = 512  # of a completion, for which each slot has room. Longer ones take what shorter ones leave


@dataclass(frozen=True)
class Capacity:
    slots: int
    pages: int  # with padding's
    page_size: int  # tokens

    def own_pages(self, prefix: int, tokens: int) -> int:
        """Count the pages that a suffix of so many tokens needs beside its prefix's full ones."""
        return -(-(prefix % self.page_size + tokens) // self.page_size)


@dataclass(frozen=True)
class Demand:
    """What a batch asks of the cache."""

    groups: Sequence[tuple[int, int, int]]  # for each prefix: its tokens, its completions, and their most tokens
    page_size: int
    token_bytes: int
    slot_bytes: int

    @classmethod
    def of(
        cls, groups: Sequence[tuple[int, int, int]], stack: LayerStack, vocabulary: int, itemsize: int, page_size: int
    ) -> "Demand":
        for_a_token, for_a_sequence = stack.cache_bytes(itemsize)
        # Recurrent states are also kept for the prefix, and for the start of a turn.
        return cls(groups, page_size, for_a_token, 3 * for_a_sequence + BYTES_FOR_A_LOGIT * vocabulary)

    def within(self, budget: float, most_slots: int, is_fixed: bool = False) -> Capacity:
        """The capacity that `budget` bytes give, and at least that of the longest completion alone.

        Unless the slots are `is_fixed`, they are halved until they fit. So a little more free memory changes nothing.
        """
        count = sum(completions for _, completions, _ in self.groups)
        slots = most_slots
        while not is_fixed and slots > 1 and self._expected_bytes(min(slots, count)) > budget:
            slots //= 2
        slots = min(slots, count)
        fitting = (budget - slots * self.slot_bytes) // max(self.page_size * self.token_bytes, 1)
        return Capacity(slots, int(min(max(fitting, self.most_pages(1)), self.most_pages(slots))), self.page_size)

    def bytes_of(self, capacity: Capacity) -> int:
        return capacity.slots * self.slot_bytes + capacity.pages * self.page_size * self.token_bytes

    def most_pages(self, slots: int) -> int:
        """Count the pages with which no completion ever waits for one."""
        own_pages = Capacity(slots, 0, self.page_size).own_pages
        shared = (math.ceil(prefix / self.page_size) for prefix, _, _ in self.groups)
        own = (own_pages(prefix, room) for prefix, count, room in self.groups for _ in range(min(count, slots)))
        return 1 + sum(heapq.nlargest(slots, shared)) + sum(heapq.nlargest(slots, own))

    def _expected_bytes(self, slots: int) -> float:
        tokens = sum(p + count * (min(room, _EXPECTED_TOKENS) + self.page_size) for p, count, room in self.groups)
        return slots * (self.slot_bytes + self.token_bytes * tokens / sum(count for _, count, _ in self.groups))


def memory_budget(device: torch.device) -> float:
    """The bytes that sampling may take now."""
    if device.type != "cuda":
        import psutil  # here, so that a GPU samples with only torch and transformers

        return MEMORY_SHARE["cpu"] * psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return MEMORY_SHARE["gpu"] * (torch.cuda.mem_get_info(device)[0] + cached)

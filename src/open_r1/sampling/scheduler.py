"""Which completions decode, and in which pages of the cache. Nothing here touches a tensor.

Completions start in order, as slots and pages come free. One that needs a page when none is left takes the pages of
the youngest, which waits and is computed again. So the oldest always advances.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from open_r1.sampling.capacity import Capacity
from open_r1.sampling.completions import Completion, Prefix, leave_cache

_WAVE = 1 / 8  # of the slots are free before further prompts start: a prefill stalls the others, however small it is


class PagePool:
    """Hands out the lowest free pages, so that a CPU touches no more memory than was ever live. Page 0 is padding's."""

    def __init__(self, count: int) -> None:
        self.touched = 1  # pages that have ever been in use
        self._count = count
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self._count - self.touched + len(self._returned)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        reused = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self.touched = self.touched, self.touched + count - len(reused)
        return [*reused, *range(first, self.touched)]

    def give_back(self, pages: Sequence[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)


@dataclass
class Arrivals:
    """What has just got its pages, which are still empty."""

    prefixes: list[Prefix] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)
    preempted: int = 0  # completions that have lost theirs instead


class Scheduler:
    def __init__(
        self,
        completions: Sequence[Completion],
        capacity: Capacity,
        never_preempts: bool = False,
        prompt_tokens_at_once: float = math.inf,
    ) -> None:
        """Start with an empty cache. If it `never_preempts`, a completion gets all the pages that it may need."""
        self._prompt_tokens_at_once = prompt_tokens_at_once
        self.pool = PagePool(capacity.pages)
        self.waiting = deque(completions)
        self.running: list[Completion] = []  # the oldest first. One that waits for a tool keeps its slot
        self._capacity, self._never_preempts = capacity, never_preempts
        self._unfinished = Counter(completion.prefix for completion in completions)
        self._resident: dict[Prefix, int] = {}  # the prefixes in the cache, and how many completions of each run
        leave_cache(completions)

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def schedule(self, ahead: int) -> Arrivals:
        """Give each running completion the pages for `ahead` more tokens, and start those that now fit."""
        preempted = 0
        for index, completion in enumerate(self.running):  # which shrinks from its end
            missing = self._own_pages(completion, ahead) - len(completion.pages)
            while missing > self.pool.free and index < len(self.running):
                if not self._evict_idle_prefix():
                    self._preempt_youngest()
                    preempted += 1
            if missing > 0 and index < len(self.running):
                completion.pages += self.pool.take(missing)
        return Arrivals(preempted=preempted) if preempted else self._admit(ahead)

    def finish(self, completion: Completion) -> None:
        if completion in self.running:
            self._stop(completion)
        else:  # its environment ended it while it was preempted
            self.waiting.remove(completion)
        self._unfinished[prefix := completion.prefix] -= 1
        if not self._unfinished[prefix] and prefix in self._resident:
            self._evict(prefix)

    def _admit(self, ahead: int) -> Arrivals:
        arrivals, slots, prompt_tokens = Arrivals(), self._capacity.slots, 0
        if not self.waiting or len(self.running) == slots:
            return arrivals
        takes_prompts = slots - len(self.running) >= min(slots * _WAVE, len(self.waiting))
        growing = sum(map(self._can_grow, self.running))  # a page is left for each, or a start would soon be undone
        while self.waiting and len(self.running) < slots:
            prefix, own = (completion := self.waiting[0]).prefix, self._own_pages(completion, ahead)
            shared = 0 if prefix in self._resident else math.ceil(prefix.length / self._capacity.page_size)
            while not self.running and shared + own > self.pool.free and self._evict_idle_prefix(but=prefix):
                pass
            if self.running and (shared + own + growing > self.pool.free or (shared and not takes_prompts)):
                break
            if prefix not in self._resident:
                prompt_tokens += len(prefix.prompt)
                if arrivals.prefixes and prompt_tokens > self._prompt_tokens_at_once:
                    break
                prefix.pages, self._resident[prefix] = self.pool.take(shared), 0
                arrivals.prefixes.append(prefix)
            completion.pages = self.pool.take(own)
            self._resident[prefix] += 1
            self.running.append(self.waiting.popleft())
            arrivals.completions.append(completion)
            growing += self._can_grow(completion)
        return arrivals

    def _own_pages(self, completion: Completion, ahead: int) -> int:
        tokens = completion.room if self._never_preempts else min(len(completion.tokens) + ahead, completion.room)
        return self._capacity.own_pages(completion.prefix.length, tokens)

    def _can_grow(self, completion: Completion) -> bool:
        return len(completion.pages) < self._own_pages(completion, completion.room)

    def _preempt_youngest(self) -> None:
        self.waiting.appendleft(self.running[-1])
        self._stop(self.running[-1])

    def _stop(self, completion: Completion) -> None:
        self.running.remove(completion)
        self._resident[completion.prefix] -= 1
        self.pool.give_back(completion.pages)
        completion.leave_cache()

    def _evict_idle_prefix(self, but: Prefix | None = None) -> bool:
        """Drop the latest prefix that no running completion reads, and say whether there was one."""
        idle = [prefix for prefix, readers in self._resident.items() if not readers and prefix is not but]
        if idle:
            self._evict(idle[-1])
        return bool(idle)

    def _evict(self, prefix: Prefix) -> None:
        del self._resident[prefix]
        self.pool.give_back(prefix.pages or [])
        prefix.pages, prefix.states = None, {}

"""The cache of a whole decoder: pages for its attention layers, and a state for each row in its recurrent ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from open_r1.sampling.capacity import Capacity
from open_r1.sampling.completions import Completion, Prefix, States
from open_r1.sampling.recording import unrecorded
from open_r1.sharing.layers import kv_cache
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.delta_net import GatedDeltaNet, StateCache
from open_r1.sharing.layers.interface import Steps
from open_r1.sharing.layers.kv_cache import PagedCache, PagedSteps, has_kernel
from open_r1.sharing.layers.paged_kernel import KERNEL_PAGE_SIZE
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.layers.tiles import Path
from open_r1.sharing.prefill import Prefill
from open_r1.sharing.transfers import index_on


def page_size_for(stack: LayerStack, dtype: torch.dtype, device: torch.device) -> int:
    uses_kernel = any(isinstance(kind, Attention) and has_kernel(kind, dtype, device) for kind in stack.by_kind())
    return KERNEL_PAGE_SIZE if uses_kernel else kv_cache.PAGE_SIZE


class DecoderCache:
    def __init__(
        self, stack: LayerStack, capacity: Capacity, rows: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`rows` is the most that a step has, padding included."""
        self.stack, self._page_size, self._device = stack, capacity.page_size, device
        # Each with the numbers of its layers
        self._paged: dict[PagedCache, list[int]] = {}
        self._recurrent: dict[StateCache, list[int]] = {}
        for kind, layers in stack.by_kind().items():
            if isinstance(kind, Attention):
                self._paged[PagedCache(kind, len(layers), capacity.pages, capacity.page_size, dtype, device)] = layers
            else:
                assert isinstance(kind, GatedDeltaNet)
                self._recurrent[StateCache(kind.shape, len(layers), rows, device)] = layers

    def clear_up_to(self, pages: int) -> None:
        for cache in self._paged:
            cache.clear_up_to(pages)

    def add_prefixes(self, prefixes: Sequence[Prefix], prefills: Sequence[Prefill]) -> None:
        own = sorted(set(self.stack.sources))
        states = [{i: self.stack.kinds[i].without_last_token(one.layers[i].detach()) for i in own} for one in prefills]
        self._write([(prefix.pages or [], prefix.length) for prefix in prefixes], states)
        for prefix, prefill, by_layer in zip(prefixes, prefills, states, strict=True):
            prefix.last_position, prefix.states = prefill.last_position, self._of_recurrent(by_layer)

    def fork(self, completions: Sequence[Completion]) -> None:
        """Start each completion at the end of its prefix, whose last page it gets a copy of if that is not full."""
        for completion in completions:
            last_position = completion.prefix.last_position
            assert last_position is not None
            completion.origin, completion.saved = last_position.flatten().tolist(), (0, completion.prefix.states)
        if partial := [one for one in completions if one.prefix.length % self._page_size]:
            sources = index_on(self._device, [(one.prefix.pages or [])[-1] for one in partial])
            targets = index_on(self._device, [one.pages[0] for one in partial])
            for cache in self._paged:
                cache.copy(sources, targets)

    def past(self, completion: Completion) -> Callable[[int], Tensor]:
        """Give the state after the tokens that are cached of a completion which has no row, by layer."""
        assert completion.saved is not None
        recurrent, end = completion.saved[1], completion.prefix.length + completion.cached
        readers = {cache: cache.reader(self._pages(completion), end) for cache in self._paged}
        paged = {i: (readers[cache], within) for cache, own in self._paged.items() for within, i in enumerate(own)}
        return lambda layer: recurrent[layer] if layer in recurrent else paged[layer][0](paged[layer][1])

    def extend(self, completions: Sequence[Completion], states: Sequence[Sequence[Tensor]]) -> None:
        """Take the states, by layer, that a pass over each completion's unread tokens has left."""
        by_layer = [dict(enumerate(layers)) for layers in states]
        self._write([(self._pages(one), one.prefix.length + len(one.tokens)) for one in completions], by_layer)
        for completion, own in zip(completions, by_layer, strict=True):
            completion.cached = len(completion.tokens)
            completion.saved = completion.cached, self._of_recurrent(own)

    def set_bookmark(self, completion: Completion, tokens: int, states: Sequence[Tensor]) -> None:
        """Save the recurrent states after so many tokens, at which the first segment of a pass ends or begins."""
        first_segments = self._of_recurrent({layer: state[:1] for layer, state in enumerate(states)})
        completion.bookmark = completion.saved if tokens == completion.cached else (tokens, first_segments)

    def pause(self, completion: Completion) -> None:
        """Free the row of a completion whose turn has ended.

        Steps may have read past that end. A recurrent state cannot give tokens back, so it then reads the turn again.
        """
        assert completion.row is not None and completion.saved is not None
        if completion.cached > len(completion.tokens):
            completion.cached = completion.saved[0] if self._recurrent else len(completion.tokens)
        else:
            completion.saved = completion.cached, self._read_row(completion.row)
        completion.row = None

    def seat(self, completions: Sequence[Completion]) -> list[Completion]:
        """Order the completions as a step's rows. Each keeps its row if it can, since its states would have to move."""
        staying = {one.row: one for one in completions if one.row is not None and one.row < len(completions)}
        vacant = (row for row in range(len(completions)) if row not in staying)
        for completion in [one for one in completions if one.row not in staying]:
            assert completion.saved is not None
            states = completion.saved[1] if completion.row is None else self._read_row(completion.row)
            completion.row = next(vacant)
            for cache, layers in self._recurrent.items():
                cache.write(completion.row, [states[layer] for layer in layers])
        return sorted(completions, key=lambda completion: completion.row or 0)

    def path(self, completion: Completion, rows: range, steps: int) -> Path:
        first = completion.prefix.length + completion.cached
        return Path(self._shared_pages(completion), completion.pages, rows, first, first + len(rows) + steps - 2)

    def plans(self, paths: Sequence[Path], rows: int, fixes_shapes: bool) -> list[list[Tensor]]:
        return [cache.plan(paths, rows, fixes_shapes) for cache in self._paged]

    def steps(self, plans: Sequence[Sequence[Tensor]], indexes: Tensor) -> "DecoderSteps":
        parts: list[Steps] = [PagedSteps(*pair, indexes, unrecorded) for pair in zip(self._paged, plans, strict=True)]
        parts += [cache.steps(len(indexes)) for cache in self._recurrent]
        of_parts = zip(parts, [*self._paged.values(), *self._recurrent.values()], strict=True)
        by_layer = {layer: (part, within) for part, layers in of_parts for within, layer in enumerate(layers)}
        return DecoderSteps(parts, [by_layer[source] for source in self.stack.sources])

    def _shared_pages(self, completion: Completion) -> list[int]:
        return (completion.prefix.pages or [])[: completion.prefix.length // self._page_size]

    def _pages(self, completion: Completion) -> list[int]:
        return self._shared_pages(completion) + completion.pages

    def _write(self, spans: Sequence[tuple[Sequence[int], int]], states: Sequence[States]) -> None:
        for cache, layers in self._paged.items():
            cache.write(spans, [[by_layer[layer] for layer in layers] for by_layer in states])

    def _of_recurrent(self, states: States) -> States:
        return {layer: states[layer][-1:].clone() for layers in self._recurrent.values() for layer in layers}

    def _read_row(self, row: int) -> States:
        by_kind = (zip(layers, cache.read(row), strict=True) for cache, layers in self._recurrent.items())
        return {layer: state for pairs in by_kind for layer, state in pairs}


class DecoderSteps:
    """`layers.interface.Steps`, over all of a decoder's layers. One that reuses keys writes the same ones again."""

    def __init__(self, parts: Sequence[Steps], by_layer: Sequence[tuple[Steps, int]]) -> None:
        self._parts, self._by_layer = parts, by_layer

    def advance(self) -> None:
        for part in self._parts:
            part.advance()

    def attend(self, layer: int, *inputs: Any) -> Tensor:
        part, within = self._by_layer[layer]
        return part.attend(within, *inputs)

    def commit(self) -> None:
        for part in self._parts:
            part.commit()

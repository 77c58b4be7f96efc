"""The cache of a whole decoder: one for each kind of layer that it has."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from open_r1.sharing.layers.stack import LayerStack


class DecoderCache:
    """`layers.interface.Cache`, over all of a decoder's layers."""

    def __init__(
        self,
        stack: LayerStack,
        prompts: Sequence[Sequence[Tensor]],
        group_size: int,
        max_tokens: int,
        for_tensor_cores: bool = False,
    ) -> None:
        """`prompts` has each prompt's `Prefill.layers`."""
        self.stack, by_kind = stack, stack.by_kind()
        self._caches = [
            kind.cache([[own[layer] for layer in layers] for own in prompts], group_size, max_tokens, for_tensor_cores)
            for kind, layers in by_kind.items()
        ]
        # For each layer, its cache and its number there. A layer that reuses keys writes the same ones again.
        layer_map = {layer: (i, j) for i, layers in enumerate(by_kind.values()) for j, layer in enumerate(layers)}
        self._layer_map = [layer_map[source] for source in stack.sources]
        self.can_go_back = all(cache.can_go_back for cache in self._caches)

    def make_room(self) -> bool:
        return True in [cache.make_room() for cache in self._caches]

    def reserve(self, tokens: int) -> bool:
        return True in [cache.reserve(tokens) for cache in self._caches]

    def keep(self, indexes: Sequence[int]) -> None:
        for cache in self._caches:
            cache.keep(indexes)

    def eager_steps(self) -> "DecoderSteps":
        return DecoderSteps([cache.eager_steps() for cache in self._caches], self._layer_map)

    def fixed_steps(self, lengths: Tensor, is_running: Tensor, heads: int) -> "DecoderSteps":
        return DecoderSteps([cache.fixed_steps(lengths, is_running, heads) for cache in self._caches], self._layer_map)

    def past(self, layer: int, index: int, length: int) -> Tensor:
        cache, within = self._layer_map[layer]
        return self._caches[cache].past(within, index, length)

    def extend(self, layer: int, index: int, length: int, state: Tensor) -> None:
        cache, within = self._layer_map[layer]
        self._caches[cache].extend(within, index, length, state)


class DecoderSteps:
    """`layers.interface.Steps`, over all of a decoder's layers."""

    def __init__(self, parts: Sequence[Any], layer_map: Sequence[tuple[int, int]]) -> None:
        self._parts, self._layer_map = parts, layer_map

    def advance(self) -> None:
        for part in self._parts:
            part.advance()

    def attend(self, layer: int, *inputs: Any) -> Tensor:
        part, within = self._layer_map[layer]
        return self._parts[part].attend(within, *inputs)

    def commit(self) -> None:
        for part in self._parts:
            part.commit()

    def follow_lengths(self) -> None:
        for part in self._parts:
            part.follow_lengths()

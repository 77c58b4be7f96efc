"""Keys and values in pages of one pool. A prompt's pages are there once, however many completions continue it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.paged_kernel import KERNEL_PAGE_SIZE, kernel_attention, kernel_works
from open_r1.sharing.layers.tiles import Path, padded, plan_tiles, power_of_two, tiled_attention
from open_r1.sharing.transfers import device_kind, to_device, without_autocast
from open_r1.sharing.varlen import KernelCase

PAGE_SIZE = 32  # tokens, where the kernel does not set it
# Reading so many bytes in vain takes as long as the further operations of merged tiles.
_SPARE_BYTES = {"cpu": 2e6, "gpu": 100e6}
_LEAST_TABLE_WIDTH = 4

# Wraps a function whose shapes change from step to step, so that a CPU's recording calls it anew.
Unrecorded = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def has_kernel(kind: Attention, dtype: torch.dtype, device: torch.device) -> bool:
    stacked = kind.heads // kind.key_heads
    return kernel_works(KernelCase(device, dtype, kind.head_size, stacked, has_window=kind.window is not None))


class PagedCache:
    """The pages of all the attention layers of one kind. A page has the same number in each."""

    def __init__(
        self, kind: Attention, layers: int, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.kind, self.page_size, self._device = kind, page_size, device
        self.uses_kernel = page_size == KERNEL_PAGE_SIZE and has_kernel(kind, dtype, device)
        # Keys, then values. Apart for each layer, since a GPU's allocator can then reuse what training has freed.
        shape = (2, pages, kind.key_heads, page_size, kind.head_size)
        self.pools = [torch.empty(shape, dtype=dtype, device=device) for _ in range(layers)]
        self._cleared = 0

    def clear_up_to(self, pages: int) -> None:
        """Zero the pages that are in use for the first time. A masked key's weight is 0, and 0 × NaN is NaN."""
        if pages > self._cleared:
            pages = pages if self._device.type == "cpu" else self.pools[0].size(1)
            for pool in self.pools:
                pool[:, self._cleared : pages].zero_()
            self._cleared = pages

    def write(self, spans: Sequence[tuple[Sequence[int], int]], states: Sequence[Sequence[Tensor]]) -> None:
        """Write each span's states, by layer. A span is a path's pages, and the index at which its states end."""
        lengths = [layers[0].size(2) for layers in states]
        where = [self._locate(pages, end - count, end) for (pages, end), count in zip(spans, lengths, strict=True)]
        page, offset = to_device(torch.cat(where, dim=1), self._device)
        for pool, of_layer in zip(self.pools, zip(*states, strict=True), strict=True):
            pool[:, page, :, offset] = torch.cat(of_layer, dim=2).permute(2, 0, 1, 3).to(pool.dtype)

    def reader(self, pages: Sequence[int], end: int) -> Callable[[int], Tensor]:
        """Give the state of a path up to `end`, by layer. Under a window it has only what the next token sees."""
        start = max(end + 1 - self.kind.window, 0) if self.kind.window else 0
        page, offset = to_device(self._locate(pages, start, end), self._device)
        return lambda layer: self.pools[layer][:, page, :, offset].permute(1, 2, 0, 3)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self.pools:
            pool.index_copy_(1, targets, pool.index_select(1, sources))

    def plan(self, paths: Sequence[Path], rows: int, fixes_shapes: bool) -> list[Tensor]:
        """Lay a step out on the host: each row's pages, and then the plain form's tiles."""
        width = max((len(path.shared) + len(path.own) for path in paths), default=1)
        width = max(power_of_two(width), _LEAST_TABLE_WIDTH) if fixes_shapes else width
        table = [padded([*path.shared, *path.own], width) for path in paths for _ in path.rows]
        plan = [torch.tensor(table + [[0] * width] * (rows - len(table)), dtype=torch.int32)]
        if self.uses_kernel:
            return plan
        spare = _SPARE_BYTES[device_kind(self._device.type)] * self.pools[0].size(1)
        return plan + plan_tiles(
            paths, rows, self.page_size, self.kind.window, spare / self.pools[0].nbytes, fixes_shapes
        )

    def _locate(self, pages: Sequence[int], start: int, end: int) -> Tensor:
        """The page and the offset of each token of a path from `start` to `end`."""
        indexes = torch.arange(start, end)
        return torch.stack([torch.tensor(pages, dtype=torch.long)[indexes // self.page_size], indexes % self.page_size])


class PagedSteps:
    """`interface.Steps` on a `PagedCache`."""

    def __init__(self, cache: PagedCache, plan: Sequence[Tensor], indexes: Tensor, unrecorded: Unrecorded) -> None:
        """`plan` is the cache's, and `indexes` say where each row is on its path. Both are updated in place."""
        self._cache, self._plan, self._indexes, self._unrecorded = cache, plan, indexes, unrecorded
        self._each_head = torch.arange(cache.kind.key_heads, device=indexes.device).unsqueeze(1) * cache.page_size

    def advance(self) -> None:
        self._written = self._unrecorded(self._lay_out)()

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, *unused: Any
    ) -> Tensor:
        """Add the rows' tokens, and attend. Inputs are (1, heads, rows, head size)."""
        pool, size = self._cache.pools[layer], query.size(3)
        keys, values = pool.view(2, -1, size)
        keys[self._written], values[self._written] = key[0].to(pool.dtype), value[0].to(pool.dtype)
        with without_autocast(pool.device):
            output = self._unrecorded(self._read)(pool, query[0].transpose(0, 1).to(pool.dtype), scale or size**-0.5)
        return output.unsqueeze(0).to(value.dtype)

    def commit(self) -> None:
        """Free the step's buffers, which the next graph can then use too."""
        del self._attention

    def _lay_out(self) -> Tensor:
        """Prepare the step's attention, and return where its keys go: (key heads, rows), among a pool's tokens."""
        cache, kind, indexes, (table, *tiles) = self._cache, self._cache.kind, self._indexes, self._plan
        if cache.uses_kernel:
            self._attention = kernel_attention(table, indexes, kind.window)
        else:
            self._attention = tiled_attention(tiles, indexes, cache.pools[0], kind.heads, kind.window)
        page = table.gather(1, (indexes // cache.page_size).unsqueeze(1)).squeeze(1)
        return torch.add(indexes % cache.page_size, page, alpha=kind.key_heads * cache.page_size) + self._each_head

    def _read(self, pool: Tensor, query: Tensor, scale: float) -> Tensor:
        return self._attention(pool, query, scale)

"""Attention over pages in plain torch: the twin of the GPU's kernel, and the way for a CPU, fp32 and older GPUs.

A tile is some rows of a step and a run of pages that they all read: a group and its prompt's pages, or a completion
and its own. Tiles of one shape are one batched product. A long path takes several tiles, so that no path is padded to
the longest, and a row's tiles are merged by their log-sum-exp. Where little would be padded or read twice, each row is
one tile, which takes fewer operations.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_HIDDEN = -1e30  # finite, so that a tile in which a row sees nothing gets no weight, and no NaN
_TILE_COST = 0.5  # in pages: what one more tile costs beside its keys


class Path(NamedTuple):
    """A completion's pages, in order, and its rows in a step: its newest token, and then any that are drafted."""

    shared: Sequence[int]
    own: Sequence[int]
    rows: range
    first: int  # the index on the path of its first row's token
    last: int  # the furthest that a row gets before the step is laid out again


class _Reading(NamedTuple):
    rows: Sequence[int]
    pages: Sequence[int]
    start: int  # the number on the path of the first page


def plan_tiles(
    paths: Sequence[Path], rows: int, page_size: int, window: int | None, spare_pages: float, fixes_shapes: bool
) -> list[Tensor]:
    """Lay a step out on the host. Rows beyond the paths' are padding.

    Each row is one tile, unless that reads `spare_pages` more than are live. With `fixes_shapes`, every size is a
    power of two, so that few graphs serve all steps.
    """
    size = power_of_two if fixes_shapes else int
    bounds = [(max(p.first + 1 - window, 0) // page_size if window else 0, p.last // page_size + 1) for p in paths]
    own: list[_Reading] = []
    groups: dict[int, _Reading] = {}  # by the first of their shared pages
    for path, (low, high) in zip(paths, bounds, strict=True):
        shared = len(path.shared)
        own.append(_Reading(path.rows, path.own[max(low - shared, 0) : high - shared], max(low, shared)))
        if low < shared:
            others = groups.get(path.shared[0], _Reading((), (), low))
            start = min(low, others.start)
            groups[path.shared[0]] = _Reading([*others.rows, *path.rows], path.shared[start:], start)

    width = size(max((high - low for low, high in bounds), default=1))
    if not paths or rows * width <= spare_pages + sum(len(one.pages) for one in (*own, *groups.values())):
        whole = [
            _Reading([row], [*path.shared, *path.own][low:high], low)
            for path, (low, high) in zip(paths, bounds, strict=True)
            for row in path.rows
        ]
        return _tiles(whole, rows, 1, width, page_size)

    plan: list[Tensor] = []
    parts: list[list[int]] = [[] for _ in range(rows)]  # of each row, among all tiles' rows
    for readings in filter(None, (own, list(groups.values()))):
        width, height = _best_width(readings), size(max(len(one.rows) for one in readings))
        cut = [
            _Reading(one.rows, one.pages[at : at + width], one.start + at)
            for one in readings
            for at in range(0, len(one.pages), width)
        ]
        for first, tile in zip(itertools.count(sum(earlier.numel() for earlier in plan[::3]), height), cut):
            for part, row in enumerate(tile.rows, first):
                parts[row].append(part)
        plan += _tiles(cut, size(len(cut)), height, width, page_size)
    most = size(max(map(len, parts)))
    return [*plan, torch.tensor([padded(own_parts or [0], most, -1) for own_parts in parts])]


def _best_width(readings: Sequence[_Reading]) -> int:
    lengths = [len(one.pages) for one in readings]
    widths = (1 << exponent for exponent in range(max(lengths).bit_length() + 1))
    return min(widths, key=lambda width: sum(-(-length // width) for length in lengths) * (width + _TILE_COST))


def _tiles(tiles: Sequence[_Reading], count: int, height: int, width: int, page_size: int) -> list[Tensor]:
    """The tiles' rows, their pages, and where on the path they start and end."""
    tiles = [*tiles, *[_Reading((), (), 0)] * (count - len(tiles))]
    return [
        torch.tensor([padded(tile.rows, height) for tile in tiles]),
        torch.tensor([padded(tile.pages, width) for tile in tiles]),
        torch.tensor([(tile.start * page_size, (tile.start + len(tile.pages)) * page_size) for tile in tiles]),
    ]


def padded(values: Sequence[int], length: int, padding: int = 0) -> list[int]:
    return [*values, *[padding] * (length - len(values))]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Tiles:
    """Tiles of one shape, in one step. What all layers share is worked out once, and they take turns in one buffer."""

    def __init__(self, plan: Sequence[Tensor], indexes: Tensor, pool: Tensor, stacked: int, window: int | None) -> None:
        """The `stacked` heads that share a key head are rows of one product."""
        (rows, pages, spans), (_, in_pool, key_heads, page_size, size) = plan, pool.shape
        each_head, self.shape = (
            torch.arange(key_heads, device=pool.device).unsqueeze(1),
            (len(rows), key_heads, -1, stacked),
        )
        self.queries = torch.add(each_head, rows.unsqueeze(1), alpha=key_heads).flatten()
        keys = torch.add(each_head, pages.unsqueeze(1), alpha=key_heads).flatten()
        self._blocks = torch.cat([keys, keys + in_pool * key_heads])
        self._gathered = pool.new_empty(len(self._blocks), page_size * size)
        keys, self._values = self._gathered.view(2, len(rows) * key_heads, -1, size)
        self._keys, self._query_shape = keys.mT, (len(keys), -1, size)

        tokens = spans[:, :1, None] + torch.arange(pages.size(1) * page_size, device=pool.device)
        newest = indexes[rows].unsqueeze(2)
        is_seen = (tokens <= newest) & (tokens < spans[:, 1:, None])  # (tiles, rows, tokens)
        mask = torch.where(is_seen & (tokens > newest - window) if window else is_seen, 0.0, _HIDDEN)
        mask = mask[:, None, :, None].expand(-1, key_heads, -1, stacked if rows.size(1) > 1 else 1, -1)
        self._mask = mask.flatten(2, 3).flatten(0, 1)

    def attend(self, pool: Tensor, query: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, the scores and their softmax. Scores are fp32: Qwen's are too large for 16 bits."""
        torch.index_select(pool.view(-1, self._gathered.size(1)), 0, self._blocks, out=self._gathered)
        scores = torch.baddbmm(self._mask, query.reshape(self._query_shape).float(), self._keys.float(), alpha=scale)
        weights = scores.softmax(-1)
        return torch.bmm(weights.type_as(pool), self._values), scores, weights


def tiled_attention(
    plan: Sequence[Tensor], indexes: Tensor, like: Tensor, heads: int, window: int | None
) -> Callable[[Tensor, Tensor, float], Tensor]:
    """Give the attention of one step, whose rows' tokens have these `indexes` on their paths.

    It takes a layer's pool, which is `like` this one, (rows, heads, head size) queries and the scale.
    """
    stacked, size = heads // like.size(2), like.size(4)
    batches = [_Tiles(plan[at : at + 3], indexes, like, stacked, window) for at in range(0, len(plan) - 2, 3)]
    if len(plan) == 3:
        return lambda pool, query, scale: batches[0].attend(pool, query, scale)[0].view_as(query)
    parts, is_no_part = plan[-1].clamp(min=0).flatten(), (plan[-1] < 0).unsqueeze(2)

    def attend(pool: Tensor, query: Tensor, scale: float) -> Tensor:
        by_key_head, outputs, log_sums = query.reshape(-1, stacked * size), [], []
        for tiles in batches:
            output, scores, weights = tiles.attend(pool, by_key_head.index_select(0, tiles.queries), scale)
            outputs.append(output.view(*tiles.shape, size).transpose(1, 2).reshape(-1, heads, size))
            log_sum = scores.amax(dim=-1) - weights.amax(dim=-1).log()
            log_sums.append(log_sum.view(tiles.shape).transpose(1, 2).reshape(-1, heads))
        output = torch.cat(outputs).index_select(0, parts).view(len(query), -1, heads, size)
        log_sum = torch.cat(log_sums).index_select(0, parts).view(len(query), -1, heads)
        shares = log_sum.masked_fill_(is_no_part, -torch.inf).softmax(dim=1)
        return (output * shares.unsqueeze(3)).sum(dim=1).to(pool.dtype)

    return attend

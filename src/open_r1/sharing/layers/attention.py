"""Softmax attention: over all earlier tokens or a sliding window, and with images that see themselves both ways.

Its state is (2, key heads, tokens, head size): keys, then values. Under a window, only of the last tokens.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from open_r1.sharing.layers.interface import OverTree, StateAfter, Tree
from open_r1.sharing.plan import Kernel, Plan
from open_r1.sharing.transfers import to_device


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_size: int
    window: int | None = None  # a token sees itself and the `window` − 1 tokens before it on its path
    two_way_images: bool = False  # an image's token also sees all the later tokens of that image

    def over(self, tree: Tree, kernel: Kernel, device: torch.device) -> OverTree:
        kept = [self._seen(length + 1) - 1 for length in tree.past_lengths]
        plans, indexes = self._plans(tree, kept)
        plans = [plan.to(device) for plan in plans]
        if len(plans) > 1:
            back = to_device(torch.cat(indexes).argsort(), device)
            indexes = [to_device(part, device) for part in indexes]

        def run(
            pasts: Sequence[Tensor], query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
        ) -> tuple[Tensor, StateAfter]:
            keys, values = key, value
            if pasts:
                recent = [past[:, :, past.size(2) - count :] for past, count in zip(pasts, kept, strict=True)]
                keys, values = torch.cat([torch.cat([key, value]), *recent], dim=2).split(1)

            def state_after(span: slice) -> Tensor:
                recent = (
                    span if tree.keeps_all_keys else slice(span.stop - self._seen(span.stop - span.start), span.stop)
                )
                return torch.cat([key[:, :, recent], value[:, :, recent]])

            if len(plans) == 1:
                return kernel(plans[0], query, keys, values, scale, dropout), state_after
            outputs = [
                kernel(plan, query.index_select(2, part), keys, values, scale, dropout)
                for plan, part in zip(plans, indexes, strict=True)
            ]
            return torch.cat(outputs, dim=1).index_select(1, back), state_after

        return run

    def _seen(self, tokens: int) -> int:
        """Count how many of a run's tokens its last one sees."""
        return min(tokens, self.window or tokens)

    def _plans(self, tree: Tree, kept: Sequence[int]) -> tuple[list[Plan], list[Tensor]]:
        """A causal plan, then one for any two-way images, and the indexes of each one's queries."""
        is_two_way = tree.is_image & self.two_way_images
        if self._seen(longest := tree.plan.max_lengths[1]) == longest and not is_two_way.any():
            return [tree.plan], []
        runs: dict[bool, list[tuple[int, Tensor]]] = {False: [], True: []}  # each its queries' count, and its keys
        for path, marks in zip(tree.paths(kept), is_two_way.split(tree.plan.query_lengths), strict=True):
            start = len(path) - len(marks)
            for is_image, run in itertools.groupby(marks.tolist()):
                count = len(list(run))
                runs[is_image].append((count, path[start + 1 - self._seen(start + 1) : start + count]))
                start += count
        plans, indexes = [], []
        for is_image, segments in runs.items():
            if segments:
                counts, keys = map(list, zip(*segments, strict=True))
                window = self.window if self._seen(longest := max(map(len, keys))) < longest else None
                plans.append(Plan(counts, list(map(len, keys)), torch.cat(keys), not is_image, window=window))
                indexes.append((is_two_way == is_image).nonzero()[:, 0])
        return plans, indexes

    def without_last_token(self, state: Tensor) -> Tensor:
        return state[:, :, :-1]

    def cache_bytes(self, itemsize: int) -> tuple[int, int]:
        return 2 * self.key_heads * self.head_size * itemsize, 0

    def flops(self, tokens: int, earlier: int) -> int:
        def pairs(count: int) -> int:
            seen = self._seen(count)
            return seen * (seen + 1) // 2 + (count - seen) * seen

        return 4 * self.heads * self.head_size * (pairs(earlier + tokens) - pairs(earlier))

"""The gated delta net (Yang et al., 2024), which is three in four of Qwen3.5's layers.

A short causal convolution makes each token's query, key and value. Each head then keeps a matrix S:

    S <- exp(g) S;    S <- S + k (β (v − kᵀS))ᵀ;    output = qᵀS

So a branch needs only S where it forks, and the convolution's last inputs. The tree is cut at its forks into runs,
and all the runs at one depth go through the kernel together, each from the S of the run before it. Nothing is
updated in place, so the gradient flows from every branch into that S.

Its state is (segments, size), in fp32: after each segment of the span, S and then those last inputs, flattened.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from open_r1.sharing.layers.delta_kernels import DeltaInputs, DeltaShape, delta_rule
from open_r1.sharing.layers.interface import OverTree, StateAfter, Tree
from open_r1.sharing.plan import Kernel
from open_r1.sharing.transfers import index_on, to_device, without_autocast

_NOTHING = -1  # the index before a path's first token
_EPSILON = 1e-6  # under the square root that normalizes queries and keys


@dataclass(frozen=True)
class GatedDeltaNet:
    shape: DeltaShape

    def over(self, tree: Tree, kernel: Kernel, device: torch.device) -> OverTree:
        shape, reach = self.shape, self.shape.kernel_size - 1
        paths = tree.paths([reach] * len(tree.past_lengths))
        convolution, recurrence = _Convolution(tree, paths, reach, device), _Recurrence(tree, paths, reach, device)
        ends = list(itertools.accumulate(tree.plan.query_lengths))

        def run(pasts: Sequence[Tensor], inputs: DeltaInputs) -> tuple[Tensor, StateAfter]:
            blank = inputs.gates.new_zeros(1, shape.state_size)
            matrices, tails = shape.unflatten(
                torch.cat([*(past[-1:] if len(past) else blank for past in pasts), blank])
            )
            with without_autocast(device):
                mixed, in_context = convolution(inputs, tails)
                output, finals = recurrence(shape, mixed, inputs.gates, matrices)

            def state_after(span: slice) -> Tensor:
                states = []
                for segment in range(ends.index(span.start) + 1 if span.start else 0, ends.index(span.stop) + 1):
                    end = ends[segment] + reach * (segment + 1)
                    parts = finals[ends[segment] - 1], in_context[end - reach : end].float()
                    states.append(torch.cat([part.flatten() for part in parts]))
                return torch.stack(states)

            return output, state_after

        return run

    def without_last_token(self, state: Tensor) -> Tensor:
        return state[:-1]  # that token is a segment of its own

    def cache_bytes(self, itemsize: int) -> tuple[int, int]:
        return 0, 4 * self.shape.state_size

    def flops(self, tokens: int, earlier: int) -> int:
        """S is read for the key, updated, and read for the query."""
        return 2 * tokens * (3 * self.shape.matrix_size + self.shape.kernel_size * self.shape.channels)


class _Convolution:
    """The causal convolution, with each segment after the `reach` inputs that precede it on its path."""

    def __init__(self, tree: Tree, paths: Sequence[Tensor], reach: int, device: torch.device) -> None:
        counts, zero = tree.plan.query_lengths, len(tree.is_image) + reach * len(tree.past_lengths)
        extended = [pad(path, (reach, 0), value=zero)[-reach - n :] for path, n in zip(paths, counts, strict=True)]
        segments = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        self._in_context = to_device(torch.cat(extended), device)
        self._outputs = to_device(torch.arange(len(segments)) + reach * segments, device)

    def __call__(self, inputs: DeltaInputs, tails: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the inputs in that layout. `tails` has each past's last inputs, and then zeros."""
        rows = torch.cat([inputs.projected, tails.flatten(0, 1).to(inputs.projected.dtype)])
        rows, taps = rows.index_select(0, self._in_context), inputs.convolution.T.float().contiguous()
        count = len(rows) - len(taps) + 1
        total = rows[:count] * taps[0]
        for shift in range(1, len(taps)):
            total = torch.addcmul(total, rows[shift : shift + count], taps[shift])
        return silu(total.index_select(0, self._outputs).to(rows.dtype)), rows


class _Recurrence:
    """The delta rule, one depth of the tree at a time."""

    def __init__(self, tree: Tree, paths: Sequence[Tensor], reach: int, device: torch.device) -> None:
        counts, tokens = tree.plan.query_lengths, len(tree.is_image)
        ends = list(itertools.accumulate(counts))
        parents = {
            end - count: int(path[-count - 1]) if len(path) > count else _NOTHING
            for end, count, path in zip(ends, counts, paths, strict=True)
        }
        cuts = sorted({0, *ends, *(parent + 1 for parent in parents.values() if 0 <= parent < tokens)})
        # The indexes after which S is given: the last of each past, and nothing. Each run's last is added below.
        self._given = [*(tokens + reach * (past + 1) - 1 for past in range(len(tree.past_lengths))), _NOTHING]
        depths = dict.fromkeys(self._given, 1) | {_NOTHING: 0}  # of the runs that follow
        by_depth: dict[int, list[tuple[range, int]]] = {}
        for start, end in itertools.pairwise(cuts):
            parent = parents.get(start, start - 1)
            by_depth.setdefault(depths[parent], []).append((range(start, end), parent))
            depths[end - 1] = depths[parent] + 1
        self._levels = [sorted(runs, key=lambda run: len(run[0])) for _, runs in sorted(by_depth.items())]
        order = [index for runs in self._levels for run, _ in runs for index in run]
        self._order, self._back = index_on(device, order), to_device(torch.tensor(order).argsort(), device)

    def __call__(
        self, shape: DeltaShape, mixed: Tensor, gates: Tensor, matrices: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The outputs, and S after the last index of each run."""
        finals, outputs = dict(zip(self._given, matrices, strict=True)), []
        sizes = [sum(len(run) for run, _ in runs) for runs in self._levels]
        by_level = (values.index_select(0, self._order).split(sizes) for values in (mixed, gates))
        for runs, *inputs in zip(self._levels, *by_level, strict=True):
            initial = torch.stack([finals[parent] for _, parent in runs])
            output, final = delta_rule(shape, [len(run) for run, _ in runs], inputs[0], inputs[1], initial)
            finals.update(zip((run[-1] for run, _ in runs), final, strict=True))
            outputs.append(output)
        return torch.cat(outputs).index_select(0, self._back), finals


class StateCache:
    """The delta nets' states, for each row of a step."""

    def __init__(self, shape: DeltaShape, layers: int, rows: int, device: torch.device) -> None:
        self._shape = shape
        parts = shape.unflatten(torch.empty(shape.state_size))
        self._matrices, self._tails = (torch.zeros(layers, rows, *part.shape, device=device) for part in parts)

    def read(self, row: int) -> Tensor:
        """A copy of the row's states, as (layers, 1, size)."""
        return torch.cat([part[:, row].flatten(1) for part in (self._matrices, self._tails)], dim=1).unsqueeze(1)

    def write(self, row: int, states: Sequence[Tensor]) -> None:
        """Give the row a state in each layer. Before a path's first token, those are empty."""
        newest = torch.stack([state[-1] if len(state) else state.new_zeros(state.size(1)) for state in states])
        self._matrices[:, row], self._tails[:, row] = self._shape.unflatten(newest)

    def steps(self, rows: int) -> "StateSteps":
        return StateSteps(self._shape, self._matrices[:, :rows], self._tails[:, :rows])


class StateSteps:
    """One token of the delta rule. Layers only read their states, and `commit` updates all of them at once."""

    def __init__(self, shape: DeltaShape, matrices: Tensor, tails: Tensor) -> None:
        self._shape, self._matrices, self._tails = shape, matrices, tails

    def advance(self) -> None:
        self._updates: list[tuple[Tensor, ...]] = []

    def attend(self, layer: int, inputs: DeltaInputs) -> Tensor:
        with without_autocast(inputs.gates.device):
            window = torch.cat([self._tails[layer], inputs.projected.float().unsqueeze(1)], dim=1)
            pairs, values = self._shape.heads(silu((window * inputs.convolution.T).sum(dim=1)))
            pairs = pairs.transpose(1, 2)  # (completions, heads, the query and the key, key size)
            pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + _EPSILON).rsqrt()
            (query, key), (decay, beta) = pairs.unbind(2), inputs.gates.unsqueeze(3).unbind(1)
            decay = decay.exp()
            for_query, for_key = ((pairs @ self._matrices[layer]) * decay.unsqueeze(3)).unbind(2)
            correction = (values - for_key) * beta
            output = torch.addcmul(for_query, (query * key).sum(dim=-1, keepdim=True), correction)
        self._updates.append((window[:, 1:], decay, key, correction))
        return (output * self._shape.key_size**-0.5).to(inputs.projected.dtype)

    def commit(self) -> None:
        tails, decay, key, correction = (torch.stack(parts) for parts in zip(*self._updates, strict=True))
        self._updates = []
        self._tails.copy_(tails)
        self._matrices.mul_(decay.unsqueeze(4)).addcmul_(key.unsqueeze(4), correction.unsqueeze(3))

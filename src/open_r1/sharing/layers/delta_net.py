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

    def cache(
        self, prompts: Sequence[Sequence[Tensor]], group_size: int, max_tokens: int, for_tensor_cores: bool
    ) -> "StateCache":
        return StateCache(self.shape, prompts, group_size)

    def cache_bytes(self, prompt: int, completion: int, key_bytes: int, value_bytes: int) -> tuple[int, int]:
        return 2 * 4 * self.shape.state_size, 4 * self.shape.state_size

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
    """The delta nets' states of a batch. A state cannot give a token back, so each turn's first is kept too."""

    can_go_back = False

    def __init__(self, shape: DeltaShape, prompts: Sequence[Sequence[Tensor]], group_size: int) -> None:
        self._shape = shape
        newest = torch.stack([torch.stack([state[-1] for state in layers]) for layers in prompts], dim=1)
        # (layers, completions, …)
        self._matrices, self._tails = (part.repeat_interleave(group_size, dim=1) for part in shape.unflatten(newest))
        self._turn_starts = [[(0, state) for state in layers] for layers in prompts for _ in range(group_size)]

    def make_room(self) -> bool:
        return False

    def reserve(self, tokens: int) -> bool:
        return False

    def keep(self, indexes: Sequence[int]) -> None:
        index = index_on(self._matrices.device, indexes)
        self._matrices, self._tails = self._matrices.index_select(1, index), self._tails.index_select(1, index)
        self._turn_starts = [self._turn_starts[kept] for kept in indexes]

    def eager_steps(self) -> "StateSteps":
        return StateSteps(self._shape, self._matrices, self._tails, None)

    def fixed_steps(self, lengths: Tensor, is_running: Tensor, heads: int) -> "StateSteps":
        return StateSteps(self._shape, self._matrices, self._tails, is_running)

    def past(self, layer: int, index: int, length: int) -> Tensor:
        start, state = self._turn_starts[index][layer]
        if length == start:
            return state
        return torch.cat([self._matrices[layer, index].flatten(), self._tails[layer, index].flatten()]).unsqueeze(0)

    def extend(self, layer: int, index: int, length: int, state: Tensor) -> None:
        self._matrices[layer, index], self._tails[layer, index] = self._shape.unflatten(state[-1])
        self._turn_starts[index][layer] = length, state


class StateSteps:
    """One token of the delta rule. Layers only read their states, and `commit` updates all of them at once."""

    def __init__(self, shape: DeltaShape, matrices: Tensor, tails: Tensor, is_running: Tensor | None) -> None:
        """A completion that is not running keeps its state."""
        self._shape, self._matrices, self._tails, self._is_running = shape, matrices, tails, is_running

    def follow_lengths(self) -> None:
        """No length is read."""

    def advance(self) -> None:
        self._updates: list[tuple[Tensor, ...]] = []
        self._moves = None if self._is_running is None else self._is_running.view(-1, 1, 1).clone()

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
        if (moves := self._moves) is not None:
            tails, decay, correction = tails.where(moves, self._tails), decay.where(moves, 1), correction * moves
        self._tails.copy_(tails)
        self._matrices.mul_(decay.unsqueeze(4)).addcmul_(key.unsqueeze(4), correction.unsqueeze(3))

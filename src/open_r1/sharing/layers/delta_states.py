"""The gated delta nets' states while decoding: one for each completion, whatever its length."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from open_r1.sharing.layers.delta_kernels import DeltaInputs, DeltaShape
from open_r1.sharing.transfers import index_on, without_autocast

_EPSILON = 1e-6  # under the square root that normalizes queries and keys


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

"""What a kind of layer provides, so that a prompt is computed once for all of its completions.

Only the part of a layer that mixes tokens matters. The model's own code runs up to that part and hands its inputs
over: queries, keys and values for attention, and `DeltaInputs` for a gated delta net. Everything else in a layer
treats each token by itself, and runs on a packed sequence unchanged.

A state is one tensor: all that later tokens need of earlier ones, in one layer. Only its kind reads it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from open_r1.sharing.plan import Kernel, Plan


@dataclass(frozen=True)
class Tree:
    """A packed sequence as a layer sees it, on the host.

    Each of the plan's segments lists its path: the indexes of all the tokens that lead up to it, and then its own.
    A path may start in a past, which was computed earlier and has left a state. Pasts have the indexes after the
    sequence's own, in turn.
    """

    plan: Plan
    is_image: Tensor  # (tokens,)
    past_lengths: Sequence[int] = ()
    keeps_all_keys: bool = False  # in the states that it leaves, and not only those that a sliding window still sees

    def paths(self, kept: Sequence[int]) -> list[Tensor]:
        """Each segment's path, if only so many last tokens of each past are appended. The others' indexes are void."""
        indexes, end = [torch.arange(len(self.is_image))], len(self.is_image)
        for length, count in zip(self.past_lengths, kept, strict=True):
            end += count
            indexes.append(torch.arange(end - length, end))
        return list(self.plan.gather(torch.cat(indexes), 0).split(self.plan.key_lengths))


# Gives the state that a span of the sequence leaves. The span is a run of whole segments along one path.
StateAfter = Callable[[slice], Tensor]
# (the pasts' states, the layer's inputs…) -> the layer's output, and what it leaves
OverTree = Callable[..., tuple[Tensor, StateAfter]]


class Steps(Protocol):
    """Decodes one token for each row of a step, in all the layers of one kind. It can be recorded."""

    # (layer, its inputs…) -> its output for the newest tokens. Layers are counted within the kind.
    @property
    def attend(self) -> Callable[..., Tensor]: ...

    def advance(self) -> None:
        """Prepare for the next token."""

    def commit(self) -> None:
        """Finish the step. Until then, it can be started again."""


class LayerKind(Protocol):
    """A kind of layer, such as attention. Equal kinds are laid out once for a pass, and share a cache."""

    def over(self, tree: Tree, kernel: Kernel, device: torch.device) -> OverTree:
        """Lay the tree out on the device, and give the function that runs a layer over it."""

    def without_last_token(self, state: Tensor) -> Tensor:
        """A prompt's state as its suffixes need it, since each opens with the prompt's last token."""

    def cache_bytes(self, itemsize: int) -> tuple[int, int]:
        """What a layer's cache holds for each token, in pages, and for each sequence, as a recurrent state."""

    def flops(self, tokens: int, earlier: int) -> int:
        """Count the FLOPs of mixing so many tokens that follow `earlier` ones, in a forward pass."""

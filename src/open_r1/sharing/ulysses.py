"""Sequence parallelism, as in DeepSpeed-Ulysses: a group of ranks computes one packed sequence together.

Tokens are scattered in turn, so every rank gets an even part of the prompts and of the completions. Only attention
needs other tokens than its own, and around it the ranks trade:

    all heads of my tokens -> my heads of all tokens -> attention -> all heads of my tokens

Each sequence belongs to one rank, which alone has a loss for it. The others' parts of its gradient reach them
backwards through the exchanges, and the backend's reduction adds the parts up. So a step is the same as without
sequence parallelism.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.modeling.families import Family, TowerInputs, token_kinds
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.mlp import lean_mlps
from open_r1.sharing.packing import Attend, PackedSequence, attending
from open_r1.sharing.tower import embedded, join_pieces, tower_features
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import UsageError

Item = TypeVar("Item")


def check_ulysses_size(size: int, config: PreTrainedConfig, processes: int) -> None:
    if size > 1 and LayerStack.of(config).has_delta_nets:
        raise UsageError(
            f"--ulysses_size cannot be honoured: {config.model_type} has gated delta nets, whose state runs from "
            "token to token. Leave it out, and bound the memory with --max_tokens_per_pass."
        )
    heads = config.get_text_config().num_attention_heads
    if size < 1 or heads % size or processes % size:
        common = math.gcd(heads, processes)
        works = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        by_heads = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise UsageError(
            f"--ulysses_size {size} must divide both the model's {heads} attention heads (as {by_heads} do) and the "
            f"{processes} process(es). Here, use one of {works}."
        )


class SequenceParallelGroup:
    """Consecutive ranks that compute a packed sequence together. Every one of them must make the same calls."""

    def __init__(self, size: int, timeout_seconds: float) -> None:
        self.size, self.rank, timeout = size, dist.get_rank() % size, timedelta(seconds=timeout_seconds)
        self._for_tensors, _ = dist.new_subgroups(size, timeout=timeout)
        # NCCL would stage objects on the GPU.
        self._for_objects, _ = dist.new_subgroups(size, timeout=timeout, backend="gloo")

    def gather(self, mine: Item) -> list[Item]:
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, mine, self._for_objects)
        return gathered

    def scatter(self, items: Sequence[Item] | None, owner: int) -> Item:
        """Send one of the owner's items to each rank."""
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, list(items) if items else None, group=self._for_objects, group_src=owner)
        return mine[0]

    def exchange(self, parts: Tensor) -> Tensor:
        """Send part i to rank i. Part i of the result came from that rank."""
        return _Exchange.apply(parts, self._for_tensors)

    def mine(self, by_token: Tensor) -> Tensor:
        """This rank's part of (..., tokens). The parts are padded to one length."""
        return pad(by_token, (0, -by_token.size(-1) % self.size))[..., self.rank :: self.size]


class _Exchange(torch.autograd.Function):
    """A differentiable all-to-all. torch's own are private or deprecated."""

    @staticmethod
    def forward(context: Any, parts: Tensor, group: Any) -> Tensor:
        context.group, received = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None


def in_order(parts: Tensor, tokens: int) -> Tensor:
    """Interleave (ranks, a rank's tokens, ...) into (tokens, ...)."""
    return parts.transpose(0, 1).flatten(0, 1)[:tokens]


def attending_together(sp_group: SequenceParallelGroup, attend: Attend, tokens: int) -> Attend:
    """Wrap `attend` in the exchanges, so that it sees the whole sequence with this rank's heads."""

    def together(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if (copies := math.lcm(key.size(1), sp_group.size) // key.size(1)) > 1:  # every rank needs whole key heads
            key, value = (heads.repeat_interleave(copies, dim=1) for heads in (key, value))
        # One exchange for all three. Each is (ranks, my tokens, a rank's heads, head size).
        by_rank = [heads[0].unflatten(0, (sp_group.size, -1)).transpose(1, 2) for heads in (query, key, value)]
        whole = in_order(sp_group.exchange(torch.cat(by_rank, dim=2)), tokens).transpose(0, 1).unsqueeze(0)
        output = attend(layer, *whole.split([part.size(2) for part in by_rank], dim=1), *options)[0]
        scattered = (
            pad(output, (0, 0, 0, 0, 0, -tokens % sp_group.size)).unflatten(0, (-1, sp_group.size)).transpose(0, 1)
        )
        return sp_group.exchange(scattered).transpose(0, 1).flatten(1, 2).unsqueeze(0)

    return together


@dataclass(frozen=True)
class Share:
    """A packed sequence as one rank gets it: all of its tokens, and a run of its images' pieces."""

    packed: PackedSequence
    is_spare: bool = False  # no piece was left for this rank, and it repeats one: sharded weights need the call


def shares_of(packed: PackedSequence, family: Family, size: int) -> list[Share]:
    if not packed.pieces:
        return [Share(packed)] * size
    costs = [_cost(piece) for piece in packed.pieces]
    middles = [end - cost / 2 for end, cost in zip(itertools.accumulate(costs), costs, strict=True)]
    ranks = [int(middle * size / sum(costs)) for middle in middles]
    runs = [[piece for piece, owner in zip(packed.pieces, ranks, strict=True) if owner == rank] for rank in range(size)]
    spare = [min(packed.pieces, key=_cost)]
    return [Share(replace(packed, pieces=[join_pieces(run or spare, family)]), is_spare=not run) for run in runs]


def _cost(piece: TowerInputs) -> int:
    return sum(values.numel() for values in piece.values() if isinstance(values, Tensor))


def run_share(
    model: PreTrainedModel, sp_group: SequenceParallelGroup, share: Share, attend: Attend, **options: Any
) -> Any:
    """Run the tower and the decoder on this rank's share, and return the output for its tokens."""
    packed, features = share.packed, share.packed.features
    if packed.pieces:
        local = tower_features(model, packed.pieces[0])[:, : 0 if share.is_spare else None]
        counts = sp_group.gather(local.size(1))
        local = pad(local, (0, 0, 0, max(counts) - local.size(1)))
        everyones = sp_group.exchange(local.expand(sp_group.size, *local.shape))
        features = torch.cat([part[:, :count] for part, count in zip(everyones, counts, strict=True)], dim=1)
    # Any text token can pad. The sequence's last is one, whereas token 0 might be a placeholder.
    token_ids = sp_group.mine(pad(packed.token_ids, (0, -len(packed) % sp_group.size), value=int(packed.token_ids[-1])))
    if (features := packed.by_token(features)) is not None:
        indexes = token_kinds(model.config, packed.token_ids).nonzero()[:, 0]
        mine = (indexes % sp_group.size == sp_group.rank).nonzero()[:, 0]
        features = features.index_select(1, to_device(mine, features.device))
    inputs = embedded(model, token_ids, features)
    attend = attending_together(sp_group, attend, len(packed))
    with lean_mlps(model.get_decoder()), attending(model, attend, sp_group.mine(packed.positions)) as arguments:
        return model.get_decoder()(**arguments, **inputs, **options)

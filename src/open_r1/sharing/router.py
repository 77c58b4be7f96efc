"""A mixture of experts' load-balancing loss, on a packed sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from open_r1.modeling.prompt import Group, hashable
from open_r1.sharing.packing import prefix_tree
from open_r1.sharing.transfers import to_device


def routing_by_token(router_logits: Sequence[Tensor], config: PreTrainedConfig) -> Tensor:
    """Average over the layers each expert's probability, and whether it was chosen: (tokens, 2, experts)."""
    probabilities = torch.stack(list(router_logits)).float().softmax(dim=-1)
    chosen = probabilities.topk(config.get_text_config().num_experts_per_tok).indices
    is_chosen = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    return torch.stack([probabilities.mean(dim=0), is_chosen.mean(dim=0)], dim=1)


def routing_by_completion(routing: Tensor, groups: Sequence[Group]) -> Tensor:
    """Sum `routing_by_token` over each completion and its prompt: (completions, 2 × experts).

    A token thus counts as many times as it stands in the unshared batch, so sharing does not change the loss.
    """
    sums, start = [], 0
    for group in groups:
        distinct = group.distinct().completions
        prefix, tree = routing[start : (start := start + len(group.prompt) - 1)].sum(dim=0), prefix_tree(distinct)
        indexes = to_device(start + torch.cat([suffix.indexes for suffix in tree]), routing.device)
        parts = routing.index_select(0, indexes).split([len(suffix.indexes) for suffix in tree])
        totals = {completion: prefix + part.sum(dim=0) for completion, part in zip(distinct, parts, strict=True)}
        sums += [totals[hashable(completion)] for completion in group.completions]
        start += sum(suffix.added for suffix in tree)
    return torch.stack(sums).flatten(1)


def group_balancing_loss(by_group: Sequence[Tensor]) -> Tensor:
    """The mean, over completions, of their group's loss (Fedus et al., 2022), from its `routing_by_completion`.

    loss = experts × Σ_expert (its mean probability) × (the share of tokens that chose it)
    """
    losses = []
    for routing in by_group:
        mass, load = routing.sum(dim=0).chunk(2)
        tokens = mass.sum().detach()  # each token's probabilities add up to 1
        losses.append(len(routing) * len(mass) * (mass * load).sum() / tokens**2)
    return torch.stack(losses).sum() / sum(map(len, by_group))

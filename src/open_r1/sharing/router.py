"""A mixture of experts' load-balancing loss, on a packed row."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from open_r1.modeling.prompt import Group
from open_r1.sharing.transfers import index_on


def routing_by_token(router_logits: Sequence[Tensor], config: PreTrainedConfig) -> Tensor:
    """(tokens, 2, experts): each expert's probability, and whether it was chosen, as means over the layers."""
    probabilities = torch.stack(list(router_logits)).float().softmax(dim=-1)
    chosen = probabilities.topk(config.get_text_config().num_experts_per_tok).indices
    is_chosen = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    return torch.stack([probabilities.mean(dim=0), is_chosen.mean(dim=0)], dim=1)


def balancing_loss(routing: Tensor, groups: Sequence[Group]) -> Tensor:
    """The mean, over completions, of their group's loss.

    A token weighs as many times as it stands in the unshared batch, so sharing does not change the loss: a prompt's
    once for each completion, and that of equal completions once for each of them.
    """
    losses, start = [], 0
    for group in groups:
        copies = [len(group.completions)] * (len(group.prompt) - 1)
        copies += [count for completion, count in Counter(map(tuple, group.completions)).items() for _ in completion]
        weights = index_on(routing.device, copies).to(routing.dtype).view(-1, 1, 1) / sum(copies)
        mass, load = (routing[start : start + len(copies)] * weights).sum(dim=0)
        losses.append(len(group.completions) * len(mass) * (mass * load).sum())
        start += len(copies)
    return torch.stack(losses).sum() / sum(len(group.completions) for group in groups)

"""A mixture of experts' load-balancing loss, on a packed row."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from open_r1.modeling.prompt import Group


def balancing_loss(router_logits: Sequence[Tensor], groups: Sequence[Group], experts_for_a_token: int) -> Tensor:
    """The mean, over completions, of their group's loss. `router_logits` is (row's tokens, experts) for each layer.

    A token weighs as many times as it stands in the unshared batch, so sharing does not change the loss: a prompt's
    once for each completion, and that of equal completions once for each of them.
    """
    probabilities = torch.stack(list(router_logits)).float().softmax(dim=-1)
    is_chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(experts_for_a_token).indices, 1.0)
    by_token = torch.stack([probabilities.mean(dim=0), is_chosen.mean(dim=0)])  # (2, tokens, experts)
    losses, start = [], 0
    for group in groups:
        copies = [len(group.completions)] * (len(group.prompt) - 1)
        copies += [count for completion, count in Counter(map(tuple, group.completions)).items() for _ in completion]
        weights = by_token.new_tensor(copies).unsqueeze(1) / sum(copies)
        mass, load = (by_token[:, start : start + len(copies)] * weights).sum(dim=1)
        losses.append(len(group.completions) * len(mass) * (mass * load).sum())
        start += len(copies)
    return torch.stack(losses).sum() / sum(len(group.completions) for group in groups)

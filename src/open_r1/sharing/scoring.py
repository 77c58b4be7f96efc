"""Scoring groups of completions: the one entry for the policy, the old policy and the reference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group
from open_r1.sharing.attention import hidden_states
from open_r1.sharing.head import HeadSettings, token_scores
from open_r1.sharing.packing import pack
from open_r1.sharing.path import SharedPath, run_in_forward
from open_r1.sharing.unshared import unshared_states


class Scores(NamedTuple):
    log_probs: Tensor  # (completions, longest completion), 0 after a completion's end
    entropies: Tensor  # the same shape
    router_loss: Tensor  # a mixture of experts' load-balancing loss, if asked for; otherwise 0
    kept_log_mass: Tensor  # as `log_probs`: the log of the probability that is left after `HeadSettings.suppressed`


def score(
    wrapped: nn.Module, groups: Sequence[Group], path: SharedPath | None, head: HeadSettings, router_loss: bool = False
) -> Scores:
    """Score every completion in one call of a model that went through `prepare_model`."""
    completions = [completion for group in groups for completion in group.completions]
    lengths = [len(completion) for completion in completions]

    def computation(model: PreTrainedModel) -> Scores:
        if path is None:
            states, losses = zip(*(unshared_states(model, group, router_loss) for group in groups), strict=True)
            hidden, loss = torch.cat(states), torch.stack(losses).mean()
        else:
            hidden = _shared_states(model, groups, path)[: sum(lengths)]  # a filler's state is last
            loss = hidden.new_zeros(())
        log_probs, entropies, kept = (
            pad_sequence(list(flat.split(lengths)), batch_first=True)
            for flat in token_scores(model, hidden, completions, head)
        )
        return Scores(log_probs, entropies, loss, kept)

    return run_in_forward(wrapped, computation)


def _shared_states(model: PreTrainedModel, groups: Sequence[Group], path: SharedPath) -> Tensor:
    row = pack(model, path.family, path.with_filler(groups))
    hidden = hidden_states(model, lambda layer, *arguments: path.kernel(row.plan, *arguments), **row.inputs)
    return hidden[0].index_select(0, row.branch_index)

"""Scoring groups of completions: the one entry for the policy, the old policy and the reference."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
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

    def detached(self) -> "Scores":
        return Scores(*(part.detach() for part in self))


def score(
    wrapped: nn.Module,
    groups: Sequence[Group],
    path: SharedPath | None,
    head: HeadSettings,
    router_loss: bool = False,
    prefilled: Mapping[Prompt, Sequence[Tensor]] | None = None,
) -> Scores:
    """Score every completion in one call of a model that went through `prepare_model`.

    On the shared path, equal completions of a prompt are computed once, and a prompt whose `Prefill.layers` are in
    `prefilled` is not computed again.
    """
    computed = groups if path is None else [group.distinct() for group in groups]
    completions = [completion for group in computed for completion in group.completions]
    lengths = [len(completion) for completion in completions]

    def computation(model: PreTrainedModel) -> Scores:
        if path is None:
            states, losses = zip(*(unshared_states(model, group, router_loss) for group in groups), strict=True)
            hidden, loss = torch.cat(states), torch.stack(losses).mean()
        else:
            hidden = _shared_states(model, computed, path, prefilled or {})[: sum(lengths)]  # a filler's state is last
            loss = hidden.new_zeros(())
        rows = slice(None) if path is None else _places_among_distinct(groups)
        log_probs, entropies, kept = (
            pad_sequence(list(flat.split(lengths)), batch_first=True)[rows]
            for flat in token_scores(model, hidden, completions, head)
        )
        return Scores(log_probs, entropies, loss, kept)

    return run_in_forward(wrapped, computation)


def _shared_states(
    model: PreTrainedModel, groups: Sequence[Group], path: SharedPath, prefilled: Mapping[Prompt, Sequence[Tensor]]
) -> Tensor:
    row = pack(model, path.family, path.with_filler(groups), prefilled)
    appended = [prefilled[group.prompt] for group in groups if group.prompt in prefilled]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if appended:
            trunks = [layers[layer][:, :, :-1] for layers in appended]
            key, value = torch.cat([torch.cat([key, value]), *trunks], dim=2).split(1)
        return path.kernel(row.plan, query, key, value, *options)

    return hidden_states(model, attend, **row.inputs)[0].index_select(0, row.branch_index)


def _places_among_distinct(groups: Sequence[Group]) -> list[int]:
    places: dict[tuple[int, ...], int] = {}
    keys = [(index, *completion) for index, group in enumerate(groups) for completion in group.completions]
    return [places.setdefault(key, len(places)) for key in keys]

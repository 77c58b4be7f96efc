"""Scoring groups of completions: the one entry for the policy, the reference, a critic and a reward model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.attention import run_backbone
from open_r1.sharing.head import HeadSettings, token_scores
from open_r1.sharing.packing import pack
from open_r1.sharing.path import SharedPath, run_in_forward
from open_r1.sharing.router import balancing_loss
from open_r1.sharing.unshared import unshared_states


class Scores(NamedTuple):
    """All but the last are (completions, longest completion), and 0 after a completion's end or if not computed."""

    log_probs: Tensor
    entropies: Tensor
    kept_log_mass: Tensor  # the log of the probability that is left after `HeadSettings.suppressed`
    values: Tensor  # a scalar head's, of the state before each token
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor
    router_loss: Tensor  # a mixture of experts' load-balancing loss

    @classmethod
    def blank(cls, like: Tensor) -> "Scores":
        zeros = torch.zeros(like.shape, device=like.device)
        return cls._make([zeros] * len(cls._fields))._replace(router_loss=zeros.new_zeros(()))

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
    `prefilled` is not computed again. The router's loss needs every prompt computed here.
    """
    computed = groups if path is None else [group.distinct() for group in groups]
    completions = [completion for group in computed for completion in group.completions]
    lengths = [len(completion) for completion in completions]

    def computation(model: PreTrainedModel) -> Scores:
        if path is None:
            states, losses = zip(*(unshared_states(model, group, router_loss) for group in groups), strict=True)
            hidden, loss = torch.cat(states), torch.stack(losses).mean()
        else:
            hidden, routing = _shared_states(model, computed, path, prefilled or {}, router_loss)
            hidden, loss = hidden[: sum(lengths)], torch.zeros((), device=hidden.device)  # a filler's state is last
            if router_loss:
                loss = balancing_loss(routing, groups, model.config.get_text_config().num_experts_per_tok)
        rows = slice(None) if path is None else _places_among_distinct(groups)
        padded = {
            name: pad_sequence(list(flat.split(lengths)), batch_first=True)[rows]
            for name, flat in token_scores(model, hidden, completions, head).items()
        }
        return Scores.blank(next(iter(padded.values())))._replace(**padded, router_loss=loss)

    return run_in_forward(wrapped, computation)


def with_ends_read(group: Group) -> Group:
    """One more token for each completion. A reward is the value before it, once the end token has been read."""
    return Group(group.prompt, [[*completion, completion[-1]] for completion in group.completions])


def final_values(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return values[list(range(len(values))), [length - 1 for length in lengths]]


def _shared_states(
    model: PreTrainedModel,
    groups: Sequence[Group],
    path: SharedPath,
    prefilled: Mapping[Prompt, Sequence[Tensor]],
    with_routing: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """The state that predicts each completion token and, if asked for, each layer's router logits."""
    row = pack(model, path.family, path.with_filler(groups), prefilled)
    appended = [prefilled[group.prompt] for group in groups if group.prompt in prefilled]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if appended:
            trunks = [layers[layer][:, :, :-1] for layers in appended]
            key, value = torch.cat([torch.cat([key, value]), *trunks], dim=2).split(1)
        return path.kernel(row.plan, query, key, value, *options)

    output = run_backbone(model, attend, **row.inputs, **{"output_router_logits": True} if with_routing else {})
    return output.last_hidden_state[0].index_select(0, row.branch_index), output.router_logits if with_routing else ()


def _places_among_distinct(groups: Sequence[Group]) -> list[int]:
    places: dict[tuple[int, ...], int] = {}
    keys = [(index, *completion) for index, group in enumerate(groups) for completion in group.completions]
    return [places.setdefault(key, len(places)) for key in keys]

"""Scoring groups of completions: the one entry for the policy, the reference, a critic and a reward model."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Size, Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Group, Prompt, hashable
from open_r1.patches import disable_triton_overrides, patch_merging_under_autocast, patch_positions_after_videos
from open_r1.sharing.attention import install_attention
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.grid_tower import install_grid_attention
from open_r1.sharing.head import HeadSettings, token_scores
from open_r1.sharing.layers.delta_kernels import install_delta_nets
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import LayerStack, TreePass
from open_r1.sharing.norms import install_fused_norms
from open_r1.sharing.packing import Attend, PackedSequence, pack, run_packed
from open_r1.sharing.router import group_balancing_loss, routing_by_completion, routing_by_token
from open_r1.sharing.transfers import device_of, index_on, to_device
from open_r1.sharing.ulysses import SequenceParallelGroup, in_order, run_share, shares_of
from open_r1.sharing.unshared import unshared_forward

_ROUTING = {"output_router_logits": True}
Result = TypeVar("Result")


class Scores(NamedTuple):
    """What a model makes of completions' tokens.

    All but the router's are (completions, longest completion), and 0 past a completion's end or if not computed.
    """

    log_probs: Tensor
    entropies: Tensor
    kept_log_mass: Tensor  # the log of the probability that is left after `HeadSettings.suppressed`
    values: Tensor  # a scalar head's, of the state before each token
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor
    router_loss: Tensor  # a mixture of experts' load-balancing loss
    routing: Tensor = torch.zeros(0, 0)  # (completions, 2 × experts), from which that loss is computed
    divergences: Tensor = torch.zeros(0, 0)  # from `HeadSettings.teacher`

    @classmethod
    def blank(cls, like: Tensor) -> "Scores":
        zeros = torch.zeros(like.shape, device=like.device)
        return cls._make([zeros] * len(cls._fields))._replace(router_loss=zeros.new_zeros(()), routing=zeros[:, :0])

    def detached(self) -> "Scores":
        return Scores(*(part.detach() for part in self))


def score(
    wrapped: nn.Module,
    groups: Sequence[Group],
    sharing: SharingConfig | None,
    head: HeadSettings,
    router_loss: bool = False,
    prefilled: Mapping[Prompt, Sequence[Tensor]] | None = None,
) -> Scores:
    """Score every completion in one call of a model that went through `prepare_model`.

    On the shared path, equal completions of a prompt are computed once, and a prompt whose `Prefill.layers` are in
    `prefilled` is not computed again. The router's loss needs every prompt computed here.
    """
    shapes: dict[str, Size] = {}

    def computation(model: PreTrainedModel) -> Any:
        if sharing is None:
            states, losses, routing = zip(*(unshared_forward(model, g, router_loss) for g in groups), strict=True)
            flat = token_scores(model, torch.cat(states), _completions(groups), head, _teacher_scores(head, groups))
            scores = _padded(flat, groups)._replace(router_loss=torch.stack(losses).mean(), routing=torch.cat(routing))
            return _as_one_output(scores, shapes)
        distinct = [group.distinct() for group in groups]
        packed, attend = _packed(model, distinct, sharing, prefilled or {})
        output = run_packed(model, sharing.family, packed, attend, **_ROUTING if router_loss else {})
        hidden = _predicting_states(output, packed, distinct)
        flat = token_scores(model, hidden, _completions(distinct), head, _teacher_scores(head, distinct))
        by_token = routing_by_token(output.router_logits, model.config) if router_loss else None
        return _as_one_output(_for_each_completion(flat, by_token, groups), shapes)

    return _from_one_output(wrapped(computation=computation), shapes)


def read_states(
    wrapped: nn.Module,
    groups: Sequence[Group],
    sharing: SharingConfig | None,
    read: Callable[[PreTrainedModel, Tensor, Sequence[Sequence[int]]], Tensor],
) -> list[Tensor]:
    """Apply `read` to the states that predict the completions' tokens. Returns each completion's part, on the CPU."""
    distinct = [group.distinct() for group in groups]
    completions = _completions(distinct)

    def computation(model: PreTrainedModel) -> Tensor:
        if sharing is None:
            return read(model, torch.cat([unshared_forward(model, g, False)[0] for g in distinct]), completions)
        packed, attend = _packed(model, distinct, sharing, {})
        output = run_packed(model, sharing.family, packed, attend)
        return read(model, _predicting_states(output, packed, distinct), completions)

    parts = run_in_forward(wrapped, computation).cpu().split(list(map(len, completions)))
    return [parts[index] for index in _indexes_among_distinct(groups)]


def _packed(
    model: PreTrainedModel,
    groups: Sequence[Group],
    sharing: SharingConfig,
    prefilled: Mapping[Prompt, Sequence[Tensor]],
) -> tuple[PackedSequence, Attend]:
    """Return the groups as one sequence, and the attention that keeps its completions apart."""
    packed = pack(model, sharing.family, sharing.with_dummy_prompt(groups), prefilled)
    pasts = [(group.prompt, prefilled[group.prompt]) for group in groups if group.prompt in prefilled]
    return packed, _attending(model, sharing, packed, pasts)


def _predicting_states(output: Any, packed: PackedSequence, groups: Sequence[Group]) -> Tensor:
    """Return the state that predicts each completion token, as (tokens, width)."""
    hidden = output.last_hidden_state.squeeze(0)
    return hidden.index_select(0, to_device(_predicting(packed, _completions(groups)), hidden.device))


def score_together(
    wrapped: nn.Module,
    groups: Sequence[Group],
    sharing: SharingConfig,
    head: HeadSettings,
    router_loss: bool,
    sp_group: SequenceParallelGroup,
    owner: int,
) -> Scores | Tensor:
    """Score the groups of one rank, the `owner`, with all the ranks of its sequence-parallel group.

    The others get a zero to add to their loss. Its backward pass does their part of the owner's.
    """

    shapes: dict[str, Size] = {}

    def computation(model: PreTrainedModel) -> Any:
        shares = None
        if sp_group.rank == owner:
            distinct = [group.distinct() for group in groups]
            whole = pack(model, sharing.family, sharing.with_dummy_prompt(distinct))
            written = list(map(list, _completions(distinct)))  # without the pixels of their observations
            teachers = _teacher_scores(head, distinct)
            shares = [(share, written, teachers) for share in shares_of(whole, sharing.family, sp_group.size)]
        share, completions, teachers = sp_group.scatter(shares, owner)
        output = run_share(
            model, sp_group, share, _attending(model, sharing, share.packed), **_ROUTING if router_loss else {}
        )

        hidden, indexes = output.last_hidden_state[0], _predicting(share.packed, completions)
        is_mine = indexes % sp_group.size == sp_group.rank
        keeps = iter(is_mine.tolist())
        my_tokens = [[token for token in completion if next(keeps)] for completion in completions]
        my_indexes = to_device(indexes[is_mine] // sp_group.size, hidden.device)
        my_teachers = None if teachers is None else teachers[is_mine]
        mine = token_scores(model, hidden.index_select(0, my_indexes), my_tokens, head, my_teachers)
        # One table and one exchange, so that its backward pass runs on every rank, whichever scores a loss reads.
        # It lists the scored tokens and not their indexes, since a fork of a prefix tree predicts several.
        scores = torch.stack(list(mine.values()), dim=1)
        my_tokens_at = to_device(is_mine.nonzero()[:, 0], hidden.device)
        parts = [scores.new_zeros(len(indexes), len(mine)).index_copy(0, my_tokens_at, scores)]
        parts += [routing_by_token(output.router_logits, model.config)] if router_loss else []
        table = sp_group.exchange(torch.cat([part.flatten() for part in parts]).expand(sp_group.size, -1))
        if sp_group.rank != owner:
            return table[:0].sum()
        by_rank = table.split([part.numel() for part in parts], dim=1)
        predicted, routing = by_rank[0].sum(dim=0).view_as(parts[0]), None
        if router_loss:
            routing = in_order(by_rank[1].unflatten(1, parts[1].shape), len(share.packed))
        flat = zip(mine, predicted.unbind(1), mine.values(), strict=True)
        by_name = {name: whole if part.requires_grad else whole.detach() for name, whole, part in flat}
        return _as_one_output(_for_each_completion(by_name, routing, groups), shapes)

    return _from_one_output(wrapped(computation=computation), shapes)


def _as_one_output(scores: Scores, shapes: dict[str, Size]) -> Any:
    """Join the scores that have a graph into one tensor, to leave the model as that, and note their `shapes`.

    ZeRO-3 traces a fetch for each output that a backward pass reads. A rank with no work reads fewer, and ranks whose
    traces differ wait for each other for ever.
    """
    parts = {name: part for name, part in scores._asdict().items() if part.requires_grad}
    if len(parts) < 2:
        return scores
    shapes.update({name: part.shape for name, part in parts.items()})
    return scores.detached(), torch.cat([part.flatten() for part in parts.values()])


def _from_one_output(output: Any, shapes: Mapping[str, Size]) -> Any:
    if not shapes:
        return output
    scores, joined = output
    parts = zip(shapes, joined.split([shape.numel() for shape in shapes.values()]), strict=True)
    return scores._replace(**{name: part.view(shapes[name]).to(getattr(scores, name).dtype) for name, part in parts})


def with_ends_read(group: Group) -> Group:
    """Add a token to each completion. A reward is the value before it, once the end token has been read."""
    return Group(group.prompt, [[*completion, completion[-1]] for completion in group.completions])


def final_values(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return values.gather(1, index_on(values.device, [length - 1 for length in lengths]).unsqueeze(1)).squeeze(1)


def _attending(
    model: PreTrainedModel,
    sharing: SharingConfig,
    packed: PackedSequence,
    prefilled: Sequence[tuple[Prompt, Sequence[Tensor]]] = (),
) -> Attend:
    stack = LayerStack.of(model.config)
    tree = Tree(
        packed.plan, token_kinds(model.config, packed.token_ids) > 0, [len(prompt) - 1 for prompt, _ in prefilled]
    )

    def prefix(states: Sequence[Tensor], layer: int) -> Tensor:
        return stack.kinds[layer].without_last_token(states[layer])

    pasts = [partial(prefix, states) for _, states in prefilled]
    return TreePass(stack, tree, sharing.kernel, device_of(model), pasts)


def _completions(groups: Sequence[Group]) -> list[Sequence[int]]:
    return [completion for group in groups for completion in group.completions]


def _teacher_scores(head: HeadSettings, groups: Sequence[Group]) -> Tensor | None:
    return None if head.teacher is None else head.teacher.of(groups)


def _indexes_among_distinct(groups: Sequence[Group]) -> list[int]:
    indexes: dict[tuple[int, Sequence[int]], int] = {}
    keys = [(index, hashable(completion)) for index, group in enumerate(groups) for completion in group.completions]
    return [indexes.setdefault(key, len(indexes)) for key in keys]


def _predicting(packed: PackedSequence, completions: Sequence[Sequence[int]]) -> Tensor:
    return packed.suffix_index[: sum(map(len, completions))]  # a dummy prompt's comes last


def _padded(flat: Mapping[str, Tensor], groups: Sequence[Group], order: Any = slice(None)) -> Scores:
    """Pad each of `flat`'s (tokens,) to (completions, longest completion), in one gather however many there are."""
    lengths = torch.tensor([len(completion) for completion in _completions(groups)]).unsqueeze(1)
    steps = torch.arange(int(lengths.max()))
    # Past a completion's end, the index points at a zero that is appended to the scores.
    index = torch.where(steps < lengths, lengths.cumsum(0) - lengths + steps, lengths.sum())[order]
    index = to_device(index, next(iter(flat.values())).device)
    padded = {
        name: pad(scores, (0, 1)).index_select(0, index.flatten()).view_as(index) for name, scores in flat.items()
    }
    return Scores.blank(next(iter(padded.values())))._replace(**padded)


def _for_each_completion(flat: Mapping[str, Tensor], routing: Tensor | None, groups: Sequence[Group]) -> Scores:
    """Spread the scores of the distinct completions' tokens over all the completions."""
    scores = _padded(flat, [group.distinct() for group in groups], _indexes_among_distinct(groups))
    if routing is None:
        return scores
    routing = routing_by_completion(routing, groups)
    by_group = routing.split([len(group.completions) for group in groups])
    return scores._replace(router_loss=group_balancing_loss(by_group), routing=routing)


def prepare_model(model: PreTrainedModel, sharing: SharingConfig | None) -> None:
    """Patch the model for `sharing` and `run_in_forward`. Call once, before a backend wraps the model.

    Ordinary calls of the model behave as before. No patch closes over the model, so a deep copy runs its own weights.
    """
    disable_triton_overrides()
    if sharing is not None:
        install_attention(model)
        install_fused_norms(model)
        install_delta_nets(model.get_decoder())
        if sharing.family.has_grid_tower:
            install_grid_attention(model.base_model.visual, sharing.kernel)
    patch_positions_after_videos(model)
    patch_merging_under_autocast(model)
    # Kept on the model, where `deepcopy` binds them to the copy. One for each trainer that has prepared it.
    forwards = vars(model).setdefault("_wrapped_forwards", [])
    level = len(forwards)
    forwards.append(model.forward)

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against this signature
    def forward(self: PreTrainedModel, *args: Any, computation: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        if computation is not None:
            return computation(self)
        return self._wrapped_forwards[level](*args, **kwargs)

    model.forward = types.MethodType(forward, model)


def run_in_forward(wrapped: nn.Module, computation: Callable[[PreTrainedModel], Result]) -> Result:
    """Run `computation` on the bare model as one call of `wrapped`, which is all that DDP, ZeRO and FSDP see."""
    return wrapped(computation=computation)

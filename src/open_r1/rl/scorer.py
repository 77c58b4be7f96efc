"""Scoring a batch in passes of bounded size, with the gradient of the whole and the same calls on every rank."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.distributed import zero3
from open_r1.modeling.prompt import Group, Prompt, contexts_of
from open_r1.rl.types import RolloutBatch, Trajectory
from open_r1.runs.meter import StepMeter
from open_r1.sampling.drawing import own_randomness
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import Pass, shared_passes, unshared_passes, with_finishing_passes
from open_r1.sharing.prefill import Prefill, prefill
from open_r1.sharing.router import group_balancing_loss
from open_r1.sharing.scoring import Scores, run_in_forward, score, score_together
from open_r1.sharing.transfers import index_on, to_device
from open_r1.sharing.ulysses import SequenceParallelGroup
from open_r1.utils.processes import Processes

Prefills = dict[Prompt, Prefill]

_READ_BY_A_LOSS = ("log_probs", "values", "divergences")  # every loss reads at least one


@dataclass(frozen=True)
class Learner:
    """A model in training, as its backend wraps it."""

    model: nn.Module
    accumulating: Callable[[], AbstractContextManager[Any]]  # around a pass whose gradient only adds up
    backward: Callable[[Tensor], None]
    ends_update: bool  # whether the optimizer steps after this micro-batch


@dataclass(frozen=True)
class Scorer:
    sharing: SharingConfig | None
    head: HeadSettings
    max_tokens_per_pass: int
    processes: Processes
    meter: StepMeter
    autocast: Callable[[], AbstractContextManager[Any]]
    # DeepSpeed and FSDP need every rank to call every layer, so a rank with nothing to score scores this.
    dummy_prompt: Prompt | None = None
    # Whether a prompt's graph can outlive one call of the model. Those backends need it inside the call.
    keeps_prefills: bool = False
    router_loss: bool = False
    sp_group: SequenceParallelGroup | None = None  # its ranks compute each pass together, one rank's after another's
    has_logits: bool = True  # or a scalar head

    def plan(self, groups: Sequence[Group], wanted: Sequence[bool] | None = None) -> list[Pass]:
        """Split the groups into at least one pass. A rank that needs fewer than another starts with empty ones."""
        if self.sharing is None:
            passes = unshared_passes(groups, self.max_tokens_per_pass)
        else:
            passes = shared_passes(groups, self.max_tokens_per_pass, wanted)
        if self.keeps_prefills and torch.is_grad_enabled():
            passes = with_finishing_passes(passes)
        if (sp_group := self.sp_group) is not None:
            passes = [
                replace(passes[index] if owner == sp_group.rank else Pass(), owner=owner)
                for owner, count in enumerate(sp_group.gather(len(passes)))
                for index in range(count)
            ]
        # Without a backward pass, only DeepSpeed and FSDP make ranks meet.
        are_in_step = torch.is_grad_enabled() or self.dummy_prompt is not None
        count = max(*self.processes.gather(len(passes)) if are_in_step else [len(passes)], 1)
        return [Pass() for _ in range(count - len(passes))] + passes

    def prefill(self, model: nn.Module, prompt: Prompt) -> Prefill:
        """Compute one prompt's KV cache and keep its graph. One at a time: a skipped group then costs no backward."""
        sharing = self.sharing
        assert sharing is not None
        self.meter.count_prompt(prompt, forward=True)
        with self.autocast():
            return run_in_forward(model, lambda bare: prefill(bare, [prompt], sharing))[0]

    def splits_a_group(self, passes: Sequence[Pass]) -> bool:
        """Whether any process has a prompt's completions in several passes."""
        prompts = [group.prompt for one_pass in passes for group in one_pass.groups]
        return any(self.processes.gather(len(set(prompts)) < len(prompts)))

    def score_pass(
        self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills, reduces: bool = False
    ) -> Scores | Tensor:
        """Return the scores of the first of `passes` or, if it has no groups, a zero with a graph.

        A prompt that the next pass needs too is left in `prefills`. With `reduces`, the backward pass that follows
        is the one in which ranks add up their gradients.
        """
        first, has_graph = passes[0], torch.is_grad_enabled()
        with self.autocast():
            if first.owner is not None:
                assert self.sharing is not None and self.sp_group is not None
                self.meter.count(first.groups, True, has_graph, has_logits=self.has_logits)
                return score_together(
                    model, first.groups, self.sharing, self.head, self.router_loss, self.sp_group, first.owner
                )
            if first.finishes is not None:
                self.meter.count_prompt(first.finishes, backward=has_graph)
            if not first.groups:
                return self._zero(model, reduces, [] if first.finishes is None else prefills.pop(first.finishes).layers)
            prefilled = self._prefilled(model, passes, prefills)
            self.meter.count(first.groups, self.sharing is not None, has_graph, prefilled, self.has_logits)
            return score(model, first.groups, self.sharing, self.head, self.router_loss, prefilled)

    @torch.no_grad()
    def without_gradient(
        self, scores: Scores, model: nn.Module, passes: Sequence[Pass], in_full: bool = False
    ) -> Scores:
        """Score with no graph: the log-probs or the values alone, unless `in_full`."""
        plainest = replace(self, head=replace(self.head, entropies=False, statistics=()), router_loss=False)
        return (self if in_full else plainest).all_at_once(scores, model, passes)

    def all_at_once(self, scores: Scores, model: nn.Module, passes: Sequence[Pass]) -> Scores:
        """Score every pass. With gradients on, all of their graphs are held, and no prefill may be kept."""
        prefills = Prefills()
        for index in range(len(passes)):
            new = self.score_pass(model, passes[index:], prefills, reduces=torch.is_grad_enabled())
            scores = _filled(scores, new, passes[index])
        return with_router_loss(scores, passes) if self.router_loss else scores

    def _prefilled(self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills) -> dict[Prompt, list[Tensor]]:
        prompts = [group.prompt for group in passes[0].groups]
        upcoming = [prompt for later in passes[1:2] for prompt in (later.finishes, *(g.prompt for g in later.groups))]
        continued = [prompt for prompt in prompts if prompt in upcoming]
        for unused in prefills.keys() - prompts:  # or it would count against this pass's budget
            del prefills[unused]
        for prompt in continued:
            if self.keeps_prefills and prompt not in prefills:
                # Not through DDP, which would take this for the forward pass of the next backward pass.
                prefills[prompt] = self.prefill(getattr(model, "module", model), prompt)
        prefilled = {prompt: prefills[prompt].detached_kv for prompt in continued if prompt in prefills}
        for prompt in prefills.keys() - continued:
            self.meter.count_prompt(prompt, backward=torch.is_grad_enabled())
            prefilled[prompt] = prefills.pop(prompt).layers
        return prefilled

    def _zero(self, model: nn.Module, reduces: bool, prefix_kv: Sequence[Tensor]) -> Tensor:
        """Zero, from a call that keeps this rank in step. Its backward pass goes through `prefix_kv`."""
        if self.dummy_prompt is not None:
            # With the router's loss too, or ZeRO-3 would trace fewer fetches here than on the other ranks.
            scores = score(model, [Group(self.dummy_prompt, [[0]])], self.sharing, self.head, self.router_loss)
            return (scores.log_probs + scores.values).sum() * 0

        def zero(bare: PreTrainedModel) -> Tensor:
            # DDP waits for every gradient, and an optimizer gives no momentum to a parameter without one.
            trained = [parameter for parameter in bare.parameters() if parameter.requires_grad and reduces]
            nothing = torch.zeros((), device=bare.device, requires_grad=True)
            return sum(
                [*(weight.sum() * 0 for weight in trained), *(kv[:0].sum() for kv in prefix_kv)], nothing.clone()
            )

        return run_in_forward(model, zero)


def _filled(scores: Scores, new: Scores | Tensor, one_pass: Pass) -> Scores:
    """Return the batch's scores with one pass's filled in."""
    if isinstance(new, Tensor):
        return scores._replace(**{name: getattr(scores, name) + new for name in _READ_BY_A_LOSS})
    device = scores.log_probs.device
    indexes, count = index_on(device, one_pass.indexes), len(one_pass.origins) or len(scores.log_probs)

    def by_index(known: Tensor, part: Tensor) -> Tensor:
        shape = count, max(known.size(1), part.size(1))
        return _padded_to(known, shape).index_copy(0, indexes, _padded_to(part, (len(part), shape[1])))

    def by_token(known: Tensor, part: Tensor) -> Tensor:
        return known.flatten().index_copy(0, targets, part.flatten().index_select(0, sources)).view_as(known)

    if one_pass.origins:
        where = _token_indexes(one_pass, new.log_probs.size(1), scores.log_probs.size(1))
        sources, targets = (to_device(index, device) for index in where)
    names = [name for name in Scores._fields if name not in ("router_loss", "routing")]
    join = by_token if one_pass.origins else by_index
    return Scores(
        **{name: join(getattr(scores, name), getattr(new, name)) for name in names},
        router_loss=scores.router_loss + new.router_loss * len(indexes) / count,  # a mean
        routing=by_index(scores.routing, new.routing),
    )


def _padded_to(scores: Tensor, shape: Sequence[int]) -> Tensor:
    rows, columns = (wanted - size for wanted, size in zip(shape, scores.shape, strict=True))
    return nn.functional.pad(scores, (0, columns, 0, rows)) if rows or columns else scores


def _token_indexes(one_pass: Pass, own_width: int, width: int) -> tuple[Tensor, Tensor]:
    """Where the tokens of a pass's contexts are: in its own flattened scores, and in the batch's."""
    sources, targets = [], []
    contexts = (context for group in one_pass.groups for context in group.completions)
    for number, (index, context) in enumerate(zip(one_pass.indexes, contexts, strict=True)):
        completion, first = one_pass.origins[index]
        sources.append(torch.arange(len(context)) + number * own_width)
        targets.append(torch.arange(len(context)) + completion * width + first)
    return torch.cat(sources), torch.cat(targets)


def with_router_loss(scores: Scores, passes: Sequence[Pass]) -> Scores:
    """Take the router's loss over whole groups, in however many passes they were scored."""
    indexes: dict[Prompt, list[int]] = {}
    for one_pass in passes:
        rows = iter(one_pass.indexes)
        for group in one_pass.groups:
            indexes.setdefault(group.prompt, []).extend(itertools.islice(rows, len(group.completions)))
    by_group = [scores.routing.index_select(0, index_on(scores.routing.device, rows)) for rows in indexes.values()]
    return scores._replace(router_loss=group_balancing_loss(by_group))


@dataclass(frozen=True)
class Pack:
    """The whole micro-batch's scores, of which some have a graph, and what takes their loss's gradient to the model.

    So every normaliser is that of the whole, and in the last pack so are the loss and the metrics.
    """

    scores: Scores
    backward: Callable[[Tensor], None]
    is_last: bool = True
    contrast_log_probs: Tensor | None = None

    def with_contrast_apart(self) -> "Pack":
        """Split the scores of a batch that has each completion twice: as it is, and then under other images."""
        count = len(self.scores.log_probs) // 2
        own = Scores(*(part[:count] if part.dim() else part for part in self.scores))
        return replace(self, scores=own, contrast_log_probs=self.scores.log_probs[count:])


def packs(
    scorer: Scorer,
    learner: Learner,
    passes: Sequence[Pass],
    known: Scores,
    is_separable: bool = True,
    prefills: Prefills | None = None,
) -> Iterator[Pack]:
    """Score the passes in turn. The caller runs each pack's backward pass before it asks for the next.

    A loss `is_separable` if a completion's gradient needs no other completion's scores. `known` stands in for the
    scores that no pass has given yet.
    """
    prefills = {} if prefills is None else prefills
    if not torch.is_grad_enabled():
        return iter([Pack(scorer.without_gradient(known, learner.model, passes, in_full=True), lambda loss: None)])
    if len(passes) == 1 or (is_separable and not (scorer.router_loss and scorer.splits_a_group(passes))):
        return _one_by_one(scorer, learner, passes, known, prefills)
    return iter([_all_together(scorer, learner, passes, known, prefills)])


def _one_by_one(
    scorer: Scorer, learner: Learner, passes: Sequence[Pass], scores: Scores, prefills: Prefills
) -> Iterator[Pack]:
    for index in range(len(passes)):
        is_last = index + 1 == len(passes)
        with nullcontext() if is_last else learner.accumulating():
            reduces = getattr(learner.model, "require_backward_grad_sync", is_last and learner.ends_update)  # DDP's
            scores = scores.detached()
            scores = _filled(scores, scorer.score_pass(learner.model, passes[index:], prefills, reduces), passes[index])
            yield Pack(scores, learner.backward, is_last)


def _all_together(scorer: Scorer, learner: Learner, passes: Sequence[Pass], known: Scores, prefills: Prefills) -> Pack:
    """Gradient caching (Gao et al., 2021), which is exact for any loss and costs one more forward pass.

    The loss is taken once, of scores that are cut off from the model. Each pass then runs again with a graph, and
    backpropagates its scores' part of that loss's gradient.
    """
    device = known.log_probs.device
    with own_randomness(device), zero3.trace_set_aside(learner.model):  # dropout will draw the same masks again
        constants = scorer.without_gradient(known, getattr(learner.model, "module", learner.model), passes, True)
    names = ["log_probs", "values", "routing", "divergences"]
    if scorer.head.entropy_gradient:
        names.append("entropies")
    leaves = {name: getattr(constants, name).clone().requires_grad_() for name in names}

    def backward(loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, materialize_grads=True)
        for pack in _one_by_one(scorer, learner, passes, constants, prefills):
            parts = [(getattr(pack.scores, name) * slope).sum() for name, slope in zip(names, gradients, strict=True)]
            # The loss itself goes in last, for any term that reaches the weights by another way.
            pack.backward(torch.stack(parts).sum() + (loss if pack.is_last else 0))

    scores = constants._replace(**leaves)
    return Pack(with_router_loss(scores, passes) if scorer.router_loss else scores, backward)


def plan_passes(
    scorer: Scorer, batch: RolloutBatch, wanted: Sequence[bool] | None = None, reads_masked: bool = False
) -> list[Pass]:
    """Pack the `wanted` completions of a batch, each prompt's together wherever they stand in it."""
    indexes: dict[Prompt, list[int]] = {}
    origins, tokens = [], list[Sequence[int]]()
    for number, trajectory in enumerate(batch.trajectories):
        for first, context in trajectory.contexts if reads_masked else scored_contexts(trajectory):
            indexes.setdefault(trajectory.prompt, []).append(len(tokens))
            origins.append((number, first))
            tokens.append(context)
    groups = [Group(prompt, [tokens[index] for index in of_prompt]) for prompt, of_prompt in indexes.items()]
    order = [index for of_prompt in indexes.values() for index in of_prompt]
    scorer.meter.ask(groups, backward=torch.is_grad_enabled())
    passes = scorer.plan(groups, wanted and [wanted[origins[index][0]] for index in order])
    origins = origins if len(origins) > len(batch.trajectories) else []
    return [replace(one, indexes=[order[index] for index in one.indexes], origins=origins) for one in passes]


def scored_contexts(trajectory: Trajectory) -> list[tuple[int, Sequence[int]]]:
    """Return what to score. A completion that is wholly masked keeps one token, so that its backward has a graph."""
    return trajectory.contexts if trajectory.mask.any() else contexts_of(trajectory.token_ids[:1], trajectory.histories)


def blank_scores(batch: RolloutBatch, device: torch.device) -> Scores:
    return Scores.blank(torch.empty(len(batch.trajectories), batch.width, device=device))

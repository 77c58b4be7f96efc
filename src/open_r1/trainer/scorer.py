"""Scoring a batch in passes of bounded size, with every rank making the same calls."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.processes import Processes
from open_r1.runs.meter import StepMeter
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import Pass, shared_passes, unshared_passes, with_finishing_passes
from open_r1.sharing.path import SharedPath, run_in_forward
from open_r1.sharing.prefill import Prefill, prefill
from open_r1.sharing.router import group_balancing_loss
from open_r1.sharing.scoring import Scores, score, score_together
from open_r1.sharing.transfers import index_on
from open_r1.sharing.ulysses import SequenceParallelGroup

Prefills = dict[Prompt, Prefill]

_READ_BY_A_LOSS = ("log_probs", "values", "divergences")  # every loss reads at least one


@dataclass(frozen=True)
class Learner:
    """A model in training, as its engine wraps it."""

    model: nn.Module
    accumulating: Callable[[], AbstractContextManager[Any]]  # around a pass whose gradient only adds up
    backward: Callable[[Tensor], None]
    ends_update: bool  # whether the optimizer steps after this micro-batch


@dataclass(frozen=True)
class Scorer:
    path: SharedPath | None
    head: HeadSettings
    max_tokens_per_pass: int
    processes: Processes
    meter: StepMeter
    autocast: Callable[[], AbstractContextManager[Any]]
    # DeepSpeed and FSDP need every rank to call every layer, so a rank with nothing to score scores this.
    dummy_prompt: Prompt | None = None
    # Whether a prompt's graph can outlive one call of the model. Those engines need it inside the call.
    keeps_prefills: bool = False
    router_loss: bool = False
    sp_group: SequenceParallelGroup | None = None  # its ranks compute each pass together, one rank's after another's
    has_logits: bool = True  # or a scalar head

    def plan(self, groups: Sequence[Group], wanted: Sequence[bool] | None = None) -> list[Pass]:
        """Split the groups into at least one pass. A rank that needs fewer than another starts with empty ones."""
        if self.path is None:
            passes = unshared_passes(groups, self.max_tokens_per_pass)
        else:
            passes = shared_passes(groups, self.max_tokens_per_pass, wanted)
        if self.keeps_prefills and torch.is_grad_enabled():
            passes = with_finishing_passes(passes)
        if (sp_group := self.sp_group) is not None:
            passes = [
                replace(passes[place] if owner == sp_group.rank else Pass(), owner=owner)
                for owner, count in enumerate(sp_group.gather(len(passes)))
                for place in range(count)
            ]
        # Without a backward pass, only DeepSpeed and FSDP make ranks meet.
        are_in_step = torch.is_grad_enabled() or self.dummy_prompt is not None
        count = max(*self.processes.gather(len(passes)) if are_in_step else [len(passes)], 1)
        return [Pass() for _ in range(count - len(passes))] + passes

    def prefill(self, model: nn.Module, prompt: Prompt) -> Prefill:
        """Compute one prompt's KV cache and keep its graph. One at a time: a skipped group then costs no backward."""
        path = self.path
        assert path is not None
        self.meter.count_prompt(prompt, forward=True)
        with self.autocast():
            return run_in_forward(model, lambda bare: prefill(bare, [prompt], path))[0]

    def splits_a_group(self, passes: Sequence[Pass]) -> bool:
        """Whether any process has a prompt's completions in several passes."""
        prompts = [group.prompt for one_pass in passes for group in one_pass.groups]
        return any(self.processes.gather(len(set(prompts)) < len(prompts)))

    def fill(
        self, scores: Scores, model: nn.Module, passes: Sequence[Pass], prefills: Prefills, reduces: bool = False
    ) -> Scores:
        """The batch's `scores`, with those of the first of `passes` filled in.

        A prompt that the next pass needs too is left in `prefills`. With `reduces`, the backward pass that follows
        is the one in which ranks add up their gradients.
        """
        with self.autocast():
            new = self._score(model, passes, prefills, reduces)
        if isinstance(new, Tensor):
            return scores._replace(**{name: getattr(scores, name) + new for name in _READ_BY_A_LOSS})
        rows = index_on(scores.log_probs.device, passes[0].rows)

        def joined(known: Tensor, part: Tensor) -> Tensor:
            if not part.dim():  # a mean over the completions
                return known + part * len(rows) / len(scores.log_probs)
            width = max(known.size(1), part.size(1))
            known, part = (
                nn.functional.pad(x, (0, width - x.size(1))) if x.size(1) < width else x for x in (known, part)
            )
            return known.index_copy(0, rows, part)

        return Scores(*map(joined, scores, new))

    def _score(self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills, reduces: bool) -> Scores | Tensor:
        """The first pass's scores or, if it has no groups, a zero with a graph."""
        first = passes[0]
        if first.owner is not None:
            assert self.path is not None and self.sp_group is not None
            self.meter.count(first.groups, True, torch.is_grad_enabled(), has_logits=self.has_logits)
            return score_together(
                model, first.groups, self.path, self.head, self.router_loss, self.sp_group, first.owner
            )
        if first.finishes is not None:
            self.meter.count_prompt(first.finishes, backward=torch.is_grad_enabled())
        if not first.groups:
            return self._zero(model, reduces, [] if first.finishes is None else prefills.pop(first.finishes).layers)
        prefilled = self._prefilled(model, passes, prefills)
        self.meter.count(first.groups, self.path is not None, torch.is_grad_enabled(), prefilled, self.has_logits)
        return score(model, first.groups, self.path, self.head, self.router_loss, prefilled)

    @torch.no_grad()
    def without_gradient(
        self, scores: Scores, model: nn.Module, passes: Sequence[Pass], in_full: bool = False
    ) -> Scores:
        """The log-probs or the values alone, unless `in_full`."""
        plainest = replace(self, head=replace(self.head, entropies=False, statistics=()), router_loss=False)
        return (self if in_full else plainest).all_at_once(scores, model, passes)

    def all_at_once(self, scores: Scores, model: nn.Module, passes: Sequence[Pass]) -> Scores:
        """Every pass's scores. With gradients on, all of their graphs are held, and no prefill may be kept."""
        prefills = Prefills()
        for place in range(len(passes)):
            scores = self.fill(scores, model, passes[place:], prefills, reduces=torch.is_grad_enabled())
        return with_router_loss(scores, passes) if self.router_loss else scores

    def _prefilled(self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills) -> dict[Prompt, list[Tensor]]:
        prompts = [group.prompt for group in passes[0].groups]
        upcoming = [prompt for later in passes[1:2] for prompt in (later.finishes, *(g.prompt for g in later.groups))]
        continued = [prompt for prompt in prompts if prompt in upcoming]
        for unused in prefills.keys() - prompts:  # or it would count against this pass's budget
            del prefills[unused]
        for prompt in continued if self.keeps_prefills else ():
            if prompt not in prefills:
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
            scores = score(model, [Group(self.dummy_prompt, [[0]])], self.path, self.head, self.router_loss)
            return (scores.log_probs + scores.values).sum() * 0

        def zero(bare: PreTrainedModel) -> Tensor:
            # DDP waits for every gradient, and an optimizer gives no momentum to a parameter without one.
            trained = [parameter for parameter in bare.parameters() if parameter.requires_grad and reduces]
            nothing = torch.zeros((), device=bare.device, requires_grad=True)
            return sum(
                [*(weight.sum() * 0 for weight in trained), *(kv[:0].sum() for kv in prefix_kv)], nothing.clone()
            )

        return run_in_forward(model, zero)


def with_router_loss(scores: Scores, passes: Sequence[Pass]) -> Scores:
    """Take the router's loss over whole groups, in however many passes they were scored."""
    places: dict[Prompt, list[int]] = {}
    for one_pass in passes:
        rows = iter(one_pass.rows)
        for group in one_pass.groups:
            places.setdefault(group.prompt, []).extend(itertools.islice(rows, len(group.completions)))
    by_group = [scores.routing.index_select(0, index_on(scores.routing.device, rows)) for rows in places.values()]
    return scores._replace(router_loss=group_balancing_loss(by_group))

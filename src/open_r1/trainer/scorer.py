"""Scoring a batch in passes of bounded size, with every rank making the same calls."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from open_r1.sharing.scoring import Scores, score, score_together
from open_r1.sharing.transfers import index_on
from open_r1.sharing.ulysses import SequenceParallelGroup

Prefills = dict[Prompt, Prefill]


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
    team: SequenceParallelGroup | None = None  # its ranks compute each pass together, one rank's after another's

    def plan(self, groups: Sequence[Group], wanted: Sequence[bool] | None = None) -> list[Pass]:
        """As many passes on every rank, and at least one. Those that a rank does not need are empty, and first."""
        if self.path is None:
            passes = unshared_passes(groups, self.max_tokens_per_pass)
        else:
            passes = shared_passes(groups, self.max_tokens_per_pass, wanted)
        if self.keeps_prefills and torch.is_grad_enabled():
            passes = with_finishing_passes(passes)
        if (team := self.team) is not None:
            passes = [
                replace(passes[place] if owner == team.rank else Pass(), owner=owner)
                for owner, count in enumerate(team.gather(len(passes)))
                for place in range(count)
            ]
        count = max(*self.processes.gather(len(passes)), 1)
        return [Pass() for _ in range(count - len(passes))] + passes

    def prefill(self, model: nn.Module, prompt: Prompt) -> Prefill:
        """By itself, so that its graph costs no backward pass if its group turns out to have no signal."""
        path = self.path
        assert path is not None
        self.meter.count_prompt(prompt, forward=True)
        with self.autocast():
            return run_in_forward(model, lambda bare: prefill(bare, [prompt], path))[0]

    def loss(
        self,
        scores: Scores,
        learner: Learner,
        passes: Sequence[Pass],
        loss_of: Callable[[Scores, Tensor], Tensor],
        prefills: Prefills | None = None,
    ) -> Tensor:
        """A micro-batch's loss. Each pass but the last has its backward pass here.

        `loss_of` always gets the whole micro-batch, with the other passes' scores as constants, and which completions
        have been scored. So every normalisation is that of the whole, and by the last pass so are the loss and the
        metrics. A loss in which completions of different passes meet needs `scores` to be right from the start.
        """
        is_scored = torch.zeros(len(scores.log_probs), dtype=torch.bool, device=scores.log_probs.device)
        scores, prefills = scores._replace(router_loss=torch.zeros_like(scores.router_loss)), prefills or {}
        for place, own in enumerate(passes):
            is_last = place + 1 == len(passes)
            with nullcontext() if is_last else learner.accumulating():
                reduces = getattr(learner.model, "require_backward_grad_sync", is_last and learner.ends_update)  # DDP's
                with self.autocast():
                    scores = self._fill(scores, learner.model, passes[place:], prefills, reduces)
                is_scored.index_fill_(0, index_on(is_scored.device, own.rows), True)
                if not is_last and torch.is_grad_enabled():
                    learner.backward(loss_of(scores, is_scored))
        return loss_of(scores, is_scored)

    def _fill(
        self, scores: Scores, model: nn.Module, passes: Sequence[Pass], prefills: Prefills, reduces: bool = False
    ) -> Scores:
        """The batch's `scores`, with those of the first of `passes` filled in. Only these have a graph.

        A prompt that the next pass needs too is left in `prefills`. With `reduces`, the backward pass that follows
        is the one in which ranks add up their gradients.
        """
        own, scores = passes[0], scores.detached()
        new = self._score(model, passes, prefills, reduces)
        if isinstance(new, Tensor):
            return scores._replace(log_probs=scores.log_probs + new, values=scores.values + new)
        rows = index_on(scores.log_probs.device, own.rows)

        def joined(known: Tensor, part: Tensor) -> Tensor:
            if not part.dim():  # a mean over the completions
                return known + part * len(own.rows) / len(scores.log_probs)
            widened = nn.functional.pad(part, (0, known.size(1) - part.size(1)))
            return known.index_copy(0, rows, widened)

        return Scores(*map(joined, scores, new))

    def _score(self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills, reduces: bool) -> Scores | Tensor:
        """The first pass's scores or, if it has no groups, a zero with a graph."""
        own = passes[0]
        if own.owner is not None:
            assert self.path is not None and self.team is not None
            self.meter.count(own.groups, True, torch.is_grad_enabled())
            return score_together(model, own.groups, self.path, self.head, self.router_loss, self.team, own.owner)
        if own.finishes is not None:
            self.meter.count_prompt(own.finishes, backward=True)
        if not own.groups:
            return self._zero(model, reduces, [] if own.finishes is None else prefills.pop(own.finishes).layers)
        prefilled = self._prefilled(model, passes, prefills)
        self.meter.count(own.groups, self.path is not None, torch.is_grad_enabled(), prefilled)
        return score(model, own.groups, self.path, self.head, self.router_loss, prefilled)

    @torch.no_grad()
    def without_gradient(
        self, scores: Scores, model: nn.Module, passes: Sequence[Pass], in_full: bool = False
    ) -> Scores:
        """The log-probs or the values alone, unless `in_full`."""
        plainest = replace(self, head=replace(self.head, entropies=False, statistics=()), router_loss=False)
        scorer, prefills = self if in_full else plainest, Prefills()
        with self.autocast():
            for place in range(len(passes)):
                scores = scorer._fill(scores, model, passes[place:], prefills)
        return scores

    def _prefilled(self, model: nn.Module, passes: Sequence[Pass], prefills: Prefills) -> dict[Prompt, list[Tensor]]:
        prompts = [group.prompt for group in passes[0].groups]
        upcoming = [prompt for own in passes[1:2] for prompt in (own.finishes, *(g.prompt for g in own.groups))]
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

    def _zero(self, model: nn.Module, reduces: bool, lent: Sequence[Tensor]) -> Tensor:
        """Zero, from a call that keeps this rank in step. Its backward pass goes through the `lent` layers."""
        if self.dummy_prompt is not None:
            scores = score(model, [Group(self.dummy_prompt, [[0]])], self.path, self.head)
            return (scores.log_probs + scores.values).sum() * 0

        def zero(bare: PreTrainedModel) -> Tensor:
            # DDP waits for every gradient, and an optimizer gives no momentum to a parameter without one.
            trained = [parameter for parameter in bare.parameters() if parameter.requires_grad and reduces]
            nothing = torch.zeros((), device=bare.device, requires_grad=True)
            return sum([*(own.sum() * 0 for own in trained), *(own[:0].sum() for own in lent)], nothing.clone())

        return run_in_forward(model, zero)

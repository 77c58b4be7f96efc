"""Training on a micro-batch in packed sequences of bounded size, with the gradient of the whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from open_r1.engines import zero3
from open_r1.modeling.prompt import Group, Prompt
from open_r1.rl.types import RolloutBatch, Trajectory
from open_r1.rollout.drawing import own_randomness
from open_r1.sharing.passes import Pass
from open_r1.sharing.scoring import Scores
from open_r1.trainer.scorer import Learner, Prefills, Scorer, with_router_loss


@dataclass(frozen=True)
class Pack:
    """The whole micro-batch's scores, of which some have a graph, and what takes their loss's gradient to the model.

    So every normaliser is that of the whole, and in the last pack so are the loss and the metrics.
    """

    scores: Scores
    backward: Callable[[Tensor], None]
    is_last: bool = True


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
        yield Pack(scorer.without_gradient(known, learner.model, passes, in_full=True), lambda loss: None)
    elif len(passes) == 1 or (is_separable and not (scorer.router_loss and scorer.splits_a_group(passes))):
        yield from _one_by_one(scorer, learner, passes, known, prefills)
    else:
        yield _all_together(scorer, learner, passes, known, prefills)


def _one_by_one(
    scorer: Scorer, learner: Learner, passes: Sequence[Pass], scores: Scores, prefills: Prefills
) -> Iterator[Pack]:
    for place in range(len(passes)):
        is_last = place + 1 == len(passes)
        with nullcontext() if is_last else learner.accumulating():
            reduces = getattr(learner.model, "require_backward_grad_sync", is_last and learner.ends_update)  # DDP's
            scores = scorer.fill(scores.detached(), learner.model, passes[place:], prefills, reduces)
            yield Pack(scores, learner.backward, is_last)


def _all_together(scorer: Scorer, learner: Learner, passes: Sequence[Pass], known: Scores, prefills: Prefills) -> Pack:
    """Gradient caching (Gao et al., 2021), which is exact for any loss and costs one more forward pass.

    The loss is taken once, of scores that are cut off from the model. Each pass then runs again with a graph, and
    backpropagates its scores' part of that loss's gradient.
    """
    device = known.log_probs.device
    with own_randomness(device), zero3.trace_set_aside(learner.model):  # dropout will draw the same masks again
        constants = scorer.without_gradient(known, getattr(learner.model, "module", learner.model), passes, True)
    names = ("log_probs", "values", "routing", "divergences", *["entropies"] * scorer.head.entropy_gradient)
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
    places: dict[Prompt, list[int]] = {}
    for place, trajectory in enumerate(trajectories := batch.trajectories):
        places.setdefault(trajectory.prompt, []).append(place)
    tokens = [one.transcript if reads_masked else scored_tokens(one) for one in trajectories]
    groups = [Group(prompt, [tokens[place] for place in of_prompt]) for prompt, of_prompt in places.items()]
    order = [place for of_prompt in places.values() for place in of_prompt]
    scorer.meter.ask(groups, backward=torch.is_grad_enabled())
    passes = scorer.plan(groups, wanted and [wanted[place] for place in order])
    return [replace(one_pass, rows=[order[row] for row in one_pass.rows]) for one_pass in passes]


def scored_tokens(trajectory: Trajectory) -> Sequence[int]:
    """A completion that is masked out whole keeps a single token, so that a backward pass has a graph."""
    return trajectory.transcript if trajectory.mask.any() else trajectory.token_ids[:1]


def blank_scores(batch: RolloutBatch, device: torch.device) -> Scores:
    return Scores.blank(torch.empty(len(batch.trajectories), batch.width, device=device))

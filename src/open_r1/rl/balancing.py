"""Moving whole groups between processes and micro-batches, so that no process waits long for another.

Processes meet after each micro-batch, which therefore takes as long as its slowest. A loss that is a sum over the
step's completions has the same gradient wherever each group is scored.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from open_r1.data.example import Example
from open_r1.modeling.prompt import Prompt, by_prompt, hashable
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.spill import Spill, in_memory
from open_r1.rl.types import RolloutBatch, TrajectoryGroup
from open_r1.sharing.features import Shown
from open_r1.sharing.packing import added_tokens
from open_r1.utils.processes import Processes

_LEAST_GAIN = 0.05  # of the time that scoring takes
_SENDING_COST = 0.5  # of a prompt's token, with its pixels, as a share of scoring it
_GROUPS_AT_ONCE = 16  # in transit, over all processes


class Load(NamedTuple):
    """A group, where it was sampled."""

    rank: int
    number: int  # among that process's groups
    tokens: int  # to score
    prompt_tokens: int


Layout = list[list[Load]]  # for each process, its groups in the order of its micro-batches


def even_layout(sampled: Layout, micro_batches: int, cost_of_change: float = 0) -> Layout:
    """Return the quickest of three layouts: as sampled, sorted within each process, or sorted over all of them."""
    sorted_within = [sorted(own, key=lambda load: -load.tokens) for own in sampled]
    best = min(sorted_within, _sorted_over_all(sampled, micro_batches), key=lambda one: cost(one, micro_batches))
    pays = cost(best, micro_batches) + cost_of_change < (1 - _LEAST_GAIN) * cost(sampled, micro_batches)
    return best if pays else sampled


def cost(layout: Layout, micro_batches: int) -> float:
    """The time of a layout in tokens: each micro-batch's slowest process, and the busiest one's sending."""
    size = len(layout[0]) // micro_batches
    starts = range(0, len(layout[0]), size)
    scoring = sum(max(sum(load.tokens for load in own[at : at + size]) for own in layout) for at in starts)
    moved = max(sum(load.prompt_tokens for load in own if load.rank != rank) for rank, own in enumerate(layout))
    return scoring + _SENDING_COST * moved


def _sorted_over_all(sampled: Layout, micro_batches: int) -> Layout:
    """Give each process one of the longest groups that are left, in turn: its own if it can, else by its load."""
    loads, count = sorted((load for own in sampled for load in own), key=lambda load: -load.tokens), len(sampled)
    size, layout = len(sampled[0]) // micro_batches, [list[Load]() for _ in sampled]
    for turn, start in enumerate(range(0, len(loads), count)):
        so_far = [sum(load.tokens for load in own[turn - turn % size :]) for own in layout]
        waiting = loads[start : start + count]
        if turn % size == 0:  # no process is ahead, so a group need not move
            for load in list(waiting):
                if len(layout[load.rank]) == turn:
                    layout[load.rank].append(load)
                    waiting.remove(load)
        ranks = sorted((rank for rank in range(count) if len(layout[rank]) == turn), key=so_far.__getitem__)
        for rank, load in zip(ranks, waiting, strict=True):
            layout[rank].append(load)
    return layout


@dataclass(frozen=True)
class Balancer:
    processes: Processes
    report: Callable[[str, float], None]

    def balance(
        self, batch: RolloutBatch, wanted: Sequence[bool], micro_batches: int, prefilled: Sequence[Prompt]
    ) -> RolloutBatch:
        """Return the groups that this process scores. Every process must call this, with whole groups of one size."""
        marks, rank = iter(wanted), self.processes.rank
        mine = [
            _load_of(group, [next(marks) for _ in group.trajectories], rank, number)
            for number, group in enumerate(batch.groups)
        ]
        sampled, kept_tokens = map(list, zip(*self.processes.gather((mine, sum(map(len, prefilled)))), strict=True))
        # A prefill that kept its graph is computed again if its group is no longer the first.
        layout = even_layout(sampled, micro_batches, cost_of_change=max(kept_tokens) / 3)
        moved = sum(load.rank != target for target, own in enumerate(layout) for load in own)
        self.report("balancing/moved_groups", moved)
        if layout is sampled:
            return batch
        arrived = self._exchange(batch.groups, layout)
        groups = [batch.groups[load.number] if load.rank == rank else arrived[load] for load in layout[rank]]
        width = max(len(one.token_ids) for group in groups for one in group.trajectories)
        return RolloutBatch(groups, batch.loss_tokens, width, as_sampled=batch)

    def _exchange(self, groups: Sequence[TrajectoryGroup], layout: Layout) -> dict[Load, TrajectoryGroup]:
        moves = [(load, target) for target, own in enumerate(layout) for load in own if load.rank != target]
        moves.sort(key=lambda move: move[0].number)  # so that those in transit are for many processes
        arrived, spill = dict[Load, TrajectoryGroup](), Spill()
        for start in range(0, len(moves), _GROUPS_AT_ONCE):
            in_transit = moves[start : start + _GROUPS_AT_ONCE]
            parcels: list[dict[Load, TrajectoryGroup]] = [{} for _ in layout]
            for load, target in in_transit:
                if load.rank == self.processes.rank:
                    parcels[target][load] = _for_scoring(groups[load.number], None)
            for source in sorted({load.rank for load, _ in in_transit}):
                parcel = self.processes.scatter(parcels, source)
                arrived |= {load: _for_scoring(group, spill) for load, group in parcel.items()}
        return arrived


def _load_of(group: TrajectoryGroup, wanted: Sequence[bool], rank: int, number: int) -> Load:
    scored = by_prompt([one for one, is_wanted in zip(group.trajectories, wanted, strict=True) if is_wanted])
    tokens = sum(
        len(own[0].prompt) + added_tokens(list(dict.fromkeys(hashable(c) for one in own for _, c in one.contexts)))
        for own in scored
    )
    return Load(rank, number, tokens, sum(len(own[0].prompt) for own in by_prompt(group.trajectories)))


def _for_scoring(group: TrajectoryGroup, spill: Spill | None) -> TrajectoryGroup:
    """A copy with only what scoring reads. Its pixels are in `spill`, or else in memory."""

    def bare(prompt: Shown) -> Shown:
        inputs, features = dict(prompt.image_inputs), in_memory(prompt.image_features)
        plain = replace(prompt, image_inputs=inputs, image_features=features, unprocessed=None)
        return plain if spill is None else plain.spilled(spill)

    bare_once = functools.cache(bare)  # a screenshot is in several contexts
    example = Example(group.row.example.place, "", None, "", (), {})
    prompts = dict.fromkeys(one.prompt for one in group.trajectories)
    rows = {prompt: LoadedRow(example, [], bare(prompt), {}) for prompt in prompts}
    trajectories = [
        replace(
            one.with_observations(bare_once),
            row=rows[one.prompt],
            completion=None,
            logged={},
            episode=None,
            turns=[replace(turn, parts=()) for turn in one.turns],
        )
        for one in group.trajectories
    ]
    return TrajectoryGroup(group.example_id, trajectories[0].row, trajectories)

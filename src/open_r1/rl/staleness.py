"""`--max_staleness`: a source of rollouts that starts later steps' groups early, and goes on with them after updates.

A batch starts at the first step from which its last use is within the bound. Batches are trained on whole, and in the
plain run's order: with the bound used up, a group that came sooner would push an older one past it. So no step
favours short answers, and a checkpoint needs nothing new. What was in flight is sampled again.

The loss corrects for the older weights with `losses.stale_ratio`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from open_r1.dataset.loading import EpochSampler, ExampleId
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.samplers import Flight, OnEnd
from open_r1.rl.types import TrajectoryGroup, trajectories_of
from open_r1.runs.options import batch_lifetime
from open_r1.tools.interaction import closing
from open_r1.utils.errors import UsageError


@dataclass(frozen=True)
class Schedule:
    """Which optimizer steps train on which batch of rollouts. Both are counted from 0, through all epochs."""

    batches_in_an_epoch: int
    lifetime: int  # the micro-batches that one batch feeds
    accumulation_steps: int

    def step_of(self, batch: int, micro_batch: int = 0) -> int:
        """Return the step of one of a batch's micro-batches. An epoch ends its last step, however short."""
        epochs, earlier = divmod(batch, self.batches_in_an_epoch)
        steps_in_an_epoch = math.ceil(self.batches_in_an_epoch * self.lifetime / self.accumulation_steps)
        return epochs * steps_in_an_epoch + (earlier * self.lifetime + micro_batch) // self.accumulation_steps

    def earlier_in_its_step(self, batch: int) -> int:
        """Count the earlier batches that begin in the same step."""
        step = self.step_of(batch)
        return len(list(itertools.takewhile(lambda other: self.step_of(other) == step, reversed(range(batch)))))

    def in_flight(self, due: int, now: int, max_staleness: int, end: int) -> range:
        """Return the batch that is `due` at step `now`, and the later ones that may have started by then."""

        def must_wait(batch: int) -> bool:
            return self.step_of(batch, self.lifetime - 1) - now > max_staleness or self.step_of(batch) >= end

        return range(due, next(filter(must_wait, itertools.count(due + 1))))


class StaleRollouts(RolloutSource):
    """Keeps as many batches in flight as the bound allows. Validation and dynamic sampling's further rows are fresh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flights: dict[int, Flight] = {}  # by batch, the oldest first

    def next_groups(self, example_ids: Sequence[ExampleId]) -> list[TrajectoryGroup]:
        if not self.policy.is_training:
            return super().next_groups(example_ids)
        context, sizes, order = self.context, self.context.sizes, self._order
        lifetime = batch_lifetime(sizes)
        schedule = Schedule(order.batches_in_an_epoch, lifetime, sizes.gradient_accumulation_steps)
        due = order.batch_of(self.run.rows.indexes(example_ids)[0])
        now = schedule.step_of(due, context.micro_batches_done % lifetime)
        shift = context.global_step - now  # 0, unless an epoch was cut short or begun again
        end = context.loop().trainer_state.max_steps - shift
        batches = schedule.in_flight(due, now, self.run.options.max_staleness, end)[: self.sampler.most_batches]

        if due != next(iter(self._flights), None):  # none has started, or a callback has ended the oldest's epoch
            self.close()
            self.sampler.begin_flights()
        for batch in itertools.filterfalse(self._flights.__contains__, batches):
            offered = self.run.rows.training_ids(self._rows_of(batch), context.group_size)
            groups = self._training_groups(
                self.row_choice.choose(offered, context.micro_batches_done + (batch - due) * lifetime)
            )
            step = max(schedule.step_of(batch), now) + shift
            self._flights[batch] = self._started(Flight(groups, step, schedule.earlier_in_its_step(batch)))
        if self.functions.next_rows_func is None and schedule.step_of(batches.stop) < end:
            self.run.rows.load_ahead(self._rows_of(batches.stop))
        return self._flights[due].groups

    def close(self) -> None:
        self.sampler.drop_flights()
        with closing(self.run.interaction):
            for batch in list(self._flights):
                self._take(batch)

    @property
    def _order(self) -> EpochSampler:
        if self.run.rows.order is None:
            raise UsageError(
                "--max_staleness must know the rows to come, and `_get_train_sampler` is overridden. "
                "Choose rows with --next_rows_func."
            )
        return self.run.rows.order

    def _rows_of(self, batch: int) -> Sequence[int]:
        return self.run.processes.block(self._order.batch(batch))

    def _started(self, flight: Flight) -> Flight:
        if (interaction := self.run.interaction) is not None:
            with interaction.closing():  # if a reset fails
                self.sampler.begin_episodes(flight.groups)
                flight.environments = interaction.hand_over()
        return flight

    def _take(self, batch: int) -> Flight:
        """Take a batch out of flight. Its environments close when the enclosing `closing` ends."""
        flight = self._flights.pop(batch)
        if self.run.interaction is not None:
            self.run.interaction.take_back(flight.environments)
        return flight

    def _sample(self, groups: Sequence[TrajectoryGroup], on_end: OnEnd | None) -> None:
        due = next((batch for batch, flight in self._flights.items() if flight.groups is groups), None)
        if due is None:
            super()._sample(groups, on_end)
        else:
            self.sampler.finish_flight(self._take(due), list(self._flights.values()), on_end)
        if self.policy.is_training:
            step = self.context.global_step
            for one in trajectories_of(groups):
                one.drawn_at = torch.full((len(one.token_ids),), step) if one.drawn_at is None else one.drawn_at
                one.is_stale = one.drawn_at < step

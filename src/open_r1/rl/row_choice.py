"""Choosing each batch's rows from what earlier rows earned: by `--curriculum`, or by a `--next_rows_func`."""

import json
import numbers
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from open_r1.dataset.loading import ExampleId
from open_r1.rl.advantages import total_rewards
from open_r1.rl.context import StepContext
from open_r1.rl.curriculum import Curriculum
from open_r1.rl.functions import UserFunction, UserFunctions
from open_r1.rl.types import TrajectoryGroup, rewards_of
from open_r1.runs.setup import RunSetup

_FILE = "row_history.json"


class Visit(NamedTuple):
    """One group that was sampled."""

    step: int
    row: int
    rewards: list[float]  # each completion's weighted sum, or NaN


class RowChoice:
    """Chooses each batch's rows. With neither flag, it leaves the data loader's rows as they are."""

    def __init__(self, context: StepContext, run: RunSetup, functions: UserFunctions) -> None:
        self._context = context
        self._run = run
        self._functions = functions
        self._chooses = run.options.curriculum or functions.next_rows_func is not None
        self._start_from([])

    def _start_from(self, history: Sequence[Visit]) -> None:
        self.history: list[Visit] = []
        self._curriculum = Curriculum(self._run.options.curriculum_exploration)
        self._add(history)

    def _add(self, visits: Sequence[Visit]) -> None:
        self.history += visits
        for visit in visits:
            self._curriculum.observe(visit.row, visit.rewards)

    def choose(self, offered: Sequence[ExampleId], micro_batch: int) -> Sequence[ExampleId]:
        """Return this process's part of the rows that the first one chooses, for the batch that begins there."""
        if not self._chooses:
            return offered
        rows, processes, size = self._run.rows, self._run.processes, self._context.group_size
        scheduled = [index for indexes in processes.gather(rows.indexes(offered)[::size]) for index in indexes]
        with self._context.interruptions.failing_together():
            chosen = self._chosen(scheduled, micro_batch) if processes.rank == 0 else []
        chosen = processes.gather(chosen)[0]
        if self._run.options.curriculum:
            self._context.report("curriculum/skipped_ratio", len(set(scheduled) - set(chosen)) / len(scheduled))
        return rows.training_ids(processes.block(chosen), size)

    def _chosen(self, scheduled: Sequence[int], micro_batch: int) -> list[int]:
        """Ask the curriculum or the function. They take rows' numbers, and the loader indexes among usable rows."""
        usable, function = self._run.rows.checked[0].usable, self._functions.next_rows_func
        rows, rng = [usable[index] for index in scheduled], random.Random(f"{self._run.data_seed}/{micro_batch}")
        chosen = self._curriculum.choose(rows, usable, rng) if function is None else self._ask(function, rows, rng)
        index_of = {row: index for index, row in enumerate(usable)}
        return [index_of[row] for row in chosen]

    def _ask(self, function: UserFunction, scheduled: list[int], rng: random.Random) -> Sequence[int]:
        checked = self._run.rows.checked[0]
        usable = set(checked.usable)
        context = {"history": tuple(self.history), "usable_rows": list(checked.usable), "examples": checked.examples}
        chosen = function(list(scheduled), **context, rng=rng)
        chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        if not isinstance(chosen, Sequence) or len(chosen) != len(scheduled):
            raise function.failure(f"returned {chosen!r:.60}, and must return a list of {len(scheduled)} rows")
        for row in chosen:
            if not isinstance(row, numbers.Integral) or row not in usable:
                raise function.failure(f"chose {row!r:.60}, which is not one of `usable_rows`")
        return chosen

    def remember(self, groups: Sequence[TrajectoryGroup]) -> None:
        if not self._chooses:
            return
        step, weights, visits = self._context.global_step + 1, self._context.reward_settings().weights, []
        for group in groups:
            rewards = total_rewards(rewards_of(group.trajectories), weights)
            visits.append(Visit(step, group.row.example.place.row, rewards.tolist()))
        self._add([visit for of_process in self._run.processes.gather(visits) for visit in of_process])

    def state_now(self) -> Callable[[], None]:
        """Return a function that forgets the visits that come after now."""
        count = len(self.history)
        return lambda: self._start_from(self.history[:count])

    def save(self, checkpoint: Path) -> None:
        if self.history and self._run.processes.rank == 0:
            (checkpoint / _FILE).write_text(json.dumps(self.history))

    def restore(self, checkpoint: Path) -> None:
        """Read the history. A curriculum on other rows starts afresh, since that says nothing about them."""
        file = checkpoint / _FILE
        starts_afresh = self._run.options.curriculum and self._run.identity.resumption.has_other_rows
        saved = json.loads(file.read_text()) if file.exists() and not starts_afresh else []
        self._start_from([Visit(*visit) for visit in saved])

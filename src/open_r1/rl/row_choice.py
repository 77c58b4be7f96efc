"""`--next_rows_func`: a user's function chooses each batch's rows, from what earlier rows earned."""

import json
import numbers
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from open_r1.rl.advantages import total_rewards
from open_r1.rl.functions import UserFunction, UserFunctions
from open_r1.rl.types import TrajectoryGroup

if TYPE_CHECKING:
    from open_r1.trainer.rows import Handle
    from open_r1.trainer.run import Run

_FILE = "row_history.json"


class Visit(NamedTuple):
    """One group that was sampled."""

    step: int
    row: int
    rewards: list[float]  # each completion's weighted sum, or NaN


class RowChoice:
    """Without a function, it leaves the data loader's rows as they are and remembers nothing."""

    def __init__(self, trainer: Any, run: "Run", functions: UserFunctions) -> None:
        self.history: list[Visit] = []
        self._trainer = trainer
        self._run = run
        self._functions = functions

    def choose(self, offered: Sequence["Handle"]) -> Sequence["Handle"]:
        """This process's part of what the function chooses on the first one."""
        if self._functions.next_rows_func is None:
            return offered
        rows, processes, size = self._run.rows, self._run.processes, self._trainer.num_generations
        scheduled = [index for indexes in processes.gather(rows.indexes(offered)[::size]) for index in indexes]
        with self._functions.failing_together():
            chosen = self._chosen(self._functions.next_rows_func, scheduled) if processes.rank == 0 else []
        count = len(scheduled) // processes.count
        return rows.training_handles(processes.gather(chosen)[0][processes.rank * count :][:count], size)

    def _chosen(self, function: UserFunction, scheduled: Sequence[int]) -> list[int]:
        """The function speaks of rows by their number in the data, and we by their index among the usable ones."""
        screened = self._run.rows.screened[0]
        index_of = {row: index for index, row in enumerate(screened.usable)}
        chosen = function(
            [screened.usable[index] for index in scheduled],
            history=tuple(self.history),
            usable_rows=list(index_of),
            examples=screened.examples,
            rng=random.Random(f"{self._run.data_seed}/{self._trainer._step}"),
        )
        chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        if not isinstance(chosen, Sequence) or len(chosen) != len(scheduled):
            raise function.failure(f"returned {chosen!r:.60}, and must return a list of {len(scheduled)} rows")
        for row in (row for row in chosen if not isinstance(row, numbers.Integral) or row not in index_of):
            raise function.failure(f"chose {row!r:.60}, which is not one of `usable_rows`")
        return [index_of[row] for row in chosen]

    def remember(self, groups: Sequence[TrajectoryGroup]) -> None:
        if self._functions.next_rows_func is None:
            return
        step, weights, visits = self._trainer.state.global_step + 1, self._trainer.reward_weights, []
        for group in groups:
            rewards = total_rewards(torch.tensor([trajectory.rewards for trajectory in group.trajectories]), weights)
            visits.append(Visit(step, group.row.example.place.row, rewards.tolist()))
        self.history += [visit for of_process in self._run.processes.gather(visits) for visit in of_process]

    def state_now(self) -> Callable[[], None]:
        """A function that forgets the visits that come after now."""
        count = len(self.history)
        return lambda: setattr(self, "history", self.history[:count])

    def save(self, checkpoint: Path) -> None:
        if self.history and self._run.processes.rank == 0:
            (checkpoint / _FILE).write_text(json.dumps(self.history))

    def restore(self, checkpoint: Path) -> None:
        file = checkpoint / _FILE
        self.history = [Visit(*visit) for visit in json.loads(file.read_text())] if file.exists() else []

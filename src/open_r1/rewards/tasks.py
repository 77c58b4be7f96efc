"""Which rewards grade which rows, and at what weight."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from open_r1.data.tasks import NO_TASK, Task
from open_r1.rewards.lookup import find_rewards, is_built_in
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)


class Term(NamedTuple):
    """A part of the weighted sum. A reward that tasks weigh differently is one term for each weight."""

    reward: Any
    weight: float


class TaskRewards:
    """The run's rewards, and those that tasks have in their place."""

    def __init__(
        self,
        rewards: Sequence[Any],
        weights: Sequence[float] | None = None,
        tasks: Iterable[Task] = (),
        max_completion_length: int | None = None,
        judge: Any = None,
    ) -> None:
        self._run_rewards = list(rewards)
        self._found = {name: reward for reward in rewards if (name := getattr(reward, "found_as", None))}
        self._finding = max_completion_length, judge
        self.terms = list(map(Term, rewards, weights or [1.0] * len(rewards)))
        self._term_indexes = {NO_TASK: list(range(len(rewards)))}
        for task in tasks:
            self.term_indexes(task)

    def of(self, task: Task) -> list[Any]:
        """The rewards of a task's rows."""
        return self.named(task.reward_funcs) if task.reward_funcs else self._run_rewards

    def named(self, names: Sequence[str]) -> list[Any]:
        for name in names:
            if name not in self._found:
                if not is_built_in(name):
                    logger.info(f"Loading the reward {name}, which a task names.")
                (self._found[name],) = find_rewards([name], *self._finding)
        return [self._found[name] for name in names]

    def term_indexes(self, task: Task) -> list[int]:
        """Return the indexes of the `terms` that apply to a task's rows."""
        if not (task.reward_funcs or task.reward_weights):
            return self._term_indexes[NO_TASK]
        if task not in self._term_indexes:
            rewards = self.of(task)
            weights = task.reward_weights or [1.0] * len(rewards)
            if len(weights) != len(rewards):
                raise UsageError(f"A task has the reward_weights {list(weights)}, for {len(rewards)} reward_funcs.")
            terms = list(map(Term, rewards, weights))
            if len({id(reward) for reward in rewards}) < len(rewards):
                raise UsageError(f"A task names a reward twice: {' '.join(task.reward_funcs or ())}.")
            self.terms += [term for term in terms if term not in self.terms]
            self._term_indexes[task] = [self.terms.index(term) for term in terms]
        return self._term_indexes[task]

    @property
    def first_terms(self) -> list[int]:
        """For each term, the first that has its reward. The run's own each stand for themselves."""
        rewards = [term.reward for term in self.terms]
        return [
            index if index < len(self._run_rewards) else rewards.index(reward) for index, reward in enumerate(rewards)
        ]

    @property
    def functions(self) -> list[Any]:
        """Each reward once."""
        return list({id(term.reward): term.reward for term in self.terms}.values())

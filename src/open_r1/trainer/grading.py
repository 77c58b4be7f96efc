"""Grading a batch's completions, each with its task's rewards."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from trl.chat_template_utils import parse_response

from open_r1.data.tasks import NO_TASK
from open_r1.data.turns import reward_columns
from open_r1.errors import UsageError
from open_r1.modeling.prompt import all_token_ids
from open_r1.overrides import replaced
from open_r1.rewards.builtin import accuracy_reward
from open_r1.rewards.calling import RewardCaller
from open_r1.rewards.judge import Judge
from open_r1.rewards.tasks import TaskRewards
from open_r1.rl.types import Trajectory, TrajectoryGroup, trajectories_of
from open_r1.trainer.survival import Interruptions
from open_r1.trainer.validation import is_function

_EXAMPLE = "open_r1_example"  # among a completion's columns: which row it answers, for its task and for errors
_NOT_COLUMNS = ("prompt", "completion", "completion_ids", _EXAMPLE)


class Grading:
    """The trainer's `reward_funcs` and `reward_weights` are the terms of `tasks`, and any that were added later."""

    def __init__(self, trainer: Any, tasks: TaskRewards, interruptions: Interruptions, timeout: float | None) -> None:
        self.tasks = tasks
        self.call = RewardCaller(timeout, lambda: interruptions.is_terminating)
        self._trainer = trainer
        self._interruptions = interruptions

    @property
    def group_size(self) -> int:
        return self._trainer.num_generations if self._trainer.model.training else self._trainer.num_generations_eval

    @property
    def names(self) -> list[str]:
        """Each term's name in the records. Those of one reward at several weights share it."""
        names, first = self._trainer.reward_func_names, self.tasks.first_terms
        return [names[first[place]] if place < len(first) else name for place, name in enumerate(names)]

    def grade(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Give each trajectory its rewards, through the trainer's `_calculate_rewards`, which a subclass may wrap."""
        trainer, trajectories = self._trainer, trajectories_of(groups)
        rows, completions = [one.row for one in trajectories], list(map(self._completion, trajectories))
        inputs = [
            {"prompt": row.example.prompt, **row.reward_columns, _EXAMPLE: row.example}
            | reward_columns(one.turns, one.episode and one.episode.instance)
            for row, one in zip(rows, trajectories, strict=True)
        ]
        prompts, token_ids = [row.reward_prompt for row in rows], [all_token_ids(t.transcript) for t in trajectories]
        with trainer.meter.phase("rewards"):
            everyones = trainer._calculate_rewards(inputs, prompts, completions, token_ids)
        mine = everyones.split(len(rows))[trainer.accelerator.process_index].tolist()

        logged = {name: values for name, values in trainer._pending_extra_logs.items() if len(values) == len(rows)}
        for name in trainer._pending_extra_logs.keys() - logged.keys() if trainer.log_completions else ():
            raise UsageError(f"log_extra must be given one value of {name} for each of the {len(rows)} completions.")
        trainer._pending_extra_logs.clear()
        for place, trajectory in enumerate(trajectories):
            trajectory.completion, trajectory.rewards = completions[place], mine[place]
            trajectory.logged = {name: values[place] for name, values in logged.items()}

    def _completion(self, trajectory: Trajectory) -> Any:
        """The completion as TRL gives it to rewards, but with its thinking and a `<think>` that the template opens."""
        if trajectory.turns:
            return [turn.message() for turn in trajectory.turns]
        row, tokenizer = trajectory.row, self._trainer._tokenizer
        text = row.reply_text(tokenizer, trajectory.token_ids)
        if isinstance(row.example.prompt, str):
            return text
        if not any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
            return [{"role": "assistant", "content": text}]
        message = parse_response(tokenizer, trajectory.token_ids, prefix=row.prompt.token_ids.tolist())
        has_thinking = row.opening or message.keys() & {"reasoning_content", "thinking"}
        return [message | {"content": text} if has_thinking else message]

    def rewards_per_func(
        self,
        inputs: Sequence[Mapping[str, Any]],
        prompts: Any,
        completions: Any,
        completion_ids: Any,
        trls_calculate_rewards: Callable[..., Tensor],
    ) -> Tensor:
        """(completions of all processes, terms), with NaN where a term does not apply."""
        trainer, count = self._trainer, len(completions)
        names, rewards = trainer.reward_func_names, trainer.reward_funcs
        if not rewards:
            return torch.zeros(count * trainer.accelerator.num_processes, 0)
        examples = [columns.get(_EXAMPLE) for columns in inputs]
        places = [self.tasks.places(example.settings if example else NO_TASK) for example in examples]
        applies = {
            name: [i in of_row or i >= len(self.tasks.terms) for of_row in places] for i, name in enumerate(names)
        }
        column_names = dict.fromkeys(name for columns in inputs for name in columns if name not in _NOT_COLUMNS)
        arguments = {
            "group_index": [place // self.group_size for place in range(count)],
            **{name: [columns.get(name) for columns in inputs] for name in column_names},
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "trainer_state": trainer.state,
            "log_metric": lambda name, value: trainer._log_metric(name, float(value)),
            "log_extra": trainer._log_completion_extra,
        }
        functions = {name: reward for name, reward in zip(names, rewards, strict=True) if is_function(reward)}
        row_names = [example.place if example else f"completion {place}" for place, example in enumerate(examples)]
        with self._interruptions.failing_together():
            values = self.call(functions, arguments, row_names, applies)
        # Beside other rewards, a missing verdict would add 0 to the sum, as a wrong answer does. So it is marked as
        # infinite, which no reward may return, and leaves its completion with no reward at all.
        for name, reward in functions.items():
            if isinstance(reward, Judge) or reward is accuracy_reward:
                for i, columns in enumerate(inputs):
                    has_solution = isinstance(reward, Judge) or columns.get("solution") is not None
                    if values[name][i] is None and applies[name][i] and has_solution:
                        values[name][i] = math.inf

        # TRL runs its own kind of reward model, and gathers.
        given = [
            _returning(values[name]) if name in values else model for name, model in zip(names, rewards, strict=True)
        ]
        with replaced(trainer, reward_funcs=given):
            everyones = trls_calculate_rewards([{}] * count, prompts, completions, completion_ids)
        everyones = everyones.masked_fill(everyones.isinf().any(1, keepdim=True), torch.nan)
        if len(values) == len(names):
            return everyones
        mask = torch.tensor(list(applies.values()), device=everyones.device).T.contiguous()
        return everyones.where(trainer.accelerator.gather(mask), torch.nan)


def _returning(values: list[float | None]) -> Any:
    return lambda **_: values

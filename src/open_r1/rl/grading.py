"""Grading a batch's completions, each with its task's rewards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl.chat_template_utils import parse_response

from open_r1.data.tasks import NO_TASK
from open_r1.data.turns import after_the_prompt, reward_columns
from open_r1.modeling.prompt import all_token_ids
from open_r1.rewards.builtin import accuracy_reward
from open_r1.rewards.calling import RewardCaller, Values
from open_r1.rewards.early import EarlyCalls, Log, grades_early
from open_r1.rewards.judge import Judge
from open_r1.rewards.lookup import is_function
from open_r1.rewards.tasks import TaskRewards
from open_r1.rl.context import StepContext
from open_r1.rl.types import Trajectory, TrajectoryGroup, trajectories_of
from open_r1.runs.meter import StepMeter
from open_r1.runs.setup import RunSetup
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced

_EXAMPLE = "open_r1_example"  # among a completion's columns: which row it answers, for its task and for errors
_NOT_COLUMNS = ("prompt", "completion", "completion_ids", _EXAMPLE)

_Graded = tuple[dict[str, Any], Any, Any, list[int]]  # one completion's columns, its prompt, itself and its tokens


class Grading:
    """Calls the rewards on a batch. Their terms are those of `tasks`, and any that were added later."""

    def __init__(self, context: StepContext, tasks: TaskRewards, run: RunSetup, meter: StepMeter) -> None:
        self.tasks = tasks
        self.call = RewardCaller(run.options.reward_timeout, lambda: context.interruptions.is_terminating)
        # What `grade` calls. A trainer puts its own method here, which a subclass may wrap.
        self.calculate: Callable[..., Tensor] = lambda *arguments: self.call_functions(*arguments)[0]
        self.logged_metrics: dict[str, list[float]] = defaultdict(list)  # by `log_metric`
        self.logged_columns: dict[str, list[Any]] = defaultdict(list)  # by `log_extra`
        self._context, self._run, self._meter = context, run, meter
        self._early: EarlyCalls | None = None  # for the next `grade`
        self._under_way: tuple[EarlyCalls, Sequence[Trajectory]] | None = None  # during it

    @property
    def names(self) -> list[str]:
        """Each term's name in the records. Those of one reward at several weights share it."""
        names, first = self._context.reward_settings().names, self.tasks.first_terms
        return [names[first[index]] if index < len(first) else name for index, name in enumerate(names)]

    @contextmanager
    def as_groups_end(self) -> Iterator[Callable[[TrajectoryGroup], None]]:
        """Give a function that starts on a group's rewards. It must get every group of the next `grade`."""
        settings = self._context.reward_settings()
        functions = {n: one for n, one in zip(settings.names, settings.functions, strict=True) if grades_early(one)}
        if not functions:
            yield lambda group: None
            return

        def call(graded: Sequence[_Graded], log_metric: Log, log_extra: Log) -> dict[str, Values]:
            arguments, rows, applies = self._call_for(*map(list, zip(*graded, strict=True)))
            return self.call(functions, arguments | {"log_metric": log_metric, "log_extra": log_extra}, rows, applies)

        with closing(early := EarlyCalls(list(functions), call)):
            yield lambda group: early.add({one: self._graded(one) for one in group.trajectories})
        self._early = early

    def grade(self, groups: Sequence[TrajectoryGroup]) -> None:
        """Give each trajectory its rewards."""
        trajectories = trajectories_of(groups)
        inputs, prompts, completions, token_ids = map(list, zip(*map(self._graded, trajectories), strict=True))
        early, self._early = self._early, None
        with self._meter.phase("rewards"), replaced(self, _under_way=early and (early, trajectories)):
            rewards = self.calculate(inputs, prompts, completions, token_ids).tolist()

        logged = {name: values for name, values in self.logged_columns.items() if len(values) == len(trajectories)}
        if self._run.args.log_completions and (uneven := self.logged_columns.keys() - logged.keys()):
            raise UsageError(
                f"log_extra must be given one value of {min(uneven)} for each of the {len(trajectories)} completions."
            )
        self.logged_columns.clear()
        for index, trajectory in enumerate(trajectories):
            trajectory.completion, trajectory.rewards = completions[index], rewards[index]
            trajectory.logged = {name: values[index] for name, values in logged.items()}

    def call_functions(
        self, inputs: Sequence[Mapping[str, Any]], prompts: Any, completions: Any, completion_ids: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the rewards that are functions, and which terms apply. Both are (completions, terms).

        A reward is NaN where it does not apply, and for a term that is no function.
        """
        settings, count = self._context.reward_settings(), len(completions)
        arguments, row_names, applies = self._call_for(inputs, prompts, completions, completion_ids)
        named = zip(settings.names, settings.functions, strict=True)
        functions = {name: reward for name, reward in named if is_function(reward)}
        early, keys = self._under_way or (None, ())
        under_way = {name: partial(early.values, name, keys) for name in early.names} if early else {}
        with self._context.interruptions.failing_together():
            values = self.call(functions, arguments, row_names, applies, under_way)
        if early is not None:
            early.replay_logs(keys, arguments["log_metric"], arguments["log_extra"])

        rewards = torch.full((count, len(applies)), torch.nan)
        mask = torch.tensor(list(applies.values()), dtype=torch.bool).view(len(applies), count).T
        has_solution = torch.tensor([columns.get("solution") is not None for columns in inputs])
        for term, name in enumerate(applies):
            if name in functions:
                rewards[:, term] = torch.tensor([torch.nan if value is None else value for value in values[name]])
            # Beside other rewards, a missing verdict would add 0 to the sum, as a wrong answer does.
            if isinstance(reward := functions.get(name), Judge) or reward is accuracy_reward:
                is_missing = mask[:, term] & rewards[:, term].isnan() & (has_solution | isinstance(reward, Judge))
                mask = mask & ~is_missing.unsqueeze(1)
        return rewards.where(mask, torch.nan), mask

    def _call_for(
        self, inputs: Sequence[Mapping[str, Any]], prompts: Any, completions: Any, completion_ids: Any
    ) -> tuple[dict[str, Any], list[object], dict[str, list[bool]]]:
        """Return the functions' arguments, each completion's row, and by term the completions that it applies to."""
        examples = [columns.get(_EXAMPLE) for columns in inputs]
        terms = [self.tasks.term_indexes(example.settings if example else NO_TASK) for example in examples]
        applies = {
            name: [term in of_row or term >= len(self.tasks.terms) for of_row in terms]
            for term, name in enumerate(self._context.reward_settings().names)
        }
        column_names = dict.fromkeys(name for columns in inputs for name in columns if name not in _NOT_COLUMNS)
        arguments = {
            "group_index": [index // self._context.group_size for index in range(len(completions))],
            **{name: [columns.get(name) for columns in inputs] for name in column_names},
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "trainer_state": self._context.loop().trainer_state,
            "log_metric": lambda name, value: self.logged_metrics[name].append(float(value)),
            "log_extra": lambda name, values: self.logged_columns[name].extend(values),
        }
        rows = [example.place if example else f"completion {index}" for index, example in enumerate(examples)]
        return arguments, rows, applies

    def _graded(self, trajectory: Trajectory) -> _Graded:
        row, episode = trajectory.row, trajectory.episode
        columns = {"prompt": row.example.prompt, **row.reward_columns, _EXAMPLE: row.example}
        columns |= reward_columns(trajectory.turns, episode and episode.instance)
        return columns, row.reward_prompt, self._completion(trajectory), all_token_ids(trajectory.transcript)

    def _completion(self, trajectory: Trajectory) -> Any:
        """Return the completion in TRL's form, but with its thinking, and any `<think>` that the template opened."""
        if trajectory.turns:
            return [turn.message() for turn in after_the_prompt(trajectory.turns)]
        row, tokenizer = trajectory.row, self._run.setup.encoder.tokenizer
        text = row.reply_text(tokenizer, trajectory.token_ids)
        if isinstance(row.example.prompt, str):
            return text
        if not any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
            return [{"role": "assistant", "content": text}]
        message = parse_response(tokenizer, trajectory.token_ids, prefix=row.prompt.token_ids.tolist())
        has_thinking = row.opening or message.keys() & {"reasoning_content", "thinking"}
        return [message | {"content": text} if has_thinking else message]

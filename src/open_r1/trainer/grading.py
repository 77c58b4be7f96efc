"""Grading a batch of completions, each with its task's rewards, and logging each task's accuracy."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from open_r1.evaluation.predictions import CORRECT_THRESHOLD
from open_r1.evaluation.stats import wilson_interval
from open_r1.modeling.rows import LoadedRow
from open_r1.overrides import replaced
from open_r1.rewards.lookup import deciding_reward
from open_r1.trainer.assembly import Assembled
from open_r1.trainer.batches import Generation
from open_r1.trainer.validation import is_function


class Grading(Assembled):
    """A base of `Qwen2VLGRPOTrainer`."""

    def _rewards_of_all_ranks(self, rows: Sequence[LoadedRow], completions: Any, completion_ids: Any) -> Tensor:
        """(completions, terms), with NaN where a term does not apply."""
        # TRL's text lacks a `<think>` that the chat template opened, and its parser drops the thinking.
        completions = [
            _with_text(own, row.reply_text(self._tokenizer, ids)) if row.opening or _is_parsed(own) else own
            for row, own, ids in zip(rows, completions, completion_ids, strict=True)
        ]
        prompts, names = [row.reward_prompt for row in rows], self.reward_func_names
        tasks, group_size = (
            self._task_rewards,
            self.num_generations if self.model.training else self.num_generations_eval,
        )
        places = [tasks.places(row.example.settings) for row in rows]
        applies = {name: [i in own or i >= len(tasks.terms) for own in places] for i, name in enumerate(names)}
        functions = {name: reward for name, reward in zip(names, self.reward_funcs, strict=True) if is_function(reward)}

        metrics, extras = defaultdict[str, list[float]](list), defaultdict[str, list[Any]](list)
        columns = {name: [row.reward_columns[name] for row in rows] for name in rows[0].reward_columns}
        arguments = {name: values for name, values in columns.items() if name not in ("prompt", "completion")} | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "group_index": columns.get("group_index") or [place // group_size for place in range(len(rows))],
            "trainer_state": self.state,
            "log_metric": lambda name, value: metrics[name].append(float(value)),
            "log_extra": lambda name, values: extras[name].extend(values),
        }
        with self._failing_on_all_ranks():
            values = self._call_rewards(functions, arguments, [row.example.place for row in rows], applies)
        self._log_on_all_ranks(metrics, extras, len(rows))

        # TRL runs its own kind of reward model, and gathers.
        given = [_returning(values[n]) if n in values else own for n, own in zip(names, self.reward_funcs, strict=True)]
        with replaced(self, reward_funcs=given):
            rewards = super()._calculate_rewards([{}] * len(rows), prompts, completions, completion_ids)
        if len(values) == len(names):
            return rewards
        mask = torch.tensor(list(applies.values()), device=rewards.device).T.contiguous()
        return rewards.where(self.accelerator.gather(mask), torch.nan)

    def _log_on_all_ranks(self, metrics: dict[str, list[float]], extras: dict[str, list[Any]], count: int) -> None:
        """TRL gathers each name by itself, and would hang on one that only some rank's tasks have logged."""
        shares = self._processes.gather((dict(metrics), list(extras)))
        for name in sorted({name for logged, _ in shares for name in logged}):
            self._log_metric(name, statistics.fmean(value for logged, _ in shares for value in logged.get(name, ())))
        for name in sorted({name for _, logged in shares for name in logged}):
            self._log_completion_extra(name, extras.get(name, [None] * count))

    @property
    def _recorded_reward_names(self) -> list[str]:
        """For each term. Those of one reward at several weights share a name."""
        names, first = self.reward_func_names, self._task_rewards.first_terms
        return [names[first[place]] if place < len(first) else name for place, name in enumerate(names)]

    def _merge_reward_metrics(self, generation: Generation) -> None:
        """TRL has logged each term by itself."""
        recorded, logged = self._recorded_reward_names, self._metrics["train" if self.model.training else "eval"]
        if recorded == self.reward_func_names:
            return
        rewards = torch.tensor([own for rank in self._processes.gather(generation.rewards) for own in rank])
        for term, name in zip(self.reward_func_names, recorded, strict=True):
            values = rewards[:, [own == name for own in recorded]].flatten()
            for statistic, value in (("mean", values.nanmean()), ("std", nanstd(values))):
                logged[f"rewards/{name}/{statistic}"][-1] = value.item()
                if term != name:
                    del logged[f"rewards/{term}/{statistic}"]

    def _report_tasks(self, generation: Generation) -> None:
        if not self._rows.screened[0].tasks:
            return
        tasks, verdicts = self._task_rewards, []
        for row, rewards in zip(generation.rows, generation.rewards, strict=True):
            own = tasks.of(row.example.settings)
            paid = rewards[tasks.places(row.example.settings)[own.index(deciding_reward(own))]]
            if row.example.task is not None and not math.isnan(paid):
                verdicts.append((row.example.task, float(paid >= CORRECT_THRESHOLD)))
        for task, is_correct in (verdict for rank in self._processes.gather(verdicts) for verdict in rank):
            self._report(f"tasks/{task}/accuracy", is_correct)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        by_task = {name: own for name, own in self._metrics["train"].items() if name.startswith("tasks/")}
        for name, verdicts in by_task.items() if self.model.training else ():
            groups = len(verdicts) / self.num_generations  # a group's completions are no independent trials
            interval = wilson_interval(statistics.fmean(verdicts) * groups, groups)
            logs.update(zip((f"{name}_low", f"{name}_high"), interval, strict=True))
        if by_task and self.model.training:
            logs["task_mean_accuracy"] = statistics.fmean(map(statistics.fmean, by_task.values()))
        super().log(logs, start_time)


def _is_parsed(completion: Any) -> bool:
    return not isinstance(completion, str) and "reasoning_content" in completion[-1]


def _with_text(completion: Any, text: str) -> Any:
    return text if isinstance(completion, str) else [*completion[:-1], completion[-1] | {"content": text}]


def _returning(values: list[float | None]) -> Any:
    return lambda **_: values

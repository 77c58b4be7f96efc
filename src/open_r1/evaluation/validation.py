"""Validation during training: the greedy answers, grader and files of `open-r1 eval`."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from open_r1.data.tasks import NO_TASK, Task
from open_r1.dataset.checking import CheckedRows
from open_r1.dataset.loading import ExampleId, key_of
from open_r1.evaluation import results
from open_r1.evaluation.answering import Answerer, Episodes
from open_r1.evaluation.predictions import Grader, Prediction
from open_r1.evaluation.score import ACCURACY, is_averaged
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.rows import LoadedRow
from open_r1.rewards.builtin import accuracy_reward
from open_r1.rewards.calling import RewardCaller
from open_r1.rewards.guards import reward_names
from open_r1.rewards.lookup import BUILT_IN, is_function, is_metric
from open_r1.rewards.tasks import TaskRewards, Term
from open_r1.rl.rollouts import RolloutSource
from open_r1.runs.folder import RunFolder
from open_r1.sampling.drawing import own_randomness
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_METRICS = ("accuracy", "reward", "format_failure_ratio", "cut_off_ratio")


def greedy_metrics(rewards: Sequence[Any], tasks: Iterable[str]) -> list[str]:
    of_tasks = [f"tasks/{task}/accuracy" for task in tasks]
    of_rewards = [f"rewards/{name}/mean" for name in reward_names(rewards)]
    own = ["score"] if is_averaged(reward_names([_deciding(rewards)])[0]) else []
    return [*_METRICS, *own, *of_rewards, *of_tasks, *(["task_mean_accuracy"] if of_tasks else [])]


def _deciding(rewards: Sequence[Any]) -> Any:
    return accuracy_reward if accuracy_reward in rewards else next(filter(is_metric, rewards), accuracy_reward)


class Validation:
    """One pass over the validation rows."""

    def __init__(
        self,
        answerer: Answerer,
        rewards: Sequence[Any],
        weights: Sequence[float],
        state: Any,
        tasks: TaskRewards | None = None,
        call: RewardCaller | None = None,
    ) -> None:
        """`rewards` and `weights` are the terms of `tasks`, if that is given."""
        self._tasks = tasks or TaskRewards(rewards, weights)
        self._terms = list(map(Term, rewards, weights))
        functions = [self._terms[index].reward for index in self._places(NO_TASK)]
        deciding = _deciding(functions)
        ordered = [deciding, *{id(reward): reward for reward in functions if reward is not deciding}.values()]
        self._answerer = answerer
        self._grader = Grader(
            ordered,
            trainer_state=state,
            tasks=self._tasks,
            call=call or RewardCaller(),
            skips_ungradable=deciding not in functions,
        )
        self._predictions: list[tuple[Prediction, dict[str, float]]] = []  # each with the weights of its rewards

    def answer(self, model: nn.Module, rows: Sequence[LoadedRow], episodes: Episodes | None = None) -> None:
        replies = self._answerer.replies(model, rows, episodes)
        predictions = self._grader.predictions(list(map(self._answerer.with_replies, rows, replies)))
        self._predictions += zip(predictions, (self._weights(row.example.settings) for row in rows), strict=True)

    def finish(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        processes: Processes,
        writing: AbstractContextManager[None] | None = None,
        rows: CheckedRows | None = None,
    ) -> dict[str, float]:
        """Write the files and return the metrics. The bad ones of `rows` count as wrong."""
        # The data loader repeats rows to give every process the same number of batches.
        by_row = {pair[0]["row"]: pair for pair in itertools.chain(*processes.gather(self._predictions))}
        predictions = [by_row[row][0] for row in sorted(by_row)]
        answered = len(predictions)
        predictions = predictions if rows is None else self._grader.with_failed(predictions, rows)
        built_in = {id(reward): name for name, reward in BUILT_IN.items()}
        named = zip(self._grader.rewards, reward_names(self._grader.rewards), strict=True)
        settings = {
            **settings,
            "reward_funcs": [built_in.get(id(reward), name) for reward, name in named],
            "skips_ungradable": self._grader.skips_ungradable,
        }
        summed = results.tally(predictions)
        if processes.rank == 0:
            with writing or nullcontext():
                results.save(folder, predictions, settings)
        if summed["unscored"] and self._grader.skips_ungradable:
            logger.warning(
                f"eval_accuracy leaves out {summed['unscored']} rows that the `accuracy` reward cannot grade."
            )
        weighted = [
            [p["rewards"][name] * weight for name, weight in weights.items() if p["rewards"][name] is not None]
            for p, weights in by_row.values()
        ]
        totals = [sum(terms) for terms in weighted if terms] + [0.0] * summed["failed_rows"]
        metrics = {
            "score": None if summed["metric"] == ACCURACY else summed["score"],
            "failed_rows": summed["failed_rows"] or None,
            "unscored_rows": summed["unscored"] if summed["unscored"] and summed["total"] else None,
            "accuracy": summed["accuracy"],
            "reward": sum(totals) / len(totals) if totals else None,
            "format_failure_ratio": summed["format_failures"] / answered,
            "cut_off_ratio": summed["cut_off"] / answered,
            "task_mean_accuracy": summed.get("task_mean_accuracy"),
            "tool_use_ratio": summed.get("tool_use_ratio"),
            **{f"rewards/{name}/mean": summed["rewards"][name] for _, weights in by_row.values() for name in weights},
        }
        for task, score in summed.get("by_task", {}).items():
            names = (f"tasks/{task}/accuracy{end}" for end in ("", "_low", "_high"))
            metrics |= zip(names, (score["accuracy"], *(score["interval"] or ())), strict=False)
        return {name: value for name, value in metrics.items() if value is not None}

    def _places(self, task: Task) -> list[int]:
        """The places of the terms that are functions and apply. Those added to the trainer later apply to all rows."""
        places = [*self._tasks.term_indexes(task), *range(len(self._tasks.terms), len(self._terms))]
        return [index for index in places if index < len(self._terms) and is_function(self._terms[index].reward)]

    def _weights(self, task: Task) -> dict[str, float]:
        rewards, weights = self._grader.rewards_named(task.reward_funcs), defaultdict[str, float](float)
        names = dict(zip(map(id, rewards), reward_names(rewards), strict=True))
        for reward, weight in (self._terms[index] for index in self._places(task)):
            if id(reward) in names:
                weights[names[id(reward)]] += weight
        return dict(weights)


class Validator:
    """Runs a `Validation` inside transformers' evaluation loop."""

    def __init__(self, rollouts: RolloutSource) -> None:
        self._context, self._run = rollouts.context, rollouts.run
        self._sampler, self._grading = rollouts.sampler, rollouts.grading

    @contextmanager
    def validating(self) -> Iterator[None]:
        run, grading, rewards = self._run, self._grading, self._context.reward_settings()
        self._answerer = Answerer(self._sampler.sampler, run.setup.encoder.tokenizer, interaction=run.interaction)
        terms = rewards.functions, rewards.weights.tolist(), self._context.loop().trainer_state
        self._validation = Validation(self._answerer, *terms, grading.tasks, grading.call)
        with self._sampler.holding_weights(), own_randomness(run.args.device):  # it must not change the run
            yield

    def answer(self, example_ids: Sequence[ExampleId]) -> None:
        with self._context.interruptions.failing_together():
            rows = list(dict.fromkeys(self._run.rows.load(example_ids)))
            episodes = self._answerer.begin(rows)
        # In this order, so that every rank lets go of the gathered weights before any raises.
        with self._context.interruptions.failing_together(), self._sampler.weights() as model:
            self._validation.answer(model, rows, episodes)

    def finish(
        self, first: ExampleId, run_folder: RunFolder, prompt_settings: PromptSettings, prefix: str
    ) -> dict[str, float]:
        """Write the files of the dataset whose `first` row that is, and return its metrics."""
        run, step = self._run, self._context.global_step
        rows = run.rows.checked[key_of(first)[0]]
        folder = run_folder.validation / f"step-{step}{prefix.removeprefix('eval')}"
        settings = asdict(prompt_settings) | {
            "model_name_or_path": run.args.output_dir,
            "step": step,
            "task_templates": rows.task_templates,
            "sources": [source.name for source in rows.examples.sources],
            "skipped_rows": [problem.record() for problem in rows.problems],
            "prompt": run.setup.encoder.shown(run.rows.load([first])[0].prompt),
        }
        writing = run_folder.noting_failure(folder)
        metrics = self._validation.finish(folder, settings, run.processes, writing, rows)
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

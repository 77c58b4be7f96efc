"""Handing answers to lmms-eval's own `evaluate`, and trying a task's scoring before any are sampled."""

import io
import logging
import math
import numbers
import random
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lmms_eval.evaluator import evaluate

from open_r1.evaluation.lmms import MODEL_NAME
from open_r1.evaluation.lmms.relay import Judging, task_environment
from open_r1.evaluation.lmms.tasks import Benchmark, cause_of
from open_r1.grading.solutions import accepted_answers
from open_r1.rewards.judge_server import JudgeServer
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced

logger = logging.getLogger(__name__)

Answers = Callable[[str, int], Sequence[str]]  # by a task's name and a document's id: one, or one for each repeat

SUBMISSIONS = "submissions"  # the folder that tasks write their files to
_REHEARSED_ROWS = 8
_NO_ANSWER = "I cannot tell from what is shown."
# As in lmms-eval's own command.
_PYTHON_SEED, _NUMPY_SEED = 0, 1234
_REASONING_TAGS = '[["<think>", "</think>"], ["<analysis>", "</analysis>"]]'


@dataclass(frozen=True)
class Scores:
    score: float | None  # of the benchmark's metric
    metrics: Mapping[str, float | None]
    by_task: Mapping[str, Mapping[str, float | None]]
    by_row: Mapping[tuple[str, int], Mapping[str, float]]  # those that are a number for each row
    judging: Judging


@dataclass(frozen=True)
class Rehearsal:
    needs_judge: bool
    right_answers_score: float | None

    def full_score(self, score: float | None) -> int | None:
        """Say whether a score is out of 1 or of 100, or neither. Tasks do not declare it.

        A score below 1 could be either. That of a few right answers cannot: in percent, one of eight is 12.5.
        """
        highest = max(score or 0, self.right_answers_score or 0)
        return None if highest > 100 or (score or 0) < 0 else 100 if highest > 1 else 1


def score(benchmark: Benchmark, answers: Answers, folder: Path, judge: JudgeServer | None, threads: int = 1) -> Scores:
    """Score a benchmark. Raises `UsageError` where a failed judge would have left a number that means nothing."""
    try:
        scores = _evaluated(benchmark, answers, folder, judge, threads)
    except Exception as error:  # a task's code can raise anything
        raise UsageError(f"lmms-eval could not score {benchmark.name}: {cause_of(error)}") from error
    judging = scores.judging
    if judge is None and judging.was_asked:
        raise needs_a_judge(benchmark)
    if judge is not None and (judging.outage or len(judging.unanswered) > judging.answered):
        raise judge.unavailable(judging.outage or next(iter(judging.unanswered.values())))
    if judging.unanswered:
        logger.warning(
            f"The judge gave no reply to {len(judging.unanswered)} of {benchmark.name}'s requests, which the task "
            f"scores as wrong or as guesses. For the first, {next(iter(judging.unanswered.values()))}"
        )
    return scores


def needs_a_judge(benchmark: Benchmark) -> UsageError:
    return UsageError(
        f"{benchmark.name} is scored with a judge. Name one with --judge_base_url, such as http://localhost:8000/v1."
    )


def rehearse(benchmark: Benchmark) -> Rehearsal:
    """Score the first rows with their own targets and then with no answer, and with a stand-in for the judge."""

    def target(name: str, document: int) -> list[str]:
        task = benchmark.tasks[name]
        value = task.doc_to_target(task.eval_docs_no_media[document])
        is_a_box = isinstance(value, list) and not all(isinstance(item, str) for item in value)
        return [str(value)] if is_a_box else list(accepted_answers(value))[:1] or [""]

    few, tried = replace(benchmark, limit=_REHEARSED_ROWS), []
    for answers in (target, lambda name, document: [_NO_ANSWER]):
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            try:
                tried.append(_evaluated(few, answers, Path(folder), None, threads=1, is_rehearsal=True))
            except ImportError as error:
                raise UsageError(f"The task {benchmark.name} cannot be scored: {cause_of(error)}") from error
            except Exception as error:  # noqa: BLE001 (it may need rows of each category, and succeed on all)
                logger.warning(f"{benchmark.name} could not score its first rows alone ({cause_of(error)}).")
    return Rehearsal(any(one.judging.was_asked for one in tried), max((one.score or 0 for one in tried), default=None))


def in_turn(requests: Sequence[Any], answers: Answers) -> Iterator[str]:
    """Yield the answer to each of lmms-eval's requests. One that comes again gets its row's next."""
    repeats: Counter[tuple[str, int]] = Counter()
    for key in ((request.task_name, request.doc_id) for request in requests):
        given = answers(*key)
        yield given[repeats[key] % len(given)]
        repeats[key] += 1


class _Replay:
    """A model that has its answers already."""

    accelerator, rank, world_size = None, 0, 1

    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    def generate_until(self, requests: Sequence[Any]) -> Iterator[str]:
        return in_turn(requests, self._answers)

    def clean(self) -> None:
        """Free nothing: there are no weights."""


class _Void(BaseException):
    """Ends a scoring that has lost its judge. It is no `Exception`, which tasks swallow."""


def _evaluated(
    benchmark: Benchmark,
    answers: Answers,
    folder: Path,
    judge: JudgeServer | None,
    threads: int,
    is_rehearsal: bool = False,
) -> Scores:
    arguments = Namespace(output_path=str(folder), model=MODEL_NAME, tasks=benchmark.name, log_samples_suffix="")
    arguments.process_with_media, arguments.reasoning_tags = False, _REASONING_TAGS
    random.seed(_PYTHON_SEED)  # a task may guess where it finds no answer
    np.random.seed(_NUMPY_SEED)
    with task_environment(judge) as judging, ExitStack() as stack, redirect_stdout(io.StringIO()):
        if not is_rehearsal:
            for task in benchmark.tasks.values():
                stack.enter_context(_stopping_when_void(task, judging))
        try:
            options = {"limit": benchmark.limit, "bootstrap_iters": 0, "process_docs_parallel": threads}
            found = evaluate(lm=_Replay(answers), task_dict=benchmark.task_dict, cli_args=arguments, **options)
        except _Void:
            return Scores(None, {}, {}, {}, judging)
    by_task = {name: _numbers(results) for name, results in found["results"].items()}
    metrics = by_task.pop(benchmark.name)
    by_row = {
        (name, sample["doc_id"]): {
            metric: float(sample[metric]) for metric in task.aggregation() if _is_number(sample.get(metric))
        }
        for name, task in benchmark.tasks.items()
        for sample in found["samples"][name][::-1]  # of several filters, the first
    }
    return Scores(metrics.get(benchmark.metric or ""), metrics, by_task, by_row, judging)


@contextmanager
def _stopping_when_void(task: Any, judging: Judging) -> Iterator[None]:
    process_results = task.process_results

    def unless_void(*arguments: Any, **options: Any) -> Any:
        if judging.is_void:
            raise _Void
        return process_results(*arguments, **options)

    with replaced(task, process_results=unless_void):
        yield


def _numbers(results: Mapping[str, Any]) -> dict[str, float | None]:
    """Take the metrics from keys such as `anls,none`. Those after a metric's first filter keep the filter's name."""
    metrics: dict[str, float | None] = {}
    for key, value in results.items():
        metric, _, filter_name = key.partition(",")
        if filter_name and _is_number(value) and "_stderr" not in metric:
            metrics[key if metric in metrics else metric] = float(value)
    return metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)

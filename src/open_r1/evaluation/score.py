"""An evaluation's headline number: which metric it is, and what each row adds to it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from open_r1.data.turns import ENVIRONMENT
from open_r1.utils.intervals import wilson_interval

ACCURACY = "accuracy"
SUCCESS = "success"  # of episodes that an environment paid
SHARES = (ACCURACY, SUCCESS)  # of rows that are either right or wrong
MIXED = "score"  # of rows whose tasks have different metrics
# Their benchmarks report the mean. For any other reward, IoU included, it is the share of rows above a threshold.
_AVERAGED = {"anls_reward": "anls", "vqa_reward": "vqa", "relaxed_reward": "relaxed"}
_METRICS = _AVERAGED | {ENVIRONMENT: SUCCESS}


class Score(NamedTuple):
    metric: str
    value: float
    total: int

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's interval. It errs on the wide side for a mean, since values from 0 to 1 vary less than verdicts."""
        return wilson_interval(self.value * self.total, self.total)

    @classmethod
    def of_rows(cls, predictions: Iterable[Mapping[str, Any]]) -> "Score | None":
        """The score of the graded rows, if there are any."""
        graded = list(filter(is_graded, predictions))
        metric = common_metric(_METRICS.get(_deciding(prediction), ACCURACY) for prediction in graded)
        return cls(metric, sum(map(row_score, graded)) / len(graded), len(graded)) if graded else None

    @classmethod
    def of_results(cls, results: Mapping[str, Any]) -> "Score":
        """The score in a `results.json` that has graded rows, or in one of its tasks."""
        if isinstance(results.get("score"), int | float):  # a benchmark's may be out of 100
            return cls(
                str(results.get("metric")), results["score"] / (results.get("full_score") or 1), results["total"]
            )
        # Results of format version 2 hold it among their rewards' means.
        if (name := _deciding(results)) in _AVERAGED and not results.get("by_task"):
            return cls(_AVERAGED[name], results["rewards"][name], results["total"])
        return cls(ACCURACY, results["correct"] / results["total"], results["total"])


def is_graded(prediction: Mapping[str, Any]) -> bool:
    return prediction.get("correct") is not None


def row_score(prediction: Mapping[str, Any]) -> float:
    name = _deciding(prediction)
    return prediction["rewards"][name] if name in _AVERAGED else float(prediction["correct"])


def is_averaged(reward_name: str) -> bool:
    return reward_name in _AVERAGED


def common_metric(metrics: Iterable[str]) -> str:
    names = set(metrics)
    return names.pop() if len(names) == 1 else MIXED


def left_out(results: Mapping[str, Any]) -> int:
    """The number of bad rows that are not in the total."""
    return len(results.get("skipped_rows") or ()) - (results.get("failed_rows") or 0)


def _deciding(record: Mapping[str, Any]) -> str:
    return next(iter(record.get("rewards") or ()), "")

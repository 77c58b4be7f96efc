"""DeepEyes' bonus for looking (Zheng et al., 2025). Paid for any call, it would teach calls that help nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from open_r1.rewards import accuracy_reward


def looked_and_right(turns: Sequence[Sequence[Mapping[str, Any]]], **columns: Any) -> list[float | None]:
    """1 for a right answer after at least one crop."""
    has_looked = [any(turn["images"] for turn in own) for own in turns]
    accuracies = accuracy_reward(**columns | {"log_metric": None})
    return [accuracy and accuracy * looked for accuracy, looked in zip(accuracies, has_looked, strict=True)]

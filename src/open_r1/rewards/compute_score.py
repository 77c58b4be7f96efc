"""verl's and EasyR1's `compute_score` functions, as rewards with TRL's signature."""

import asyncio
import inspect
import numbers
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from open_r1.grading.solutions import as_text
from open_r1.rewards.builtin import Completion, completion_text

_RESPONSE = ("solution_str", "predict_str", "predict", "model_output", "response")
_WHOLE_BATCH = {"reward_inputs", "predicts", "solution_strs"}
_TOTALS = ("overall", "score")
PARTS = "reward_parts"


def with_trl_signature(function: Any) -> Any:
    """A `compute_score`, known by its parameters' names, as a reward. Anything else is returned as it is."""
    if not inspect.isroutine(function) and not hasattr(function, "func"):
        return function
    parameters = inspect.signature(function).parameters
    is_foreign = parameters.keys() & {"reward_input", *_WHOLE_BATCH} or (
        "ground_truth" in parameters and parameters.keys() & _RESPONSE
    )
    if not is_foreign or parameters.keys() & {"completions", "completion_ids", "prompts"}:
        return function
    name = getattr(function, "func", function).__name__

    def calls(completions: Sequence[Completion], **columns: Any) -> list[Any]:
        inputs = [
            _arguments(completion_text(completion), index, columns) for index, completion in enumerate(completions)
        ]
        if parameters.keys() & _WHOLE_BATCH:
            inputs = [{f"{key}s": [given[key] for given in inputs] for key in inputs[0]}]
        return [function(**{key: value for key, value in given.items() if key in parameters}) for given in inputs]

    def totals(results: list[Any], log_metric: Any, log_part: Any) -> list[Any]:
        results = list(results[0]) if parameters.keys() & _WHOLE_BATCH else results
        by_result = [result if isinstance(result, Mapping) else {} for result in results]
        for part in dict.fromkeys(part for parts in by_result for part in parts if part not in _TOTALS):
            values = [float(parts[part]) if isinstance(parts.get(part), numbers.Real) else None for parts in by_result]
            if known := [value for value in values if value is not None]:
                if log_metric:
                    log_metric(f"{PARTS}/{name}/{part}", statistics.fmean(known))
                if log_part:  # an evaluation's, which keeps each completion's
                    log_part(f"{name}/{part}", values)
        return [_total(result) for result in results]

    def reward(completions: Sequence[Completion], log_metric: Any = None, log_part: Any = None, **columns: Any) -> Any:
        return totals(calls(completions, **columns), log_metric, log_part)

    async def async_reward(
        completions: Sequence[Completion], log_metric: Any = None, log_part: Any = None, **columns: Any
    ) -> Any:
        return totals(await asyncio.gather(*calls(completions, **columns)), log_metric, log_part)

    adapted = async_reward if inspect.iscoroutinefunction(function) else reward
    adapted.__name__ = name
    return adapted


def _arguments(response: str, index: int, columns: Mapping[str, Any]) -> dict[str, Any]:
    def cell(name: str, default: Any = None) -> Any:
        return columns[name][index] if name in columns else default

    solution = cell("solution")
    truth = as_text(solution) if isinstance(solution, numbers.Real) else solution  # they expect text
    length = len(cell("completion_ids", ()))
    return dict.fromkeys(_RESPONSE, response) | {
        "ground_truth": truth,
        "data_source": cell("data_source", cell("task")),
        "extra_info": cell("extra_info") or {},
        "reward_input": {"response": response, "response_length": length, "ground_truth": truth},
    }


def _total(result: Any) -> Any:
    return next((result[key] for key in _TOTALS if key in result), result) if isinstance(result, Mapping) else result

"""The built-in reward functions, with TRL's signature."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from open_r1.rewards.answers import extract_answer
from open_r1.rewards.blocks import is_well_formed
from open_r1.rewards.equivalence import same_answer
from open_r1.rewards.grounding import answered_box, intersection_over_union, solution_box
from open_r1.rewards.solutions import read_solution, solution_text
from open_r1.rewards.symbolic import SECONDS_FOR_A_CHECK, CheckStopped

logger = logging.getLogger(__name__)

Completion = str | list[dict[str, Any]]
Sizes = Sequence[tuple[int, int]]  # the width and height of each of a row's images


class Verdict(NamedTuple):
    answer: str | None
    correct: bool
    stopped: bool = False  # the comparison ran over, and the answer counts as wrong


def completion_text(completion: Completion) -> str:
    content = completion if isinstance(completion, str) else completion[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def grade(completion: str, solution: object) -> Verdict:
    """The answer that a completion gives, and whether it is right. Training and evaluation share this."""
    expected = solution_text(solution)
    answer = extract_answer(completion, read_solution(expected).kind)
    try:
        return Verdict(answer, answer is not None and same_answer(answer, expected))
    except CheckStopped:
        logger.warning(f"Stopped comparing {answer!r:.80} with {expected!r:.80} after {SECONDS_FOR_A_CHECK} s.")
        return Verdict(answer, correct=False, stopped=True)


def accuracy_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 for the right answer and 0 for any other. None where a row has no solution."""
    verdicts = [
        None if expected is None else grade(completion_text(completion), expected)
        for completion, expected in zip(completions, solution, strict=True)
    ]
    if log_metric is not None and verdicts:
        log_metric("rewards/stopped_ratio", sum(v is not None and v.stopped for v in verdicts) / len(verdicts))
    return [None if verdict is None else float(verdict.correct) for verdict in verdicts]


def format_reward(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """1 for `<think>…</think><answer>…</answer>` with nothing but whitespace around the blocks."""
    return [float(is_well_formed(completion_text(completion))) for completion in completions]


def iou_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    original_image_sizes: Sequence[Sizes] | None = None,
    seen_image_sizes: Sequence[Sizes] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Intersection over union. None where the solution is not a box.

    The solution is in the original image's pixels, and the answer in those of the resized image that the model saw,
    as Qwen2.5-VL writes them. Without the sizes, both are taken as they stand.
    """
    rewards: list[float | None] = []
    for index, (completion, expected) in enumerate(zip(completions, solution, strict=True)):
        answer, target = answered_box(completion_text(completion)), solution_box(expected)
        if answer and original_image_sizes and seen_image_sizes and seen_image_sizes[index]:
            (width, height), (seen_width, seen_height) = original_image_sizes[index][0], seen_image_sizes[index][0]
            answer = answer.scaled(width / seen_width, height / seen_height)
        rewards.append(None if target is None else 0.0 if answer is None else intersection_over_union(answer, target))
    return rewards


def iou_1000_reward(
    completions: Sequence[Completion], solution: Sequence[Any], original_image_sizes: Sequence[Sizes], **columns: Any
) -> list[float | None]:
    """As `iou_reward`, for answers on a grid from 0 to 1000, as Qwen2-VL and Qwen3-VL write them."""
    grids = [[(1000, 1000)] * len(sizes) for sizes in original_image_sizes]
    return iou_reward(completions, solution, original_image_sizes, grids)


def iou_unscaled_reward(
    completions: Sequence[Completion], solution: Sequence[Any], **columns: Any
) -> list[float | None]:
    """As `iou_reward`, for answers in the solution's own coordinates."""
    return iou_reward(completions, solution)


def length_penalty(free_tokens: int, most_tokens: int) -> Callable[..., list[float]]:
    """A reward of 0 up to `free_tokens`, which falls evenly to -1 at `most_tokens`, as in DAPO."""
    if not 0 <= free_tokens < most_tokens:
        raise ValueError(f"free_tokens must be from 0 to below most_tokens ({most_tokens}), not {free_tokens}.")

    def length_reward(completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float]:
        return [max(min(free_tokens - len(ids), 0) / (most_tokens - free_tokens), -1.0) for ids in completion_ids]

    return length_reward

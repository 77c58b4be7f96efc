"""The built-in reward functions, with TRL's signature."""

from collections.abc import Sequence
from typing import Any

from open_r1.rewards.answers import extract_answer, is_well_formed, solution_text
from open_r1.rewards.equivalence import same_answer

Completion = str | list[dict[str, Any]]


def completion_text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def grade(completion: str, solution: object) -> tuple[str | None, bool]:
    """The answer that a completion gives, and whether it is right. Training and evaluation share this."""
    answer = extract_answer(completion)
    return answer, answer is not None and same_answer(answer, solution_text(solution))


def accuracy_reward(completions: Sequence[Completion], solution: Sequence[Any], **columns: Any) -> list[float | None]:
    """1 for the right answer and 0 for any other. None where a row has no solution."""
    return [
        None if expected is None else float(grade(completion_text(completion), expected)[1])
        for completion, expected in zip(completions, solution, strict=True)
    ]


def format_reward(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """1 for `<think>…</think><answer>…</answer>` with nothing but whitespace around the blocks."""
    return [float(is_well_formed(completion_text(completion))) for completion in completions]

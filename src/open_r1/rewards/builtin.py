"""The built-in reward functions, with TRL's signature.

ChartQA's, DocVQA's and VQA's metrics take the answer as it is written, as those benchmarks do.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from open_r1.data.option_lists import options_in, without_labels
from open_r1.grading.finding import LONGEST_ANSWER, final_text, is_well_boxed, is_well_formed
from open_r1.grading.grounding import GRID, Frames, Size, box_score, point_score
from open_r1.grading.solutions import accepted_answers
from open_r1.grading.verdict import Verdict, grade
from open_r1.utils.processes import rank_logger

Completion = str | list[dict[str, Any]]
Sizes = Sequence[Size]  # the width and height of each of a row's images
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_CONTRACTION = re.compile(r"(?<=\wn)'(?=t\b)|(?<=\w)'(?=ve\b)|(?<=\bo)'(?=clock)|(?<=you|hey)'(?=re\b|ll\b|d\b)")


def completion_text(completion: Completion) -> str:
    content = completion if isinstance(completion, str) else completion[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def accuracy_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 for the right answer and 0 for any other. None where a row has no solution, or a comparison ran over."""
    verdicts = grade_each(completions, solution, columns)
    if log_metric is not None and verdicts:
        log_metric("rewards/stopped_ratio", sum(v is not None and v.stopped for v in verdicts) / len(verdicts))
    return [None if verdict is None else verdict.reward for verdict in verdicts]


def grade_each(
    completions: Sequence[Completion], solutions: Sequence[Any], columns: Mapping[str, Any]
) -> list[Verdict | None]:
    """Grade completions, with the columns that a reward function gets. Another trainer gives only the data's own."""

    def first(index: int, kind: type, *names: str) -> Any:
        cells = (columns[name][index] for name in names if columns.get(name))
        return next((cell for cell in cells if isinstance(cell, kind)), None)

    verdicts: list[Verdict | None] = []
    for index, (completion, solution) in enumerate(zip(completions, solutions, strict=True)):
        question = first(index, str, "question_text", "problem", "question") or ""
        if (options := first(index, list, "option_texts")) is None:
            options = without_labels(first(index, list, "options", "choices") or []) or options_in(question)
        verdict = None if solution is None else grade(completion_text(completion), solution, options, question)
        if verdict and verdict.stopped:
            rank_logger.warning(
                f"{verdict.answer!r:.80} is unscored: comparing it with {solution!r:.80} took too long."
            )
        verdicts.append(verdict)
    return verdicts


def format_reward(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """1 for `<think>…</think><answer>…</answer>` with text in both blocks and nothing but whitespace around them."""
    return [float(is_well_formed(completion_text(completion))) for completion in completions]


def boxed_format_reward(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """1 for `<think>…</think>` and then text with a `\\boxed{}`."""
    return [float(is_well_boxed(completion_text(completion))) for completion in completions]


def iou_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    original_image_sizes: Sequence[Sizes] | None = None,
    seen_image_sizes: Sequence[Sizes] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Intersection over union, with several boxes matched one to one. None where the solution is not of boxes.

    The solution is in the original image's pixels, and the answer in those of the resized image that the model saw,
    as Qwen2.5-VL writes them. Either may be from 0 to 1 instead. Without the sizes, both are taken as they stand.
    Where `box_order` is "yx", as for Gemma, the answer has y before x.
    """
    return _located(box_score, completions, solution, columns, original_image_sizes, seen_image_sizes)


def iou_1000_reward(
    completions: Sequence[Completion], solution: Sequence[Any], original_image_sizes: Sequence[Sizes], **columns: Any
) -> list[float | None]:
    """As `iou_reward`, for answers on a grid from 0 to 1000, as Qwen2-VL and Qwen3-VL write them."""
    return _located(box_score, completions, solution, columns, original_image_sizes, [[GRID]] * len(solution))


def iou_unscaled_reward(
    completions: Sequence[Completion], solution: Sequence[Any], **columns: Any
) -> list[float | None]:
    """As `iou_reward`, for answers in the solution's own coordinates."""
    return _located(box_score, completions, solution, columns)


def point_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    original_image_sizes: Sequence[Sizes] | None = None,
    seen_image_sizes: Sequence[Sizes] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 for a point inside a box of the solution, in the coordinates of `iou_reward`."""
    return _located(point_score, completions, solution, columns, original_image_sizes, seen_image_sizes)


def point_1000_reward(
    completions: Sequence[Completion], solution: Sequence[Any], original_image_sizes: Sequence[Sizes], **columns: Any
) -> list[float | None]:
    """As `point_reward`, for answers on a grid from 0 to 1000."""
    return _located(point_score, completions, solution, columns, original_image_sizes, [[GRID]] * len(solution))


def point_unscaled_reward(
    completions: Sequence[Completion], solution: Sequence[Any], **columns: Any
) -> list[float | None]:
    """As `point_reward`, for answers in the solution's own coordinates."""
    return _located(point_score, completions, solution, columns)


def _located(
    score: Callable[[str, Any, Frames | None, bool], float | None],
    completions: Sequence[Completion],
    solution: Sequence[Any],
    columns: Mapping[str, Any],
    original: Sequence[Sizes] | None = None,
    written: Sequence[Sizes] | None = None,
) -> list[float | None]:
    unknown: list[Sizes] = [()] * len(solution)
    orders = columns.get("box_order") or [None] * len(solution)
    cases = zip(completions, solution, original or unknown, written or unknown, orders, strict=True)
    return [
        score(
            completion_text(reply), expected, Frames(image[0], answer[0]) if image and answer else None, order == "yx"
        )
        for reply, expected, image, answer, order in cases
    ]


def length_penalty(free_tokens: int, most_tokens: int) -> Callable[..., list[float]]:
    """A reward of 0 up to `free_tokens`, which falls evenly to -1 at `most_tokens`, as in DAPO."""
    if not 0 <= free_tokens < most_tokens:
        raise ValueError(f"free_tokens must be from 0 to below most_tokens ({most_tokens}), not {free_tokens}.")

    def length_reward(completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float]:
        return [max(min(free_tokens - len(ids), 0) / (most_tokens - free_tokens), -1.0) for ids in completion_ids]

    return length_reward


def relaxed_reward(completions: Sequence[Completion], solution: Sequence[Any], **columns: Any) -> list[float | None]:
    """ChartQA's relaxed accuracy: a number may be off by 5%, and anything else must be the same text."""
    return _scored(
        completions, solution, lambda answer, accepted: any(_is_close(answer, reference) for reference in accepted)
    )


def anls_reward(completions: Sequence[Completion], solution: Sequence[Any], **columns: Any) -> list[float | None]:
    """DocVQA's ANLS: one minus the normalised edit distance to the nearest accepted answer, or 0 from a half on."""
    from rapidfuzz.distance import Levenshtein  # here, so that a cluster without it can run all else

    def score(answer: str, accepted: list[str]) -> float:
        distance = min(Levenshtein.normalized_distance(_spaced(answer), _spaced(reference)) for reference in accepted)
        return 1 - distance if distance < 0.5 else 0.0

    return _scored(completions, solution, score)


def vqa_reward(completions: Sequence[Completion], solution: Sequence[Any], **columns: Any) -> list[float | None]:
    """VQA's accuracy: min(people who gave the answer / 3, 1), averaged over leaving each person out.

    Three answers or fewer cannot be people's votes, since none could reach 1. Any of those is right.
    """

    def score(answer: str, accepted: list[str]) -> float:
        given = _vqa_form(answer)
        votes = [_vqa_form(reference) == given for reference in accepted]
        if len(votes) <= 3:
            return any(votes)
        return sum(min((sum(votes) - left_out) / 3, 1) for left_out in votes) / len(votes)

    return _scored(completions, solution, score)


def _scored(
    completions: Sequence[Completion], solution: Sequence[Any], score: Callable[[str, list[str]], float]
) -> list[float | None]:
    def of_one(completion: Completion, expected: Any) -> float:
        answer = final_text(completion_text(completion))
        return float(score(answer, accepted_answers(expected))) if answer and len(answer) <= LONGEST_ANSWER else 0.0

    return [
        None if expected is None else of_one(text, expected)
        for text, expected in zip(completions, solution, strict=True)
    ]


def _is_close(answer: str, solution: str) -> bool:
    given, target = _number(answer), _number(solution)
    if given is None or not target:
        return answer.lower() == solution.lower()
    return abs(given - target) / abs(target) <= 0.05


def _number(text: str) -> float | None:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _spaced(text: str) -> str:
    return " ".join(text.lower().split())


def _vqa_form(text: str) -> str:
    """Normalise as VQA does: lower case, digits for number words, and no articles, punctuation or apostrophes."""
    text = spaced = _spaced(text)
    for mark in _PUNCTUATION:  # inside a word it parts the word, unless the text also has it at a word's edge
        is_dropped = f"{mark} " in spaced or f" {mark}" in spaced or re.search(r"\d,\d", spaced)
        text = text.replace(mark, "" if is_dropped else " ")
    words = _CONTRACTION.sub("", re.sub(r"\.(?!\d)", "", text)).split()
    return " ".join(_DIGITS.get(word, word) for word in words if word not in ("a", "an", "the"))

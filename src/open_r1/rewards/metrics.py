"""ChartQA's, DocVQA's and VQA's metrics, as rewards. Like those benchmarks, they take the answer as it is written."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from open_r1.grading.finding import LONGEST_ANSWER, final_text
from open_r1.grading.solutions import accepted_answers
from open_r1.rewards.builtin import Completion, completion_text

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_CONTRACTION = re.compile(r"(?<=\wn)'(?=t\b)|(?<=\w)'(?=ve\b)|(?<=\bo)'(?=clock)|(?<=you|hey)'(?=re\b|ll\b|d\b)")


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

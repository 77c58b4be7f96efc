"""The majority vote of a row's samples."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from fractions import Fraction

from open_r1.data.option_lists import options_in
from open_r1.evaluation.predictions import Prediction
from open_r1.grading.arithmetic import Real, value_of
from open_r1.grading.finding import LONGEST_ANSWER, Answer
from open_r1.grading.reading import LETTERS, listed_letters, read_answer
from open_r1.grading.solutions import accepted_answers
from open_r1.grading.symbolic import CheckStopped
from open_r1.grading.values import Formula, Number, Several, Value, read_value
from open_r1.grading.verdict import chosen_options


def majority_is_right(prediction: Prediction) -> bool:
    """Whether the commonest answer among the scored samples is right.

    Equal answers vote together however they are written. A tie goes to the one that was drawn first.
    """
    solution, *others = accepted_answers(prediction["solution"])
    options = prediction.get("option_texts") or options_in(prediction.get("question") or "")  # format 2 recorded none
    # Answers that all equal one solution equal each other. Under a tolerance, such as IoU's, they need not.
    right_ones_agree = next(iter(prediction["rewards"])) == "accuracy_reward" and not others
    answered = [one for one in prediction.get("samples", ()) if None not in (one["answer"], one["correct"])]
    meaning_of = functools.cache(lambda answer: meaning(answer, solution, options))
    camps: dict[Hashable, list[Prediction]] = defaultdict(list)
    for sample in answered:
        camps[None if right_ones_agree and sample["correct"] else meaning_of(sample["answer"])].append(sample)
    return bool(camps and max(camps.values(), key=len)[0]["correct"])


def meaning(answer: str, solution: str, options: Sequence[str] = ()) -> Hashable:
    """Return a key that equal answers share, so that many can be grouped without comparing each pair."""
    if max(len(answer), len(solution)) > LONGEST_ANSWER:
        return answer
    if options or listed_letters(solution):
        with suppress(CheckStopped):  # grading has counted it
            by_letter = dict(zip(LETTERS, options or [""] * len(LETTERS), strict=False))
            if letters := chosen_options(Answer(answer), by_letter, ""):
                return frozenset(letters)
    return _key(read_answer(Answer(answer), read_value(solution), "") or read_value(answer))


def _key(value: Value) -> Hashable:
    if isinstance(value, Number):
        return (_rounded(value.value) or value.latex,)
    if isinstance(value, Several):
        return tuple(map(_key, value.items))
    if isinstance(value, Formula):
        parts = re.split("([=,<>≠≤≥])", value.latex)
        return tuple(_rounded(value_of(part, at=1)) or part.replace(" ", "") for part in parts)
    return value.words


def _rounded(value: Real | None) -> str | None:
    if isinstance(value, Fraction) and value and not 1e-9 < abs(value) < 1e9:  # where rounding would join neighbours
        return f"{value.numerator:x}/{value.denominator:x}"
    return None if value is None or math.isnan(value) else f"{value + 0.0:.11g}"

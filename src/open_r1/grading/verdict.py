"""The three stages, put together. Training and evaluation share this."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from open_r1.grading import reading
from open_r1.grading.comparing import order_counts, same
from open_r1.grading.finding import LONGEST_ANSWER, Answer, find_answers
from open_r1.grading.notation import folded, plain, sentences
from open_r1.grading.reading import LETTERS, Options, listed_letters, read_answer, solution_letters, split_label
from open_r1.grading.solutions import accepted_answers
from open_r1.grading.symbolic import CheckStopped
from open_r1.grading.values import Text, Value, read_value

_MOST_ANSWERS = 6  # spellings of one answer, in several blocks or declarations
_USUAL_LETTERS = LETTERS[:10]
_ASKS_FOR_AN_AMOUNT = re.compile(r"\$|\b(?:find|how m|compute|calculate|determine|evaluate)", re.I)


class Verdict(NamedTuple):
    answer: str | None
    correct: bool
    stopped: bool = False  # a comparison ran over, so nobody knows whether the answer is right

    @property
    def reward(self) -> float | None:
        return None if self.stopped else float(self.correct)


def grade(completion: str, solution: object, options: Sequence[str] = (), question: str = "") -> Verdict:
    """Return the answer that a completion gives, and whether it is right. `options` are the texts of A, B…"""
    question = question[-2 * LONGEST_ANSWER :]
    accepted = list(dict.fromkeys(accepted_answers(solution)))
    if isinstance(solution, str) and solution.startswith("["):  # the list itself may be what was asked for
        accepted.append(solution)
    answers = find_answers(completion, quotable=[text for text in (*accepted, *options) if len(text) <= LONGEST_ANSWER])
    if not 0 < len(answers) <= _MOST_ANSWERS:
        return Verdict(None, correct=False)
    is_stopped = False
    for expected in accepted:
        try:
            if all(_is_right(answer, expected, options, question) for answer in answers):
                return Verdict(_shown(answers[0]), correct=True)
        except CheckStopped:
            is_stopped = True
    return Verdict(_the_one(answers), correct=False, stopped=is_stopped)


def extract_answer(completion: str) -> str | None:
    """Return the answer that a completion gives, or None if it gives none or several."""
    return _the_one(find_answers(completion))


def _the_one(answers: Sequence[Answer]) -> str | None:
    texts = [_shown(answer) for answer in answers[: _MOST_ANSWERS + 1]]
    is_one = texts and max(map(len, texts)) <= LONGEST_ANSWER and len(set(map(read_value, texts))) == 1
    return texts[0] or None if is_one else None


def _shown(answer: Answer) -> str:
    return next(iter(sentences(answer.text)), "").rstrip(".*") if answer.is_declared else answer.text


def _is_right(answer: Answer, solution: str, options: Sequence[str], question: str) -> bool:
    if len(answer.text) > LONGEST_ANSWER:
        answer = answer._replace(text=" ".join(answer.text.split()))
    if max(len(answer.text), len(solution)) > LONGEST_ANSWER or not plain(answer.text):
        return False
    if answer.text.split() == solution.split():
        return True
    if letters := solution_letters(solution, options):
        by_letter = dict(zip(LETTERS, options, strict=False))
        chosen, twins = chosen_options(answer, by_letter, question), reading.quoted_options(plain(solution), by_letter)
        if plain(solution) not in by_letter and len(twins) > 1:
            return bool(chosen) and set(chosen) <= set(twins)
        return _same_letters(chosen, letters, question)
    is_a_code = re.fullmatch(r"0\d+", solution) and not _ASKS_FOR_AN_AMOUNT.search(question)  # AIME pads its answers
    expected = Text(solution) if is_a_code else read_value(solution, question)
    if isinstance(expected, Text) and folded(plain(answer.text)) == folded(plain(solution)):
        return True
    label, option = split_label(plain(solution))
    letters = listed_letters(plain(solution)) or (label if label and solution.lstrip("( ")[0].isupper() else "")
    if len(letters) == 1 or (letters and set(letters) <= set(_USUAL_LETTERS)):  # the options are in a picture
        by_letter = dict.fromkeys(_USUAL_LETTERS, "") | {letters[0]: option if label else ""}
        chosen = chosen_options(answer, by_letter, question)
        is_a_name = question and solution.isalpha() and answer.text.isalpha()  # as that of the angle ABC
        return chosen == letters if is_a_name else _same_letters(chosen, letters, question)
    return _has_value(answer, expected, question)


def _has_value(answer: Answer, expected: Value, question: str) -> bool:
    value = read_answer(answer, expected, question)
    return value is not None and same(value, expected, question)


def chosen_options(answer: Answer, options: Options, question: str) -> str:
    """The options that an answer names or, if it names none, those whose value it has."""
    letters = reading.read_choice(answer, options)
    if letters != "":
        return letters or ""
    known = {letter: read_value(text, question) for letter, text in options.items() if 0 < len(text) <= LONGEST_ANSWER}
    return "|".join(letter for letter, value in known.items() if _has_value(answer, value, ""))


def _same_letters(chosen: str, letters: str, question: str) -> bool:
    """Unsorted letters, as in "CAB", are a sequence and no set."""
    is_a_set = list(letters) == sorted(letters) and not order_counts(question)
    return chosen == letters or (is_a_set and sorted(chosen) == list(letters))

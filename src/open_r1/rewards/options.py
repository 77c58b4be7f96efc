"""The options of a multiple-choice question: writing them, finding them in a question, and which one is right."""

import functools
import re
import string
from collections.abc import Sequence

from open_r1.rewards.letters import listed_letters, split_label
from open_r1.rewards.notation import plain
from open_r1.rewards.solutions import LONGEST_ANSWER

LETTERS = string.ascii_uppercase

_LABEL = r"(?:\(([A-Z])\)|([A-Z])[.):])[ \t]*"
_LABELS = (re.compile(rf"^[ \t]*{_LABEL}", re.M), re.compile(rf"(?<!\S){_LABEL}"))  # on their own lines, or in one


def option_lines(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))


@functools.lru_cache(maxsize=4096)
def options_in(question: str) -> tuple[str, ...]:
    """The texts of the last run of labels A, B and so on. Each ends with its line."""
    for pattern in _LABELS:
        run: list[re.Match[str]] = []
        for label in pattern.finditer(question):
            if (letter := label[1] or label[2]) == "A":
                run = [label]
            elif run and LETTERS.index(letter) == len(run):
                run.append(label)
        if len(run) > 1:
            ends = [*(label.start() for label in run[1:]), len(question)]
            texts = (question[label.end() : end] for label, end in zip(run, ends, strict=True))
            return tuple(text.partition("\n")[0].strip().rstrip(",;") for text in texts)
    return ()


def solution_letters(solution: str, options: Sequence[str]) -> set[str]:
    """The options that a solution names, by their letters or by the text of one. Empty if it names none."""
    if not options or len(solution) > LONGEST_ANSWER:
        return set()
    text, letters = plain(solution), set(LETTERS[: len(options)])
    if (letter := text.strip("(). ")) in letters:
        return {letter}
    for fold in (str, str.casefold):
        equal = [letter for letter, option in zip(LETTERS, options, strict=False) if fold(plain(option)) == fold(text)]
        if equal:
            return {equal[0]}
    named = listed_letters(text) or {split_label(text)[0] or letter.upper()}
    return named if named <= letters else set()


def same_options(one: set[str], other: set[str], options: Sequence[str]) -> bool:
    """Whether both sets of letters name the same options.

    Two letters with the same text are one option. Those with no text, such as pictures, all differ.
    """
    text_of = {letter: text or (letter,) for letter, text in zip(LETTERS, options, strict=False)}
    return {text_of[letter] for letter in one} == {text_of[letter] for letter in other}

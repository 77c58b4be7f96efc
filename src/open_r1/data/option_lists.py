"""The options of a multiple-choice question, as lines of text and as a list."""

import functools
import itertools
import re
from collections.abc import Sequence

from open_r1.grading.reading import LETTERS, split_label

_LABEL = r"(?:[(（]([A-Z])[)）]|([A-Z])[.):．、：）])[ \t]*"
_LABELS = (re.compile(rf"^[ \t]*{_LABEL}", re.M), re.compile(rf"(?<![^\s,;；。]){_LABEL}"))  # on lines, or in one


def option_lines(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))


def without_labels(options: Sequence[object]) -> list[str]:
    """Return the options without their labels, if they are written "A. red", "B. blue" and so on."""
    labels = [split_label(str(option)) for option in options]
    is_labelled = "".join(letter or "?" for letter, _ in labels) == LETTERS[: len(options)]
    return [rest if rest and is_labelled else str(option) for (_, rest), option in zip(labels, options, strict=True)]


@functools.lru_cache(maxsize=4096)
def options_in(text: str) -> tuple[str, ...]:
    """Return the options that a text lists: what follows each label in its last run of A, B and so on."""
    for pattern in _LABELS:
        runs: list[list[re.Match[str]]] = []
        for label in pattern.finditer(text):
            number = LETTERS.index(label[1] or label[2])
            if number == 0:
                runs.append([label])
            elif run := next((run for run in reversed(runs[-2:]) if len(run) == number), None):
                run.append(label)  # perhaps to the run before the last, since an option's own text may hold an "A."
        if run := next((run for run in reversed(runs) if len(run) > 1), None):
            options = [text[label.end() : after.start()].strip() for label, after in itertools.pairwise(run)]
            # Instructions may follow the last option, so it has several lines only if another one does.
            end = "\n\n" if any("\n" in option for option in options) else "\n"
            options.append(text[run[-1].end() :].partition(end)[0].strip())
            return tuple(option.rstrip(",;；") for option in options)
    return ()

"""A row's options, in the layouts that datasets give them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from open_r1.data.chats import Chat, texts
from open_r1.data.columns import Cells, ColumnNames, kind_of, unpacked
from open_r1.data.layouts import Role
from open_r1.data.option_lists import options_in, without_labels
from open_r1.grading.reading import LETTERS, listed_letters, solution_letters
from open_r1.grading.solutions import accepted_answers, as_text, solution_text
from open_r1.utils.errors import UsageError

_INDEX = re.compile(r"\d{1,2}(?:\.0)?")
_STRAY = 5  # a row is a stray one if over this many say otherwise


def read_options(cells: Cells, names: ColumnNames, solution: Any, are_numbered: bool) -> tuple[list[str], list[str]]:
    """The texts of A, B and so on, and the columns that held them. `are_numbered` takes `a0`, `a1`, … for options."""
    name, cell = cells.first(names.options)
    if name is not None:
        options = _texts(unpacked(cell))
        is_text = isinstance(cell, str) and cell.strip().lower() not in ("nan", "none", "null", "n/a", "-")
        if options is None and (names.options_column or (is_text and isinstance(unpacked(cell), str))):
            raise UsageError(
                f"its {name} is not a list of options: {cell!r:.60}. Label them A., B. and so on, or pass "
                "--options_column none"
            )
        return ([], []) if options is None else (_checked(options), [name])
    if are_numbered and len(numbered := numbered_options(cells, names)) > 1:
        return _checked(numbered), list(number_columns(cells, names).values())
    columns = letter_columns(cells, names) if names.options and not names.options_column else {}
    by_letter = {
        letter: as_text(value) for letter, column in columns.items() if (value := cells.row[column]) is not None
    }
    options = _by_letter({letter: text for letter, text in by_letter.items() if text not in ("", "nan")}) or []
    if len(options) < 2:
        return [], []
    # Columns A and B may just as well be the two terms of a sum.
    is_named = solution is None or solution_letters(solution_text(solution), options)
    is_chosen = (
        _is_letter(solution) or listed_letters(solution_text(solution)) or (is_named and columns.get("A") != "a")
    )
    return (_checked(options), list(columns.values())) if is_chosen else ([], [])


def option_texts(options: Sequence[str], chat: Chat) -> tuple[str, ...]:
    """Return the options that a row is graded with: its columns', or else those that its last question lists."""
    asking = [turn for turn in chat if turn["role"] == "user"]
    listed = options or options_in("\n".join(texts(asking[-1:])))
    # Options that differ only in their pictures must not have the same text.
    numbers = itertools.count(1)
    return tuple(re.sub("<(image|video)>", lambda mark: f"<{mark[1]} {next(numbers)}>", text) for text in listed)


def number_columns(cells: Cells, names: ColumnNames) -> dict[int, str]:
    """Return the columns such as `a0` or `option_1` by their numbers, if those count up from 0 or 1."""
    if names.options_column:
        return {}
    columns = dict(sorted((int(number), column) for number, column in cells.series(Role.OPTION, "{n}", names)))
    return columns if len(columns) > 1 and min(columns) <= 1 and max(columns) - min(columns) < len(columns) else {}


def numbered_options(cells: Cells, names: ColumnNames) -> list[str]:
    """Return the texts of `number_columns`, up to the last that is filled."""
    columns = list(number_columns(cells, names).values())
    filled = cells.filled(columns)
    while columns and columns[-1] not in filled:
        columns.pop()
    return [as_text(filled.get(column, "")) for column in columns]


def are_options(rows: Sequence[tuple[Any, Sequence[str]]]) -> bool:
    """Whether many rows' numbered columns are options, and not the terms of a sequence: the solutions choose one."""
    answered = [(solution, options) for solution, options in rows if solution is not None and options]
    chosen = sum(
        as_index(solution) in range(len(options) + 1) or bool(solution_letters(solution_text(solution), options))
        for solution, options in answered
    )
    return 2 * chosen >= len(answered)


def letter_columns(cells: Cells, names: ColumnNames) -> dict[str, str]:
    """By letter, the columns such as `A` or `option_a`."""
    columns = dict(cells.series(Role.OPTION, "{letter}", names))
    letters = "".join(itertools.takewhile(columns.__contains__, LETTERS))  # so not the `x` of a, b and x
    return {letter: columns[letter] for letter in letters} if len(letters) > 1 else {}


def is_shown(options: Sequence[str], question: str) -> bool:
    """Whether the question already lists these options under their letters."""
    spaced = " ".join(question.split())
    return len(options_in(question)) >= len(options) and all(" ".join(option.split()) in spaced for option in options)


def as_index(solution: Any) -> int | None:
    return int(float(solution)) if _INDEX.fullmatch(str(solution).strip()) else None


def are_indices(rows: Sequence[tuple[Any, Sequence[str]]], is_said: bool) -> bool:
    """Whether many rows' solutions are their options' numbers, and not their texts. `is_said` settles a doubt."""
    numbered = _numbered(rows)
    if not numbered or 2 * len(numbered) < sum(bool(options) for _, options in rows):
        return False
    if 10 * sum(index > len(options) for index, options in numbered) > len(numbered):
        return False
    unmatched = sum(not solution_letters(str(index), options) for index, options in numbered)
    return is_said or 10 * unmatched > len(numbered)


def first_index(rows: Sequence[tuple[Any, Sequence[str]]]) -> int | None:
    """The number of option A, or None if the rows cannot tell. A few stray rows do not outweigh the rest."""
    numbered = _numbered(rows)
    from_0 = sum(index == 0 for index, _ in numbered)
    from_1 = sum(index == len(options) for index, options in numbered)
    if from_0 > _STRAY * from_1:
        return 0
    return 1 if from_1 > _STRAY * from_0 else None


def _numbered(rows: Sequence[tuple[Any, Sequence[str]]]) -> list[tuple[int, Sequence[str]]]:
    return [(index, options) for solution, options in rows if (index := as_index(solution)) is not None and options]


def chosen_option(solution: Any, options: Sequence[str], first: int | None) -> Any:
    """The solution in a form that names its options: an index becomes `B. text`, and a list of letters `B, D`."""
    if first is not None and (index := as_index(solution)) is not None:
        if not 0 <= index - first < len(options):
            raise UsageError(f"its solution {solution} is the number of none of its {len(options)} options")
        return f"{LETTERS[index - first]}. {options[index - first]}"
    letters = list(dict.fromkeys(accepted_answers(solution)))
    return ", ".join(letters) if len(letters) > 1 and all(map(_is_letter, letters)) else solution


def _is_letter(solution: Any) -> bool:
    return bool(re.fullmatch("[A-Z]", solution_text(solution)))


def _texts(cell: Any) -> list[str] | None:
    if isinstance(cell, str):
        return list(options_in(cell)) or None
    if isinstance(cell, Mapping) and isinstance(cell.get("text"), list):  # beside a list of labels
        return _texts(cell["text"])
    if isinstance(cell, Mapping):
        return _by_letter({str(key).upper(): as_text(value) for key, value in cell.items() if value is not None})
    if not isinstance(cell, list | tuple):
        return None
    items = [item.get("text", item) if isinstance(item, Mapping) else item for item in cell if item is not None]
    if items and all(map(kind_of, items)):
        raise UsageError("its options are files. Put them in its images, and a mark such as <image 2> in each option")
    if any(isinstance(item, Mapping) for item in items):
        return None
    return without_labels([as_text(item) for item in items])


def _by_letter(texts: Mapping[str, str]) -> list[str] | None:
    """The options in the order of their letters. Options with a gap in their letters keep their letters."""
    if not texts or not all(len(letter) == 1 and letter in LETTERS for letter in texts):
        return None
    return [texts.get(letter, "") for letter in LETTERS[: LETTERS.index(max(texts)) + 1]]


def _checked(options: list[str]) -> list[str]:
    if len(options) > len(LETTERS):
        raise UsageError(f"it has {len(options)} options, and there are {len(LETTERS)} letters")
    return options

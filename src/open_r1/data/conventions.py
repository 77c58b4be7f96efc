"""Finding a row's question and solution, with what only many rows can tell: how options are numbered, what 1 means."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from open_r1.data import choices
from open_r1.data.chats import chat_or_text, split_reply, texts, tidy_chat
from open_r1.data.columns import Cells, ColumnNames
from open_r1.data.layouts import Role, names_of
from open_r1.data.passages import is_sentence
from open_r1.data.sources import Source
from open_r1.data.tables import ArrowTable, CsvTable, Row, readable_rows
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

_ROWS_SAMPLED = 500
_YES_NO_SHARE = 0.6  # of the questions. The rest may be statements, or worded in a way that is not recognised
_CONTINENTAL = re.compile(r"(-?\d+|-?[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+)(?:,(\d+))?(\D*)")
_MARKED_ANSWER = re.compile(r"\n#### ([^\n]{1,40})\s*\Z")  # the last line of a worked solution, as in GSM8K
_PROSE = re.compile(r"[^\W\d_]{2,}|[\u4e00-\u9fff]")
_WORDS = {"1": "Yes", "1.0": "Yes", "0": "No", "0.0": "No"}
_AUXILIARY = "is|are|was|were|do(?! not)|does|did|has|have|had|can|could|will|would|should|must|whether"
_OTHER_OPENER = "what|which|who|where|how|why|count|find|compute|calculate"
_OPENER = re.compile(rf"(?:^|[,:;>])\s*(?:({_AUXILIARY})|{_OTHER_OPENER})\b", re.I)  # of a clause
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_SAYS_YES_OR_NO = re.compile(r"\byes\W{1,3}(?:or\W{1,3})?no\b|是否|吗", re.I)
_SAYS_TO_COUNT = re.compile(r"\bhow (?:many|much)\b|\byou (?:count|tell|find|give|compute|calculate)\b|多少|几", re.I)
_ASKS_FOR_DIGITS = re.compile(r"\b[01]\W{0,2} (?:or|for|if) \W?(?:[01]\b|yes|no\b|true|false|so\b|it\b|not\b)", re.I)


def question_cell(cells: Cells, names: ColumnNames) -> tuple[str | None, Any]:
    """Return the column that holds the row's question, and its text or chat."""
    for name, cell in cells.filled(names.question).items():
        asked = chat_or_text(cell)
        if isinstance(asked, list) or names.question_column or name not in names_of(Role.CHAT):
            return name, asked
    return None, None


def solution_cell(cells: Cells, names: ColumnNames) -> tuple[str | None, Any]:
    """Return the solution's column and value: a final answer, or the first filled, unless that is a worked one."""
    filled = cells.filled(names.solution)
    if not filled:  # no boxes
        return next(((name, []) for name in names.solution if cells.get(name) == []), (None, None))
    for name in names_of(Role.FINAL_ANSWER, version=names.version):
        if name in filled:
            return name, _only_text(filled[name])
    (name, first), *others = filled.items()
    if names.version > 1 and not others and isinstance(first, str) and (marked := _MARKED_ANSWER.search(first)):
        return name, marked[1].strip()
    if isinstance(first, str) and "<answer>" not in first:
        for other, short in others:
            is_worked = len(_PROSE.findall(first)) > 2 or re.search(r"=.*\d", first)
            if is_worked and len(first) > 2 * len(str(short)) + 5:
                return other, short
    return name, first


def worked_solution(cells: Cells, names: ColumnNames) -> tuple[str | None, Any]:
    """Return the first solution column with a value. Beside a final answer, a list holds several ways to reach it."""
    name, cell = cells.first(names.solution)
    has_final_answer = cells.filled(names_of(Role.FINAL_ANSWER, version=names.version))
    is_list = isinstance(cell, list) and isinstance(cell[0], str)
    return name, cell[0] if has_final_answer and is_list else cell


def is_worked(cells: Cells, names: ColumnNames) -> bool:
    """Whether the row may have a worked solution beside the answer that is graded against."""
    filled = cells.filled(names.solution)
    return len(filled) > 1 or any(isinstance(cell, str) and _MARKED_ANSWER.search(cell) for cell in filled.values())


def _only_text(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str) else cell


class Conventions:
    """What a source's rows have in common, such as how they number options. Each is found when a row first needs it."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def sample(self) -> Iterator[Cells]:
        """Rows from all over the source."""
        return readable_rows(self.source.rows, step=max(len(self.source.rows) // _ROWS_SAMPLED, 1))

    @functools.cached_property
    def columns(self) -> set[str]:
        return {name.strip().lower() for cells in self.sample() for name in cells.row}

    @functools.cached_property
    def first_index(self) -> int | None:
        """The number of option A, if solutions are the options' numbers. Refuses a source that leaves it open."""
        source, said = self.source, self.source.columns.first_option_number
        if not self._may_have_options():
            return None
        rows = self._with_options(self.sample())
        if not choices.are_indices(rows, is_said=said is not None):
            return None
        first = choices.first_index(rows)
        if said is not None and first not in (None, int(said)):
            example = "0" if first == 0 else "the number of their options"
            raise UsageError(
                f"--first_option_number is {said}, but {source.name} has rows whose solution is {example}. "
                "If sources differ, give each its own `first_option_number` in a data_config YAML."
            )
        if said is not None:
            return int(said)
        if first is None and self.has_numbered_options and 0 in self._number_columns:
            first = 0
        if first is None and len(source.rows) >= 2 * _ROWS_SAMPLED:
            first = choices.first_index(self._with_options(readable_rows(source.rows)))
        if first is None:
            raise UsageError(
                f"The solutions of {source.name} are the numbers of options, and its rows do not show whether A is 0 "
                "or 1. Pass --first_option_number 0 or 1, or write the solutions as letters."
            )
        logger.info(f"The solutions of {source.name} are read as the numbers of options, with A as {first}.")
        return first

    def _may_have_options(self) -> bool:
        """Whether any row may have options. In Arrow the first row tells, which spares reading embedded images."""
        if not isinstance(self.source.rows, ArrowTable):
            return True
        first = readable_rows(self.source.rows, stop=1)
        names = self.source.columns
        has_columns = any(cells.has(names.options) or choices.letter_columns(cells, names) for cells in first)
        return has_columns or self.has_numbered_options

    @functools.cached_property
    def _number_columns(self) -> dict[int, str]:
        """The first row's columns such as `a0`."""
        first = next(readable_rows(self.source.rows), None)
        return choices.number_columns(first, self.source.columns) if first else {}

    @functools.cached_property
    def has_numbered_options(self) -> bool:
        if not self._number_columns:
            return False
        names = self.source.columns
        rows = list(self._read(lambda cells: (solution_cell(cells, names)[1], choices.numbered_options(cells, names))))
        is_named_so = all(len(column) > 3 for column in self._number_columns.values())
        has_words = any(_PROSE.search(option) for _, options in rows for option in options)
        has_letters = all(re.fullmatch("[A-Z]", str(solution)) for solution, _ in rows)
        return (is_named_so or has_words or has_letters) and choices.are_options(rows)

    @functools.cached_property
    def has_system_messages(self) -> bool:
        names = self.source.columns
        return any(map(is_sentence, self._read(lambda cells: cells.first(names.system)[1])))

    def in_words(self, solution: Any, question: str, instructions: str) -> Any:
        """Return Yes for 1 and No for 0, if that is what they stand for in this source, and else the solution."""
        names = self.source.columns
        if (word := as_word(solution)) is None or names.binary_solutions == "numbers":
            return solution
        if names.binary_solutions == "yes_no":
            return word
        if names.version == 1 or asks_yes_or_no(question) is False or asks_for_digits(instructions):
            return solution
        return word if self._answers_yes_or_no else solution

    @functools.cached_property
    def _answers_yes_or_no(self) -> bool:
        """Whether every solution is 1 or 0, and most questions ask for a yes or a no."""
        names, asks = self.source.columns, []
        for solution, asked in self._read(
            lambda cells: (solution_cell(cells, names)[1], question_cell(cells, names)[1])
        ):
            with suppress(UsageError):  # `RowChecker` reports it
                if isinstance(asked, list):
                    chat, reply = split_reply(tidy_chat(asked)[0])
                    solution, asked = reply if solution is None else solution, "\n".join(texts(chat[-1:]))
                if solution is not None and as_word(solution) is None:
                    return False
                asks.append(bool(asks_yes_or_no(str(asked))))
        if is_so := sum(asks) >= max(_YES_NO_SHARE * len(asks), 1):
            logger.info(f"The solutions 1 and 0 of {self.source.name} are read as Yes and No. See --binary_solutions.")
        return is_so

    def _read(self, read: Callable[[Cells], Any]) -> Iterator[Any]:
        """Yield what `read` gives for each row of the sample."""
        for cells in self.sample():
            with suppress(UsageError):  # `RowChecker` reports it
                yield read(cells)

    def _with_options(self, rows: Iterator[Cells]) -> list[tuple[Any, list[str]]]:
        """Each row's solution and options."""
        found, names = [], self.source.columns
        for cells in rows:
            with suppress(UsageError):  # `RowChecker` reports it
                solution = solution_cell(cells, names)[1]
                found.append((solution, choices.read_options(cells, names, solution, self.has_numbered_options)[0]))
        return found

    def image_named(self, cell: Any, cells: Cells) -> Any:
        """The image that a cell stands for.

        In VLMEvalKit's files, a cell may hold the `index` of the row that has its image.
        """
        is_reference = isinstance(cell, str | int) and len(str(cell)) < 64 and cells.has(["index"])
        return self._embedded_images.get(str(cell), cell) if is_reference and "." not in str(cell) else cell

    def with_decimal_point(self, solution: Any) -> Any:
        """The solution with a point for its decimal comma.

        Spreadsheets put semicolons between cells where a comma is the decimal mark.
        """
        is_continental = isinstance(self.source.rows, CsvTable) and self.source.rows.delimiter == ";"
        if not (number := is_continental and _CONTINENTAL.fullmatch(solution or "")):
            return solution
        whole, decimals, unit = number.groups()
        is_in_doubt = re.fullmatch(r"-?[1-9]\d{0,2}([.,])\d{3}", solution.removesuffix(unit))
        if is_in_doubt and is_in_doubt[1] == "." and self._decimal_marks == {"."}:
            return solution
        if is_in_doubt and (is_in_doubt[1] == "," or self._decimal_marks != {","}):
            readings = (is_in_doubt[0].replace(is_in_doubt[1], mark) for mark in (".", ""))
            raise UsageError(f"its solution {solution} could be {' or '.join(readings)}. Drop the mark, or add a 0")
        return re.sub(r"[^-\d]", "", whole) + (f".{decimals}" if decimals else "") + unit

    def as_flags(self) -> dict[str, str]:
        """Return the column flags under which a few of the rows are read as all of them are."""
        flags = {} if self.first_index is None else {"first_option_number": str(self.first_index)}
        if self.source.columns.binary_solutions is None and not self._answers_yes_or_no:
            flags["binary_solutions"] = "numbers"
        return flags

    def on_its_own(self, row: Row) -> Row:
        """Return a row that needs neither another row's image nor its file's decimal mark."""
        cells, names = Cells(row), self.source.columns
        (pictured_in, image), solved_in = cells.first(names.images), solution_cell(cells, names)[0]
        resolved = {pictured_in: self.image_named(image, cells)}
        if solved_in is not None:
            resolved[solved_in] = self.with_decimal_point(cells.get(solved_in))
        return {name: resolved.get(name.strip().lower(), resolved.get(name, cell)) for name, cell in row.items()}

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks of the solutions that can be read in only one way."""
        solutions = (str(cells.first(self.source.columns.solution)[1]) for cells in self.sample())
        clear = (re.fullmatch(r"-?(?:0([.,])\d+|\d+([.,])(?:\d{1,2}|\d{4,}))\D*", solution) for solution in solutions)
        return {number[1] or number[2] for number in clear if number}

    @functools.cached_property
    def _embedded_images(self) -> dict[str, Any]:
        rows = readable_rows(self.source.rows)
        images = {str(cells.get("index")): cells.first(self.source.columns.images)[1] for cells in rows}
        return {index: image for index, image in images.items() if isinstance(image, str) and len(image) >= 64}


def as_word(solution: Any) -> str | None:
    """Return Yes for 1 and No for 0, and None for any other solution."""
    return _WORDS.get(str(solution).strip()) if isinstance(solution, str | int | float) else None


def asks_yes_or_no(question: str) -> bool | None:
    """Whether the answer is a yes or a no. None if the wording does not show it, as that of a statement does not."""
    if _SAYS_TO_COUNT.search(question) or asks_for_digits(question):
        return False
    if _SAYS_YES_OR_NO.search(question):
        return True
    sentences = _SENTENCE_END.split(question)
    for sentence in reversed([sentence for sentence in sentences if sentence.endswith("?")] or sentences):
        if opener := _OPENER.search(sentence):
            return bool(opener[1])
    return None


def asks_for_digits(text: str) -> bool:
    """Whether the text says to answer with 1 or 0."""
    return bool(_ASKS_FOR_DIGITS.search(text))

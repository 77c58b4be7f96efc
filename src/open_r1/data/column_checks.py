"""Refusing a source that lacks a column, and naming columns that could be mistaken for each other."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from open_r1.data.chats import chat_or_text
from open_r1.data.columns import DIALOGUE_COLUMNS, Cells, is_withheld, unpacked
from open_r1.data.conventions import Conventions, question_cell, readable_rows, solution_cell
from open_r1.data.example import Place
from open_r1.data.layouts import Role, is_fallback, names_of
from open_r1.data.replies import Replies
from open_r1.data.sources import Source
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

_ROWS_TO_FIND_A_COLUMN = 1000
_LEAST_WITHHELD = 10  # fewer rows may all have the true answer -1
_PICKS_AN_ANSWER = re.compile(r"label|gold|target|(?:correct|right|gold|gt)(?:_\w+)?|answer_(?:id|idx|index|key)", re.I)


def check_columns(source: Source, needs_solution: bool, replies: Replies | None) -> None:
    """Refuse a source that lacks a column altogether, and warn where two columns could be meant."""
    names = source.columns
    if needs_solution:
        _refuse_withheld_answers(source)
    # A column that counts only if it holds a chat is not enough by its name.
    asking = [name for name in names.question if names.question_column or name not in names_of(Role.CHAT)]
    wanted: dict[str, Sequence[str]] = {"question": asking}
    answer_columns, sides = (replies.answer_columns, replies.sides) if replies else ((), ())
    if needs_solution or names.solution_column or answer_columns:
        others = [*DIALOGUE_COLUMNS, *answer_columns]
        wanted["solution"] = names.solution if names.solution_column else [*names.solution, *others]
    wanted |= {side: [side, "rejected_response"] for side in sides}
    for flag in ("image", "video", "task", "options", "system"):
        if (column := getattr(names, f"{flag}_column")) not in (None, "", "none"):
            wanted[flag] = [column]
    # A key is the role, and after a space whatever tells its columns apart.
    if names.passage_column:
        wanted |= {f"passage {column}": [column] for column in names.passages}
    if names.segment_columns:
        wanted |= {f"segment {column}": [column] for pair in names.segments for column in pair}
    seen: dict[str, None] = {}
    for cells in readable_rows(source, range(min(len(source.rows), _ROWS_TO_FIND_A_COLUMN))):
        if not seen:
            _refuse_options_as_answers(cells, source)
            _warn_of_rivals(cells, source)
        seen |= dict.fromkeys(cells.row)
        if any(isinstance(asked, list) and "from" in str(asked[:1]) for asked in _values(cells, names.question)):
            wanted.pop("solution", None)  # the dialogue's last turn is one
        chats = () if names.question_column else map(chat_or_text, _values(cells, sides[:1]))
        if any(isinstance(chat, list) and len(chat) > 1 for chat in chats):
            wanted.pop("question", None)
        if "question" in wanted and cells.has(names_of(Role.CHAT)) and question_cell(cells, names)[0]:
            del wanted["question"]
        if not (wanted := {what: among for what, among in wanted.items() if not cells.has(among)}):
            return
    if seen:
        key, among = next(iter(wanted.items()))
        what = key.split()[0]
        flag = "--segment_columns" if what == "segment" else f"--{what}_column"
        advice = "Pairs need chosen and rejected" if what in sides else f"Choose one with {flag}"
        raise UsageError(
            f"{source.name} has no {what} column, which would be named {' or '.join(among)}. "
            f"Its columns are {', '.join(seen)}. {advice}."
        )


def _refuse_withheld_answers(source: Source) -> None:
    """Refuse a split that has `?` or the like for every solution, which would score 0."""
    if len(source.rows) < _LEAST_WITHHELD:
        return
    solution = None
    for cells in Conventions(source).sample():
        try:
            solution = cells.first(source.columns.solution)[1]
        except UsageError:  # screening reports it with its row
            continue
        if solution is None or not is_withheld(solution):
            return
    if solution is not None:
        raise UsageError(
            f"{source.name} has its answers withheld: the solutions are {solution!r:.40}. "
            "Choose a split that has answers, or answer this one with open-r1 generate."
        )


def _refuse_options_as_answers(first_row: Cells, source: Source) -> None:
    """`answers` lists the accepted ones in VQA data, but the options where another column picks one of them."""
    with Place(0, source.name, 0).named_in_errors():
        name, cell = first_row.first(source.columns.solution) if first_row.has(["answers"]) else (None, None)
    if name != "answers" or source.columns.solution_column or not isinstance(unpacked(cell), list):
        return
    if picking := next(filter(_PICKS_AN_ANSWER.fullmatch, first_row.row), None):
        raise UsageError(
            f"{source.name} has the columns answers and {picking}. If {picking} picks one of them, pass "
            f"--options_column answers --solution_column {picking}. If all are right, pass --solution_column answers."
        )


def _values(cells: Cells, names: Sequence[str]) -> list[Any]:
    return list(cells.filled(names).values())


def _warn_of_rivals(first_row: Cells, source: Source) -> None:
    names = source.columns
    rivals = {"question": names.question, "solution": names.solution, "image": names.images, "video": names.videos}
    for what, all_names in rivals.items():
        among = [name for name in all_names if not is_fallback(name)]
        has_rivals = sum(first_row.has([name]) for name in among) > 1
        for cells in Conventions(source).sample() if has_rivals else [first_row]:
            with Place(0, source.name, 0).named_in_errors():
                filled = cells.filled(among)
            if any(value != next(iter(filled.values())) for value in filled.values()):
                used = solution_cell(cells, names)[0] if what == "solution" else next(iter(filled))
                logger.warning(
                    f"{source.name} has the columns {' and '.join(filled)}, which differ. "
                    f"Reading {used}; --{what}_column chooses another."
                )
                break

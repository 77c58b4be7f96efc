"""Refusing a source that lacks a column, and naming columns that could be mistaken for each other or go unread."""

import logging
import re
from collections.abc import Collection, Sequence

from open_r1.data import choices
from open_r1.data.chats import chat_or_text
from open_r1.data.columns import DIALOGUE_COLUMNS, Cells, ColumnNames, is_withheld, unpacked
from open_r1.data.conventions import Conventions, question_cell, solution_cell
from open_r1.data.example import Place
from open_r1.data.layouts import Role, is_fallback, names_of
from open_r1.data.replies import Replies
from open_r1.data.sources import Source
from open_r1.data.tables import readable_rows
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

_ROWS_TO_FIND_A_COLUMN = 1000
_LEAST_WITHHELD = 10  # fewer rows may all have the true answer -1
_PICKS_AN_ANSWER = re.compile(r"label|gold|target|(?:correct|right|gold|gt)(?:_\w+)?|answer_(?:id|idx|index|key)", re.I)
_LIKE_OPTIONS = re.compile("option|choice|candidate|alternative|distractor", re.I)


def check_columns(source: Source, needs_solution: bool, replies: Replies | None, needs_question: bool = True) -> None:
    """Refuse a source that lacks a column altogether, and warn where two columns could be meant."""
    names = source.columns
    if needs_solution:
        _refuse_withheld_answers(source)
    # A column that counts only if it holds a chat is not enough by its name.
    asking = [name for name in names.question if names.question_column or name not in names_of(Role.CHAT)]
    wanted: dict[str, Sequence[str]] = {"question": asking} if needs_question or names.question_column else {}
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
    for cells in readable_rows(source.rows, _ROWS_TO_FIND_A_COLUMN):
        if not seen:
            _refuse_options_as_answers(cells, source)
            _warn_of_rivals(cells, source)
        seen |= dict.fromkeys(cells.row)
        if any(isinstance(asked, list) and "from" in str(asked[:1]) for asked in cells.filled(names.question).values()):
            wanted.pop("solution", None)  # the dialogue's last turn is one
        chats = () if names.question_column else map(chat_or_text, cells.filled(sides[:1]).values())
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
        except UsageError:  # `RowChecker` reports it
            continue
        if solution is None or not is_withheld(solution):
            return
    if solution is not None:
        raise UsageError(
            f"{source.name} has its answers withheld: the solutions are {solution!r:.40}. "
            "Choose a split that has answers, or answer this one with open-r1 generate."
        )


def _refuse_options_as_answers(first_row: Cells, source: Source) -> None:
    """Refuse an `answers` column that lists options, as it does where another column picks one of them."""
    with Place(0, source.name, 0).named_in_errors():
        name, cell = first_row.first(source.columns.solution) if first_row.has(["answers"]) else (None, None)
    if name != "answers" or source.columns.solution_column or not isinstance(unpacked(cell), list):
        return
    if picking := next(filter(_PICKS_AN_ANSWER.fullmatch, first_row.row), None):
        raise UsageError(
            f"{source.name} has the columns answers and {picking}. If {picking} picks one of them, pass "
            f"--options_column answers --solution_column {picking}. If all are right, pass --solution_column answers."
        )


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


def unshown_passages(cells: Cells, names: ColumnNames, shown: Collection[str], question: str) -> list[str]:
    """Return a note on each column that has a passage's name and is left out, though no flag says so.

    `shown` are the columns that the model or a teacher sees.
    """
    if names.passage_column:
        return []
    known = {*(column.strip().lower() for column in shown), names.solution_column}
    return [
        f"the column {name} is not shown to the model. --passage_column {name} shows it"
        for name, cell in cells.filled([name for name in names_of(Role.PASSAGE) if name not in known]).items()
        if str(cell).strip() not in question and str(cell) not in ("nan", "[]")
    ]


def unread_columns(
    cells: Cells,
    names: ColumnNames,
    media_columns: set[str],
    option_columns: Sequence[str],
    question: str,
    has_replies: bool,
) -> list[str]:
    """Return a note on each column that looks like media, tools or options, and that the model does not see."""
    notes = [
        f"the column {column} holds an image or a video that the model does not see. See --image_column"
        for column in cells.unread_media(media_columns | names.known)
        if "none" not in (names.image_column, names.video_column)
    ]
    if has_replies and cells.filled(["tools"]):
        notes.append("the column tools is not shown to the model. --tools describes functions in each prompt")
    read = {column.lower() for column in option_columns}
    for column, cell in cells.row.items():
        if not names.options or not _LIKE_OPTIONS.search(column) or column.lower() in read:
            continue
        items = unpacked(cell)
        are_options = isinstance(items, list | dict) and len(items) > 1
        is_one_option = isinstance(items, str) and re.search(r"[_ ](?:\d|[a-z])$|\d$", column, re.I)
        if (are_options or is_one_option) and not all(
            str(item) in question for item in (items if are_options else [items])
        ):
            notes.append(f"the column {column} looks like options that the model does not see. See --options_column")
    if not option_columns and names.options and cells.row.keys() >= {"A", "B"} and cells.filled(["A"]):
        notes.append("the columns A and B are not shown as options, since the solution is none of them")
    numbered = choices.number_columns(cells, names) if not option_columns else {}
    if any(re.search(r"[^\W\d]{2}", str(cell)) for cell in cells.filled(list(numbered.values())).values()):
        notes.append(f"the columns {', '.join(numbered.values())} are not shown as options. See --solution_column")
    return notes

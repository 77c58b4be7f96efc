"""Reading the rows of sources as `Example`s."""

import bisect
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from open_r1.data.chats import Template, chat_or_text, split_reply, texts, tidy_chat, without_marks
from open_r1.data.columns import DIALOGUE_COLUMNS, Cells, unpacked
from open_r1.data.example import Chat, Example, Place
from open_r1.data.images import image_sources
from open_r1.data.replies import ANSWER, PAIR, SIDES, Replies, dialogue_of_pair
from open_r1.data.sources import Source
from open_r1.data.tables import CsvTable
from open_r1.data.videos import video_sources
from open_r1.errors import UsageError

logger = logging.getLogger(__name__)

_ROWS_TO_FIND_A_COLUMN = 1000
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d+)(\D*)")


class Examples:
    """The rows of one or more sources, read on demand by their number.

    With a `template`, text in a `prompt` column is a question like any other. Without one, such text goes to
    the model as it is if the row has no images, which is TRL's meaning; other questions get the default template.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        template: Template | None = None,
        needs_solution: bool = False,
        replies: Replies | None = None,
    ) -> None:
        self.replies = replies
        self.sources = sources
        self.template = template
        self.name = ", ".join(source.name for source in sources[:3]) + (", …" if len(sources) > 3 else "")
        self._starts = [0, *itertools.accumulate(len(source.rows) for source in sources)]
        self._needs_solution = needs_solution
        # A row keeps its number whether or not a mix samples the rows before it.
        self.rows = [
            start + row
            for start, source in zip(self._starts, sources, strict=False)
            for row in (range(len(source.rows)) if source.selected is None else source.selected)
        ]
        if not self.rows:
            raise UsageError(f"{self.name or 'The dataset'} has no rows.")
        for source in sources:
            _check_columns(source, needs_solution, replies)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, self.rows)

    def __getitem__(self, row: int) -> Example:
        index = bisect.bisect_right(self._starts, row) - 1
        source = self.sources[index]
        place = Place(row, source.name, row - self._starts[index])
        with place.named_in_errors():
            return self._read(place, source)

    def _read(self, place: Place, source: Source) -> Example:
        cells, names = Cells(source.rows[place.source_row]), source.columns
        asked_in, asked = question_cell(cells, names.question, self.replies)
        if asked_in is None:
            raise UsageError("its question is empty")
        solution, last_turn = cells.first(names.solution)[1], None
        template = self.template or Template()
        if isinstance(source.rows, CsvTable) and source.rows.delimiter == ";":
            solution = _with_decimal_point(solution)
        _refuse_half_characters(asked, "question")

        chat, inline = tidy_chat(asked) if isinstance(asked, list | dict) else (None, {})
        # Some datasets list a chat's own images in a column as well.
        images = image_sources(inline.get("image") or unpacked(cells.first(names.images)[1]), source.image_folder)
        videos = video_sources(inline.get("video") or unpacked(cells.first(names.videos)[1]), source.image_folder)
        media = {"image": len(images)}
        if "video" in inline or cells.has(names.videos):  # elsewhere, <video> is text
            media["video"] = len(videos)
        if not images and not videos:
            cells.refuse_unrecognised_media(names)

        prompt: Chat | str
        if chat is not None:
            if is_dialogue(asked_in, asked):
                chat, last_turn = split_reply(chat)
                solution = last_turn if solution is None else solution
            if not without_marks("".join(texts(chat)), media):
                raise UsageError("its question is empty")
            question = "\n".join(texts([message for message in chat if message["role"] == "user"]))
            prompt = template.ask(chat, media, is_ready=not is_dialogue(asked_in, asked))
        else:
            question = str(asked)
            if not without_marks(question, media):
                raise UsageError("its question is empty")
            is_raw = asked_in == "prompt" and self.template is None and not (images or videos)
            prompt = question if is_raw else template.chat(question, media)
        if solution is None and self._needs_solution:
            raise UsageError("its solution is empty")
        # A column that the user chose wins over the dialogue.
        last_turn = None if names.solution_column else last_turn
        replies = self.replies.read(cells, last_turn, solution) if self.replies else ()
        if not isinstance(prompt, str):  # a raw prompt's reply brings its own leading space
            replies = tuple(reply.strip() for reply in replies)
        _refuse_half_characters(replies, "reply")
        columns = cells.row if solution is None else {**cells.row, "solution": solution}  # as rewards ask for it
        return Example(place, without_marks(question, media), solution, prompt, images, columns, replies, videos)


def question_cell(cells: Cells, names: Sequence[str], replies: Replies | None = None) -> tuple[str | None, Any]:
    """The column that a row's prompt is made from, and its text or chat."""
    asked_in, asked = cells.first(names)
    asked, earlier = chat_or_text(asked), dialogue_of_pair(cells) if replies is PAIR else []
    turns = 0 if asked_in is None else len(asked) if isinstance(asked, list) else 1
    if len(earlier) > turns:  # beside whole dialogues, the question may be only one of their turns
        return "prompt", earlier
    return asked_in, asked


def is_dialogue(column: str, chat: Any) -> bool:
    """As opposed to a ready prompt, which takes no template by default and holds no reply."""
    return column in DIALOGUE_COLUMNS or "from" in chat[0]


def _refuse_half_characters(value: Any, what: str) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if _HALF_A_CHARACTER.search(text):
        raise UsageError(f"its {what} holds half of a character, such as an emoji that was cut in two")


def _check_columns(source: Source, needs_solution: bool, replies: Replies | None) -> None:
    """Refuse a source that lacks a column altogether, and warn where two columns could be meant."""
    names = source.columns
    wanted = {"question": names.question}
    if needs_solution or names.solution_column or replies is ANSWER:
        others = [*DIALOGUE_COLUMNS, *["completion"] * (replies is ANSWER)]
        wanted["solution"] = names.solution if names.solution_column else [*names.solution, *others]
    if replies is PAIR:
        wanted |= {side: [side] for side in SIDES}
    if names.image_column:
        wanted["image"] = names.images
    if names.video_column:
        wanted["video"] = names.videos
    seen: dict[str, None] = {}
    for cells in _first_rows(source):
        if not seen:
            _warn_of_rivals(cells, source)
        seen |= dict.fromkeys(cells.row)
        if any(isinstance(asked, list) and "from" in str(asked[:1]) for asked in _values(cells, names.question)):
            wanted.pop("solution", None)  # the dialogue's last turn is one
        sides = map(chat_or_text, _values(cells, ["chosen"])) if replies is PAIR and not names.question_column else ()
        if any(isinstance(side, list) and len(side) > 1 for side in sides):
            wanted.pop("question", None)
        if not (wanted := {what: among for what, among in wanted.items() if not cells.has(among)}):
            return
    for what, among in wanted.items() if seen else ():
        advice = "Pairs need chosen and rejected" if what in SIDES else f"Choose one with --{what}_column"
        raise UsageError(
            f"{source.name} has no {what} column, which would be named {' or '.join(among)}. "
            f"Its columns are {', '.join(seen)}. {advice}."
        )


def _first_rows(source: Source) -> Iterator[Cells]:
    for row in range(min(len(source.rows), _ROWS_TO_FIND_A_COLUMN)):
        try:
            yield Cells(source.rows[row])
        except UsageError:  # screening reports it with its row
            continue


def _values(cells: Cells, names: Sequence[str]) -> list[Any]:
    return list(cells.filled(names).values())


def _warn_of_rivals(cells: Cells, source: Source) -> None:
    names = source.columns
    rivals = {"question": names.question, "solution": names.solution, "image": names.images[:-1], "video": names.videos}
    for what, among in rivals.items():
        with Place(0, source.name, 0).named_in_errors():
            filled = cells.filled(among)
        if len(filled) > 1 and any(value != next(iter(filled.values())) for value in filled.values()):
            used, *others = filled
            logger.warning(
                f"{source.name} has the columns {used} and {', '.join(others)}, which differ. "
                f"Reading {used}; --{what}_column chooses another."
            )


def _with_decimal_point(solution: str | None) -> str | None:
    """Spreadsheets put semicolons between cells where a comma is the decimal mark."""
    number = _DECIMAL_COMMA.fullmatch(solution or "")
    if number is None:
        return solution
    whole, decimals, unit = number.groups()
    if len(decimals) == 3 and 0 < abs(int(whole)) < 1000:
        raise UsageError(
            f"its solution {solution} could be {whole}.{decimals} or {whole}{decimals}. Write one of those"
        )
    return f"{whole}.{decimals}{unit}"

"""Recognising a source's columns, and reading its rows as `Example`s."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from open_r1.data.chats import IMAGE_MARK, Template, place_images, texts, tidy_chat
from open_r1.data.example import Chat, Example, Place
from open_r1.data.images import image_sources
from open_r1.data.sources import IMAGE_COLUMNS, Source
from open_r1.errors import UsageError

# Each list is in order of preference. A row with a ready `prompt` keeps it, as in TRL.
QUESTION_COLUMNS = ("prompt", "problem", "question")
SOLUTION_COLUMNS = ("solution", "ground_truth", "answer")


class Examples:
    """The rows of one or more sources, read on demand.

    With a `template`, text in a `prompt` column is a question like any other. Without one, such text goes to
    the model as it is if the row has no images, which is TRL's meaning; other questions get the default template.
    """

    def __init__(
        self, sources: Sequence[Source], template: Template | None = None, needs_solution: bool = False
    ) -> None:
        self.name = ", ".join(source.name for source in sources)
        self._sources = sources
        self._starts = [0, *itertools.accumulate(len(source.rows) for source in sources)]
        self._template = template
        self._needs_solution = needs_solution
        if len(self) == 0:
            raise UsageError(f"{self.name or 'The dataset'} has no rows.")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Example]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: int) -> Example:
        index = bisect.bisect_right(self._starts, row) - 1
        source = self._sources[index]
        place = Place(row, source.name, row - self._starts[index])
        with place.named_in_errors():
            return self._read(place, source)

    def _read(self, place: Place, source: Source) -> Example:
        columns = source.rows[place.source_row]
        asked_in, asked = _find(columns, QUESTION_COLUMNS)
        if asked_in is None:
            raise _missing("question", QUESTION_COLUMNS, columns)
        solved_in, solution = _find(columns, SOLUTION_COLUMNS)
        if solved_in is None and self._needs_solution:
            raise _missing("solution", SOLUTION_COLUMNS, columns)
        images = image_sources(_find(columns, IMAGE_COLUMNS)[1], source.image_folder)
        if not images:
            _refuse_unrecognised_images(columns)
        template = self._template or Template()

        prompt: Chat | str
        if not isinstance(asked, str):
            chat, inline_images = tidy_chat(asked)
            images += image_sources(inline_images, source.image_folder)
            prompt = template.with_system_prompt(place_images(chat, len(images)))
            question = "\n".join(texts([message for message in chat if message["role"] == "user"]))
        elif asked_in == "prompt" and self._template is None and not images:
            prompt = question = asked
        else:
            prompt, question = template.chat(asked, len(images)), asked
        if solved_in is not None:  # under the name that reward functions ask for
            columns = columns | {"solution": solution}
        return Example(place, question.replace(IMAGE_MARK, "").strip(), solution, prompt, images, columns)


def _find(columns: Mapping[str, Any], names: Sequence[str]) -> tuple[str | None, Any]:
    """The first of `names` that the row has a value for, whatever its case, and that value."""
    values = {column.strip().lower(): value for column, value in columns.items()}
    for name in names:
        value = values.get(name)
        if value is not None and not (isinstance(value, str | list) and not (value and str(value).strip())):
            return name, value
    return None, None


def _missing(what: str, names: Sequence[str], columns: Mapping[str, Any]) -> UsageError:
    return UsageError(
        f"it has no {what}. That is read from a column named {' or '.join(names)}, "
        f"and the row's columns are {', '.join(columns)}"
    )


def _refuse_unrecognised_images(columns: Mapping[str, Any]) -> None:
    """A misnamed image column would otherwise train the model blind, without a word."""
    if any(column.strip().lower() in IMAGE_COLUMNS for column in columns):
        return
    for column, value in columns.items():
        first = value[0] if isinstance(value, list) and value else value
        is_path = isinstance(first, str) and first.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif"))
        is_image = hasattr(first, "getpixel") or (isinstance(first, dict) and "bytes" in first)
        if (is_path or is_image) and column.strip().lower() not in QUESTION_COLUMNS + SOLUTION_COLUMNS:
            raise UsageError(
                f"its column {column!r} holds an image, but images are read from {' or '.join(IMAGE_COLUMNS)}. "
                "Rename the column, or add an empty `image` column if the model should not see it"
            )

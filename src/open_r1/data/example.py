"""One row of data, in the form that everything downstream reads."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from open_r1.data.accounting import ColumnUse
from open_r1.data.chats import Chat
from open_r1.data.images import ImageSource
from open_r1.data.tasks import NO_TASK, Task
from open_r1.data.turns import Turn
from open_r1.data.videos import NoVideoDecoder, VideoSource
from open_r1.utils.errors import UsageError


@dataclass(frozen=True)
class Place:
    """Where a row stands: `row` counts through all the data, `source_row` through its own source. Both from 0."""

    row: int
    source: str
    source_row: int

    def __str__(self) -> str:
        return f"row {self.source_row} of {self.source}"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turn a `UsageError` raised inside into a `BadRow`, if the fault is the row's."""
        try:
            yield
        except NoVideoDecoder as error:
            raise NoVideoDecoder(f"{self}: {error}") from error
        except UsageError as error:
            raise BadRow(Problem(self, str(error))) from error


@dataclass(frozen=True)
class Problem:
    """Why a row cannot be used."""

    place: Place
    reason: str
    prompt_tokens: int | None = None  # if the reason is its length; with its reply's, under --max_length

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"

    def record(self) -> dict[str, Any]:
        length = {} if self.prompt_tokens is None else {"prompt_tokens": self.prompt_tokens}
        return {**asdict(self.place), "reason": self.reason, **length}


class BadRow(UsageError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(f"{problem}.")
        self.problem = problem


@dataclass(frozen=True)
class Example:
    """A row of data, read from whichever layout: its prompt, its solution, and its media, not yet decoded."""

    place: Place
    question: str
    solution: Any
    prompt: Chat | str  # a chat holds a {"type": "image"} part for each image, and a "video" part for each video
    images: tuple[ImageSource, ...]
    columns: Mapping[str, Any]  # the row as the data has it, for reward functions
    replies: tuple[str, ...] = ()  # to imitate or to compare, for a trainer that samples none
    videos: tuple[VideoSource, ...] = ()
    task: str | None = None
    settings: Task = NO_TASK  # its task's
    asked: Mapping[str, Any] = field(default_factory=dict)  # the question before its template, and any system column
    fields: Mapping[str, str] = field(default_factory=dict)  # what the template took from other columns
    media_columns: Collection[str] = ()  # in lower case
    notes: tuple[str, ...] = ()  # on what the row holds and the model does not see
    earlier_turns: tuple[Turn, ...] = ()  # between the prompt and the reply, if each of the model's is trained on
    options: tuple[str, ...] = ()  # the texts of A, B and so on, from its option columns or else from its question
    column_use: ColumnUse = field(default_factory=ColumnUse)

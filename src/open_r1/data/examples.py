"""Reading the rows of sources as `Example`s."""

import bisect
import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from open_r1.data.chats import Template
from open_r1.data.column_checks import check_columns
from open_r1.data.columns import ROWS_TO_FIND_ANSWERS
from open_r1.data.example import BadRow, Example, Place
from open_r1.data.reading import RowReader
from open_r1.data.replies import Replies
from open_r1.data.sources import Source
from open_r1.data.tasks import NO_TASK, Task
from open_r1.utils.errors import UsageError


class Examples:
    """The rows of one or more sources, read on demand by their number.

    With a `template`, text in a `prompt` column is a question like any other. Without one, such text goes to
    the model as it is if the row has no images, which is TRL's meaning; other questions get the default template.
    `tasks` has settings by the name of a row's task, and a mix's own win over them. An environment's levels
    need no question, since its `reset` can show the task.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        template: Template | None = None,
        needs_solution: bool = False,
        replies: Replies | None = None,
        tasks: Mapping[str, Task] | None = None,
        needs_question: bool = True,
    ) -> None:
        self.replies = replies
        self.sources = sources
        self.template = template
        self.tasks = tasks or {}
        self.think_tag = "think"
        self.name = ", ".join(source.name for source in sources[:3]) + (", …" if len(sources) > 3 else "")
        self.task_names = {name for source in sources for name in source.tasks} | set(tasks or ())  # with settings
        self._starts = [0, *itertools.accumulate(len(source.rows) for source in sources)]
        # A row keeps its number whether or not a mix samples the rows before it.
        self.rows = [
            start + row
            for start, source in zip(self._starts, sources, strict=False)
            for row in (range(len(source.rows)) if source.selected is None else source.selected)
        ]
        if not self.rows:
            raise UsageError(f"{self.name or 'The dataset'} has no rows.")
        self._readers = self._open_readers(needs_solution, needs_question)

    def _open_readers(self, needs_solution: bool, needs_question: bool) -> list[RowReader]:
        """Make each source's reader, and refuse a source whose columns will not do."""
        asking = self.template, needs_solution, self.replies, self.tasks, needs_question
        readers = [RowReader(source, *asking) for source in self.sources]
        for source, reader in zip(self.sources, readers, strict=True):
            has_task_rewards = any(task.reward_funcs for task in reader.settings)
            check_columns(source, needs_solution and not has_task_rewards, self.replies, needs_question)
        return readers

    @property
    def task_settings(self) -> list[Task]:
        """Every task's settings that a row can have."""
        return list(dict.fromkeys(task for reader in self._readers for task in reader.settings))

    @property
    def has_solutions(self) -> bool:
        return any(example.solution is not None for example in self.sample(ROWS_TO_FIND_ANSWERS))

    @property
    def is_transformed(self) -> bool:
        """Whether a caller's function makes the rows, which may then differ each time they are read."""
        return any(getattr(source.rows, "is_transformed", False) for source in self.sources)

    def with_think_tag(self, tag: str) -> "Examples":
        """The same rows, whose preset templates ask for thinking in this tag."""
        examples = self._copy()
        examples.think_tag = tag
        for reader in examples._readers:
            reader.think_tag = tag
        return examples

    def hiding(self, columns: Collection[str]) -> "Examples":
        """The same rows, in which these columns are no passages unless a flag says so."""
        examples = self._copy()
        for reader in examples._readers:
            reader.hidden = {column.lower() for column in columns}
        return examples

    def _copy(self) -> "Examples":
        examples = copy.copy(self)
        examples._readers = list(map(copy.copy, self._readers))
        return examples

    def source_index(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row) - 1

    def sample(self, count: int) -> list[Example]:
        """About `count` rows from all over the data, without the bad ones, which `RowChecker` reports."""
        return self._spread(self.rows, count)

    def sample_of(self, index: int, count: int) -> list[Example]:
        """`sample`, from one source."""
        first, end = (bisect.bisect_left(self.rows, start) for start in self._starts[index : index + 2])
        return self._spread(self.rows[first:end], count)

    def _spread(self, rows: Sequence[int], count: int) -> list[Example]:
        examples = []
        for row in rows[:: max(len(rows) // count, 1)]:
            with contextlib.suppress(BadRow):
                examples.append(self[row])
        return examples

    def task_of(self, place: Place) -> tuple[str | None, Task]:
        """A row's task and its settings, even if the row is bad. One that cannot be parsed has none."""
        try:
            return self._readers[self.source_index(place.row)].task_at(place.source_row)
        except UsageError:
            return None, NO_TASK

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, self.rows)

    def __getitem__(self, row: int) -> Example:
        index = self.source_index(row)
        place = Place(row, self.sources[index].name, row - self._starts[index])
        with place.named_in_errors():
            return self._readers[index].read(place)

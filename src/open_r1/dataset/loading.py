"""Loading rows by example id. TRL's sampler yields an id many times, and its row is decoded once, ahead of its step."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import datasets
import torch
from PIL import Image
from trl.trainer.utils import RepeatSampler

from open_r1.data.chats import Chat
from open_r1.data.example import BadRow, Problem
from open_r1.data.examples import Examples
from open_r1.data.replies import Replies
from open_r1.data.sources import dataset_source
from open_r1.dataset.checking import CheckedRows, RowChecker
from open_r1.dataset.overlap import kept_apart
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.spill import Spill
from open_r1.utils.errors import CannotContinue, UsageError
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

Rows = datasets.Dataset | Examples
ExampleId = dict[str, int]
Key = tuple[int, int]  # which dataset, and which of its usable rows

_ID_COLUMNS = ["open_r1_dataset", "open_r1_index"]
_NOT_A_ROW = (
    "The data loader carries row numbers, and not rows. Choose rows with --next_rows_func or `_get_train_sampler`, and "
    "edit them with --images_func or in `_generate_and_score_completions`."
)


class LoaderExampleId(dict[str, int]):
    """What the data loader gives in place of a row. Asking it for a column is an error that says where those are."""

    def __missing__(self, column: str) -> int:
        raise UsageError(_NOT_A_ROW)


def as_loader_ids(example_ids: Sequence[ExampleId]) -> list[ExampleId]:
    return [LoaderExampleId(example_id) for example_id in example_ids]


def key_of(example_id: ExampleId) -> Key:
    if example_id.keys() != set(_ID_COLUMNS):
        raise UsageError(_NOT_A_ROW)
    return example_id[_ID_COLUMNS[0]], example_id[_ID_COLUMNS[1]]


def example_id_in(inputs: Mapping[str, Any]) -> ExampleId | None:
    """Return the example id among a row's columns, if it has one."""
    return {name: inputs[name] for name in _ID_COLUMNS} if inputs.keys() >= set(_ID_COLUMNS) else None


def _are_ids(rows: Any) -> bool:
    return isinstance(rows, datasets.Dataset) and rows.column_names == _ID_COLUMNS


def _loading_thread() -> ThreadPoolExecutor:
    """Start the thread that loads rows, with torch on one core: more OpenMP threads would slow the main thread's."""
    threads, loader = torch.get_num_threads(), ThreadPoolExecutor(1, thread_name_prefix="rows")
    loader.submit(torch.get_num_threads).result()  # a thread takes the process's setting at its first call
    loader.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(threads)
    return loader


class RowStore:
    """Checks each dataset once, gives TRL example ids for it, and loads their rows. The first is the training data."""

    def __init__(
        self,
        encoder: PromptEncoder,
        checker: RowChecker,
        processes: Processes,
        replies: Replies | None,
        needs_question: bool = True,
    ) -> None:
        self._replies, self._needs_question = replies, needs_question
        self.checked: list[CheckedRows] = []
        self._encoder = encoder
        self._checker = checker
        self._processes = processes
        self._loader = _loading_thread()
        self._ahead: dict[Key, Future[tuple[LoadedRow, list[Problem]]]] = {}
        self._spill = Spill()  # of the latest batch
        self._found_bad: list[Problem] = []
        self.order: EpochSampler | None = None  # of the training rows, unless a subclass has its own

    def set_training_rows(self, rows: Any) -> None:
        """Check the training rows, and set `training_rows` to the usable ones, which a subclass may read."""
        if _are_ids(rows):  # a selection from the rows that were checked before
            usable = [self.checked[0].usable[key_of(example_id)[1]] for example_id in rows]
            self.checked[0] = replace(self.checked[0], usable=usable)
        else:
            self.checked[:1] = [self._checked_rows(rows, "train_dataset", decodes_images=False)]
        self._ahead, usable = {}, self.checked[0].usable
        self.training_rows = self.training_ids_dataset = self._ids_of(0)
        if isinstance(rows, datasets.Dataset) and not _are_ids(rows):
            self.training_rows = rows if len(usable) == len(rows) else rows.select(usable)

    def keep_apart(self, policy: str, first: int = 1) -> None:
        """Refuse, skip or keep the training rows that are in a held-out dataset, from the `first` of those on."""
        before = self.checked[0]
        for held_out in self.checked[first:]:
            self.checked[0] = kept_apart(self.checked[0], held_out, policy, self._processes, not self._needs_question)
        if (training := self.checked[0]) is not before:
            kept, has_own_rows = set(training.usable), self.training_rows is not self.training_ids_dataset
            self.training_ids_dataset = self._ids_of(0)
            places = [place for place, row in enumerate(before.usable) if row in kept]
            self.training_rows = self.training_rows.select(places) if has_own_rows else self.training_ids_dataset

    def example_ids(self, rows: Any, name: str) -> Any:
        """Check a dataset, and return a dataset of its usable rows' ids. A dict of datasets gives a dict."""
        if isinstance(rows, dict):
            return {key: self.example_ids(value, f"{name}[{key}]") for key, value in rows.items()}
        if _are_ids(rows):
            return rows
        # Validation rows are few, and no row may stand in for another there.
        self.checked.append(self._checked_rows(rows, name, decodes_images=bool(self.checked)))
        return self._ids_of(len(self.checked) - 1)

    def _checked_rows(self, rows: Any, name: str, decodes_images: bool) -> CheckedRows:
        if isinstance(rows, datasets.Dataset):
            sources, needs_solution = [dataset_source(rows, name)], self._checker.solution_flaw is not None
            rows = Examples(sources, None, needs_solution, self._replies, needs_question=self._needs_question)
        if not isinstance(rows, Examples):
            raise UsageError(
                f"`{name}` must be a datasets.Dataset, not {type(rows).__name__}: every row is checked before training."
            )
        if rows.replies is not self._replies:
            raise UsageError(f"`{name}` was opened for another trainer: its `replies` differ from this one's.")
        checker = replace(self._checker, decodes_images=decodes_images, digests_rows=name == "train_dataset")
        return checker.usable_rows(rows, self._processes)

    def _ids_of(self, dataset: int) -> datasets.Dataset:
        count = len(self.checked[dataset].usable)
        columns = ([dataset] * count, list(range(count)))
        return datasets.Dataset.from_dict(dict(zip(_ID_COLUMNS, columns, strict=True)))

    @staticmethod
    def indexes(example_ids: Sequence[ExampleId]) -> list[int]:
        return [key_of(example_id)[1] for example_id in example_ids]

    @staticmethod
    def training_ids(indexes: Sequence[int], repeats: int = 1) -> list[ExampleId]:
        return [dict(zip(_ID_COLUMNS, (0, index), strict=True)) for index in indexes for _ in range(repeats)]

    def load(self, example_ids: Sequence[ExampleId]) -> list[LoadedRow]:
        """Load the row of each id. Repeats of an id share one object."""
        loaded, self._spill = [], Spill()
        for key, repeats in itertools.groupby(map(key_of, example_ids)):
            row, problems = (self._ahead.pop(key, None) or self._loader.submit(self._load, key, self._spill)).result()
            self._found_bad += problems
            loaded += [row] * len(list(repeats))
        return loaded

    def load_ahead(self, indexes: Sequence[int]) -> None:
        """Start loading the training rows of the next batch, while the device works on this one."""
        spill = Spill()
        self._ahead = {(0, index): self._loader.submit(self._load, (0, index), spill) for index in indexes}

    def load_after(self, example_ids: Sequence[ExampleId], stride: int | None = None) -> None:
        """`load_ahead` the rows that follow these at a distance of one batch, or of `stride`."""
        if self.order is not None:
            self.load_ahead(self.order.following(self.indexes(example_ids), stride or self.order.batch_size))

    def altered(self, row: LoadedRow, images: Sequence[Image.Image], prompt: Chat | str | None = None) -> LoadedRow:
        """The row with other images, and perhaps another prompt, encoded as any row is."""
        example = replace(row.example, images=tuple(images), prompt=prompt or row.example.prompt)
        encoder = self._encoder if row.tools is self._encoder.tools else self._encoder.offering(row.tools)
        altered, limit = load_row(example, encoder, list(row.reward_columns)), self._checker.max_prompt_length
        if limit is not None and len(altered.prompt) > max(limit, len(row.prompt)):  # `reset` may have added to it
            raise UsageError(
                f"{example.place} has {len(altered.prompt)} tokens once altered, and --max_prompt_length is {limit}."
            )
        return replace(altered, is_altered=True).spilled(self._spill)

    def newly_skipped(self) -> list[Problem]:
        """Training rows that any process has found to be bad since the last call. Every process must call this."""
        rows = self.checked[0]
        found = {
            p.place: p for share in self._processes.gather(self._found_bad) for p in share if p not in rows.problems
        }
        self._found_bad = []
        rows.problems.extend(found.values())
        for problem in found.values():
            logger.warning(f"Skipping {problem}. Another row takes its place.")
        if found and (refusal := rows.refusal()):
            raise CannotContinue(refusal)
        return list(found.values())

    def _load(self, key: Key, spill: Spill) -> tuple[LoadedRow, list[Problem]]:
        """Load the row or, if its image does not decode, the next one that does: every rank needs a full batch."""
        rows = self.checked[key[0]]
        problems: list[Problem] = []
        for offset in range(len(rows.usable)):
            try:
                example = rows.examples[rows.usable[(key[1] + offset) % len(rows.usable)]]
                return load_row(example, self._encoder, rows.column_names).spilled(spill), problems
            except BadRow as bad:
                if key[0] > 0:  # a score on fewer rows could not be compared with the earlier ones
                    raise CannotContinue(f"Validation cannot go on without {bad}") from bad
                problems.append(bad.problem)
        raise BadRow(problems[0])


class EpochSampler(RepeatSampler):
    """TRL's order, but fixed by the epoch's number, so that a resumed run sees what a straight one does."""

    epoch = 0
    _later: tuple[int, torch.Tensor] | None = None  # an epoch that `batch` has looked ahead into, and its rows

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self._order, self.generator = self._order_in(self.epoch)
        self._positions = self._order.argsort()
        yield from super().__iter__()

    def _order_in(self, epoch: int) -> tuple[torch.Tensor, torch.Generator]:
        """Return an epoch's rows, and the generator from which TRL draws the same."""
        if not self.shuffle:
            return torch.arange(self.num_samples), torch.Generator()
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(epoch):
            torch.randperm(self.num_samples, generator=generator)
        return torch.randperm(self.num_samples, generator=generator.clone_state()), generator

    @property
    def batches_in_an_epoch(self) -> int:
        return self.num_samples // self.batch_size

    def batch_of(self, index: int) -> int:
        """Return the number of the batch that has this row in this epoch. Batches are counted through all epochs."""
        return self.epoch * self.batches_in_an_epoch + int(self._positions[index]) // self.batch_size

    def batch(self, number: int) -> list[int]:
        epoch, earlier = divmod(number, self.batches_in_an_epoch)
        order = self._order
        if epoch != self.epoch:
            if self._later is None or self._later[0] != epoch:
                self._later = epoch, self._order_in(epoch)[0]
            order = self._later[1]
        return order[earlier * self.batch_size :][: self.batch_size].tolist()

    def following(self, indexes: Sequence[int], stride: int) -> list[int]:
        """The rows that come `stride` rows after these in this epoch."""
        positions = self._positions[list(dict.fromkeys(indexes))] + stride
        return self._order[positions[positions < self.batches_in_an_epoch * self.batch_size]].tolist()

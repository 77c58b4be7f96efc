"""Rows as light handles. TRL's sampler yields a row many times over, and we decode it once, ahead of its step."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import datasets
import torch
from trl.trainer.utils import RepeatSampler

from open_r1.data.example import BadRow, Problem
from open_r1.data.examples import Examples
from open_r1.data.replies import Replies
from open_r1.data.sources import dataset_source
from open_r1.errors import UsageError
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.screening import Screen, ScreenedRows
from open_r1.processes import Processes

logger = logging.getLogger(__name__)

Rows = datasets.Dataset | Examples
Handle = dict[str, int]
Key = tuple[int, int]  # which dataset, and which of its usable rows

_HANDLE_COLUMNS = ["open_r1_dataset", "open_r1_index"]


def key_of(handle: Handle) -> Key:
    return handle[_HANDLE_COLUMNS[0]], handle[_HANDLE_COLUMNS[1]]


def training_handle(index: int) -> Handle:
    return dict(zip(_HANDLE_COLUMNS, (0, index), strict=True))


def _loading_thread() -> ThreadPoolExecutor:
    """Its torch calls stay on one core. A second team of OpenMP threads slows every small operation of the first."""
    threads, loader = torch.get_num_threads(), ThreadPoolExecutor(1, thread_name_prefix="rows")
    loader.submit(torch.get_num_threads).result()  # a thread takes the process's setting at its first call
    loader.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(threads)
    return loader


class RowStore:
    """Screens each dataset once, and stands between it and TRL. The first is the training data."""

    def __init__(self, encoder: PromptEncoder, screen: Screen, processes: Processes, replies: Replies | None) -> None:
        self._replies = replies
        self.screened: list[ScreenedRows] = []
        self._encoder = encoder
        self._screen = screen
        self._processes = processes
        self._loader = _loading_thread()
        self._ahead: dict[Key, Future[tuple[LoadedRow, list[Problem]]]] = {}
        self._found_bad: list[Problem] = []

    def handles(self, rows: Any, name: str) -> Any:
        """A dataset of handles to the usable rows; or a dict of them, for a dict of datasets."""
        if isinstance(rows, dict):
            return {key: self.handles(value, f"{name}[{key}]") for key, value in rows.items()}
        if isinstance(rows, datasets.Dataset):
            if rows.column_names == _HANDLE_COLUMNS:
                return rows
            rows = Examples([dataset_source(rows, name)], None, self._screen.solution_flaw is not None, self._replies)
        if not isinstance(rows, Examples):
            raise UsageError(
                f"`{name}` must be a datasets.Dataset, not {type(rows).__name__}: every row is checked before training."
            )
        if rows.replies is not self._replies:
            raise UsageError(f"`{name}` was opened for another trainer: its `replies` differ from this one's.")
        # Validation rows are few, and no row may stand in for another there.
        screen = replace(self._screen, decodes_images=bool(self.screened))
        self.screened.append(screen.admit(rows, self._processes))
        count = len(self.screened[-1].usable)
        columns = ([len(self.screened) - 1] * count, list(range(count)))
        return datasets.Dataset.from_dict(dict(zip(_HANDLE_COLUMNS, columns, strict=True)))

    def load(self, handles: Sequence[Handle]) -> list[LoadedRow]:
        """One entry for each handle. Repeats of a handle share one object."""
        loaded = []
        for key, repeats in itertools.groupby(map(key_of, handles)):
            row, problems = (self._ahead.pop(key, None) or self._loader.submit(self._load, key)).result()
            self._found_bad += problems
            loaded += [row] * len(list(repeats))
        return loaded

    def load_ahead(self, indexes: Sequence[int]) -> None:
        """Start on the training rows of the next batch, while the device works on this one."""
        self._ahead = {(0, index): self._loader.submit(self._load, (0, index)) for index in indexes}

    def newly_skipped(self) -> list[Problem]:
        """Training rows that any process has found to be bad since the last call. Every process must call this."""
        rows = self.screened[0]
        found = {p.place: p for own in self._processes.gather(self._found_bad) for p in own if p not in rows.problems}
        self._found_bad = []
        rows.problems.extend(found.values())
        for problem in found.values():
            logger.warning(f"Skipping {problem}. Another row takes its place.")
        if found and (refusal := rows.refusal()):
            raise UsageError(refusal)
        return list(found.values())

    def _load(self, key: Key) -> tuple[LoadedRow, list[Problem]]:
        """The row or, if its image does not decode, the next one that does: every rank needs a full batch."""
        rows = self.screened[key[0]]
        problems: list[Problem] = []
        for offset in range(len(rows.usable)):
            try:
                example = rows.examples[rows.usable[(key[1] + offset) % len(rows.usable)]]
                return load_row(example, self._encoder, rows.column_names), problems
            except BadRow as bad:
                if key[0] > 0:
                    raise
                problems.append(bad.problem)
        raise BadRow(problems[0])


class EpochSampler(RepeatSampler):
    """TRL's order, but fixed by the epoch's number, so that a resumed run sees what a straight one does."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self._order = torch.arange(self.num_samples)
        if self.shuffle:
            self.generator.manual_seed(self.seed)
            for _ in range(self.epoch):
                torch.randperm(self.num_samples, generator=self.generator)
            self._order = torch.randperm(self.num_samples, generator=self.generator.clone_state())
        self._places = self._order.argsort()
        yield from super().__iter__()

    def following(self, indexes: Sequence[int], stride: int) -> list[int]:
        """The rows that come `stride` places after these in this epoch."""
        places = self._places[list(dict.fromkeys(indexes))] + stride
        return self._order[places[places < self.num_samples // self.batch_size * self.batch_size]].tolist()

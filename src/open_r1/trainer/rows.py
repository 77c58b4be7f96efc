"""Rows as light handles. TRL's sampler yields a row many times over, and we decode it once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from PIL import Image
from trl.trainer.utils import RepeatSampler

from open_r1.data.chats import with_images
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.data.images import load_image
from open_r1.data.sources import dataset_source
from open_r1.errors import UsageError
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.screening import ScreenedRows, screen

Rows = datasets.Dataset | Examples
Handle = dict[str, int]

_HANDLE_COLUMNS = ["open_r1_dataset", "open_r1_row"]


@dataclass(frozen=True, eq=False)
class LoadedRow:
    example: Example
    images: list[Image.Image]
    prompt: Prompt
    column_names: list[str]  # its dataset's, since a row of a JSONL file can leave some out

    def reward_columns(self) -> dict[str, Any]:
        """The row as reward functions get it, with its images decoded."""
        columns = {name: self.example.columns.get(name) for name in self.column_names}
        if "image" in columns:
            columns["image"] = self.images if isinstance(columns["image"], list) else next(iter(self.images), None)
        if "images" in columns:
            columns["images"] = self.images
        return columns

    def reward_prompt(self) -> Any:
        return with_images(self.example.prompt, self.images)


class RowStore:
    """Screens each dataset once, and stands between it and TRL."""

    def __init__(self, encoder: PromptEncoder, max_prompt_length: int | None, needs_solution: bool) -> None:
        self.screened: list[ScreenedRows] = []
        self._encoder = encoder
        self._max_prompt_length = max_prompt_length
        self._needs_solution = needs_solution

    def handles(self, rows: Any, name: str) -> Any:
        """A dataset of handles to the usable rows; or a dict of them, for a dict of datasets."""
        if isinstance(rows, dict):
            return {key: self.handles(value, f"{name}[{key}]") for key, value in rows.items()}
        if isinstance(rows, datasets.Dataset):
            if rows.column_names == _HANDLE_COLUMNS:
                return rows
            rows = Examples([dataset_source(rows, name)], needs_solution=self._needs_solution)
        if not isinstance(rows, Examples):
            raise UsageError(
                f"`{name}` must be a datasets.Dataset, not {type(rows).__name__}: every row is checked before training."
            )
        self.screened.append(screen(rows, self._encoder, self._max_prompt_length))
        usable = self.screened[-1].usable
        if not usable:
            raise UsageError(
                f"Every row of {rows.name} is longer than --max_prompt_length {self._max_prompt_length}. "
                f"The shortest needs {min(self.screened[-1].too_long.values())} tokens."
            )
        columns = ([len(self.screened) - 1] * len(usable), usable)
        return datasets.Dataset.from_dict(dict(zip(_HANDLE_COLUMNS, columns, strict=True)))

    def load(self, handles: Sequence[Handle]) -> list[LoadedRow]:
        """One entry for each handle. Repeats of a handle share one object."""
        loaded = []
        for handle, repeats in itertools.groupby(handles):
            dataset, row = (handle[column] for column in _HANDLE_COLUMNS)
            example = self.screened[dataset].examples[row]
            with example.place.named_in_errors():
                images = [load_image(image) for image in example.images]
            prompt = self._encoder.encode(example.prompt, images)
            loaded += [LoadedRow(example, images, prompt, self.screened[dataset].column_names)] * len(list(repeats))
        return loaded


class EpochSampler(RepeatSampler):
    """TRL's order, but fixed by the epoch's number, so that a resumed run sees what a straight one does."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed)
            for _ in range(self.epoch):
                torch.randperm(self.num_samples, generator=self.generator)
        yield from super().__iter__()

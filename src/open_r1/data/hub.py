"""Datasets that `datasets` describes: those on the Hub, of which one split is fetched at a time, and their clones."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.packaged_modules.cache.cache import Cache
from filelock import FileLock
from huggingface_hub import HfFileSystem

from open_r1.data.columns import ROWS_TO_FIND_ANSWERS, Cells, has_answers
from open_r1.data.splits import TRAIN, SplitError, files_by_split, is_held_out, split_words
from open_r1.data.tables import SUFFIXES, ArrowTable, Row, readable_rows
from open_r1.utils.errors import UsageError, first_line

logger = logging.getLogger(__name__)

# A dataset that needs a script raises RuntimeError.
LOADING_ERRORS = (OSError, ValueError, RuntimeError, pa.ArrowException, datasets.exceptions.DatasetsError)


def open_builder(name: str, subset: str | None, subset_flag: str) -> datasets.DatasetBuilder:
    """A dataset's description, without its rows. A subset that is missing or unknown is refused with their list."""
    try:
        return datasets.load_dataset_builder(name, subset)
    except ValueError as error:
        if not str(error).startswith(("Config name is missing", f"BuilderConfig '{subset}' not found")):
            raise
        subsets = ", ".join(datasets.get_dataset_config_names(name))
        cause = "has several subsets" if subset is None else f"has no subset {subset}"
        raise SplitError(f"{name} {cause}. Set {subset_flag} to one of {subsets}.") from error


class HubDataset:
    """One subset of a Hub dataset.

    `load_dataset` fetches every split, whichever is asked for, and without a network it finds only what it fetched
    that way. So each split is prepared by itself, and a note in the cache keeps what the Hub said for use offline.
    """

    def __init__(self, name: str, subset: str | None, subset_flag: str) -> None:
        self._name = name
        self._folder = Path(datasets.config.HF_DATASETS_CACHE, "open_r1", "hub", quote(name, safe=""))
        self._note_file = self._folder / f"subset={quote(subset or '', safe='')}.json"
        self._note = self._read_note()
        self._builder: Any = None
        self._files: dict[str, DataFilesList] = {}  # empty without the Hub
        self._is_divided_anew = False
        self._failure = "only its copy in the cache can be reached"
        try:
            self._builder = open_builder(name, subset, subset_flag)
            if not isinstance(self._builder, Cache):
                self._files = self._files_by_split()
        except UsageError:
            raise
        except LOADING_ERRORS as error:
            self._failure = first_line(error)
            if not self._note:
                raise UsageError(
                    f"The dataset {name} is not a file or folder here, and the Hub did not serve it: {self._failure}"
                ) from error
            logger.warning(f"Reading {name} as it was last fetched, since the Hub did not serve it: {self._failure}")
        self.splits = list(self._files or self._note.get("splits") or self._builder.info.splits)

    def has_answers(self, split: str, columns: Sequence[str]) -> bool:
        """Whether a split's first rows have answers. It is not fetched for that."""
        key = f"answers of {split} in {', '.join(columns)}"
        if not self._files:
            if key in self._note:
                return self._note[key]
            return has_answers(readable_rows(ArrowTable(self.fetch(split)), ROWS_TO_FIND_ANSWERS), columns)
        with self._serving(split):
            found = has_answers(map(Cells, self._peek(split, columns)), columns)
        self._remember(key, found)
        return found

    def fetch(self, split: str) -> datasets.Dataset:
        key, builder = f"files of {split}", self._builder
        with self._serving(split):
            if self._files:
                dataset = self._download(split)
                self._remember(key, [file["filename"] for file in dataset.cache_files])
                return dataset
            if self._note.get(key):
                return datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, self._note[key])))
            if builder is not None and split in builder.info.splits:
                return builder.as_dataset(split)
        raise UsageError(f"The split {split} of {self._name} has not been fetched, and cannot be now: {self._failure}")

    def _files_by_split(self) -> dict[str, DataFilesList]:
        """Divide the files as `datasets` does, unless it took held-out ones for `train` for want of a card."""
        found = {str(split): files for split, files in self._builder.config.data_files.items()}
        start = self._builder.base_path.rstrip("/") + "/"
        urls = {Path(url.removeprefix(start)): url for files in found.values() for url in files}
        trained = [url.removeprefix(start) for url in found.get(TRAIN, ())]
        is_suspect = any(is_held_out([word]) for file in trained for word in split_words(file))
        self._is_divided_anew = (
            is_suspect
            and all(file.suffix.lower() in SUFFIXES for file in urls)
            and not datasets.load.dataset_module_factory(self._name).builder_configs_parameters.metadata_configs
        )
        if not self._is_divided_anew:
            return found
        return {
            split or TRAIN: DataFilesList([urls[file] for file in files], [])
            for split, files in files_by_split(sorted(urls), self._name).items()
        }

    def _peek(self, split: str, columns: Sequence[str]) -> list[Row]:
        first = self._files[split][0]
        if not first.endswith(".parquet"):
            self._builder.config.data_files = DataFilesDict({split: self._files[split]})
            features = self._builder.info.features
            stream = self._builder.as_streaming_dataset(split)
            rows = list((stream.decode(False) if stream.features else stream).take(ROWS_TO_FIND_ANSWERS))
            self._builder.info.features = features  # another split's may differ
            return rows
        # Streaming would read a whole row group, with its images.
        wanted = {column.lower().partition(".")[0] for column in columns}
        with HfFileSystem().open(first, "rb", block_size=1 << 16) as file, pq.ParquetFile(file) as parquet:
            names = [name for name in parquet.schema_arrow.names if name.strip().lower() in wanted]
            batches = parquet.iter_batches(ROWS_TO_FIND_ANSWERS, columns=names, use_threads=False)
            return [row for batch in itertools.islice(batches, 1) for row in batch.to_pylist()]

    def _download(self, split: str) -> datasets.Dataset:
        builder = self._builder
        # The usual place serves other programs too, and may already hold every split.
        is_prepared = Path(builder.cache_dir, datasets.config.DATASET_INFO_FILENAME).is_file()
        if (is_prepared or len(self._files) == 1) and not self._is_divided_anew:
            builder.download_and_prepare()
        else:
            builder.config.data_files = DataFilesDict({split: self._files[split]})
            builder.info.splits = None  # the card's, of which the others would count as missing
            folder = self._folder / builder.config.name / builder.hash / split
            builder.download_and_prepare(str(folder))
        return builder.as_dataset(split)

    @contextmanager
    def _serving(self, split: str) -> Iterator[None]:
        try:
            yield
        except LOADING_ERRORS as error:
            cause = first_line(error.__cause__ or error)
            raise UsageError(f"Cannot read the split {split} of {self._name}: {cause}") from error

    def _read_note(self) -> dict[str, Any]:
        return json.loads(self._note_file.read_text()) if self._note_file.is_file() else {}

    def _remember(self, key: str, value: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._note_file.with_suffix(".lock")):  # every rank writes it
            draft = self._note_file.with_suffix(".draft")
            draft.write_text(json.dumps(self._read_note() | {"splits": self.splits, key: value}))
            draft.replace(self._note_file)

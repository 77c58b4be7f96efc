"""The rows of a file or a `datasets.Dataset`. A row that cannot be read raises when it is asked for."""

import csv
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from open_r1.data import limits
from open_r1.data.columns import QUESTION_COLUMNS, Cells
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.files import read_text

Row = dict[str, Any]

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_DECODER = limits.tolerant_decoder()
_DELIMITERS = ",;\t|"
_TITLE_LINES = 10  # how far down a CSV file's header may stand


class Table(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class ArrowTable:
    """Rows of an Arrow dataset, memory-mapped, with its images and videos left undecoded."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        if dataset.format["type"] not in (None, "custom"):  # such as pandas, which `save_to_disk` remembers
            dataset = dataset.with_format(None)
        image_columns = [name for name, feature in dataset.features.items() if _holds_images(feature)]
        self.dataset, self._dataset, self._images = dataset, dataset, None
        # A transform expects the row as `datasets` decodes it.
        self.is_transformed = dataset.format["type"] == "custom"
        if image_columns and not self.is_transformed:
            self._images = dataset.select_columns(image_columns).with_format("arrow")
            self._dataset = dataset.remove_columns(image_columns)

    def __len__(self) -> int:
        return len(self._images or self._dataset)

    def __getitem__(self, index: int) -> Row:
        images = self._images[index].to_pylist()[0] if self._images is not None else {}
        return (self._dataset[index] if self._dataset.column_names else {}) | images


class JsonTable:
    """Rows of a JSON file: one object to a line, one list of objects, or indented objects one after another."""

    def __init__(self, path: Path) -> None:
        text = read_text(path)
        self._items: list[Any] = []
        # Not splitlines(): it also breaks at characters that JSON allows inside strings.
        self._lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
        first = self._lines[0][1].strip() if self._lines else ""
        if first.startswith("[") or first == "{" or (len(self._lines) == 1 and path.suffix.lower() == ".json"):
            try:
                self._items = _json_items(text, path)
            except RecursionError:
                self._items = _json_items(limits.pruned(text), path)
            self._lines = []

    def __len__(self) -> int:
        return len(self._lines or self._items)

    def __getitem__(self, index: int) -> Row:
        if self._lines:
            number, line = self._lines[index]
            try:
                item = _DECODER.decode(line.lstrip("\ufeff"))  # files that were joined with `cat` keep their marks
            except RecursionError:
                raise UsageError(limits.TOO_DEEP) from None
            except json.JSONDecodeError as error:
                raise UsageError(f"line {number} is not valid JSON ({error.msg})") from error
        else:
            item = self._items[index]
        if reason := limits.excess(item):
            raise UsageError(reason)
        if not isinstance(item, dict):
            raise UsageError(f"it must be a JSON object, not {item!r:.60}")
        return item


class CsvTable:
    """Rows of a CSV or TSV file.

    Every cell is text. The header is the first line that names a column in `known_columns`.
    """

    def __init__(self, path: Path, known_columns: set[str]) -> None:
        lines = read_text(path).split("\n")
        start, self.delimiter = _find_header(lines, known_columns)
        csv.field_size_limit(2**31 - 1)
        reader = csv.reader(
            io.StringIO("\n".join(lines[start:])), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        rows: list[list[str]] = []
        last_line = start
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and [cells] != rows[:1]:  # joined files repeat the header
                    rows.append(cells)
                last_line = start + reader.line_num
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {last_line + 1}: not valid CSV ({error}). A cell that holds a quotation mark must be "
                "in quotation marks itself, with the inner ones doubled."
            ) from error
        self._names, *self._rows = [[name.strip() for name in rows[0]], *rows[1:]] if rows else [[]]
        named = [name.lower() for name in self._names if name]
        if twins := [name for name in named if named.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {twins[0]}. Rename one of them.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        cells = self._rows[index]
        width = max(column for column, name in enumerate(self._names) if name) + 1
        if any(cell.strip() for cell in cells[width:]):
            raise UsageError(
                f"it has {len(cells)} cells under {width} column names. "
                f"A cell that holds a {self.delimiter!r} must be in quotation marks"
            )
        values = [cell.strip() or None for cell in cells] + [None] * width
        return {name: value for name, value in zip(self._names, values, strict=False) if name}


def readable_rows(table: Table, stop: int | None = None, step: int = 1) -> Iterator[Cells]:
    """Yield every `step`th row before `stop`, without those that cannot be parsed: `RowChecker` reports them."""
    for row in range(len(table))[:stop:step]:
        try:
            yield Cells(table[row])
        except UsageError:
            continue


def open_table(path: Path, known_columns: set[str]) -> Table:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"Cannot read {path} as data. Data files end in {', '.join(SUFFIXES)}.")
    _refuse_lfs_pointer(path)
    if suffix in (".csv", ".tsv"):
        return CsvTable(path, known_columns)
    if suffix != ".parquet":
        return JsonTable(path)
    try:
        return ArrowTable(datasets.Dataset.from_file(str(_as_arrow(path))))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {path} as parquet: {first_line(error)}") from error


def _as_arrow(parquet: Path) -> Path:
    """A copy in the datasets cache, whose rows can be read in any order.

    `Dataset.from_parquet` makes one too, but its reader runs far ahead of its writer, and holds those images.
    """
    stamp = f"{parquet.resolve()} {parquet.stat().st_size} {parquet.stat().st_mtime_ns}"
    copy = Path(
        datasets.config.HF_DATASETS_CACHE, "open_r1", f"{hashlib.sha256(stamp.encode()).hexdigest()[:24]}.arrow"
    )
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            draft = copy.with_suffix(".draft")
            with (
                pq.ParquetFile(parquet, pre_buffer=False, buffer_size=1 << 20) as reader,
                pa.ipc.new_stream(str(draft), reader.schema_arrow) as writer,
            ):
                for batch in reader.iter_batches(batch_size=100, use_threads=False):
                    writer.write_batch(batch)
            draft.replace(copy)
    return copy


def _holds_images(feature: Any) -> bool:
    is_media = isinstance(feature, datasets.Image | datasets.Video)
    return is_media or (hasattr(feature, "feature") and _holds_images(feature.feature))


def _refuse_lfs_pointer(path: Path) -> None:
    if path.stat().st_size < 200 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _json_items(text: str, path: Path) -> list[Any]:
    documents, offset = [], 0
    try:
        while (offset := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
            document, offset = _DECODER.raw_decode(text, offset)
            documents.append(document)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). "
            "The file must hold one JSON object on each line, or one list of objects."
        ) from error
    if len(documents) == 1 and isinstance(documents[0], dict) and len(documents[0]) == 1:
        (wrapped,) = documents[0].values()  # {"data": [...]}
        if isinstance(wrapped, list) and all(isinstance(item, dict) and "role" not in item for item in wrapped):
            return wrapped
    if len(documents) == 1 and isinstance(documents[0], dict):
        return _keyed_items(documents[0]) or documents
    return documents[0] if len(documents) == 1 and isinstance(documents[0], list) else documents


def _keyed_items(document: Row) -> list[Row]:
    """The rows of `{id: row}`, or of `{column: {id: cell}}` as pandas writes it."""
    if not all(isinstance(value, dict) for value in document.values()):
        return []
    if {name.lower() for name in document}.isdisjoint(QUESTION_COLUMNS):
        return [{"id": key} | row for key, row in document.items()]
    ids = dict.fromkeys(key for cells in document.values() for key in cells)
    return [{column: cells.get(key) for column, cells in document.items()} for key in ids]


def _find_header(lines: list[str], known_columns: set[str]) -> tuple[int, str]:
    """The header's line and the delimiter. Failing that the first line, so that errors can list its columns."""

    def known(line: str, delimiter: str) -> int:
        return len({cell.strip(' "').lower() for cell in line.split(delimiter)} & known_columns)

    top = list(enumerate(lines[:_TITLE_LINES]))
    start = next((index for index, line in top if any(known(line, mark) for mark in _DELIMITERS)), None)
    start = next((index for index, line in top if line.strip()), 0) if start is None else start
    return start, max(_DELIMITERS, key=lambda mark: (known(lines[start], mark), lines[start].count(mark)))

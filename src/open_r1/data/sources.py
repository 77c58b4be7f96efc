"""Opening a file, a folder or a Hub dataset."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets

from open_r1.data.columns import ColumnNames
from open_r1.data.tables import SUFFIXES, ArrowTable, Table, open_table
from open_r1.data.tasks import NO_TASK, Task
from open_r1.data.textfiles import read_text
from open_r1.errors import UsageError, first_line

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_NAME = re.compile("(train|test)ing|(train|test[ab]?|testmini|validation|valid|val|dev|eval|evaluation|holdout)")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}
_LOADING_ERRORS = (OSError, ValueError, datasets.exceptions.DatasetsError)


class NoSuchSplit(UsageError):
    """The data lacks the split that was asked for."""


@dataclass(frozen=True)
class Source:
    name: str
    rows: Table
    image_folder: Path
    columns: ColumnNames = ColumnNames()
    selected: Sequence[int] | None = None  # the rows that a mix samples; None for all
    task: str | None = None  # of all its rows, if a mix says so
    settings: Task = NO_TASK  # a mix entry's own
    tasks: Mapping[str, Task] = field(default_factory=dict)  # a mix's


@dataclass(frozen=True)
class Request:
    """What to take from a source. Data without splits counts as `train`."""

    splits: Sequence[str] = ("train",)  # the first that exists
    config: str | None = None
    image_folder: str | None = None
    columns: ColumnNames = ColumnNames()


def dataset_source(dataset: datasets.Dataset, name: str, image_folder: Path = Path()) -> Source:
    return Source(name, ArrowTable(dataset), image_folder.absolute())


def open_sources(name: str, request: Request = Request()) -> list[Source]:
    path = Path(name).expanduser()
    folder = None if request.image_folder is None else Path(request.image_folder).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"The image folder {request.image_folder} is not a folder.")
    if path.exists():
        sources = _open_local(path.absolute(), request)
    elif is_hub_name(name):
        sources = [_open_hub(name, request)]
    else:
        raise UsageError(f"The dataset {name} does not exist. Give a file, a folder or a Hub name.")
    return [replace(source, image_folder=folder or source.image_folder, columns=request.columns) for source in sources]


def is_hub_name(name: str) -> bool:
    return Path(name).suffix.lower() not in (*SUFFIXES, ".yaml", ".yml") and bool(_HUB_NAME.fullmatch(name))


def _open_local(path: Path, request: Request) -> list[Source]:
    has_card = _declares_files(path / "README.md")
    if request.config is not None and not has_card:
        raise UsageError(
            f"--dataset_config {request.config}: {path} declares no subsets. Name the subset's own folder."
        )
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        try:
            saved = datasets.load_from_disk(str(path))
        except _LOADING_ERRORS as error:
            raise UsageError(f"Cannot read {path} as a saved dataset: {first_line(error)}") from error
        has_splits = isinstance(saved, datasets.DatasetDict)
        split = _choose_split(path, request.splits, list(saved) if has_splits else ["train"])
        dataset, folder = (saved[split], path / split) if has_splits else (saved, path)
        return [dataset_source(dataset, str(folder), path)]
    files = [path]
    if path.is_dir():
        by_split = _declared_files(path, request.config) if has_card else _files_by_split(path)
        files = _of_one_kind(by_split[_choose_split(path, request.splits, list(by_split))], path)
    else:
        _choose_split(path, request.splits, ["train"])
    return [Source(str(file), open_table(file, request.columns.known), file.parent) for file in files]


def _declares_files(card: Path) -> bool:
    front_matter = re.match(r"---\n(.*?\n)---", read_text(card), re.S) if card.is_file() else None
    return bool(front_matter and re.search("^configs:", front_matter[1], re.M))


def _declared_files(folder: Path, config: str | None) -> dict[str, list[Path]]:
    """The files that a cloned Hub dataset's card lists for each split of a subset."""
    try:
        declared = datasets.load_dataset_builder(str(folder), config).config.data_files
    except _LOADING_ERRORS as error:
        cause = " ".join(str(error).split()).partition(" Example of usage")[0]
        raise UsageError(
            f"Cannot open {folder} as its README.md describes it (see --dataset_config): {cause}"
        ) from error
    return {str(split): [Path(file) for file in files] for split, files in declared.items()}


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files, by the split that their names or subfolders give."""
    by_split: dict[str, list[Path]] = {}
    for file in sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES):
        inside = file.relative_to(folder)
        if file.name not in _NOT_DATA and not any(part.startswith((".", "__MACOSX")) for part in inside.parts):
            names = filter(None, map(_SPLIT_NAME.fullmatch, reversed(re.findall("[a-z]+", str(inside).lower()))))
            by_split.setdefault(next((name[1] or name[2] for name in names), ""), []).append(file)
    unnamed = by_split.pop("", [])
    if unnamed and "train" in by_split:  # they may well be held out
        logger.warning(
            f"Leaving out {', '.join(file.name for file in unnamed[:5])} in {folder}: no split is in the name."
        )
    return ({"train": unnamed} if unnamed or not by_split else {}) | by_split


def _of_one_kind(files: list[Path], folder: Path) -> list[Path]:
    """The files of the first format found, since folders often hold the same rows in two."""
    kinds = [found for suffix in SUFFIXES if (found := [file for file in files if file.suffix.lower() == suffix])]
    if not kinds:
        raise UsageError(f"The dataset {folder} holds no {', '.join(SUFFIXES)} file.")
    if others := [file.name for kind in kinds[1:] for file in kind]:
        logger.warning(f"Reading the {kinds[0][0].suffix} files in {folder}, and not {', '.join(others[:5])}.")
    return kinds[0]


def _open_hub(name: str, request: Request) -> Source:
    try:
        by_split = datasets.load_dataset(name, request.config)
    except _LOADING_ERRORS as error:
        raise UsageError(
            f"The dataset {name} is not a file or folder here, and the Hub did not serve it: {first_line(error)}"
        ) from error
    split = _choose_split(name, request.splits, list(by_split))
    return dataset_source(by_split[split], f"{name}[{split}]")


def _choose_split(name: str | Path, wanted: Sequence[str], present: list[str]) -> str:
    for split in wanted:
        if split in present:
            return split
    raise NoSuchSplit(f"{name} has no split {' or '.join(map(repr, wanted))}. Its splits: {', '.join(present)}.")

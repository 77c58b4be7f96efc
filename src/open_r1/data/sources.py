"""Opening a file, a folder or a Hub dataset."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import datasets

from open_r1.data import levels
from open_r1.data.columns import ROWS_TO_FIND_ANSWERS, ColumnNames, has_answers
from open_r1.data.hub import LOADING_ERRORS, HubDataset, open_builder
from open_r1.data.splits import WHOLE, Split, data_files, files_by_split, of_one_format
from open_r1.data.tables import SUFFIXES, ArrowTable, Table, open_table, readable_rows
from open_r1.data.tasks import NO_TASK, Task
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.files import read_text

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
class SourceRequest:
    """What to take from a source."""

    split: Split = field(default_factory=Split)
    config: str | None = None
    image_folder: str | None = None
    columns: ColumnNames = ColumnNames()
    config_flag: str = "--dataset_config"  # what sets `config`


def dataset_source(dataset: datasets.Dataset, name: str, image_folder: Path = Path()) -> Source:
    return Source(name, ArrowTable(dataset), image_folder.absolute())


def open_sources(name: str, request: SourceRequest = SourceRequest()) -> list[Source]:
    path = Path(name).expanduser()
    folder = None if request.image_folder is None else Path(request.image_folder).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise UsageError(f"The image folder {request.image_folder} is not a folder.")
    if path.exists():
        sources = _open_local(path.absolute(), request)
    elif name.startswith(levels.PREFIX):
        seeds = levels.Seeds.named(name, request.split)
        sources = [Source(seeds.name, seeds, Path())]
    elif may_be_on_the_hub(name):
        sources = [_open_hub(name, request)]
    else:
        raise UsageError(f"The dataset {name} does not exist. Give a file, a folder or a Hub name.")
    return [replace(source, image_folder=folder or source.image_folder, columns=request.columns) for source in sources]


def may_be_on_the_hub(name: str) -> bool:
    return Path(name).suffix.lower() not in (*SUFFIXES, ".yaml", ".yml") and bool(_HUB_NAME.fullmatch(name))


def _open_local(path: Path, request: SourceRequest) -> list[Source]:
    has_card = _declares_files(path / "README.md")
    if request.config is not None and not has_card:
        raise UsageError(
            f"{request.config_flag} is {request.config}, and {path} declares no subsets. Name the subset's own folder."
        )
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return [_open_saved(path, request)]
    known = request.columns.known
    if not path.is_dir():
        by_split = {WHOLE: [path]}
    elif has_card:
        by_split = _declared_files(path, request)
    else:
        by_split = files_by_split(data_files(path, known), str(path))

    @functools.cache
    def files_of(split: str) -> list[Path]:
        return [path / file for file in of_one_format(by_split[split], str(path))] if path.is_dir() else [path]

    table_of = functools.cache(lambda file: open_table(file, known))
    chosen = request.split.choose(
        str(path), by_split, lambda split: _has_answers(table_of(files_of(split)[0]), request)
    )
    return [Source(str(file), table_of(file), file.parent) for file in files_of(chosen)]


def _open_saved(path: Path, request: SourceRequest) -> Source:
    try:
        saved = datasets.load_from_disk(str(path))
    except LOADING_ERRORS as error:
        raise UsageError(f"Cannot read {path} as a saved dataset: {first_line(error)}") from error
    by_split = saved if isinstance(saved, datasets.DatasetDict) else {WHOLE: saved}
    chosen = request.split.choose(str(path), by_split, lambda split: _has_answers(ArrowTable(by_split[split]), request))
    return dataset_source(by_split[chosen], str(path / chosen), path)


def _has_answers(rows: Table, request: SourceRequest) -> bool:
    return has_answers(readable_rows(rows, ROWS_TO_FIND_ANSWERS), request.columns.solution)


def _declares_files(card: Path) -> bool:
    front_matter = re.match(r"---\n(.*?\n)---", read_text(card), re.S) if card.is_file() else None
    return bool(front_matter and re.search("^configs:", front_matter[1], re.M))


def _declared_files(folder: Path, request: SourceRequest) -> dict[str, list[Path]]:
    """The files that a cloned Hub dataset's card lists for each split of a subset."""
    try:
        declared = open_builder(str(folder), request.config, request.config_flag).config.data_files
    except UsageError:
        raise
    except LOADING_ERRORS as error:
        raise UsageError(f"Cannot open {folder} as its README.md describes it: {first_line(error)}") from error
    return {str(split): [Path(file) for file in files] for split, files in declared.items()}


def _open_hub(name: str, request: SourceRequest) -> Source:
    hub = HubDataset(name, request.config, request.config_flag)
    chosen = request.split.choose(name, hub.splits, lambda split: hub.has_answers(split, request.columns.solution))
    return dataset_source(hub.fetch(chosen), f"{name}[{chosen}]")

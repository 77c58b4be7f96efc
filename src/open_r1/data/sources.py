"""Opening what `--dataset_name` names: a file, a folder, a Hub dataset or a `data_config` YAML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets

from open_r1.data.textfiles import read_mapping, read_records
from open_r1.errors import UsageError, first_line

IMAGE_COLUMNS = ("images", "image", "image_path")
_DATA_SUFFIXES = (".parquet", ".jsonl", ".json")
_YAML_SUFFIXES = (".yaml", ".yml")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_NAMES = {"train", "test", "validation", "val", "dev"}


class ArrowRows:
    """The rows of a `datasets.Dataset`, with their images left undecoded."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        image_columns = [name for name in dataset.column_names if name.lower() in IMAGE_COLUMNS]
        self._dataset, self._images = dataset, None
        # A transform expects the row as `datasets` decodes it.
        if image_columns and dataset.format["type"] != "custom":
            self._images = dataset.select_columns(image_columns).with_format("arrow")
            self._dataset = dataset.remove_columns(image_columns)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._dataset[index] | (self._images[index].to_pylist()[0] if self._images is not None else {})


@dataclass(frozen=True)
class Source:
    name: str
    rows: list[dict[str, Any]] | ArrowRows
    image_folder: Path


def dataset_source(dataset: datasets.Dataset, name: str, image_folder: Path = Path()) -> Source:
    return Source(name, ArrowRows(dataset), image_folder.absolute())


def open_sources(
    name: str, splits: Sequence[str] = ("train",), config: str | None = None, image_folder: str | None = None
) -> list[Source]:
    """The data under `name`, from the first of `splits` that it has. Data without splits counts as `train`."""
    if image_folder is not None and not Path(image_folder).expanduser().is_dir():
        raise UsageError(f"--image_folder {image_folder} is not a folder.")
    path = Path(name).expanduser()
    if path.suffix.lower() in _YAML_SUFFIXES and path.is_file():
        sources = _open_mix(path, splits, config)
    elif path.exists():
        sources = _open_local(path.absolute(), splits, config)
    elif path.suffix.lower() not in _DATA_SUFFIXES + _YAML_SUFFIXES and _HUB_NAME.fullmatch(name):
        sources = [_open_hub(name, splits, config)]
    else:
        raise UsageError(f"--dataset_name: {name} does not exist. Give a file, a folder or a Hub name.")
    if image_folder is None:
        return sources
    return [replace(source, image_folder=Path(image_folder).expanduser().absolute()) for source in sources]


def _open_mix(path: Path, splits: Sequence[str], config: str | None) -> list[Source]:
    mix = read_mapping(path)
    if list(mix) != ["datasets"] or not isinstance(mix["datasets"], list):
        raise UsageError(f"{path} must hold one key, `datasets`, with a list of entries that each have a `json_path`.")
    sources = []
    for entry in mix["datasets"]:
        if not isinstance(entry, dict) or "json_path" not in entry or entry.keys() - {"json_path", "image_folder"}:
            raise UsageError(f"{path}: an entry takes `json_path` and, optionally, `image_folder`; found {entry}.")
        name = str(entry["json_path"]).replace("\\", "/")
        local = path.parent / Path(name).expanduser()
        if local.suffix.lower() in _YAML_SUFFIXES:
            raise UsageError(f"{path}: {name} is another mix. List its entries here.")
        is_local = local.exists() or local.suffix.lower() in _DATA_SUFFIXES
        folder = str(path.parent / Path(str(entry["image_folder"])).expanduser()) if "image_folder" in entry else None
        sources += open_sources(str(local) if is_local else name, splits, config, folder)
    return sources


def _open_local(path: Path, splits: Sequence[str], config: str | None) -> list[Source]:
    if config is not None:
        raise UsageError(f"--dataset_config applies to Hub datasets, and {path} is local. Name the subset's folder.")
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        saved = datasets.load_from_disk(str(path))
        has_splits = isinstance(saved, datasets.DatasetDict)
        split = _choose_split(path, splits, list(saved) if has_splits else ["train"])
        dataset, folder = (saved[split], path / split) if has_splits else (saved, path)
        return [dataset_source(dataset, str(folder), path)]
    files = _files_by_split(path) if path.is_dir() else {"train": [path]}
    return [_open_file(file) for file in files[_choose_split(path, splits, list(files))]]


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files, by the split that their names or subfolders give."""
    visible = [file for file in folder.rglob("*") if not any(p.startswith(".") for p in file.relative_to(folder).parts)]
    for suffix in _DATA_SUFFIXES:
        if files := sorted(file for file in visible if file.suffix.lower() == suffix):
            break
    else:
        raise UsageError(f"--dataset_name: {folder} holds no {', '.join(_DATA_SUFFIXES)} file.")
    by_split: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(folder)).lower())
        by_split.setdefault(next((word for word in words if word in _SPLIT_NAMES), "train"), []).append(file)
    return by_split


def _open_file(path: Path) -> Source:
    if path.suffix.lower() not in _DATA_SUFFIXES:
        raise UsageError(f"--dataset_name: cannot read {path}. Data files end in {', '.join(_DATA_SUFFIXES)}.")
    if path.suffix.lower() != ".parquet":
        return Source(str(path), read_records(path), path.parent)
    try:
        dataset = datasets.Dataset.from_parquet(str(path))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"Cannot read {path} as parquet: {first_line(error.__cause__ or error)}") from error
    return dataset_source(dataset, str(path), path.parent)


def _open_hub(name: str, splits: Sequence[str], config: str | None) -> Source:
    try:
        by_split = datasets.load_dataset(name, config)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(
            f"--dataset_name: {name} is not a file or folder here, and the Hub did not serve it: {first_line(error)}"
        ) from error
    split = _choose_split(name, splits, list(by_split))
    return dataset_source(by_split[split], f"{name}[{split}]")


def _choose_split(name: str | Path, wanted: Sequence[str], present: list[str]) -> str:
    for split in wanted:
        if split in present:
            return split
    raise UsageError(f"{name} has no split {' or '.join(map(repr, wanted))}. Its splits: {', '.join(present)}.")

"""Which of a folder's files hold which split."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from open_r1.data.splits import TRAIN, WHOLE, SplitError, is_held_out, split_words
from open_r1.data.tables import SUFFIXES
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_text

logger = logging.getLogger(__name__)

_OF_DATASETS = ("dataset_info.json", "dataset_infos.json")
_LARGEST_NOTE = 1 << 20  # bytes
_SHARD_NUMBER = re.compile(r"(?<![a-z])(?:part|shard|chunk)[-_ ]?\d+|\d+-of-\d+(?:-[0-9a-f]{16})?|\d+")
_ADVICE = "Give one file's own path, list the files in a data_config YAML, or rename them, as train_… and test_…"


def data_files(folder: Path, known_columns: set[str]) -> list[Path]:
    """The files of rows in a folder and below it, relative to it."""
    found = sorted(file.relative_to(folder) for file in _candidates(folder))
    if not found:
        raise UsageError(f"The dataset {folder} holds no {', '.join(SUFFIXES)} file.")
    notes = {file for file in found if _is_a_note(folder / file, known_columns)}
    if not notes or len(notes) == len(found):  # whose reader then says which column it lacks
        return found
    logger.info(f"Leaving out {_listed(sorted(notes))} in {folder}, in which there are no rows.")
    return [file for file in found if file not in notes]


def files_by_split(files: Sequence[Path], data: str) -> dict[str, list[Path]]:
    """Files by the split in their names or subfolders. Refuses one that could belong to either side."""
    by_split: dict[str, list[Path]] = {}
    for file in files:
        by_split.setdefault(_split_of(file, data), []).append(file)
    if WHOLE not in by_split:
        return by_split
    unnamed, shared = by_split.pop(WHOLE), os.path.commonpath([file.parent for file in files])
    series = {_series(file.relative_to(shared)) for file in unnamed}
    if len(series) == 1 and not by_split:
        return {WHOLE: unnamed}
    # Beside held-out rows alone, `data` is a usual name for the others.
    in_data = [file for file in files if _series(file.relative_to(shared))[0] == "data"]
    if len(series) == 1 and in_data == unnamed and all(is_held_out(split_words(split)) for split in by_split):
        return {TRAIN: unnamed} | by_split
    beside = f" The other files are the splits {', '.join(by_split)}." if by_split else ""
    raise SplitError(
        f"{data} holds {_listed(unnamed)}, whose names give no split, so training rows cannot be told from "
        f"held-out ones.{beside} {_ADVICE}"
    )


def of_one_format(files: Sequence[Path], data: str) -> list[Path]:
    """A split's files, without their copies in other formats. Refuses `train` beside a variant such as `train_1k`."""
    formats = [found for suffix in SUFFIXES if (found := [file for file in files if file.suffix.lower() == suffix])]
    if not formats:
        raise UsageError(f"The dataset {data} holds no {', '.join(SUFFIXES)} file.")
    read, others = formats[0], [file for found in formats[1:] for file in found]
    names = {file.with_suffix("") for file in read}
    if unmatched := [file for file in others if file.with_suffix("") not in names]:
        raise SplitError(
            f"{data} holds {_listed(unmatched)} beside {_listed(read)}, which may be more rows or the same ones in "
            "another format. Give one file's own path, or list the files in a data_config YAML."
        )
    series = {file: _series(PurePath(file.name)) for file in read}
    plain = [file for file, (name,) in series.items() if split_words(name) == [name]]
    if plain and (variants := [file for file in read if series[file] != series[plain[0]]]):
        raise SplitError(
            f"{data} holds {_listed(variants)} beside {_listed(plain)}, which may be more rows, a part of them or "
            "another split. Give one file's own path, or list the files in a data_config YAML."
        )
    if others:
        logger.info(f"Reading the {read[0].suffix} files in {data}, and not their copies {_listed(others)}.")
    return read


def _candidates(folder: Path) -> Iterator[Path]:
    """The files in a format that rows come in, except what a run or an evaluation wrote among them."""
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and not Path(parent, name, "run.json").is_file()
        ]
        results = ("results.json", "predictions.jsonl")
        left_out = (*_OF_DATASETS, *results) if set(results) <= set(names) else _OF_DATASETS
        for name in names:
            if name.lower().endswith(SUFFIXES) and not name.startswith(".") and name not in left_out:
                yield Path(parent, name)


def _is_a_note(file: Path, known_columns: set[str]) -> bool:
    """Whether a file is one JSON object in which no column's name occurs, as settings and statistics are."""
    if file.suffix.lower() != ".json" or not file.is_file() or file.stat().st_size > _LARGEST_NOTE:
        return False
    keys: set[str] = set()

    def noting_keys(found: dict[str, object]) -> dict[str, object]:
        keys.update(key.strip().lower() for key in found)
        return found

    try:
        content = json.loads(read_text(file), object_hook=noting_keys)
    except (ValueError, RecursionError):  # its reader says what is wrong with it
        return False
    columns = {name.partition(".")[0] for name in (*known_columns, "chosen")}  # a pair may be two whole dialogues
    return isinstance(content, dict) and keys.isdisjoint(columns)


def _split_of(file: Path, data: str) -> str:
    named = [words for part in file.parts if (words := split_words(part))]
    if len({is_held_out([word]) for words in named for word in words}) > 1:
        raise SplitError(f"{data} holds {file}, whose name speaks both of training and of held-out rows. {_ADVICE}")
    return "_".join(named[-1]) if named else WHOLE


def _series(file: PurePath) -> tuple[str, ...]:
    """What the shards of one set of rows have in common: their path without its numbers."""
    parts = (_SHARD_NUMBER.sub("", part.lower()) for part in file.with_suffix("").parts)
    return tuple(re.sub(r"[\W_]", "", part) for part in parts)


def _listed(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:5])) + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")

"""The choice of split, and of a folder's files that hold it. It never guesses towards the training rows."""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from open_r1.data.tables import SUFFIXES
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_text

TRAIN = "train"
WHOLE = ""  # stands for the rows of data that has no splits, such as a single file

# In order of preference. Those of one rank are equals, of which the user must choose.
_HELD_OUT_RANKS = (
    ("test",),
    ("validation",),
    ("val",),
    ("valid",),
    ("testmini",),
    ("heldout", "holdout", "eval", "evaluation"),
    ("dev",),
    ("testa", "testb", "testdev", "minitest", "minival"),
)
_RANKS = {name: rank for rank, names in enumerate(_HELD_OUT_RANKS) for name in names}
_SPLIT_WORD = re.compile(f"({'|'.join([TRAIN, 'trainval', *_RANKS])})(?:ing)?(?:set|data|split)?")
_TWO_WORDS = re.compile(r"(?<![a-z])(?:(?:held|hold)[-_ ]out|test[-_ ](?:mini|dev|[ab]))(?![a-z])")
logger = logging.getLogger(__name__)
_OF_DATASETS = ("dataset_info.json", "dataset_infos.json")
_LARGEST_NOTE = 1 << 20  # bytes
_SHARD_NUMBER = re.compile(r"(?<![a-z])(?:part|shard|chunk)[-_ ]?\d+|\d+-of-\d+(?:-[0-9a-f]{16})?|\d+")
_ADVICE = "Give one file's own path, list the files in a data_config YAML, or rename them, as train_… and test_…"


class SplitError(UsageError):
    """The data is there, and which of its rows to read is not clear."""


class NoSuchSplit(SplitError):
    """The data lacks the split that is wanted."""


@dataclass(frozen=True)
class Split:
    """The split that a command wants. The default is the training rows."""

    name: str | None = TRAIN  # None for the held-out one
    flag: str = "--dataset_train_split"  # which names another
    whole_serves: tuple[str | None, ...] = (TRAIN,)  # the names that data without splits answers to
    prefers_answers: bool = False
    trained_on: str | None = None  # the split of this same data that the run trains on
    falls_back: bool = False  # to the held-out split, if the data lacks the named one

    @classmethod
    def to_score(cls, name: str | None) -> "Split":
        return cls(name, "--dataset_split", (None, TRAIN), prefers_answers=True)

    @classmethod
    def to_answer(cls, name: str | None) -> "Split":
        return cls(name, "--dataset_split", (None, TRAIN))

    @classmethod
    def to_validate(cls, name: str | None, trained_on: str | None) -> "Split":
        """The split to validate on. `trained_on` is None for other data than the run trains on."""
        # Configs spell out TRL's default, `test`, also beside a single file to validate on.
        whole_serves = (None, TRAIN, "test") if trained_on is None else (TRAIN,)
        split = cls(name, "--dataset_test_split", whole_serves, prefers_answers=True, trained_on=trained_on)
        return replace(split, falls_back=name == "test")

    def choose(self, data: str, present: Collection[str], has_answers: Callable[[str], bool]) -> str:
        """Choose which of the splits `present` to read. `has_answers` is asked only where there is a choice."""
        if WHOLE in present:
            if self.name in self.whole_serves:
                return WHOLE
            raise NoSuchSplit(f"{data} has no {self._in_words}: it is not divided into splits.")
        if self.name is None:
            found = self._held_out(present, has_answers)
        elif self.name in present:
            found = [self.name]
        else:
            found = [split for split in present if _plain(split) == _plain(self.name)]
        if not found and self.falls_back:
            found = self._held_out(present, has_answers)
        if len(found) > 1:
            raise SplitError(f"{data} has the splits {' and '.join(found)}. Choose one with {self.flag}.")
        if not found:
            raise NoSuchSplit(
                f"{data} has no {self._in_words}. Its splits: {', '.join(present)}. Name one with {self.flag}."
            )
        return found[0]

    def fixed_at(self, name: str, entry: str) -> "Split":
        """The split of a mix's entry that names its own."""
        is_default = self == Split() or (self.name is None and self.trained_on is None)
        if not is_default and name != self.name:
            raise NoSuchSplit(f"{entry} has its split fixed at {name}, so it has no {self._in_words}.")
        return Split(name, "its `split`")

    @property
    def _in_words(self) -> str:
        return "held-out split" if self.name is None else f"split {self.name!r}"

    def _held_out(self, present: Collection[str], has_answers: Callable[[str], bool]) -> list[str]:
        """The splits of the best rank that has answers, or of the best rank if none has."""
        trained = _plain(self.trained_on or TRAIN)
        by_rank: dict[int, list[str]] = {}
        for split in present:
            if is_held_out(split_words(split)) and _plain(split) != trained:
                by_rank.setdefault(_RANKS.get(_plain(split), len(_HELD_OUT_RANKS)), []).append(split)
        ranked = [by_rank[rank] for rank in sorted(by_rank)]
        if self.prefers_answers and sum(map(len, ranked)) > 1:
            for equals in ranked:
                if answered := list(filter(has_answers, equals)):
                    return answered
        return ranked[0] if ranked else []


def split_words(name: str) -> list[str]:
    """The splits that a name speaks of, in their plain spelling: `clevr_trainset_2` has `train`."""
    joined = _TWO_WORDS.sub(lambda words: re.sub("[-_ ]", "", words[0]), name.lower())
    found = map(_SPLIT_WORD.fullmatch, re.findall("[a-z]+", joined))
    return list(dict.fromkeys(word[1] for word in found if word))


def is_held_out(words: Collection[str]) -> bool:
    return bool(words) and all(word in _RANKS for word in words)


def _plain(split: str) -> str:
    """One spelling for `testA` and `test_a`, or for `train` and `training_set`."""
    joined = re.sub("[-_ ]", "", split.lower())
    return word[1] if (word := _SPLIT_WORD.fullmatch(joined)) else joined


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

"""The choice of split, for every command and every kind of source. It never guesses towards the training rows."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from open_r1.utils.errors import UsageError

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

"""Telling a user's edits to a model card from what was generated, and carrying them over to the next card.

A card ends with a stamp that holds a short hash of each generated line. That is the base of a three-way merge.
"""

import base64
import hashlib
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

from open_r1.modeling.weight_files import weights_digest
from open_r1.utils.files import write_text

logger = logging.getLogger(__name__)

FILE = "README.md"
END_OF_SCORES = "\n<!-- open-r1 eval adds its scores above this line. -->\n"
_STAMP = "<!-- Edit this card freely, but leave this line, by which open-r1 keeps your edits: {} -->\n"
_STAMPED = re.compile(_STAMP.format(r"(\S*)").removesuffix("\n") + r"\r?\n?")
_SCORE = re.compile(r"^\|.*<!-- weights (\w*) -->.*\n", re.M)
_OF_A_TRAINER = re.compile(r"\n(- generated_from_trainer|library_name: peft)\n")


def read(folder: Path) -> str:
    file = folder / FILE
    return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""


def stamped(text: str) -> str:
    return text + _STAMP.format("".join(_hashes(text.splitlines())))


def is_stamped(text: str) -> bool:
    return bool(_STAMPED.search(text))


def is_a_trainers(text: str) -> bool:
    """Whether some trainer wrote this README. Only with a stamp can it be told whether anyone has edited it."""
    return is_stamped(text) or bool(_OF_A_TRAINER.search(text))


def is_edited(text: str) -> bool:
    if not is_stamped(text):
        return False
    base, lines = _parts(text)
    return base != _hashes(lines)


def score_mark(weights: str | None) -> str:
    """Marks an evaluation's line, which stays on the card for as long as those weights do."""
    return f"<!-- weights {weights or ''} -->"


def keep_card(folder: Path, draft: Path) -> None:
    """Give a draft the card that may replace the folder's, which is none if the README there is a user's own."""
    if (text := next_card(folder, read(draft), weights_digest(draft))) is None:
        (draft / FILE).unlink(missing_ok=True)
    else:
        write_text(draft / FILE, text)


def next_card(folder: Path, new: str, weights: str | None) -> str | None:
    """Return the `new` card with the edits of the folder's, or None if its README is a user's own.

    A trainer's card without a stamp may hold both edits and data, so it is renamed.
    """
    old = read(folder)
    if is_stamped(old):
        return carried_over(old, new, weights)
    if old and not is_a_trainers(old):
        return None
    if old:
        copies = (folder / f"README.earlier{number if number > 1 else ''}.md" for number in itertools.count(1))
        copy = (folder / FILE).rename(next(copy for copy in copies if not copy.exists()))
        logger.warning(f"The earlier card is now {copy}. If you had edited it, copy your edits to the new one.")
    return new


def carried_over(old: str, new: str, weights: str | None) -> str:
    """Return the `new` card of these `weights`, with the edits and scores of `old`. In a conflict the user wins."""
    base, edited = _parts(old)
    new_base, fresh = _parts(new)
    text = "".join(f"{line}\n" for line in _merged(base, edited, fresh))
    scores = "".join(match[0] for match in _SCORE.finditer(old) if match[1] == weights)
    return text.replace(END_OF_SCORES, scores + END_OF_SCORES, 1) + _STAMP.format("".join(new_base))


def _merged(base: Sequence[str], edited: Sequence[str], fresh: Sequence[str]) -> list[str]:
    """Merge a user's `edited` lines with the `fresh` ones. `base` has the hashes of the lines that both came from."""
    instead: dict[int, list[str]] = defaultdict(list)  # by the base line's number, what replaces it
    before: dict[int, list[str]] = defaultdict(list)
    untouched: set[int] = set()
    for kind, start, end, first, last in _differences(base, edited):
        if kind == "equal":
            untouched.update(range(start, end))
        elif kind == "insert":
            before[start] += edited[first:last]
        else:
            instead[start] += edited[first:last]
    for _, start, end, first, last in _differences(base, fresh):
        if end - start == last - first:
            for number in untouched.intersection(range(start, end)):
                instead[number].append(fresh[first + number - start])
        elif untouched.intersection(range(start - 1, end + 1)):  # otherwise the user has replaced that whole part
            before[start] += fresh[first:last]
    return [line for number in range(len(base) + 1) for line in (*before[number], *instead[number])]


def _differences(base: Sequence[str], lines: Sequence[str]) -> Sequence[tuple[str, int, int, int, int]]:
    return SequenceMatcher(None, base, _hashes(lines), autojunk=False).get_opcodes()


def _parts(text: str) -> tuple[list[str], list[str]]:
    """The hashes in the stamp, and the lines without the stamp and the evaluations."""
    return re.findall("....", _STAMPED.findall(text)[-1]), _SCORE.sub("", _STAMPED.sub("", text)).splitlines()


def _hashes(lines: Sequence[str]) -> list[str]:
    digests = (hashlib.sha256(line.rstrip().encode(errors="backslashreplace")).digest() for line in lines)
    return [base64.b64encode(digest[:3]).decode() for digest in digests]

"""Where in a text its answer stands."""

import re

from open_r1.rewards.letters import stated_letters
from open_r1.rewards.solutions import Kind
from open_r1.rewards.values import has_value

_CUE = re.compile(
    r"(?:\b(?:answer|option|choice)(?: to (?:the|this) question)?(?: is| would be| should be| ?:)"
    r"|答案[是为]?|故选)[ :\n]*",
    re.I,
)
_CONCLUSION = re.compile(r"\b(?:therefore|thus|hence|so)\b,?|所以|因此|∴", re.I)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\n\d\.)\s+(?![Oo]r\b)|(?<!\bor)\n+(?![Oo]r\b)")
_YES_OR_NO = re.compile(r"(?:yes|no)\b", re.I)
CHANGED_MIND = re.compile(r"\b(?:answer(?: is| should be| ?:)|actually|wait|correction)", re.I)
_MATH = r"\$\$[^$]+\$\$|\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]"
_FORMULAS = re.compile(rf"(?:{_MATH})(?:[,\s]*(?:(?:and|or)\s+)?(?:{_MATH}))*", re.S)


def conclusion(text: str, kind: Kind) -> str:
    """What follows the last "the answer is" or "therefore", or all of the text."""
    for marker in (_CUE, _CONCLUSION):
        *before, last = marker.split(text)
        if not before or not re.search(r"\w|\\", last) or re.search(r"\bor\W*(?:\w+ ){0,2}$", before[-1]):
            continue
        if marker is _CUE and kind is Kind.CHOICE and not CHANGED_MIND.search(last):
            first = next(iter(sentences(last)), "")
            if stated_letters(first):  # what follows "The answer is B." explains it, and may name the others
                return first.strip()
        # "There are 3, so the count is complete" concludes nothing.
        is_aside = (kind is Kind.TEXT and _YES_OR_NO.match(text)) or not has_answer(last, kind)
        text = text if marker is _CONCLUSION and is_aside else last
    return text.strip()


def announced(text: str) -> list[str]:
    """The sentence that follows each "the answer is"."""
    return [first for part in _CUE.split(text)[1:] for first in sentences(part)[:1]]


def closing_formula(text: str) -> str | None:
    """The last formula between LaTeX's delimiters, with those that it is listed with, unless its sentence doubts it."""
    *_, last = None, *_FORMULAS.finditer(text)
    if last is None:
        return None
    around = re.split(r"[.!?]\s|\n", text[: last.start()])[-1] + " " + text[last.end() :]
    return (
        None if re.search(r"\b(?:not|cannot|or|than|wrong)\b|n't", around) or has_value(text[last.end() :]) else last[0]
    )


def has_answer(text: str, kind: Kind) -> bool:
    if kind in (Kind.NUMBER, Kind.RANGE):
        return has_value(text.strip())
    return bool(kind is not Kind.CHOICE or stated_letters(text))


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)]

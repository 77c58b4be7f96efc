"""The types that an answer or a solution can have, and reading a text that is nothing but one value."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

from open_r1.grading.arithmetic import Real, value_of
from open_r1.grading.notation import folded, in_symbols, plain
from open_r1.grading.units import split_unit

# A text with one of these words does not assert what it names. Bounds do that only to a number that they stand by.
DOUBT = re.compile(
    r"\b(?:not|never|neither|nor|cannot|unable|impossible|insufficient|except|but|wrong|incorrect|false|or|either"
    r"|maybe|perhaps|possibly|whether|unlike(?:ly)?|doubt|eliminat\w+|exclud\w+)\b|n['’]t|\?|[不非或错]|无法",
    re.I,
)
BOUND = re.compile(
    r"\b(?:than|least|most|under|over|above|below|between|up to|twice|half|root)\b|以[上下内]|[大小]于|至[少多]", re.I
)

_RANGE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)%? ?(?:-|to) ?(\d{1,20}(?:\.\d{1,20})?)", re.ASCII)
_NAME = re.compile(r"(?:(?!\d)(?:_\{[^=]*\}|\([^=()]*\)|[^-+*^=<>≠≤≥,])+)?")
_SEPARATOR = re.compile(r"([(\[{]|\\begin)|([)\]}]|\\end)|[,;\n]|(?<![a-zA-Z\\])(?:and|or)(?![a-z])|[和或]")
_FORMULA_SIGN = re.compile(r"\\[a-zA-Z{]|[\^_=<>≠≤≥±∞+*]|\d ?[a-zA-Zα-ω]|[\da-z] ?[-/,;] ?-?(?:\d|\w\b)|^-|\w\(|\d!")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[A-Za-z][a-z]{3,}|(?<![\\\w])(?:is|are|the|so|if)\b|[\u4e00-\u9fff]")
UPRIGHT = re.compile(r"\\(?:text|mathrm|mbox)")


class Number(NamedTuple):
    """A constant, roots and π included."""

    value: Real
    latex: str
    unit: str = ""  # or the thing that is counted
    name: str = ""  # the x of "x = 3"
    rounded: Real | None = None  # the 3.46 of "2√3 ≈ 3.46"


class Formula(NamedTuple):
    """Anything else in symbols: an expression with variables, an equation, a tuple, an interval or a set."""

    latex: str
    unit: str = ""


class Text(NamedTuple):
    words: str


class Several(NamedTuple):
    items: tuple["Value", ...]
    latex: str
    joint: str  # "and" or "or", if it says so


Value = Number | Formula | Text | Several


@functools.lru_cache(maxsize=65536)
def read_value(text: str, question: str = "", is_set_apart: bool = False) -> Value:
    """Read the whole text as one value. The question tells units from variables."""
    formula, is_set_apart = in_symbols(plain(text)).rstrip(". "), is_set_apart or bool(UPRIGHT.search(text))
    parts = _split_list(formula)
    items = tuple(_read_item(part, question, is_set_apart) for part in parts)
    if len(items) > 1:
        joint = "or" if re.search(r"\bor\b|或", formula) else "and" if re.search(r"\band\b|和", formula) else ""
        return Several(items, ", ".join(parts), joint)
    return items[0] if items else Text(folded(plain(text)))


def _split_list(formula: str) -> list[str]:
    """Split at the commas, lines, "and" and "or" that stand in no bracket."""
    items, start, depth = [], 0, 0
    for mark in _SEPARATOR.finditer(formula):
        depth += bool(mark[1]) - bool(mark[2])
        if depth == 0 and not mark.lastindex:
            items.append(formula[start : mark.start()])
            start = mark.end()
    return [item.strip() for item in (*items, formula[start:]) if item.strip()]


def _read_item(formula: str, question: str, is_set_apart: bool) -> Value:
    amount, unit = split_unit(formula, question, is_set_apart)
    if (ends := _RANGE.fullmatch(amount)) and Fraction(ends[1]) < Fraction(ends[2]):  # else it is a difference
        return Text(f"{Fraction(ends[1])} to {Fraction(ends[2])}")
    if number := _read_number(formula, question, is_set_apart):
        return number
    if not is_set_apart and len(unit) < 3 and unit != "°" and not formula.endswith(" " + unit):
        amount, unit = formula, ""  # beside other variables, the m of "k+3m" is one too
    if _FORMULA_SIGN.search(amount) and not _WORD.search(amount) and not DOUBT.search(unit):
        return Formula(amount.replace("°", ""), unit)
    return Text(folded(formula))


def _read_number(formula: str, question: str, is_set_apart: bool) -> Number | None:
    if "≈" in formula:
        exact, about = (_read_number(part.strip(), question, is_set_apart) for part in formula.split("≈")[-2:])
        if exact and about and is_rounded(exact.value, about):
            return exact._replace(unit=about.unit, rounded=about.value)
        return None if exact or _WORD.search(formula) or DOUBT.search(formula) else about
    name, constant = split_name(formula)
    amount, unit = split_unit(constant, question, is_set_apart)
    value, is_hedged = value_of(amount.replace("°", "")), DOUBT.search(f"{name} {unit}") or BOUND.search(unit)
    return None if value is None or is_hedged else Number(value, amount, unit, name)


def is_rounded(value: Real, decimal: Number, digits: int = 0) -> bool:
    """Whether a decimal is the value, rounded. One with fewer decimals, or significant `digits`, counts as exact."""
    written = re.fullmatch(r"-?(\d*)\.?(\d*)", decimal.latex)
    if not written or min(len(written[2]), len((written[1] + written[2]).lstrip("0"))) < digits:
        return False
    half = Fraction(1, 2 * 10 ** min(len(written[2]), 14))
    return decimal.value - half <= value <= decimal.value + half


def split_name(formula: str) -> tuple[str, str]:
    """The "v" and the "2t" of "v = at = 2t". An equation such as "x + y = 3" has no name."""
    name, *sides = formula.split("=")
    is_named = sides and _NAME.fullmatch(name) and not re.search("[<>≠≤≥,]| [a-z]{2,} ", "".join(sides[:-1]))
    return (name.strip(), sides[-1].strip()) if is_named else ("", formula)

"""The value of a constant expression, such as `\\frac{10\\sqrt{3}}{3}`.

Nearly every answer is one, and this takes microseconds where math-verify takes milliseconds. The tests hold the
two to the same verdicts.
"""

import math
import re
from fractions import Fraction

Value = Fraction | float

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TOKEN = re.compile(rf"{_NUMBER}|\\[a-z]+|\S", re.ASCII)
_MIXED_NUMBER = re.compile(r"(?<![\d./^])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d.])")
_CODE = re.compile(r"\d+(?:-\d+)+|\d+(?:[/:]\d+){2,}")  # a range, a date or a score: not a sum
_CLOSING = {"(": ")", "{": "}", "[": "]"}


class _NotConstant(Exception):
    pass


def value_of(formula: str) -> Value | None:
    """None if it is not a constant expression. NaN if it is one without a finite real value, such as `9^9^9^9`."""
    if _CODE.fullmatch(formula):
        return None
    reader = _Reader(_TOKEN.findall(_MIXED_NUMBER.sub(_mixed_number, formula)))
    try:
        value = reader.ratio()
        return None if reader.tokens else value if math.isfinite(value) else math.nan
    except (_NotConstant, RecursionError):
        return None
    except (ArithmeticError, ValueError):
        return math.nan


def same_value(one: Value, other: Value) -> bool:
    """Equal up to floating-point error. A rounded decimal is not the number that it rounds."""
    if all(isinstance(value, Fraction) and value.denominator == 1 for value in (one, other)):
        return one == other
    return math.isclose(one, other, rel_tol=1e-12)


def _mixed_number(found: re.Match[str]) -> str:
    whole, above, below = (group for group in found.groups() if group)
    return f"({whole}+{above}/{below})" if int(above) < int(below) else found[0]


class _Reader:
    """Recursive descent, from the loosest operator to the tightest."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens[::-1]

    def ratio(self) -> Value:
        value = self._sum()
        return value / self._sum() if self._take(":") else value

    def _sum(self) -> Value:
        value = self._product()
        while operator := self._take("+", "-"):
            value = value + self._product() if operator == "+" else value - self._product()
        return value

    def _product(self) -> Value:
        value = self._signed()
        while True:
            if operator := self._take("*", "/"):
                value = value * self._signed() if operator == "*" else value / self._signed()
            elif self.tokens and self.tokens[-1] in ("(", "\\sqrt", "\\pi", "\\frac"):
                value *= self._signed()
            else:
                return value

    def _signed(self) -> Value:
        if sign := self._take("+", "-"):
            return -self._signed() if sign == "-" else self._signed()
        base = self._atom()
        # In floats, which overflow at once where exact integers would grow for hours.
        return math.pow(base, self._signed()) if self._take("^") else base

    def _atom(self) -> Value:
        token = self.tokens.pop() if self.tokens else ""
        if token in _CLOSING:
            return self._until(_CLOSING[token])
        if token == "\\pi":
            return math.pi
        if token == "\\frac":
            return self._atom() / self._atom()
        if token == "\\sqrt":
            degree, value = self._until("]") if self._take("[") else 2, self._atom()
            return -math.pow(-value, 1 / degree) if value < 0 and degree % 2 == 1 else math.pow(value, 1 / degree)
        if not re.fullmatch(_NUMBER, token, re.ASCII):
            raise _NotConstant
        return float(token) if "e" in token.lower() else Fraction(token)

    def _until(self, closing: str) -> Value:
        value = self.ratio()
        if not self._take(closing):
            raise _NotConstant
        return value

    def _take(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in wanted else None

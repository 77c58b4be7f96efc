"""The value of an expression, such as `\\frac{10\\sqrt{3}}{3}`.

This takes microseconds where math-verify takes up to seconds. The tests hold the two to the same verdicts.
"""

import math
import re
from collections.abc import Callable
from fractions import Fraction

from xxhash import xxh32_intdigest

Real = Fraction | float

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_GREEK = "alpha|beta|[gG]amma|[dD]elta|epsilon|eta|theta|kappa|lambda|mu|nu|rho|sigma|tau|[pP]hi|psi|[oO]mega|hbar|ell"
_VARIABLE = re.compile(rf"(?:[a-hj-zA-Zα-ω]|\\(?:var)?(?:{_GREEK}))'*(?:_(?:\w|\{{[\w ,\\]+\}}))?'*")  # i is imaginary
_TOKEN = re.compile(rf"{_NUMBER}|{_VARIABLE.pattern}|\\[a-z]+|\S", re.ASCII)
_MIXED_NUMBER = re.compile(r"(?<![\d./^])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d.])")
_CODE = re.compile(r"\d+(?:-\d+)+|\d+(?:[/:]\d+){2,}")  # a date or a score: not a sum
_MAX_BITS = 20_000  # of an exact value, so that no sum or product takes long
_LARGEST_FLOAT = 1e10  # beyond it, floats cannot tell neighbouring answers apart
_FUNCTIONS = {"\\sin": math.sin, "\\cos": math.cos, "\\tan": math.tan, "\\ln": math.log, "\\log": math.log10}
_CONSTANTS = {"\\pi": math.pi, "e": math.e}
_CLOSING = {"(": ")", "{": "}", "[": "]"}
_FACTOR_OPENINGS = ("\\sqrt", "\\frac", *_CLOSING, *_CONSTANTS, *_FUNCTIONS)


def value_of(formula: str, at: int = 0) -> Real | None:
    """Return a formula's value: None if it cannot be read, and NaN if it has no finite real one, as `9^9^9^9`.

    Variables are read only at a point: each then has a fixed value between `at` and twice that.
    """
    reader = _Reader(_TOKEN.findall(_MIXED_NUMBER.sub(_mixed_number, formula)), at)
    try:
        value = reader.ratio()
    except (SyntaxError, RecursionError):
        return None
    except (ArithmeticError, ValueError):
        return math.nan
    return None if reader.tokens or _CODE.fullmatch(formula) else value if -math.inf < value < math.inf else math.nan


def numbers_in(formula: str) -> list[float]:
    """The numbers that a formula is written with, in rising order."""
    return sorted(map(float, re.findall(_NUMBER, formula, re.ASCII)))


def same_value(one: Real, other: Real) -> bool:
    """Compare rational values exactly, and others up to floating-point error."""
    if isinstance(one, Fraction) and isinstance(other, Fraction):
        return one == other
    return -_LARGEST_FLOAT < one < _LARGEST_FLOAT and is_close(one, other, 1e-12)


def is_close(one: Real, other: Real, tolerance: float) -> bool:
    return max(one, -one, other, -other) < 1e300 and math.isclose(one, other, rel_tol=tolerance)


def _bounded(value: Real, times: Real = 1) -> Real:
    if isinstance(value, Fraction) and max(map(int.bit_length, value.as_integer_ratio())) * times > _MAX_BITS:
        raise OverflowError
    return value


def _power(base: Real, exponent: Real) -> Real:
    is_exact = isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1
    return _bounded(base, abs(int(exponent))) ** int(exponent) if is_exact else math.pow(base, exponent)


def _mixed_number(found: re.Match[str]) -> str:
    whole, above, below = filter(None, found.groups())
    return f"({whole}+{above}/{below})" if int(above) < int(below) else found[0]


class _Reader:
    """Recursive descent, from the loosest operator to the tightest."""

    def __init__(self, tokens: list[str], at: int) -> None:
        self.tokens, self._at = tokens[::-1], at

    def ratio(self) -> Real:
        value = self._sum()
        return value / self._sum() if self._take(":") else value

    def _sum(self) -> Real:
        value = self._product()
        while operator := self._take("+", "-"):
            value = _bounded(value + self._product() if operator == "+" else value - self._product())
        return value

    def _product(self) -> Real:
        value = self._signed()
        while True:
            _bounded(value)
            if operator := self._take("*", "/"):
                value = value * self._signed() if operator == "*" else value / self._signed()
            elif self._next() in _FACTOR_OPENINGS or _VARIABLE.fullmatch(self._next()):
                value *= self._signed()
            else:
                return value

    def _signed(self) -> Real:
        if sign := self._take("+", "-"):
            return -self._signed() if sign == "-" else self._signed()
        base = self._atom()
        if self._take("!"):
            base = Fraction(math.factorial(int(_bounded(Fraction(base), base)))) if base % 1 == 0 else math.nan
        return _power(base, self._signed()) if self._take("^") else base

    def _atom(self) -> Real:
        token = self._take(self._next()) or ""
        if token in _CLOSING:
            return self._until(_CLOSING[token])
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        if token in _FUNCTIONS:
            return self._applied(_FUNCTIONS[token])
        if self._at and _VARIABLE.fullmatch(token):
            return self._at * (1 + xxh32_intdigest(re.sub(r"[{} ]|(?<=\\)var", "", token).encode()) / 2**32)
        if token == "\\frac":
            return self._atom() / self._atom()
        if token == "\\sqrt":
            degree, value = self._until("]") if self._take("[") else 2, self._atom()
            return -math.pow(-value, 1 / degree) if value < 0 and degree % 2 == 1 else math.pow(value, 1 / degree)
        if not re.fullmatch(_NUMBER, token, re.ASCII):
            raise SyntaxError
        digits, _, exponent = token.lower().partition("e")
        return Fraction(digits) * _power(Fraction(10), Fraction(exponent or 0))

    def _applied(self, function: Callable[[Real], float]) -> Real:
        exponent = self._atom() if self._take("^") else Fraction(1)
        is_bare = self._next() not in _CLOSING
        argument = self._signed() if is_bare else self._atom()
        while is_bare and (_VARIABLE.fullmatch(self._next()) or self._next() in ("\\pi", "\\frac")):
            argument *= self._signed()  # as in \sin 2x
        if exponent < 0:  # \sin^{-1} is the inverse function
            raise SyntaxError
        value = function(argument)
        return _power(0.0 if abs(value) < 1e-15 else value, exponent)

    def _until(self, closing: str) -> Real:
        value = self.ratio()
        if not self._take(closing):
            raise SyntaxError
        return value

    def _next(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def _take(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens and self._next() in wanted else None

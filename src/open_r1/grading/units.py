"""Units: telling them from variables, and converting between them with pint."""

import functools
import math
import re
from fractions import Fraction
from typing import Any

from open_r1.grading.arithmetic import Real
from open_r1.grading.notation import plain

# pint would also read most variables, and words such as "at", as units. So symbols are listed, and words left to it.
_SYMBOL = (
    r"(?:[kMGcdmμn]?(?:mol|cal|eV|Pa|Hz|Wh|[mglLsNJVWAFCTΩ])|min|sec|hrs?|mph|ft|yd|mi|lbs?|oz|atm|rpm|dB|[hKM]"
    r"|in(?! [a-z]))(?![a-zA-Z])|°[CF]?|%"
)
_EPONYM = "Newton|Joule|Watt|Volt|Tesla|Ohm|Amp|Kelvin|Celsius|Fahrenheit|Hertz|Pascal|Coulomb"
_WORD = rf"(?<![a-zA-Z\\])(?:(?<= )(?=[a-z]*[aeiouy])[a-z]{{3,}}|(?:{_EPONYM})s?|[ap]m|sq\.?|deg|rad)(?![a-zA-Z])"
_FACTOR = rf"(?:{_SYMBOL}|{_WORD}|[\u4e00-\u9fff]{{1,5}}+)(?: ?\^ ?\{{?-?[1-4]\}}?\^?|(?<=m)[23])?"
_UNIT = re.compile(rf"(?:(?<=[\d}})\]])|(?<=\\pi))( ?)({_FACTOR}(?: ?[/*]? ?{_FACTOR}){{0,3}})$")
_OFTEN_VARIABLES = re.compile(r"(?:[ghlsACFKLMT]|m ?\*? ?g|kT)(?: ?[*/]? ?[a-zA-Z](?![a-zA-Z]))*")
_IN_PINTS_WORDS = {
    r"(?:square |sq\.? |cubic )?units?(?: squared|\^\S+)?": "",
    r"平方(.+)": r"\1**2",
    r"立方(.+)": r"\1**3",
    r"(?<=m)([23])": r"**\1",
    r" ?\^ ?\{?(-?\d)\}?\^?": r"**\1",
    r"^(?:°|degrees? )([CF])\w*$": r"deg\1",
    "nautical ": "nautical_",
    **{"千米|公里": "km", "分米": "dm", "厘米": "cm", "毫米": "mm", "米": "m", "千克|公斤": "kg", "克": "g", "度": "°"},
}


def split_unit(formula: str, question: str, is_set_apart: bool) -> tuple[str, str]:
    """Split off the unit, or the thing that is counted, from the end of a formula.

    Letters that may be variables stay, unless the text sets them apart, as `\\text{}` does.
    """
    if not (found := _UNIT.search(formula)):
        return formula, ""
    amount, (space, unit) = formula[: found.start()], found.groups()
    if not is_set_apart and "." not in amount and _are_variables(unit, question, is_attached=not space):
        return formula, ""
    return amount, unit


def _are_variables(unit: str, question: str, is_attached: bool) -> bool:
    letters = set(re.findall("[a-zA-Z]", unit))
    if letters & _variables(question) and letters <= _variables(question) | {"g"} and "°" not in unit:
        return True  # g needs no introduction
    is_in_doubt = _OFTEN_VARIABLES.fullmatch(unit) and (is_attached or " " in unit)
    return bool(is_in_doubt) and not re.search(rf"(?:\d ?|\bin |\(){re.escape(unit)}\b", plain(question))


@functools.lru_cache(maxsize=4096)
def _variables(question: str) -> set[str]:
    """The letters that stand by themselves in a question, and not as a unit or an article."""
    return set(re.findall(r"(?<![\w\\/'(])(?<!\d )(?<!\bin )(?!A )[a-zA-Z](?![\w/'])", plain(question)))


def converted(amount: Real, unit: str, to_unit: str) -> Real:
    """The amount in another unit, or NaN if the two measure different things."""
    one, other = _in_pints_words(unit), _in_pints_words(to_unit)
    if not one or not other or one == other:
        return amount
    units = _pint_unit(one), _pint_unit(other)
    if units[0] is None or units[1] is None:  # things that are counted, perhaps in two languages
        words, other_words = ({word.removesuffix("s") for word in text.split()} for text in (one, other))
        return amount if words <= other_words or other_words <= words or one.isascii() != other.isascii() else math.nan
    if not units[0].is_compatible_with(units[1]) or "%" in one + other or not -1e200 < amount < 1e200:
        return math.nan
    return Fraction(f"{_registry().convert(float(amount), *units):.13g}")


def _in_pints_words(unit: str) -> str:
    for pattern, replacement in _IN_PINTS_WORDS.items():
        unit = re.sub(pattern, replacement, unit)
    return re.sub(_EPONYM, lambda name: name[0].lower(), unit).strip()


@functools.lru_cache(maxsize=4096)
def _pint_unit(text: str) -> Any:
    """The unit that the text begins with, as "metres long" does."""
    try:
        return _registry().parse_units(text) if text else None
    except (AttributeError, ValueError, TypeError, AssertionError):  # pint's errors are of all these kinds
        return _pint_unit(text.rpartition(" ")[0])


@functools.cache
def _registry() -> Any:
    import pint  # it takes half a second, and few answers need it

    registry: Any = pint.UnitRegistry(on_redefinition="ignore")
    registry.define("dollar = [currency]")
    registry.define("cent = dollar / 100")
    return registry

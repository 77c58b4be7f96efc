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
    r"(?:[kKMGcdmμn]?(?:mol|cal|eV|Pa|Hz|Wh|[mglLsNJVWAFCTΩ])|[KC]M|min|sec|hrs?|mph|ft|yd|mi|lbs?|oz|atm|rpm|[hKM]"
    r"|dB|[ap]m|[AP]M|sq\.?|deg|rad|in(?! [a-z]))(?![a-zA-Z])|°[CF]?|%"
)
_WORD = r"(?<= )(?=[a-z]*[aeiouy])[a-z]{3,}\b|(?<= )[A-Z][a-z]{2,}$|[\u4e00-\u9fff]{1,5}+"
_FACTOR = rf"(?:{_SYMBOL}|{_WORD})(?: ?\^ ?\{{?-?[1-4]\}}?\^?|(?<=m)[23])?"
_UNIT = re.compile(rf"(?:(?<=[\d}})\]])|(?<=\\pi))( ?)({_FACTOR}(?: ?[/*]? ?{_FACTOR}){{0,3}})$")
_PINTS_ERRORS = (AttributeError, ValueError, TypeError, AssertionError)
_OFTEN_VARIABLES = re.compile(r"(?:[ghlsACFKLMT]|m ?\*? ?g|kT)(?: ?[*/]? ?[a-zA-Z](?![a-zA-Z]))*")
_CHINESE = "千米 km 公里 km 分米 dm 厘米 cm 毫米 mm 米 m 千克 kg 公斤 kg 克 g 度 ° 小时 h 分钟 min 秒 s".split()  # noqa: SIM905
_IN_PINTS_WORDS = {
    r"(?:square |sq\.? |cubic )?units?(?: squared|\^\S+)?": "",
    r"平方(.+)": r"\1**2",
    r"立方(.+)": r"\1**3",
    r"(?<=m)([23])| ?\^ ?\{?(-?\d)\}?\^?": r"**\1\2",
    "^degrees?(?: (?=celsius|fahrenheit|[CF]$)|$)": "°",
    "°(?=[a-z])": "",
    "nautical ": "nautical_",
    **dict(zip(_CHINESE[::2], _CHINESE[1::2], strict=True)),
}


def split_unit(formula: str, question: str, is_set_apart: bool) -> tuple[str, str]:
    """Split off the unit, or the thing that is counted, from the end of a formula. Variables stay.

    A space after a decimal sets a unit apart from them, as `\\text{}` does.
    """
    if not (found := _UNIT.search(formula)):
        return formula, ""
    amount, (space, unit) = formula[: found.start()], found.groups()
    letters, is_set_apart = set(re.findall("[a-zA-Z]", unit)), is_set_apart or bool(space and "." in amount)
    are_named = letters & _variables(question) and letters <= _variables(question) | {"g"}  # g needs no introduction
    is_in_doubt = _OFTEN_VARIABLES.fullmatch(unit) and (not space or " " in unit) and "." not in amount
    is_asked_in = re.search(rf"(?:\d ?|\bin |\(){re.escape(unit)}\b", plain(question))
    if (are_named and "°" not in unit and (len(letters) > 1 or not is_set_apart)) or (is_in_doubt and not is_asked_in):
        return formula, ""
    return amount, unit


@functools.lru_cache(maxsize=4096)
def _variables(question: str) -> set[str]:
    """The letters that stand by themselves in a question, and not as a unit or an article."""
    return set(re.findall(r"(?<![\w\\/'(])(?<!\d )(?<!\bin )(?!A )[a-zA-Z](?![\w/'])", plain(question)))


def converted(amount: Real, unit: str, to_unit: str) -> Real:
    """The amount in another unit, or NaN if the two measure different things."""
    one, other = _in_pints_words(unit), _in_pints_words(to_unit)
    if not one or not other or one == other or {one, other} in ({"°", "°C"}, {"°", "°F"}):
        return amount
    (known, words), (other_known, other_words) = _parsed(one), _parsed(other)
    if is_counted := known is None or other_known is None:
        words, other_words = (frozenset(word.removesuffix("s") for word in text.split()) for text in (one, other))
    if not (words <= other_words or other_words <= words or one.isascii() != other.isascii()):  # east is not west
        return math.nan
    if is_counted:
        return amount
    try:  # pint takes a percentage and an angle for plain numbers
        value = math.nan if "%" in one + other else _registry().convert(float(amount), known, other_known)
        return Fraction(f"{value:.13g}")
    except (*_PINTS_ERRORS, OverflowError):
        return math.nan


def _in_pints_words(unit: str) -> str:
    unit = re.sub(r"[A-Z][a-z]{2,}|\b(?:K[Mmg]|CM|[AP]M)\b", lambda word: word[0].lower(), unit)
    for pattern, replacement in _IN_PINTS_WORDS.items():
        unit = re.sub(pattern, replacement, unit)
    return unit.strip()


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[Any, frozenset[str]]:
    """The unit that the text begins with, as "metres long" does, and the words after it."""
    try:
        return _registry().parse_units(text) if text else None, frozenset()
    except _PINTS_ERRORS:
        start, _, word = text.rpartition(" ")
        return _parsed(start)[0], _parsed(start)[1] | {word.removesuffix("s")}


@functools.cache
def _registry() -> Any:
    import pint  # it takes half a second, and few answers need it

    registry: Any = pint.UnitRegistry(on_redefinition="ignore")
    registry.define("dollar = [currency]")
    registry.define("cent = dollar / 100")
    return registry

"""Whether two short answers say the same thing."""

import functools
import math
import re

_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_ONES.split())}
_WORD_VALUES |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split())}

_DIGITS = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
_WORDS = rf"(?:{'|'.join(_TENS.split())})[- ](?:{'|'.join(_ONES.split()[1:10])})|{'|'.join(_WORD_VALUES)}"
NUMBER_PATTERN = re.compile(rf"(?<![\d.a-z_])(?:{_DIGITS})|\b(?:{_WORDS})\b", re.IGNORECASE)

_DECORATION = re.compile(r"\*\*|\$|\\[()\[\]]|\\[,;! ]|\\left|\\right|°|\^\{?\\circ\}?|\\?%")
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}")
_NAME_EQUALS = re.compile(r"^[^<>!,;]*= ?")  # "x = 2 + 3 = ", but never past a comma or an inequality
_UNIT = re.compile(r"(?<=[\d}π\s])(?:[kcdm]?m(?:\^?\{?[23]\}?|[²³])?|degrees?|units?|percent)$")
_SYMBOLIC = re.compile(r"\\sqrt|\\d?frac|\\pi|[√π/]")
# What math-verify is given: short, and with no power or factorial, so that it needs no timeout.
_SAFE_FORMULA = re.compile(r"(?:\\sqrt|\\d?frac|\\pi|\\times|\\cdot|[\d.+\-*/(){} ]){1,60}")
_NOT_ONE_NUMBER = re.compile(r"[\\^+*<>=≠≤≥²³]|\d[a-z]|\b(?:not|or|than|least|most|hundred|thousand|million)\b")
_LONGEST_ANSWER = 1000


def same_answer(answer: str, solution: str) -> bool:
    """Numbers and formulas by value, whatever their units; anything else as text, whatever its case."""
    if max(len(answer), len(solution)) > _LONGEST_ANSWER:
        return answer == solution
    answer, solution = _bare(answer), _bare(solution)
    if not answer or not solution:
        return False
    if answer == solution:
        return True
    if _SYMBOLIC.search(answer) or _SYMBOLIC.search(solution):
        return _same_formula(_as_latex(answer), _as_latex(solution))
    if not NUMBER_PATTERN.fullmatch(solution):
        return False
    # A sentence counts if it states exactly one number.
    numbers = NUMBER_PATTERN.findall(answer)
    if len(numbers) != 1 or _NOT_ONE_NUMBER.search(answer):
        return False
    return math.isclose(_value(numbers[0]), _value(solution), rel_tol=1e-12)


def _bare(text: str) -> str:
    text = _DECORATION.sub("", _TEXT_COMMAND.sub(r" \1", text.replace("−", "-")))
    text = " ".join(text.lower().split()).strip(" 。").rstrip(".")
    text = text if re.search(" (or|and) ", text) else _NAME_EQUALS.sub("", text)
    return re.sub(r"^\((\w)\)$", r"\1", _UNIT.sub("", text).strip())


def _value(number: str) -> float:
    if number[0].isalpha():
        return sum(_WORD_VALUES[word] for word in re.split("[- ]", number))
    return float(number.replace(",", ""))


def _as_latex(text: str) -> str:
    # math-verify would read GeoQA's `2√{3}` as 2.
    return re.sub(r"√\s*([\d.]+)", r"√{\1}", text).replace("√", "\\sqrt").replace("π", "\\pi ")


@functools.lru_cache(maxsize=4096)
def _same_formula(answer: str, solution: str) -> bool:
    if "**" in (answer + solution).replace(" ", "") or not all(map(_SAFE_FORMULA.fullmatch, (answer, solution))):
        return False
    import math_verify  # it loads sympy, which plain numbers never need

    # Its timeouts use signals, which work on the main thread only.
    parsed = [
        math_verify.parse(f"${text}$", [math_verify.LatexExtractionConfig()], parsing_timeout=None)
        for text in (solution, answer)
    ]
    return math_verify.verify(*parsed, timeout_seconds=None)

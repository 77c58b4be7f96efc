"""Stage 3: compare an answer's value with the solution's."""

import re

from open_r1.grading.arithmetic import Real, is_close, numbers_in, same_value, value_of
from open_r1.grading.notation import in_symbols, plain
from open_r1.grading.symbolic import same_formula
from open_r1.grading.units import converted
from open_r1.grading.values import Formula, Number, Several, Text, Value, is_rounded, read_value, split_name

_LONGEST_FORMULA = 300
_LONGEST_SET = 12  # each item is compared with each
_ASKS_FOR_ORDER = re.compile(
    r"(?i)\b(?:order|sequence|arrange|rank|sort|respectively|from \w+ to|[a-z] and [a-z]\b)|顺序|排列|依次|分别"
)
_ASKS_FOR_A_SET = re.compile(
    r"(?i)\b(?:all|both|roots|zeros|solutions?|solve|values of|find \w|intercepts|possible)\b|所有|解"
)
_UNWORKED = re.compile(r"[-(]*[\d.]+(?:[ )]*[-+*][-( ]*[\d.]+)+[ )]*")
_NO_PART_OF_A_FORMULA = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|[=,;:?\n]|\.(?!\d)|[\u4e00-\u9fff]")


def same(answer: Value, solution: Value, question: str = "") -> bool:
    """Whether two values are equal. Raises `CheckStopped` if math-verify runs over."""
    if isinstance(solution, Several) and isinstance(answer, Formula) and re.fullmatch(r"[(\[].*[)\]]", answer.latex):
        answer = read_value(answer.latex[1:-1])
    if isinstance(answer, Text) or isinstance(solution, Text):
        return answer == solution
    if isinstance(answer, Several) and isinstance(solution, Several):
        return _same_items(answer, solution, question)
    if isinstance(answer, Several) or isinstance(solution, Several):  # the other may be a set, or have a ±
        is_one_formula = Formula in (type(answer), type(solution)) and not order_counts(question)
        return is_one_formula and _same_latex(answer.latex, solution.latex)
    if isinstance(answer, Number) and isinstance(solution, Number):
        is_equal = _same_number(answer, solution) and not _names_differ(answer.name, solution.name)
    else:
        is_equal = _same_formula(answer, solution)
    return is_equal and _is_worked_out(answer, solution, question)


def order_counts(question: str) -> bool:
    return bool(_ASKS_FOR_ORDER.search(plain(question)))


def _same_items(answer: Several, solution: Several, question: str) -> bool:
    has_claims = re.search(r"[<>≤≥]|(?<![\\a-z])[a-z]{3}", answer.latex)  # roots are joined by either word
    if has_claims and (answer.joint, solution.joint) in (("or", "and"), ("or", ""), ("and", "or")):
        return False
    if len(answer.items) == len(solution.items) and all(map(same, answer.items, solution.items)):
        return True
    given, wanted = ({split_name(item)[0] for item in one.latex.split(", ")} - {""} for one in (answer, solution))
    are_roots = solution.joint or _ASKS_FOR_A_SET.search(question) or not question or len(given) == 1
    is_a_set = given == wanted if len(wanted) > 1 else are_roots and not order_counts(question)  # "x=1, y=2" has names
    if not is_a_set or len(set(solution.items)) < len(solution.items) or len(answer.items) > _LONGEST_SET:
        return False
    matches = [[same(one, other) for other in solution.items] for one in answer.items]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _same_number(answer: Number, solution: Number) -> bool:
    if re.fullmatch(r"(?:\d\d?:\d\d){2}", answer.latex + solution.latex):  # times, and no ratios
        return numbers_in(answer.latex) == numbers_in(solution.latex) and converted(1, answer.unit, solution.unit) == 1
    values = [value for value in (answer.value, answer.rounded) if value is not None]
    if answer.unit and solution.unit and answer.unit != solution.unit:
        values = [converted(value, answer.unit, solution.unit) for value in values]
    elif _is_endless(solution.value) and is_rounded(solution.value, answer, digits=6):
        return True
    elif answer.unit + solution.unit == "%" and (-2 < answer.value < 2 or -2 < solution.value < 2):
        values.append(answer.value / 100 if answer.unit else answer.value * 100)  # but 300% is no count of 3
    return any(
        same_value(value, solution.value)
        or value == solution.rounded
        or is_rounded(value, solution, 3 if _is_endless(value) else 4)
        for value in values
    )


def _is_endless(value: Real) -> bool:
    """Whether it has no short decimal form, as π and 1/3 have none."""
    return isinstance(value, float) or (value * 10**6).denominator != 1


def _same_formula(answer: Number | Formula, solution: Number | Formula) -> bool:
    if answer.unit and solution.unit:
        return converted(1, answer.unit, solution.unit) == 1 and _same_latex(answer.latex, solution.latex)
    # A letter that one side took for a unit may be a variable on the other.
    is_in_doubt = re.fullmatch("[a-zA-Z]{1,2}", answer.unit + solution.unit)
    return _same_latex(answer.latex, solution.latex) or (
        bool(is_in_doubt) and _same_latex(f"{answer.latex} {answer.unit}", f"{solution.latex} {solution.unit}")
    )


def _same_latex(answer: str, solution: str) -> bool:
    """Compare expressions by their values at two points, and leave the rest to math-verify."""
    if answer.replace(" ", "") == solution.replace(" ", ""):
        return True
    (name, given), (solution_name, wanted) = split_name(answer), split_name(solution)
    pairs = [(value_of(given, at), value_of(wanted, at)) for at in (1, 7)]
    known = [(one, other) for one, other in pairs if one is not None and other is not None and -1e300 < other < 1e300]
    if known and not _names_differ(name, solution_name):
        return all(is_close(one, other, 1e-11) for one, other in known)
    if solution_name == "I":  # math-verify would read that as imaginary, and d' as d
        answer, solution = given, wanted
    is_readable = max(len(answer), len(solution)) <= _LONGEST_FORMULA and "'" not in answer + solution
    return is_readable and same_formula(answer, solution)


def _names_differ(name: str, other: str) -> bool:
    """Whether they are two variables, as in "x = 3" and "y = 3". Longer names may be two words for one thing."""
    return name != other and bool(re.fullmatch("[a-zA-Z] [a-zA-Z]", f"{name} {other}"))


def _is_worked_out(answer: Number | Formula, solution: Number | Formula, question: str) -> bool:
    """Whether an equal answer is more than the question, copied.

    Where the question holds an expression of the same value, the task is to rewrite it, so the form counts.
    """
    given, wanted, symbols = numbers_in(answer.latex), numbers_in(solution.latex), in_symbols(plain(question))
    if given == wanted or (re.fullmatch(r"-?[\d.]+", answer.latex) and answer.unit != "%"):
        return True
    if _UNWORKED.fullmatch(answer.latex) or (type(answer) is not type(solution) and answer.latex in symbols):
        return False
    target = value_of(split_name(answer.latex)[1], at=1)
    for span in _NO_PART_OF_A_FORMULA.split(symbols):
        value, asked = value_of(span.strip().removesuffix("%"), at=1), numbers_in(span)
        is_new = isinstance(value, float) and set(given).isdisjoint(asked)  # as 1/√2 is for sin 45°
        is_simpler = isinstance(answer, Number) and (len(given) < len(asked) or is_new)
        if value and target and same_value(value, target) and asked != wanted and not is_simpler:
            return bool(re.fullmatch(r" ?-?[\d.]+ ?", span))
    return True

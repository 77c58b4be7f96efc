"""Reading a solution, whose kind decides how answers are compared with it."""

import functools
import json
import math
import re
from dataclasses import dataclass
from enum import Enum, auto

from open_r1.rewards.arithmetic import Value, range_of, value_of
from open_r1.rewards.blocks import answer_blocks, closing_boxes
from open_r1.rewards.letters import split_label
from open_r1.rewards.notation import in_symbols, plain

LONGEST_ANSWER = 2000  # characters
_WORDS_OF_PROSE = 12

_NAME = r"(?:∠|\\angle ?)?\w{1,4}(?:_\{\w+\}|\([a-z]\))?|\|[A-Z]{2}\|"
_NAME_EQUALS = re.compile(rf"^(?:(?:{_NAME})(?: ?: ?(?:{_NAME}))?|\\frac\{{[A-Z]+\}}\{{[A-Z]+\}}) ?= ?")
# Stricter than `columns.unpacked`, which would read the \f of ['\frac{1}{2}'] as an escape and join ["it's" 'its'].
_LIST_AS_TEXT = re.compile(r"""\[\s*(?:(?:'[^'\\]*'|"[^"\\]*")[,\s]*)+\]""")
_SEPARATOR = re.compile(r",? ?(?<![a-zA-Z\\])(?:and|or)(?![a-z]) ?|;")
_COUNTED_THING = re.compile(r"(?<=[\d})i])(?: (?P<word>[a-zA-Z]{2,})| ?[\u4e00-\u9fff]{1,5})$")
_FORMULA_SIGN = re.compile(r"\\[a-zA-Z{]|[\^=<>≠≤≥±∞+*]|\d[a-z]\b|[a-z] ?[-/] ?\d|\d ?, ?-?\d|\b[a-z] ?[-/] ?[a-z]\b")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-z]{4,}|[\u4e00-\u9fff]")
_UNFINISHED = re.compile(r"\\frac(?:\{[^{}]*\})?$|\\sqrt$|\{ ?\}")


class Kind(Enum):
    NUMBER = auto()  # any constant, roots and π included
    CHOICE = auto()
    FORMULA = auto()  # with variables, or a tuple, an interval or an equation
    TEXT = auto()
    RANGE = auto()


@dataclass(frozen=True)
class Solution:
    text: str
    kind: Kind
    formula: str = ""  # for a choice, the letter
    value: Value = math.nan
    counted: str | None = None  # the "left" of "2 left"


def solution_text(solution: object) -> str:
    """A solution as text, without `<answer>` tags or `\\boxed{}`. Of several accepted answers, the first."""
    return accepted_answers(solution)[0]


def accepted_answers(solution: object) -> list[str]:
    """Each answer that a solution accepts. A list of texts has several, also if it was saved as text."""
    if isinstance(solution, str) and _LIST_AS_TEXT.fullmatch(solution.strip()):
        solution = [quoted[1:-1] for quoted in re.findall(r"""'[^']*'|"[^"]*\"""", solution)]
    if not isinstance(solution, list | tuple) or not solution:
        return [_unwrapped(as_text(solution))]
    items = [item.get("answer", item) if isinstance(item, dict) else item for item in solution]  # as VQAv2 has them
    is_one_value = len(items) > 1 and not all(isinstance(item, str) for item in items)  # a point, or a box
    return [_unwrapped(as_text(item)) for item in ([solution] if is_one_value else items)]


def as_a_list(formula: str) -> str:
    """Several values with commas between them, in place of "and", "or" or semicolons."""
    return _SEPARATOR.sub(", ", formula)


def _unwrapped(text: str) -> str:
    if blocks := answer_blocks(text):
        text = blocks[-1] if len(set(blocks)) == 1 else ""
    boxed = closing_boxes(text)
    return ", ".join(boxed) if boxed else text


def as_text(solution: object) -> str:
    is_structured = isinstance(solution, list | tuple | dict)
    return json.dumps(solution, ensure_ascii=False, default=str) if is_structured else str(solution).strip()


@functools.lru_cache(maxsize=65536)
def read_solution(text: str) -> Solution:
    if len(text) > LONGEST_ANSWER:
        return Solution(text, Kind.TEXT)
    bare = plain(text)
    if letter := re.fullmatch(r"\(?([a-zA-Z])[).]?", bare):
        return Solution(text, Kind.CHOICE, letter[1].upper())
    label, _ = split_label(bare)
    if label and label <= "J" and not bare.startswith(label.lower()):
        return Solution(text, Kind.CHOICE, label)
    formula = in_symbols(bare).rstrip(". ")
    constant = _NAME_EQUALS.sub("", formula)
    thing = _COUNTED_THING.search(constant)
    constant = constant[: thing.start()] if thing else constant
    if range_of(constant):
        return Solution(text, Kind.RANGE, constant)
    value = value_of(constant.removesuffix("%"))
    if value is not None and not math.isnan(value):
        return Solution(text, Kind.NUMBER, constant, value, thing["word"] if thing else None)
    is_formula = _FORMULA_SIGN.search(as_a_list(formula)) and not _WORD.search(formula)
    return Solution(text, Kind.FORMULA if is_formula else Kind.TEXT, formula)


def is_prose(text: str) -> bool:
    """Whether a solution has so many words that no right answer would repeat them."""
    return len(text.split()) >= _WORDS_OF_PROSE and read_solution(text).kind is Kind.TEXT


def flaw_of(solution: object) -> str | None:
    """Why no answer could match a solution in the way that it was meant to, if that is so."""
    flaws = [_flaw(text) for text in accepted_answers(solution)] if solution != [] else ["it is empty"]
    return flaws[0] if all(flaws) else None


def _flaw(text: str) -> str | None:
    if not plain(text[:LONGEST_ANSWER]):
        return "it is empty, or its <answer> blocks disagree"
    if len(text) > LONGEST_ANSWER:
        return f"it is longer than {LONGEST_ANSWER} characters, with no <answer> block or \\boxed{{}} to pick from it"
    if re.search("</?(?:answer|think)>", text):
        return "it has an unclosed or stray tag"
    if "\\" in text and (text.count("{") != text.count("}") or _UNFINISHED.search(text)):
        return "its LaTeX is incomplete"
    return None

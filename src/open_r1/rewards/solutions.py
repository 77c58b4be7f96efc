"""Reading a solution, whose kind decides how answers are compared with it."""

import functools
import json
import math
import re
from dataclasses import dataclass
from enum import Enum, auto

from open_r1.rewards.arithmetic import Value, value_of
from open_r1.rewards.blocks import answer_blocks, boxes
from open_r1.rewards.letters import split_label
from open_r1.rewards.notation import in_symbols, plain

LONGEST_ANSWER = 2000  # characters

_NAME_EQUALS = re.compile(r"^(?:∠|\\angle ?)?\w{1,4} ?= ?")
_COUNTED_THING = re.compile(r"(?<=[\d})i])(?: (?P<word>[a-zA-Z]{2,})| ?[\u4e00-\u9fff]{1,5})$")
_FORMULA_SIGN = re.compile(r"\\[a-zA-Z{]|[\^=<>≠≤≥±∞+*]|\d[a-z]\b|[a-z] ?[-/] ?\d|\d ?, ?-?\d|\b[a-z] ?[-/] ?[a-z]\b")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-z]{4,}|[\u4e00-\u9fff]")
_UNFINISHED = re.compile(r"\\frac(?:\{[^{}]*\})?$|\\sqrt$|\{ ?\}")


class Kind(Enum):
    NUMBER = auto()  # any constant, roots and π included
    CHOICE = auto()
    FORMULA = auto()  # with variables, or a tuple, an interval or an equation
    TEXT = auto()


@dataclass(frozen=True)
class Solution:
    text: str
    kind: Kind
    formula: str = ""  # for a choice, the letter
    value: Value = math.nan
    counted: str | None = None  # the "left" of "2 left"


def solution_text(solution: object) -> str:
    """A solution as text, without the `<answer>` tags or the `\\boxed{}` that datasets put around it."""
    if isinstance(solution, list | tuple) and len(solution) == 1:
        solution = solution[0]
    text = re.sub(r"""^\[(['"])([^'"]*)\1\]$""", r"\2", as_text(solution))  # a list of one, saved as text
    if blocks := answer_blocks(text):
        text = blocks[-1] if len(set(blocks)) == 1 else ""
    return (boxes(text) or [text])[-1]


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
    value = value_of(constant.removesuffix("%"))
    if value is not None and not math.isnan(value):
        return Solution(text, Kind.NUMBER, constant, value, thing["word"] if thing else None)
    is_formula = _FORMULA_SIGN.search(formula) and not _WORD.search(formula)
    return Solution(text, Kind.FORMULA if is_formula else Kind.TEXT, formula)


def flaw_of(solution: object) -> str | None:
    """Why no answer could match a solution in the way that it was meant to, if that is so."""
    text = solution_text(solution)
    if isinstance(solution, list) and len(solution) > 1 and all(isinstance(item, str) for item in solution):
        return "it is a list of several answers, and a row has one"
    if not plain(text[:LONGEST_ANSWER]):
        return "it is empty, or its <answer> blocks disagree"
    if len(text) > LONGEST_ANSWER:
        return f"it is longer than {LONGEST_ANSWER} characters, with no <answer> block or \\boxed{{}} to pick from it"
    if re.search("</?(?:answer|think)>", text):
        return "it has an unclosed or stray tag"
    if "\\" in text and (text.count("{") != text.count("}") or _UNFINISHED.search(text)):
        return "its LaTeX is incomplete"
    return None

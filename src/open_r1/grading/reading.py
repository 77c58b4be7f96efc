"""Stage 2: read an answer as a value of the solution's type. A text that can be read in two ways gives None.

An answer is a bare value, or opens with one and goes on to explain it, or is prose that holds a single candidate.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from open_r1.grading.arithmetic import numbers_in, same_value
from open_r1.grading.finding import Answer
from open_r1.grading.notation import folded, in_symbols, plain, sentences
from open_r1.grading.values import BOUND, DOUBT, UPRIGHT, Formula, Number, Several, Text, Value, read_value

T = TypeVar("T")

_REASON = re.compile(r",? \(?(?:because|since)\b|, as\b|(?<=[a-z]s):\s(?=\d)", re.I)
_SECOND_THOUGHT = re.compile(r"\W*(?:or|maybe|perhaps|actually|wait|alternatively)\b", re.I)
_COPULA = re.compile(r"\b(?:is|are|was|were|be|equals?(?: to)?|measures|it's)\b:?|(?<=[a-z]):|[是为]|等于", re.I)
_ABOUT = re.compile(r"^(?:approximately|about|roughly|around|exactly|equal to|~) ?", re.I)
_CLAUSE_END = re.compile(r"[,;](?: |$)| (?:and|but|which) |[，；]")
_PREMISE = re.compile(r"(?:since|because|given|if|when|after)\b", re.I)
_NAMED = re.compile(
    r"(?:∠|\\angle ?|\b(?:angle|step|figure) )\d(?![\d.°])|\b[23]D\b", re.I
)  # digits that count nothing
# "4 bars below 25": what follows the thing that is counted only describes it.
_DESCRIPTION = re.compile(
    r"(\d(?: (?!(?:is|are|was|be)\b)[a-z]+){1,6}?) (?:that|with|below|above|under|over|(?:\w+ )?than)\b.*"
)
_PROSE = re.compile(r"((?<![\\\da-zA-Z])[a-zA-Z']{2,}|(?<= )[aI](?= [a-z]{2})|[\u4e00-\u9fff]+|[\"#]|: )")
_HAS_NUMBER = re.compile(r"\d|\\pi")
_NOTHING = re.compile(r"none\W*$|there (?:are|is) (?:none|no )(?!.*\b(?:answer|way|information))|no objects", re.I)
_MATH = r"\$\$[^$]+\$\$|\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]"
_FORMULAS = re.compile(rf"((?:{_MATH})(?:[,\s]*(?:(?:and|or)\s+)?(?:{_MATH}))*)", re.S)
_YES_OR_NO = re.compile(r"(yes|no)(?:$|[,.!:]| (?:it|there|they)\b)(?!.*\b(?:yes|maybe|actually|no(?! [a-z]))\b)", re.I)


def read_answer(answer: Answer, like: Value, question: str) -> Value | None:
    """Read an answer as a value that can be compared with `like`."""
    if isinstance(like, Number):
        return read_with(answer, _bare_number, partial(_number_in_prose, question=question))
    if isinstance(like, Text):
        return read_with(answer, partial(_bare_text, most_words=len(like.words.split()) + 2), _predicate)
    if isinstance(like, Several) and any(isinstance(item, Text) for item in like.items):
        return _predicate(answer.text)
    return read_with(answer, _bare_formula, _formula_in_prose)


def read_with(answer: Answer, bare: Callable[[str], T | None], in_prose: Callable[[str], T | None]) -> T | None:
    """Read an answer with one type's two readers: of a text that is nothing but a value, and of one in prose."""
    if (whole := bare(answer.text)) is not None:
        return whole
    first, *later = sentences(answer.text) or [""]
    first, *reasons = _REASON.split(first, maxsplit=1)
    opening = bare(first)
    if opening is None and (answer.is_declared or (reasons and not later)):
        opening = in_prose(first)
    if opening is None:
        return None if answer.is_declared else in_prose(answer.text)
    has_rival = any(_SECOND_THOUGHT.match(sentence) or bare(sentence) not in (None, opening) for sentence in later)
    return None if has_rival or re.search(r"\bor\b", "".join(reasons)) else opening


def without_label(text: str) -> str:
    """The "40°" of "B. 40°" and of "40° (B)"."""
    return re.sub(r"^(?:\(?[A-J]\)|[A-J][.:]) ?(?=\S)| \([A-J]\)\.?$", "", text)


def _bare_number(text: str) -> Value | None:
    value = read_value(_ABOUT.sub("", without_label(plain(text)).strip('*"')), is_set_apart=bool(UPRIGHT.search(text)))
    is_constant = isinstance(value, Formula) and re.search(
        r"\\(?:log|exp|binom|arc|cot|sec|csc|lfloor)|\|", value.latex
    )
    return value if isinstance(value, Number) or (is_constant and not re.search("[<>≠≤≥±]", plain(text))) else None


def _number_in_prose(text: str, question: str) -> Value | None:
    """The one number that the text states, if it doubts nothing from there on."""
    numbers: list[Value | None] = []
    for sentence in sentences(_NAMED.sub("it", in_symbols(without_label(plain(text))))):
        clauses = [clause for clause in _CLAUSE_END.split(sentence.rstrip(".!")) if not _PREMISE.match(clause)]
        numbers += [number for clause in clauses for number in _numbers_stated(clause)]
        if numbers and DOUBT.search(sentence):
            return None
    if not numbers and _NOTHING.match(text) and not DOUBT.search(text):
        return read_value("0")
    if len(numbers) > 1 and re.search("[a-z]{3}", text):  # a sentence may repeat the question's numbers
        given = numbers_in(in_symbols(plain(question)))
        numbers = [number for number in numbers if not isinstance(number, Number) or number.value not in given]
    first, *others = numbers or [None]
    is_one = all(
        isinstance(first, Number) and isinstance(n, Number) and same_value(first.value, n.value) for n in others
    )
    return first if is_one else None


def _numbers_stated(clause: str) -> list[Value | None]:
    """The numbers that a clause puts forward, with None for a bound or a formula."""
    if not _HAS_NUMBER.search(clause):
        return []
    predicate = _COPULA.split(clause)[-1].rpartition("=")[2].strip()
    if predicate != clause and (number := _bare_number(predicate)):  # numbers in the subject only name the thing
        return [number]
    clause = _DESCRIPTION.sub(r"\1", clause.rpartition("=")[2])
    if BOUND.search(clause):
        return [None]
    pieces = _PROSE.split(clause)  # symbols, with words between them
    # Up to three of the words after a number may be its unit.
    spans = (
        ["".join(pieces[start:end]).strip() for end in range(start + 7, start, -1)]
        for start in range(0, len(pieces), 2)
        if _HAS_NUMBER.search(pieces[start])
    )
    return [next(filter(None, map(_bare_number, readings)), None) for readings in spans]


def _bare_formula(text: str) -> Value | None:
    value = read_value(without_label(text))
    items = value.items if isinstance(value, Several) else [value]
    return None if any(isinstance(item, Text) and len(item.words) > 3 for item in items) else value


def _formula_in_prose(text: str) -> Value | None:
    pieces = _FORMULAS.split(text)
    is_alone = len(pieces) == 3 and not DOUBT.search(pieces[0] + pieces[2]) and not re.search(r"\d", pieces[2])
    return read_value(pieces[1]) if is_alone else _predicate(text)


def _bare_text(text: str, most_words: int) -> Value | None:
    text = without_label(plain(text))
    if len(sentences(text)) > 1:
        return None
    if verdict := _YES_OR_NO.match(text):
        return Text(folded(verdict[1]))
    return read_value(text) if len(text.split()) <= most_words and not _COPULA.search(text) else None


def _predicate(text: str) -> Value | None:
    """The "a cube" of "The shape is a cube"."""
    text = without_label(plain(text))
    *subjects, predicate = _COPULA.split(text)
    subject = " ".join(subjects)
    is_one_claim = len(subjects) < 3 and len(sentences(subject + " it")) == 1 and not re.search(r"\band\b", subject)
    return read_value(predicate.strip()) if is_one_claim and not DOUBT.search(subject) else None

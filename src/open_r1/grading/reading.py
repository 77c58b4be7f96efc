"""Stage 2: read an answer as a value of the solution's type. A text that can be read in two ways gives None.

An answer is a bare value, or opens with one and goes on to explain it, or is prose that holds a single candidate.
"""

import math
import re
import string
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from open_r1.grading.arithmetic import numbers_in, same_value
from open_r1.grading.comparing import same
from open_r1.grading.finding import LONGEST_ANSWER, Answer
from open_r1.grading.notation import folded, in_symbols, plain, sentences
from open_r1.grading.values import BOUND, DOUBT, UPRIGHT, Formula, Number, Several, Text, Value, read_value

T = TypeVar("T", bound=Sequence[Any])

_REASON = re.compile(r",? \(?(?:because|since)\b|, as\b|(?<=[a-z]s):\s(?=\d)", re.I)
_SECOND_THOUGHT = re.compile(r"\W*(?:or|maybe|perhaps|actually|wait|alternatively)\b", re.I)
_COPULA = re.compile(r"\b(?:is|are|was|were|be|equals?(?: to)?|measures|it's)\b:?|(?<=[a-z]):|[是为]|等于", re.I)
_ABOUT = re.compile(r"^(?:approximately|about|roughly|around|exactly|equal to|~) ?", re.I)
_CLAUSE_END = re.compile(r"[,;](?: |$)| (?:and|but|which) |[，；]")
_PREMISE = re.compile(r"(?:since|because|given|if|when|after)\b", re.I)
_NAMED = re.compile(r"(?i)(?:∠|\\angle ?|\b(?:angle|step|figure) )\d(?![\d.°])|\b[23]D\b")  # digits that count nothing
# "4 bars below 25": what follows the thing that is counted only describes it.
_DESCRIPTION = re.compile(r"(\d(?: (?!is |are )[a-z]+){1,6}?) (?:that|with|below|above|under|over|(?:\w+ )?than)\b.*")
_PROSE = re.compile(r"((?<![\\\da-zA-Z])[a-zA-Z']{2,}|(?<= )[aI](?= [a-z]{2})|[\u4e00-\u9fff]+|[\"#]|: )")
_HAS_NUMBER = re.compile(r"\d|\\pi")
_NOTHING = re.compile(r"none\W*$|there (?:are|is) (?:none|no )(?!.*\b(?:answer|way|information))|no objects", re.I)
_MATH = r"\$\$[^$]+\$\$|\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]"
_FORMULAS = re.compile(rf"((?:{_MATH})(?:[,\s]*(?:(?:and|or)\s+)?(?:{_MATH}))*)", re.S)
_YES_OR_NO = re.compile(r"(yes|no)(?:$|[,.!:]| (?:it|there|they)\b)(?!.*\b(?:yes|maybe|actually|no(?! [a-z]))\b)", re.I)

LETTERS = string.ascii_uppercase
Options = Mapping[str, str]  # each letter's text, which is empty if it is not known
_LABEL = re.compile(r"(?:[Oo]ption |[Cc]hoice )?(?:\(?([A-Za-z])\)[.:]?|([A-Z])(?::|\.(?![A-Za-z]\.)))\s*")
_LISTED = re.compile(r"\(?[A-Z]\)?(?:(?: ?[,;&、] ?(?:and )?| and |\s*)\(?[A-Z]\)?)*\.?")
_ARTICLE = r"(?:(?<![a-z] )A|I) (?!(?:or|and|is|matches|seems|fits)\b)\w"  # or the pronoun
_CAPITAL = rf"(?<![\w\\'∠△°^+*=&-])(?<!\w\()(?!{_ARTICLE})([A-Z])(?![\w'^+*=&-])"
# After any other word, a capital may be part of a name or a unit: "vitamin C", "9 A".
_CHOSEN = rf"(?:^|\(|选|\b(?i:options?|choices?|letter|is|be|choose|select|pick|think|or|and|maybe) |[,/] ?){_CAPITAL}"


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
    if not opening:
        return opening if answer.is_declared else in_prose(answer.text)
    # After a declaration, or after words, prose only explains. Otherwise it may be a second answer.
    readers = [bare] if answer.is_declared or isinstance(opening, Text) else [bare, in_prose]
    rivals: list[Any] = [read(sentence) for sentence in later for read in readers]
    has_rival = any(map(_SECOND_THOUGHT.match, later)) or any(one and one[0] != opening[0] for one in rivals)
    return None if has_rival or re.search(r"\bor\b", "".join(reasons)) else opening


def without_label(text: str) -> str:
    """The "40°" of "B. 40°" and of "40° (B)"."""
    return re.sub(r"^(?:\(?[A-J]\)|[A-J][.:]) ?(?=\S)| \([A-J]\)\.?$", "", text)


def _bare_number(text: str) -> Value | None:
    value = read_value(_ABOUT.sub("", without_label(plain(text)).strip('*"')), is_set_apart=bool(UPRIGHT.search(text)))
    is_constant = isinstance(value, Formula) and re.search(r"\\(?:log|exp|binom|arc|cot|sec|csc|lfl)|\|", value.latex)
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
    values = [number.value if isinstance(number, Number) else math.nan for number in numbers]
    return numbers[0] if numbers and all(same_value(values[0], other) for other in values[1:]) else None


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


def split_label(text: str) -> tuple[str | None, str]:
    """The letter and the rest of "B. 40°"."""
    label = _LABEL.match(text)
    return ((label[1] or label[2]).upper(), text[label.end() :]) if label else (None, text)


def listed_letters(text: str) -> str:
    """The letters of "(B)", "BD" or "B, D", if the text is nothing but different ones."""
    if len(text) > 60:
        return ""
    if letter := re.fullmatch(r"(?i:option |choice )?[^\w\\-]*([a-zA-Z])[^\w+'-]*", text):
        return letter[1].upper()
    letters = "".join(re.findall("[A-Z]", text)) if _LISTED.fullmatch(text) else ""
    return letters if len(set(letters)) == len(letters) else ""


def solution_letters(solution: str, options: Sequence[str]) -> str:
    """The options that a solution names, by their letters or by the text of one. Empty if it names none."""
    if len(solution) > LONGEST_ANSWER:
        return ""
    by_letter = dict(zip(LETTERS, options, strict=False))
    text, label = plain(solution), split_label(plain(solution))[0] or ""
    if text not in by_letter and (quoted := quoted_options(text, by_letter)):
        return quoted[0]
    return next((named for named in (listed_letters(text), label) if named and set(named) <= by_letter.keys()), "")


def quoted_options(text: str, options: Options) -> str:
    """The options whose whole text this is. Case counts only where it tells them apart."""
    for form in (lambda words: " ".join(words.split()).rstrip("."), folded):
        if quoted := [letter for letter, option in options.items() if option and form(plain(option)) == form(text)]:
            return "".join(quoted)
    return ""


def read_choice(answer: Answer, options: Options) -> str | None:
    """Return the letters that an answer chooses: "" if it names no option, and None if it can be read in two ways."""
    return read_with(answer, partial(_bare_choice, options=options), partial(_choice_in_prose, options=options))


def _bare_choice(text: str, options: Options) -> str | None:
    text = plain(text)
    letters = listed_letters(text)
    if letters and set(letters) <= options.keys() and (text in options or not quoted_options(text, options)):
        return None if "\n" in text else letters
    if quoted := quoted_options(text, options):
        return quoted if len(quoted) == 1 else None
    label, rest = split_label(text)
    return label if label and label in quoted_options(rest, options) else None


def _choice_in_prose(text: str, options: Options) -> str | None:
    text = plain(text)
    label, rest = split_label(re.sub(r"^([A-Z])(?:,| -| (?=\())(?! ?\(?[A-Z]\b)", r"\1.", text))
    if label and label in options:  # the rest words the option or gives a reason, unless it says otherwise
        said, meant = read_value(rest), read_value(options[label])
        if isinstance(said, Number) and isinstance(meant, Number) and not (same(said, meant) or same(meant, said)):
            return None
        rest = re.sub(r" \([a-j]\)", lambda other: other[0].upper(), rest.replace(plain(options[label]), ""))
        is_short = options[label] and len(rest.split()) <= 3  # and so no explanation
        rivals = quoted_options(rest, options) + "".join(
            re.findall(_CAPITAL if is_short else _CHOSEN, rest, re.A | re.M)
        )
        is_doubted = (
            is_short
            and not DOUBT.search(options[label])
            and (DOUBT.search(rest) or _choice_in_prose(f"is {rest}", options) not in ("", label))
        )
        return None if options.keys() & set(rivals) - {label} or is_doubted or re.match("(?i)is |or ", rest) else label
    chosen = set()
    for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
        words = folded(plain(option))
        if len(words) > 1 and words not in ("yes", "no") and isinstance(read_value(option), Text):
            text, count = re.subn(rf"(?i)(?<![\w-]){re.escape(words)}(?![\w-])", f"({letter})", text)
            chosen |= {letter} if count else set()
    chosen |= options.keys() & set(re.findall(_CHOSEN, text, re.ASCII | re.M))
    if not chosen:
        return ""
    named = options.keys() & set(re.findall(_CAPITAL, text, re.ASCII))
    return chosen.pop() if len(chosen | named) == 1 and not DOUBT.search(text) else None

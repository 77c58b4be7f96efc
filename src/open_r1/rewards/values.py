"""The values that a text puts forward."""

import re

from open_r1.rewards.notation import in_symbols

_VALUE = re.compile(r"\d|\\pi")
# Digits that are part of a name, as in "angle 2 is 55°".
_NAME = re.compile(r"(?:∠|\\angle ?|\b[Aa]ngle )\d(?![\d.])(?= ?(?:[=+-]|is\b|and\b))|\b[23]D\b|\b[Ss]tep \d+\b")
_CLAUSE_END = re.compile(
    r"([,;.]? (?:or|and|but)\b|[,;] ?(?:maybe|perhaps|possibly)\b|或者?|和|[,;]|[.!?](?:\s|$)|\n"
    r"|(?<=\d) (?=\([\d.]+\)))",
    re.I,
)
_ALTERNATIVE = re.compile("or|或|maybe|perhaps|possibly", re.I)
_RELATION = re.compile(
    r"=|\b(?:is|are|was|equals?|be|measures|leaves|gives|yields|get)\b|(?<!不)(?:等于|是|为)"
    r"|(?<![\d})])(?<![\d})] ):(?= )",
    re.I,
)
# Words, and any script but Greek. Single letters and "∠" belong to the formula around them.
_PROSE = re.compile(r"(?<![\\\da-zA-Z])[a-zA-Z']{2,}|(?<= )[aI](?= [a-z]{2})|[^\x00-\x7f\u0370-\u03ff∠△≠≤≥±∞]+|[\"?#]")
_NOT_A_MINUS = re.compile(r"(?m)^- (?=\d+ [a-z]{3})|(?<=\d)-(?=[a-z]{4})(?!angle)")  # a bullet; "3-sided"
_ROUNDED = re.compile(r" ?\((?:approximately|approx\.?|about|≈) ?([\d.]+)\)")
_HEDGE = re.compile(
    r"(?:\b(?:not|never|than|least|most|under|over|above|below|between|up to|twice|half(?: of)?|root(?: of)?|"
    r"anything but)|n't(?: be)?|不是|不等于|大于|小于|至少|至多)(?: equal to| exactly)? ?[-(]?(?:\d|\\)"
    r"|\d (?:or (?:more|less|fewer|so|none|nothing)|at (?:least|most)|is (?:wrong|incorrect))\b|\bnone or ",
    re.I,
)
_NOTHING = re.compile(
    r"^none\W*$|^(?:there (?:are|is) (?:none|no )|no (?:[a-z]+ )?(?:objects|items)\b)"
    r"(?!.*\b(?:answer|way|information)\b)",
    re.I,
)
# A reason or a detail, which is not the answer: "Since AB = 6, …", "… because ∠A = 50°", "3 objects: 2 cubes and …".
_LEADING_REASON = re.compile(r"^(?:since|because|after|given|if|when)\b[^,]*(?:, |$)", re.I)
_TRAILING_REASON = re.compile(
    r",? \b(?:since|because|including|after|given|when)\b"
    r"|, (?:as|not|of which|\d+ of (?:which|them))\b|(?<=[a-z]s):(?=\s)",
    re.I,
)
# What was counted may be described by further numbers: "4 bars below 25", "the number over 8 is 3".
_COUNT_DESCRIBED = re.compile(
    r"(\d(?: (?!(?:is|are|was|be|or|and|but|not)\b)[a-z]+){1,6}?) "
    r"(?:that|which|whose|with|below|above|under|over|between|than|at (?:least|most))\b"
    r"(?:(?!\bor\b)[^.,;=\n]|\.\d)*\.?$"
)
_SUBJECT_DESCRIBED = re.compile(
    r"(?<=[a-z]) (?:than|below|above|under|over) [\d.]+%?(?=(?: [a-z]+){0,6} (?:is|are) \d)"
)
_DECLINES = re.compile(
    r"\b(?:can ?not|can't|unable|impossible|not possible|not enough|insufficient|please provide)\b"
    r"(?!.*\b(?:but|so|however)\b)|无法",
    re.I,
)


def has_value(sentence: str) -> bool:
    return bool(_VALUE.search(_main_clause(sentence)))


def declines(sentence: str) -> bool:
    """Whether it says that there is no answer to be had."""
    return bool(_DECLINES.search(sentence))


def stated_values(text: str) -> list[list[str]]:
    """Each value that the text puts forward, in each of its spellings: `2\\sqrt{3} ≈ 3.46` has two.

    Of a chain of equations only the end counts. A bound or a denial, such as "more than 3", puts none forward.
    """
    text = _NOT_A_MINUS.sub(" ", _ROUNDED.sub(r" ≈ \1", _main_clause(text)))
    if _HEDGE.search(text) or declines(text):
        return []
    values = [value for clause in _CLAUSE_END.split(text)[::2] for value in _clause_values(clause)]
    return values or ([["0"]] if _NOTHING.search(text) else [])


def last_clause(sentence: str) -> str:
    """The last clause with a value, and any that it is listed with: "3 or 4", "3, 4", "3 cubes and 2 balls"."""
    pieces = _CLAUSE_END.split(_main_clause(sentence))  # clauses, with what joins them in between
    valued = [place for place in range(0, len(pieces), 2) if _VALUE.search(pieces[place])]
    if not valued:
        return sentence
    start, end = valued[-1], valued[-1] + 1
    while start and _is_listed(pieces[start - 1], pieces[start]):
        start -= 2
    if end < len(pieces) and _ALTERNATIVE.search(pieces[end]):  # "3 or more"
        end += 2
    return "".join(pieces[start:end]).strip()


def _main_clause(text: str) -> str:
    """The text in symbols, and without a reason before or after the statement."""
    text = _LEADING_REASON.sub("", _NAME.sub("angle", in_symbols(text)))
    text = _SUBJECT_DESCRIBED.sub("", text)
    statement, *reasons = _TRAILING_REASON.split(text, maxsplit=1)
    is_last_word = not re.search(r"[.!?]\s+\S|\bor\b", "".join(reasons))
    return _COUNT_DESCRIBED.sub(r"\1", statement if _VALUE.search(statement) and is_last_word else text)


def _clause_values(clause: str) -> list[list[str]]:
    valued = [piece for piece in _RELATION.split(clause) if _VALUE.search(piece)]
    if not valued:
        return []
    exact, *rounded = (
        [_tidy(span) for span in _PROSE.split(part) if _VALUE.search(span)] for part in valued[-1].split("≈")
    )
    if len(rounded) == 1 and len(exact) == len(rounded[0]) == 1 and not re.fullmatch(r"[\d.]+", exact[0]):
        return [exact + rounded[0]]
    return [[span] for spans in (exact, *rounded) for span in spans]


def _tidy(span: str) -> str:
    """The span without the punctuation and brackets that belong to the sentence around it."""
    span = span.lstrip(" :~'").rstrip(" .:~'")
    if span.count("(") != span.count(")"):
        span = span.lstrip(") ").rstrip("( ")
        span = span.removeprefix("(") if span.count("(") > span.count(")") else span
        span = span.removesuffix(")") if span.count("(") < span.count(")") else span
    return re.sub(r"^\*(.*)\*$", r"\1", span).strip()


def _is_listed(joint: str, clause: str) -> bool:
    """Whether a clause is one more item, and no statement of its own."""
    is_item = bool(re.search("and|和", joint, re.I) or re.match(r" ?[-\d\\]", clause))
    return bool(_ALTERNATIVE.search(joint)) or (is_item and not _RELATION.search(clause))

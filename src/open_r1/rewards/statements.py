"""What a sentence puts forward: its values, its option letters or its closing words."""

import re

from open_r1.rewards.notation import in_symbols

_CUE = re.compile(
    r"(?:\b(?:answer|option|choice)(?: to (?:the|this) question)?(?: is| would be| should be| ?:)"
    r"|答案[是为]?|故选)[ :\n]*",
    re.I,
)
_CONCLUSION = re.compile(r"\b(?:therefore|thus|hence|so)\b,?|所以|因此", re.I)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_CLAUSE_END = re.compile(
    r"([,;]? (?:or|and|but)\b|[,;] ?(?:maybe|perhaps|possibly)\b|或者?|和|[,;]|[.!?](?:\s|$)|\n"
    r"|(?<=\d) (?=\([\d.]+\)))",
    re.I,
)
_ALTERNATIVE = re.compile("or|或|maybe|perhaps|possibly", re.I)
_RELATION = re.compile(r"=|\b(?:is|are|was|equals?|be|measures)\b|(?<!不)(?:等于|是|为)|:(?= )", re.I)
_PROSE = re.compile(r"(?<![\\\da-zA-Z])[a-zA-Z']{2,}|(?<= )[aI](?= [a-z]{2})|[^\x00-\x7f≠≤≥±∞]+|[\"?#]")
# Digits that are part of a name, as in "angle 2 is 55°".
_NAME = re.compile(r"(?:∠|\\angle ?|\b[Aa]ngle )\d(?![\d.])(?= ?(?:[=+-]|is\b|and\b))|\b[23]D\b")
_VALUE = re.compile(r"\d|\\pi")
_HEDGE = re.compile(
    r"(?:\b(?:not|never|than|least|most|under|over|above|below|between|up to|twice|half(?: of)?|root(?: of)?)"
    r"|n't(?: be)?|不是|不等于|大于|小于|至少|至多)(?: equal to| exactly)? ?[-(]?(?:\d|\\)"
    r"|\d (?:or (?:more|less|fewer|so)|at (?:least|most))\b",
    re.I,
)

_LABEL = re.compile(r"(?:[Oo]ption |[Cc]hoice )?(?:\(([A-Za-z])\)|([A-Z])(?:[):]|\.(?![A-Za-z]\.)))\s*")
_LETTER = re.compile(r"(?<![\w\\'∠△^+*/=-])(?![AI] (?!or\b|and\b|is\b)[a-z]{2})([A-Z])(?![\w'^+*/=-])", re.ASCII)
_ANOTHER_OPTION = re.compile(r"(?:^|\bor\b|\band\b|\bmaybe\b|[,/&]) ?\(?[A-Z]\)?\W*$|(?:^|\s)\(?[A-Z](?:[):]|\.\s)")
_DENIED_LETTER = re.compile(
    r"(?:\bnot|n't|\bexcept)(?: be)?(?: option)? \(?[A-Z]\b|\b[A-Z]\)? is (?:not|wrong|incorrect)"
)


def conclusion(text: str) -> str:
    """What follows the last "the answer is" or "therefore", or all of the text."""
    for marker in (_CUE, _CONCLUSION):
        *before, last = marker.split(text)
        if before and re.search(r"\w|\\", last) and not re.search(r"\bor\W*(?:\w+ ){0,2}$", before[-1]):
            text = last
    return text.strip()


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)]


def split_label(text: str) -> tuple[str | None, str]:
    """The letter and the rest of "B. 40°"."""
    label = _LABEL.match(text)
    return ((label[1] or label[2]).upper(), text[label.end() :]) if label else (None, text)


def has_value(text: str) -> bool:
    return bool(_VALUE.search(_NAME.sub("", in_symbols(text))))


def stated_values(text: str) -> list[list[str]]:
    """Each value that the text puts forward, in each of its spellings: `2\\sqrt{3} ≈ 3.46` has two.

    Of a chain of equations only the end counts. A bound or a denial, such as "more than 3", puts none forward.
    """
    text = _NAME.sub("angle", in_symbols(text))
    if _HEDGE.search(text):
        return []
    return [value for clause in _CLAUSE_END.split(text)[::2] for value in _clause_values(clause)]


def last_clause(sentence: str) -> str:
    """The last clause with a value, and any that it is listed with: "3 or 4", "3, 4", "3 cubes and 2 balls"."""
    pieces = _CLAUSE_END.split(in_symbols(sentence))  # clauses, with what joins them in between
    valued = [place for place in range(0, len(pieces), 2) if _VALUE.search(_NAME.sub("", pieces[place]))]
    if not valued:
        return sentence
    start, end = valued[-1], valued[-1] + 1
    while start and _is_listed(pieces[start - 1], pieces[start]):
        start -= 2
    if end < len(pieces) and _ALTERNATIVE.search(pieces[end]):  # "3 or more"
        end += 2
    return "".join(pieces[start:end]).strip()


def stated_letters(text: str) -> set[str]:
    """The option letters that the text puts forward."""
    if re.fullmatch(r"\W*[a-zA-Z]\W*", text) and not re.search(r"[-\\]", text):
        return {re.sub(r"\W", "", text).upper()}
    if _DENIED_LETTER.search(text):
        return set()
    label, rest = split_label(text)
    if label and not _ANOTHER_OPTION.search(rest):  # the rest is the option's text, which may name points
        return {label}
    return set(_LETTER.findall(text)) | ({label} if label else set())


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
    """Without the punctuation and brackets that belong to the sentence around it."""
    span = span.lstrip(" :~'").rstrip(" .:~'")
    if span.count("(") != span.count(")"):
        span = span.lstrip(") ").rstrip("( ")
        span = span.removeprefix("(") if span.count("(") > span.count(")") else span
        span = span.removesuffix(")") if span.count("(") < span.count(")") else span
    return re.sub(r"^- (?=\d)|(?<=\d)-$|^\*(.*)\*$", r"\1", span).strip()


def _is_listed(joint: str, clause: str) -> bool:
    """Whether a clause is one more item, and no statement of its own."""
    is_item = bool(re.search("and|和", joint, re.I) or re.match(r" ?[-\d\\]", clause))
    return bool(_ALTERNATIVE.search(joint)) or (is_item and not _RELATION.search(clause))

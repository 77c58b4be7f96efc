"""Telling the 1 and 0 that stand for Yes and No from those that are numbers."""

import re
from typing import Any

_WORDS = {"1": "Yes", "1.0": "Yes", "0": "No", "0.0": "No"}
_AUXILIARY = "is|are|was|were|do(?! not)|does|did|has|have|had|can|could|will|would|should|must|whether"
_OTHER_OPENER = "what|which|who|where|how|why|count|find|compute|calculate"
_OPENER = re.compile(rf"(?:^|[,:;>])\s*(?:({_AUXILIARY})|{_OTHER_OPENER})\b", re.I)  # of a clause
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_SAYS_YES_OR_NO = re.compile(r"\byes\W{1,3}(?:or\W{1,3})?no\b|是否|吗", re.I)
_SAYS_TO_COUNT = re.compile(r"\bhow (?:many|much)\b|\byou (?:count|tell|find|give|compute|calculate)\b|多少|几", re.I)
_ASKS_FOR_DIGITS = re.compile(r"\b[01]\W{0,2} (?:or|for|if) \W?(?:[01]\b|yes|no\b|true|false|so\b|it\b|not\b)", re.I)


def as_word(solution: Any) -> str | None:
    """Return Yes for 1 and No for 0, and None for any other solution."""
    return _WORDS.get(str(solution).strip()) if isinstance(solution, str | int | float) else None


def asks_yes_or_no(question: str) -> bool | None:
    """Whether the answer is a yes or a no. None if the wording does not show it, as that of a statement does not."""
    if _SAYS_TO_COUNT.search(question) or asks_for_digits(question):
        return False
    if _SAYS_YES_OR_NO.search(question):
        return True
    sentences = _SENTENCE_END.split(question)
    for sentence in reversed([sentence for sentence in sentences if sentence.endswith("?")] or sentences):
        if opener := _OPENER.search(sentence):
            return bool(opener[1])
    return None


def asks_for_digits(text: str) -> bool:
    """Whether the text says to answer with 1 or 0."""
    return bool(_ASKS_FOR_DIGITS.search(text))

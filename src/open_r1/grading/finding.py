"""Stage 1: find the places where a completion gives its answer. It is paid only if all of them are right."""

import re
from collections.abc import Collection
from typing import NamedTuple

from open_r1.grading.blocks import answer_blocks, closing_boxes, joined, outside_thinking
from open_r1.grading.notation import folded, plain

LONGEST_ANSWER = 2000  # characters

_DECLARATION = re.compile(
    r"\b(?:answer|(?:correct|best|right) (?:option|choice))(?: to (?:the|this|your) question)?[ *]*"
    r"(?:is\b|would be\b|should be\b|[:：]|\n)(?! (?:in|correct|consistent|based|given)\b)[\s:*]*"
    r"|\bis(?: option)?:\s*\n(?=.+\Z)|答案(?:[是为][:：]?|[:：])|故选[:：]?",
    re.I,
)
_CONCLUSION = re.compile(r"(?:\b(?:Therefore|Thus|Hence|So)|[,;] (?:therefore|thus|hence|so))\b,?|所以|因此|∴")
_RECOUNT = re.compile(r"\b(?:Actually|Wait|Correction)\b(.*\d.*)")
_FINISHED = re.compile(r"[.。!$)\]][\s*]*$")
# What makes a box only a part of the answer: "-□", "4 or □", "30, □", "□ + 1", "□\pi", "□ or 4".
_BEFORE_A_PART = re.compile(r"(?:\S? ?[+*/^]|(?<!^)-|^-$|\d°?|^[^a-z]*\d°?,|\bor|\bnot|\bbut|\\sqrt\{?)\s*$")
_AFTER_A_PART = re.compile(r"\s*(?:[-+*/] ?[\d\\]|\\(?:pi|sqrt)|[π√]|\^\{?\d|,? ?or\b|, ?\d)|\d")


class Answer(NamedTuple):
    text: str
    is_declared: bool = False  # so its first sentence is the answer, and the rest explains it


def find_answers(completion: str, quotable: Collection[str] = ()) -> list[Answer]:
    """Return the `<answer>` blocks or, with none, the text outside `<think>`, each narrowed to what it marks.

    A block that only quotes one of `quotable`, such as an option, stays whole.
    """
    blocks = answer_blocks(completion)
    if not blocks:
        return _narrowed(outside_thinking(completion).partition("<|im_start|>")[0].rstrip(), is_block=False)
    answers = []
    for block in filter(None, dict.fromkeys(blocks)):
        is_quoted = len(block) <= LONGEST_ANSWER and folded(plain(block)) in (folded(plain(text)) for text in quotable)
        answers += [Answer(block)] if is_quoted else _narrowed(block, is_block=True)
    return list(dict.fromkeys(answers))


def _narrowed(text: str, is_block: bool) -> list[Answer]:
    """The closing boxes and what is declared after them; or else the declarations, the conclusion or the whole."""
    if listed := closing_boxes(text):
        before = plain(text[: listed[0].start][-200:].rpartition("$$")[2].rpartition("\n")[2])
        after = plain(re.split(r"\$\$|\n\n", text[listed[-1].end :][:200])[0])
        is_a_part = _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(after)
        boxed = Answer(f"{before} {joined(listed)} {after}".strip() if is_a_part else joined(listed))
        second_thoughts = map(Answer, _RECOUNT.findall(text[listed[-1].end :][:LONGEST_ANSWER]))
        return [boxed, *filter(_names_a_value, _declared(text[listed[-1].end :])), *second_thoughts]
    if declared := _declared(text):
        return [declared[-1], *filter(_names_a_value, declared[:-1])]
    *reasons, conclusion = _CONCLUSION.split(text)
    # Text that was cut off in mid-sentence has concluded nothing, and a yes or a no comes before its reasons.
    if reasons and (is_block or _FINISHED.search(text[-20:])) and not re.match(r"\W*(?:yes|no)\b", text, re.I):
        return [Answer(conclusion.strip())]
    return [Answer(text)] if text else []


def _declared(text: str) -> list[Answer]:
    parts = dict.fromkeys(part.strip()[:LONGEST_ANSWER] for part in _DECLARATION.split(text)[1:])
    return [Answer(part, is_declared=True) for part in parts if re.search(r"\w", part)]


def _names_a_value(declared: Answer) -> bool:
    """Whether it is more than "the answer is as follows"."""
    return bool(re.match(r"\W*(?:\d|[A-Z]\b(?! [a-z])|(?i:yes|no)\b)", declared.text))

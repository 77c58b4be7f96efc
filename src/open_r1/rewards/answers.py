"""Finding the answer in a completion."""

import re

from open_r1.rewards.blocks import answer_blocks, boxes, outside_thinking
from open_r1.rewards.equivalence import agree
from open_r1.rewards.notation import plain
from open_r1.rewards.solutions import LONGEST_ANSWER, Kind
from open_r1.rewards.statements import conclusion, has_value, last_clause, sentences, split_label, stated_letters

_MOST_SPELLINGS = 4  # of one answer, in several blocks or boxes
_CHANGED_MIND = re.compile(r"\banswer(?: is| should be| ?:)", re.I)
_YES_OR_NO = re.compile(r"(?:yes|no)\s*[,.!]", re.I)


def extract_answer(completion: str, kind: Kind = Kind.NUMBER) -> str | None:
    """What the `<answer>` block says or, with no block, the answer of that kind that the text ends on.

    None if there is no answer, or if blocks or boxes disagree. Nothing that stands only in `<think>` counts.
    """
    if blocks := answer_blocks(completion):
        return _the_one([candidate for block in blocks if block for candidate in boxes(block) or [block]], kind)
    text = outside_thinking(completion)
    if found := boxes(text):
        before, _, after = text.rpartition("\\boxed")
        if not _CHANGED_MIND.search(after):
            # Earlier sentences may box their steps.
            last_sentence = re.split(r"[.!?]\s|\n", before[-LONGEST_ANSWER:])[-1]
            return _the_one([*boxes(last_sentence), found[-1]], kind)
    return _closing_answer(plain(text[-LONGEST_ANSWER:]), kind) or None


def _the_one(candidates: list[str], kind: Kind) -> str | None:
    first, *others = dict.fromkeys(candidates or [""])
    return first if first and len(others) < _MOST_SPELLINGS and all(agree(o, first, kind) for o in others) else None


def _closing_answer(text: str, kind: Kind) -> str:
    if kind is Kind.TEXT and _YES_OR_NO.match(text) and not _CHANGED_MIND.search(text):
        return text
    concluded = conclusion(text)
    if split_label(concluded)[0] or not (closing := sentences(concluded)):
        return concluded
    # A finished reply may sign off after its answer. One that was cut off has no answer further back.
    candidates = closing[::-1] if text.endswith((".", "!", "?")) else closing[-1:]
    if kind is Kind.NUMBER:
        return next((last_clause(sentence) for sentence in candidates if has_value(sentence)), closing[-1])
    if kind is Kind.CHOICE:
        return next((sentence for sentence in candidates if stated_letters(sentence)), closing[-1])
    return closing[-1]

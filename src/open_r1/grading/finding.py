"""Stage 1: find the places where a completion gives its answer. It is paid only if all of them are right.

`<thinking>` counts as `<think>`, and GLM-V's box tokens as `\\boxed{}`. The time taken is linear in the text's length.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from open_r1.grading.notation import folded, plain

LONGEST_ANSWER = 2000  # characters

_DECLARATION = re.compile(
    r"(?i)\b(?:the |final |correct )*(?:answer|(?:correct|best|right) (?:option|choice))(?: to \w+ question)?[ *]*"
    r"(?:is\b|would be\b|should be\b|[:：]|\n)(?! (?:in|correct|consistent|based|given)\b)[\s:*]*"
    r"|\bis(?: option)?:\s*\n(?=.+\Z)|答案(?:[是为][:：]?|[:：])|故选[:：]?"
)
_CONCLUSION = re.compile(r"(?:\b(?:Therefore|Thus|Hence|So)|[,;] (?:therefore|thus|hence|so))\b,?|所以|因此|∴")
_RECOUNT = re.compile(r"\b(?:Actually|Wait|Correction)\b(.*\d.*)")
_FINISHED = re.compile(r"[.。!$)\]][\s*]*$")
# What makes a box only a part of the answer: "-□", "4 or □", "30, □", "□ + 1", "□\pi", "□ or 4".
_BEFORE_A_PART = re.compile(r"(?:[+*/^]|[\d=] ?-|\d°?|^[^a-z]*[\dA-J°],|\bor|\bnot|\bbut|\\sqrt\{?)\s*$")
_AFTER_A_PART = re.compile(r"[-+*/^] ?[\d\\{]|\\pi|\\sq|[π√]|\W*(?:or|maybe)\b|(?:[,/]|and)? ?(?:\d|[B-H]\b)")
_TAG = re.compile(r"(</?(?:think|thinking|answer)>)")
_TAG_IN_ANY_CASE = re.compile(_TAG.pattern, re.I)
_THINKING = (["<think>", "</think>"], ["<thinking>", "</thinking>"])
_OPENINGS, _CLOSINGS = zip(*_THINKING, strict=True)
_SENTENCE_END = re.compile(r"[.!?][$)\]]{0,2}\s|(?<!\bor)\n(?!or\b)")
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{|<\|begin_of_box\|>")


class Box(NamedTuple):
    content: str
    start: int
    end: int


class Answer(NamedTuple):
    text: str
    is_declared: bool = False  # so its first sentence is the answer, and the rest explains it


def find_answers(completion: str, quotable: Collection[str] = ()) -> list[Answer]:
    """Return the `<answer>` blocks or, with none, the text outside `<think>`, each narrowed to what it marks.

    A block that only quotes one of `quotable`, such as an option, stays whole.
    """
    if not (blocks := answer_blocks(completion)):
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
        after = plain(re.split(r"\$\$|\n(?!or\b)", text[listed[-1].end :][:200])[0])
        is_a_part = _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(after) or text[: listed[0].start][-1:] == "-"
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
    return bool(re.match(r"\W*(?:\d|[A-Z]\b(?! [a-z])|(?i:yes|no)\b|\w+\.?$)", declared.text.partition("\n")[0]))


def is_well_formed(completion: str) -> bool:
    """Whether it is a `<think>` block and then an `<answer>` block, both filled, with only whitespace around them."""
    pieces = _TAG.split(completion)
    tags, is_filled = pieces[1::2], [bool(text.strip()) for text in pieces[::2]]
    return tags[:2] in _THINKING and tags[2:] == ["<answer>", "</answer>"] and is_filled == [0, 1, 0, 1, 0]


def is_well_boxed(completion: str) -> bool:
    """Whether it is one filled `<think>` block and then text with a filled box."""
    pieces = _TAG.split(completion)
    is_thought = pieces[1::2] in _THINKING and not pieces[0].strip() and bool(pieces[2].strip())
    return is_thought and any(box.content for box in boxes(pieces[-1]))


def answer_blocks(text: str) -> list[str]:
    """What each `<answer>` block holds. One inside `<think>` counts only if the text ends with it."""
    pieces = _TAG_IN_ANY_CASE.split(text)
    blocks: list[str] = []
    opened: list[str] = []  # a block that is opened twice holds both of its parts
    thinking_since = None
    for tag, content in zip(map(str.lower, pieces[1::2]), pieces[2::2], strict=True):
        if tag == "</answer>" and opened:
            blocks.append("\n".join(opened).strip())
        elif tag in _OPENINGS and thinking_since is None:
            thinking_since = len(blocks)
        elif tag in _CLOSINGS and thinking_since is not None:
            del blocks[thinking_since:]
            thinking_since = None
        opened = [*opened[-1:], content] if tag == "<answer>" else []
    return blocks[:thinking_since] if pieces[-1].strip() else blocks


def outside_thinking(text: str) -> str:
    """The last stretch of text that is not inside `<think>`. Nothing, if the thinking never ends."""
    last, is_thinking = "", False
    for piece in _TAG_IN_ANY_CASE.split(text):
        if piece.lower() in _OPENINGS + _CLOSINGS:
            last, is_thinking = "", piece.lower() in _OPENINGS
        elif not _TAG_IN_ANY_CASE.fullmatch(piece) and piece.strip() and not is_thinking:
            last = piece.strip()
    return last


def final_text(completion: str) -> str | None:
    """The answer as it was written: the `<answer>` block, or else the last box, or else what follows the thinking."""
    if blocks := set(answer_blocks(completion)):
        text = blocks.pop() if len(blocks) == 1 else ""
    else:
        text = outside_thinking(completion)
    return joined(closing_boxes(text)) or text or None


def boxes(text: str) -> list[Box]:
    """Each complete box. Of nested ones, the inner."""
    found, openings = [], list(_BOX_OPENING.finditer(text))
    for opening, after in zip(openings, [*openings[1:], None], strict=False):
        rest = text[opening.end() : after.start() if after else None]
        closing = "}" if opening[0].endswith("{") else "<|end_of_box|>"
        length = _closing_brace(rest) if closing == "}" else rest.find(closing)
        if length >= 0:
            found.append(Box(rest[:length].strip(), opening.start(), opening.end() + length + len(closing)))
    return found


def closing_boxes(text: str) -> list[Box]:
    """The last box, and those that it is listed with. Earlier ones may hold steps."""
    found = boxes(text)
    first = len(found) - 1
    while first > 0 and _joins_a_list(text[found[first - 1].end : found[first].start]):
        first -= 1
    return found[first:]


def joined(listed: list[Box]) -> str:
    return ", ".join(dict.fromkeys(box.content for box in listed))


def _joins_a_list(between: str) -> bool:
    has_words = re.search(r"(?<!\\)\b[a-z]{2}", between)
    return not _SENTENCE_END.search(between) and bool(re.search(r"[,;]|\b(?:and|or)\b", between) or not has_words)


def _closing_brace(after_opening: str) -> int:
    depth = 1
    for brace in re.finditer("[{}]", after_opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return -1

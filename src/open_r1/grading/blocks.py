"""Tags and boxes. Everything here takes time in proportion to the text, however degenerate it is.

`<thinking>`, which some families are asked for, counts as `<think>`, and GLM-V's box tokens count as `\\boxed{}`.
"""

import re
from typing import NamedTuple

_TAG = re.compile(r"(</?(?:think|thinking|answer)>)")
_TAG_IN_ANY_CASE = re.compile(_TAG.pattern, re.I)
_OPENINGS, _CLOSINGS = ("<think>", "<thinking>"), ("</think>", "</thinking>")
_THINKING = list(map(list, zip(_OPENINGS, _CLOSINGS, strict=True)))
_SENTENCE_END = re.compile(r"[.!?][$)\]]{0,2}\s|(?<!\bor)\n(?!or\b)")
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{|<\|begin_of_box\|>")


class Box(NamedTuple):
    content: str
    start: int
    end: int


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

"""Tags and boxes. Everything here takes time in proportion to the text, however degenerate it is."""

import re

_TAG = re.compile(r"(</?(?:think|answer)>)")
_TAG_IN_ANY_CASE = re.compile(_TAG.pattern, re.I)
_WELL_FORMED = ["<think>", "</think>", "<answer>", "</answer>"]
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")


def is_well_formed(completion: str) -> bool:
    """Whether it is one `<think>` block and then one `<answer>` block, with only whitespace around them."""
    pieces = _TAG.split(completion)
    return pieces[1::2] == _WELL_FORMED and not "".join(pieces[0::4]).strip()


def answer_blocks(text: str) -> list[str]:
    pieces = _TAG_IN_ANY_CASE.split(text)
    tags = [tag.lower() for tag in pieces[1::2]]
    return [pieces[2 * i + 2].strip() for i in range(len(tags)) if tags[i : i + 2] == ["<answer>", "</answer>"]]


def outside_thinking(text: str) -> str:
    """The last stretch of text that is not inside `<think>`. Nothing, if the thinking never ends."""
    last, is_thinking = "", False
    for piece in _TAG_IN_ANY_CASE.split(text):
        if piece.lower() in ("<think>", "</think>"):
            last, is_thinking = "", piece.lower() == "<think>"
        elif piece.lower() == "<answer>":
            is_thinking = False
        elif piece.lower() != "</answer>" and piece.strip() and not is_thinking:
            last = piece.strip()
    return last


def boxes(text: str) -> list[str]:
    """What each complete `\\boxed{}` holds."""
    return [content for rest in _BOX.split(text)[1:] if (content := _until_closed(rest)) is not None]


def _until_closed(after_opening: str) -> str | None:
    depth = 1
    for brace in re.finditer("[{}]", after_opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return after_opening[: brace.start()].strip()
    return None

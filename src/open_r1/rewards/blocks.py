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
    """What each `<answer>` block holds, except those inside a finished `<think>`."""
    pieces = _TAG_IN_ANY_CASE.split(text)
    blocks: list[str] = []
    opened: list[str] = []  # a block that is opened twice holds both of its parts
    thinking_since = None
    for tag, content in zip(map(str.lower, pieces[1::2]), pieces[2::2], strict=True):
        if tag == "</answer>" and opened:
            blocks.append("\n".join(opened).strip())
        elif tag == "<think>" and thinking_since is None:
            thinking_since = len(blocks)
        elif tag == "</think>" and thinking_since is not None:
            del blocks[thinking_since:]
            thinking_since = None
        opened = [*opened[-1:], content] if tag == "<answer>" else []
    return blocks


def outside_thinking(text: str) -> str:
    """The last stretch of text that is not inside `<think>`. Nothing, if the thinking never ends."""
    last, is_thinking = "", False
    for piece in _TAG_IN_ANY_CASE.split(text):
        if piece.lower() in ("<think>", "</think>"):
            last, is_thinking = "", piece.lower() == "<think>"
        elif piece.lower() == "<answer>":  # it ends thinking that was never closed
            is_thinking = False
        elif piece.lower() != "</answer>" and piece.strip() and not is_thinking:
            last = piece.strip()
    return last


def boxes(text: str) -> list[str]:
    """What each complete `\\boxed{}` holds."""
    return [rest[:end].strip() for rest in _BOX.split(text)[1:] if (end := _closing_brace(rest)) is not None]


def unboxed(text: str) -> tuple[str, str]:
    """What stands before and after the last complete `\\boxed{}`."""
    pieces = _BOX.split(text)
    place, end = [(i, end) for i, rest in enumerate(pieces) if i and (end := _closing_brace(rest)) is not None][-1]
    return pieces[place - 1], pieces[place][end + 1 :]


def _closing_brace(after_opening: str) -> int | None:
    depth = 1
    for brace in re.finditer("[{}]", after_opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return None

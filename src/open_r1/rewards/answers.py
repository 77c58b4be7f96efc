"""Finding the answer in a completion."""

import re

from open_r1.rewards.equivalence import NUMBER_PATTERN, same_answer

_TAG = re.compile(r"(</?(?:think|answer)>)")
_WELL_FORMED = ["<think>", "</think>", "<answer>", "</answer>"]
_BOX = "\\boxed{"
_SHORT_ANSWER_WORDS = 3


def is_well_formed(completion: str) -> bool:
    """Whether it is one `<think>` block and then one `<answer>` block, with only whitespace around them."""
    pieces = _TAG.split(completion)
    return pieces[1::2] == _WELL_FORMED and not "".join(pieces[0::4]).strip()


def extract_answer(completion: str) -> str | None:
    """What the `<answer>` block says; with no block, the last `\\boxed{}` or what the text ends on.

    None if there is no answer, or if blocks disagree. Nothing inside `<think>` counts.
    """
    pieces = _TAG.split(completion)
    tags = pieces[1::2]
    blocks = [pieces[2 * i + 2].strip() for i in range(len(tags)) if tags[i : i + 2] == ["<answer>", "</answer>"]]
    if blocks:
        first, *others = dict.fromkeys(candidate for block in blocks for candidate in _candidates(block))
        return first if first and all(same_answer(other, first) for other in others) else None
    if tags and tags[-1] != "</think>":  # cut off inside a block
        return None
    return _last_box(pieces[-1]) or _closing_answer(pieces[-1].strip())


def solution_text(solution: object) -> str:
    """A solution as text. R1-V's datasets wrap it in `<answer>` tags."""
    text = str(solution).strip()
    return (extract_answer(text) or "") if "<answer>" in text else _last_box(text) or text


def _last_box(text: str) -> str | None:
    return _box_content(text.rpartition(_BOX)[2]) if _BOX in text else None


def _candidates(block: str) -> list[str]:
    """Everything that a block puts forward: each of its boxes or, with none, its whole text."""
    return [_box_content(rest) or "" for rest in block.split(_BOX)[1:]] or [block]


def _box_content(after_opening: str) -> str | None:
    depth = 1
    for place, character in enumerate(after_opening):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return after_opening[:place].strip()
    return None


def _closing_answer(text: str) -> str | None:
    """A short reply as it stands, or else the last number of its last line."""
    last_line = text.rpartition("\n")[2]
    if len(last_line.split()) <= _SHORT_ANSWER_WORDS or " or " in last_line:
        return last_line or None
    numbers = NUMBER_PATTERN.findall(last_line)
    in_digits = [number for number in numbers if not number[0].isalpha()]  # "3 cubes in one row" answers 3
    return (in_digits or numbers or [last_line])[-1]

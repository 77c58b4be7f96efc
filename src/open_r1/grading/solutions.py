"""A solution as the data has it: the answers that it accepts, and what may be wrong with it."""

import json
import re

from open_r1.grading.finding import LONGEST_ANSWER, answer_blocks, closing_boxes, joined
from open_r1.grading.notation import plain

_WORDS_OF_PROSE = 12
# Stricter than `columns.unpacked`, which would read the \f of ['\frac{1}{2}'] as an escape and join ["it's" 'its'].
_LIST_AS_TEXT = re.compile(r"""\[\s*(?:(?:'[^'\\]*'|"[^"\\]*")[,\s]*)+\]""")
_UNFINISHED = re.compile(r"\\frac(?:\{[^{}]*\})?$|\\(?:sqrt|frac)(?:\{[^{}]*\})?\{ ?\}|\\sqrt$")


def solution_text(solution: object) -> str:
    """A solution as text, without `<answer>` tags or `\\boxed{}`. Of several accepted answers, the first."""
    return accepted_answers(solution)[0]


def accepted_answers(solution: object) -> list[str]:
    """Each answer that a solution accepts: the texts of a list, also one saved as text, or those around `<OR>`."""
    if isinstance(solution, str) and _LIST_AS_TEXT.fullmatch(solution.strip()):
        solution = [quoted[1:-1] for quoted in re.findall(r"""'[^']*'|"[^"]*\"""", solution)]
    items = [solution]
    if isinstance(solution, list | tuple) and solution:
        listed = [item.get("answer", item) if isinstance(item, dict) else item for item in solution]  # as in VQAv2
        if len(listed) == 1 or all(isinstance(item, str) for item in listed):  # numbers are a point or a box
            items = listed
    texts = (text for item in items for text in _unwrapped(as_text(item)).split("<OR>"))
    return [re.sub(" ?<AND> ?", " and ", text).strip() for text in texts]


def as_text(solution: object) -> str:
    is_structured = isinstance(solution, list | tuple | dict)
    return json.dumps(solution, ensure_ascii=False, default=str) if is_structured else str(solution).strip()


def is_prose(text: str) -> bool:
    """Whether a solution has so many words that no right answer would repeat them."""
    return (
        len(text.split()) >= _WORDS_OF_PROSE and len(re.findall(r"(?<!\S)[a-zA-Z]{3,}\b", text)) >= _WORDS_OF_PROSE / 3
    )


def flaw_of(solution: object) -> str | None:
    """Why no answer could match a solution in the way that it was meant to, if that is so."""
    flaws = [_flaw(text) for text in accepted_answers(solution)] if solution != [] else ["it is empty"]
    return flaws[0] if all(flaws) else None


def _unwrapped(text: str) -> str:
    if blocks := answer_blocks(text):
        text = blocks[-1] if len(set(blocks)) == 1 else ""
    return joined(listed) if (listed := closing_boxes(text)) else text


def _flaw(text: str) -> str | None:
    if not plain(text[:LONGEST_ANSWER]):
        return "it is empty, or its <answer> blocks disagree"
    if len(text) > LONGEST_ANSWER:
        return f"it is longer than {LONGEST_ANSWER} characters, with no <answer> block or \\boxed{{}} to pick from it"
    if re.search("</?(?:answer|think)>", text):
        return "it has an unclosed or stray tag"
    if "\\" in text and (
        text.count("{") - text.count("\\{") != text.count("}") - text.count("\\}") or _UNFINISHED.search(text)
    ):
        return "its LaTeX is incomplete"
    return None

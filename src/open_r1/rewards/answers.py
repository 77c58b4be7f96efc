"""Finding the answer in a completion."""

import re

from open_r1.rewards.blocks import answer_blocks, boxes, last_boxed_sentence, outside_thinking, unboxed
from open_r1.rewards.equivalence import agree
from open_r1.rewards.letters import leads_with_letter, split_label
from open_r1.rewards.notation import plain
from open_r1.rewards.solutions import LONGEST_ANSWER, Kind
from open_r1.rewards.statements import CHANGED_MIND, announced, closing_formula, conclusion, has_answer, sentences
from open_r1.rewards.values import declines, last_clause, stated_values

_MAX_SPELLINGS = 4  # of one answer, in several blocks or boxes
_STRESSED = re.compile(r"(?<=[\w:] )\*\*([^*\n]{1,30})\*\*")  # within a sentence, so not a heading
_YES_OR_NO = re.compile(r"(?:yes|no)\s*[,.!\n]", re.I)
_BARE_NUMBER = re.compile(r"[\d.]+")
_OPEN_SUM = re.compile(r"[-(]*[\d.]+(?:[ )]*(?:[-+*×÷]|\\times|\\cdot|\\div)[-( ]*[\d.]+)+[ )=]*")
_DETAIL = re.compile(r"\s*(?:- \w|\d+\. [A-Z]|\w+ of (?:them|these)\b|One is\b)")
_TOTAL = re.compile(r"\b(?:there are|in total|a total of|I see|shows|contains)\b", re.I)
# What makes a box only a part of the answer: "-□", "4 or □", "30, □", "□ + 1", "□\pi", "□ or 4".
_BEFORE_A_PART = re.compile(r"(?:[-+*/^\d]|\bor|\bnot|\d°?,|\\sqrt\{?)\s*$")
_AFTER_A_PART = re.compile(r"\s*(?:[-+*/] ?[\d\\]|\\(?:pi|sqrt)|[π√]|\^\{?\d|,? ?or\b|, ?\d)|\d")


def extract_answer(completion: str, kind: Kind = Kind.NUMBER) -> str | None:
    """What the `<answer>` block says or, with no block, the answer of that kind that the text ends on.

    None if there is no answer, or if blocks or boxes disagree. Nothing that stands only in `<think>` counts.
    """
    if blocks := answer_blocks(completion):
        return _the_one([candidate for block in blocks if block for candidate in _candidates(block, kind)], kind)
    text = outside_thinking(completion).partition("<|im_start|>")[0].rstrip()[-LONGEST_ANSWER:]
    after_last_box = text.rpartition("\\boxed")[2]
    if boxes(text) and not (CHANGED_MIND.search(after_last_box) and has_answer(after_last_box.partition("}")[2], kind)):
        return _the_one(_boxed_candidates(last_boxed_sentence(text), kind) or boxes(text)[-1:], kind)
    if kind is Kind.FORMULA and (formula := closing_formula(conclusion(text, kind))):
        return plain(formula)
    return _stressed_number(text, kind) or _closing_answer(plain(text), kind) or None


def _stressed_number(text: str, kind: Kind) -> str | None:
    """The one number in bold, in a text that concludes nothing else."""
    stressed = {plain(span) for span in _STRESSED.findall(text) if has_answer(plain(span), Kind.NUMBER)}
    is_alone = kind is Kind.NUMBER and len(stressed) == 1 and conclusion(text, kind) == text
    if not is_alone or CHANGED_MIND.search(text):
        return None
    number = stressed.pop()
    stated_in = next((sentence for sentence in sentences(text) if "**" in sentence and number in plain(sentence)), "")
    return number if stated_values(plain(stated_in)) and not re.search(r"\bor\b", stated_in) else None


def _candidates(block: str, kind: Kind) -> list[str]:
    if boxed := _boxed_candidates(block, kind):
        return boxed
    return several if len(several := announced(block[:LONGEST_ANSWER])) > 1 else [block]


def _boxed_candidates(text: str, kind: Kind) -> list[str]:
    found = boxes(text)
    if len(found) > 1 and kind is Kind.FORMULA:  # the solution may have several values
        return [", ".join(dict.fromkeys(found))]
    if len(found) != 1:
        return found
    before, after = unboxed(text)
    before, after = plain(before.rpartition("$$")[2]), plain(after.partition("$$")[0])
    before, after = before[-200:].rpartition("\n")[2], after[:200]
    return (
        [f"{before} {found[0]} {after}".strip()]
        if _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(after)
        else found
    )


def _the_one(candidates: list[str], kind: Kind) -> str | None:
    first, *others = dict.fromkeys(candidates or [""])
    if first and len(others) < _MAX_SPELLINGS and all(agree(other, first, kind) for other in others):
        return first
    return None


def opening_sentence(completion: str) -> str:
    """The first sentence of a reply that marks no answer and concludes nothing, and so may open with its answer."""
    text = plain(outside_thinking(completion)[:LONGEST_ANSWER])
    is_marked = answer_blocks(completion) or boxes(text) or conclusion(text, Kind.CHOICE) != text
    return "" if is_marked or CHANGED_MIND.search(text) else next(iter(sentences(text)), "")


def _without_tables(text: str) -> str:
    """The text without its tables. A table beside the prose shows the data, not the answer."""
    prose = "\n".join(line for line in text.split("\n") if " | " not in line)
    return prose.strip() if re.search(r"\w", prose) else text


def _lists_options(text: str) -> bool:
    """Whether it ends on a list of options, which chooses none."""
    return "\n" in text and all(split_label(line.strip())[0] for line in text.split("\n")[-2:])


def _closing_answer(text: str, kind: Kind) -> str:
    if kind is Kind.TEXT and _YES_OR_NO.match(text) and not CHANGED_MIND.search(text):
        return text
    concluded = conclusion(_without_tables(text), kind)
    if kind is Kind.CHOICE and _lists_options(concluded):
        return ""
    is_an_option = leads_with_letter(concluded) if kind is Kind.CHOICE else split_label(concluded)[0]
    if is_an_option or not (closing := sentences(concluded)):
        return concluded
    if announced(text) and has_answer(closing[0], kind) and not CHANGED_MIND.search(concluded):
        closing = closing[:1]  # what follows "The answer is 3." only explains it
    # A finished reply may sign off after its answer. One that was cut off has no answer further back.
    candidates = closing[::-1] if text.endswith((".", "!", "?")) else closing[-1:]
    answer = next((sentence for sentence in candidates if has_answer(sentence, kind)), closing[-1])
    if kind is not Kind.NUMBER:
        return answer
    if any(map(declines, candidates[: candidates.index(answer) + 1])):
        return ""
    above = closing[: len(closing) - 1 - closing[::-1].index(answer)]
    if above and _BARE_NUMBER.fullmatch(answer) and _BARE_NUMBER.fullmatch(above[-1]):  # a column of guesses
        return f"{above[-1]}, {answer}"
    if _DETAIL.match(answer):  # of the total that came before it
        totals = (line for line in reversed(above) if not _DETAIL.match(line))
        answer = total if has_answer(total := next(totals, ""), kind) and _TOTAL.search(total) else answer
    answer = last_clause(answer)
    # "To add 46 + 2, we" only repeats a question, and the sum in it has the solution's value.
    return "" if any(_OPEN_SUM.fullmatch(value[0]) for value in stated_values(answer)) else answer

"""A rehearsal: right answers, written as their prompts ask, are graded before any weights load."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from open_r1.data.columns import SIZE_COLUMNS
from open_r1.grading.grounding import GRID, WRITES_ON_GRID, Box, Frames, Size, solution_boxes
from open_r1.grading.reading import solution_letters
from open_r1.grading.solutions import accepted_answers, is_prose, solution_text
from open_r1.grading.values import Several, Text, read_value
from open_r1.rewards.lookup import (
    BOX_REWARDS,
    BUILT_IN,
    FORMAT_REWARDS,
    POINT_REWARDS,
    TEXT_REWARDS,
    deciding_reward,
    is_about_form,
)

_FULL_REWARD = 0.9
_PAID = 0.5  # at which an answer counts as correct
_HOPELESS = 0.9  # of the rows tried. A few may be paid by luck, as a box in a corner is in any frame
_ROWS_OF_A_PART = 5  # tried, before a source or a task is refused by itself
_STRAY_BOXES = 0.2  # of the rows. If more lie outside their images, they are not in pixels
_OVERHANG = 1.02  # of an image's sides, for boxes that were drawn a little beyond its edge


@dataclass(frozen=True)
class Case:
    row: object
    prompt: str  # all of its text, with any `<think>` that the chat template opens
    question: str
    solution: Any
    rewards: Sequence[Any]
    image_size: Size | None = None
    seen_size: Size | None = None
    model_type: str | None = None
    skips_thinking: bool = False  # the chat template has written an empty `<think>` block
    think_tag: str = "think"  # which the model writes
    box_order: str = "xy"
    template: str | None = None  # a preset's name, or its text
    part: str = ""  # its source and task
    options: tuple[str, ...] = ()


class _Miss(NamedTuple):
    reward: str
    cause: str  # which misses are told together
    message: str
    is_paid: bool = False  # well enough to count as correct


def rehearse(cases: Sequence[Case]) -> list[str]:
    """For each built-in reward that would not pay a right answer: on which row, why, and what fits."""
    misses: dict[tuple[str, str], list[tuple[Case, _Miss]]] = defaultdict(list)
    for case in cases:
        for reward in case.rewards:
            for miss in _misses(reward, case):
                misses[miss[:2]].append((case, miss))
    return [
        f"The reward {miss.reward} does not fit {len(alike)} of {len(cases)} rows tried, "
        f"such as {case.row}: {miss.message}"
        for alike in misses.values()
        for case, miss in alike[:1]
    ]


def unpaid_answers(cases: Sequence[Case], trains: bool) -> str | None:
    """Why right answers would go unpaid in all the data, or in one source or task of it, if that is so.

    In training any reward that is not about form may pay them. In an evaluation, only the deciding one counts.
    """
    parts: dict[str, list[tuple[Case, _Miss | None]]] = defaultdict(list)
    for case in cases:
        parts[case.part].append((case, _unpaid(case, trains)))
    whole = [tried for part in parts.values() for tried in part]
    large = [(f" in {name}", part) for name, part in parts.items() if len(part) >= _ROWS_OF_A_PART]
    for where, part in [("", whole), *large]:
        unpaid = [(case, miss) for case, miss in part if miss is not None]
        if unpaid and len(unpaid) >= _HOPELESS * len(part):
            case, miss = unpaid[0]
            return (
                f"The reward {miss.reward} would not pay a right answer to {len(unpaid)} of {len(part)} rows "
                f"tried{where}, such as {case.row}: {miss.message}"
            )
    return None


def can_earn_format(name: str, case: Case) -> bool:
    return next(_format(name, case), None) is None


def fitting_box_reward(cases: Sequence[Case]) -> str:
    """The `iou` whose coordinates are the model's and the solutions'."""
    if sum(_outside(case) is not None for case in cases) > _STRAY_BOXES * len(cases):
        return "iou_unscaled"
    return "iou_1000" if any(map(_on_grid, cases)) else "iou"


def _unpaid(case: Case, trains: bool) -> _Miss | None:
    paying = [reward for reward in case.rewards if not is_about_form(reward)]
    if trains and not paying:
        paying = list(case.rewards)
    elif not trains and paying:
        paying = [deciding_reward(case.rewards)]
    misses = [next((miss for miss in _misses(reward, case) if not miss.is_paid), None) for reward in paying]
    return misses[0] if misses and all(misses) else None


def _misses(reward: Any, case: Case) -> Iterator[_Miss]:
    """Nothing for a reward that is not built in, since it is not called."""
    for name, built_in in BUILT_IN.items():
        if reward is built_in:
            check = _format if name in FORMAT_REWARDS else _text if name in TEXT_REWARDS else _place
            yield from check(name, case)


def _format(name: str, case: Case) -> Iterator[_Miss]:
    reply = _reply(case, "…")
    if _reward(name, case, reply) < _FULL_REWARD:
        fitting = _fitting(FORMAT_REWARDS, case, reply) or f"--question_template think, or leave {name} out"
        yield _Miss(name, fitting, f"the prompt asks for `{reply}`, which it pays 0. Use {fitting}.")
    elif reply.startswith("<think>") and case.skips_thinking:
        advice = """Use --chat_template_kwargs '{"enable_thinking": true}', or leave it out."""
        yield _Miss(name, "no thinking", f"the chat template closes <think> before the model can think. {advice}")
    elif reply.startswith("<think>") and case.think_tag != "think":
        advice = f"Ask for <{case.think_tag}>, or give --think_tag think if it was taught to."
        yield _Miss(name, "other tag", f"the prompt asks for <think>, which this model does not write. {advice}")


def _text(name: str, case: Case) -> Iterator[_Miss]:
    if case.solution is None:
        return
    if case.image_size and solution_boxes(case.solution):
        fitting = fitting_box_reward([case])
        yield _Miss(name, "box", f"the solution is a box, and one that is a pixel off is paid 0. Use {fitting}.")
        return
    options, solution = case.options, solution_text(case.solution)
    letters = ", ".join(solution_letters(solution, options))
    if options and "\nA. " in case.question and not letters:
        yield _Miss(name, "no option", f"the solution {solution!r:.60} is none of the options, so no letter is paid.")
    elif name == "accuracy" and not letters and is_prose(solution):
        yield _Miss(name, "prose", "the solution is prose, so only its very words are paid. Use judge, or a short one.")
    elif not letters and all(_restates(case.question, text) for text in accepted_answers(case.solution)):
        cause = f"the solution {solution!r:.60} is a sentence, so a short answer is paid 0"
        yield _Miss(name, "sentence", f"{cause}. Use judge.")
    reply = _reply(case, letters or statistics.mode(accepted_answers(case.solution)))
    if not _reward(name, case, reply):
        fitting = _fitting(TEXT_REWARDS, case, reply) or "judge, or a reward of your own"
        yield _Miss(name, fitting, f"it pays 0 for `{reply:.200}`. Use {fitting}.")


def _restates(question: str, solution: str) -> bool:
    """Whether the solution wraps its answer in the question's words, as "The kite is brown." does."""
    words, asked = (re.findall(r"\w+", text.lower()) for text in (solution, question))
    if len(words) < 4 or not solution.rstrip().endswith(".") or not isinstance(read_value(solution), Text | Several):
        return False
    return sum(word in asked for word in words) >= len(words) / 2


def _place(name: str, case: Case) -> Iterator[_Miss]:
    boxes = list(solution_boxes(case.solution) or ())
    kin = POINT_REWARDS if name in POINT_REWARDS else BOX_REWARDS
    if not boxes or name.endswith("_unscaled") or case.image_size is None:
        return
    if box := _outside(case):
        size, fitting = "×".join(map(str, case.image_size)), f"{name.partition('_')[0]}_unscaled"
        yield _Miss(name, "outside", f"the box {_written(box)} lies outside the {size} image. Use {fitting}.")
        return
    on_grid = _on_grid(case)
    width, height = (
        GRID if (name.endswith("_1000") if on_grid is None else on_grid) else case.seen_size or case.image_size
    )
    frames = Frames((width, height), case.image_size)
    answers = [frames.in_pixels(box, case.image_size) for box in boxes]
    if case.box_order == "yx":
        answers = [box.transposed() for box in answers]
    centre = ((answers[0].left + answers[0].right) / 2, (answers[0].top + answers[0].bottom) / 2)
    answer = _written(centre) if kin is POINT_REWARDS else ", ".join(map(_written, answers))
    reply = _reply(case, answer)
    if (
        len(set((solution_boxes(case.solution) or {}).values())) == 1
        and (value := _reward(name, case, reply)) < _FULL_REWARD
    ):
        frame = "on a grid from 0 to 1000" if on_grid else "in the pixels that it sees"
        fitting = _fitting(kin, case, reply) or "another of " + ", ".join(kin)
        message = f"the model writes {answer:.80}, {frame}, which is paid {value:.2f}. Use {fitting}."
        yield _Miss(name, fitting, message, is_paid=value >= _PAID)


def _reply(case: Case, answer: str) -> str:
    """The answer in the form that the prompt asks for."""
    answer = f"\\boxed{{{answer}}}" if "\\boxed" in case.prompt else answer
    answer = f"<answer>{answer}</answer>" if "<answer>" in case.prompt else answer
    tags = re.findall("<(think|thinking)>", case.prompt)
    return f"<{tags[-1]}>…</{tags[-1]}>{answer}" if tags else answer


def _reward(name: str, case: Case, reply: str) -> float:
    sizes = [[size] if size else [] for size in (case.image_size, case.seen_size or case.image_size)]
    columns = {column: [size] for column, size in zip(SIZE_COLUMNS, sizes, strict=True)}
    given = {"solution": [case.solution], "question_text": [case.question], "box_order": [case.box_order]}
    return BUILT_IN[name]([reply], option_texts=[case.options], **given, **columns)[0] or 0.0


def _fitting(names: Any, case: Case, reply: str) -> str | None:
    return next((name for name in names if _reward(name, case, reply) >= _FULL_REWARD), None)


def _outside(case: Case) -> Box | None:
    width, height = (_OVERHANG * side for side in case.image_size or GRID)
    return next((box for box in solution_boxes(case.solution) or () if box.right > width or box.bottom > height), None)


def _on_grid(case: Case) -> bool | None:
    """Whether the answer will be on a grid to 1000, by what the prompt says or else by the model's habit."""
    instructions = case.prompt.lower()
    if any(words in instructions for words in ("to 1000", "0-1000", "0, 1000", "0,1000")):
        return True
    return False if "pixel" in instructions else WRITES_ON_GRID.get(case.model_type or "")


def _written(coordinates: Sequence[float]) -> str:
    return f"[{', '.join(f'{round(value, 2):g}' for value in coordinates)}]"


def default_rewards(cases: Sequence[Case]) -> list[str]:
    """`accuracy`, or an `iou` for the `box` template; then each format reward that some prompt lets a model earn."""
    deciding = "accuracy"
    if cases and all(case.template == "box" for case in cases):
        deciding = fitting_box_reward(cases)
    return [deciding, *(name for name in FORMAT_REWARDS if any(can_earn_format(name, case) for case in cases))]

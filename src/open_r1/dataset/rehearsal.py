"""A rehearsal: right answers, written as their prompts ask, are graded before any weights load."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from open_r1.data.chats import Template, texts
from open_r1.data.columns import SIZE_COLUMNS
from open_r1.data.example import BadRow, Example
from open_r1.data.examples import Examples
from open_r1.data.images import image_size
from open_r1.grading.grounding import GRID, WRITES_ON_GRID, Box, Frames, Size, solution_boxes
from open_r1.grading.reading import solution_letters
from open_r1.grading.solutions import accepted_answers, is_prose, solution_text
from open_r1.grading.values import Several, Text, read_value
from open_r1.rewards.lookup import (
    BOX_REWARDS,
    BUILT_IN,
    CORRECT_THRESHOLD,
    FORMAT_REWARDS,
    POINT_REWARDS,
    TEXT_REWARDS,
    is_about_form,
)
from open_r1.rewards.tasks import TaskRewards
from open_r1.utils.flags import flag

if TYPE_CHECKING:  # without a model, no torch is needed
    from open_r1.modeling.encoding import PromptEncoder

_ROWS_REHEARSED = 200  # shared among the sources and tasks, of which each gets at least two
_FULL_REWARD = 0.9
_HOPELESS = 0.9  # of the rows tried. A few may be paid by luck, as a box in a corner is in any frame
_ROWS_OF_A_PART = 5  # tried, before a source or a task is refused by itself
_STRAY_BOXES = 0.2  # of the rows. If more lie outside their images, they are not in pixels
OVERHANG = 1.02  # of an image's sides, for boxes that were drawn a little beyond its edge


@dataclass
class RehearsalFlags:
    allow_unpaid_answers: bool = flag(
        False, "Go on although the rehearsal finds that the rewards would not pay right answers."
    )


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


class Rehearsal(NamedTuple):
    warnings: list[str]  # for each built-in reward that would not pay a right answer: on which row, why, and what fits
    unpaid: str | None  # why right answers would go unpaid in all the data, or in one source or task of it


def choose_cases(
    examples: Examples, kinds: Sequence[Sequence[int]], encoder: "PromptEncoder | None", rewards: TaskRewards
) -> list[Case]:
    """Choose the rows to rehearse, evenly from each of `kinds`: the rows of one source and task."""
    each = max(_ROWS_REHEARSED // max(len(kinds), 1), 2)
    chosen = (examples[row] for rows in kinds[:_ROWS_REHEARSED] for row in sorted(rows)[:: math.ceil(len(rows) / each)])
    return [_case(example, examples, encoder, rewards.of(example.settings)) for example in chosen]


def default_reward_names(examples: Examples, encoder: "PromptEncoder | None") -> list[str]:
    """Choose rewards for the rows whose task names none.

    They are `accuracy`, or an `iou` for the `box` template, and each format reward that some prompt lets a model earn.
    """
    if encoder is not None:
        examples = examples.with_think_tag(encoder.habits.think_tag)
    cases = []
    for example in examples.sample(_ROWS_REHEARSED):
        if not example.settings.reward_funcs:
            with suppress(BadRow), example.place.named_in_errors():  # `RowChecker` reports it
                cases.append(_case(example, examples, encoder, ()))
    deciding = _fitting_box_reward(cases) if cases and all(case.template == "box" for case in cases) else "accuracy"
    earned = [name for name in FORMAT_REWARDS if any(next(_format(name, case), None) is None for case in cases)]
    return [deciding, *earned]


def _case(example: Example, examples: Examples, encoder: "PromptEncoder | None", rewards: Sequence[Any]) -> Case:
    prompt = example.prompt if isinstance(example.prompt, str) else "\n".join(texts(example.prompt))
    size = image_size(example.images[0]) if example.images else None
    template = example.settings.template(examples.template) or Template()
    part = example.place.source + (f", task {example.task}" if example.task else "")
    case = Case(example.place, prompt, example.question, example.solution, rewards, size)
    case = replace(case, template=template.name, part=part, options=example.options)
    if encoder is None:
        return case
    return replace(
        case,
        prompt=prompt + encoder.opened_thinking(example.prompt),
        seen_size=size and encoder.seen_size(size),
        model_type=encoder.model_type,
        skips_thinking=encoder.skips_thinking(example.prompt),
        think_tag=encoder.habits.think_tag,
        box_order=encoder.habits.box_order_for(example),
    )


def rehearse(cases: Sequence[Case], trains: bool) -> Rehearsal:
    """Grade a right answer to each case. In training any reward may pay it, and otherwise only the deciding one."""
    alike: dict[tuple[str, str], list[tuple[Case, _Miss]]] = defaultdict(list)
    parts: dict[str, list[tuple[Case, _Miss | None]]] = defaultdict(list)
    for case in cases:
        misses = [list(_misses(reward, case)) for reward in case.rewards]
        for miss in itertools.chain(*misses):
            alike[miss.reward, miss.cause].append((case, miss))
        parts[case.part].append((case, _unpaid(case.rewards, misses, trains)))
    warnings = []
    for (case, miss), *others in alike.values():
        warnings.append(
            f"The reward {miss.reward} does not fit {1 + len(others)} of {len(cases)} rows tried, "
            f"such as {case.row}: {miss.message}"
        )
    return Rehearsal(warnings, _hopeless(parts))


def _unpaid(rewards: Sequence[Any], misses: Sequence[Sequence[_Miss]], trains: bool) -> _Miss | None:
    """Return why no reward that counts pays a case, or None if one does. `misses` has each reward's."""
    counted = [own for reward, own in zip(rewards, misses, strict=True) if not is_about_form(reward)]
    counted = (counted or list(misses)) if trains else counted[:1]
    unpaid = [next((miss for miss in own if not miss.is_paid), None) for own in counted]
    return unpaid[0] if unpaid and all(unpaid) else None


def _hopeless(parts: Mapping[str, Sequence[tuple[Case, _Miss | None]]]) -> str | None:
    """Say where nearly every case goes unpaid: in all the data, or in one of its `parts`."""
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


def _fitting_box_reward(cases: Sequence[Case]) -> str:
    """The `iou` whose coordinates are the model's and the solutions'."""
    if sum(_outside(case) is not None for case in cases) > _STRAY_BOXES * len(cases):
        return "iou_unscaled"
    return "iou_1000" if any(map(_on_grid, cases)) else "iou"


def _misses(reward: Any, case: Case) -> Iterator[_Miss]:
    """Yield the ways in which a built-in reward fails to pay a case. Any other reward is not called."""
    for name, built_in in BUILT_IN.items():
        if reward is built_in:
            check = _format if name in FORMAT_REWARDS else _text if name in TEXT_REWARDS else _grounding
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
        fitting = _fitting_box_reward([case])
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


def _grounding(name: str, case: Case) -> Iterator[_Miss]:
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
        yield _Miss(name, fitting, message, is_paid=value >= CORRECT_THRESHOLD)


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
    width, height = (OVERHANG * side for side in case.image_size or GRID)
    return next((box for box in solution_boxes(case.solution) or () if box.right > width or box.bottom > height), None)


def _on_grid(case: Case) -> bool | None:
    """Whether the answer will be on a grid to 1000, by what the prompt says or else by the model's habit."""
    instructions = case.prompt.lower()
    if any(words in instructions for words in ("to 1000", "0-1000", "0, 1000", "0,1000")):
        return True
    return False if "pixel" in instructions else WRITES_ON_GRID.get(case.model_type or "")


def _written(coordinates: Sequence[float]) -> str:
    return f"[{', '.join(f'{round(value, 2):g}' for value in coordinates)}]"

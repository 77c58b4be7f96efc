"""From a model's replies to the records of `predictions.jsonl` and their vote. No torch, so regrading is quick."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from open_r1.data.columns import SIZE_COLUMNS
from open_r1.data.example import Place
from open_r1.data.option_lists import options_in
from open_r1.data.recorded import with_columns
from open_r1.data.turns import (
    REWARD_COLUMNS,
    Turn,
    after_the_prompt,
    environment_reward,
    recorded_turns,
    reward_columns,
)
from open_r1.grading.arithmetic import Real, value_of
from open_r1.grading.finding import LONGEST_ANSWER, Answer, final_text, is_well_formed
from open_r1.grading.grounding import solution_boxes
from open_r1.grading.reading import LETTERS, listed_letters, read_answer
from open_r1.grading.solutions import accepted_answers, flaw_of, is_prose, solution_text
from open_r1.grading.symbolic import CheckStopped
from open_r1.grading.values import Formula, Number, Several, Value, read_value
from open_r1.grading.verdict import Verdict, chosen_options, extract_answer
from open_r1.rewards.builtin import accuracy_reward, grade_each
from open_r1.rewards.calling import RewardCaller, reward_names
from open_r1.rewards.compute_score import PARTS
from open_r1.rewards.lookup import CORRECT_THRESHOLD, Reward, deciding_reward, is_metric
from open_r1.rewards.tasks import TaskRewards

if TYPE_CHECKING:
    from open_r1.dataset.checking import CheckedRows

Prediction = dict[str, Any]


class _Score(NamedTuple):
    rewards: dict[str, float | None]
    verdict: Verdict | None  # if `accuracy` decides
    parts: dict[str, float | None]  # that a `compute_score` gives beside its total


@dataclass(frozen=True)
class Reply:
    completion: str
    completion_ids: list[int]
    cut_off: bool
    # With several turns, `completion` is the last one's text, and `completion_ids` all that follows the prompt.
    turns: Sequence[Turn] = ()
    generated: Sequence[int] = ()
    episode: Any = None  # which holds its environment

    @property
    def success(self) -> bool | None:
        """Whether the episode was won. None unless an environment paid it."""
        return self.turns[-1].success if self.turns else None

    def messages(self) -> list[dict[str, Any]]:
        messages = [turn.message() for turn in after_the_prompt(self.turns)]
        return messages or [{"role": "assistant", "content": self.completion}]

    def record(self) -> dict[str, Any]:
        turns = {"generated": self.generated, "turns": [turn.record() for turn in self.turns]} if self.turns else {}
        return {"completion": self.completion, "cut_off": self.cut_off, "completion_ids": self.completion_ids, **turns}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], folder: Path) -> "Reply":
        """Read a saved reply. `folder` holds the record, and so its turns' images."""
        turns = [turn.loaded() for turn in recorded_turns(record, folder)]
        given = record.get("completion_ids", []), record.get("cut_off", False), turns, record.get("generated", ())
        return cls(record["completion"], *given)


@dataclass(frozen=True)
class AnsweredRow:
    place: Place
    question: str
    solution: Any
    asks_for_tags: bool
    prompt: Any  # as reward functions get it
    columns: Mapping[str, Any]  # likewise
    replies: Sequence[Reply]  # the greedy one, then any samples
    image_digest: str | None = None  # tells apart datasets that ask the same of other images
    recorded_columns: Mapping[str, Any] = field(default_factory=dict)  # the row's own, for its record
    reward_funcs: tuple[str, ...] | None = None  # its task's


@dataclass(frozen=True)
class Grader:
    """Grades replies. A reply is correct if the first of `rewards` pays at least `threshold` for it.

    A row whose task names rewards gets those from `tasks`, and the first that is not about form or length decides.
    """

    rewards: Sequence[Reward] = (accuracy_reward,)
    threshold: float = CORRECT_THRESHOLD
    trainer_state: Any = None
    tasks: TaskRewards = field(default_factory=lambda: TaskRewards(()))
    call: RewardCaller = field(default_factory=RewardCaller)
    skips_ungradable: bool = False  # where `accuracy` decides although nobody chose it for the data
    success_decides: bool = False  # in the place of the first of `rewards`, where an environment turns out to pay

    def predictions(self, rows: Sequence[AnsweredRow]) -> list[Prediction]:
        graded: dict[int, Prediction] = {}
        for names in dict.fromkeys(row.reward_funcs for row in rows):
            task_rows = [row for row in rows if row.reward_funcs == names]
            is_paid = any(reply.success is not None for row in task_rows for reply in row.replies)
            rewards = self.rewards_named(names, is_paid)
            scores = iter(self._scores(task_rows, rewards))
            graded |= {id(row): self._prediction(row, rewards[0], scores) for row in task_rows}
        return [graded[id(row)] for row in rows]

    def failed(
        self, place: Place, reason: str, task: str | None, reward_funcs: Sequence[str] | None, is_paid: bool = False
    ) -> Prediction:
        """The record of a bad row, which counts as wrong and earns 0 from each reward."""
        rewards = dict.fromkeys(reward_names(self.rewards_named(reward_funcs, is_paid)), 0.0)
        about: Prediction = {"question": None, "solution": None, "not_asked": reason} | ({"task": task} if task else {})
        about |= {"reward_funcs": list(reward_funcs)} if reward_funcs else {}
        unanswered = {"completion": "", "answer": None, "correct": False, "cut_off": False, "stopped": False}
        return asdict(place) | about | unanswered | {"rewards": rewards}

    def with_failed(self, predictions: Sequence[Prediction], rows: "CheckedRows") -> list[Prediction]:
        """The predictions and the bad rows' records, in row order."""
        if all(prediction["correct"] is None for prediction in predictions):  # there is no score to count them in
            return list(predictions)
        tasks = ((problem, *rows.examples.task_of(problem.place)) for problem in rows.problems)
        is_paid = any(map(outcome_of, predictions))
        failed = [self.failed(bad.place, bad.reason, name, task.reward_funcs, is_paid) for bad, name, task in tasks]
        return sorted([*predictions, *failed], key=lambda prediction: prediction["row"])

    def rewards_named(self, names: Sequence[str] | None, is_paid: bool = False) -> Sequence[Reward]:
        """A task's rewards, with the deciding one first; or the run's. `is_paid` says if an environment has paid."""
        if rewards := self.tasks.named(names or ()):
            return sorted(rewards, key=lambda reward: reward is not deciding_reward(rewards))
        first, *others = self.rewards
        others = [reward for reward in others if reward is not environment_reward]
        if not is_paid or first is environment_reward:
            return [first, *others]
        return [environment_reward, *others] if self.success_decides else [first, *others, environment_reward]

    def _prediction(self, row: AnsweredRow, deciding: Reward, scores: Iterator[_Score]) -> Prediction:
        greedy, *samples = (self._graded(row, reply, deciding, next(scores)) for reply in row.replies)
        about = {"question": row.question, "solution": row.solution, "asks_for_tags": row.asks_for_tags}
        about["image_digest"] = row.image_digest
        about |= {"option_texts": row.columns["option_texts"]} if row.columns.get("option_texts") else {}
        about |= {"reward_funcs": list(row.reward_funcs)} if row.reward_funcs else {}
        sizes = {name: row.columns[name] for name in (*SIZE_COLUMNS, "box_order") if name in row.columns}
        record = asdict(row.place) | about | greedy | sizes | ({"samples": samples} if samples else {})
        return with_columns(record, row.recorded_columns)

    def _scores(self, rows: Sequence[AnsweredRow], rewards: Sequence[Reward]) -> list[_Score]:
        pairs = [(row, reply) for row in rows for reply in row.replies]
        names = {"solution", *(name for row in rows for name in row.columns)} - {"prompt", "completion"}  # as in TRL
        arguments = {name: [row.columns.get(name) for row, _ in pairs] for name in names} | {
            "prompts": [row.prompt for row, _ in pairs],
            "completions": [
                reply.completion if isinstance(row.prompt, str) else reply.messages() for row, reply in pairs
            ],
            "completion_ids": [reply.completion_ids for _, reply in pairs],
            "question_text": [row.question for row, _ in pairs],
            "group_index": [row.columns.get("group_index", i) for i, row in enumerate(rows) for _ in row.replies],
        }
        of_turns = [reward_columns(reply.turns, reply.episode and reply.episode.instance) for _, reply in pairs]
        arguments |= {name: [columns.get(name) for columns in of_turns] for name in REWARD_COLUMNS if any(of_turns)}
        others = {"trainer_state": self.trainer_state, "log_extra": _no_log, "log_metric": _no_log}
        parts: dict[str, list[float | None]] = {}
        others["log_part"] = parts.__setitem__
        verdicts: list[Verdict | None] = [None] * len(pairs)

        def accuracy_keeping_verdicts(completions: Any, solution: Any, **columns: Any) -> list[Any]:
            verdicts[:] = grade_each(completions, solution, columns)
            return [None if verdict is None else verdict.reward for verdict in verdicts]

        deciding = accuracy_keeping_verdicts if rewards[0] is accuracy_reward else rewards[0]
        named = dict(zip(reward_names(rewards), [deciding, *rewards[1:]], strict=True))
        by_name = self.call(named, arguments | others, [row.place for row, _ in pairs])
        by_reply = [dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True)]
        of_parts = [{name: values[index] for name, values in parts.items()} for index in range(len(pairs))]
        return list(map(_Score, by_reply, verdicts, of_parts))

    def _graded(self, row: AnsweredRow, reply: Reply, deciding: Reward, score: _Score) -> dict[str, Any]:
        rewards, verdict, parts = score
        if verdict is None or row.solution is None:
            is_verbatim = deciding is not accuracy_reward and is_metric(deciding)
            answer, stopped = (final_text if is_verbatim else extract_answer)(reply.completion), False
        else:
            answer, stopped = verdict.answer, verdict.stopped
            if self.skips_ungradable and not row.reward_funcs and not _is_gradable(row.solution):
                rewards[next(iter(rewards))] = None
        value = next(iter(rewards.values()))
        correct = None if value is None else value >= self.threshold
        well_formed = is_well_formed(reply.completion) if row.asks_for_tags else answer is not None
        if deciding is environment_reward:  # the environment has read the turns, and an unpaid episode is lost
            correct, well_formed = bool(reply.success), True
        return {
            "completion": reply.completion,
            "answer": answer,
            "correct": correct,
            "well_formed": well_formed,
            "cut_off": reply.cut_off,
            "stopped": stopped,
            "rewards": rewards,
            **({PARTS: parts} if parts else {}),
        } | reply.record()


def outcome_of(reply: Mapping[str, Any]) -> tuple[float, bool] | None:
    """The return of a recorded episode and whether it was won, if an environment paid it."""
    (total,) = environment_reward([reply.get("turns", ())])
    return None if total is None else (total, bool(reply["turns"][-1].get("success")))


def _is_gradable(solution: Any) -> bool:
    """Whether `accuracy` can tell a right answer. It cannot for boxes, JSON objects or prose."""
    text = solution_text(solution)
    is_structured = solution_boxes(solution) or re.search(r"""\{\s*["'][^"']*["']\s*:""", text)
    return not (flaw_of(solution) or is_structured or is_prose(text))


def _no_log(name: str, value: Any) -> None:
    """Discard a value: TRL's logging hooks have nowhere to write outside a training step."""


def majority_is_right(prediction: Prediction) -> bool:
    """Whether the commonest answer among the scored samples is right.

    Equal answers vote together however they are written. A tie goes to the one that was drawn first.
    """
    solution, *others = accepted_answers(prediction["solution"])
    options = prediction.get("option_texts") or options_in(prediction.get("question") or "")  # format 2 recorded none
    # Answers that all equal one solution equal each other. Under a tolerance, such as IoU's, they need not.
    right_ones_agree = next(iter(prediction["rewards"])) == "accuracy_reward" and not others
    answered = [one for one in prediction.get("samples", ()) if None not in (one["answer"], one["correct"])]
    meaning_of = functools.cache(lambda answer: meaning(answer, solution, options))
    camps: dict[Hashable, list[Prediction]] = defaultdict(list)
    for sample in answered:
        camps[None if right_ones_agree and sample["correct"] else meaning_of(sample["answer"])].append(sample)
    return bool(camps and max(camps.values(), key=len)[0]["correct"])


def meaning(answer: str, solution: str, options: Sequence[str] = ()) -> Hashable:
    """Return a key that equal answers share, so that many can be grouped without comparing each pair."""
    if max(len(answer), len(solution)) > LONGEST_ANSWER:
        return answer
    if options or listed_letters(solution):
        with suppress(CheckStopped):  # grading has counted it
            by_letter = dict(zip(LETTERS, options or [""] * len(LETTERS), strict=False))
            if letters := chosen_options(Answer(answer), by_letter, ""):
                return frozenset(letters)
    return _key(read_answer(Answer(answer), read_value(solution), "") or read_value(answer))


def _key(value: Value) -> Hashable:
    if isinstance(value, Number):
        return (_rounded(value.value) or value.latex,)
    if isinstance(value, Several):
        return tuple(map(_key, value.items))
    if isinstance(value, Formula):
        parts = re.split("([=,<>≠≤≥])", value.latex)
        return tuple(_rounded(value_of(part, at=1)) or part.replace(" ", "") for part in parts)
    return value.words


def _rounded(value: Real | None) -> str | None:
    if isinstance(value, Fraction) and value and not 1e-9 < abs(value) < 1e9:  # where rounding would join neighbours
        return f"{value.numerator:x}/{value.denominator:x}"
    return None if value is None or math.isnan(value) else f"{value + 0.0:.11g}"

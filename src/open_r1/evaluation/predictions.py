"""From a model's replies to the records of `predictions.jsonl`. Needs no torch, so that regrading is quick."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from open_r1.data.example import Place
from open_r1.rewards.answers import extract_answer
from open_r1.rewards.blocks import is_well_formed
from open_r1.rewards.builtin import accuracy_reward, grade
from open_r1.rewards.guards import guarded, reward_names
from open_r1.rewards.lookup import Reward

Prediction = dict[str, Any]

SIZE_COLUMNS = ("original_image_sizes", "seen_image_sizes")


@dataclass(frozen=True)
class Reply:
    completion: str
    completion_ids: list[int]
    cut_off: bool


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


@dataclass(frozen=True)
class Grader:
    """A reply is correct if the first of `rewards` pays at least `threshold` for it."""

    rewards: Sequence[Reward] = (accuracy_reward,)
    threshold: float = 0.5
    trainer_state: Any = None

    def predictions(self, rows: Sequence[AnsweredRow]) -> list[Prediction]:
        paid = iter(self._rewards(rows))
        predictions = []
        for row in rows:
            greedy, *samples = (self._graded(row, reply, next(paid)) for reply in row.replies)
            about = {"question": row.question, "solution": row.solution, "asks_for_tags": row.asks_for_tags}
            about["image_digest"] = row.image_digest
            sizes = {name: row.columns[name] for name in SIZE_COLUMNS if name in row.columns}
            predictions.append(asdict(row.place) | about | greedy | sizes | ({"samples": samples} if samples else {}))
        return predictions

    def _rewards(self, rows: Sequence[AnsweredRow]) -> list[dict[str, float | None]]:
        pairs = [(row, reply) for row in rows for reply in row.replies]
        arguments = {name: [row.columns.get(name) for row, _ in pairs] for name in {"solution", *rows[0].columns}} | {
            "prompts": [row.prompt for row, _ in pairs],
            "completions": [
                reply.completion
                if isinstance(row.prompt, str)
                else [{"role": "assistant", "content": reply.completion}]
                for row, reply in pairs
            ],
            "completion_ids": [reply.completion_ids for _, reply in pairs],
        }
        for name in ("prompt", "completion"):  # as in TRL
            arguments.pop(name, None)
        others = {"trainer_state": self.trainer_state, "log_extra": _no_log, "log_metric": _no_log}
        by_name = {}
        for reward, name in zip(self.rewards, reward_names(self.rewards), strict=True):
            values = guarded(reward, name, [row.place for row, _ in pairs])(**arguments | others)
            by_name[name] = asyncio.run(values) if inspect.iscoroutine(values) else values
        return [dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True)]

    def _graded(self, row: AnsweredRow, reply: Reply, rewards: dict[str, float | None]) -> dict[str, Any]:
        answer, stopped = extract_answer(reply.completion), False
        if self.rewards[0] is accuracy_reward and row.solution is not None:
            answer, _, stopped = grade(reply.completion, row.solution)
        deciding = next(iter(rewards.values()))
        return {
            "completion": reply.completion,
            "answer": answer,
            "correct": None if deciding is None else deciding >= self.threshold,
            "well_formed": is_well_formed(reply.completion) if row.asks_for_tags else answer is not None,
            "cut_off": reply.cut_off,
            "stopped": stopped,
            "rewards": rewards,
            "completion_ids": reply.completion_ids,
        }


def _no_log(name: str, value: Any) -> None:
    """TRL's logging hooks have nowhere to write outside a training step."""

"""Greedy answers to a dataset, and what they add up to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from tqdm import tqdm

from open_r1.data.example import Example
from open_r1.data.images import load_image
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.screening import ScreenedRows
from open_r1.rewards.answers import solution_text
from open_r1.rewards.builtin import grade
from open_r1.rollout.sampler import Sampler


@dataclass(frozen=True)
class Prediction:
    row: int
    completion: str
    answer: str | None
    solution: Any
    correct: bool
    cut_off: bool


def predict(
    model: nn.Module, encoder: PromptEncoder, sampler: Sampler, rows: ScreenedRows, batch_size: int
) -> Iterator[Prediction]:
    with tqdm(total=len(rows.usable), desc="Evaluating", unit="row") as progress:
        for start in range(0, len(rows.usable), batch_size):
            examples = [rows.examples[row] for row in rows.usable[start : start + batch_size]]
            groups = sampler.sample(model, [_encode(encoder, example) for example in examples], count=1)
            for example, group in zip(examples, groups, strict=True):
                (tokens,) = group.completions
                completion = encoder.tokenizer.decode(tokens, skip_special_tokens=True)
                answer, correct = grade(completion, example.solution)
                cut_off = tokens[-1] not in sampler.settings.eos_token_id
                yield Prediction(example.place.row, completion, answer, example.solution, correct, cut_off)
            progress.update(len(examples))


def tally(predictions: Sequence[Prediction]) -> dict[str, Any]:
    correct, total = sum(prediction.correct for prediction in predictions), len(predictions)
    ((commonest, count),) = Counter(solution_text(prediction.solution) for prediction in predictions).most_common(1)
    return {
        "accuracy": correct / total,
        "correct": correct,
        "total": total,
        "unanswered": sum(prediction.answer is None for prediction in predictions),
        "cut_off": sum(prediction.cut_off for prediction in predictions),
        "best_constant_answer": commonest,
        "best_constant_accuracy": count / total,
    }


def _encode(encoder: PromptEncoder, example: Example) -> Prompt:
    with example.place.named_in_errors():
        return encoder.encode(example.prompt, [load_image(image) for image in example.images])

"""What predictions add up to, and the two files that hold an evaluation."""

import itertools
import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from open_r1.data.tables import JsonTable
from open_r1.data.tasks import task_name
from open_r1.data.turns import copy_images, save_images
from open_r1.evaluation.predictions import Prediction, majority_is_right, outcome_of
from open_r1.evaluation.score import SUCCESS, Score, left_out
from open_r1.grading.solutions import solution_text
from open_r1.rewards.compute_score import PARTS
from open_r1.utils.errors import UsageError
from open_r1.utils.files import (
    FORMAT_VERSION,
    as_recorded,
    package_versions,
    read_mapping,
    settings_of,
    write_json,
    write_records,
)
from open_r1.utils.intervals import pass_at, wilson_interval

Results = dict[str, Any]

FILES = ("results.json", "predictions.jsonl")
_NO_TASK = "(no task)"
HOW_IT_WAS_ASKED = (
    "question_template",
    "system_prompt",
    "chat_template_kwargs",
    "task_templates",
    "think_tag",
    "box_order",
    "min_pixels",
    "max_pixels",
    "max_completion_length",
    "tools",
    "environment",
    "environment_kwargs",
    "keep_images",
    "history_func",
    "max_turns",
    "max_turn_length",
    "video_fps",
    "min_frames",
    "max_frames",
    "min_frame_pixels",
    "max_frame_pixels",
    "reward_funcs",
    "correct_threshold",
    "judge_model",
    "judge_prompt",
    "judge_request_kwargs",
    "judge_after_rules",
    "sampling",
)
_WHAT_WAS_SCORED = ("weights", "base_model_name_or_path", "quantization", "dtype", "use_vllm", "rows_digest")
_OF_BENCHMARKS = ("benchmark", "task_version", "lmms_eval_version")
_OF_SAMPLES = ("num_generations", "temperature", "top_p", "top_k", "seed")
logger = logging.getLogger(__name__)


def tally(predictions: Sequence[Prediction]) -> Results:
    """Sum predictions up. Rows that the deciding reward does not apply to stay out of the accuracy, and are counted."""
    judged = [prediction for prediction in predictions if prediction["correct"] is not None]
    results: Results = {
        **_totals(predictions),
        "unscored": len(predictions) - len(judged),
        "failed_rows": sum(map(has_failed, judged)),
        "format_failures": sum(map(is_format_failure, predictions)),
        "cut_off": sum(p["cut_off"] for p in predictions),
        "unanswered": sum(p["answer"] is None and not has_failed(p) for p in predictions),
        "stopped": sum(reply["stopped"] for p in predictions for reply in (p, *p.get("samples", ()))),
        "rewards": _mean_rewards(predictions),
    }
    if names := dict.fromkeys(name for prediction in predictions for name in prediction.get(PARTS, ())):
        by_row = [dict.fromkeys(names, 0.0) if has_failed(p) else p.get(PARTS, {}) for p in predictions]
        results[PARTS] = {name: _mean([parts.get(name) for parts in by_row]) for name in names}
    if any("turns" in prediction for prediction in predictions):
        answers = [[turn for turn in p.get("turns", ())[1:] if turn["role"] != "assistant"] for p in predictions]
        results["tool_use_ratio"] = statistics.fmean(map(bool, answers))
        results["tool_errors"] = sum(turn.get("is_error", False) for turns in answers for turn in turns)
        results["cut_off_turns"] = sum(turn.get("cut_off", False) for p in predictions for turn in p.get("turns", ()))
    if any(map(outcome_of, predictions)):
        results |= _of_games(predictions)
    if tasks := by_task(predictions):
        results["by_task"] = {
            name: _totals(in_task) | {"rewards": _mean_rewards(in_task)} for name, in_task in tasks.items()
        }
        for name in ("score", "accuracy"):
            results[f"task_mean_{name}"] = _mean([totals[name] for totals in results["by_task"].values()])
    asked = [prediction for prediction in judged if not has_failed(prediction)]
    if asked and all(next(iter(p["rewards"])) == "accuracy_reward" for p in asked):
        ((commonest, count),) = Counter(solution_text(p["solution"]) for p in asked).most_common(1)
        results |= {"best_constant_answer": commonest, "best_constant_accuracy": count / len(judged)}
    if asked and "samples" in asked[0]:
        drawn = len(asked[0]["samples"])
        ks = sorted({2**power for power in range(drawn.bit_length())} | {drawn})
        results["pass_at_k"] = {str(k): _mean([_pass_at(k, prediction) for prediction in judged]) for k in ks}
        if results["metric"] != SUCCESS:  # last moves are no answers to vote on
            results["majority_accuracy"] = _mean(list(map(majority_is_right, judged)))
    return results


def _of_games(predictions: Sequence[Prediction]) -> Results:
    """The greedy episodes' outcomes. A bad row, and an episode in which no step was paid, count as lost."""
    outcomes = [outcome_of(prediction) for prediction in predictions]
    wins = sum(outcome is not None and outcome[1] for outcome in outcomes)
    played = [p for p in predictions if "turns" in p]
    firsts = [(prediction, prediction["turns"][0]) for prediction in played]
    starts = {(turn["text"], *turn["images"]) if turn["role"] == "user" else row_identity(p) for p, turn in firsts}
    return {
        "success_rate": wins / len(outcomes),
        "success_interval": wilson_interval(wins, len(outcomes)),
        "mean_return": statistics.fmean(outcome[0] for outcome in outcomes if outcome is not None),
        "mean_turns": statistics.fmean(sum(turn["role"] == "assistant" for turn in p["turns"]) for p in played),
        "levels": len(played),
        "distinct_starts": len(starts),
    }


def row_identity(prediction: Prediction) -> tuple[object, ...]:
    """What must be equal for two predictions to be of the same row."""
    return prediction.get("question"), prediction.get("image_digest"), solution_text(prediction["solution"])


def has_failed(prediction: Prediction) -> bool:
    """Whether the row was bad, and counts as wrong without having been asked."""
    return "not_asked" in prediction


def is_format_failure(prediction: Prediction) -> bool:
    last_turn = (prediction.get("turns") or [{}])[-1]
    return not (prediction.get("well_formed", True) or prediction.get("cut_off") or last_turn.get("cut_off"))


def by_task(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    """Group predictions by task. Empty unless some row has a task."""
    tasks = defaultdict(list)
    for prediction in predictions:
        tasks[task_name(prediction.get("task")) or _NO_TASK].append(prediction)
    return {} if tasks.keys() == {_NO_TASK} else dict(sorted(tasks.items()))


def summed_up(predictions: Sequence[Prediction], settings: Mapping[str, Any]) -> Results:
    """The content of `results.json`."""
    results = tally(predictions) | {"rows_digest": _digest(p for p in predictions if p["correct"] is not None)}
    results["left_out"] = left_out({**settings, **results})
    return results | {name: value for name, value in settings.items() if name not in results}


def counts_of_answers(predictions: Sequence[Prediction]) -> Results:
    """Count a benchmark's rows, which have no verdicts of ours."""
    return {
        "total": len(predictions),
        "failed_rows": sum(map(has_failed, predictions)),
        "cut_off": sum(p["cut_off"] for p in predictions),
        "unanswered": sum(not p["answer"] and not has_failed(p) for p in predictions),
        "rows_digest": _digest(predictions),
    }


def _digest(predictions: Iterable[Prediction]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(list(map(row_identity, predictions))).encode())


def write(
    folder: Path,
    predictions: Sequence[Prediction],
    results: Results,
    keeps_other: bool = False,
    companions: Sequence[str] = (),
) -> None:
    """Write both files. With `keeps_other`, those of another evaluation are set aside, with their `companions`."""
    if keeps_other and not _repeats(as_recorded(results), folder / "results.json"):
        set_aside(folder, [*FILES, *companions])
    (folder / "results.json").unlink(missing_ok=True)  # or a kill could leave it beside other predictions
    save_images(predictions, folder)
    write_records(folder / "predictions.jsonl", predictions)
    write_json(folder / "results.json", {"format_version": FORMAT_VERSION, **results, "versions": package_versions()})


def save(
    folder: Path, predictions: Sequence[Prediction], settings: Mapping[str, Any], keeps_other: bool = False
) -> Results:
    """Sum graded predictions up, and write both files."""
    write(folder, predictions, results := summed_up(predictions, settings), keeps_other)
    return results


def load(path: Path) -> tuple[list[Prediction], Results]:
    """The predictions in an evaluation's folder or file, and its results if they stand beside them."""
    file = path / "predictions.jsonl" if path.is_dir() else path
    if not file.is_file():
        inside = [str(found.parent) for found in sorted(path.glob("*/predictions.jsonl"))] if path.is_dir() else []
        advice = f"Name one of {', '.join(inside)}." if inside else "Name a folder that open-r1 eval wrote."
        raise UsageError(f"{file} does not exist. {advice}")
    table, predictions = JsonTable(file), []
    for index in range(len(table)):
        try:
            predictions.append({"row": index} | table[index])
        except UsageError as error:
            raise UsageError(f"{file}: {error}.") from error
        if not _is_prediction(predictions[-1]):
            raise UsageError(
                f"{file}: record {index} needs a `completion` and a `solution`. Its `row`, if any, must be a whole "
                "number, and each of its `samples` an object with a `completion`."
            )
    for row, count in Counter(prediction["row"] for prediction in predictions).items():
        if count > 1:
            raise UsageError(f"{file} holds row {row} {count} times.")
    if not predictions:
        raise UsageError(f"{file} holds no predictions.")
    beside = file.with_name("results.json")
    return predictions, settings_of(read_mapping(beside), beside) if beside.is_file() else {}


def has_a_score(results: object) -> bool:
    """Whether this is the content of a `results.json`, or of one of its tasks, with rows that our rewards graded."""
    correct, total = (results.get("correct"), results.get("total")) if isinstance(results, dict) else (None, None)
    return isinstance(correct, int) and isinstance(total, int) and 0 <= correct <= total and total > 0


def _repeats(results: Results, file: Path) -> bool:
    """Whether the file holds an evaluation of the same weights and rows, asked in the same way."""
    if not (file.is_file() and results.get("weights")):
        return False
    try:
        saved = read_mapping(file)
    except UsageError:  # then it is not ours
        return False
    names = (*_WHAT_WAS_SCORED, *HOW_IT_WAS_ASKED, *_OF_SAMPLES, *_OF_BENCHMARKS)
    return all(saved.get(name) == results.get(name) for name in names)


def _totals(predictions: Sequence[Prediction]) -> Results:
    verdicts = [prediction["correct"] for prediction in predictions if prediction["correct"] is not None]
    correct, total = sum(verdicts), len(verdicts)
    interval = wilson_interval(correct, total) if total else None
    metric, score, _ = Score.of_rows(predictions) or (None, None, 0)
    counts = {"interval": interval, "correct": correct, "total": total}
    return {"score": score, "metric": metric, "accuracy": correct / total if total else None, **counts}


def _pass_at(k: int, prediction: Prediction) -> float | None:
    """Estimate a row's pass@k from the samples that were scored. None if they are fewer than k."""
    verdicts = [sample["correct"] for sample in prediction.get("samples", ()) if sample["correct"] is not None]
    if has_failed(prediction):
        return 0.0
    return pass_at(k, sum(verdicts), len(verdicts)) if len(verdicts) >= k else None


def _mean_rewards(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    names = dict.fromkeys(name for prediction in predictions for name in prediction["rewards"])
    return {name: _mean([prediction["rewards"].get(name) for prediction in predictions]) for name in names}


def _is_prediction(record: Prediction) -> bool:
    samples = record.get("samples", [])
    replies = [record, *samples] if isinstance(samples, list) else [None]
    has_text = all(isinstance(reply, dict) and isinstance(reply.get("completion"), str) for reply in replies)
    return has_text and "solution" in record and isinstance(record["row"], int)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def set_aside(folder: Path, names: Sequence[str]) -> None:
    """Move those of the named files that exist to a new subfolder, `earlier-N`."""
    if not (files := [folder / name for name in names if (folder / name).exists()]):
        return
    kept = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    kept.mkdir()
    copy_images(folder, kept)
    for file in files:
        file.rename(kept / file.name)
    logger.warning(f"{folder} already held {' and '.join(file.name for file in files)}, now in {kept}.")

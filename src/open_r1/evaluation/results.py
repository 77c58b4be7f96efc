"""What predictions add up to, and the two files that hold an evaluation."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from open_r1.data.tables import JsonTable
from open_r1.data.tasks import task_name
from open_r1.data.textfiles import read_mapping
from open_r1.data.turns import save_images
from open_r1.data.videos import VideoSettings
from open_r1.errors import UsageError
from open_r1.evaluation.predictions import CORRECT_THRESHOLD, Prediction
from open_r1.evaluation.stats import pass_at, wilson_interval
from open_r1.rewards.equivalence import agree
from open_r1.rewards.solutions import read_solution, solution_text
from open_r1.runs.files import FORMAT_VERSION, package_versions, settings_of, write_json, write_records

Results = dict[str, Any]

_NO_TASK = "(no task)"
HOW_IT_WAS_ASKED = (
    "question_template",
    "system_prompt",
    "chat_template_kwargs",
    "task_templates",
    "min_pixels",
    "max_pixels",
    "max_completion_length",
    "tools",
    "environment",
    "max_turns",
    "max_turn_length",
    "video_fps",
    "max_frames",
    "max_frame_pixels",
    "reward_funcs",
    "correct_threshold",
)
_USUAL = {"reward_funcs": ["accuracy"], "correct_threshold": CORRECT_THRESHOLD, **vars(VideoSettings())}


def tally(predictions: Sequence[Prediction]) -> Results:
    """Sum predictions up. Rows that the deciding reward does not apply to stay out of the accuracy, and are counted."""
    judged = [prediction for prediction in predictions if prediction["correct"] is not None]
    results: Results = {
        **_accuracy(predictions),
        "unscored": len(predictions) - len(judged),
        "format_failures": sum(map(is_format_failure, predictions)),
        "cut_off": sum(p["cut_off"] for p in predictions),
        "unanswered": sum(p["answer"] is None for p in predictions),
        "stopped": sum(reply["stopped"] for p in predictions for reply in (p, *p.get("samples", ()))),
        "rewards": _mean_rewards(predictions),
    }
    if any("turns" in prediction for prediction in predictions):
        answers = [[turn for turn in p.get("turns", ()) if turn["role"] != "assistant"] for p in predictions]
        results["tool_use_ratio"] = statistics.fmean(map(bool, answers))
        results["tool_errors"] = sum(turn.get("is_error", False) for turns in answers for turn in turns)
    if tasks := by_task(predictions):
        results["by_task"] = {
            name: _accuracy(in_task) | {"rewards": _mean_rewards(in_task)} for name, in_task in tasks.items()
        }
        results["task_mean_accuracy"] = _mean([totals["accuracy"] for totals in results["by_task"].values()])
    if judged and all(next(iter(p["rewards"])) == "accuracy_reward" for p in judged):
        ((commonest, count),) = Counter(solution_text(p["solution"]) for p in judged).most_common(1)
        results |= {"best_constant_answer": commonest, "best_constant_accuracy": count / len(judged)}
    if judged and "samples" in judged[0]:
        drawn = len(judged[0]["samples"])
        right = [sum(bool(sample["correct"]) for sample in p["samples"]) for p in judged]
        ks = sorted({2**power for power in range(drawn.bit_length())} | {drawn})
        results["pass_at_k"] = {str(k): _mean([pass_at(k, count, drawn) for count in right]) for k in ks}
        results["majority_accuracy"] = _mean([_majority_is_right(prediction) for prediction in judged])
    return results


def row_identity(prediction: Prediction) -> tuple[object, ...]:
    """What must be equal for two predictions to be of the same row."""
    return prediction.get("question"), prediction.get("image_digest"), solution_text(prediction["solution"])


def is_format_failure(prediction: Prediction) -> bool:
    return not prediction.get("well_formed", True) and not prediction.get("cut_off")


def by_task(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    """Group predictions by task. Empty unless some row has a task."""
    tasks = defaultdict(list)
    for prediction in predictions:
        tasks[task_name(prediction.get("task")) or _NO_TASK].append(prediction)
    return {} if tasks.keys() == {_NO_TASK} else dict(sorted(tasks.items()))


def save(folder: Path, predictions: Sequence[Prediction], settings: Mapping[str, Any]) -> Results:
    rows = [row_identity(prediction) for prediction in predictions if prediction["correct"] is not None]
    results = tally(predictions) | {"rows_digest": xxhash.xxh3_64_hexdigest(ascii(rows).encode())}
    results |= {name: value for name, value in settings.items() if name not in results}
    (folder / "results.json").unlink(missing_ok=True)  # or a kill could leave it beside other predictions
    save_images(predictions, folder)
    write_records(folder / "predictions.jsonl", predictions)
    write_json(folder / "results.json", {"format_version": FORMAT_VERSION, **results, "versions": package_versions()})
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


def describe(results: Results) -> str:
    lines = []
    if results["total"]:
        lines.append(f"accuracy {_in_words(results)}")
    if results["total"] and len(tasks := results.get("by_task", {})) > 1:
        lines += [f"  {name}: {_in_words(totals) if totals['total'] else 'unscored'}" for name, totals in tasks.items()]
        lines.append(f"  mean over tasks: {results['task_mean_accuracy']:.1%}")
    counts = [f"{results['format_failures']} format failures", f"{results['cut_off']} cut off"]
    counts += [f"{results['tool_use_ratio']:.0%} used a tool"] if "tool_use_ratio" in results else []
    rare = {
        "checks stopped": results["stopped"],
        "tool errors": results.get("tool_errors"),
        "rows unscored": results["unscored"],
        "bad rows skipped": len(results.get("skipped_rows", ())),
    }
    lines.append(", ".join(counts + [f"{count} {what}" for what, count in rare.items() if count]))
    if "best_constant_accuracy" in results:
        lines.append(f"the best constant answer scores {results['best_constant_accuracy']:.1%}")
    if "pass_at_k" in results:
        passes = [f"pass@{k} {share:.1%}" for k, share in results["pass_at_k"].items()]
        lines.append(f"sampled: {', '.join(passes)}, majority vote {results['majority_accuracy']:.1%}")
    means = {name: mean for name, mean in results["rewards"].items() if name != "accuracy_reward" and mean is not None}
    lines += [f"mean {name} {mean:.4g}" for name, mean in means.items()]
    return "\n".join(lines)


def data_in_words(results: Mapping[str, Any]) -> str:
    """The scored files, each with its folder, since many are called test.jsonl."""
    sources = results.get("sources")
    return ", ".join("/".join(Path(str(source)).parts[-2:]) for source in sources) if isinstance(sources, list) else ""


def asked_in_words(results: Mapping[str, Any]) -> str:
    """The template and the limits that an evaluation was made with."""
    parts = [f"template {results.get('question_template') or 'think'}"]
    for name in (*HOW_IT_WAS_ASKED[1:], "max_prompt_length"):
        if (value := results.get(name)) not in (None, "", {}, _USUAL.get(name)):
            parts.append(f"{name} {' '.join(map(str, value)) if isinstance(value, list) else value}")
    return "; ".join(parts)


def _accuracy(predictions: Sequence[Prediction]) -> Results:
    verdicts = [prediction["correct"] for prediction in predictions if prediction["correct"] is not None]
    correct, total = sum(verdicts), len(verdicts)
    interval = wilson_interval(correct, total) if total else None
    return {"accuracy": correct / total if total else None, "interval": interval, "correct": correct, "total": total}


def _mean_rewards(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    names = dict.fromkeys(name for prediction in predictions for name in prediction["rewards"])
    return {name: _mean([prediction["rewards"].get(name) for prediction in predictions]) for name in names}


def _in_words(totals: Results) -> str:
    low, high = totals["interval"]
    return f"{totals['accuracy']:.1%} ({totals['correct']} of {totals['total']}), 95% interval {low:.1%} to {high:.1%}"


def _is_prediction(record: Prediction) -> bool:
    samples = record.get("samples", [])
    replies = [record, *samples] if isinstance(samples, list) else [None]
    has_text = all(isinstance(reply, dict) and isinstance(reply.get("completion"), str) for reply in replies)
    return has_text and "solution" in record and isinstance(record["row"], int)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _majority_is_right(prediction: Prediction) -> bool:
    """Whether the samples' majority vote is right.

    Equal answers vote together however they are written. A tie goes to the one that was drawn first.
    """
    kind = read_solution(solution_text(prediction["solution"])).kind
    camps: list[list[Prediction]] = []
    for sample in prediction["samples"]:
        if sample["answer"] is not None:
            camp = next((camp for camp in camps if agree(sample["answer"], camp[0]["answer"], kind)), None)
            if camp is None:
                camps.append([sample])
            else:
                camp.append(sample)
    return bool(camps and max(camps, key=len)[0]["correct"])

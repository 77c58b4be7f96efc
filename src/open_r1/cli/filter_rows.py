"""`open-r1 filter`: keep the rows that a model solves at a middling rate, since the others give GRPO no signal."""

import shutil
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.data.examples import Examples
from open_r1.data.splits import Split
from open_r1.data.subsets import write_subset
from open_r1.evaluation import results
from open_r1.evaluation.predictions import Prediction
from open_r1.evaluation.score import left_out
from open_r1.grading.solutions import solution_text
from open_r1.runs.reopening import MovedDataFlags, reopen_data
from open_r1.utils.errors import UsageError
from open_r1.utils.files import make_output_dir
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

_KEPT = "kept"


@dataclass(kw_only=True)
class FilterFlags(MovedDataFlags):
    """Write the rows whose samples passed at a middling rate, as a dataset."""

    evaluation: Path = flag(REQUIRED, "A folder that open-r1 eval wrote, with --num_generations.", positional=True)
    output_dir: Path = flag(REQUIRED, "A new folder, which --dataset_name then reads.")
    min_pass_rate: float = flag(0.01, "The least share of a row's samples that must be correct.")
    max_pass_rate: float = flag(0.99, "The greatest.")


def main(argv: Sequence[str]) -> str:
    flags = parse(FilterFlags, argv, "filter")
    folder = flags.output_dir
    if not 0 <= flags.min_pass_rate <= flags.max_pass_rate <= 1:
        raise UsageError("--min_pass_rate and --max_pass_rate are shares from 0 to 1, the smaller first.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Choose another --output_dir.")
    predictions, settings = results.load(flags.evaluation)
    if "benchmark" in settings or not any("samples" in prediction for prediction in predictions):
        raise UsageError(f"{flags.evaluation} has no graded samples. Run open-r1 eval with --num_generations 8, say.")

    fates = [_fate(prediction, flags) for prediction in predictions]
    counts = Counter(fates) + Counter({"bad": left_out(settings)})
    others = ", ".join(f"{count:,} {fate}" for fate, count in counts.items() if fate != _KEPT) or "none"
    if not (kept := [prediction for prediction, fate in zip(predictions, fates, strict=True) if fate == _KEPT]):
        raise UsageError(f"No row has a pass rate from {flags.min_pass_rate:g} to {flags.max_pass_rate:g}: {others}.")
    split = Split.to_score(settings.get("dataset_split"))
    examples = reopen_data(settings, flags.dataset_name, flags.image_folder, split)
    for prediction in kept:
        _check_unchanged(examples, prediction)

    make_output_dir(folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # so that a failure leaves no part of the rows
        write_subset(examples, sorted(p["row"] for p in kept), Path(scratch), not settings.get("environment"))
        for file in Path(scratch).iterdir():
            shutil.move(file, folder)
    return f"Wrote {len(kept):,} of {counts.total():,} rows to {folder}. Left out: {others}."


def _fate(prediction: Prediction, flags: FilterFlags) -> str:
    verdicts = [sample["correct"] for sample in prediction.get("samples", ()) if sample.get("correct") is not None]
    if not verdicts:
        return "bad" if results.has_failed(prediction) else "unscored"
    rate = statistics.fmean(verdicts)
    return "too hard" if rate < flags.min_pass_rate else "too easy" if rate > flags.max_pass_rate else _KEPT


def _check_unchanged(examples: Examples, prediction: Prediction) -> None:
    example = examples[prediction["row"]] if prediction["row"] <= examples.rows[-1] else None
    scored = prediction.get("question"), solution_text(prediction["solution"])
    if example is None or (example.question, solution_text(example.solution)) != scored:
        raise UsageError(f"Row {prediction['row']} of {examples.name} is not the one that was scored. It has changed.")

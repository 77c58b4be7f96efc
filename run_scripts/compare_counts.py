"""Prints two `open-r1 eval` folders of a counting task side by side: `compare_counts.py BEFORE AFTER`."""

import json
import statistics
import sys
from pathlib import Path

from open_r1.data.textfiles import read_records
from open_r1.rewards.answers import solution_text


def describe(label: str, folder: Path) -> str:
    results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    # If replies were numbers before training too, the gain cannot have come from learning a format.
    errors = [
        abs(int(answer) - int(solution_text(prediction["solution"])))
        for prediction in read_records(folder / "predictions.jsonl")
        if (answer := (prediction["answer"] or "").rstrip(".")).isdecimal()
    ]
    off_by = f", off by {statistics.mean(errors):.2f} on average" if errors else ""
    return (
        f"{label:<21}{results['accuracy']:6.1%}  ({results['correct']} of {results['total']} held-out scenes; "
        f"{len(errors)} answers in digits{off_by})"
    )


def main(before: Path, after: Path) -> None:
    results = json.loads((after / "results.json").read_text(encoding="utf-8"))
    print(describe("before", before))
    print(describe("after", after))
    print(f"best constant answer {results['best_constant_accuracy']:6.1%}  (always {results['best_constant_answer']})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

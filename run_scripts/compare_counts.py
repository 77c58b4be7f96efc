"""Prints two `open-r1 eval` folders of a counting task side by side: `compare_counts.py BEFORE AFTER`."""

import statistics
import sys
from pathlib import Path

from open_r1.evaluation.results import load
from open_r1.grading.solutions import solution_text


def describe(label: str, folder: Path) -> str:
    predictions, results = load(folder)
    # If replies were numbers before training too, the gain cannot have come from learning a format.
    errors = [
        abs(int(answer) - int(solution_text(prediction["solution"])))
        for prediction in predictions
        if (answer := prediction["completion"].strip().rstrip(".")).isdecimal()
    ]
    off_by = f", off by {statistics.mean(errors):.2f} on average" if errors else ""
    return (
        f"{label:<21}{results['accuracy']:6.1%}  ({results['correct']} of {results['total']} held-out scenes; "
        f"{len(errors)} answers in digits{off_by})"
    )


def main(before: Path, after: Path) -> None:
    _, results = load(after)
    print(describe("before", before))
    print(describe("after", after))
    print(f"best constant answer {results['best_constant_accuracy']:6.1%}  (always {results['best_constant_answer']})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

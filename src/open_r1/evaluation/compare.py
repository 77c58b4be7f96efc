"""`open-r1 compare`: evaluations of the same rows in one table, each tested against the first."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from open_r1.errors import UsageError
from open_r1.evaluation import results
from open_r1.evaluation.predictions import Prediction
from open_r1.evaluation.stats import mcnemar_p, wilson_interval
from open_r1.flags import Parser
from open_r1.rewards.solutions import solution_text

_HEADER = ["", "accuracy", "95% interval", "format failures", "cut off", "change", "gained", "lost", "p"]


def main(argv: Sequence[str]) -> str:
    parser = Parser(prog="open-r1 compare", description="Compare evaluations of the same rows with the first one.")
    parser.add_argument("folders", nargs="+", type=Path, help="folders that open-r1 eval wrote")
    folders = parser.parse_flags(argv).folders
    if len(folders) < 2:
        raise UsageError("Name two or more folders that open-r1 eval wrote.")
    return table([(label, results.load(f)[0]) for label, f in zip(short_names(folders), folders, strict=True)])


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """The paths without the beginning that they share."""
    parts = [Path(path).absolute().parts if Path(path).exists() else Path(path).parts for path in paths]
    for kept in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(own[-kept:]).lstrip(os.sep) for own in parts])) == len(paths):
            return names
    return [f"{own[-1]}-{number}" for number, own in enumerate(parts, start=1)]


def table(evaluations: Sequence[tuple[str, Sequence[Prediction]]]) -> str:
    """A markdown table. The test is McNemar's exact one, on the rows where the two differ."""
    judged = [(label, _by_row(label, predictions)) for label, predictions in evaluations]
    first_label, first = judged[0]
    lines = [_HEADER, ["---"] * len(_HEADER)]
    for label, own in judged:
        _check_same_rows(first_label, first, label, own)
        correct = sum(p["correct"] for p in own.values())
        low, high = wilson_interval(correct, len(own))
        cells = [
            label.replace("|", "\\|"),
            f"{correct / len(own):.1%} ({correct}/{len(own)})",
            f"{low:.1%} to {high:.1%}",
        ]
        cut_off = [bool(p.get("cut_off")) for p in own.values()]
        ill_formed = [not p.get("well_formed", True) and not p.get("cut_off") for p in own.values()]
        gained = sum(own[row]["correct"] and not first[row]["correct"] for row in own)
        lost = sum(first[row]["correct"] and not own[row]["correct"] for row in own)
        change = [f"{100 * (gained - lost) / len(own):+.1f}", str(gained), str(lost), f"{mcnemar_p(gained, lost):.2g}"]
        lines.append([*cells, str(sum(ill_formed)), str(sum(cut_off)), *([""] * 4 if own is first else change)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)


def _by_row(label: str, predictions: Sequence[Prediction]) -> dict[int, Prediction]:
    judged = {prediction["row"]: prediction for prediction in predictions if prediction.get("correct") is not None}
    if not judged:
        raise UsageError(f"{label} has no graded row. open-r1 regrade grades saved predictions.")
    return judged


def _check_same_rows(
    first_label: str, first: Mapping[int, Prediction], label: str, own: Mapping[int, Prediction]
) -> None:
    def identity(prediction: Prediction | None) -> object:
        return prediction and (
            prediction.get("question"),
            prediction.get("image_digest"),
            solution_text(prediction["solution"]),
        )

    for row in sorted(first.keys() | own.keys()):
        if identity(first.get(row)) != identity(own.get(row)):
            raise UsageError(
                f"{first_label} and {label} were not scored on the same rows (row {row} differs), "
                "so they cannot be compared in pairs."
            )

"""`open-r1 eval --all_checkpoints`: a run's checkpoints in order, and the curve of their scores."""

import logging
from collections.abc import Sequence
from pathlib import Path

from open_r1.evaluation.compare import short_names
from open_r1.evaluation.results import Results, set_aside
from open_r1.evaluation.table import as_csv, line_of_results
from open_r1.modeling.weight_files import weight_files
from open_r1.runs import checkpoints, final_model
from open_r1.utils.errors import UsageError
from open_r1.utils.files import write_text

logger = logging.getLogger(__name__)


def models_to_score(names: Sequence[str], all_checkpoints: bool) -> dict[str, str]:
    """The models by their labels. An only model has an empty one."""
    saved = {name: _checkpoints_in(Path(name)) for name in names}
    if not all_checkpoints:
        for name in names:
            if saved[name] and not weight_files(Path(name)):
                raise UsageError(f"{name} has no final model yet. Name {saved[name][-1]}, or add --all_checkpoints.")
        return dict(zip(short_names(names) if len(names) > 1 else [""], names, strict=True))
    if not any(saved.values()):
        raise UsageError(f"--all_checkpoints: {' and '.join(names)} holds no checkpoint-N. Train with --save_steps.")
    models: dict[str, str] = {}
    has_several_runs = sum(map(bool, saved.values())) > 1
    for label, name in zip(short_names(names), names, strict=True):
        if not saved[name]:  # such as a baseline
            models[label] = name
            continue
        prefix = f"{label}/" if has_several_runs else ""
        models |= {prefix + folder.name: str(folder) for folder in saved[name]}
        step = final_model.manifest(Path(name)).get("step", -1)
        if weight_files(Path(name)) and step not in map(checkpoints.step_of, saved[name]):
            models[f"{prefix}final"] = name
    return models


def curve_of(labels: Sequence[str], scored: Sequence[Results]) -> str:
    """List evaluations of the same rows with their steps, as CSV."""
    lines = []
    for label, results in zip(labels, scored, strict=True):
        if not results["total"]:
            continue
        name = Path(results["model_name_or_path"]).name
        step = name.removeprefix("checkpoint-") if name.startswith("checkpoint-") else None
        step = step or (results["training"] or {}).get("step", "")
        lines.append(line_of_results(label, results, {"step": str(step)}))
    return as_csv(lines) if lines else ""


def save_curve(folder: Path, curve: str) -> None:
    if not curve:
        return
    file, text = folder / "curve.csv", f"{curve}\n"
    if file.is_file() and not text.encode().startswith(file.read_bytes()):  # a longer curve loses nothing
        set_aside(folder, [file.name])
    write_text(file, text)
    logger.info(f"The curve is in {file}, and open-r1 report draws it.")


def _checkpoints_in(folder: Path) -> list[Path]:
    return [found for found in reversed(checkpoints.after(-1, folder)) if weight_files(found)]

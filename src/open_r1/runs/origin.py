"""The model that a run started from, known by its weights. It is the run's reference, and an adapter's base."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_r1.modeling.loading import weights_folder
from open_r1.modeling.weight_files import weights_digest
from open_r1.runs import checkpoints, final_model
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_ADVICE = "Name a copy of that model with --model_name_or_path, or start a new run."


@dataclass(frozen=True)
class Origin:
    name: str  # an absolute path, or a Hub name
    weights: str | None  # their digest; None for a model that was never saved

    @classmethod
    def of(cls, name: str, processes: Processes, hub_options: Mapping[str, Any]) -> "Origin":
        """Every process calls this."""
        folder = weights_folder(name, **hub_options)
        return cls(
            str(Path(name).resolve()) if name and Path(name).exists() else name,
            weights_digest(folder, processes) if folder else None,
        )


def resumed_origin(
    given: Origin,
    checkpoint: Path,
    saved: Mapping[str, Any],
    is_base: bool,
    is_reference: bool,
    look_up: Callable[[str], Origin],
) -> Origin:
    """Where the run's first model is now. `given` must be that model or, if it is no adapter's base, a later one."""
    if not saved.get("origin", {}).get("weights"):  # version 1 kept the reference's name, and no more
        name = saved.get("reference") or given.name
        if Path(name).is_absolute() and not Path(name).exists():
            if is_reference and checkpoint.resolve().parent in (Path(given.name), Path(given.name).parent):
                raise UsageError(f"{checkpoint} cannot be resumed: its reference model, {name}, is gone. {_ADVICE}")
            logger.warning(f"The run's reference model, {name}, is gone. Using {given.name}.")
            return given
        return look_up(name)
    first = Origin(**saved["origin"])
    if given.weights in (first.weights, None):
        return Origin(given.name or first.name, first.weights)
    if is_base or not _descends_from(Path(given.name), first):
        which = "its weights have changed since" if given.name == first.name else f"{given.name} has other weights"
        raise UsageError(f"{checkpoint} cannot be resumed: its run started from {first.name}, and {which}. {_ADVICE}")
    if is_reference and look_up(first.name).weights != first.weights:
        raise UsageError(
            f"{checkpoint} cannot be resumed: its reference model, {first.name}, is gone or has changed. {_ADVICE}"
        )
    return first


def _descends_from(model: Path, first: Origin) -> bool:
    saved = checkpoints.manifest(model) or final_model.manifest(model)
    return saved.get("origin", {}).get("weights") == first.weights

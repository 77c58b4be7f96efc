"""Whether a run may start where it was told to: in that folder, and from that checkpoint."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.screening import ScreenedRows
from open_r1.runs.checkpoints import manifest
from open_r1.runs.folder import RunFolder, make_output_dir
from open_r1.trainer.config import data_seed


def replaces_a_run(args: Any, models: Mapping[str, Sequence[str]], checkpoint: str | None, overwrite: bool) -> bool:
    """Whether `output_dir` holds another run, which is refused unless `overwrite` allows it."""
    make_output_dir(args.output_dir)
    folder = RunFolder(args.output_dir)
    resumes_this_run = checkpoint is not None and Path(checkpoint).resolve().parent == folder.path.resolve()
    starts_again = str(args.resume_from_checkpoint).lower() == "auto" and not folder.holds_weights()
    holds_another = folder.holds_a_run() and not (resumes_this_run or starts_again)
    if holds_another and not overwrite:
        raise UsageError(
            f"--output_dir {args.output_dir} already holds a run. Choose another folder, continue it with "
            "--resume_from_checkpoint true, or replace it with --overwrite_output_dir."
        )
    for flag, model in ((flag, Path(name)) for flag, names in models.items() for name in names if holds_another):
        if model.is_dir() and model.resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"--overwrite_output_dir would delete {flag} {model}. Choose another folder.")
    return holds_another


def describe_layout(
    args: Any, command: str, rows: ScreenedRows, uses_peft: bool, order: Mapping[str, Any]
) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued."""
    engine = Engine.of(args)
    return {
        "processes": engine.processes,
        "state": {
            "the trainer": command,
            "the engine": "DDP or one process" if engine.is_plain else f"{engine.name} on {engine.processes} processes",
            "--use_peft": uses_peft,
            "--optim": "pure_bf16" if getattr(args, "pure_bf16", False) else args.optim.value.removesuffix("_fused"),
        },
        "order": {
            "the usable rows": f"{len(rows.usable)} ({hashlib.sha256(str(rows.usable).encode()).hexdigest()[:8]})",
            **order,
            "--data_seed": data_seed(args) if args.shuffle_dataset else None,
        },
    }


def check_layout(checkpoint: str | Path, layout: dict[str, Any], ignore_data_skip: bool) -> None:
    saved = manifest(checkpoint)
    advice = {
        "state": "To start a new run from its weights, pass it as --model_name_or_path.",
        "order": "Rows would be repeated or missed. To go on from the start of the epoch, add --ignore_data_skip.",
    }
    for part in ("state",) if ignore_data_skip else ("state", "order"):
        for name, then in saved.get(part, {}).items():
            if (now := layout[part].get(name, then)) != then:
                raise UsageError(f"{checkpoint} cannot be resumed: {name} was {then}, and is now {now}. {advice[part]}")

"""Whether a run may start where it was told to: in that folder, and from that checkpoint."""

import hashlib
from pathlib import Path
from typing import Any

import trl

from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.screening import ScreenedRows
from open_r1.runs.checkpoints import manifest
from open_r1.runs.folder import RunFolder, make_output_dir


def replaces_a_run(args: trl.GRPOConfig, model: str, checkpoint: str | None, overwrite: bool) -> bool:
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
    if holds_another and Path(model).resolve().is_relative_to(folder.path.resolve()) and Path(model).exists():
        raise UsageError(f"--overwrite_output_dir would delete --model_name_or_path {model}. Choose another folder.")
    return holds_another


def describe_layout(args: trl.GRPOConfig, rows: ScreenedRows, uses_peft: bool) -> dict[str, Any]:
    """What must stay the same for a checkpoint to be continued."""
    engine = Engine.of(args)
    completions_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return {
        "processes": engine.processes,
        "state": {
            "the engine": "DDP or one process" if engine.is_plain else f"{engine.name} on {engine.processes} processes",
            "--use_peft": uses_peft,
            "--optim": "pure_bf16" if getattr(args, "pure_bf16", False) else args.optim.value.removesuffix("_fused"),
        },
        "order": {
            "the usable rows": f"{len(rows.usable)} ({hashlib.sha256(str(rows.usable).encode()).hexdigest()[:8]})",
            "the prompts sampled together": args.generation_batch_size // args.num_generations,
            "the completions in a step": completions_per_step,
            "--num_generations": args.num_generations,
            "--num_iterations": args.num_iterations,
            "--data_seed": (args.seed if args.data_seed is None else args.data_seed) if args.shuffle_dataset else None,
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

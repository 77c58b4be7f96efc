"""Where a run starts: from nothing, or from a checkpoint."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from open_r1.errors import UsageError
from open_r1.runs.folder import RunFolder, make_output_dir


def replaces_a_run(args: TrainingArguments, model: str, checkpoint: str | None, overwrite: bool) -> bool:
    """Whether `output_dir` holds another run, which is refused unless `overwrite` allows it."""
    resumes_this_run = checkpoint is not None and Path(checkpoint).resolve().parent == Path(args.output_dir).resolve()
    holds_another = RunFolder(args.output_dir).holds_a_run() and not resumes_this_run
    if holds_another and not overwrite:
        raise UsageError(
            f"--output_dir {args.output_dir} already holds a run. Choose another folder, continue it with "
            "--resume_from_checkpoint true, or replace it with --overwrite_output_dir."
        )
    if holds_another and Path(model).resolve().is_relative_to(Path(args.output_dir).resolve()) and Path(model).exists():
        raise UsageError(f"--overwrite_output_dir would delete --model_name_or_path {model}. Choose another folder.")
    return holds_another


@contextmanager
def saving_under_live_names(model: PreTrainedModel) -> Iterator[None]:
    """transformers saves Qwen2-VL under its legacy names, and on resuming finds none of them and carries on."""
    model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


def find_checkpoint(args: TrainingArguments) -> str | None:
    """The folder that `--resume_from_checkpoint` means."""
    make_output_dir(args.output_dir)
    given = str(args.resume_from_checkpoint)
    if given.lower() in ("none", "false"):
        return None
    checkpoint = get_last_checkpoint(args.output_dir) if given.lower() == "true" else given
    if checkpoint is None:
        raise UsageError(f"--resume_from_checkpoint true: {args.output_dir} holds no checkpoint-N folder.")
    if not Path(checkpoint, "trainer_state.json").is_file():
        raise UsageError(f"--resume_from_checkpoint: {checkpoint} is not a complete checkpoint folder.")
    if not any(any(Path(checkpoint).glob(pattern)) for pattern in ("optimizer*", "global_step*")):
        raise UsageError(
            f"--resume_from_checkpoint: {checkpoint} holds weights only (--save_only_model), so its run cannot "
            "continue. To start a new run from those weights, pass it as --model_name_or_path."
        )
    return checkpoint

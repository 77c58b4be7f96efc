"""Saving a checkpoint whole or not at all."""

import functools
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from open_r1.errors import UsageError, first_line
from open_r1.overrides import replaced
from open_r1.runs import checkpoints


class CheckpointWriter:
    """Saves into a draft. Only once every process has written its part does that replace anything."""

    def __init__(self, trainer: Any) -> None:
        self.drafts: Path | None = None  # while it saves: the folder that transformers must take for the run's
        self.last_saved_step = -1
        self._trainer = trainer

    def save(self, run_folder: Path, write: Callable[[Path], None], manifest: Mapping[str, Any]) -> None:
        """Every process calls this, and `write` with the draft's folder."""
        args, state, accelerator = self._trainer.args, self._trainer.state, self._trainer.accelerator
        draft, best = run_folder / checkpoints.DRAFTS / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        if args.should_save and draft.parent.exists():
            shutil.rmtree(draft.parent)
        accelerator.wait_for_everyone()
        try:
            with (
                replaced(self, drafts=draft.parent),
                replaced(args, save_total_limit=None, push_to_hub=False),
                _under_live_names(accelerator.unwrap_model(self._trainer.model)),
            ):
                write(draft)
            accelerator.wait_for_everyone()
            if state.best_model_checkpoint != best:
                state.best_model_checkpoint = str(run_folder / draft.name)
            if args.should_save:
                state.save_to_json(draft / "trainer_state.json")
                folder = checkpoints.publish(draft, run_folder, manifest)
        except (OSError, SafetensorError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # not torch.save's writer
                raise
            shutil.rmtree(draft.parent, ignore_errors=True)
            raise UsageError(
                f"Could not save {draft.name} in {run_folder}: {first_line(error)}. Earlier checkpoints are intact. "
                "If the disk is full, make room; then continue with --resume_from_checkpoint true."
            ) from error
        if args.should_save:
            checkpoints.remove_old(folder, args.save_total_limit, state.best_model_checkpoint)
        accelerator.wait_for_everyone()
        self.last_saved_step = state.global_step
        if args.push_to_hub:
            self._trainer._push_from_checkpoint(str(run_folder / draft.name))


@contextmanager
def _under_live_names(model: Any) -> Iterator[None]:
    """transformers saves Qwen2-VL under its legacy names, and on resuming finds none of them and carries on."""
    if not isinstance(model, transformers.PreTrainedModel):
        yield
        return
    model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained

"""Saving a checkpoint or the final model, whole or not at all, and saving first when a run must end early."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from accelerate import Accelerator
from safetensors import SafetensorError
from torch import nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from open_r1.distributed.backend import Backend
from open_r1.distributed.interruptions import Interruptions, stopped_by
from open_r1.patches import saving_under_live_names
from open_r1.runs import card_edits, checkpoints, final_model
from open_r1.runs.drafts import DRAFTS
from open_r1.runs.folder import RunFolder
from open_r1.runs.privacy import secrets_unpicklable
from open_r1.utils.errors import CannotContinue, UsageError, first_line
from open_r1.utils.patching import replaced
from open_r1.utils.processes import Processes

Describe = Callable[[Path], Mapping[str, Any]]  # a finished draft, for its manifest
_CONTINUE = "Continue with --resume_from_checkpoint true."
Rewind = Callable[[], None]


class CheckpointWriter:
    """Saves into a draft. Only once every process has written its part does that replace anything."""

    def __init__(self, args: transformers.TrainingArguments, accelerator: Accelerator) -> None:
        self.drafts: Path | None = None  # while it saves: the folder that transformers must take for the run's
        self.last_saved_step = -1  # of a checkpoint that can be resumed
        self._args, self._accelerator = args, accelerator

    def save(
        self,
        model: nn.Module,
        state: transformers.TrainerState,
        run_folder: Path,
        write: Callable[[Path], None],
        describe: Describe,
    ) -> None:
        """Save a checkpoint, by calling `write` with its draft's folder. Every process calls this."""
        args, accelerator = self._args, self._accelerator
        draft, best = run_folder / DRAFTS / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        with self._drafting(draft, draft.name, is_collective=True):
            with (
                replaced(self, drafts=draft.parent),
                replaced(args, save_total_limit=None, push_to_hub=False),
                saving_under_live_names(accelerator.unwrap_model(model)),
            ):
                write(draft)
            accelerator.wait_for_everyone()
            if state.best_model_checkpoint != best:
                state.best_model_checkpoint = str(run_folder / draft.name)
            if args.should_save:
                state.save_to_json(draft / "trainer_state.json")
                folder = checkpoints.publish(draft, run_folder, describe(draft))
        if args.should_save:
            checkpoints.remove_old(folder, args.save_total_limit, state.best_model_checkpoint)
        accelerator.wait_for_everyone()
        self.last_saved_step = self.last_saved_step if args.save_only_model else state.global_step

    def save_model(self, folder: Path, is_the_runs: bool, write: Callable[[Path], None], describe: Describe) -> None:
        """As `save`, for the weights alone. In a folder that is not the run's, they replace what has their names."""
        draft, accelerator = final_model.new_draft(folder), self._accelerator
        is_collective = Backend.of(self._args).zero_stage == 3  # otherwise a caller may save from one process
        with self._drafting(draft, "the model", is_collective):
            write(draft)
            if is_collective:
                accelerator.wait_for_everyone()
            if self._args.should_save:
                about = describe(draft)
                card_edits.keep_card(folder, draft)
                if is_the_runs:
                    RunFolder(folder).make_room_for(draft)
                final_model.publish(draft, about)

    @contextmanager
    def _drafting(self, draft: Path, what: str, is_collective: bool) -> Iterator[None]:
        folder = RunFolder(draft.parent.parent)
        try:
            if self._args.should_save:
                folder.finish_saving()
            if is_collective:
                self._accelerator.wait_for_everyone()
            with secrets_unpicklable(self._args):
                yield
        except Exception as error:
            # torch's writer and the tokenizer's raise plain errors.
            is_writers = "inline_container" in str(error) or "(os error " in str(error)
            if not (is_writers or isinstance(error, OSError | SafetensorError)):
                raise
            with suppress(OSError):  # the next job in the folder tries again
                folder.finish_saving()
            raise UsageError(
                f"Could not save {what} in {folder.path}: {first_line(error)}. What was saved before is intact. "
                "If the disk is full, make room; then continue with --resume_from_checkpoint true."
            ) from error


class Stopper:
    """Saves and stops one call of `train`. Every process makes the same calls."""

    def __init__(
        self, args: TrainingArguments, interruptions: Interruptions, folder: RunFolder, save: Callable[[], None]
    ) -> None:
        """`save` writes a checkpoint that can be resumed, unless the last step has one."""
        self._args, self._interruptions, self._folder, self._save = args, interruptions, folder, save
        self._processes = Processes.of(args)
        self._step, self._rewinds = 0, list[Rewind]()  # the last finished step, and what goes back to its end

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """Save the finished steps if the run inside cannot continue. An unfinished one has changed no weight."""
        with self._interruptions.catching_signals():
            try:
                yield
            except CannotContinue as failure:
                message = f"{failure}{self._save_finished_steps(failure)}"
                received = self._interruptions.signal_of_any()
                raise (type(stopped_by(received, "")) if received else type(failure))(message) from failure

    @contextmanager
    def ending_a_step(self, state: TrainerState, control: TrainerControl, rewinds: list[Rewind]) -> Iterator[None]:
        """Log, validate and save a step inside. A signal at the last step lets the run finish."""
        args, self._step, self._rewinds = self._args, state.global_step, rewinds
        has_more = state.global_step < state.max_steps
        if stops := self._interruptions.signal_of_any() is not None and has_more:
            control.should_log, control.should_save = True, True
        with replaced(args, save_only_model=args.save_only_model and not stops):
            yield
        reasons = self._interruptions.received, self._folder.failure
        signals, failures = zip(*self._processes.gather(reasons), strict=True)
        if failure := next(filter(None, failures), None):
            raise CannotContinue(failure)
        if has_more and (received := next(filter(None, signals), None)):
            self._save()
            raise stopped_by(received, f" after step {self._step}, which is saved in {args.output_dir}. {_CONTINUE}")

    def _save_finished_steps(self, failure: CannotContinue) -> str:
        """Save the finished steps, and return a sentence that says so."""
        if not self._rewinds:
            return ""
        for rewind in self._rewinds:
            rewind()
        try:
            self._save()
        except UsageError as error:
            raise UsageError(f"{failure}\n{error}") from error
        return f"\nStep {self._step} is saved in {self._args.output_dir}. {_CONTINUE}"

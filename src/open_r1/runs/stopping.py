"""Ending a run early without losing a finished step: on a signal, a failing function, a lost row or a full disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import TrainerControl, TrainerState, TrainingArguments

from open_r1.distributed.interruptions import Interruptions, stopped_by
from open_r1.runs.folder import RunFolder
from open_r1.utils.errors import CannotContinue, UsageError
from open_r1.utils.patching import replaced
from open_r1.utils.processes import Processes

_CONTINUE = "Continue with --resume_from_checkpoint true."


Rewind = Callable[[], None]


class Stopper:
    """Saves and stops one call of `train`. Every process makes the same calls."""

    def __init__(
        self, args: TrainingArguments, interruptions: Interruptions, folder: RunFolder, save: Callable[[], None]
    ) -> None:
        """`save` writes a checkpoint that can be resumed, unless the last step has one."""
        self._args, self._interruptions, self._folder, self._save = args, interruptions, folder, save
        self._processes = Processes(args.process_index, args.world_size)
        self._step, self._rewinds = 0, list[Rewind]()  # the last finished step, and what goes back to its end

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """Save the finished steps if the run inside cannot continue. An unfinished one has changed no weight."""
        with self._interruptions.catching_sigterm():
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

"""Ending a run early without losing a finished step: on a signal, a failing function, a lost row or a full disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from open_r1.errors import CannotContinue, UsageError
from open_r1.overrides import replaced
from open_r1.processes import Processes
from open_r1.trainer.survival import Interruptions, stopped_by

_CONTINUE = "Continue with --resume_from_checkpoint true."


class Stopper:
    """For one call of `train`. Every process makes the same calls."""

    def __init__(self, trainer: Any, interruptions: Interruptions, processes: Processes) -> None:
        self._trainer = trainer
        self._interruptions = interruptions
        self._processes = processes
        self._rewinds: list[Callable[[], None]] = []  # to the end of the last finished step

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """Around all the steps. An unfinished one has changed no weight, so those before it can be saved."""
        try:
            with self._interruptions.catching_sigterm():
                try:
                    yield
                except CannotContinue as failure:
                    message = f"{failure}{self._save_finished_steps(failure)}"
                    received = self._interruptions.signal_of_any()
                    raise (type(stopped_by(received, "")) if received else type(failure))(message) from failure
        finally:
            self._trainer.is_in_train = False

    @contextmanager
    def ending_a_step(self) -> Iterator[None]:
        """Around a step's logging, validation and saving. A signal at the last step lets the run finish."""
        trainer = self._trainer
        self._rewinds, step = trainer._state_now(), trainer.state.global_step
        has_more = step < trainer.state.max_steps
        if stops := self._interruptions.any_is_terminating() and has_more:
            trainer.control.should_log, trainer.control.should_save = True, True
        with replaced(trainer.args, save_only_model=trainer.args.save_only_model and not stops):
            yield
        reasons = self._interruptions.received, trainer._recorder.folder.failure
        signals, failures = zip(*self._processes.gather(reasons), strict=True)
        for failure in filter(None, failures):
            raise CannotContinue(failure)
        for received in filter(None, signals) if has_more else ():
            self._save()
            raise stopped_by(received, f" after step {step}, which is saved in {trainer.args.output_dir}. {_CONTINUE}")

    def _save_finished_steps(self, failure: CannotContinue) -> str:
        """Returns a sentence on what was saved."""
        if not self._rewinds:
            return ""
        for rewind in self._rewinds:
            rewind()
        try:
            self._save()
        except UsageError as error:
            raise UsageError(f"{failure}\n{error}") from error
        return f"\nStep {self._trainer.state.global_step} is saved in {self._trainer.args.output_dir}. {_CONTINUE}"

    def _save(self) -> None:
        trainer = self._trainer
        if trainer._checkpoints.last_saved_step != trainer.state.global_step:
            with replaced(trainer.args, save_only_model=False):
                trainer._save_checkpoint(trainer.model_wrapped, None)

"""Fault handling: SIGTERM, Ctrl-C, a failing reward and a non-finite gradient."""

import logging
import math
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from transformers import TrainingArguments

from open_r1.distributed.backend import Backend
from open_r1.utils.errors import CannotContinue, Interrupted, Terminated, UsageError
from open_r1.utils.patching import replaced
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 10  # in a row
_SECONDS_OF_ONE_CTRL_C = 0.5  # some launchers pass on a signal that the terminal has sent already


class Interruptions:
    """Notes SIGTERM and Ctrl-C, and lets all processes agree to stop, since saving takes every one of them."""

    def __init__(self, processes: Processes) -> None:
        self.received: signal.Signals | None = None  # by this process
        self._processes = processes
        self._is_catching = False
        self._interrupted_at = math.inf

    @property
    def is_terminating(self) -> bool:
        return self.received is not None

    def signal_of_any(self) -> signal.Signals | None:
        return next(filter(None, self._processes.gather(self.received)), None)

    @contextmanager
    def catching_signals(self) -> Iterator[bool]:
        """Only take note of SIGTERM and of the first Ctrl-C. Yields whether no outer block does so already."""
        if self._is_catching or threading.current_thread() is not threading.main_thread():  # only that one can
            yield False
            return
        self.received, self._interrupted_at = None, math.inf
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            with replaced(self, _is_catching=True):
                yield True
        finally:
            for number, handler in previous.items():  # a scheduler may signal again while we exit
                signal.signal(number, signal.SIG_IGN if number == self.received == signal.SIGTERM else handler)

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or signal.Signals(number)
        if number != signal.SIGINT:
            return
        if time.monotonic() > self._interrupted_at + _SECONDS_OF_ONE_CTRL_C:
            raise KeyboardInterrupt
        if self._interrupted_at == math.inf and self._processes.rank == 0:
            os.write(2, b"\nSaving once this step ends. Press Ctrl-C again to stop without saving.\n")
        self._interrupted_at = min(self._interrupted_at, time.monotonic())

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise in every process if a user's function has failed in any, or a row is lost."""
        try:
            yield
        except CannotContinue as failure:
            self._processes.gather(type(failure)(str(failure)))
            raise
        elsewhere: list[CannotContinue | None] = self._processes.gather(None)
        if first := next(filter(None, elsewhere), None):
            raise first


def stopped_by(received: signal.Signals, outcome: str) -> Terminated:
    is_ctrl_c = received == signal.SIGINT
    return Interrupted(f"Stopped by Ctrl-C{outcome}") if is_ctrl_c else Terminated(f"Stopped by SIGTERM{outcome}")


def random_state_now(device: torch.device) -> Callable[[], None]:
    """Return a function that puts every random generator back as it is now."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, device)

    return rewind


class GradientGuard:
    """Keeps a non-finite gradient from the weights, and ends a run that has no other."""

    def __init__(self, accelerator: Accelerator, args: TrainingArguments, report: Callable[[str, float], None]) -> None:
        self._accelerator, self._uses_fp16 = accelerator, args.fp16
        self._uses_deepspeed = Backend.of(args).zero_stage is not None
        self._report = report
        self._skipped_in_a_row = 0

    def check(self, model: nn.Module, optimizer: Any, norm: Any, step: int) -> Any:
        """Return the norm to log. Call before the update, with a `norm` that is the same in every process."""
        if self._uses_deepspeed:  # it has already stepped, or declined to
            is_skipped = bool(self._accelerator.optimizer_step_was_skipped)
        elif is_skipped := not math.isfinite(norm.item()):
            model.zero_grad(set_to_none=True)  # optimizers pass over a parameter without a gradient
        self._report("skipped_update_ratio", float(is_skipped))
        if self._uses_fp16:  # its loss scaler finds its level by overflowing
            return norm
        if not self._uses_deepspeed:
            optimizer._is_overflow = is_skipped  # so that the schedule waits too, as under DeepSpeed
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_skipped else 0
        if is_skipped:
            logger.warning(f"Step {step} has a non-finite gradient. The weights stay as they were.")
        if self._skipped_in_a_row == MOST_SKIPPED_STEPS:
            raise UsageError(
                f"{MOST_SKIPPED_STEPS} steps in a row had a non-finite gradient, and none was applied. "
                "Resume from a checkpoint with a lower --learning_rate."
            )
        return math.nan if is_skipped else norm

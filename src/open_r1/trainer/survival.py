"""What lets a run survive SIGTERM, a failing reward and a non-finite gradient."""

import logging
import math
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from open_r1.errors import RewardFailed, UsageError
from open_r1.processes import Processes

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 10  # in a row


class Interruptions:
    """Lets all processes agree to stop, since saving takes every one of them."""

    def __init__(self, processes: Processes) -> None:
        self.is_terminating = False
        self._processes = processes

    def any_is_terminating(self) -> bool:
        return any(self._processes.gather(self.is_terminating))

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one can handle signals
            yield
            return
        self.is_terminating = False
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_terminating", True))
        try:
            yield
        finally:
            # A scheduler may signal again while we exit.
            signal.signal(signal.SIGTERM, signal.SIG_IGN if self.is_terminating else previous)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise in every process if a user's function has failed in any."""
        try:
            yield
        except RewardFailed as failure:
            self._processes.gather(str(failure))
            raise
        for message in filter(None, self._processes.gather("")):
            raise RewardFailed(message)


def random_state_now(device: torch.device) -> Callable[[], None]:
    """A function that puts every random generator back as it is now."""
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

    def __init__(self, trainer: Any, report: Callable[[str, float], None]) -> None:
        self._trainer = trainer
        self._report = report
        self._skipped_in_a_row = 0

    def check(self, model: nn.Module, norm: Any) -> Any:
        """The norm to log. Call between the backward pass and the update; `norm` is the same in every process."""
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:  # it has already stepped, or declined to
            is_skipped = bool(trainer.accelerator.optimizer_step_was_skipped)
        elif is_skipped := not math.isfinite(norm.item()):
            model.zero_grad(set_to_none=True)  # optimizers pass over a parameter without a gradient
        self._report("skipped_update_ratio", float(is_skipped))
        if trainer.args.fp16:  # its loss scaler finds its level by overflowing
            return norm
        if not trainer.is_deepspeed_enabled:
            trainer.optimizer._is_overflow = is_skipped  # so that the schedule waits too, as under DeepSpeed
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_skipped else 0
        if is_skipped:
            step = trainer.state.global_step + 1
            logger.warning(f"Step {step} has a non-finite gradient. The weights stay as they were.")
        if self._skipped_in_a_row == MOST_SKIPPED_STEPS:
            raise UsageError(
                f"{MOST_SKIPPED_STEPS} steps in a row had a non-finite gradient, and none was applied. "
                "Resume from a checkpoint with a lower --learning_rate."
            )
        return math.nan if is_skipped else norm

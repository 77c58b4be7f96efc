"""What lets any of our trainers survive: whole checkpoints, SIGTERM, failing rewards and non-finite gradients."""

import functools
import logging
import math
import random
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.distributed.fsdp import StateDictType

from open_r1.errors import RewardFailed, Terminated, UsageError, first_line
from open_r1.overrides import replaced
from open_r1.processes import Processes
from open_r1.runs import checkpoints

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 10  # in a row


class Surviving(transformers.Trainer):
    """Goes before the TRL trainer among a class's bases."""

    _processes: Processes
    _report: Any  # logs a metric by name and value
    _is_terminating = False
    _drafts: Path | None = None
    _last_saved_step = -1
    _skipped_in_a_row = 0
    _rewind: Callable[[], None] | None = None  # to the end of the last finished step

    def _describe_state(self) -> Mapping[str, Any]:
        """What a checkpoint's manifest says about the run."""
        raise NotImplementedError

    def _save_own_state(self, checkpoint: Path) -> None:
        """Add what transformers does not save. Every process calls this."""
        raise NotImplementedError

    def _restore_own_state(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        """Raises `Terminated` if any process gets SIGTERM, and `RewardFailed`, both after saving."""
        checkpoint = checkpoints.checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
        if checkpoint is not None:
            self._restore_own_state(Path(checkpoint))
            if self.args.should_save:
                checkpoints.set_later_ones_aside(Path(checkpoint), Path(self.args.output_dir))
        self._rewind = None
        with self._catching_sigterm():
            try:
                return super().train(checkpoint, *args, **options)
            except RewardFailed as failure:
                message = f"{failure}{self._save_finished_steps()}"
                raise (Terminated if any(self._processes.gather(self._is_terminating)) else RewardFailed)(
                    message
                ) from failure

    # A reward that fails

    @contextmanager
    def _failing_on_all_ranks(self) -> Iterator[None]:
        """Saving takes every process, so each must learn of a reward that failed in another."""
        try:
            yield
        except RewardFailed as failure:
            self._processes.gather(str(failure))
            raise
        for message in filter(None, self._processes.gather("")):
            raise RewardFailed(message)

    def _save_finished_steps(self) -> str:
        """The unfinished step has changed no weight. Gives a sentence on what was saved."""
        if self._rewind is None:
            return ""
        if self._last_saved_step != self.state.global_step or self.args.save_only_model:
            self._rewind()
            with replaced(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, None)
        return (
            f"\nStep {self.state.global_step} is saved in {self.args.output_dir}. "
            "Continue with --resume_from_checkpoint true."
        )

    def _mark_step_end(self, **attributes: Any) -> None:
        """Keep what the next step changes before it can fail, so that resuming is still exact."""
        device, on_gpu = self.args.device, self.args.device.type == "cuda"
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        on_device = torch.cuda.get_rng_state(device) if on_gpu else None

        def rewind() -> None:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
            if on_device is not None:
                torch.cuda.set_rng_state(on_device, device)
            for name, value in attributes.items():
                setattr(self, name, value)

        self._rewind = rewind

    # SIGTERM

    @contextmanager
    def _catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one can handle signals
            yield
            return
        self._is_terminating = False
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminating", True))
        try:
            yield
        finally:
            # A scheduler may signal again while we exit.
            signal.signal(signal.SIGTERM, signal.SIG_IGN if self._is_terminating else previous)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, model: nn.Module, *args: Any, **options: Any) -> None:
        self._mark_step_end()
        stops = any(self._processes.gather(self._is_terminating)) and self.state.global_step < self.state.max_steps
        if stops:
            self.control.should_log, self.control.should_save = True, True
        with replaced(self.args, save_only_model=self.args.save_only_model and not stops):
            super()._maybe_log_save_evaluate(loss, grad_norm, model, *args, **options)
            if stops and self._last_saved_step != self.state.global_step:
                self._save_checkpoint(model, None)
        if stops:
            raise Terminated(
                f"Stopped by SIGTERM after step {self.state.global_step}, which is saved in {self.args.output_dir}. "
                "Continue with --resume_from_checkpoint true."
            )

    # Saving

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._drafts or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Save into a draft. Only once every process has written its part does it replace anything."""
        run_folder, best = Path(self._get_output_dir(trial)), self.state.best_model_checkpoint
        draft = run_folder / checkpoints.DRAFTS / f"checkpoint-{self.state.global_step}"
        if self.args.should_save and draft.parent.exists():
            shutil.rmtree(draft.parent)
        self.accelerator.wait_for_everyone()
        try:
            with (
                replaced(self, _drafts=draft.parent),
                replaced(self.args, save_total_limit=None, push_to_hub=False),
                self._under_live_names(),
            ):
                super()._save_checkpoint(model, trial)
            if not self.args.save_only_model:
                self._save_own_state(draft)
            self.accelerator.wait_for_everyone()
            if self.state.best_model_checkpoint != best:
                self.state.best_model_checkpoint = str(run_folder / draft.name)
            if self.args.should_save:
                self.state.save_to_json(draft / "trainer_state.json")
                folder = checkpoints.publish(draft, run_folder, self._describe_state())
        except (OSError, SafetensorError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # not torch.save's writer
                raise
            shutil.rmtree(draft.parent, ignore_errors=True)
            raise UsageError(
                f"Could not save {draft.name} in {run_folder}: {first_line(error)}. Earlier checkpoints are intact. "
                "If the disk is full, make room; then continue with --resume_from_checkpoint true."
            ) from error
        if self.args.should_save:
            checkpoints.remove_old(folder, self.args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        self._last_saved_step = self.state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run_folder / draft.name))

    @contextmanager
    def _under_live_names(self) -> Iterator[None]:
        """transformers saves Qwen2-VL under its legacy names, and on resuming finds none of them and carries on."""
        model = self.accelerator.unwrap_model(self.model)
        if not isinstance(model, transformers.PreTrainedModel):
            yield
            return
        model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
        try:
            yield
        finally:
            del model.save_pretrained

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.is_fsdp_enabled:
            return super().save_model(output_dir, _internal_call)
        # With sharded checkpoints, transformers would write no model at all.
        with replaced(self.accelerator.state.fsdp_plugin, state_dict_type=StateDictType.FULL_STATE_DICT):
            return super().save_model(output_dir, _internal_call)

    # Non-finite gradients

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """This runs between the backward pass and the update, and the norm is the same in every process."""
        norm = super()._get_grad_norm(model, grad_norm)
        if self.is_deepspeed_enabled:  # it has already stepped, or declined to
            is_skipped = bool(self.accelerator.optimizer_step_was_skipped)
        elif is_skipped := not math.isfinite(norm.item()):
            model.zero_grad(set_to_none=True)  # optimizers pass over a parameter without a gradient
        self._report("skipped_update_ratio", float(is_skipped))
        if self.args.fp16:  # its loss scaler finds its level by overflowing
            return norm
        if not self.is_deepspeed_enabled:
            self.optimizer._is_overflow = is_skipped  # so that the schedule waits too, as under DeepSpeed
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_skipped else 0
        if is_skipped:
            logger.warning(
                f"Step {self.state.global_step + 1} has a non-finite gradient. The weights stay as they were."
            )
        if self._skipped_in_a_row == MOST_SKIPPED_STEPS:
            raise UsageError(
                f"{MOST_SKIPPED_STEPS} steps in a row had a non-finite gradient, and none was applied. "
                "Resume from a checkpoint with a lower --learning_rate."
            )
        return math.nan if is_skipped else norm

"""What a GRPO checkpoint holds beyond any trainer's: rollouts that are still in use."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from open_r1.runs.checkpoints import manifest
from open_r1.trainer.batches import Batch
from open_r1.trainer.core import Core

logger = logging.getLogger(__name__)

_ROLLOUTS_IN_USE = "rollouts_in_use_{}.pt"


class Resumable(Core):
    """A base of `Qwen2VLGRPOTrainer`."""

    _step: int  # TRL's count of micro-batches
    _buffered_inputs: list[Batch] | None
    _saved_generation: dict[str, Any] | None = None

    def _describe_state(self) -> dict[str, Any]:
        return super()._describe_state() | {"micro_batches_done": self._step}

    @property
    def _rollouts_feed_later_steps(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) != 0

    def _mark_step_end(self, **attributes: Any) -> None:
        in_use = {"_in_training": self._in_training} if self._rollouts_feed_later_steps else {}
        super()._mark_step_end(**attributes, **in_use, _step=self._step)

    def _save_own_state(self, checkpoint: Path) -> None:
        super()._save_own_state(checkpoint)
        if self._rollouts_feed_later_steps:
            torch.save(self._in_training.saved(), checkpoint / _ROLLOUTS_IN_USE.format(self.args.process_index))

    def _restore_own_state(self, checkpoint: Path) -> None:
        super()._restore_own_state(checkpoint)
        saved = manifest(checkpoint)
        same_processes = saved.get("processes", self.args.world_size) == self.args.world_size
        if not same_processes:
            logger.warning("The number of processes has changed, so samples will differ from a straight run's.")
        steps = TrainerState.load_from_json(checkpoint / "trainer_state.json").global_step
        self._step = steps * self.args.gradient_accumulation_steps
        self._step = saved.get("micro_batches_done", self._step) if same_processes else self._step
        self._step, self._buffered_inputs = 0 if self.args.ignore_data_skip else self._step, None
        file = checkpoint / _ROLLOUTS_IN_USE.format(self.args.process_index)
        if file.exists() and same_processes and not self.args.ignore_data_skip:
            device = self.accelerator.device
            self._saved_generation = torch.load(file, "cpu" if device.type == "cpu" else device, weights_only=True)

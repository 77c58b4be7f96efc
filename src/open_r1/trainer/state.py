"""What a GRPO checkpoint holds beyond transformers' own: the reference, and rollouts that are still in use."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from open_r1.runs.checkpoints import manifest
from open_r1.trainer.batches import Batch
from open_r1.trainer.resuming import check_layout
from open_r1.trainer.survival import Surviving

logger = logging.getLogger(__name__)

_ROLLOUTS_IN_USE = "rollouts_in_use_{}.pt"


class Resumable(Surviving):
    """A base of `Qwen2VLGRPOTrainer`."""

    _step: int  # TRL's count of micro-batches
    _buffered_inputs: list[Batch] | None
    _saved_generation: dict[str, Any] | None = None

    def _describe_state(self) -> Mapping[str, Any]:
        reference = self._reference and self._reference.name
        located = str(Path(reference).resolve()) if reference and Path(reference).exists() else reference
        return self._layout | {"reference": located, "micro_batches_done": self._step}

    def _save_own_state(self, checkpoint: Path) -> None:
        if self._reference is not None:
            self._reference.save(checkpoint, self.args.should_save)
        if self._step % (self.args.steps_per_generation * self.num_iterations):  # its rollouts feed later steps too
            torch.save(self._in_training.saved(), checkpoint / _ROLLOUTS_IN_USE.format(self.args.process_index))

    def _restore_own_state(self, checkpoint: Path) -> None:
        check_layout(checkpoint, self._layout, self.args.ignore_data_skip)
        saved, self._recorder.resumed_from = manifest(checkpoint), checkpoint
        if self._reference is not None:
            name = saved.get("reference") or self._reference.name
            if Path(name).is_absolute() and not Path(name).exists():
                logger.warning(f"The run's reference model, {name}, is gone. Using {self._reference.name}.")
            elif name != self._describe_state()["reference"]:  # the run is continued with its checkpoint as the model
                self._load_reference(name)
            self._reference.restore(checkpoint)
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

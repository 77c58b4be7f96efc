"""The entropy bonus, with a fixed coefficient or one that follows a target."""

from typing import Any

import torch
from torch import Tensor

from open_r1.processes import Processes


class EntropyBonus:
    """The coefficient and the last step's entropy stay on the trainer, where TRL saves and restores them."""

    def __init__(self, trainer: Any, processes: Processes) -> None:
        self._trainer = trainer
        self._processes = processes
        self._sum_and_count = torch.zeros(2)  # of this step's entropies

    @property
    def is_enabled(self) -> bool:
        return self._trainer._entropy_bonus_enabled

    def __call__(self, entropies: Tensor, mask: Tensor) -> Tensor | float:
        """The coefficient times the mean entropy. An adaptive one applies while entropy is at or below its target."""
        trainer = self._trainer
        if not self.is_enabled:
            return 0.0
        applies = not trainer.use_adaptive_entropy or trainer._last_world_entropy <= trainer.args.entropy_target
        return applies * trainer.entropy_coef * (entropies * mask).sum() / mask.sum().clamp(min=1)

    def update(self, entropies: Tensor, mask: Tensor) -> dict[str, float]:
        """Count a micro-batch in. After a step's last, move an adaptive coefficient, and return it as a metric."""
        trainer, args = self._trainer, self._trainer.args
        if not trainer.model.training:
            return {}
        self._sum_and_count += torch.stack([(entropies.detach() * mask).sum(), mask.sum()]).cpu()
        if not trainer.accelerator.sync_gradients:
            return {}
        total, count = torch.stack(self._processes.gather(self._sum_and_count)).sum(dim=0).tolist()
        self._sum_and_count.zero_()
        if trainer.use_adaptive_entropy:
            trainer._last_world_entropy = total / max(count, 1)
            if trainer._last_world_entropy <= args.entropy_target:
                trainer.entropy_coef = min(trainer.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
            else:
                trainer.entropy_coef = max(trainer.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
        return {"entropy_coef": trainer.entropy_coef}

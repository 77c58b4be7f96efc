"""The entropy bonus, with a fixed coefficient or one that follows a target."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from open_r1.utils.processes import Processes


@dataclass
class EntropyBonus:
    coefficient: float = 0.0
    target: float | None = None  # makes the coefficient adaptive
    delta: float = 0.0  # by which that moves after each step
    bounds: tuple[float, float] = (0.0, math.inf)
    last_entropy: float = math.inf  # the mean of the last step's
    _sum_and_count: Tensor = field(default_factory=lambda: torch.zeros(2))  # of this step's

    def __post_init__(self) -> None:
        self.is_enabled = self.coefficient != 0 or self.target is not None

    def __call__(self, entropies: Tensor, mask: Tensor) -> Tensor | float:
        """Return the coefficient times the mean entropy. An adaptive one applies only at or below its target."""
        if not self.is_enabled:
            return 0.0
        applies = self.target is None or self.last_entropy <= self.target
        return applies * self.coefficient * (entropies * mask).sum() / mask.sum().clamp(min=1)

    def observe(self, entropies: Tensor, mask: Tensor) -> None:
        self._sum_and_count += torch.stack([(entropies.detach() * mask).sum(), mask.sum()]).cpu()

    def end_step(self, processes: Processes) -> None:
        """Move an adaptive coefficient by the entropies that the step has observed."""
        total, count = torch.stack(processes.gather(self._sum_and_count)).sum(dim=0).tolist()
        self._sum_and_count.zero_()
        if self.target is None:
            return
        self.last_entropy = total / max(count, 1)
        if self.last_entropy <= self.target:
            self.coefficient = min(self.coefficient + self.delta, self.bounds[1])
        else:
            self.coefficient = max(self.coefficient - self.delta, self.bounds[0])

"""Keeping the optimizer's settings as they were given, while its state is loaded from a checkpoint."""

from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

_OF_A_GROUP = ("betas", "eps", "weight_decay")  # others, such as a schedule-free optimizer's, are state


@dataclass(frozen=True)
class Hyperparameters:
    """Taken from a new optimizer and its schedule. A checkpoint's `state_dict` would put its own in their place."""

    groups: list[dict[str, Any]]
    peak_learning_rates: list[float] | None  # None if the schedule is no function of the step alone
    max_grad_norm: float | None  # ZeRO's optimizer keeps it

    @classmethod
    def of(cls, optimizer: Any, scheduler: Any) -> "Hyperparameters":
        groups = [{name: group[name] for name in _OF_A_GROUP if name in group} for group in optimizer.param_groups]
        scheduler = _unwrapped(scheduler)
        peaks = list(map(float, scheduler.base_lrs)) if isinstance(scheduler, LambdaLR) else None
        return cls(groups, peaks, getattr(_zero_optimizer(optimizer), "clip_grad", None))

    def apply(self, optimizer: Any, scheduler: Any) -> None:
        for group, settings in zip(optimizer.param_groups, self.groups, strict=True):
            group.update(settings)
        if self.max_grad_norm is not None:
            _zero_optimizer(optimizer).clip_grad = self.max_grad_norm
        if self.peak_learning_rates is not None:
            scheduler = _unwrapped(scheduler)
            scheduler.base_lrs = peaks = list(self.peak_learning_rates)
            shapes = zip(peaks, scheduler.lr_lambdas, strict=True)
            scheduler._last_lr = [peak * shape(scheduler.last_epoch) for peak, shape in shapes]
            for group, peak, now in zip(optimizer.param_groups, peaks, scheduler._last_lr, strict=True):
                group.update(initial_lr=peak, lr=now)


def _unwrapped(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)


def _zero_optimizer(optimizer: Any) -> Any:
    """The optimizer itself, or the one inside accelerate's wrapper."""
    return optimizer if hasattr(optimizer, "clip_grad") else getattr(optimizer, "optimizer", optimizer)

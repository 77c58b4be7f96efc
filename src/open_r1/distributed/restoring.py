"""Loading a checkpoint's training state: without running code that it holds, and keeping the settings that were given.

transformers loads its own files with `weights_only`. DeepSpeed and torch's sharded checkpoints do not.
"""

import importlib
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from open_r1.utils.errors import UsageError

# Beside tensors and plain values. None of these does more than hold its arguments.
_IN_DEEPSPEEDS_FILES = {
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler"),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}
_IN_SHARD_INDEXES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.[A-Z_][A-Z]?\w+|filesystem\._StorageInfo)"
    r"|torch\.serialization\._get_layout|torch\.(Size|b?float\d+|u?int\d+|bool)|pathlib(\._local)?\.PosixPath"
)
_OF_A_GROUP = ("betas", "eps", "weight_decay")  # others, such as a schedule-free optimizer's, are state


@contextmanager
def weights_only(checkpoint: str | Path, uses_deepspeed: bool) -> Iterator[None]:
    """Make every `torch.load` inside refuse what is not on the allow-list."""
    modules = _IN_DEEPSPEEDS_FILES.items() if uses_deepspeed else ()
    allowed = [getattr(importlib.import_module(module), name) for module, names in modules for name in names]
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before = {name: os.environ.get(name, "0") for name in forced}
    os.environ.update(forced)
    try:
        for index in Path(checkpoint).glob("*/.metadata"):  # which torch is about to read with plain pickle
            with index.open("rb") as file:
                _ShardIndexReader(file).load()
        with torch.serialization.safe_globals(allowed):
            yield
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"{found[1]}, which is" if found else "a pickle that is damaged or"
        raise UsageError(
            f"{checkpoint} cannot be resumed: it holds {what} not a training state, and could run code. "
            "To start a new run from its weights, pass it as --model_name_or_path."
        ) from error
    finally:
        os.environ.update(before)


class _ShardIndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _IN_SHARD_INDEXES.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)


@dataclass(frozen=True)
class Hyperparameters:
    """A new optimizer's and schedule's settings, to apply again after `load_state_dict` has replaced them."""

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

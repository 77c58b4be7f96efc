"""A model's device: copying to it from the host, and leaving autocast, without costing the host a wait or a call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def device_of(model: Any) -> torch.device:
    """Return the device that a model or its decoder computes on."""
    return model.get_input_embeddings().weight.device


def device_kind(device_type: str) -> str:
    """Return "cpu" or "gpu", the key of every setting that differs between the two."""
    return "cpu" if device_type == "cpu" else "gpu"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting. `tensor.to` would wait for the GPU to finish all its work."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # From pageable memory, the driver may wait even if it is asked not to.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def copy_into(target: Tensor, source: Tensor) -> None:
    """As `to_device`, into memory that a recording reads."""
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def index_on(device: torch.device, values: Sequence[int]) -> Tensor:
    """An index tensor on the device. Indexing with the list itself would wait."""
    return to_device(torch.tensor(values, dtype=torch.long), device)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off, and costs nothing where it is off already."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def without_kept_casts(device: torch.device, applies: bool = True) -> AbstractContextManager[Any]:
    """Make autocast drop each weight's 16-bit copy after use."""
    if not (applies and torch.is_autocast_enabled(device.type)):
        return nullcontext()
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), cache_enabled=False)

"""Copying from the host to a GPU without waiting for the kernels that are queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would first wait for the GPU to finish all that it has been given."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # From pageable memory, the driver may wait even if it is asked not to.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def index_on(device: torch.device, values: Sequence[int]) -> Tensor:
    """An index tensor on the device. Indexing with the list itself would wait."""
    return to_device(torch.tensor(values, dtype=torch.long), device)

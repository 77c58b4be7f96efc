"""Pinning the weights of a model that rests on the CPU, so that they go to the GPU without the host waiting."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from open_r1.utils.errors import first_line
from open_r1.utils.processes import rank_logger

_USUAL_BLOCK_BYTES = 2**30
_ALIGNMENT = 64


def pin(model: nn.Module, device: torch.device) -> None:
    """Move the model into pinned memory, if it will visit a GPU. What cannot be pinned stays, with a warning."""
    if device.type != "cuda":
        return
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cpu and tensor.numel()]
    # Pinned pages cannot be shared or reclaimed, and running out of them kills a process without an error.
    on_node = sum(tensor.nbytes for tensor in tensors) * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if on_node > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        obstacle = f"its copies would take {on_node / 1e9:.0f} GB, over half of this machine's memory"
    else:
        try:
            return _move_into_blocks(tensors)
        except RuntimeError as error:
            obstacle = first_line(error)
    rank_logger.warning(f"A model that rests on the CPU cannot be pinned, so it reaches the GPU slowly: {obstacle}.")


def _move_into_blocks(tensors: Sequence[Tensor]) -> None:
    """Move the tensors into a few large pinned blocks.

    torch rounds each pinned allocation up to a power of two, which for single tensors can double the memory.
    """
    free: list[Tensor] = []  # the unused end of each block
    left = sum(tensor.nbytes for tensor in tensors)
    for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes, reverse=True):
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        place = next((place for place, room in enumerate(free) if len(room) >= size), len(free))
        if place == len(free):
            wanted = max(size, min(left // 2, _USUAL_BLOCK_BYTES))
            free.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, device="cpu", pin_memory=True))
        tensor.data = free[place][: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
        free[place], left = free[place][size:], left - tensor.nbytes

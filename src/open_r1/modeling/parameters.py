"""A model's parameters: which are the tower's, which train, and moving them between the CPU and a GPU."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.utils.errors import first_line
from open_r1.utils.processes import rank_logger

_USUAL_BLOCK_BYTES = 2**30
_ALIGNMENT = 64


def vision_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The parameters of the tower and its projector, by name."""
    language = {id(p) for part in (model.get_decoder(), model.get_output_embeddings()) for p in part.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in language}


def has_the_tower_of(model: PreTrainedModel, other: PreTrainedModel) -> bool:
    """Whether both have one tower and projector: the same settings, and the same weights in `model`'s dtype."""
    own, theirs = vision_parameters(model), vision_parameters(other)
    is_alike = _vision_settings(model.config.to_dict()) == _vision_settings(other.config.to_dict())
    is_alike &= own.keys() == theirs.keys()
    return is_alike and all(torch.equal(weight, theirs[name].to(weight)) for name, weight in own.items())


def _vision_settings(config: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: _vision_settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not re.fullmatch(r"text_config|use_cache|dtype|_name_or_path|\w+_token_id", str(name))
    }


def freeze_vision(model: PreTrainedModel) -> None:
    """Leave only the language model trainable: the tower and its projector are frozen."""
    vision = {id(parameter.requires_grad_(False)) for parameter in vision_parameters(model).values()}
    # Gradient checkpointing makes every sub-model's input embeddings require a gradient, which would send the
    # backward pass through the whole frozen tower. It passes over a sub-model that has none.
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and all(id(p) in vision for p in part.parameters()):
            part.get_input_embeddings = lambda: None


def cast_linear_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast a frozen model's linear layers once, as autocast would at every call. Under autocast, no result changes.

    Embeddings and norms compute in their own dtype, and the head may be asked to, so those stay as they are.
    """
    head = model.get_output_embeddings()
    for layer in model.modules():
        if type(layer) is nn.Linear and layer is not head and layer.weight.dtype == torch.float32:
            layer.to(dtype)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """The trainable and the total count. Under ZeRO-3 a parameter is empty, with its true size in `ds_numel`."""
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)


@contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Compute on the device, then drop the copies there. Nothing changes them, so nothing is copied back.

    From pinned memory the copies are only queued, so wait for the device before changing the weights on the CPU.
    """
    tensors = [*model.parameters(), *model.buffers()]
    at_home = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.to(device, non_blocking=device.type == "cuda")
        yield
    finally:
        for tensor, data in zip(tensors, at_home, strict=True):
            tensor.data = data


def has_dropout(model: nn.Module) -> bool:
    """Whether any module has dropout. Its prefill could then not serve sampling, which has none."""
    rates = (m.p if isinstance(m, nn.Dropout) else getattr(m, "attention_dropout", 0) for m in model.modules())
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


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
        index = next((index for index, room in enumerate(free) if len(room) >= size), len(free))
        if index == len(free):
            wanted = max(size, min(left // 2, _USUAL_BLOCK_BYTES))
            free.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, device="cpu", pin_memory=True))
        tensor.data = free[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
        free[index], left = free[index][size:], left - tensor.nbytes

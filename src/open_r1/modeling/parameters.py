"""Which parameters train, and where they are kept."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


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
    """A prefill with dropout could not serve sampling, which has none."""
    rates = (m.p if isinstance(m, nn.Dropout) else getattr(m, "attention_dropout", 0) for m in model.modules())
    return any(isinstance(rate, float) and rate > 0 for rate in rates)

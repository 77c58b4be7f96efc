"""Which parameters train."""

from torch import nn
from transformers import PreTrainedModel


def freeze_vision(model: PreTrainedModel) -> None:
    """Leave only the language model trainable: the tower and its projector are frozen."""
    language = {id(p) for part in (model.get_decoder(), model.get_output_embeddings()) for p in part.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in language:
            parameter.requires_grad_(False)
    # Gradient checkpointing makes every sub-model's input embeddings require a gradient, which would send the
    # backward pass through the whole frozen tower. It passes over a sub-model that has none.
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not any(id(p) in language for p in part.parameters()):
            part.get_input_embeddings = lambda: None


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Trainable and total. Under ZeRO-3 a parameter is empty and keeps its true size in `ds_numel`."""
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)

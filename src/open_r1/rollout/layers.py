"""Quicker forms of the decoder's layers, for decoding: it gives them a few rows at a time, thousands of times."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.sharing.head import replaced_forward

MOST_REPACKED_BYTES = 2**30  # of repacked copies. In training, they take the room that gradients do not need yet.
_WITH_ONE_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def quick_layers(model: PreTrainedModel, rows: int) -> Iterator[None]:
    """The weights must be whole, and must not change meanwhile."""
    is_plain_cpu = model.device.type == "cpu" and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    with ExitStack() as stack:
        for module in model.get_decoder().modules():
            if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
                stack.enter_context(replaced_forward(module, partial(_norm, module.weight, module.variance_epsilon)))
        if is_plain_cpu and torch.backends.mkldnn.is_available():
            for layers in _linears_to_repack(model):
                repacked = _Repacked(layers, rows)
                for place, layer in enumerate(layers):
                    stack.enter_context(replaced_forward(layer, partial(repacked.output, place)))
            stack.enter_context(torch.inference_mode())  # not under autocast, which would then cast for every token
        yield


def _norm(weight: Tensor, epsilon: float, hidden: Tensor) -> Tensor:
    """Two calls in place of eight."""
    return weight * torch.rms_norm(hidden, weight.shape, eps=epsilon)


class _Repacked:
    """Linear layers with one input, as one product on a CPU.

    BLAS lays a weight out anew in every product. Laid out once, for oneDNN, it is read about twice as fast.
    """

    def __init__(self, layers: Sequence[nn.Linear], rows: int) -> None:
        self._sizes = [layer.out_features for layer in layers]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat([layer.weight for layer in layers]), rows)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._input: Tensor | None = None

    def output(self, place: int, hidden: Tensor) -> Tensor:
        if hidden is not self._input:
            joined = torch.ops.mkldnn._linear_pointwise.default(hidden, self._weight, self._bias, "none", [], "")
            self._input, self._outputs = hidden, joined.split_with_sizes(self._sizes, dim=-1)
        return self._outputs[place]


def _linears_to_repack(model: PreTrainedModel) -> Iterator[list[nn.Linear]]:
    together = [[model.get_output_embeddings()]]
    for module in model.get_decoder().modules():
        linears = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
        together += [[linears.pop(name) for name in names] for names in _WITH_ONE_INPUT if linears.keys() >= {*names}]
        together += [[layer] for layer in linears.values()]
    room = MOST_REPACKED_BYTES
    for layers in together:
        is_plain = all(type(layer) is nn.Linear and layer.weight.dtype == torch.float32 for layer in layers)
        if is_plain and (size := sum(layer.weight.nbytes for layer in layers)) <= room:
            room -= size
            yield layers

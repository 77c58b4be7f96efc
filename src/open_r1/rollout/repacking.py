"""Linear layers for decoding on a CPU, where they see a few rows at a time and take most of the time.

BLAS lays a weight out anew in every product. Laid out once, for oneDNN, it is read about twice as fast.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.sharing.head import replaced_forward

_MOST_BYTES = 2**30  # of copies. In training, they take the room that gradients do not need yet.


@contextmanager
def repacked_linears(model: PreTrainedModel, rows: int) -> Iterator[None]:
    """The weights must be whole, and must not change meanwhile."""
    applies = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    room = _MOST_BYTES if applies and model.device.type == "cpu" and model.dtype == torch.float32 else 0
    with ExitStack() as stack:
        for module in (*model.get_decoder().modules(), model.get_output_embeddings()):
            if type(module) is nn.Linear and module.weight.dtype == torch.float32 and module.weight.nbytes <= room:
                room -= module.weight.nbytes
                weight = torch.ops.mkldnn._reorder_linear_weight(module.weight, rows)
                stack.enter_context(replaced_forward(module, partial(_linear, weight=weight, bias=module.bias)))
        yield


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], "")

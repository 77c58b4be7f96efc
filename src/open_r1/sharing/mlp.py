"""Keeping less of each MLP for the backward pass, at the price of no extra matrix product.

A gated MLP keeps four wide tensors for each token: the two projections, the activation and the product. They are
most of a layer's memory, and the last two are cheap to compute again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from open_r1.sharing.head import replaced_forward

# The widening projections, the activation and the narrowing projection, as the supported families name them.
_LAYOUTS = (
    (("gate_proj", "up_proj"), "act_fn", "down_proj"),
    (("fc1",), "act", "fc2"),
    (("fc1",), "activation_fn", "fc2"),
)


@contextmanager
def lean_mlps(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        modules = dict(model.named_modules()) if torch.is_grad_enabled() else {}
        # A checkpointed layer keeps nothing in the first place.
        if not any(vars(module).get("gradient_checkpointing") for module in modules.values()):
            for name, module in modules.items():
                if name.endswith(".mlp") and (forward := _lean_forward(module)):
                    stack.enter_context(replaced_forward(module, forward))
        yield


def _lean_forward(mlp: nn.Module) -> Callable[[Tensor], Tensor] | None:
    parts = dict(mlp.named_children())
    for widening, activation, narrowing in _LAYOUTS:
        # Under an adapter or ZeRO-3, the last product would be computed again too.
        is_bare = type(parts.get(narrowing)) is nn.Linear and not hasattr(parts[narrowing].weight, "ds_id")
        if parts.keys() == {*widening, activation, narrowing} and is_bare and "forward" not in vars(mlp):
            return partial(_forward, [parts[name] for name in widening], parts[activation], parts[narrowing])
    return None


def _forward(widening: list[nn.Module], activation: nn.Module, narrowing: nn.Module, hidden: Tensor) -> Tensor:
    def rest(gate: Tensor, up: Tensor | None = None) -> Any:
        return narrowing(activation(gate) if up is None else activation(gate) * up)

    # Recomputing stops once it has the last projection's input, before that projection's product.
    wide = [projection(hidden) for projection in widening]
    return checkpoint(rest, *wide, use_reentrant=False, preserve_rng_state=False)

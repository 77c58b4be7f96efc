"""How a gated delta net of transformers hands its inputs over.

transformers has no interface for this, as it has for attention. But the layer calls functions of its own file, for
the convolution and for the delta rule. For the length of a call, those are ours.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from open_r1.sharing.layers.delta_kernels import DeltaInputs, torch_form
from open_r1.utils.patching import replaced


def calls_known_functions(code: ModuleType) -> bool:
    return hasattr(code, "causal_conv1d_fn") and hasattr(code, "torch_chunk_gated_delta_rule")


def install_delta_nets(decoder: nn.Module) -> None:
    """Route the delta nets through `attend`, in calls that have it. For good, as `install_attention` does."""
    for layer in decoder.modules():
        if any(map(is_delta_net, layer.children())):
            torch_form()  # looked up while its name is still transformers'
            layer.register_forward_pre_hook(_wrap_delta_net)


class RoutedDeltaNet(nn.Module):
    """Stands where a delta net stood, for calls that all have `attend`.

    The hook of `install_delta_nets` makes a net refer to itself, which would keep a short-lived model in memory.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _forward(self.net, self.net, *args, **kwargs)


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def _wrap_delta_net(layer: nn.Module, inputs: Any) -> None:
    """Route a layer's delta net before every call, since `train` and `eval` make transformers reset `forward`."""
    for net in filter(is_delta_net, layer.children()):
        if getattr(net.forward, "func", None) is not _forward:
            net.forward = partial(_forward, net, net.forward)


def _forward(
    net: Any, ordinary: Callable[..., Tensor], *args: Any, attend: Callable[..., Tensor] | None = None, **kwargs: Any
) -> Tensor:
    if attend is None:
        return ordinary(*args, **kwargs)
    taken: list[Tensor] = []

    def convolution(projected: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **unused: Any) -> Tensor:
        if bias is None and activation in ("silu", "swish"):
            taken.extend([projected[0].T, weight])
        return projected  # the layer only splits this, and `rule` reads none of the parts

    def convolution_of(conv1d: nn.Conv1d, projected: Tensor, *unused: Any, **options: Any) -> Tensor:
        return convolution(projected, conv1d.weight.squeeze(1), conv1d.bias, **options)

    def rule(*unused: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
        if len(taken) != 2:
            raise RuntimeError(f"The convolution of {type(net).__name__} is not Qwen3.5's. Use --share_prompt false.")
        gates = torch.stack([g[0].float(), beta[0].float()], dim=1)
        return attend(net.layer_idx, DeltaInputs(taken[0], taken[1], gates)).unsqueeze(0), None

    code = sys.modules[type(net).__module__]
    ours: dict[str, Any] = {"causal_conv1d_fn": convolution, "torch_chunk_gated_delta_rule": rule}
    if hasattr(code, "causal_conv1d_forward"):  # through which newer releases call the first, or a kernel
        ours["causal_conv1d_forward"] = convolution_of
    with replaced(code, **ours):
        return type(net).forward(net, *args, **kwargs)  # and not a kernel's, which would call neither

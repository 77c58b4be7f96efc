"""A copy of the language model that a decoding step can be recorded on.

A recording holds its weights' addresses and replays no hooks, whereas ZeRO-3 and FSDP2 gather weights in hooks,
and autocast and adapters would do their work again for every token. So each batch of rollouts gets a copy in the
compute dtype, with projections fused. It is dropped before the backward pass needs the memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from open_r1.sampling.blocks import fuse_blocks
from open_r1.sampling.layers import (
    AdaptedLinear,
    FusedLinear,
    FusedPart,
    LowRank,
    NormByLength,
    NormInFp32,
    Rescaled,
    with_fixed_shapes,
)
from open_r1.sharing.layers.delta_kernels import RoutedDeltaNet, is_delta_net
from open_r1.sharing.norms import is_rms_norm, is_zero_centered_norm
from open_r1.sharing.transfers import device_of

WITH_ONE_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
_DECAY_RATES = ("A_log", "dt_bias")  # a delta net's, which autocast too leaves in fp32


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    device = device_of(model).type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype


class DecodingCopy(nn.Module):
    """The model's own decoder classes, without hooks, on fused weights. It runs outside autocast."""

    def __init__(self, model: PreTrainedModel, fp32_head: bool, max_position: int) -> None:
        """Copy the decoder and the head, whose weights must be whole. Those that need no change are shared."""
        super().__init__()
        dtype, device = compute_dtype(model), device_of(model)
        torch.clear_autocast_cache()  # the prefill's casts, whose room this takes
        with torch.autocast(device.type, enabled=False):
            self._decoder = _copy(model.get_decoder(), dtype)
            fuse_blocks(self._decoder, dtype)
            self._head = _copy(model.get_output_embeddings(), torch.float32 if fp32_head else dtype)
        self.config = model.config
        for module in self._decoder.modules():
            # Dynamic RoPE reads the positions back to see whether they pass this limit, below which it is plain RoPE.
            if getattr(module, "rope_type", None) == "dynamic" and max_position < module.original_max_seq_len:
                module.rope_type, module.inv_freq = "default", module.original_inv_freq.to(device)

    def get_decoder(self) -> nn.Module:
        return self._decoder

    def get_input_embeddings(self) -> nn.Module:
        return self._decoder.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self._head


def _copy(module: Any, dtype: torch.dtype) -> Any:
    if hasattr(module, "modules_to_save") and module.active_adapters:  # peft trains a copy of this one whole
        return _copy(module.modules_to_save[module.active_adapters[0]], dtype)
    if _is_linear(module):
        return _fused([module], dtype)[0]
    if is_rms_norm(module) and module.weight.is_cpu and dtype == torch.float32:
        return NormByLength(module.weight.detach(), module.variance_epsilon)
    if is_zero_centered_norm(module):
        weight = 1 + module.weight.detach().float()
        return (NormByLength if weight.is_cpu and dtype == torch.float32 else NormInFp32)(weight, module.eps)
    if is_rms_norm(module):
        norm = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
        norm.weight = nn.Parameter(module.weight.detach().to(dtype), requires_grad=False)
        return norm

    copy = _without_contents(module)
    is_table = isinstance(module, nn.Embedding)  # casting the rows that it gives is cheaper than casting it
    for name, parameter in module.named_parameters(recurse=False):
        is_cast = parameter.is_floating_point() and not is_table and name not in _DECAY_RATES
        weight = parameter.detach().to(dtype if is_cast else parameter.dtype)
        copy.register_parameter(name, nn.Parameter(weight, requires_grad=False))
    if is_table:
        copy.register_forward_hook(lambda module, inputs, rows: rows.to(dtype))
    children = dict(module.named_children())
    parts: dict[str, nn.Module] = {}
    for names in WITH_ONE_INPUT:
        if all(_is_linear(children.get(name)) for name in names):
            parts |= zip(names, _fused([children[name] for name in names], dtype), strict=True)
    for name, child in children.items():
        copy.add_module(name, parts[name] if name in parts else _copy(child, dtype))
    return RoutedDeltaNet(copy) if is_delta_net(copy) else with_fixed_shapes(copy)


def _without_contents(module: nn.Module) -> nn.Module:
    """A module with the same class, settings and buffers, but without parameters, children or hooks."""
    kind: Any = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    copy = object.__new__(kind)
    nn.Module.__init__(copy)
    settings = {name: value for name, value in vars(module).items() if name not in vars(copy) and name != "forward"}
    vars(copy).update(settings, training=False, _buffers=dict(module._buffers))
    # A part that is absent, such as a bias, is still asked for.
    vars(copy).update({name: None for name, value in module._parameters.items() if value is None})
    return copy


def _is_linear(module: Any) -> bool:
    """Whether it is a linear layer, in floats or 4 bits, with at most LoRA or one DoRA on it."""
    if hasattr(module, "lora_A"):
        variants = [name for name in module.active_adapters if name in module.lora_variant]
        is_known = not variants or (len(module.active_adapters) == 1 and module.use_dora[variants[0]])
        return is_known and _is_linear(module.base_layer) and not hasattr(module.base_layer, "lora_A")
    return type(module) is nn.Linear or type(module).__name__ == "Linear4bit"


def _fused(layers: Sequence[Any], dtype: torch.dtype) -> list[nn.Module]:
    """Modules that compute what linear layers with one input do, in one product. The layers stay as they are."""
    weights, biases, adapters, gains = zip(*map(_parts, layers), strict=True)
    early_biases = [bias if gain is None else None for bias, gain in zip(biases, gains, strict=True)]
    if any(len(adapter.down) for adapter in adapters):
        fused: FusedLinear = AdaptedLinear(weights, early_biases, adapters, dtype)
    else:
        fused = FusedLinear(weights, early_biases, dtype)
    modules = [fused] if len(layers) == 1 else [FusedPart(fused, index) for index in range(len(layers))]
    return [
        module if gain is None else Rescaled(module, gain, torch.zeros_like(gain) if bias is None else bias.float())
        for module, gain, bias in zip(modules, gains, biases, strict=True)
    ]


def _parts(layer: Any) -> tuple[Tensor, Tensor | None, LowRank, Tensor | None]:
    """A linear layer's weight, its bias, its adapters as one, and DoRA's gain for each output if it has any."""
    base = getattr(layer, "base_layer", layer)
    weight, bias, gain = base.weight.detach(), None if base.bias is None else base.bias.detach(), None
    if (quantization := getattr(base.weight, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight, quantization)
    downs, ups = weight[:0].float(), weight[:, :0].float()
    for name in _adapters_in_use(layer):
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        downs, ups = torch.cat([downs, down.weight.float()]), torch.cat([ups, scale * up.weight.float()], dim=1)
        if layer.use_dora[name]:
            gain = layer.lora_magnitude_vector[name].weight / torch.addmm(weight.float(), ups, downs).norm(dim=1)
        if up.bias is not None:
            bias = scale * up.bias if bias is None else bias + scale * up.bias
    return weight, bias, LowRank(downs, ups), gain


def _adapters_in_use(layer: Any) -> list[str]:
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]

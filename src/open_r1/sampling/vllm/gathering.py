"""Gathering the policy's weights for vLLM: one at a time, whole, and under the names of a model with no adapter."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from accelerate.utils import is_peft_model
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from open_r1.modeling.adapters import rounded_stochastically
from open_r1.utils.errors import UsageError


def check_weights(model: Any) -> None:
    """Refuse a policy whose weights vLLM's plain model could not hold."""
    if getattr(model, "is_loaded_in_8bit", False):
        raise UsageError("--use_vllm cannot take 8-bit weights. Use --load_in_4bit.")
    if not is_peft_model(model):
        return
    for config in model.peft_config.values():
        if not isinstance(config, LoraConfig) or config.lora_bias or config.trainable_token_indices:
            raise UsageError(
                "--use_vllm merges the adapter into the weights, so it takes only LoRA and DoRA, with no `lora_bias` "
                "and no `trainable_token_indices`."
            )
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(end, "original_module", end) for end in ends)
    if embedding.weight is head.weight and ends[0].weight is not ends[1].weight:
        raise UsageError(
            "--use_vllm holds this model's embeddings and head as one weight, and --lora_modules_to_save would train "
            "them apart. Leave both out of it, or set `ensure_weight_tying` in the adapter's config."
        )


@torch.no_grad()
def policy_weights(model: Any, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter in `dtype`, with its adapter merged into a copy. A tied one comes once.

    Shards are gathered, so every process must go through all of it, and use a weight before it asks for the next.
    """
    seen = set()
    for prefix, module, lora_layers in _plain_modules(model):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                continue
            seen.add(parameter)
            # An adapter on experts names its parameter. Any other is on the layer's weight.
            layers = [layer for layer in lora_layers if getattr(layer, "parameter_name", "weight") == name]
            with _gathered_from_zero3(parameter, layers):
                weight = _merged(_dequantized(parameter).to(dtype), layers)
                if isinstance(weight, DTensor):  # FSDP2's shard, which may be offloaded
                    weight = cast(DTensor, weight.to(device)).full_tensor()
                yield prefix + name, weight


def saved_buffers(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a checkpoint holds, in their own dtypes."""
    for prefix, module, _ in _plain_modules(model):
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer


def _plain_modules(module: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module, list[LoraLayer]]]:
    """Walk the model as it would be without peft's wrappers. Each module comes with the LoRA layers around it."""
    if is_peft_model(module):
        module = module.get_base_model()
    if isinstance(module, ModulesToSaveWrapper):
        module = module.modules_to_save[module.active_adapters[0]]
    lora_layers = []
    while isinstance(module, LoraLayer):  # experts have one for each of their parameters
        lora_layers.append(module)
        module = module.base_layer
    yield prefix, module, lora_layers
    for name, child in module.named_children():
        yield from _plain_modules(child, f"{prefix}{name}.")


def _gathered_from_zero3(parameter: Tensor, layers: Sequence[LoraLayer]) -> AbstractContextManager[None]:
    needed = [parameter]
    for layer in layers:
        needed += [own for name, own in layer.named_parameters() if not name.startswith("base_layer.")]
    if not any(hasattr(own, "ds_id") for own in needed):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(needed)


def _dequantized(parameter: Tensor) -> Tensor:
    if (state := getattr(parameter, "quant_state", None)) is None:
        return parameter.detach()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(parameter.data, state)


def _merged(weight: Tensor, layers: Sequence[LoraLayer]) -> Tensor:
    """Add the active adapters in fp32, and round stochastically: to the nearest, a young adapter would be lost."""
    if not layers:
        return weight
    merged = weight.float()
    for layer in layers:
        for adapter in layer.active_adapters:
            if adapter in layer.lora_variant:  # such as DoRA
                merged = layer.lora_variant[adapter].merge_safe(layer, adapter, merged)
            elif adapter in layer.r:
                merged = merged + layer.get_delta_weight(adapter)
    if isinstance(merged, DTensor) and isinstance(weight, DTensor):  # a product of shards may be left as partial sums
        merged = merged.redistribute(placements=weight.placements)
    return rounded_stochastically(merged, weight.dtype)

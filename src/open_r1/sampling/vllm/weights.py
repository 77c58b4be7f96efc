"""Sending the policy's weights to vLLM: gathering them one at a time, and loading them into its model."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from accelerate.utils import is_peft_model
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from open_r1.modeling.adapters import rounded_stochastically
from open_r1.utils.errors import UsageError


def load_all(model: Any, weights: Iterable[tuple[str, Tensor]], is_tied: bool) -> None:
    """Stream all weights through one call, and make sure that each found a place and each place a weight.

    One call, because vLLM walks all of its modules in each. It asks for a weight once it has copied the last.
    """
    spare: tuple[str, ...] = ("lm_head.",) if is_tied else ()
    # vLLM keeps SigLIP and CLIP one level deeper, and leaves out what follows the layer that gives the features.
    if is_nested := hasattr(getattr(model, "vision_tower", None), "vision_model"):
        spare += ("model.vision_tower.",)
    # It expects Qwen3-VL's experts as they were published, and transformers holds them transposed.
    transposes = any(getattr(module, "is_fused_checkpoint_transposed", False) for module in model.modules())
    watcher = _ReadWatcher()

    def offered() -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            if transposes and ".experts." in name:
                weight = weight.mT
            if not name.startswith(spare):
                watcher.unread[id(weight)] = name, weight
            if is_nested:
                name = re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
            yield name, weight

    stream = offered()
    with watcher:
        filled = model.load_weights(stream)
    for _ in stream:  # what vLLM did not ask for has no place either, and other ranks wait in its gather
        pass
    if unplaced := [name for name, _ in watcher.unread.values() if name not in filled]:
        raise RuntimeError(f"vLLM has no place for the weight {', '.join(unplaced[:5])}.")
    if unfilled := sorted({name for name, _ in model.named_parameters()} - filled):
        raise RuntimeError(f"No weight reached vLLM's {', '.join(unfilled[:5])}.")


@contextmanager
def repacking_experts(model: Any, model_config: Any) -> Iterator[None]:
    """Let vLLM lay new experts out as its kernel needs them. Some kernels would read a plain copy as noise."""
    from vllm.model_executor.model_loader import reload

    experts = [module for module in model.modules() if "w13_weight" in dict(module.named_parameters(recurse=False))]
    for module in experts:
        reload.initialize_layerwise_reload(module)
    yield
    for module in experts:
        reload.finalize_layerwise_reload(module, model_config)


class _ReadWatcher(TorchFunctionMode):
    """Takes a weight out of `unread` when a torch function uses its values.

    vLLM passes over some weights in silence, such as any bias that it lacks. The names that it returns cannot tell
    which: they are its own, and several of ours may be fused into one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unread: dict[int, tuple[str, Tensor]] = {}  # by `id`, which holding the tensor keeps unique

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for given in (*args, *(kwargs or {}).values()):
                for item in given if isinstance(given, list | tuple) else (given,):
                    self.unread.pop(id(item), None)
        return result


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

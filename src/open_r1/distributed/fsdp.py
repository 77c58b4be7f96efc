"""Sharding a model with FSDP2, as accelerate's plugin describes it.

accelerate would do this itself when training starts, but only after casting the whole model to fp32 in every
process, and with a policy that rounds the model's output, our log-probs, to 16 bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

_COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def shard(model: Any, accelerator: Any, dtype: torch.dtype | None, keep_trained_in_fp32: bool = False) -> None:
    """Shard the model in place, then cast its shards to `dtype`.

    Weights that were loaded in their file's own dtype are still mapped from it, so a process only ever holds its
    shards and, on a GPU, the layer that is being sharded.
    """
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.torch_device_mesh
    if mesh is None:
        mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    else:
        mesh = mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]
    offloads, can_pin = isinstance(plugin.cpu_offload, CPUOffloadPolicy), torch.accelerator.is_available()
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(_COMPUTE_DTYPES.get(accelerator.mixed_precision), torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=can_pin) if offloads else OffloadPolicy(),
    }
    plugin.set_auto_wrap_policy(model)
    is_layer = fsdp2_prepare_auto_wrap_policy(plugin, model) or (lambda module: False)
    # The embeddings and the head stay with the root, which holds them for the whole of a call.
    kept = (model, model.get_input_embeddings(), model.get_output_embeddings())
    for module in reversed(list(model.modules())):
        if is_layer(module) and module not in kept and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            fully_shard(module, reshard_after_forward=plugin.reshard_after_forward, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    if dtype is not None:
        # Not `to`: it would round buffers too, such as the rotary frequencies.
        as_they_are = {id(buffer) for buffer in model.buffers()}
        as_they_are |= {id(p) for p in model.parameters() if keep_trained_in_fp32 and p.requires_grad}
        model._apply(lambda tensor: tensor if id(tensor) in as_they_are else tensor.to(dtype))


def reshard(model: nn.Module) -> None:
    """Drop gathered weights, which a call without a backward pass leaves behind."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gathered(model: nn.Module, accelerator: Any) -> Iterator[None]:
    """Hold the whole model, so that decoding gathers it once and not for every token."""
    layers = [module for module in model.modules() if isinstance(module, FSDPModule) and module is not model]
    for layer in layers:
        layer.set_reshard_after_forward(False, recurse=False)
        layer.unshard()
    yield
    for layer in layers:
        layer.set_reshard_after_forward(accelerator.state.fsdp_plugin.reshard_after_forward, recurse=False)

"""A mixture of experts in a form that any GPU can record.

torch's `grouped_mm` has a kernel only for bf16 on Hopper and on Blackwell's data-centre cards. Elsewhere it loops over
the experts on the host, which a CUDA graph cannot do.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_NAME = "open_r1_every_expert"
_WITH_A_GROUPED_KERNEL = (9, 10)  # major compute capabilities


def with_fixed_shapes(module: Any) -> Any:
    """Switch a copy of a layer's experts to `every_expert` where `grouped_mm` would wait. Other modules pass."""
    is_plain_experts = hasattr(module, "_apply_gate") and module.has_gate and not module.has_bias
    if not is_plain_experts or getattr(module, "has_post_expert_norm", False):
        return module
    weight = module.down_proj
    if weight.is_cuda and not _has_grouped_kernel(weight):
        module.config = copy.copy(module.config)  # which the model itself reads too
        module.config._experts_implementation = _NAME
    return module


def _has_grouped_kernel(weight: Tensor) -> bool:
    major, _ = torch.cuda.get_device_capability(weight.device)
    return weight.dtype == torch.bfloat16 and major in _WITH_A_GROUPED_KERNEL


def every_expert(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run every expert on every token, and mix the outputs of those that the router chose.

    A decoding step is bound by reading the weights, and a batch of tokens chooses most of the experts anyway.
    transformers' `batched_mm` has fixed shapes too, but copies an expert for each token that chose it.
    """
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if not experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    widened = torch.bmm(hidden.to(gate_up.dtype).expand(len(gate_up), -1, -1), gate_up)
    outputs = torch.bmm(experts._apply_gate(widened), down).transpose(0, 1)  # (tokens, experts, width)
    chosen = outputs.gather(1, top_k_index.unsqueeze(2).expand(-1, -1, outputs.size(2)))
    return (chosen * top_k_weights.unsqueeze(2)).sum(dim=1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(_NAME, every_expert)

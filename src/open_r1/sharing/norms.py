"""RMSNorm on torch's fused kernel. transformers' takes eight kernels, and about twice as many backward."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from open_r1.sharing.transfers import without_autocast


def is_rms_norm(module: nn.Module) -> bool:
    """Whether it is Llama's kind. Those that add 1 to their weight name their epsilon otherwise."""
    is_named = type(module).__name__.endswith("RMSNorm")
    return is_named and hasattr(module, "variance_epsilon") and getattr(module, "weight", None) is not None


def is_zero_centered_norm(module: nn.Module) -> bool:
    """Whether it scales by 1 plus its weight, in fp32."""
    return type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def install_fused_norms(model: nn.Module) -> None:
    """This is for good rather than for one call, because gradient checkpointing runs the layers again."""
    for module in model.modules():
        if "forward" not in vars(module) and (is_rms_norm(module) or is_zero_centered_norm(module)):
            scales_in_fp32 = is_zero_centered_norm(module) or type(module).__name__.startswith("Gemma")
            module.forward = types.MethodType(_in_fp32 if scales_in_fp32 else _scaled, module)


def _scaled(norm: Any, hidden: Tensor) -> Tensor:
    with without_autocast(hidden.device):
        if norm.weight.dtype == hidden.dtype:
            return torch.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
        return norm.weight * torch.rms_norm(hidden, norm.weight.shape, eps=norm.variance_epsilon)


def _in_fp32(norm: Any, hidden: Tensor) -> Tensor:
    weight = norm.weight.float()
    weight, epsilon = (1 + weight, norm.eps) if is_zero_centered_norm(norm) else (weight, norm.variance_epsilon)
    return torch.rms_norm(hidden.float(), weight.shape, weight, epsilon).to(hidden.dtype)

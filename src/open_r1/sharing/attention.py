"""Attention over a packed sequence, and how it gets into a transformers model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from open_r1.sharing.packing import Attend
from open_r1.sharing.plan import Plan
from open_r1.sharing.tower import install_deepstack

_NAME = "shared_prompt"
# Not cuDNN's: it builds a graph for every new shape, and unpadded segments rarely repeat one.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa_segments(plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float) -> Tensor:
    """Attend with one SDPA call for each segment, so that no mask spans the sequence."""
    unmasked = SDPAParams(query, key, value, None, dropout, False, True) if query.is_cuda else None
    if unmasked is not None and (plan.window or not can_use_flash_attention(unmasked)):
        # In fp32, before Ampere, or under a window's mask.
        # The other fused kernel takes no grouped heads, and SDPA would run unfused.
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    keys, values = (plan.gather(x, 2).split(plan.key_lengths, dim=2) for x in (key, value))
    mask = partial(_mask, plan)
    with sdpa_kernel(SDPA_BACKENDS):
        outputs = [
            scaled_dot_product_attention(q, k, v, **mask(q, k), dropout_p=dropout, scale=scale, enable_gqa=True)
            for q, k, v in zip(query.split(plan.query_lengths, dim=2), keys, values, strict=True)
        ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _mask(plan: Plan, query: Tensor, key: Tensor) -> dict[str, Any]:
    """A segment's mask, in which the last query meets the last key. `is_causal` alone pairs up the first ones."""
    queries, keys = query.size(2), key.size(2)
    if plan.window and keys > plan.window:
        recent = query.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries - plan.window + 1)
        return {"attn_mask": recent.tril(keys - queries) if plan.is_causal else recent}
    if not plan.is_causal:
        return {}
    if queries == keys:
        return {"is_causal": True}
    if query.is_cuda:  # reaches the fused kernels without a mask in memory
        return {"attn_mask": causal_lower_right(queries, keys)}
    return {"attn_mask": query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)}


def flash_segments(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """Attend over all segments in one flash-attn call. Its causal mask aligns bottom right, as suffixes need."""
    from flash_attn import flash_attn_varlen_func

    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # (tokens, heads, head size)
    return flash_attn_varlen_func(
        query,
        plan.gather(key, 0),
        plan.gather(value, 0),
        cu_seqlens_q=plan.query_offsets,
        cu_seqlens_k=plan.key_offsets,
        max_seqlen_q=plan.max_lengths[0],
        max_seqlen_k=plan.max_lengths[1],
        dropout_p=dropout,
        softmax_scale=scale,
        causal=plan.is_causal,
        window_size=(plan.window - 1, plan.max_lengths[1]) if plan.window else (-1, -1),
    ).unsqueeze(0)


def install_attention(model: PreTrainedModel) -> None:
    """Route the language model's attention through us. Ordinary calls still get plain SDPA.

    This is for good rather than for one call, because gradient checkpointing runs the layers again during the
    backward pass. transformers leaves the name out of saved configs.
    """
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.get_decoder().config._attn_implementation = _NAME
    install_deepstack(model.get_decoder())


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Under autocast the rotary embedding leaves queries and keys in fp32, which fused kernels do not take.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if options.get("s_aux") is not None:
        raise RuntimeError("The model's attention has sinks, which a packed sequence lacks. Use --share_prompt false.")
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, options.get("scaling"), options.get("dropout", 0.0)), None

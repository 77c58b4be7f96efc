"""CPU forms of the ops that only CUDA has, with the CUDA kernels' rules about their inputs."""

import itertools

import torch
import torch.nn.attention.varlen  # registers the ops in `torch_attn`

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def visible_keys(queries, keys, window):
    """Flash attention's mask, (queries, keys). It is aligned to the bottom right: the last query meets the last key."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    left, right = (keys + queries if side < 0 else side for side in window)
    return (ahead >= -left) & (ahead <= right)


def _segments(query, key, value, query_offsets, key_offsets, max_query, max_key, is_causal, scale, window):
    """Each segment's slices, then its queries, keys and values as (heads, tokens, head size), and its logits."""
    _require(query.dtype in HALVES, "FlashAttention only support fp16 and bf16 data type")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query_offsets.dtype == key_offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(query_offsets.is_contiguous() and key_offsets.is_contiguous(), "cu_seqlens must be contiguous")
    _require(query.size(2) % 8 == 0 and query.size(2) <= 256, "head_size must be a multiple of 8, and at most 256")
    _require(query.size(1) % key.size(1) == 0, "Number of heads in key/value must divide number of heads in query")
    _require(all(x.stride(-1) == 1 for x in (query, key, value)), "Input tensor must have contiguous last dimension")
    # A GPU does not check these. It reads out of bounds, or leaves rows unwritten.
    _require((query_offsets[-1], key_offsets[-1]) == (len(query), len(key)), "cu_seqlens must end at the token count")
    _require(query_offsets.diff().max() <= max_query and key_offsets.diff().max() <= max_key, "max_seqlen is too small")

    left, right = window or (-1, -1)
    bounds = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (query_offsets, key_offsets))
    for rows, columns in zip(*bounds, strict=True):
        q, k, v = (x.transpose(0, 1).float() for x in (query[rows], key[columns], value[columns]))
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        mask = visible_keys(q.size(1), k.size(1), (left, 0 if is_causal else right))
        yield rows, columns, q, k, v, (q @ k.mT * scale).masked_fill(~mask, -torch.inf)


def _unpaged(key, value, query_offsets, key_offsets, max_key, lengths, table):
    """The pages that each segment uses, as the keys and offsets of a call without pages."""
    _require(key.dim() == 4 and key.size(1) % 256 == 0, "Paged KV cache block size must be divisible by 256")
    _require(lengths.dtype == table.dtype == torch.int32, "seqused_k and block_table must have dtype int32")
    _require(lengths.is_contiguous() and table.stride(-1) == 1, "seqused_k and block_table must be contiguous")
    _require(key_offsets is not None and key_offsets.dtype == torch.int32, "cu_seqlens_k must be set, in int32")
    _require(len(table) == len(lengths) == len(query_offsets) - 1 == len(key_offsets) - 1, "one row for each segment")
    _require(lengths.min() > 0 and lengths.max() <= min(max_key, table.size(1) * key.size(1)), "seqused_k is too long")
    used = [
        torch.cat([pool[pages[: -(-length // pool.size(1))]].flatten(0, 1)[:length] for pages, length in pairs])
        for pool, pairs in ((pool, zip(table.long(), lengths.tolist(), strict=True)) for pool in (key, value))
    ]
    return *used, torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int()


def varlen_attention(query, key, value, cu_q, cu_k, max_q, max_k, is_causal=False, scale=None, window=None, *later):
    _, used, table, splits = (*later, None, None, None, None)[:4]
    _require((used is None) == (table is None), "the stand-in takes seqused_k only with block_table")
    if table is not None:
        stacks_heads = max_q == 1 and query.size(1) > key.size(2) and max(window or [-1]) < 0
        _require(stacks_heads or splits == 1, "a GPU would not notice, but split paths would all go to the first row")
        key, value, cu_k = _unpaged(key, value, cu_q, cu_k, max_k, used, table)
    scale = query.size(2) ** -0.5 if scale is None else scale
    output, log_sums = query.new_empty(query.shape), torch.empty(query.size(1), len(query))
    for rows, _, _, _, v, logits in _segments(query, key, value, cu_q, cu_k, max_q, max_k, is_causal, scale, window):
        output[rows], log_sums[:, rows] = (logits.softmax(dim=-1) @ v).transpose(0, 1), logits.logsumexp(dim=-1)
    return output, log_sums, torch.zeros(2, dtype=torch.uint64)


def varlen_attention_backward(
    gradient, query, key, value, output, log_sums, cu_q, cu_k, max_q, max_k, is_causal, rng, scale=None, window=None
):
    _require(gradient.dtype == query.dtype, "query and dout must have the same dtype")
    scale = query.size(2) ** -0.5 if scale is None else scale
    to_query, to_key, to_value = (x.new_empty(x.shape) for x in (query, key, value))
    segments = _segments(query, key, value, cu_q, cu_k, max_q, max_k, is_causal, scale, window)
    for rows, columns, q, k, v, logits in segments:
        weights, upstream = logits.softmax(dim=-1), gradient[rows].transpose(0, 1).float()
        to_weights = upstream @ v.mT
        to_logits = weights * (to_weights - (weights * to_weights).sum(dim=-1, keepdim=True)) * scale
        to_query[rows] = (to_logits @ k).transpose(0, 1)
        for target, by_head in ((to_key, to_logits.mT @ q), (to_value, weights.mT @ upstream)):
            target[columns] = by_head.unflatten(0, (key.size(1), -1)).sum(dim=1).transpose(0, 1)
    return to_query, to_key, to_value


def _rms_norm(hidden, shape, weight=None, eps=None):
    wide, axes = hidden.float(), tuple(range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    inverse = (wide.square().mean(axes, keepdim=True) + eps).rsqrt()
    return (wide * inverse * (1 if weight is None else weight.float())).to(hidden.dtype).contiguous(), inverse


def _rms_norm_backward(gradient, hidden, shape, inverse, weight, wanted):
    normed, axes = hidden.float() * inverse, tuple(range(-len(shape), 0))
    to_normed = gradient.float() * (1 if weight is None else weight.float())
    to_hidden = (to_normed - normed * (to_normed * normed).mean(axes, keepdim=True)) * inverse
    to_weight = (gradient.float() * normed).reshape(-1, *shape).sum(dim=0).to(weight.dtype) if wanted[1] else None
    return to_hidden.to(hidden.dtype), to_weight


def _softmax(op):
    return lambda values, dim, half_to_float: op(values.float() if half_to_float else values, dim, False)


def _softmax_backward(op):
    return lambda gradient, output, dim, dtype: op(gradient, output, dim, output.dtype).to(dtype)


def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """SDPA as one op with a derivative. torch's own asks the driver which kernel to take."""
    _require(enable_gqa or key.size(-3) in (1, query.size(-3)), "grouped heads need enable_gqa")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if dropout_p:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


KERNELS = {
    torch.ops.torch_attn._varlen_attn.default: varlen_attention,
    torch.ops.torch_attn._varlen_attn_backward.default: varlen_attention_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._softmax.default: _softmax(aten._softmax.default),
    aten._log_softmax.default: _softmax(aten._log_softmax.default),
    aten._softmax_backward_data.default: _softmax_backward(aten._softmax_backward_data.default),
    aten._log_softmax_backward_data.default: _softmax_backward(aten._log_softmax_backward_data.default),
    aten.histc.default: lambda values, *args, **kwargs: values.float().histc(*args, **kwargs).to(values.dtype),
}

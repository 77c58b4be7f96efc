"""The plan, and the kernels that read it, against one dense mask."""

import itertools
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.sharing.attention import flash_segments, sdpa_segments
from open_r1.sharing.packing import plan_sequence

CPU = torch.device("cpu")
shapes = st.lists(
    st.tuples(st.integers(1, 7), st.lists(st.integers(1, 5), min_size=1, max_size=4)), min_size=1, max_size=3
)


def dense_mask(shapes):
    """Token i sees token j if j is not later, and lies in i's own suffix or in its group's prefix."""
    owners = []
    for group, (prompt_length, completion_lengths) in enumerate(shapes):
        owners += [(group, "prefix")] * (prompt_length - 1)
        owners += [(group, suffix) for suffix, length in enumerate(completion_lengths) for _ in range(length)]
    return torch.tensor(
        [
            [j <= i and key in (query, (query[0], "prefix")) for j, key in enumerate(owners)]
            for i, query in enumerate(owners)
        ]
    )


def dense_attention(query, key, value, mask, scale):
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    weights = (query @ key.transpose(-1, -2) * scale).masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return (weights @ value).transpose(1, 2)


def random_heads(tokens, batch=1):
    generator = torch.Generator().manual_seed(tokens)
    return [torch.randn(batch, heads, tokens, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]


def assert_matches_dense_attention(kernel, shapes):
    mask = dense_mask(shapes)
    inputs = random_heads(len(mask))
    actual, expected = kernel(plan_sequence(shapes)[0], *inputs, 0.3, 0.0), dense_attention(*inputs, mask, 0.3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (actual, expected)))


@given(shapes)
def test_a_packed_sequence_holds_each_prompt_once_and_no_padding(shapes):
    plan, suffix_index = plan_sequence(shapes)
    assert sum(plan.query_lengths) == sum(prompt - 1 + sum(lengths) for prompt, lengths in shapes)
    assert len(set(suffix_index.tolist())) == len(suffix_index) == sum(sum(lengths) for _, lengths in shapes)
    assert sum(plan.key_lengths) == len(plan.key_index) == plan.key_offsets[-1]


@given(shapes)
def test_sdpa_matches_a_dense_mask(shapes):
    assert_matches_dense_attention(sdpa_segments, shapes)


def varlen_as_documented(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal, window_size
):
    """flash-attn has no CPU kernel. This follows its documentation; test_gpu.py runs the real one."""
    assert causal and dropout_p == 0 and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    assert window_size == (-1, -1)
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
        bottom_right = torch.ones(b - a, d - c, dtype=torch.bool).tril(int((d - c) - (b - a)))
        heads_first = (x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
        outputs.append(dense_attention(*heads_first, bottom_right, softmax_scale)[0])
    return torch.cat(outputs)


@given(shapes)
def test_the_flash_call_matches_a_dense_mask(shapes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=varlen_as_documented))
        assert_matches_dense_attention(flash_segments, shapes)


@given(shapes, st.sets(st.integers(0, 2)))
def test_a_prefilled_prefix_gives_its_suffixes_what_one_in_the_sequence_does(shapes, prefilled):
    whole_plan, whole_suffixes = plan_sequence(shapes)
    query, key, value = random_heads(sum(whole_plan.query_lengths))
    lengths = [length for prompt, completions in shapes for length in (prompt - 1, sum(completions))]
    parts = torch.arange(query.size(2)).split(lengths)
    is_outside = [place % 2 == 0 and place // 2 in prefilled for place in range(len(parts))]
    inside, outside = ([part for part, out in zip(parts, is_outside, strict=True) if out == side] for side in (0, 1))
    keys = torch.cat(inside + outside)
    plan, suffixes = plan_sequence(shapes, prefilled)
    actual = sdpa_segments(plan, query[:, :, torch.cat(inside)], key[:, :, keys], value[:, :, keys], 0.3, 0.0)
    expected = sdpa_segments(whole_plan, query, key, value, 0.3, 0.0)
    torch.testing.assert_close(actual[:, suffixes], expected[:, whole_suffixes])

"""The plan, and the kernels that read it, against one dense mask."""

import itertools
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.rollout.cache import GroupCache
from open_r1.sharing.attention import flash_segments, sdpa_segments
from open_r1.sharing.packing import plan_row

CPU = torch.device("cpu")
shapes = st.lists(
    st.tuples(st.integers(1, 7), st.lists(st.integers(1, 5), min_size=1, max_size=4)), min_size=1, max_size=3
)


def dense_mask(shapes):
    """Token i sees token j if j is not later, and lies in i's own branch or in its group's trunk."""
    owners = []
    for group, (prompt_length, completion_lengths) in enumerate(shapes):
        owners += [(group, "trunk")] * (prompt_length - 1)
        owners += [(group, branch) for branch, length in enumerate(completion_lengths) for _ in range(length)]
    return torch.tensor(
        [
            [j <= i and key in (query, (query[0], "trunk")) for j, key in enumerate(owners)]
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
    actual, expected = kernel(plan_row(shapes, CPU)[0], *inputs, 0.3, 0.0), dense_attention(*inputs, mask, 0.3)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (actual, expected)))


@given(shapes)
def test_a_row_holds_each_prompt_once_and_no_padding(shapes):
    plan, branch_index = plan_row(shapes, CPU)
    assert sum(plan.query_lengths) == sum(prompt - 1 + sum(lengths) for prompt, lengths in shapes)
    assert len(set(branch_index.tolist())) == len(branch_index) == sum(sum(lengths) for _, lengths in shapes)
    assert sum(plan.key_lengths) == len(plan.key_index) == plan.key_offsets[-1]


@given(shapes)
def test_sdpa_matches_a_dense_mask(shapes):
    assert_matches_dense_attention(sdpa_segments, shapes)


def varlen_as_documented(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal
):
    """flash-attn has no CPU kernel. This follows its documentation; test_gpu.py runs the real one."""
    assert causal and dropout_p == 0 and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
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


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 3), st.sampled_from([1, 3, 70]))
@torch.no_grad()
def test_the_group_cache_matches_a_cache_for_each_completion(prompt_lengths, group_size, steps):
    _, prompt_keys, prompt_values = random_heads(sum(prompt_lengths))
    query, key, value = (
        x.unflatten(2, (steps, group_size)) for x in random_heads(steps * group_size, len(prompt_lengths))
    )
    cache = GroupCache(prompt_lengths, group_size)
    cache.store_prompts(0, prompt_keys, prompt_values)
    for step in range(steps):
        cache.advance()
        output = cache.attend(0, query[:, :, step], key[:, :, step], value[:, :, step], 0.3, 0.0)

    for prompt, member in itertools.product(range(len(prompt_lengths)), range(group_size)):
        keys, values = (
            torch.cat([stored.split(prompt_lengths, dim=2)[prompt], new[None, prompt, :, :, member]], dim=2)
            for stored, new in ((prompt_keys, key), (prompt_values, value))
        )
        expected = dense_attention(query[None, prompt, :, -1:, member], keys, values, torch.tensor(True), 0.3)
        torch.testing.assert_close(output[prompt, member], expected[0, 0])

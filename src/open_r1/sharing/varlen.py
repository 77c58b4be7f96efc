"""All of a packed sequence's segments in one attention call, on the flash attention that is built into torch."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from open_r1.sharing.attention import sdpa_segments
from open_r1.sharing.kernel_checks import outside_any_pass, passes_check
from open_r1.sharing.packing import plan_sequence
from open_r1.sharing.plan import Plan
from open_r1.utils.errors import first_line

# torch 2.11 has no such argument, and hands grouped heads to the kernel unasked.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
TOLERANCE = 0.03  # of the relative error. Rounding to bf16 gives 0.005, and a wrong mask more than 0.1


class KernelCase(NamedTuple):
    """The device, dtype and shape of attention for which the kernel is checked."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    heads_per_key: int = 1
    is_causal: bool = True
    has_window: bool = False


_verdicts: dict[KernelCase, bool] = {}


def varlen_segments(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """Attend with one call of `varlen_attn` where it can run, and with `sdpa_segments` elsewhere."""
    sizes = query.size(3), query.size(1) // key.size(1)
    case = KernelCase(query.device, query.dtype, *sizes, plan.is_causal, plan.window is not None)
    if dropout or not varlen_works(case):
        return sdpa_segments(plan, query, key, value, scale, dropout)
    return _varlen(plan, query, key, value, scale)


def varlen_works(case: KernelCase) -> bool:
    """Whether the kernel takes this case and agrees with SDPA on it. The first failure is a warning."""
    warning = "torch's variable-length attention {}. Using one SDPA call for each segment, which is slower."
    return (case in _verdicts or suits_flash_attention(case)) and passes_check(case, _verdicts, _fault, warning)


def suits_flash_attention(case: KernelCase) -> bool:
    if case.device.type != "cuda" or case.dtype not in (torch.float16, torch.bfloat16):
        return False
    return case.head_size % 8 == 0 and case.head_size <= 256 and torch.cuda.get_device_capability(case.device) >= (8, 0)


def _varlen(plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # (tokens, heads, head size)
    max_query, max_key = plan.max_lengths
    # Flash attention aligns a window to the bottom right, as suffixes need, and drops one that spans all keys.
    # Without a window, torch would take cuDNN on an H100, which builds a graph for every new shape.
    window = (-1, 0) if plan.is_causal else (max_key, max_key)
    window = (plan.window - 1, window[1]) if plan.window else window
    output = varlen_attn(
        query,
        plan.gather(key, 0),
        plan.gather(value, 0),
        plan.query_offsets,
        plan.key_offsets,
        max_query,
        max_key,
        scale=scale,
        window_size=window,
        **_GROUPED_HEADS,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)


def _fault(case: KernelCase) -> str | None:
    """Compare the kernel's output and gradients with SDPA's, in fp32 on the CPU, and say what is wrong."""
    with outside_any_pass():
        # Segments on both sides of the kernel's block of 128 tokens, and a window in which one key more would show.
        plan = plan_sequence([(141, [1, 30]), (4, [133])])[0]
        plan = replace(plan, is_causal=case.is_causal, window=5 if case.has_window else None)
        generator, heads = torch.Generator().manual_seed(0), 2 * case.heads_per_key
        shapes = [(1, count, sum(plan.query_lengths), case.head_size) for count in (heads, 2, 2, heads)]
        tensors = [torch.randn(shape, generator=generator).to(case.dtype) for shape in shapes]
        scale = 1.5 * case.head_size**-0.5  # not the default, so that ignoring it shows
        expected = _with_gradients(partial(sdpa_segments, plan, scale=scale, dropout=0.0), [x.float() for x in tensors])
        try:
            kernel = partial(_varlen, plan.to(case.device), scale=scale)
            actual = _with_gradients(kernel, [x.to(case.device) for x in tensors])
            errors = [(x.cpu().float() - y).norm() / y.norm() for x, y in zip(actual, expected, strict=True)]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            return f"failed ({first_line(error)})"
    worst = torch.stack(errors).max().item()
    return None if worst < TOLERANCE else f"differs from SDPA by {worst:.0%}"


def _with_gradients(attention: Callable[[Tensor, Tensor, Tensor], Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """The output for a query, a key and a value, then their gradients under the fourth tensor."""
    inputs = [tensor.requires_grad_() for tensor in tensors[:3]]
    output = attention(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, tensors[3].transpose(1, 2))]

"""Attention over pages in one call, on the flash attention that is built into torch.

Each row of a step is a sequence of one query, whose pages are its prompt's and then its own. Only in that form, and
without a window, does the kernel stack the heads that share keys, and split a long path among the GPU's cores. A second
call for each group's prompt would have neither, and merging the two would take five more kernels in each layer.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from open_r1.sharing.kernel_checks import outside_any_pass, passes_check
from open_r1.sharing.layers.tiles import Path, padded, plan_tiles, tiled_attention
from open_r1.sharing.varlen import TOLERANCE, KernelCase, suits_flash_attention
from open_r1.utils.errors import first_line

KERNEL_PAGE_SIZE = 256  # the least that it takes
# torch 2.11's does not.
_TAKES_PAGES = {"block_table", "num_splits"} <= inspect.signature(varlen_attn).parameters.keys()

_verdicts: dict[KernelCase, bool] = {}


def kernel_works(case: KernelCase) -> bool:
    """Whether the kernel takes this case and agrees with the plain form on it. The first failure is a warning."""
    warning = "torch's paged attention {}. Decoding with plain products, which is slower."
    return _TAKES_PAGES and suits_flash_attention(case) and passes_check(case, _verdicts, _fault, warning)


def kernel_attention(table: Tensor, indexes: Tensor, window: int | None) -> Callable[[Tensor, Tensor, float], Tensor]:
    """As `tiled_attention`. `table` is (rows, pages), in int32."""
    lengths, longest = (indexes + 1).int(), table.size(1) * KERNEL_PAGE_SIZE
    offsets = torch.arange(len(table) + 1, dtype=torch.int32, device=table.device)

    def attend(pool: Tensor, query: Tensor, scale: float) -> Tensor:
        keys, values = pool.transpose(2, 3)
        # Unless it stacks heads, it would write every split path's result to the first row (pytorch issue 194167).
        stacks_heads = window is None and query.size(1) > keys.size(2)
        # It wants offsets of keys too, and then goes by `seqused_k` and the table.
        output = varlen_attn(
            *(query, keys, values, offsets, offsets, 1, longest),
            scale=scale,
            window_size=(window - 1, 0) if window else (-1, -1),
            enable_gqa=True,
            seqused_k=lengths,
            block_table=table,
            num_splits=None if stacks_heads else 1,
        )
        assert isinstance(output, Tensor)
        return output

    return attend


def _fault(case: KernelCase) -> str | None:
    """Compare the kernel with the plain form in fp32 on the CPU, and say what is wrong."""
    # Pages out of order, a shared one, and rows on both sides of a page's end.
    paths = [
        Path([4], [2, 1], range(2), 511, 512),
        Path([4], [5], range(2, 3), 258, 258),
        Path([], [3], range(3, 4), 1, 1),
    ]
    indexes, window = torch.tensor([511, 512, 258, 1]), 5 if case.has_window else None
    table = torch.tensor([padded([*p.shared, *p.own], 4) for p in paths for _ in p.rows], dtype=torch.int32)
    heads, scale = 2 * case.heads_per_key, 1.5 * case.head_size**-0.5  # not the default, so that ignoring it shows
    with outside_any_pass():
        generator = torch.Generator().manual_seed(0)
        shapes = (2, 6, 2, KERNEL_PAGE_SIZE, case.head_size), (len(indexes), heads, case.head_size)
        pool, query = (torch.randn(shape, generator=generator).to(case.dtype) for shape in shapes)
        plan = plan_tiles(paths, len(indexes), KERNEL_PAGE_SIZE, window, torch.inf, fixes_shapes=False)
        expected = tiled_attention(plan, indexes, pool.float(), heads, window)(pool.float(), query.float(), scale)
        try:
            table, indexes, pool, query = (tensor.to(case.device) for tensor in (table, indexes, pool, query))
            actual = kernel_attention(table, indexes, window)(pool, query, scale).cpu().float()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            return f"failed ({first_line(error)})"
    worst = ((actual - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max().item()
    return None if worst < TOLERANCE else f"differs from the plain form by {worst:.0%}"

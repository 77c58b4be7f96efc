"""Qwen's and GLM's vision towers, with one attention call for each block and no wait for the device.

By themselves they read the grid and the segments' lengths back from the device, in every block, and call SDPA once
for each frame or window. Here all that follows from the grid is computed on the host, and passed in.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, vision_utils

from open_r1.sharing.head import replaced_forward
from open_r1.sharing.plan import Kernel, Plan
from open_r1.sharing.transfers import to_device

# A block hands over all of its segments in one call if the name of its attention contains "flash".
_NAME = "shared_prompt_flash"


def install_grid_attention(tower: Any, kernel: Kernel) -> None:
    """Run the blocks' attention on `kernel`, in calls that have `grid_keywords`. A tower not on SDPA is left alone.

    This is for good, because gradient checkpointing runs the blocks again during the backward pass.
    """
    if tower.config._attn_implementation != "sdpa":
        return
    AttentionInterface.register(_NAME, _attention)
    renamed = copy.copy(tower.config)
    renamed._attn_implementation = _NAME
    for block in tower.blocks:
        block.attn.forward = partial(_forward, block.attn, block.attn.forward, renamed, kernel)


def _forward(
    module: Any, forward: Callable[..., Tensor], renamed: PreTrainedConfig, kernel: Kernel, *args: Any, **kwargs: Any
) -> Tensor:
    if "plan_for" not in kwargs:
        return forward(*args, **kwargs)
    config, module.config = module.config, renamed
    try:
        return forward(*args, **kwargs | {"kernel": kernel})
    finally:
        module.config = config


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    kernel: Kernel,
    plan_for: Callable[[Tensor], Plan],
    cu_seq_lens_q: Tensor,
    scaling: float,
    dropout: float,
    **unused: Any,
) -> tuple[Tensor, None]:
    return kernel(plan_for(cu_seq_lens_q), query.to(value.dtype), key.to(value.dtype), value, scaling, dropout), None


def grid_keywords(tower: Any, grid: Tensor, device: torch.device) -> dict[str, Any]:
    """What the tower would compute from `grid`, which is on the host, as the keywords that it takes instead."""
    merge, offsets = tower.spatial_merge_size, {"seqlen": vision_utils.get_vision_cu_seqlens(grid)}
    indices = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    if hasattr(tower, "window_size"):  # Qwen2.5-VL
        indices["window_index"], offsets["window_seqlen"] = vision_utils.get_vision_window_index(
            grid, merge, tower.window_size, tower.patch_size
        )
    if hasattr(tower, "num_grid_per_side"):  # Qwen3-VL
        indices["interp_indices"], indices["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        )
    keywords: dict[str, Any] = {name: to_device(values, device) for name, values in indices.items()}

    # Windows divide frames, so two sets of offsets with one length are the same.
    plans = {
        len(cu_seqlens): Plan.bidirectional(cu_seqlens.diff().tolist()).to(device) for cu_seqlens in offsets.values()
    }
    is_on_flash_attn = "flash" in tower.config._attn_implementation  # any other attention reads offsets on the host
    for name, cu_seqlens in offsets.items():
        keywords[f"cu_{name}s"] = plans[len(cu_seqlens)].query_offsets if is_on_flash_attn else cu_seqlens
        keywords[f"max_{name}"] = plans[len(cu_seqlens)].max_lengths[0]
    # A function, since FSDP2 would rebuild a dataclass among a block's arguments.
    return keywords if is_on_flash_attn else keywords | {"plan_for": lambda cu_seqlens: plans[len(cu_seqlens)]}


@contextmanager
def patches_by_matmul(tower: Any) -> Iterator[None]:
    """Embed patches with a matrix product. cuDNN plans a Conv3d anew for each number of patches, and can be slow."""
    with ExitStack() as stack:
        for module in tower.patch_embed.modules():  # with an adapter there are several
            if type(module) is nn.Conv3d and module.groups == 1 and module.padding == (0, 0, 0):
                stack.enter_context(replaced_forward(module, partial(_convolve, module, module.forward)))
        yield


def positions_on_device(tower: Any, device: torch.device) -> AbstractContextManager[None]:
    """Copy the grid to the device for GLM's position embedding, which indexes it there."""
    if (embedding := getattr(tower, "embeddings", None)) is None:
        return nullcontext()
    forward = embedding.forward
    return replaced_forward(embedding, lambda *inputs: forward(*(to_device(tensor, device) for tensor in inputs)))


def _convolve(conv: nn.Conv3d, forward: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor:
    if patches.shape[2:] != conv.kernel_size:
        return forward(patches)
    return nn.functional.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[..., None, None, None]

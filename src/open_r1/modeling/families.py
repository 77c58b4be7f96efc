"""The model families whose packed rows are proven exact. Each has a tiny checkpoint in the tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Prompt


def counted_positions(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    return torch.arange(len(prompt)).unsqueeze(0)  # (1, tokens)


def multimodal_positions(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    """M-RoPE: time, height and width. An image takes up fewer positions than it has tokens."""
    token_ids = prompt.token_ids.unsqueeze(0)
    positions, _ = model.base_model.get_rope_index(
        token_ids,
        mm_token_type_ids=(token_ids == model.config.image_token_id).int(),
        image_grid_thw=prompt.image_inputs.get("image_grid_thw"),
    )
    return positions  # (3, 1, tokens)


@dataclass(frozen=True)
class Family:
    positions: Callable[[PreTrainedModel, Prompt], Tensor]  # `position_ids` for a batch of one
    image_axis: int  # the axis along which several prompts' image inputs join into one row
    wrap_features: Callable[[Tensor], Any]  # (image tokens, width) in the form of the tower's `pooler_output`


_QWEN_VL = Family(multimodal_positions, image_axis=0, wrap_features=lambda features: [features])
_IDEFICS = Family(counted_positions, image_axis=1, wrap_features=lambda features: features.unsqueeze(0))

# An allow-list, because packing fails silently: qwen3_5's linear attention carries state along the row.
FAMILIES = {
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
}

"""A model's dimensions, whatever its family's config calls them."""

import math
from dataclasses import dataclass
from typing import Any

from open_r1.modeling.prompt import Prompt

# What turns the tower's patches into tokens.
PROJECTOR_NAMES = ("merger", "connector", "multi_modal_projector", "embed_vision", "visual.downsample")


def layer_config(text_config: Any, layer: int) -> Any:
    """The config as one layer reads it. Gemma 4's heads differ from layer to layer."""
    return text_config.per_layer_config[layer] if getattr(text_config, "is_heterogeneous", False) else text_config


def experts_for_a_token(text_config: Any) -> int:
    """Count the experts that a token is routed to: 0 unless the model is a mixture of experts."""
    return getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", None) or 0


def head_size(text_config: Any) -> int:
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def key_width(text_config: Any) -> int:
    heads = getattr(text_config, "num_key_value_heads", None) or text_config.num_attention_heads
    return heads * head_size(text_config)


@dataclass(frozen=True)
class TowerShape:
    layers: int
    width: int
    mlp_width: int
    patch_side: int  # in pixels
    frames_in_a_patch: int
    patches_in_a_token: int

    @classmethod
    def of(cls, config: Any) -> "TowerShape":
        vision = config.vision_config
        width = getattr(vision, "embed_dim", None) or vision.hidden_size
        merged = getattr(vision, "spatial_merge_size", None) or getattr(config, "scale_factor", None)
        merged = merged or getattr(vision, "pooling_kernel_size", None)
        if tokens := getattr(config, "mm_tokens_per_image", None):  # Gemma 3 pools its one tile
            merged = vision.image_size // vision.patch_size // math.isqrt(tokens)
        # GLM's `intermediate_size` is its merger's.
        mlp_width = vision.out_hidden_size if config.model_type == "glm4v" else getattr(vision, "intermediate_size", 0)
        return cls(
            getattr(vision, "depth", None) or vision.num_hidden_layers,
            width,
            mlp_width or int(width * vision.mlp_ratio),
            vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0],
            getattr(vision, "temporal_patch_size", 1),
            (merged or round(1 / getattr(config, "downsample_ratio", 1))) ** 2,
        )

    def views(self, prompt: Prompt) -> list[int]:
        """The patches of each image, pair of frames or tile. Patches attend within one of those."""
        inputs = prompt.image_inputs
        if grids := [grid for name, thw in inputs.items() if name.endswith("grid_thw") for grid in thw.tolist()]:
            return [height * width for times, height, width in grids for _ in range(times)]
        shape = inputs["pixel_values"].shape
        if "image_position_ids" in inputs:  # Gemma 4's are (images, patches, values)
            return [shape[1]] * shape[0]
        return [(shape[-2] // self.patch_side) * (shape[-1] // self.patch_side)] * shape[:-3].numel()


def patch_layout(config: Any) -> tuple[Any, ...]:
    """What two models must have in common for one to read the images that were processed for the other."""
    patch_size = getattr(getattr(config, "vision_config", None), "patch_size", None)
    return config.model_type, patch_size, getattr(config, "scale_factor", None)

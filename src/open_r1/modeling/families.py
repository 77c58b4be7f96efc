"""The model families whose packed sequences are proven exact. Each has a tiny checkpoint in the tests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.modeling.prompt import Prompt

TowerInputs = dict[str, Any]  # the arguments of `get_image_features`


def counted_positions(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    return torch.arange(len(prompt)).unsqueeze(0)  # (1, tokens)


def multimodal_positions(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    """Compute M-RoPE's positions: time, height and width. An image takes fewer positions than it has tokens."""
    grids = {name: prompt.image_inputs[name] for name in prompt.image_inputs if not name.startswith("pixel_values")}
    kinds = token_kinds(model.config, prompt.token_ids)
    positions, _ = model.base_model.get_rope_index(prompt.token_ids[None], mm_token_type_ids=kinds[None], **grids)
    return positions  # (3, 1, tokens)


def token_kinds(config: PreTrainedConfig, token_ids: Tensor) -> Tensor:
    """Mark each token: 0 for text, 1 for an image's placeholder and 2 for a video's."""
    kinds = torch.zeros_like(token_ids)
    for kind, name in ((1, "image_token_id"), (2, "video_token_id")):
        if (placeholder := getattr(config, name, None)) is not None:
            kinds[token_ids == placeholder] = kind
    return kinds


def grid_pieces(config: PreTrainedConfig, prompt: Prompt) -> list[TowerInputs]:
    """Split a prompt's pixels into a piece for each image and each pair of frames. Qwen's tower sees both alike."""
    inputs, waiting = prompt.image_inputs, {}
    for kind, pixels, grids in ((1, "pixel_values", "image_grid_thw"), (2, "pixel_values_videos", "video_grid_thw")):
        if pixels in inputs:
            flat = [(1, height, width) for times, height, width in inputs[grids].tolist() for _ in range(times)]
            waiting[kind] = zip(inputs[pixels].split([height * width for _, height, width in flat]), flat, strict=True)
    pieces, kinds = [], token_kinds(config, prompt.token_ids)
    kinds = kinds[kinds > 0]
    while len(kinds):
        patches, grid = next(waiting[int(kinds[0])])
        pieces.append({"pixel_values": patches, "image_grid_thw": torch.tensor([grid])})
        kinds = kinds[len(patches) // config.vision_config.spatial_merge_size**2 :]
    return pieces


def tile_pieces(axis: int) -> Callable[[PreTrainedConfig, Prompt], list[TowerInputs]]:
    def pieces(config: PreTrainedConfig, prompt: Prompt) -> list[TowerInputs]:
        tiles = zip(*(values.split(1, axis) for values in prompt.image_inputs.values()), strict=True)
        return [dict(zip(prompt.image_inputs, tile, strict=True)) for tile in tiles]

    return pieces


def one_piece(config: PreTrainedConfig, prompt: Prompt) -> list[TowerInputs]:
    return [dict(prompt.image_inputs)]


def image_features(backbone: PreTrainedModel, inputs: TowerInputs) -> list[Any]:
    """Run the tower, and return each level of its features. Qwen3-VL has several."""
    output = backbone.get_image_features(**inputs, return_dict=True)
    return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]


def tile_features(backbone: PreTrainedModel, inputs: TowerInputs) -> list[Any]:
    """Run Idefics' tower and connector. `get_image_features` would wait for the device, to drop tiles that pad."""
    tiles, size = inputs["pixel_values"].flatten(0, 1).to(backbone.dtype), backbone.config.vision_config.patch_size
    rows, columns = (side // size for side in tiles.shape[2:])
    if (pixel_mask := inputs.get("pixel_attention_mask")) is None:
        patch_mask = tiles.new_ones(len(tiles), rows, columns, dtype=torch.bool)
    else:  # padding is at the right and the bottom, so a patch's first pixel tells
        patch_mask = pixel_mask.flatten(0, 1)[:, ::size, ::size][:, :rows, :columns].bool().contiguous()
    states = backbone.vision_model(pixel_values=tiles, patch_attention_mask=patch_mask, return_dict=True)
    return [backbone.connector(states.last_hidden_state)]


def pooled_features(backbone: PreTrainedModel, inputs: TowerInputs) -> list[Any]:
    """Run Gemma 4's tower and embedder. `get_image_features` would wait for the device, to split by image."""
    states = backbone.vision_tower(inputs["pixel_values"], inputs["image_position_ids"]).last_hidden_state
    return [backbone.embed_vision(states)]


def _never(text_config: Any, is_sliding: bool) -> bool:
    return False


def _always(text_config: Any, is_sliding: bool) -> bool:
    return True


def _in_windows_if_configured(text_config: Any, is_sliding: bool) -> bool:
    return is_sliding and text_config.use_bidirectional_attention == "vision"


@dataclass(frozen=True)
class Family:
    positions: Callable[[PreTrainedModel, Prompt], Tensor] = counted_positions  # `position_ids` for a batch of one
    # A prompt's images, as the smallest parts that the tower can take by themselves, in the order of their tokens.
    pieces: Callable[[PreTrainedConfig, Prompt], list[TowerInputs]] = one_piece
    image_axis: int = 0  # along which pieces join
    features: Callable[[PreTrainedModel, TowerInputs], list[Any]] = image_features
    host_inputs: tuple[str, ...] = ()  # sizes that the tower reads in Python: on a GPU, each reading would wait
    has_grid_tower: bool = False  # Qwen's, which takes all frames as one sequence of patches
    two_way_images: Callable[[Any, bool], bool] = _never  # whether a layer's image tokens see each other both ways


_TEXT = Family()
_QWEN_VL = Family(multimodal_positions, grid_pieces, host_inputs=("image_grid_thw",), has_grid_tower=True)
_IDEFICS = Family(pieces=tile_pieces(axis=1), image_axis=1, features=tile_features)

# An allow-list, because packing fails silently wherever a model mixes tokens in an unknown way.
FAMILIES = {
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL,
    "qwen3_5": _QWEN_VL,
    "qwen3_5_moe": _QWEN_VL,
    "glm4v": _QWEN_VL,
    "gemma3": Family(pieces=tile_pieces(axis=0), two_way_images=_always),
    "gemma4": Family(pieces=tile_pieces(axis=0), features=pooled_features, two_way_images=_in_windows_if_configured),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "internvl": Family(pieces=tile_pieces(axis=0)),
    # One piece, since an image's tiles are stitched together after the tower.
    "llava_onevision": Family(host_inputs=("image_sizes", "batch_num_images")),
    "qwen2": _TEXT,
    "qwen3": _TEXT,
    "llama": _TEXT,
}


def _any_positions(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    return (multimodal_positions if hasattr(model.base_model, "get_rope_index") else counted_positions)(model, prompt)


# A guess, which `open-r1 verify-sharing` tests on a checkpoint.
UNLISTED = Family(_any_positions)


def family_of(config: PreTrainedConfig) -> Family:
    return FAMILIES.get(config.model_type, UNLISTED)


def unlisted_part(config: PreTrainedConfig) -> str | None:
    """The model type that the table lacks. InternVL and others can be built around any language model."""
    decoder = config.get_text_config().model_type.removesuffix("_text")
    return next((name for name in (config.model_type, decoder) if name not in FAMILIES), None)

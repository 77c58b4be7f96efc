"""The vision tower, called once for a packed sequence's images and videos, and its features among the tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.families import Family, TowerInputs, family_of, token_kinds
from open_r1.sharing.grid_tower import grid_keywords, patches_by_matmul, positions_on_device
from open_r1.sharing.head import replaced_forward
from open_r1.sharing.mlp import lean_mlps
from open_r1.sharing.transfers import device_of, to_device


def join_pieces(pieces: Sequence[TowerInputs], family: Family) -> TowerInputs:
    """Join the pieces for one call of the tower, padded to the largest as a processor pads a batch."""
    inputs: TowerInputs = {}
    for name in pieces[0]:
        parts = [piece[name] for piece in pieces]
        if not isinstance(parts[0], Tensor):
            inputs[name] = [item for part in parts for item in part]
            continue
        largest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        for index, part in enumerate(parts):
            gaps = [0 if axis == family.image_axis else size - part.size(axis) for axis, size in enumerate(largest)]
            if any(gaps):
                parts[index] = pad(part, [side for gap in reversed(gaps) for side in (0, gap)])
        inputs[name] = torch.cat(parts, dim=family.image_axis)
    return inputs


def tower_features(model: PreTrainedModel, inputs: TowerInputs) -> Tensor:
    """Run the tower, for (levels, image tokens, width). Qwen3-VL has several levels; its decoder adds the later."""
    device, backbone, family = device_of(model), model.base_model, family_of(model.config)
    inputs = {
        name: to_device(values, device) if isinstance(values, Tensor) and name not in family.host_inputs else values
        for name, values in inputs.items()
    }

    def features() -> Tensor:
        return torch.stack([_by_token(level) for level in family.features(backbone, inputs)])

    with ExitStack() as stack:
        if family.has_grid_tower:
            inputs |= grid_keywords(backbone.visual, inputs["image_grid_thw"].cpu(), device)
            stack.enter_context(patches_by_matmul(backbone.visual))
            stack.enter_context(positions_on_device(backbone.visual, device))
        stack.enter_context(lean_mlps(model))
        # As a call of the backbone, whose own weights ZeRO-3 gathers in a hook: LLaVA-OneVision's line break is one.
        stack.enter_context(replaced_forward(backbone, features))
        return backbone()


def _by_token(features: Tensor | Sequence[Tensor]) -> Tensor:
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(map(_by_token, features)))


def embedded(model: PreTrainedModel, token_ids: Tensor, features: Tensor | None) -> dict[str, Any]:
    """The decoder's inputs for a batch of one, with the features in place of the placeholders."""
    embeddings, text = model.get_input_embeddings(), model.config.get_text_config()
    device = embeddings.weight.device
    is_visual = token_kinds(model.config, token_ids) > 0  # on the host, which then knows how many there are
    # A placeholder may lie outside the vocabulary, and Gemma 4 gives an image the padding's inputs to each layer.
    has_layer_inputs = bool(getattr(text, "hidden_size_per_layer_input", 0))
    token_ids = token_ids.masked_fill(is_visual, text.pad_token_id if has_layer_inputs else 0)
    token_ids = to_device(token_ids, device).unsqueeze(0)
    inputs: dict[str, Any] = {"inputs_embeds": (states := embeddings(token_ids))}
    if has_layer_inputs:
        inputs["per_layer_inputs"] = model.get_decoder().get_per_layer_inputs(token_ids, None)
    if features is None:
        return inputs
    indexes = to_device(is_visual.nonzero()[:, 0], device)
    first, *later = to_device(features, device).to(states.dtype)
    inputs["inputs_embeds"] = states.index_copy(1, indexes, first.unsqueeze(0))
    if later:
        takes_indexes = "_deepstack_process" in vars(model.get_decoder())
        inputs["visual_pos_masks"] = indexes if takes_indexes else to_device(is_visual.unsqueeze(0), device)
        inputs["deepstack_visual_embeds"] = later
    return inputs


def install_deepstack(decoder: Any) -> None:
    """Let Qwen3-VL's decoder take its image tokens by index. With a mask it waits twice for each level."""
    if hasattr(decoder, "_deepstack_process"):
        decoder._deepstack_process = partial(_add_level, decoder._deepstack_process)


def _add_level(with_mask: Callable[..., Tensor], states: Tensor, indexes: Tensor, level: Tensor) -> Tensor:
    if indexes.dtype == torch.bool:
        return with_mask(states, indexes, level)
    return states.index_add(1, indexes, level.to(states.dtype).unsqueeze(0))

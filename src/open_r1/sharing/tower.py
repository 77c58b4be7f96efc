"""The vision tower, called once for all of a row's images and videos, and its features among the row's tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.families import Family, TowerInputs, token_kinds
from open_r1.sharing.head import replaced_forward
from open_r1.sharing.mlp import lean_mlps


def joined(pieces: Sequence[TowerInputs], family: Family) -> TowerInputs:
    """Padded to the largest piece, as a processor pads a batch."""
    inputs: TowerInputs = {}
    for name in pieces[0]:
        parts = [piece[name] for piece in pieces]
        if not isinstance(parts[0], Tensor):
            inputs[name] = [item for part in parts for item in part]
            continue
        largest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        for place, part in enumerate(parts):
            gaps = [0 if axis == family.image_axis else most - part.size(axis) for axis, most in enumerate(largest)]
            if any(gaps):
                parts[place] = pad(part, [side for gap in reversed(gaps) for side in (0, gap)])
        inputs[name] = torch.cat(parts, dim=family.image_axis)
    return inputs


def tower_features(model: PreTrainedModel, inputs: TowerInputs) -> Tensor:
    """(levels, image tokens, width). Qwen3-VL has several levels, and adds the later ones inside its decoder."""
    device, backbone = model.get_input_embeddings().weight.device, model.base_model
    inputs = {name: values.to(device) if isinstance(values, Tensor) else values for name, values in inputs.items()}

    def features() -> Tensor:
        output = backbone.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_by_token(level) for level in levels])

    # As a call of the backbone, whose own weights ZeRO-3 gathers in a hook: LLaVA-OneVision's line break is one.
    with lean_mlps(model), replaced_forward(backbone, features):
        return backbone()


def _by_token(features: Tensor | Sequence[Tensor]) -> Tensor:
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat([_by_token(own) for own in features])


def embedded(model: PreTrainedModel, token_ids: Tensor, features: Tensor | None) -> dict[str, Any]:
    """The decoder's inputs for a batch of one, with the features in place of the placeholders."""
    embeddings = model.get_input_embeddings()
    token_ids = token_ids.to(embeddings.weight.device)
    states = embeddings(token_ids.unsqueeze(0))
    if features is None:
        return {"inputs_embeds": states}
    is_visual, (first, *later) = token_kinds(model.config, token_ids) > 0, features.to(states)
    inputs = {"inputs_embeds": states.index_copy(1, is_visual.nonzero()[:, 0], first.unsqueeze(0))}
    return inputs | ({"visual_pos_masks": is_visual.unsqueeze(0), "deepstack_visual_embeds": later} if later else {})

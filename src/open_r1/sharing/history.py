"""A prompt and its turns so far as one longer prompt, for sampling and scoring that keep nothing between turns."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from open_r1.modeling.families import Family, TowerInputs
from open_r1.modeling.prompt import Observation, Prompt, Segment, Unprocessed
from open_r1.sharing.tower import join_pieces

_AS_SIZED = {"do_resize": False}


def with_history(prompt: Prompt, segments: Sequence[Segment], family: Family) -> Prompt:
    """Append turns and observations to a prompt. Nothing is rendered or tokenized again."""
    if not segments:
        return prompt
    parts = [prompt, *(part if isinstance(part, Observation) else Prompt(torch.tensor(part)) for part in segments)]
    marked = dict.fromkeys(name for part in parts for name in part.token_inputs)
    token_inputs = {name: torch.cat([_marks(part, name) for part in parts]) for name in marked}
    image_inputs: TowerInputs = {}
    for name in dict.fromkeys(name for part in parts for name in part.image_inputs):
        image_inputs |= join_pieces(
            [{name: part.image_inputs[name]} for part in parts if name in part.image_inputs], family
        )

    def unexpanded() -> list[int]:
        ids = (part.unprocessed.token_ids if part.unprocessed else part.token_ids.tolist() for part in parts)
        return [token for of_part in ids for token in of_part]

    given, unprocessed = [(part, part.unprocessed) for part in parts if part.unprocessed], None
    if given:
        images, first = [image for _, own in given for image in own.images], given[0][1]
        options = dict(first.options)
        if any(map(_is_sized, (own for _, own in given))):  # one call takes them all, so none may be resized in it
            images = [image for part, own in given for image in (own.images if _is_sized(own) else _sized(part, own))]
            options |= {"images_kwargs": _AS_SIZED} if first.videos else _AS_SIZED
        unprocessed = Unprocessed(unexpanded, images, options, first.videos)
    return Prompt(torch.cat([part.token_ids for part in parts]), token_inputs, image_inputs, unprocessed)


def _marks(part: Prompt, name: str) -> Tensor:
    return part.token_inputs.get(name, torch.zeros_like(part.token_ids))


def _is_sized(given: Unprocessed) -> bool:
    """Whether `PatchGridSizing` has resized its images, which it does where Qwen's processor would pass its cap."""
    return given.options.get("images_kwargs", given.options) == _AS_SIZED


def _sized(part: Prompt, given: Unprocessed) -> list[Any]:
    """Its images as Qwen's processor has resized them."""
    # Here, so that scoring and sampling need only torch and transformers.
    from torchvision.transforms.v2 import InterpolationMode
    from torchvision.transforms.v2.functional import pil_to_tensor, resize, to_pil_image

    if not given.images:
        return []
    patch = math.isqrt(part.image_inputs["pixel_values"].size(1) // (3 * 2))  # of three colours and two frames
    sizes = (part.image_inputs["image_grid_thw"][:, 1:] * patch).tolist()
    pairs = zip(map(pil_to_tensor, given.images), sizes, strict=True)
    return [to_pil_image(resize(pixels, size, InterpolationMode.BICUBIC)) for pixels, size in pairs]

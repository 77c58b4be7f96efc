"""A prompt and its turns so far as one longer prompt, for the paths that keep nothing between turns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from open_r1.modeling.families import Family, TowerInputs
from open_r1.modeling.prompt import LazyUnprocessed, Observation, Prompt, Segment
from open_r1.sharing.tower import joined


def with_history(prompt: Prompt, segments: Sequence[Segment], family: Family) -> Prompt:
    """The sampled tokens stay as they are: nothing is rendered or tokenized again."""
    if not segments:
        return prompt
    parts = [prompt, *(part if isinstance(part, Observation) else Prompt(torch.tensor(part)) for part in segments)]
    marked = dict.fromkeys(name for part in parts for name in part.token_inputs)
    token_inputs = {name: torch.cat([_marks(part, name) for part in parts]) for name in marked}
    image_inputs: TowerInputs = {}
    for name in dict.fromkeys(name for part in parts for name in part.image_inputs):
        image_inputs |= joined([{name: part.image_inputs[name]} for part in parts if name in part.image_inputs], family)

    def unexpanded() -> list[int]:
        ids = (part.unprocessed.token_ids if part.unprocessed else part.token_ids.tolist() for part in parts)
        return [token for of_part in ids for token in of_part]

    given, unprocessed = [part.unprocessed for part in parts if part.unprocessed], None
    if given:
        images = [image for part in given for image in part.images]
        unprocessed = LazyUnprocessed(unexpanded, images, given[0].options, given[0].videos)
    return Prompt(torch.cat([part.token_ids for part in parts]), token_inputs, image_inputs, unprocessed)


def _marks(part: Prompt, name: str) -> Tensor:
    return part.token_inputs.get(name, torch.zeros_like(part.token_ids))

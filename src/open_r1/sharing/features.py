"""What a frozen vision tower makes of a prompt's images: computed once for every pass, and kept for later epochs."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Prompt
from open_r1.sharing.path import evaluating, run_in_forward


class FeatureCache:
    """Keeps the first features that fit. An epoch visits each row once, so evicting old ones would gain nothing."""

    def __init__(self, most_bytes: float, on_compute: Callable[[Prompt], None] = lambda prompt: None) -> None:
        self.bytes = 0
        self._most_bytes = most_bytes
        self._on_compute = on_compute
        self._kept: dict[bytes, Tensor] = {}

    @torch.no_grad()
    def attach(self, wrapped: nn.Module, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The prompts with their `image_features`. Ranks may differ in their work, so the weights must be whole."""
        with evaluating(wrapped):
            return run_in_forward(wrapped, lambda model: [self._attach(model, prompt) for prompt in prompts])

    def _attach(self, model: PreTrainedModel, prompt: Prompt) -> Prompt:
        if not prompt.image_inputs or prompt.image_features is not None:
            return prompt
        # By content: many datasets ask several questions about one image.
        key = _digest(prompt)
        if (features := self._kept.get(key)) is None:
            features = _features(model, prompt)
            self._on_compute(prompt)
            if self.bytes + features.nbytes <= self._most_bytes:
                self._kept[key], self.bytes = features, self.bytes + features.nbytes
        return replace(prompt, image_features=features)


def _features(model: PreTrainedModel, prompt: Prompt) -> Tensor:
    device = model.get_input_embeddings().weight.device
    inputs = {name: values.to(device) for name, values in prompt.image_inputs.items()}
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(list(by_image)) for by_image in levels]).cpu()


def _digest(prompt: Prompt) -> bytes:
    digest = hashlib.sha256()
    for values in prompt.image_inputs.values():
        digest.update(str(values.shape).encode())
        digest.update(values.contiguous().numpy().data)
    return digest.digest()

"""What a frozen vision tower makes of a prompt's images: computed once for every pass, and kept for later epochs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.modeling.families import Family
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.spill import Spill
from open_r1.sharing.config import evaluating
from open_r1.sharing.scoring import run_in_forward
from open_r1.sharing.tower import join_pieces, tower_features

Shown = TypeVar("Shown", bound=Prompt)


class FeatureCache:
    """Caches a frozen tower's features until it is full. An epoch visits each row once, so none is evicted."""

    def __init__(
        self, family: Family, max_bytes: float, on_compute: Callable[[Prompt], None] = lambda prompt: None
    ) -> None:
        self.bytes = 0
        self._family = family
        self._max_bytes = max_bytes
        self._on_compute = on_compute
        self._kept: dict[str, Tensor] = {}

    @torch.no_grad()
    def attach(self, wrapped: nn.Module, prompts: Sequence[Shown], spill: Spill | None = None) -> list[Shown]:
        """Give prompts their `image_features`. Ranks may differ in their work, so the weights must be whole."""
        overflow = spill or Spill()
        with evaluating(wrapped):
            return run_in_forward(wrapped, lambda model: [self.with_features(model, one, overflow) for one in prompts])

    def with_features(self, model: PreTrainedModel, prompt: Shown, spill: Spill) -> Shown:
        """Give one prompt its `image_features`, from inside a call of the model. Those that do not fit spill."""
        if not prompt.image_inputs or prompt.image_features is not None:
            return prompt
        # By content: many datasets ask several questions about one image.
        key = prompt.image_digest()
        if key not in self._kept and key not in spill.features:
            features = tower_features(model, join_pieces(self._family.pieces(model.config, prompt), self._family)).cpu()
            self._on_compute(prompt)
            if self.bytes + features.nbytes <= self._max_bytes:
                self._kept[key], self.bytes = features, self.bytes + features.nbytes
            else:
                spill.features[key] = spill.tensor(features)
        return replace(prompt, image_features=self._kept[key] if key in self._kept else spill.features[key])

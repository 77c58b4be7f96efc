"""The models and prompts of `benchmarks.gpu`, which needs no processor."""

import copy
import gc
from dataclasses import dataclass

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

from open_r1.modeling.prompt import Prompt
from open_r1.sharing.config import SharingConfig, sharing_config
from open_r1.sharing.scoring import prepare_model

TOKEN_IDS = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4}
TEXT_TOKENS = 46


@dataclass(frozen=True)
class Side:
    is_shared: bool
    attention: str
    decoding: str = "auto"

    def __str__(self) -> str:
        kernel = ", flash-attn" * (self.attention != "sdpa")
        return ("shared" if self.is_shared else "unshared") + kernel + ", eager decoding" * (self.decoding == "eager")

    def prepare(self, weights: PreTrainedModel, dtype: torch.dtype) -> tuple[PreTrainedModel, SharingConfig | None]:
        gc.collect()  # a prepared model refers to itself, so earlier ones are still there
        with torch.device(weights.device):
            model = AutoModelForImageTextToText.from_config(
                copy.deepcopy(weights.config), dtype=dtype, attn_implementation=self.attention
            )
        model.load_state_dict(weights.state_dict())
        path = sharing_config(model.config, self.attention) if self.is_shared else None
        prepare_model(model, path)
        return model.train(), path


def random_prompt(across: int, down: int) -> Prompt:
    text = torch.randint(10, 1000, (TEXT_TOKENS - 2,))
    token_ids = torch.cat([text[:8], torch.tensor([3, *[1] * (across * down), 4]), text[8:]])
    image = {
        "pixel_values": torch.randn(4 * across * down, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, 2 * down, 2 * across]]),
    }
    return Prompt(token_ids, {"mm_token_type_ids": (token_ids == 1).long()}, image)

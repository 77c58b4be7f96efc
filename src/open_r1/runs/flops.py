"""The arithmetic that a pass needs, and what a device can do: the two sides of MFU."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt, observations_of
from open_r1.modeling.shapes import PROJECTOR_NAMES, TowerShape, experts_for_a_token
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.packing import prefix_tree

# Dense 16-bit TFLOP/s with fp32 accumulation, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H200": 989,
    "H100": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "RTX A6000": 155,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)


def _shape(weight: Tensor) -> Sequence[int]:
    """A weight's true shape, which a 4-bit weight and one under ZeRO-3 keep aside."""
    return getattr(getattr(weight, "quant_state", None), "shape", None) or getattr(weight, "ds_shape", weight.shape)


@dataclass(frozen=True)
class _Cost:
    """Multiply-adds for each token or patch, and how many of them have a weight that trains."""

    total: int
    trained: int

    @classmethod
    def of(cls, modules: Sequence[nn.Module]) -> "_Cost":
        return cls.of_weights([m.weight for m in modules if isinstance(m, nn.Linear | nn.Conv2d | nn.Conv3d)])

    @classmethod
    def of_weights(cls, weights: Sequence[Tensor], share: float = 1) -> "_Cost":
        sizes = [round(math.prod(_shape(weight)) * share) for weight in weights]
        return cls(sum(sizes), sum(size for size, weight in zip(sizes, weights, strict=True) if weight.requires_grad))

    def __add__(self, other: "_Cost") -> "_Cost":
        return _Cost(self.total + other.total, self.trained + other.trained)

    def flops(self, count: int, backward: bool) -> int:
        return 2 * count * (self.total + (self.total + self.trained if backward else 0))


class FlopCounter:
    """Counts the FLOPs of linear layers, attention and delta nets. Recomputation is left out."""

    def __init__(self, model: PreTrainedModel) -> None:
        text = model.config.get_text_config()
        decoder, head = list(model.get_decoder().modules()), model.get_output_embeddings()
        language = {id(module) for module in (*decoder, *head.modules())}
        others = {name: module for name, module in model.named_modules() if id(module) not in language}
        others = {name: module for name, module in others.items() if "audio" not in name}
        on_tokens = {name for name in others if any(word in name for word in PROJECTOR_NAMES)}
        self._decoder, self._head = _Cost.of(decoder), _Cost.of(list(head.modules()))
        if experts := getattr(text, "num_experts", 0):  # a token meets only the experts that it is routed to
            stacks = [p for module in decoder for p in module.parameters(recurse=False) if len(_shape(p)) == 3]
            self._decoder += _Cost.of_weights(stacks, experts_for_a_token(text) / experts)
        self._projector = _Cost.of([others[name] for name in on_tokens])
        if (gemma := others.get("model.multi_modal_projector")) is not None:  # Gemma 3's matrix is no layer
            self._projector += _Cost.of_weights(list(gemma.parameters(recurse=False)))
        self._tower = _Cost.of([module for name, module in others.items() if name not in on_tokens])
        self._kinds = Counter(LayerStack.of(model.config).kinds)
        self._config = model.config

    def prompt_flops(self, prompt: Prompt, backward: bool) -> int:
        return self._decoder_flops(len(prompt) - 1, 0, backward) + self.vision_flops(prompt, backward)

    def completion_flops(self, group: Group, backward: bool, with_head: bool = True) -> int:
        prefix, tree = len(group.prompt) - 1, prefix_tree(group.completions)
        head = self._head.flops(sum(map(len, group.completions)), backward) if with_head else 0
        by_pixels = {seen.pixels_digest: seen for one in group.completions for _, seen in observations_of(one)}
        vision = sum(self.vision_flops(observation, backward) for observation in by_pixels.values())
        return sum(self._decoder_flops(part.added, prefix + part.shared, backward) for part in tree) + head + vision

    def _decoder_flops(self, tokens: int, earlier: int, backward: bool) -> int:
        mixing = sum(layers * kind.flops(tokens, earlier) for kind, layers in self._kinds.items())
        return self._decoder.flops(tokens, backward) + mixing * (3 if backward else 1)

    def vision_flops(self, prompt: Prompt, backward: bool) -> int:
        if not prompt.image_inputs or prompt.image_features is not None:
            return 0
        backward = backward and self._tower.trained + self._projector.trained > 0
        tower = TowerShape.of(self._config)
        views = tower.views(prompt)
        linear = self._tower.flops(sum(views), backward)
        linear += self._projector.flops(sum(views) // tower.patches_in_a_token, backward)
        return linear + self._tower_attention(tower, views) * (3 if backward else 1)

    def _tower_attention(self, tower: TowerShape, views: Sequence[int]) -> int:
        vision, pairs = self._config.vision_config, sum(patches**2 for patches in views)
        if whole := getattr(vision, "fullatt_block_indexes", None):  # Qwen2.5-VL's other layers attend in windows
            in_windows = min(pairs, sum(views) * (vision.window_size // vision.patch_size) ** 2)
            return 4 * tower.width * (len(whole) * pairs + (tower.layers - len(whole)) * in_windows)
        return 4 * tower.width * tower.layers * pairs

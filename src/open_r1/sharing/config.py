"""The sharing config, which says how a model computes each prompt once, and the choice of whether it can."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn
from transformers import MODEL_MAPPING, PreTrainedConfig

from open_r1.modeling.families import FAMILIES, Family, family_of, unlisted_part
from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.attention import flash_segments
from open_r1.sharing.layers.stack import DELTA_NET, unknown_layers
from open_r1.sharing.plan import Kernel
from open_r1.sharing.varlen import varlen_segments
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

logger = logging.getLogger(__name__)


@dataclass
class SharingFlags:
    share_prompt: bool = flag(True, "Compute each prompt once. false computes it again for every completion.")
    sharing_verified: bool = flag(False, "Share for an unlisted model family that open-r1 verify-sharing has passed.")


@dataclass(frozen=True)
class SharingConfig:
    """How a model computes each prompt once. Where one is optional, None means that nothing is shared."""

    family: Family
    kernel: Kernel = varlen_segments
    # Sharded training hangs unless every rank calls the vision tower. A text-only rank runs this dummy prompt.
    dummy_prompt: Prompt | None = None

    def with_dummy_prompt(self, groups: Sequence[Group]) -> list[Group]:
        if self.dummy_prompt is None or any(group.prompt.image_inputs for group in groups):
            return list(groups)
        return [*groups, Group(self.dummy_prompt, [[0]])]


def sharing_config(
    config: PreTrainedConfig, attention: str | None = None, is_verified: bool = False
) -> SharingConfig | None:
    """Return this model's sharing config, or None, with a warning, if packing is not known to be exact for it."""
    obstacle, unlisted = sharing_obstacle(config), unlisted_part(config)
    if obstacle and is_verified:
        raise UsageError(f"--sharing_verified cannot be honoured: {obstacle}. Leave it out.")
    if not obstacle and unlisted and not is_verified:
        obstacle = f"model type {unlisted} is not one of {', '.join(FAMILIES)}. open-r1 verify-sharing tests it"
    if obstacle:
        logger.warning(f"Taking the slower unshared path, where each completion computes its own prompt: {obstacle}.")
        return None
    if attention not in (None, "sdpa", "flash_attention_2"):
        logger.warning(
            f"attn_implementation {attention} applies to the vision tower; packed sequences run on torch's own."
        )
    kernel = flash_segments if attention == "flash_attention_2" else varlen_segments
    return SharingConfig(family_of(config), kernel)


def sharing_obstacle(config: PreTrainedConfig) -> str | None:
    """Say what rules a packed sequence out, even where a short comparison would not show it."""
    text = config.get_text_config()
    if layers := unknown_layers(config):
        return f"the model has {layers}, which a packed sequence cannot have"
    # A model with delta nets would fail the checks below, although its other layers are plain attention.
    if unlisted_part(config) is None or DELTA_NET in (getattr(text, "layer_types", None) or ()):
        return None
    for kind in filter(None, (MODEL_MAPPING.get(type(part), None) for part in (config, text))):
        kind = kind[0] if isinstance(kind, tuple) else kind
        if getattr(kind, "_is_stateful", False):  # how older releases say it
            return "the model has layers that carry state from token to token"
        if not kind._supports_attention_backend:
            return "the model's attention cannot be replaced"
    return None


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradient checkpointing off for a while.

    Not through `eval` and `train`: each would make transformers choose every layer's kernel anew.
    """
    training = [vars(module) for module in model.modules() if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True

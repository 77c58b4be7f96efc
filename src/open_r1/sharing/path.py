"""Choosing between the shared and the unshared path, and preparing a model for it."""

import functools
import logging
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.modeling.families import FAMILIES, Family
from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.attention import Kernel, flash_segments, install_attention, sdpa_segments

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class SharedPath:
    """How a model computes each prompt once. Where one is optional, None means the unshared path."""

    family: Family
    kernel: Kernel = sdpa_segments
    # Sharded training hangs unless every rank calls the vision tower. A rank with only text runs this prompt too.
    filler: Prompt | None = None

    def with_filler(self, groups: Sequence[Group]) -> list[Group]:
        if self.filler is None or any(group.prompt.image_inputs for group in groups):
            return list(groups)
        return [*groups, Group(self.filler, [[0]])]


def shared_path(config: PreTrainedConfig, attention: str | None = None) -> SharedPath | None:
    """The shared path for this model, or None, with a warning, if packing is not proven exact for it."""
    if config.model_type not in FAMILIES:
        obstacle = f"model type {config.model_type} is not one of {', '.join(FAMILIES)}"
    elif _has_sliding_window(config.get_text_config()):
        obstacle = "the model has sliding-window layers"
    else:
        if attention not in (None, "sdpa", "flash_attention_2"):
            logger.warning(f"attn_implementation {attention} applies to the vision tower; packed rows run on SDPA.")
        kernel = flash_segments if attention == "flash_attention_2" else sdpa_segments
        return SharedPath(FAMILIES[config.model_type], kernel)
    logger.warning(f"Taking the slower unshared path, where each completion computes its own prompt: {obstacle}.")
    return None


def prepare_model(model: PreTrainedModel, path: SharedPath | None) -> None:
    """Call once, before a training engine wraps the model. Ordinary calls of the model behave as before."""
    if path is not None:
        install_attention(model)
    ordinary_forward = model.forward

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against this signature
    def forward(self: PreTrainedModel, *args: Any, computation: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        return ordinary_forward(*args, **kwargs) if computation is None else computation(self)

    model.forward = types.MethodType(forward, model)


def run_in_forward(wrapped: nn.Module, computation: Callable[[PreTrainedModel], Result]) -> Result:
    """Run `computation` on the bare model as one call of `wrapped`, which is all that DDP, ZeRO and FSDP see."""
    return wrapped(computation=computation)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, and no gradient checkpointing."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def _has_sliding_window(config: PreTrainedConfig) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return any(layer_type != "full_attention" for layer_type in layer_types)
    return getattr(config, "sliding_window", None) is not None

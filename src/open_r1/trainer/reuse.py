"""Which results of one pass can serve another. Each answer is the same on every rank."""

from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from open_r1.engines.engine import Engine
from open_r1.modeling.parameters import vision_parameters


def is_reentrant(args: Any) -> bool:
    return bool(args.gradient_checkpointing and (args.gradient_checkpointing_kwargs or {}).get("use_reentrant"))


def prefill_can_keep_its_graph(args: Any) -> bool:
    """Reentrant checkpointing records no graph inside a layer, which is where the keys are taken from."""
    return Engine.of(args).is_plain and not is_reentrant(args)


def has_dropout(model: nn.Module) -> bool:
    """A prefill with dropout could not serve sampling, which has none."""
    rates = (m.p if isinstance(m, nn.Dropout) else getattr(m, "attention_dropout", 0) for m in model.modules())
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def vision_is_frozen(policy: PreTrainedModel) -> bool:
    """And has no adapter, which would be switched off for the reference."""
    vision = vision_parameters(policy)
    adapted = tuple(f"{name}." for name, module in policy.named_modules() if isinstance(module, BaseTunerLayer))
    return bool(vision) and not any(part.requires_grad or name.startswith(adapted) for name, part in vision.items())

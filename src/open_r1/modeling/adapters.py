"""LoRA: which layers get an adapter, the quantized weights under it, and rounding those that it is merged into."""

import copy
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.modeling_utils import set_zero3_state

from open_r1.modeling.loading import saved_class
from open_r1.utils.errors import UsageError, suggestion

# The language model's linear layers, and none of the vision tower's, which can have the same last names.
DEFAULT_LORA_TARGETS = r"(?!.*(visual|vision|connector)).*\.(q|k|v|qkv|o|gate|up|gate_up|down)_proj"
_DELTA_NET_TARGETS = r".*\.linear_attn\.(in_proj_qkv|in_proj_z|out_proj)"
_OF_THE_WEIGHTS = ["load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "load_in_8bit"]
_OF_THE_WEIGHTS += ["llm_int8_threshold", "llm_int8_skip_modules"]
# Small, and the most sensitive to rounding.
_NOT_QUANTIZED = ["lm_head", "visual", "vision_model", "vision_tower", "connector", "multi_modal_projector"]
_NOT_QUANTIZED += ["embed_vision", "audio_tower", "embed_audio"]


def default_lora_targets(config: PreTrainedConfig) -> str:
    """`DEFAULT_LORA_TARGETS`, with a model's gated delta nets and without its audio tower."""
    if hasattr(config.get_text_config(), "linear_num_key_heads"):
        return f"{DEFAULT_LORA_TARGETS}|{_DELTA_NET_TARGETS}"
    return f"(?!.*audio){DEFAULT_LORA_TARGETS}" if getattr(config, "audio_config", None) else DEFAULT_LORA_TARGETS


def check_lora_targets(peft_config: Any, config: PreTrainedConfig) -> None:
    """Refuse a LoRA target that matches no layer, or that matches the head.

    peft finds this out only after the weights load, and passes over a mistyped name if another one matches.
    """
    targets = getattr(peft_config, "target_modules", None)
    architecture = saved_class(config)
    if (
        not targets
        or targets == "all-linear"
        or architecture is None
        or getattr(config.get_text_config(), "num_experts", 0)
    ):
        return
    with torch.device("meta"), set_zero3_state():  # or ZeRO-3 would start to build its parts for real
        layers = [name for name, _ in architecture(copy.deepcopy(config)).named_modules()]
    one_target = copy.copy(peft_config)
    for target in [targets] if isinstance(targets, str) else sorted(targets):
        one_target.target_modules = target if isinstance(targets, str) else {target}
        matched = [name for name in layers if check_target_module_exists(one_target, name)]
        if "lm_head" in matched:
            raise UsageError("--lora_target_modules cannot hold lm_head. Train it whole with --lora_modules_to_save.")
        if not matched:
            known = {name.rpartition(".")[2] for name in layers}
            raise UsageError(
                f"--lora_target_modules: {config.model_type} has no layer {target}.{suggestion(target, known)}"
            )


def quantization(bits: int, compute_dtype: str, **four_bit_options: Any) -> BitsAndBytesConfig:
    skipped = [*_NOT_QUANTIZED, *(f"model.{name}" for name in _NOT_QUANTIZED)]
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=skipped, bnb_4bit_compute_dtype=compute_dtype, **four_bit_options
    )


def quantization_record(config: Any) -> dict[str, Any] | None:
    """The settings of a `BitsAndBytesConfig`, or of its dict, that decide what the weights become."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config or {}
    is_quantized = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return {name: settings[name] for name in _OF_THE_WEIGHTS if name in settings} if is_quantized else None


def rounded_stochastically(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each fp32 value to one of its two neighbours in `dtype`, with chances that make the mean exact.

    A young adapter moves a weight by far less than the step between two bf16 values, so rounding to the nearest gives
    back the base model. This keeps the adapter on average. The draws are seeded, so all processes agree.
    """
    if dtype == weight.dtype:
        return weight
    if isinstance(weight, DTensor):  # each process rounds its own shard
        shard = rounded_stochastically(weight.to_local(), dtype)
        return DTensor.from_local(
            shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
    nearest = weight.to(dtype)
    rest = weight - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(rest.to(dtype)))
    draws = torch.rand(weight.shape, generator=torch.Generator(weight.device).manual_seed(0), device=weight.device)
    return other.where(draws.mul_((other - nearest).abs()) < rest.abs_(), nearest)

"""Everything that is settled about a model before its weights load."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
import trl
from transformers import PreTrainedConfig

from open_r1.errors import UsageError
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import import_model_code, load_config, load_processor, usable_attention
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.path import SharedPath, shared_path
from open_r1.trainer.config import PromptOptions

logger = logging.getLogger(__name__)

_HALF = (torch.bfloat16, torch.float16, "bfloat16", "float16", "auto")


@dataclass(frozen=True)
class ModelSetup:
    config: PreTrainedConfig
    encoder: PromptEncoder
    path: SharedPath | None
    init_kwargs: dict[str, Any] | None  # for TRL to load the policy and the reference with


def set_up_model(
    model: Any, processor: Any, args: trl.GRPOConfig, options: PromptOptions, attention: str | None, uses_peft: bool
) -> ModelSetup:
    """`model` is a name or a loaded model. A loaded one may be cast to fp32, in place."""
    init_kwargs = dict(args.model_init_kwargs or {})
    hub_options = {name: init_kwargs[name] for name in ("revision", "token", "cache_dir") if name in init_kwargs}
    hub_options["trust_remote_code"] = init_kwargs.get("trust_remote_code", args.trust_remote_code)
    is_mixed = args.bf16 or args.fp16
    dtype = init_kwargs.get("dtype", "float32") if isinstance(model, str) else model.dtype
    # DeepSpeed keeps master weights of its own, and peft keeps adapters in fp32.
    needs_master_weights = dtype in _HALF and not uses_peft and args.deepspeed_plugin is None
    if needs_master_weights and is_mixed:
        logger.info(f"Keeping fp32 master weights in place of {dtype}, which would round small updates away.")
    elif needs_master_weights:
        logger.warning(
            f"Training {dtype} weights directly rounds small updates away. --bf16 keeps fp32 master weights."
        )

    if isinstance(model, str):
        config = load_config(model, **hub_options)
        import_model_code(config)
        requested = attention or init_kwargs.get("attn_implementation")
        attention = usable_attention(requested, args.device, half_precision=is_mixed or dtype in _HALF)
        init_kwargs |= {"attn_implementation": attention} if attention else {}
        init_kwargs |= {"dtype": "float32"} if needs_master_weights and is_mixed else {}
    else:
        config = model.config
        if attention not in (None, config._attn_implementation):
            raise UsageError("`attn_implementation` cannot change a model that is already loaded. Pass its name.")
        attention = config._attn_implementation
        if needs_master_weights and is_mixed:
            model.float()

    if args.router_aux_loss_coef and not hasattr(config.get_text_config(), "output_router_logits"):
        raise UsageError(f"--router_aux_loss_coef cannot be honoured: {config.model_type} is not a mixture of experts.")
    if processor is None:
        processor = load_processor(model if isinstance(model, str) else config.name_or_path, config, **hub_options)
    encoder = PromptEncoder(processor, config, options.min_pixels, options.max_pixels, args.chat_template_kwargs)
    return ModelSetup(config, encoder, _choose_path(config, args, options, attention), init_kwargs or None)


def samples_sharded(args: trl.GRPOConfig) -> bool:
    """Whether the weights stay sharded while sampling, so that every rank must make the same calls."""
    is_zero3 = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    return _uses_fsdp(args) or (is_zero3 and not args.ds3_gather_for_generation)


def for_mixed_rows(setup: ModelSetup, args: trl.GRPOConfig, sampling: SamplingSettings) -> ModelSetup:
    """Keep ranks in step when one may get only text while another gets images. DDP needs no help."""
    if args.world_size == 1 or not (args.deepspeed_plugin is not None or _uses_fsdp(args)):
        return setup
    if setup.path is None or (sampling.generate_options and samples_sharded(args)):
        raise UsageError(
            "Rows with and without images cannot be mixed under DeepSpeed or FSDP on the unshared path: ranks would "
            "wait for each other for ever. Use plain DDP, or rows of one kind."
        )
    return replace(setup, path=replace(setup.path, filler=setup.encoder.smallest_image_prompt()))


def _uses_fsdp(args: trl.GRPOConfig) -> bool:
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"  # set by accelerate launch


def _choose_path(
    config: PreTrainedConfig, args: trl.GRPOConfig, options: PromptOptions, attention: str | None
) -> SharedPath | None:
    if not options.share_prompt:
        return None
    if args.neftune_noise_alpha is not None:
        logger.warning(
            "Taking the slower unshared path: --neftune_noise_alpha draws noise for each completion's prompt."
        )
        return None
    return shared_path(config, attention)

"""Everything that is resolved about a model before its weights load, and what is done to it once they have."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import is_peft_model
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import is_kernels_available
from trl.trainer.utils import create_model_from_path

from open_r1.data.videos import VideoSettings
from open_r1.distributed import fsdp
from open_r1.distributed.backend import Backend
from open_r1.modeling.adapters import check_lora_targets
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import (
    attention_for,
    load_config,
    load_processor,
    reads_images,
    set_hub_kernels,
    usable_attention,
)
from open_r1.modeling.parameters import freeze_vision
from open_r1.modeling.scalar import has_scalar_head, load_scalar_model
from open_r1.modeling.shapes import experts_for_a_token
from open_r1.patches import (
    import_model_code,
    keep_adapter_in_fp32,
    keep_quantized_layout,
    patch_router_setting,
    patch_transposing_under_zero3,
)
from open_r1.runs.options import RolloutOptions
from open_r1.sharing.config import SharingConfig, sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.sharing.ulysses import check_ulysses_size
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSetup:
    config: PreTrainedConfig
    encoder: PromptEncoder
    sharing: SharingConfig | None
    attention: str | None
    init_kwargs: dict[str, Any]  # to load the policy and the reference with
    dtype: torch.dtype | None  # of the weights in training; None for that of their file

    @property
    def uses_hub_kernels(self) -> bool:
        return bool(self.init_kwargs["use_kernels"])


def set_up_model(
    model: Any, processor: Any, args: Any, options: RolloutOptions, attention: str | None, peft: Any
) -> ModelSetup:
    """Resolve a model's config, processor, dtype and sharing. `peft` is its adapter's config, if any.

    `model` is a name, or a loaded model, which may be cast in place.
    """
    init_kwargs, backend = dict(args.model_init_kwargs or {}), Backend.of(args)
    # By default, transformers would fetch kernels, and TRL would leave what does not fit the GPU on the CPU.
    init_kwargs.setdefault("use_kernels", "kernel_config" in init_kwargs)
    init_kwargs.setdefault("device_map", None)
    if init_kwargs["use_kernels"] and not is_kernels_available():
        raise UsageError("use_kernels cannot be honoured without a version of `kernels` that transformers accepts.")
    hub_options = hub_options_in(init_kwargs)
    hub_options["trust_remote_code"] = init_kwargs.get("trust_remote_code", args.trust_remote_code)
    given = init_kwargs.get("dtype", "float32") if isinstance(model, str) else model.dtype
    # DeepSpeed keeps master weights of its own, and peft keeps adapters in fp32.
    dtype = _training_dtype(given, args, options, has_master_weights=peft is not None or backend.zero_stage is not None)

    if backend.zero_stage == 3:
        patch_transposing_under_zero3()
    if isinstance(model, str):
        config = load_config(model, **hub_options)
        import_model_code(config)
        check_lora_targets(peft, config)
        requested = attention or init_kwargs.get("attn_implementation")
        is_half = args.bf16 or args.fp16 or dtype != torch.float32
        attention = attention_for(config, usable_attention(requested, args.device, half_precision=is_half))
        init_kwargs.pop("attn_implementation", None)
        init_kwargs |= {"attn_implementation": attention} if attention else {}
        init_kwargs["dtype"] = dtype or "auto"
        if backend.fsdp:  # mapped from the file as they are, to be cast once they are sharded
            init_kwargs |= {"dtype": "auto", "device_map": None}
    else:
        config = model.config
        if attention not in (None, config._attn_implementation):
            raise UsageError("`attn_implementation` cannot change a model that is already loaded. Pass its name.")
        attention = attention_for(config, config._attn_implementation)
        if dtype != given:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)

    patch_router_setting(config)
    if args.router_aux_loss_coef and not hasattr(config.get_text_config(), "output_router_logits"):
        lack = "has no router loss" if experts_for_a_token(config.get_text_config()) else "is not a mixture of experts"
        raise UsageError(f"--router_aux_loss_coef cannot be honoured: {config.model_type} {lack}.")
    if processor is None:
        processor = load_processor(model if isinstance(model, str) else config.name_or_path, config, **hub_options)
    if options.freeze_vision and not reads_images(config):
        raise UsageError(f"--freeze_vision cannot be honoured: {config.model_type} has no vision tower. Leave it out.")
    limits = options.min_pixels, options.max_pixels
    encoder = PromptEncoder(processor, config, *limits, args.chat_template_kwargs, VideoSettings.of(options))
    if getattr(config.get_text_config(), "num_kv_shared_layers", 0) and is_reentrant(args):
        raise UsageError(
            f"use_reentrant checkpointing cannot be honoured: later layers of {config.model_type} reuse earlier ones' "
            "keys, whose gradient it would drop. Leave it out of --gradient_checkpointing_kwargs."
        )
    _check_pad_token(config.get_text_config(), encoder.tokenizer)
    sharing = _choose_sharing(config, args, options, attention)
    if options.ulysses_size != 1:
        check_ulysses_size(options.ulysses_size, config, args.world_size)
        if sharing is None:
            raise UsageError(
                "--ulysses_size splits packed sequences, and this run takes the unshared path. Leave it out."
            )
    return ModelSetup(config, encoder, sharing, attention, init_kwargs, dtype)


def _check_pad_token(text: PreTrainedConfig, tokenizer: Any) -> None:
    """Refuse a pad token other than the config's in Gemma 4, which gives an image that token's per-layer inputs."""
    if getattr(text, "hidden_size_per_layer_input", 0) and tokenizer.pad_token_id != text.pad_token_id:
        raise UsageError(
            f"--model_name_or_path has the pad token {tokenizer.pad_token_id} in its tokenizer and {text.pad_token_id} "
            "in config.json, and this model reads images through that token. Give the tokenizer the config's."
        )


def hub_options_in(init_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: init_kwargs[name] for name in ("revision", "token", "cache_dir") if name in init_kwargs}


def teacher_hub_options(args: Any) -> dict[str, Any]:
    shared = hub_options_in(args.model_init_kwargs or {}) | {"revision": args.teacher_model_revision}
    return shared | hub_options_in(args.teacher_model_init_kwargs or {})


def dtype_named(given: Any) -> torch.dtype | None:
    """Parse a dtype. None stands for that of the weights' file."""
    if given in ("auto", None):
        return None
    if not isinstance(dtype := getattr(torch, given, None) if isinstance(given, str) else given, torch.dtype):
        raise UsageError(f"A model's dtype cannot be {given}. Use float32, bfloat16, float16 or auto.")
    return dtype


def half_dtype(args: Any) -> torch.dtype | None:
    """The dtype that `--bf16` or `--fp16` computes in, or None without them."""
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def _training_dtype(given: Any, args: Any, options: RolloutOptions, has_master_weights: bool) -> torch.dtype | None:
    dtype = dtype_named(given)
    if options.pure_bf16:
        return torch.bfloat16
    if dtype == torch.float32 or has_master_weights:
        return dtype
    if args.bf16 or args.fp16:
        logger.info(f"Keeping fp32 master weights in place of {given}, which would round small updates away.")
        return torch.float32
    logger.warning(f"Training {given} weights directly rounds small updates away. Use --bf16 or --pure_bf16.")
    return dtype


def samples_sharded(args: Any) -> bool:
    """Whether the weights stay sharded while sampling, so that every rank must make the same calls."""
    return Backend.of(args).shards_weights and not args.ds3_gather_for_generation


def for_mixed_rows(setup: ModelSetup, args: Any) -> ModelSetup:
    """Keep ranks in step when one may get only text while another gets images. DDP can find that out itself."""
    if args.world_size == 1 or (Backend.of(args).is_plain and args.ddp_find_unused_parameters):
        return setup
    if setup.sharing is None:
        raise UsageError(
            "Rows with and without images or videos cannot be mixed, and no row can have both, under DeepSpeed or FSDP "
            "on the unshared path: ranks would wait for each other for ever. Use DDP with "
            "--ddp_find_unused_parameters, or rows of one kind."
        )
    return replace(setup, sharing=replace(setup.sharing, dummy_prompt=setup.encoder.smallest_image_prompt()))


def loading_options(setup: ModelSetup, args: Any, dtype: torch.dtype | None) -> dict[str, Any]:
    """Return the options with which we, and not TRL, load a model. It stays on the CPU."""
    defaults = {"dtype": setup.dtype or dtype, "attn_implementation": setup.attention}
    return {"trust_remote_code": args.trust_remote_code} | defaults | setup.init_kwargs | {"device_map": None}


def load_with_scalar_head(
    name: str, config: PreTrainedConfig, setup: ModelSetup, args: Any, quantization: Any
) -> PreTrainedModel:
    options = loading_options(setup, args, config.dtype)
    if quantization:
        options["quantization_config"] = quantization
    if name != setup.config.name_or_path:  # the revision is that model's
        options.pop("revision", None)
    return load_scalar_model(name, config, lambda kind: create_model_from_path(name, kind, **options))


def make_trainable(model: Any, setup: ModelSetup, frozen_vision: bool, accelerator: Any) -> None:
    """Patch, freeze and shard a model that has its adapter, if any, and that no backend has wrapped yet."""
    bare = model.get_base_model() if is_peft_model(model) else model
    if accelerator.device.type != "cpu" and {"cpu", "disk"} & set(getattr(bare, "hf_device_map", {}).values()):
        raise UsageError(
            "device_map has left a part of the model off the GPU, where it cannot be trained. Leave device_map out. "
            "open-r1 plan, with the same flags, lists what would make the model fit."
        )
    set_hub_kernels(bare, accelerator.device, setup.uses_hub_kernels)
    prepare_model(bare, setup.sharing)
    if frozen_vision:
        freeze_vision(bare)
    if getattr(bare, "is_quantized", False):
        keep_adapter_in_fp32(bare)
        keep_quantized_layout(bare)
    if has_scalar_head(bare) and is_peft_model(model) and not is_deepspeed_zero3_enabled():
        bare.get_output_embeddings().float()  # peft keeps adapters in fp32, but not what it trains whole
    if getattr(accelerator.state, "fsdp_plugin", None) is not None:
        fsdp.shard(model, accelerator, setup.dtype, keep_trained_in_fp32=is_peft_model(model))


def _choose_sharing(
    config: PreTrainedConfig, args: Any, options: RolloutOptions, attention: str | None
) -> SharingConfig | None:
    if not options.share_prompt:
        if options.sharing_verified:
            raise UsageError("--sharing_verified has no effect with --share_prompt false.")
        return None
    if args.neftune_noise_alpha is not None:
        logger.warning(
            "Taking the slower unshared path: --neftune_noise_alpha draws noise for each completion's prompt."
        )
        return None
    return sharing_config(config, attention, options.sharing_verified)


def is_reentrant(args: Any) -> bool:
    return bool(args.gradient_checkpointing and (args.gradient_checkpointing_kwargs or {}).get("use_reentrant"))


def prefill_can_keep_its_graph(args: Any) -> bool:
    """Whether training can reuse the prefill's graph. Reentrant checkpointing records none inside a layer."""
    return Backend.of(args).is_plain and not is_reentrant(args)

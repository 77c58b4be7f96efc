"""Patches for the faults of other libraries. For each, `tests/unit/test_patches.py` fails once it is needless.

It tests those in `trainer/` too, which override a method of the `Trainer` or need a private name of TRL's.
This module must not import peft or TRL: see `import_bitsandbytes_offline`.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import transformers.integrations.deepspeed
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import Transpose

from open_r1.utils.patching import replaced

# torch


def disable_triton_overrides() -> None:
    """Keep torch on its prebuilt kernels.

    Recent releases send a `bmm` of outer products to Triton, which fails without gcc and Python's headers
    (pytorch issue 196977). Rotary embeddings and the first decoding step both make one. Others send RMSNorm to CuTe's
    compiler, if that is installed.
    """
    if (overrides := getattr(torch.backends, "python_native", None)) is not None:
        for language in overrides.available_dsls:
            getattr(overrides, language).enabled = False


def fix_gradient_dtypes(model: nn.Module) -> None:
    """Make FSDP2 choose its gradients' dtypes now. Call it before an adapter is switched off.

    It goes by the weights that are trainable in its first call, which may be the reference's.
    """
    if isinstance(model, FSDPModule):
        model._get_fsdp_state()._lazy_init()


# bitsandbytes


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, before TRL or peft does.

    On a processor with AVX-512 BF16, its import would download a kernel for CPUs from the Hub, and wait for that.
    """
    if "bitsandbytes" in sys.modules or not all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        return
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)
    with replaced(importlib.import_module("kernels"), get_kernel=lambda *args, **options: no_kernel):
        importlib.import_module("bitsandbytes")


def keep_quantized_layout(model: torch.nn.Module) -> None:
    """Keep bitsandbytes from repacking 4-bit weights on some CPUs, after which they cannot be trained or copied."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


# TRL


def keep_adapter_in_fp32(model: nn.Module) -> None:
    """Undo TRL's cast of a quantized model's adapter to bf16, which rounds small updates away."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


# transformers, also under DeepSpeed


@contextmanager
def saving_under_live_names(model: Any) -> Iterator[None]:
    """Save the weights under the names that they have in the model.

    transformers saves Qwen2-VL under its legacy names, and on resuming finds none of them and carries on.
    """
    if not isinstance(model, PreTrainedModel):
        yield
        return
    model.save_pretrained = functools.partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        del model.save_pretrained


@contextmanager
def loading_whole() -> Iterator[None]:
    """Load models unsharded. While a run under ZeRO-3 exists, transformers would shard every one."""
    with replaced(transformers.integrations.deepspeed, _hf_deepspeed_config_weak_ref=None):
        yield


def import_model_code(config: PreTrainedConfig) -> None:
    """Import the classes of the model's parts now.

    A class first imported while ZeRO-3 builds a model loses its decorators' `__init__` afterwards, which breaks
    the next model built from it: the reference.
    """
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        MODEL_MAPPING.get(type(part), None)


@functools.cache
def patch_transposing_under_zero3() -> None:
    """Show the weight converter each parameter's true shape.

    transformers transposes a checkpoint's experts unless they have the parameter's shape, which ZeRO-3 hides.
    """
    convert = Transpose.convert

    def by_true_shape(self: Any, *inputs: Any, model: Any = None, **options: Any) -> Any:
        def true_shape(name: str) -> Any:
            parameter = model.get_parameter(name)
            return SimpleNamespace(shape=getattr(parameter, "ds_shape", parameter.shape))

        shapes = SimpleNamespace(get_parameter=true_shape)
        return convert(self, *inputs, model=shapes if self.check_dims else model, **options)

    Transpose.convert = by_true_shape


def patch_router_setting(config: PreTrainedConfig) -> None:
    """Give Qwen3-VL's mixture of experts the `output_router_logits` setting that it lacks in 5.17.

    TRL knows a mixture of experts by this setting, and would drop the router loss.
    """
    if config.model_type == "qwen3_vl_moe" and not hasattr(text := config.get_text_config(), "output_router_logits"):
        type(text).output_router_logits = False


def patch_positions_after_videos(model: PreTrainedModel) -> None:
    """Make the text after a video continue from the video's highest position.

    Older releases, 5.19 among them, continue from a video's height or width, even where its times reach further.
    The question then stands in the middle of the clip. Qwen was trained, and vLLM samples, with it after the end.
    """
    if model.config.model_type not in ("qwen2_vl", "qwen2_5_vl"):  # Qwen3-VL gives its times as text
        return
    # Not a closure, which a deep copy of the model would share with the original.
    model.base_model.get_rope_index = functools.partial(_rope_index_after_videos, model.base_model.get_rope_index)


def patch_merging_under_autocast(model: PreTrainedModel) -> None:
    """Give SmolVLM's image features the embeddings' dtype. In 5.17, 16-bit ones cannot join fp32 embeddings."""
    if merger := getattr(model.base_model, "inputs_merger", None):
        model.base_model.inputs_merger = functools.partial(_merged_in_one_dtype, merger)


def _merged_in_one_dtype(
    original: Callable[..., Tensor], input_ids: Tensor, inputs_embeds: Tensor, image_hidden_states: Tensor
) -> Tensor:
    return original(input_ids, inputs_embeds, image_hidden_states.to(inputs_embeds.dtype))


def _rope_index_after_videos(
    original: Callable[..., Any], input_ids: Tensor, mm_token_type_ids: Tensor, *grids: Any, **options: Any
) -> Any:
    positions, deltas = original(input_ids, mm_token_type_ids, *grids, **options)
    is_video = mm_token_type_ids == 2
    for row, last in (is_video[:, :-1] & ~is_video[:, 1:]).nonzero().tolist():
        gap = positions[:, row, : last + 1].max() + 1 - positions[0, row, last + 1]
        highest = positions[:, row].max()
        positions[:, row, last + 1 :] += gap
        deltas[row] += positions[:, row].max() - highest
    return positions, deltas

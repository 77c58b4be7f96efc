"""Loading a checkpoint's parts. The class always comes from the config, never from the folder's name."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers.integrations.deepspeed
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file, is_flash_attn_2_available

from open_r1.modeling.parameters import visiting
from open_r1.utils.errors import UsageError, first_line

logger = logging.getLogger(__name__)

FLASH_ATTENTION = "flash_attention_2"
ATTENTION_IMPLEMENTATIONS = ("sdpa", FLASH_ATTENTION, "eager")


def load_config(name: str, **hub_options: Any) -> PreTrainedConfig:
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        advice = (
            "It is a LoRA adapter: fold it in with open-r1 merge, or use --resume_from_checkpoint."
            if is_adapter
            else "Name a model's own folder."
        )
        raise UsageError(f"--model_name_or_path {name} has no config.json. {advice}")
    if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise UsageError(f"--model_name_or_path {name} holds no weights (*.safetensors).")
    check_weight_files(name)
    return load_bare_config(name, **hub_options)


def load_bare_config(name: str, **hub_options: Any) -> PreTrainedConfig:
    """Load a config, whether or not there are weights beside it."""
    folder = Path(name)
    if not folder.is_dir() and (folder.exists() or name.startswith((".", "/")) or name.count("/") > 1):
        raise UsageError(f"--model_name_or_path {name} is not a folder. Give a model's folder or its Hub name.")
    try:
        return AutoConfig.from_pretrained(name, **hub_options)
    except (OSError, ValueError) as error:
        raise UsageError(f"--model_name_or_path {name} cannot be loaded: {first_line(error)}") from error


def check_weight_files(name: str) -> None:
    """Refuse weight files that were cut off in a download or a copy, which shows in their headers."""
    for file in Path(name).glob("*.safetensors"):
        try:
            with safe_open(file, "pt"):
                pass
        except (SafetensorError, OSError) as error:
            raise UsageError(f"--model_name_or_path: {file} is damaged or cut off ({first_line(error)}).") from error


def load_processor(name: str, config: PreTrainedConfig, **hub_options: Any) -> Any:
    loader = AutoProcessor if reads_images(config) else AutoTokenizer
    try:
        return loader.from_pretrained(name, **hub_options)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"--model_name_or_path {name} has no usable processor: {first_line(error)}") from error


def saved_class(config: PreTrainedConfig) -> Any:
    """The model class that the config names, or None if it is not transformers' own."""
    return getattr(transformers, (config.architectures or [""])[0], None)


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if reads_images(config) else AutoModelForCausalLM


def usable_attention(requested: str | None, device: torch.device, half_precision: bool) -> str | None:
    """Return `requested`, or SDPA with a warning where flash-attn cannot run. None lets transformers choose."""
    if requested is not None and requested not in ATTENTION_IMPLEMENTATIONS:
        raise UsageError(
            f"--attn_implementation {requested} is not supported. Use one of {', '.join(ATTENTION_IMPLEMENTATIONS)}."
        )
    if requested != FLASH_ATTENTION:
        return requested
    if device.type != "cuda":
        obstacle = "it needs a GPU"
    elif not is_flash_attn_2_available():
        obstacle = 'flash-attn is not installed (pip install --no-build-isolation ".[flash-attn]")'
    elif torch.cuda.get_device_capability(device) < (8, 0):
        obstacle = "it needs an Ampere or newer GPU"
    elif not half_precision:
        obstacle = "it needs 16-bit activations"
    else:
        return requested
    logger.warning(f"--attn_implementation {FLASH_ATTENTION} cannot run: {obstacle}. Using SDPA.")
    return "sdpa"


def attention_for(config: PreTrainedConfig, attention: str | None) -> str | None:
    """Return `attention`, or None for Gemma, whose parts must each get transformers' choice: SDPA if it can run."""
    if config.model_type not in ("gemma3", "gemma4") or attention == "eager":
        return attention
    if attention == FLASH_ATTENTION:
        logger.warning(f"--attn_implementation {attention} cannot run: it lacks Gemma's masks or heads. Using SDPA.")
    return None


def model_file(name: str, file_name: str) -> Path | None:
    """A model's file, from its folder or the Hub, or None. `load_config` says what is wrong with a name."""
    if Path(name).exists() or name.startswith((".", "/")):
        return path if (path := Path(name, file_name)).is_file() else None
    try:
        found = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        logger.debug(f"{name} did not serve {file_name}: {error}")
        return None
    return Path(found) if found else None


def weights_folder(name: str, **hub_options: Any) -> Path | None:
    """A model's own folder, or the one that its safetensors are downloaded to. None if it has neither."""
    if not name or Path(name).exists() or name.startswith((".", "/")):
        return Path(name) if name and Path(name).is_dir() else None
    try:
        patterns = ["model*.safetensors", "adapter_model.safetensors"]
        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options))
    except (OSError, ValueError) as error:
        logger.warning(f"The weights of {name} cannot be read, so no record will identify them: {first_line(error)}")
        return None


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if its config says."""
    text = config.get_text_config()
    length, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):  # people add these, and leave the length
        return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))
    return length


def reads_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or hasattr(config, "vision_config")


def set_hub_kernels(model: PreTrainedModel, device: torch.device, is_wanted: bool) -> None:
    """Give the model the Hub's kernels for the device that it will compute on, or take away any that it has."""
    if not is_wanted:
        model.use_kernels = False
        return
    # transformers goes by the first weight's device, and a model may rest on the CPU.
    first = model.get_submodule(next(model.named_parameters())[0].rpartition(".")[0])
    try:
        with visiting(first, device):
            model.set_use_kernels(True)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"use_kernels cannot be honoured: {first_line(error)} Leave it out of --model_init_kwargs."
        ) from error

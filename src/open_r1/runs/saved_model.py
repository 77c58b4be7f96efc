"""Opening a model that a run saved: with the quantization that it trained on, or as files for vLLM."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import BitsAndBytesConfig

from open_r1.modeling.adapters import quantization, quantization_record
from open_r1.modeling.checkpoint import Checkpoint, read_checkpoint
from open_r1.modeling.loading import load_bare_config, model_file
from open_r1.runs import checkpoints, final_model
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag


@dataclass
class AdapterFlags:
    base_model_name_or_path: str | None = flag(None, "For an adapter whose base model has moved.")
    quantize_base: bool = flag(True, "An adapter that was trained on quantized weights gets those again.")


def find_checkpoint(name: str, base: str | None = None, quantizes_base: bool = True) -> Checkpoint:
    """Read a checkpoint's settings. With `quantizes_base`, an adapter's base is quantized as it was in training."""
    checkpoint = read_checkpoint(name, base)
    if not checkpoint.base or not quantizes_base or hasattr(checkpoint.config, "quantization_config"):
        return checkpoint
    quantized = quantization_record(checkpoint.trained_with.quantization or _quantization_in_manifest(Path(name)))
    if quantized and importlib.util.find_spec("bitsandbytes") is None:
        raise UsageError(
            f"{name} was trained on quantized weights, which need bitsandbytes. Install that, or use the unquantized "
            "ones with --quantize_base false."
        )
    return replace(checkpoint, quantization=quantized)


def _quantization_in_manifest(folder: Path) -> BitsAndBytesConfig | None:
    """Read an adapter's quantization from its run's flags, where alone format version 2 has it."""
    flags = (checkpoints.manifest(folder) or final_model.manifest(folder)).get("settings", {})
    if not (flags.get("load_in_4bit") or flags.get("load_in_8bit")):
        return None
    kind, is_nested = flags.get("bnb_4bit_quant_type", "nf4"), flags.get("use_bnb_nested_quant", False)
    bits = 4 if flags.get("load_in_4bit") else 8
    return quantization(bits, "float32", bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested)


def files_for_vllm(name: str, revision: str | None = None) -> list[Path]:
    """A model's safetensors, if it has any that vLLM can read."""
    patterns = ["model*.safetensors", "model.safetensors.index.json"]
    if not Path(name).is_dir() and not model_file(name, "config.json"):
        return []
    if load_bare_config(name, revision=revision).model_type == "qwen3_vl_moe":  # whose files come in two layouts
        return []
    folder = name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=patterns)
    files = [file for pattern in patterns for file in Path(folder).glob(pattern)]
    return [] if any(_has_flat_tower(file) for file in files if file.suffix == ".safetensors") else files


def _has_flat_tower(file: Path) -> bool:
    """Whether the tower's names lack the `vision_model` that vLLM needs. transformers 5 saves SigLIP and CLIP so."""
    with safe_open(file, "pt") as weights:
        return any("vision_tower.embeddings.patch_embedding." in name for name in weights.keys())  # noqa: SIM118

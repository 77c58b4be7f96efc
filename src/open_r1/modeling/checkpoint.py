"""A saved model or LoRA adapter, with the prompt settings that it was trained with."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from open_r1.data.chats import Template, template_text
from open_r1.data.videos import VideoSettings
from open_r1.modeling.adapters import rounded_stochastically
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.habits import Habits
from open_r1.modeling.loading import (
    auto_class,
    check_weight_files,
    load_config,
    load_processor,
    model_file,
    weights_folder,
)
from open_r1.modeling.scalar import is_reward_model, load_scalar_model
from open_r1.modeling.weight_files import weights_digest
from open_r1.patches import import_bitsandbytes_offline, keep_quantized_layout
from open_r1.utils.errors import UsageError
from open_r1.utils.files import PROMPT_SETTINGS_FILE, read_mapping, settings_of, write_json


@dataclass(frozen=True)
class PromptSettings:
    """How prompts were built in training. Saved beside the weights, so that any copy of them is scored alike."""

    question_template: str | None = None
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_completion_length: int | None = None
    # For the record. The processor that is saved with the weights already holds them.
    min_pixels: int | None = None
    max_pixels: int | None = None
    # `VideoFlags`
    video_fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_frame_pixels: int | None = None
    max_frame_pixels: int | None = None
    max_video_seconds: float | None = None
    tasks: Mapping[str, Any] | None = None  # by name, the settings of those that had their own
    # `TurnOptions`
    tools: Sequence[str] | None = None
    environment: str | None = None
    environment_arguments: Sequence[str] | None = None  # the names in `environment_kwargs`
    history_func: str | None = None
    keep_images: int | None = None
    max_turns: int | None = None
    max_turn_length: int | None = None
    max_tool_images: int | None = None
    # `Habits`. None, in a model that we did not train, stands for its family's.
    think_tag: str | None = None
    box_order: str | None = None
    metric: str | None = None  # the built-in reward that said whether an answer was right
    quantization: Mapping[str, Any] | None = None  # of the weights under an adapter, as `quantization_record` has it

    def save(self, folder: str | Path) -> None:
        write_json(Path(folder, PROMPT_SETTINGS_FILE), {"format_version": 1, **asdict(self)})

    def template(self, question: str | None = None, system_prompt: str | None = None) -> Template:
        """The trained template, except for what is given. An empty system prompt means none."""
        return Template(
            self.question_template if question is None else template_text(question),
            (self.system_prompt if system_prompt is None else system_prompt) or None,
        )


@dataclass(frozen=True)
class Checkpoint:
    name: str
    base: str | None  # the model under it, if it is an adapter
    config: PreTrainedConfig
    trained_with: PromptSettings
    quantization: Mapping[str, Any] | None = None  # that its base gets as it loads

    def encoder(
        self, min_pixels: int | None = None, max_pixels: int | None = None, video: VideoSettings | None = None
    ) -> PromptEncoder:
        has_tokenizer = self.base is None or model_file(self.name, "tokenizer_config.json")
        processor = load_processor(self.name if has_tokenizer else str(self.base), self.config)
        options = self.trained_with.chat_template_kwargs, video or VideoSettings.of(self.trained_with)
        encoder = PromptEncoder(processor, self.config, min_pixels, max_pixels, *options)
        encoder.habits = encoder.habits.with_settings(vars(self.trained_with))
        return encoder

    def load(self, **options: Any) -> PreTrainedModel:
        model = self._load_whole_model(**options)
        # Not merged: 16-bit weights would round a small update away.
        return model if self.base is None else self._with_adapter(model).get_base_model()

    def merged(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """Fold an adapter into its base model, on the CPU."""
        if self.quantization:
            base = self._load_whole_model(dtype="float32", device_map="cpu").dequantize()
        else:
            base = self._load_whole_model(dtype="float32")
        for weight in base.parameters():  # so that only the adapter's part is left to chance
            weight.data = weight.data.to(dtype).float()
        model = self._with_adapter(base).merge_and_unload(safe_merge=True)
        for weight in model.parameters():
            weight.data = rounded_stochastically(weight.data, dtype)
        return model

    def _with_adapter(self, base: PreTrainedModel) -> Any:
        from peft import PeftModel

        import_bitsandbytes_offline()
        return PeftModel.from_pretrained(base, self.name)

    def _load_whole_model(self, **options: Any) -> PreTrainedModel:
        name, options = self.base or self.name, options | {"use_kernels": False}
        if self.quantization:
            import_bitsandbytes_offline()
            dtype = options.get("dtype") if options.get("dtype", "auto") != "auto" else self.config.dtype
            options["quantization_config"] = BitsAndBytesConfig(**self.quantization, bnb_4bit_compute_dtype=dtype)
        if is_reward_model(self.name):
            model = load_scalar_model(name, self.config, lambda kind: kind.from_pretrained(name, **options))
        else:
            model = auto_class(self.config).from_pretrained(name, **options)
        if self.quantization:
            keep_quantized_layout(model)
        return model

    def generation_config(self) -> GenerationConfig:
        name = self.base or self.name
        has_one = model_file(name, "generation_config.json")
        return GenerationConfig.from_pretrained(name) if has_one else GenerationConfig.from_model_config(self.config)

    def weights(self) -> str | None:
        """The digest of the model's weights, or of the adapter's."""
        folder = weights_folder(self.name)
        return weights_digest(folder) if folder else None

    def fingerprint(self) -> list[Any]:
        """The weights' folders, sizes and times, which change when the weights do."""
        folders = [config.parent for name in (self.name, self.base) if name and (config := _any_config(name))]
        files = sorted(
            file for folder in folders for file in folder.iterdir() if file.suffix in (".safetensors", ".bin")
        )
        # A Hub model's folder is named after its commit, and holds no weights until they are first loaded.
        stamps = [
            (f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.parent.parent.name != "snapshots"
        ]
        return [[str(folder.resolve()) for folder in folders], stamps, self.quantization]


def read_checkpoint(name: str, base: str | None = None) -> Checkpoint:
    """Read a checkpoint's settings, without loading weights. `base` replaces the base model that an adapter names."""
    adapter = None if model_file(name, "config.json") else model_file(name, "adapter_config.json")
    if adapter is None:
        base, config = None, load_config(name)
    else:
        if Path(name).is_dir() and not any(Path(name).glob("adapter_model.*")):
            raise UsageError(f"--model_name_or_path {name} holds no weights (adapter_model.safetensors).")
        check_weight_files(name)
        base = base or str(read_mapping(adapter).get("base_model_name_or_path"))
        try:
            config = load_config(base)
        except UsageError as error:
            raise UsageError(
                f"{name} is an adapter of {base}, which cannot be loaded. "
                f"Say where it is with --base_model_name_or_path. ({error})"
            ) from error
    return Checkpoint(name, base, config, saved_prompt_settings(name))


def saved_prompt_settings(name: str) -> PromptSettings:
    saved = model_file(name, PROMPT_SETTINGS_FILE)
    settings = asdict(Habits()) | settings_of(read_mapping(saved), saved) if saved else {}
    return PromptSettings(**{f.name: settings[f.name] for f in fields(PromptSettings) if f.name in settings})


def _any_config(name: str) -> Path | None:
    return model_file(name, "config.json") or model_file(name, "adapter_config.json")

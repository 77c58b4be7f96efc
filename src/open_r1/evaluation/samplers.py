"""Loading a checkpoint to sample from, with transformers or with vLLM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from open_r1.dataset.checking import CheckedRows
from open_r1.evaluation.flags import AnsweringFlags
from open_r1.modeling.checkpoint import Checkpoint
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import attention_for
from open_r1.runs.saved_model import files_for_vllm
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.sampling.vllm.requests import VLLMSampler
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.utils.processes import Processes


@dataclass(frozen=True)
class Loaded:
    model: Any  # None under vLLM
    generation_config: GenerationConfig
    sampler: Callable[[SamplingSettings], Sampler | VLLMSampler]


@contextmanager
def with_transformers(
    checkpoint: Checkpoint, flags: AnsweringFlags, attention: str | None, device: torch.device
) -> Iterator[Loaded]:
    attention = attention_for(checkpoint.config, attention)
    sharing = sharing_config(checkpoint.config, attention, flags.sharing_verified) if flags.share_prompt else None
    model = checkpoint.load(dtype=flags.dtype, attn_implementation=attention).to(device)
    prepare_model(model, sharing)
    decoding = Decoding(flags.decoding)
    yield Loaded(model, model.generation_config, lambda settings: Sampler(settings, sharing, decoding=decoding))


@contextmanager
def with_vllm(
    checkpoint: Checkpoint,
    encoder: PromptEncoder,
    datasets: Sequence[CheckedRows],
    completion_length: int,
    flags: AnsweringFlags,
    device: torch.device,
    processes: Processes,
    tool_images: int = 0,
) -> Iterator[Loaded]:
    """Load a checkpoint into vLLM. Each process has an engine of its own."""
    dtype = checkpoint.config.dtype or torch.float32 if flags.dtype == "auto" else getattr(torch, flags.dtype)
    needed = max(rows.longest_prompt for rows in datasets) + completion_length
    settings = EngineSettings(
        dtype,
        context_length=min(needed, encoder.context_length or needed),
        most_images=max(rows.most_images for rows in datasets) + tool_images or 1,
        most_videos=max(rows.most_videos for rows in datasets),
        sequences=(flags.batch_size or 1) * max(flags.num_generations, 1),
        memory_share=flags.vllm_gpu_memory_utilization,
        options=flags.vllm_engine_kwargs or {},
    )
    files = files_for_vllm(checkpoint.base or checkpoint.name)
    engine = ColocatedVLLM(checkpoint.config, encoder.processor, settings, device, processes, files)
    if checkpoint.base:
        engine.load_weights(checkpoint.merged(dtype).named_parameters)
    elif not files:
        engine.load_weights(checkpoint.load().named_parameters)
    yield Loaded(None, checkpoint.generation_config(), lambda sampling: VLLMSampler(sampling, engine))
    engine.close()

"""vLLM inside each of our own processes."""

import dataclasses
import logging
import os
import random
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import set_zero3_state

from open_r1.modeling.sizing import sizing_for
from open_r1.sampling.drawing import own_randomness
from open_r1.sampling.vllm.folder import named_by_content, write_model_folder
from open_r1.sampling.vllm.requests import Response, VLLMRequest, Weights
from open_r1.sampling.vllm.weights import load_all, repacking_experts
from open_r1.sharing.layers.stack import LayerStack
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSettings:
    dtype: torch.dtype
    context_length: int  # the longest prompt and its completion
    most_images: int  # in one prompt
    sequences: int  # that one process samples at once
    most_videos: int = 0
    log_probs_mode: str = "raw_logprobs"
    memory_share: float = 0.3
    tensor_parallel_size: int = 1
    sleeps: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # any other argument of `vllm.LLM`


class Drawn(NamedTuple):
    """What one of a request's completions gained in a step of the engine."""

    name: str
    member: int
    prompt_ids: list[int]
    tokens: list[int]
    log_probs: list[float]
    is_last: bool


def engine_arguments(
    settings: EngineSettings,
    config: PreTrainedConfig,
    device: torch.device,
    has_weights: bool,
    image_limits: dict[str, Any] | None = None,
) -> dict[str, Any]:
    sequences = settings.sequences * settings.tensor_parallel_size
    arguments: dict[str, Any] = {
        "load_format": "auto" if has_weights else "dummy",
        "dtype": str(settings.dtype).removeprefix("torch."),
        "max_model_len": settings.context_length,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": max(
            settings.context_length, sequences, min(4096, sequences * settings.context_length)
        ),
        "gpu_memory_utilization": settings.memory_share,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "enable_sleep_mode": settings.sleeps,
        "enable_prefix_caching": True,  # how the n completions of a request share its prompt
        "logprobs_mode": settings.log_probs_mode,
        "generation_config": "vllm",
        "distributed_executor_backend": "external_launcher",
    }
    if hasattr(config, "vision_config"):
        arguments |= {"limit_mm_per_prompt": {"image": settings.most_images, "video": settings.most_videos}}
        # As in the trainer: a GPU resizes to slightly other pixels.
        arguments |= {"mm_processor_device": "cpu", "mm_device_do_normalize": False}
    if device.type == "cpu":  # where a share of the memory would be a share of the whole machine's
        for_a_token, for_a_sequence = LayerStack.of(config).cache_bytes(settings.dtype.itemsize)
        cache = max(64 << 20, (for_a_token * (settings.context_length + 128) + for_a_sequence) * sequences)
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": cache}
    arguments |= settings.options
    # The folder's processor has the limits too, but vLLM counts Gemma 4's tokens from these or else from the config.
    if image_limits:
        arguments["mm_processor_kwargs"] = image_limits | (arguments.get("mm_processor_kwargs") or {})
    return arguments


class ColocatedVLLM:
    """A vLLM engine in this process.

    It reads a folder with our own processor, so that it prepares images exactly as the trainer does.
    Without `weight_files` it starts on random weights and buffers, and `load_weights` replaces only the former.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        processor: Any,
        settings: EngineSettings,
        device: torch.device,
        processes: Processes,
        weight_files: Sequence[Path] = (),
    ) -> None:
        if config.model_type == "gemma4" and not weight_files:
            raise UsageError(
                "--use_vllm needs Gemma 4 as unquantized safetensors, from which vLLM reads the scales that are no "
                "parameters. Use such a checkpoint, with --load_in_4bit if need be."
            )
        import vllm
        import vllm.envs

        if device.type == "cpu" and settings.most_images and LayerStack.of(config).has_two_way_images:
            logger.warning("On a CPU, vLLM lets an image's tokens attend one way only, unlike this model.")

        self._settings, self.slots = settings, settings.options.get("max_num_seqs", settings.sequences)
        self._is_tied = config.tie_word_embeddings or getattr(config.get_text_config(), "tie_word_embeddings", False)
        self._draft = tempfile.TemporaryDirectory(prefix="open-r1-vllm-")
        write_model_folder(Path(self._draft.name), config, processor, weight_files)
        folder = named_by_content(Path(self._draft.name), Path(vllm.envs.VLLM_CACHE_ROOT))

        self._group = None
        if (size := settings.tensor_parallel_size) > 1:
            self._group, _ = torch.distributed.new_subgroups(size)
        _describe_launch(processes)
        limits = sizing_for(processor, config).options()
        arguments = engine_arguments(settings, config, device, has_weights=bool(weight_files), image_limits=limits)
        if any(option.name == "enable_extensible_kv_cache" for option in dataclasses.fields(vllm.EngineArgs)):
            arguments.setdefault("enable_extensible_kv_cache", False)  # it would cap the trainer's allocator too
        try:
            with _undisturbed(device):
                self.llm = vllm.LLM(str(folder), **arguments)
        except (ValueError, RuntimeError) as error:
            if "memory" not in str(error).lower():
                raise
            raise UsageError(
                f"vLLM cannot start in {settings.memory_share:.0%} of a GPU: {first_line(error)} If its weights and "
                "cache do not fit, raise --vllm_gpu_memory_utilization or --vllm_tensor_parallel_size. If that "
                "much is not free, lower the share, or shard the trainer."
            ) from error
        self._is_asleep = False

    def generate(self, requests: Sequence[VLLMRequest]) -> list[Response]:
        import vllm

        shares: list[Any] = [list(requests)]
        if self._group is not None:  # all ranks of one engine must be given the same requests
            shares = [None] * self._group.size()
            torch.distributed.all_gather_object(shares, list(requests), self._group)
        everyones = [request for share in shares for request in share]
        for request in everyones:
            self._check_length(request)
        outputs = self.llm.generate(
            [request.engine_prompt for request in everyones],
            [vllm.SamplingParams(**request.sampling) for request in everyones],
            use_tqdm=False,
        )
        start = 0 if self._group is None else sum(map(len, shares[: self._group.rank()]))
        return [_response(output) for output in outputs[start : start + len(requests)]]

    def _check_length(self, request: VLLMRequest) -> None:
        if (needed := len(request.expanded_ids) + request.sampling["max_tokens"]) > self._settings.context_length:
            raise UsageError(f"A prompt and its completion need {needed} tokens. Set --vllm_max_model_length to that.")

    def add(self, name: str, request: VLLMRequest) -> None:
        """Queue a request for `step`. `generate` must wait until it has ended or is aborted."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._check_length(request)
        engine = self.llm.llm_engine
        (rendered,) = engine.renderer.render_cmpl([request.engine_prompt])
        engine.add_request(name, rendered, SamplingParams(**request.sampling, output_kind=RequestOutputKind.DELTA))

    def step(self) -> list[Drawn]:
        return [
            Drawn(output.request_id, one.index, output.prompt_token_ids, one.token_ids, _log_probs(one), one.finished())
            for output in self.llm.llm_engine.step()
            for one in output.outputs
        ]

    def abort(self, names: list[str]) -> None:
        self.llm.llm_engine.abort_request(names)

    def load_weights(self, weights: Weights) -> None:
        if self._is_asleep:
            torch.accelerator.empty_cache()
            self.llm.wake_up(tags=["weights"])
        (model,) = self.llm.apply_model(lambda model: model)  # it is in this process
        cast = ((name, weight.detach().to(self._settings.dtype)) for name, weight in weights())
        with repacking_experts(model, self.llm.llm_engine.model_config):
            load_all(model, cast, self._is_tied)
        if self._is_asleep:
            self.llm.wake_up(tags=["kv_cache"])
            self._is_asleep = False
        if self.llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM did not clear its prefix cache, so it would sample from old weights.")
        self.llm.llm_engine.reset_encoder_cache()

    def rest(self) -> None:
        if self._settings.sleeps and not self._is_asleep:
            self.llm.sleep(level=2)  # drops the weights, which the next rollout replaces anyway
            self._is_asleep = True

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        self._draft.cleanup()  # the folder that is named by its content stays: other engines read it


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Keep the trainer's global state and vLLM's start apart.

    Starting vLLM seeds every rank alike and turns TF32 off. And ZeRO-3 would shard a model that it builds.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    precision = torch.backends.cuda.matmul.fp32_precision
    with own_randomness(device), set_zero3_state():
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    if torch.backends.cuda.matmul.fp32_precision == "ieee" and precision == "tf32":
        torch.set_float32_matmul_precision("high")


def _response(output: Any) -> Response:
    completions = sorted(output.outputs, key=lambda completion: completion.index)
    return Response(
        list(output.prompt_token_ids),
        [list(completion.token_ids) for completion in completions],
        list(map(_log_probs, completions)),
    )


def _log_probs(completion: Any) -> list[float]:
    return [at[token].logprob for token, at in zip(completion.token_ids, completion.logprobs, strict=True)]


def _describe_launch(processes: Processes) -> None:
    """Set torchrun's variables, which vLLM reads and a process that was started alone lacks."""
    if "MASTER_PORT" not in os.environ:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            os.environ["MASTER_PORT"] = str(listener.getsockname()[1])
    launch = {"MASTER_ADDR": "127.0.0.1", "RANK": processes.rank, "LOCAL_RANK": 0, "WORLD_SIZE": processes.count}
    os.environ.update({name: str(value) for name, value in launch.items() if name not in os.environ})
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

"""Loading a job's model and answering its rows, over however many processes were launched."""

import datetime
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from tqdm import tqdm
from transformers import GenerationConfig

from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.distributed.failures import exiting_together
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.flags import CPU_BATCH_SIZE, AnsweringFlags
from open_r1.evaluation.jobs import EvaluationJob
from open_r1.evaluation.predictions import AnsweredRow, Prediction
from open_r1.evaluation.progress import SavedProgress
from open_r1.modeling.loading import attention_for, usable_attention
from open_r1.modeling.rows import LoadedRow
from open_r1.runs.saved_model import files_for_vllm
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.sampling.vllm.requests import VLLMSampler
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.tools.interaction import closing
from open_r1.utils.processes import ONE_PROCESS, Processes

logger = logging.getLogger(__name__)

_MAX_COMPLETIONS = 1024  # twice a GPU's slots, so that they refill
_MAX_PROMPT_TOKENS = 2**17  # whose pixels take 2.5 GB of the CPU's memory


@contextmanager
def launched_processes() -> Iterator[tuple[Processes, torch.device]]:
    refuse_unusable_gpu()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ONE_PROCESS, device
        return
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device.index)
    # Only Python objects are exchanged, and one process may finish long before another.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    with exiting_together():
        yield Processes(torch.distributed.get_rank(), torch.distributed.get_world_size()), device
    torch.distributed.destroy_process_group()


def resolve_dtype(flags: AnsweringFlags, device: torch.device, processes: Processes) -> None:
    """Give `--dtype` its default, which is the same in every process."""
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    flags.dtype = flags.dtype or ("bfloat16" if all(processes.gather(has_bf16)) else "float32")
    if flags.dtype != "float32":
        logger.info(f"With --dtype {flags.dtype}, rounding can change a close answer with --batch_size.")


def attention_of(flags: AnsweringFlags, device: torch.device) -> str | None:
    return usable_attention(flags.attn_implementation, device, half_precision=flags.dtype != "float32")


@dataclass(frozen=True)
class Loaded:
    model: Any  # None under vLLM
    generation_config: GenerationConfig
    sampler: Callable[[SamplingSettings], Sampler | VLLMSampler]


@contextmanager
def loading(
    jobs: Sequence[EvaluationJob],
    flags: AnsweringFlags,
    attention: str | None,
    device: torch.device,
    processes: Processes,
) -> Iterator[Loaded]:
    """Load the model of jobs that have one checkpoint, with transformers or into vLLM."""
    checkpoint = jobs[0].checkpoint
    if flags.use_vllm:
        engine = _vllm_engine(jobs, flags, device, processes)
        yield Loaded(None, checkpoint.generation_config(), lambda settings: VLLMSampler(settings, engine))
        engine.close()
        return
    attention = attention_for(checkpoint.config, attention)
    sharing = sharing_config(checkpoint.config, attention, flags.sharing_verified) if flags.share_prompt else None
    model = checkpoint.load(dtype=flags.dtype, attn_implementation=attention).to(device)
    prepare_model(model, sharing)
    decoding = Decoding.of(flags)
    yield Loaded(model, model.generation_config, lambda settings: Sampler(settings, sharing, decoding=decoding))


def _vllm_engine(
    jobs: Sequence[EvaluationJob], flags: AnsweringFlags, device: torch.device, processes: Processes
) -> ColocatedVLLM:
    """Start this process's own vLLM engine, with room for the longest row of any job."""
    first, datasets = jobs[0], [job.rows for job in jobs]
    checkpoint, encoder, length = first.checkpoint, first.encoder, max(job.max_completion_length for job in jobs)
    longest = max(rows.longest_prompt for rows in datasets)
    if first.interaction is not None:
        length += first.interaction.room_for_reset(length, longest)
    dtype = (checkpoint.config.dtype or torch.float32) if flags.dtype == "auto" else getattr(torch, flags.dtype)
    needed = longest + length
    settings = EngineSettings(
        dtype,
        context_length=min(needed, encoder.context_length or needed),
        most_images=max(rows.most_images for rows in datasets) + first.tool_images or 1,
        most_videos=max(rows.most_videos for rows in datasets),
        sequences=(flags.batch_size or 1) * max(1, *(job.samples + bool(job.sampling) for job in jobs)),
        memory_share=flags.vllm_gpu_memory_utilization,
        options=flags.vllm_engine_kwargs or {},
    )
    files = files_for_vllm(checkpoint.base or checkpoint.name)
    engine = ColocatedVLLM(checkpoint.config, encoder.processor, settings, device, processes, files)
    if checkpoint.base:
        engine.load_weights(checkpoint.merged(dtype).named_parameters)
    elif not files:
        engine.load_weights(checkpoint.load().named_parameters)
    return engine


class Answering:
    """One job's way through its rows. With an --output_dir, answers wait there until `finish`."""

    def __init__(self, job: EvaluationJob, loaded: Loaded, flags: AnsweringFlags, processes: Processes) -> None:
        self._job, self._model, self._processes = job, loaded.model, processes
        sampling = SamplingSettings(
            job.max_completion_length,
            job.encoder.end_token_ids(loaded.generation_config),
            job.encoder.placeholder_ids,
            temperature=flags.temperature,
            top_k=flags.top_k,
            top_p=flags.top_p,
            context_length=job.encoder.context_length,
        )
        sampling, interaction = replace(sampling, **job.sampling or {}), job.interaction
        self._answerer = Answerer(
            loaded.sampler(sampling),
            job.encoder.tokenizer,
            job.samples,
            flags.seed,
            interaction,
            patience=min(Answerer.patience, max(len(job.rows.usable) // processes.count, 2)),
            is_greedy=not job.sampling,
        )
        deciding = [job.checkpoint.fingerprint(), asdict(sampling), flags.dtype, flags.use_vllm]
        deciding += [job.samples, flags.seed, *(["drawn"] if job.sampling else [])]
        deciding += [interaction.options, interaction.code] if interaction else []
        self._saved = SavedProgress(job.folder, deciding) if flags.output_dir else None
        if self._saved:
            logger.info(f"Picking up an interrupted command, which had answered {len(self._saved)} rows.")
        self.batch_size = flags.batch_size or self._fitting_batch_size()

    def records(self, title: str, of_batch: Callable[[Sequence[AnsweredRow]], list[Prediction]]) -> list[Prediction]:
        """The record of each row, from all processes, in row order."""
        usable, size, processes = self._job.rows.usable, self.batch_size, self._processes
        # For one batch size, the batches are the same however many processes share them.
        batches = processes.share([usable[start : start + size] for start in range(0, len(usable), size)])
        mine: list[Prediction] = []
        title += f" (1 of {processes.count} processes)" if processes.count > 1 else ""
        is_quiet = processes.rank > 0 or len(usable) == 1
        with tqdm(total=sum(map(len, batches)), desc=title, unit="row", disable=is_quiet) as bar:
            for batch in batches:
                with closing(self._job.interaction):
                    mine += of_batch(self._answered(list(map(self._job.load, batch))))
                bar.update(len(batch))
        return sorted(itertools.chain(*processes.gather(mine)), key=lambda record: record["row"])

    def finish(self) -> None:
        if self._saved is not None:
            self._saved.remove()

    def _answered(self, rows: Sequence[LoadedRow]) -> list[AnsweredRow]:
        answerer, model, saved = self._answerer, self._model, self._saved
        if saved is None:
            return list(map(answerer.with_replies, rows, answerer.replies(model, rows)))
        if answerer.interaction is None:
            if (tokens := saved.find(rows)) is None:
                saved.add(rows, tokens := answerer.generate(model, rows))
            return list(map(answerer.answered, rows, tokens))
        replies = {row: found for row in rows if (found := saved.find_turns(row))}
        if missing := [row for row in rows if row not in replies]:
            replies |= zip(missing, answerer.replies(model, missing), strict=True)
        if not answerer.interaction.has_instances:  # rewards may read those, and they cannot be saved
            for row in missing:
                saved.add_turns(row, replies[row])
        return [answerer.with_replies(row, replies[row]) for row in rows]

    def _fitting_batch_size(self) -> int:
        """A batch size for a GPU. It is the same in every process."""
        job, sampler = self._job, self._answerer.sampler
        if not (isinstance(sampler, Sampler) and sampler.shares_prompts):
            return CPU_BATCH_SIZE  # `generate` takes all of a batch's images through the tower at once
        rows = math.ceil(len(job.rows.usable) / self._processes.count)
        size = gpu_batch_size(rows, job.rows.longest_prompt, group_size=max(self._answerer.samples, 1))
        logger.info(f"Taking {size} rows at once. --batch_size sets another number.")
        return size


def gpu_batch_size(rows: int, prompt_tokens: int, group_size: int) -> int:
    """Count how many of a process's `rows` to load at once. The sampler bounds its own memory on the GPU."""
    return max(min(rows, _MAX_COMPLETIONS // group_size, _MAX_PROMPT_TOKENS // prompt_tokens), CPU_BATCH_SIZE)

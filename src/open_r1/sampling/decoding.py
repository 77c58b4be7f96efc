"""`--decoding`: when steps are recorded, the check of the first recording, and what happens when a batch fails."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.completions import Completions
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sampling.recording import Recorder, recorder_for
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.shared import EagerSteps, RecordedSteps, decode, start_decoding
from open_r1.sampling.weights import DecodingCopy, compute_dtype
from open_r1.sharing.prefill import Prefill
from open_r1.utils.errors import UsageError, first_line, is_out_of_memory
from open_r1.utils.flags import flag
from open_r1.utils.processes import rank_logger

DECODINGS = ("auto", "graph", "eager")

# On a CPU, copying the weights and recording take as long as 20 steps save, and memory runs out without an error.
_CPU_MIN_TOKENS = 32
_CPU_MAX_PARAMETERS = 500e6
_CPU_EAGER_STEPS = 4  # one-word answers end within these, whatever their limit

_CHECKED_STEPS = 3  # the one that is recorded, and replays at two other lengths
# The mean total variation distance between the two sides' distributions that rounding explains.
_MAX_DISTANCE = {"fp32": 1e-3, "16 bits": 0.15}


@dataclass
class DecodingFlags:
    decoding: str = flag(
        "auto", "graph records a decoding step and replays it, and eager runs it from Python. auto records if it pays."
    )


def records(mode: str, device_type: str, max_new_tokens: int, parameters: int) -> bool:
    """Whether `--decoding` chooses recorded steps for a language model of this many parameters."""
    if mode == "auto" and device_type == "cpu":
        return max_new_tokens >= _CPU_MIN_TOKENS and parameters <= _CPU_MAX_PARAMETERS
    return mode != "eager" and device_type in ("cpu", "cuda")


def refuse_graph(mode: str, is_shared: bool, is_sharded: bool = False, is_8bit: bool = False) -> None:
    """Refuse `--decoding graph` where `auto` would decode eagerly for want of a choice."""
    obstacles = {
        "sampling takes the unshared path, through transformers' `generate`": not is_shared,
        "--ds3_gather_for_generation false gathers the weights anew for every token": is_sharded,
        "--load_in_8bit looks for outliers on the host for every token": is_8bit,
    }
    for obstacle, applies in obstacles.items():
        if applies and mode == "graph":
            raise UsageError(f"--decoding graph cannot be honoured: {obstacle}. Leave it out.")


class Decoding:
    """Decodes one model's batches on one device, and remembers whether recording works there and what fits."""

    def __init__(self, mode: str = "auto") -> None:
        if mode not in DECODINGS:
            raise UsageError(f"--decoding cannot be {mode}. Use one of {', '.join(DECODINGS)}.")
        self.mode = mode  # becomes eager if recording fails
        self.max_prompts = sys.maxsize  # in a batch. Halved whenever one runs out of memory
        self._record: Recorder | None = None  # once it has passed the check

    def records(self, model: PreTrainedModel, device: torch.device, max_new_tokens: int, in_lockstep: bool) -> bool:
        if in_lockstep or getattr(model, "is_loaded_in_8bit", False):
            return False
        if any(type(module).__name__ == "ParamWrapper" for module in model.get_decoder().modules()):
            if self.mode == "graph":
                raise UsageError(
                    "--decoding graph cannot be honoured: peft adapts experts anew in every call. Leave it out."
                )
            return False
        weights = (*model.get_decoder().parameters(), *model.get_output_embeddings().parameters())
        parameters = sum(getattr(weight, "ds_numel", weight.numel()) for weight in set(weights))
        return records(self.mode, device.type, max_new_tokens, parameters)

    def decode(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Prompt],
        prefills: Sequence[Prefill],
        draws: Tensor,
        settings: SamplingSettings,
        in_lockstep: bool,
        with_entropies: bool,
        fp32_head: bool,
    ) -> list[Group]:
        """Decode a batch, recorded if that pays. If recording fails, it starts again eagerly from the same draws."""
        device = prefills[0].last_state.device

        def recorded(completions: Completions, cache: DecoderCache) -> RecordedSteps:
            return RecordedSteps(*self.recording(model, prompts, prefills, settings, fp32_head), completions, cache)

        batch = (model, prompts, prefills, draws, settings, in_lockstep, with_entropies)
        if self.records(model, device, settings.max_new_tokens, in_lockstep):
            with self.falling_back(can_be_split=len(prompts) > 1):
                return decode(*batch, recorded, _CPU_EAGER_STEPS if self.mode == "auto" and device.type == "cpu" else 0)
        return decode(*batch)

    def recording(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Prompt],
        prefills: Sequence[Prefill],
        settings: SamplingSettings,
        fp32_head: bool,
    ) -> tuple[DecodingCopy, Recorder]:
        """The weights that steps are recorded on, and a recorder that has passed the check."""
        copy = DecodingCopy(model, fp32_head, max(map(len, prompts)) + settings.max_new_tokens)
        if self._record is None:
            record = recorder_for(prefills[0].last_state.device)
            check_recording(model, copy, record, prompts[:2], prefills[:2], settings)
            self._record = record
        return copy, self._record

    @contextmanager
    def splitting(self, prompts: int) -> Iterator[None]:
        """Turn a batch of several prompts that runs out of memory into a warning, and lower `max_prompts`."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if prompts == 1 or not is_out_of_memory(error):
                raise
            self.max_prompts = (prompts + 1) // 2
            rank_logger.warning(
                f"Sampling {prompts} prompts at once ran out of memory. Taking {self.max_prompts} at a time from here "
                "on, which gives the same completions up to rounding."
            )
            self._free_after(error)

    @contextmanager
    def falling_back(self, can_be_split: bool = False) -> Iterator[None]:
        """Turn a failure of recording into a warning, and `mode` into eager.

        A batch that `can_be_split` raises a lack of memory instead: eager steps would need a larger cache.
        """
        try:
            yield
        except UsageError:
            raise
        except (RuntimeError, MemoryError, ValueError, TypeError, AttributeError, LookupError) as error:
            if can_be_split and is_out_of_memory(error):
                raise
            cause = "does not fit" if is_out_of_memory(error) else "failed"
            rank_logger.warning(
                f"Recorded decoding {cause} ({type(error).__name__}: {first_line(error):.200}). Decoding eagerly "
                "from here on, which is slower. --decoding eager chooses that from the start."
            )
            self.mode, self.max_prompts = "eager", sys.maxsize
            self._free_after(error)

    def _free_after(self, error: BaseException) -> None:
        """Give back what a failed batch held: its frames' tensors, and the graphs' pool, which grew with it."""
        error.__traceback__ = None  # in Python 3.12 it is part of a cycle by now
        self._record = None
        recorder_for.cache_clear()


def check_recording(
    model: PreTrainedModel,
    copy: DecodingCopy,
    record: Recorder,
    prompts: Sequence[Prompt],
    prefills: Sequence[Prefill],
    settings: SamplingSettings,
) -> None:
    """Raise unless recorded steps on the copy give the distributions of eager steps on the model."""
    settings = replace(settings, max_new_tokens=_CHECKED_STEPS + 1, eos_token_id=())
    draws = torch.linspace(0.1, 0.9, 2 * len(prompts), dtype=torch.float64).expand(settings.max_new_tokens, -1)
    on_gpu = prefills[0].last_state.is_cuda
    expected, eager_cache = start_decoding(model, prompts, prefills, draws, settings)
    actual, cache = start_decoding(model, prompts, prefills, draws, settings, for_tensor_cores=on_gpu)
    sides = EagerSteps(model, expected, eager_cache), RecordedSteps(copy, record, actual, cache)
    uses_tf32 = on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    limit = _MAX_DISTANCE["fp32" if compute_dtype(model) == torch.float32 and not uses_tf32 else "16 bits"]
    for _ in range(_CHECKED_STEPS):
        actual.newest.copy_(expected.newest)  # rounding may have tipped a draw
        eager, replayed = (side.step().softmax(dim=-1) for side in sides)
        distance = (eager - replayed).abs().sum(dim=-1).mean().item() / 2
        # A model that has diverged is not the recording's fault, and sampling reports it.
        if not distance <= limit and eager.isfinite().all():
            raise RuntimeError(f"its probabilities are {distance:.2g} from an eager step's, and may be {limit:g}")

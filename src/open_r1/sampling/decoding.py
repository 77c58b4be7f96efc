"""The flags of decoding: when steps are recorded and drafts made, how much runs at once, and what a failure changes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.sampling.capacity import MAX_SLOTS, Capacity, Demand, memory_budget
from open_r1.sampling.decoder_cache import page_size_for
from open_r1.sampling.drafts import Drafter, RecentRollouts
from open_r1.sampling.recording import recorder_for
from open_r1.sampling.rows import Entry
from open_r1.sampling.shared import Batch, BatchDecoder, Counts
from open_r1.sampling.steps import EagerSteps, RecordedSteps
from open_r1.sampling.weights import DecodingCopy, compute_dtype
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.transfers import device_kind, without_kept_casts
from open_r1.utils.errors import UsageError, first_line, is_out_of_memory
from open_r1.utils.flags import flag
from open_r1.utils.processes import rank_logger

DECODINGS = ("auto", "graph", "eager")
SPECULATIONS = ("auto", "lookup", "none")

# On a CPU, copying the weights and recording take as long as 20 steps save, and memory runs out without an error.
_CPU_MIN_TOKENS = 32
_CPU_MAX_PARAMETERS = 500e6
_CPU_EAGER_STEPS = 4  # one-word answers end within these, whatever their limit

_CHECKED_REPLAYS = 2
# The mean total variation distance between the two sides' distributions that rounding explains.
_MAX_DISTANCE = {"fp32": 1e-3, "16 bits": 0.15}


@dataclass
class DecodingFlags:
    decoding: str = flag(
        "auto", "graph records a decoding step and replays it, and eager runs it from Python. auto records if it pays."
    )
    max_running_completions: int | None = flag(
        None, "Completions that decode at once in a process. The rest wait. Default: from the memory that is free."
    )
    speculation: str = flag(
        "auto", "lookup drafts tokens from text that was already written, and none does not. auto drafts if it pays."
    )


def records(mode: str, device_type: str, max_new_tokens: int, parameters: int) -> bool:
    """Whether `--decoding` chooses recorded steps for a language model of this many parameters."""
    if mode == "auto" and device_type == "cpu":
        return max_new_tokens >= _CPU_MIN_TOKENS and parameters <= _CPU_MAX_PARAMETERS
    return mode != "eager" and device_type in ("cpu", "cuda")


class _RecordingFailed(Exception):
    """Its cause is the error."""


class Decoding:
    """Decodes one model's batches on one device, and remembers whether recording works there and what fits."""

    def __init__(self, mode: str = "auto", max_running: int | None = None, speculation: str = "auto") -> None:
        for name, value, choices in (("decoding", mode, DECODINGS), ("speculation", speculation, SPECULATIONS)):
            if value not in choices:
                raise UsageError(f"--{name} cannot be {value}. Use one of {', '.join(choices)}.")
        if max_running is not None and max_running < 1:
            raise UsageError(f"--max_running_completions must be at least 1, not {max_running}.")
        self.mode = mode  # becomes eager if recording fails
        self.max_running, self.speculation = max_running, speculation
        self.counts = Counts()  # since its reader last replaced it
        self.recent = RecentRollouts()
        self.replays_to_check = _CHECKED_REPLAYS
        self._limits: tuple[int, float] | None = None  # on the slots and the bytes, once a batch has run out of memory

    @classmethod
    def of(cls, flags: Any) -> "Decoding":
        """`flags` has the fields of `DecodingFlags`."""
        return cls(flags.decoding, flags.max_running_completions, flags.speculation)

    def refuse_for_vllm(self) -> None:
        self._refuse_any("has no effect with --use_vllm, which decodes in its own way")

    def refuse_what_cannot_be(
        self, config: Any, is_shared: bool, is_sharded: bool = False, is_8bit: bool = False
    ) -> None:
        """Refuse a flag where `auto` would pass it over for want of a choice. `config` is the model's."""
        if not is_shared:
            reason = "cannot be honoured: sampling takes the unshared path, through transformers' `generate`"
            self._refuse_any(reason, harmless=("eager", "none"))
        of_graphs = {
            "--ds3_gather_for_generation false gathers the weights anew for every token": is_sharded,
            "--load_in_8bit looks for outliers on the host for every token": is_8bit,
        }
        if self.mode == "graph" and (obstacles := [obstacle for obstacle, applies in of_graphs.items() if applies]):
            raise UsageError(f"--decoding graph cannot be honoured: {obstacles[0]}. Leave it out.")
        if self.speculation == "lookup" and LayerStack.of(config).has_delta_nets:
            raise UsageError(
                "--speculation lookup cannot be honoured: the model's delta nets cannot take a wrong draft back. "
                "Leave it out."
            )

    def _refuse_any(self, reason: str, harmless: Sequence[str] = ()) -> None:
        for one, value in zip(fields(DecodingFlags), (self.mode, self.max_running, self.speculation), strict=True):
            if value not in (one.default, *harmless):
                raise UsageError(f"--{one.name} {reason}. Leave it out.")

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

    def decode(self, batch: Batch) -> None:
        """Decode until all but those ahead are over. After a failure it goes on, in less memory or eagerly."""
        self.counts.prefilled_again = []  # or they would stay in memory where nobody reads the counts
        while batch.needs_decoding:
            stepper, demand, capacity = _Stepper(self, batch), _demand(batch), None
            try:
                stepper.prepare()
                capacity = self._capacity(demand, batch.device)
                with without_kept_casts(batch.device, applies=stepper.records):  # the copy takes their room
                    BatchDecoder(batch, capacity, stepper.take, self._drafter(batch), self.counts).run()
                return
            except (_RecordingFailed, RuntimeError, MemoryError) as error:
                cause = error.__cause__ if isinstance(error, _RecordingFailed) else error
                assert cause is not None
                if batch.in_lockstep or (cause is error and not is_out_of_memory(cause)):
                    raise
                if is_out_of_memory(cause) and capacity is not None and capacity.slots > 1:
                    self._halve(capacity, demand)
                elif stepper.records:
                    self._stop_recording(cause)
                else:
                    raise
                error.__traceback__ = cause.__traceback__ = None  # their frames hold the cache
                stepper.close(frees_pool=True)
            finally:
                stepper.close()

    def _capacity(self, demand: Demand, device: torch.device) -> Capacity:
        slots, budget = self.max_running or MAX_SLOTS[device_kind(device.type)], memory_budget(device)
        if self._limits is not None:
            slots, budget = min(slots, self._limits[0]), min(budget, self._limits[1])
        return demand.within(budget, slots, is_fixed=self.max_running is not None)

    def _drafter(self, batch: Batch) -> Drafter | None:
        if self.speculation == "none" or LayerStack.of(batch.model.config).has_delta_nets:
            return None
        return Drafter(self.recent, batch.settings, batch.device.type, always=self.speculation == "lookup")

    def _halve(self, capacity: Capacity, demand: Demand) -> None:
        self._limits = capacity.slots // 2, demand.bytes_of(capacity) / 2
        rank_logger.warning(
            f"Sampling {capacity.slots} completions at once ran out of memory. Taking at most {capacity.slots // 2} "
            "from here on, which gives the same completions up to rounding."
        )

    def _stop_recording(self, error: BaseException) -> None:
        cause = "does not fit" if is_out_of_memory(error) else "failed"
        rank_logger.warning(
            f"Recorded decoding {cause} ({type(error).__name__}: {first_line(error):.200}). Decoding eagerly "
            "from here on, which is slower. --decoding eager chooses that from the start."
        )
        self.mode, self._limits = "eager", None


def _demand(batch: Batch) -> Demand:
    config, dtype = batch.model.config, compute_dtype(batch.model)
    stack, counts = LayerStack.of(config), Counter((one.prefix, one.room) for one in batch.unfinished)
    groups = [(prefix.length, count, room) for (prefix, room), count in counts.items()]
    page_size = page_size_for(stack, dtype, batch.device)
    return Demand.of(groups, stack, config.get_text_config().vocab_size, dtype.itemsize, page_size)


class _Stepper:
    """Takes a batch's steps, recorded if that pays. The first recording in a process is compared with eager steps."""

    def __init__(self, decoding: Decoding, batch: Batch) -> None:
        self._decoding, self._batch = decoding, batch
        self.records = decoding.records(batch.model, batch.device, batch.settings.max_new_tokens, batch.in_lockstep)
        self._eager_steps = _CPU_EAGER_STEPS if decoding.mode == "auto" and batch.device.type == "cpu" else 0
        self._copy: DecodingCopy | None = None
        self._recorded: RecordedSteps | None = None

    def prepare(self) -> None:
        """Copy the weights if they are needed at once, so that the cache is sized by what they leave."""
        if self.records and not self._eager_steps:
            with _as_recording_failure():
                self._copy = self._new_copy()

    def take(self, eager: EagerSteps, entries: Sequence[Entry], steps: int) -> Tensor:
        if not self.records or self._eager_steps > 0:
            self._eager_steps -= steps
            return eager.take(entries, steps)
        with _as_recording_failure():
            if self._recorded is None:
                self._recorded = RecordedSteps(eager, self._copy or self._new_copy(), recorder_for(eager.device))
            if self._decoding.replays_to_check > 0:
                return self._recorded.take(entries, min(steps, 1 + _CHECKED_REPLAYS), self._check)
            return self._recorded.take(entries, steps)

    def close(self, frees_pool: bool = False) -> None:
        if self._recorded is not None:
            recorder_for(self._batch.device).end_all()
        if frees_pool:  # the graphs' pool has grown with the batch that failed
            recorder_for.cache_clear()
        self._copy = self._recorded = None

    def _new_copy(self) -> DecodingCopy:
        longest = max(len(completion.prefix.prompt) + completion.room for completion in self._batch.unfinished)
        return DecodingCopy(self._batch.model, self._batch.fp32_head, longest)

    def _check(self, eager_logits: Tensor, log_probs: Tensor, is_replay: bool) -> None:
        """Raise unless the copy's step gives the distributions of the model's."""
        uses_tf32 = log_probs.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        is_exact = compute_dtype(self._batch.model) == torch.float32 and not uses_tf32
        limit, expected = _MAX_DISTANCE["fp32" if is_exact else "16 bits"], eager_logits.softmax(dim=-1)
        # At a temperature of 1, since a low one would magnify the rounding.
        actual = (log_probs * self._batch.settings.temperature).softmax(dim=-1)
        distance = (expected - actual).abs_().sum(dim=-1).mean().item() / 2
        # A model that has diverged is not the recording's fault, and sampling reports it.
        if not distance <= limit and expected.isfinite().all():
            raise RuntimeError(f"its probabilities are {distance:.2g} from an eager step's, and may be {limit:g}")
        self._decoding.replays_to_check -= is_replay


@contextmanager
def _as_recording_failure() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (RuntimeError, MemoryError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise _RecordingFailed from error

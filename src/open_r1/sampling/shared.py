"""The decoding loop: completions start as slots come free, and step together until each has ended."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Prompt
from open_r1.sampling.capacity import Capacity
from open_r1.sampling.completions import Completion, Prefix, leave_cache
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sampling.drafts import MAX_DRAFT, Drafter
from open_r1.sampling.drawing import check_chosen
from open_r1.sampling.extending import Extender
from open_r1.sampling.rows import Entry, Rules
from open_r1.sampling.scheduler import Scheduler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.steps import EagerSteps, row_bucket
from open_r1.sampling.turns import Lingering, Turns
from open_r1.sampling.weights import compute_dtype
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.passes import runs_within
from open_r1.sharing.prefill import Prefill, prefill
from open_r1.sharing.transfers import device_kind, device_of

# Reading the tokens back makes the host wait for a GPU.
STEPS_BETWEEN_LOOKS = {"cpu": 1, "gpu": 8}

# Takes steps, as `EagerSteps.take` does, with the eager ones at hand. It may take fewer than it is asked for.
TakeSteps = Callable[[EagerSteps, Sequence[Entry], int], Tensor]


@dataclass
class Counts:
    """What decoding did, for the metrics."""

    tokens: int = 0
    completion_steps: int = 0
    preempted: int = 0
    prefilled_again: list[Prompt] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    """Completions to decode, and how."""

    model: PreTrainedModel
    sharing: SharingConfig
    settings: SamplingSettings
    completions: Sequence[Completion]
    max_tokens_per_pass: int
    in_lockstep: bool = False  # weights are sharded, so all ranks must make the same calls of the model
    with_entropies: bool = False
    fp32_head: bool = False
    prefills: Mapping[Prompt, Prefill] = field(default_factory=dict)  # that need not be computed
    features: FeatureCache | None = None  # a frozen tower's, for observations
    on_end: Callable[[Completion], None] = lambda completion: None
    # Under `--max_staleness`
    ahead: Sequence[Completion] = ()  # later steps', which take the slots that are free, and may stay unfinished
    next_due: Sequence[Completion] = ()  # the first batch of those
    weights_step: int | None = None

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def unfinished(self) -> list[Completion]:
        return [completion for completion in (*self.completions, *self.ahead) if not completion.is_over]

    @property
    def seconds_to_linger(self) -> float:
        """The wait for its tools that `Lingering` would save the next batch."""
        episode = next((one.episode for one in self.next_due if not one.is_over), None)
        return episode.runner.seconds_worth_hiding if episode else 0.0

    @property
    def needs_decoding(self) -> bool:
        return self.seconds_to_linger > 0 or not all(completion.is_over for completion in self.completions)


class BatchDecoder:
    """Decodes a batch in one cache. If it fails, another goes on from the tokens that the completions have by then."""

    def __init__(
        self, batch: Batch, capacity: Capacity, take_steps: TakeSteps, drafter: Drafter | None, counts: Counts
    ) -> None:
        self._batch, self._take_steps, self._drafter, self._counts = batch, take_steps, drafter, counts
        model, device, unfinished = batch.model, batch.device, batch.unfinished
        self._interval = 1 if batch.in_lockstep else STEPS_BETWEEN_LOOKS[device_kind(device.type)]
        # In lockstep, a step may follow one prefill, and no other pass.
        prompt_tokens = batch.max_tokens_per_pass if batch.in_lockstep else math.inf
        self._scheduler = Scheduler(unfinished, capacity, batch.in_lockstep, prompt_tokens)
        rows = row_bucket(capacity.slots if drafter is None else drafter.most_rows(capacity.slots), device.type)
        self._cache = DecoderCache(LayerStack.of(model.config), capacity, rows, compute_dtype(model), device)
        self._rules = Rules(
            batch.settings, model.config.get_text_config().vocab_size, rows, batch.with_entropies, device
        )
        self._extender = Extender(model, batch.sharing, self._cache, batch.max_tokens_per_pass, batch.features)
        self._turns = Turns(unfinished)
        self._eager: EagerSteps | None = None  # once a prefill has shown the shape of the positions
        self._due = {completion for completion in batch.completions if not completion.is_over}
        self._lingering = Lingering()

    def run(self) -> None:
        scheduler, ahead = self._scheduler, max(self._interval, 1 + MAX_DRAFT if self._drafter else 1)
        while True:
            for completion in self._turns.take_answers():
                self._finish(completion)
            if self._batch.ahead and not self._due and self._has_lingered():
                return leave_cache(self._batch.ahead)  # the update needs the memory, and outdates what it holds
            arrivals = scheduler.schedule(ahead)
            is_busy, has_prompts = self._on_any_rank(scheduler.is_busy, bool(arrivals.prefixes))
            if not is_busy:
                return
            self._counts.preempted += arrivals.preempted
            self._cache.clear_up_to(scheduler.pool.touched)
            if has_prompts:
                self._prefill(arrivals.prefixes)
            self._cache.fork(arrivals.completions)
            writing = [completion for completion in scheduler.running if completion.is_writing]
            self._extender.catch_up(
                [completion for completion in writing if completion.cached < len(completion.tokens)]
            )
            if writing or self._batch.in_lockstep:
                self._step(self._cache.seat(writing))
            else:
                self._turns.wait_for_an_answer()

    def _has_lingered(self) -> bool:
        batch = self._batch
        return self._lingering.is_over(batch.seconds_to_linger) or not any(one.is_writing for one in batch.ahead)

    def _prefill(self, prefixes: Sequence[Prefix]) -> None:
        batch = self._batch
        if not prefixes:  # only another rank has some
            prefill(batch.model, [batch.completions[0].prefix.prompt], batch.sharing)
        if ready := [prefix for prefix in prefixes if prefix.prompt in batch.prefills]:
            self._cache.add_prefixes(ready, [batch.prefills[prefix.prompt] for prefix in ready])
        missing = [prefix for prefix in prefixes if prefix.prompt not in batch.prefills]
        self._counts.prefilled_again += [prefix.prompt for prefix in missing if prefix.last_position is not None]
        for run in runs_within([len(prefix.prompt) for prefix in missing], batch.max_tokens_per_pass):
            prompts = [prefix.prompt for prefix in missing[run]]
            self._cache.add_prefixes(missing[run], prefill(batch.model, prompts, batch.sharing))
        if self._eager is None:
            assert prefixes[0].last_position is not None
            shape = prefixes[0].last_position.shape[:-1]
            self._eager = EagerSteps(batch.model, self._cache, self._rules, shape, self._interval, batch.device)

    def _step(self, completions: Sequence[Completion]) -> None:
        """Take one step with drafts, or those up to the next look without, and give each completion its tokens."""
        assert self._eager is not None
        entries = self._drafter.draft(completions) if self._drafter else list(map(Entry, completions))
        has_drafts = any(entry.draft for entry in entries)
        steps = 1 if has_drafts else min([self._interval, *(completion.tokens_left for completion in completions)])
        drawn = self._take_steps(self._eager, entries, steps)
        rows = iter(drawn.tolist())
        gains = [_accepted([next(rows) for _ in range(1 + len(draft))], draft) for _, draft in entries]
        for completion, gained in zip(completions, gains, strict=True):
            completion.cached += len(gained)
            count = completion.add(gained, self._batch.settings.eos_token_id)
            check_chosen(completion.tokens[-count:])
            if (step := self._batch.weights_step) is not None:
                completion.drawn_at += [step] * count
            self._counts.tokens += count
            self._counts.completion_steps += 1 if has_drafts else count
        for completion in completions:
            if completion.episode is None:
                completion.is_over = not completion.is_writing
            elif self._turns.end_if_due(completion):
                self._cache.pause(completion)
            if completion.is_over:
                self._finish(completion)

    def _finish(self, completion: Completion) -> None:
        self._scheduler.finish(completion)
        if self._drafter is not None:
            self._drafter.finish(completion)
        if completion in self._due:
            self._due.remove(completion)
            self._batch.on_end(completion)

    def _on_any_rank(self, *conditions: bool) -> Sequence[bool]:
        if not self._batch.in_lockstep:
            return conditions
        counts = torch.tensor(conditions, dtype=torch.long, device=self._batch.device)
        torch.distributed.all_reduce(counts)
        return counts.bool().tolist()


def _accepted(rows: Sequence[list[list[float]]], draft: Sequence[int]) -> list[list[float]]:
    """What a completion's rows drew, through the first token that differs from its draft.

    Each row drew with its own position's key, so these are the tokens that steps without a draft would have drawn.
    """
    gained = list(rows[0])
    for drafted, following in zip(draft, rows[1:], strict=True):
        if gained[-1][0] != drafted:
            break
        gained += following
    return gained

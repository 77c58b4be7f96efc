"""Decoding every group of a batch together, from one prefill for each prompt, by steps that are eager or replayed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.completions import Completions
from open_r1.sampling.decoder_cache import DecoderCache, DecoderSteps
from open_r1.sampling.layers import quick_layers, rotating_by_matrix
from open_r1.sampling.recording import Recorder, Step
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.weights import DecodingCopy
from open_r1.sharing.head import finish_logits
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.packing import attending
from open_r1.sharing.prefill import Prefill

# Finding out which completions have ended makes the host wait for a GPU.
_TOKENS_BETWEEN_LOOKS = {"cpu": 1, "accelerator": 8}
# Recording costs about as much as a few steps, so it must save at least this many completions for this many tokens.
# A GPU takes no longer for 16 than for one.
_MIN_SHED_COMPLETIONS = {"cpu": 4, "cuda": 16}
_MIN_TOKENS_LEFT = 16


def start_decoding(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    prefills: Sequence[Prefill],
    draws: Tensor,
    settings: SamplingSettings,
    with_entropies: bool = False,
    for_tensor_cores: bool = False,
    make_completions: Callable[..., Completions] = Completions,
) -> tuple[Completions, DecoderCache]:
    """Draw each completion's first token, which the prefill predicts, and build the cache of their prompts."""
    group_size, vocabulary = draws.size(1) // len(prompts), model.config.get_text_config().vocab_size
    positions = torch.cat([prefill.last_position for prefill in prefills], dim=-1)
    completions = make_completions(prompts, positions, draws, settings, vocabulary, with_entropies)
    hidden = torch.stack([prefill.last_state for prefill in prefills])
    completions.draw(_logits(model, hidden).repeat_interleave(group_size, dim=0))
    stack, layers = LayerStack.of(model.config), [prefill.layers for prefill in prefills]
    return completions, DecoderCache(stack, layers, group_size, settings.max_new_tokens, for_tensor_cores)


def _step(model: PreTrainedModel | DecodingCopy, layers: DecoderSteps, completions: Completions) -> Tensor:
    """Draw the next tokens, and give their logits. To the model, the newest tokens are one sequence."""
    layers.advance()
    with attending(model, layers.attend, completions.positions()) as arguments:
        output = model.get_decoder()(input_ids=completions.newest.unsqueeze(0), **arguments)
    completions.draw(logits := _logits(model, output.last_hidden_state[0]))
    layers.commit()
    return logits


def _fixed_steps(model: PreTrainedModel | DecodingCopy, cache: DecoderCache, completions: Completions) -> DecoderSteps:
    heads = model.config.get_text_config().num_attention_heads
    return cache.fixed_steps(completions.lengths, completions.is_running, heads)


def _logits(model: PreTrainedModel | DecodingCopy, hidden: Tensor) -> Tensor:
    return finish_logits(model.get_output_embeddings()(hidden).float(), model.config.get_text_config())


class EagerSteps:
    """Runs the model's own layers from Python for every token. The plain twin of `RecordedSteps`."""

    def __init__(self, model: PreTrainedModel, completions: Completions, cache: DecoderCache) -> None:
        self._model, self._completions, self._cache = model, completions, cache

    def step(self) -> Tensor:
        return _step(self._model, self._cache.eager_steps(), self._completions)

    def shed(self, unfinished: Sequence[int], tokens_left: int) -> None:
        if len(unfinished) < len(self._completions):
            self._cache.keep(unfinished)
            self._completions.keep(unfinished)


class RecordedSteps:
    """Records a step for each bucket, and replays it. A bucket ends when the batch halves or the cache doubles."""

    def __init__(self, copy: DecodingCopy, record: Recorder, completions: Completions, cache: DecoderCache) -> None:
        self._copy, self._record, self._completions, self._cache = copy, record, completions, cache
        self._device = completions.lengths.device.type
        self._replay: Step | None = None

    def step(self) -> Tensor:
        return self._step_in_bucket(self._cache.make_room())

    def _step_in_bucket(self, has_moved: bool) -> Tensor:
        if self._replay is not None and not has_moved:
            return self._replay()
        self._replay = None  # frees the last bucket's memory for this one
        self._static = _fixed_steps(self._copy, self._cache, self._completions)  # a graph keeps no tensor alive
        with torch.autocast(self._device, enabled=False):
            logits, self._replay = self._record(self._static_step)
        return logits

    def shed(self, unfinished: Sequence[int], tokens_left: int) -> None:
        finished = len(self._completions) - len(unfinished)
        if finished >= max(len(unfinished), _MIN_SHED_COMPLETIONS[self._device]) and tokens_left >= _MIN_TOKENS_LEFT:
            self._cache.keep(unfinished)
            self._completions.keep(unfinished)
            self._replay = None

    def _static_step(self) -> Tensor:
        with rotating_by_matrix(self._copy.get_decoder()):
            return _step(self._copy, self._static, self._completions)


class RecordedTurnSteps(RecordedSteps):
    """Recorded steps for completions of different lengths. The caller reserves room, and calls `refresh`."""

    def step(self) -> Tensor:
        return self._step_in_bucket(has_moved=False)

    def refresh(self, has_moved: bool) -> None:
        if has_moved:
            self._replay = None
        elif self._replay is not None:
            self._static.follow_lengths()


class EagerTurnSteps(EagerSteps):
    """Eager steps for completions of different lengths. The plain twin of `RecordedTurnSteps`."""

    _static: DecoderSteps | None = None

    def step(self) -> Tensor:
        self._static = self._static or _fixed_steps(self._model, self._cache, self._completions)
        return _step(self._model, self._static, self._completions)

    def shed(self, unfinished: Sequence[int], tokens_left: int) -> None:
        if len(unfinished) < len(self._completions):
            super().shed(unfinished, tokens_left)
            self._static = None

    def refresh(self, has_moved: bool) -> None:
        self._static = None


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    prefills: Sequence[Prefill],
    draws: Tensor,
    settings: SamplingSettings,
    in_lockstep: bool = False,
    with_entropies: bool = False,
    recorded: Callable[[Completions, DecoderCache], RecordedSteps] | None = None,
    eager_steps: int = 0,
) -> list[Group]:
    """Sample a token for each of `draws`, which is (tokens, completions), until every completion has ended.

    Steps are eager, unless `recorded` takes over after the first `eager_steps`.
    """
    device = prefills[0].last_state.device
    for_tensor_cores = recorded is not None and not eager_steps and device.type == "cuda"
    completions, cache = start_decoding(model, prompts, prefills, draws, settings, with_entropies, for_tensor_cores)
    steps: EagerSteps | RecordedSteps = EagerSteps(model, completions, cache)
    interval, drawn = tokens_between_looks(device), 1
    with nullcontext() if in_lockstep else quick_layers(model):
        while tokens_left := settings.max_new_tokens - drawn:
            if (drawn - 1) % interval == 0:
                unfinished = completions.unfinished()
                if not _on_any_rank(len(unfinished), in_lockstep, device):
                    break
                steps.shed(unfinished or [0], tokens_left)  # the other ranks need this one to call its layers
            if recorded is not None and drawn - 1 == eager_steps:
                steps = recorded(completions, cache)
            steps.step()
            drawn += 1
    return completions.groups(drawn)


def tokens_between_looks(device: torch.device) -> int:
    return _TOKENS_BETWEEN_LOOKS["cpu" if device.type == "cpu" else "accelerator"]


def _on_any_rank(count: int, in_lockstep: bool, device: torch.device) -> bool:
    if not in_lockstep:
        return count > 0
    total = torch.tensor(count, device=device)
    torch.distributed.all_reduce(total)
    return bool(total)

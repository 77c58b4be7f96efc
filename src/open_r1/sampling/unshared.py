"""Sampling through transformers' `generate`: the plain twin of the shared sampler, and the way for any model."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.drawing import Race, check_chosen, key_at, own_randomness, policy_log_probs
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.unshared import padded_batch

COMPLETIONS_AT_ONCE = 64  # or one group. Each takes its own images through the tower


def sample_unshared(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    keys: Sequence[Sequence[int]],
    settings: SamplingSettings,
    in_lockstep: bool,
) -> list[Group]:
    """`keys` has those of each prompt's completions."""
    # With options of its own, `generate` does its own drawing too: they may need it to.
    count, draws_itself = len(keys[0]), settings.do_sample and bool(settings.generate_options)
    alike: dict[Hashable, list[int]] = {}
    for index, prompt in enumerate(prompts):
        # Ranks in lockstep must make the same number of calls, whatever their prompts look like.
        alike.setdefault(index if in_lockstep else (_layout(prompt), settings.room_after(prompt)), []).append(index)
    size = max(COMPLETIONS_AT_ONCE // count, 1)
    batches = [indexes[start : start + size] for indexes in alike.values() for start in range(0, len(indexes), size)]

    groups = {}
    draws_here = settings.do_sample and not draws_itself
    for_generate = replace(settings, do_sample=settings.do_sample and not draws_here)
    checkpoint_config = model.generation_config
    try:
        for indexes in batches:
            # `generate` fills every unset option from the model's own config, such as Qwen2-VL's top_k of 1.
            model.generation_config = for_generate.within(settings.room_after(prompts[indexes[0]])).generation_config()
            batch = padded_batch(model, [prompts[index] for index in indexes for _ in range(count)])
            device, width = batch["input_ids"].device, batch["input_ids"].size(1)
            if draws_here:
                own_keys = [key for index in indexes for key in keys[index]]
                batch["logits_processor"] = _drawing(settings, own_keys, width, device)
            with own_randomness(device, keys[indexes[0]][0]) if draws_itself else nullcontext():
                sampled, log_probs = _generate(model, batch | {"synced_gpus": in_lockstep}, settings)
            for number, index in enumerate(indexes):
                own = slice(number * count, (number + 1) * count)
                completions = [settings.through_end_token(ids) for ids in sampled[own]]
                scores = [values[: len(ids)] for values, ids in zip(log_probs[own], completions, strict=False)]
                groups[index] = Group(prompts[index], completions, scores or None)
    finally:
        model.generation_config = checkpoint_config
    return [groups[index] for index in range(len(prompts))]


def _generate(
    model: PreTrainedModel, arguments: dict[str, Any], settings: SamplingSettings
) -> tuple[list[list[int]], list[list[float]]]:
    """Return the new tokens and their log-probs. Beam search and drafts give no log-probs: their steps differ."""
    width = arguments["input_ids"].size(1)
    if model.generation_config.get_generation_mode() not in ("greedy_search", "sample"):
        return model.generate(**arguments)[:, width:].tolist(), []
    keeper = _LogProbKeeper(settings)
    with model.register_forward_hook(keeper.see_output):
        sampled = model.generate(**arguments, stopping_criteria=StoppingCriteriaList([keeper]))
    return sampled[:, width:].tolist(), torch.cat(keeper.by_step, dim=1).tolist()


class _LogProbKeeper(StoppingCriteria):
    """Keeps each new token's log-prob, and stops nothing. `output_logits` would keep every step's whole vocabulary."""

    def __init__(self, settings: SamplingSettings) -> None:
        self._settings = settings
        self.by_step: list[Tensor] = []

    def see_output(self, model: PreTrainedModel, inputs: Any, output: Any) -> None:
        self._newest = policy_log_probs(output.logits[:, -1].float(), self._settings)

    def __call__(self, tokens: Tensor, scores: Any, **unused: Any) -> Tensor:
        self.by_step.append(self._newest.gather(1, tokens[:, -1:]))
        return tokens.new_zeros(len(tokens), dtype=torch.bool)


def _drawing(settings: SamplingSettings, keys: Sequence[int], width: int, device: torch.device) -> LogitsProcessorList:
    """Processors that draw a token after `generate`'s own, and leave its greedy choice only that token."""

    def draw(tokens: Tensor, logits: Tensor) -> Tensor:
        at_position = torch.tensor([key_at(key, tokens.size(1) - width) for key in keys], device=device)
        chosen = Race(logits.size(1), device).choose(logits, at_position)
        check_chosen(chosen.tolist())
        return torch.full_like(logits, -torch.inf).scatter(1, chosen.unsqueeze(1), 0.0)

    filters = replace(settings, repetition_penalty=1.0, suppress_tokens=()).logits_processors(device)
    return LogitsProcessorList([*filters, draw])


def _layout(prompt: Prompt) -> Hashable:
    """A prompt's input names and image shapes. Prompts with the same layout can stack into one batch."""
    image_shapes = tuple((name, tuple(getattr(value, "shape", ())[1:])) for name, value in prompt.image_inputs.items())
    return tuple(prompt.token_inputs), image_shapes

"""Sampling through transformers' `generate`: the plain twin of the shared sampler, and the way for any model."""

from collections.abc import Hashable, Sequence

import torch
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.settings import SamplingSettings, Seeds
from open_r1.sharing.unshared import padded_batch


def sample_unshared(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    count: int,
    settings: SamplingSettings,
    in_lockstep: bool,
    seeds: Seeds = None,
) -> list[Group]:
    batches: dict[Hashable, list[int]] = {}
    for index, prompt in enumerate(prompts):
        # Ranks in lockstep must make the same number of calls, whatever their prompts look like.
        batches.setdefault(index if in_lockstep or seeds else _layout(prompt), []).append(index)

    groups = {}
    # `generate` fills every unset option from the model's own config, such as Qwen2-VL's top_k of 1.
    checkpoint_config, model.generation_config = model.generation_config, settings.generation_config()
    try:
        for indexes in batches.values():
            batch = padded_batch(model, [prompts[index] for index in indexes for _ in range(count)])
            device = batch["input_ids"].device
            with torch.random.fork_rng([] if device.type == "cpu" else [device], enabled=bool(seeds)):
                if seeds:
                    torch.manual_seed(seeds[indexes[0]])
                sampled = model.generate(**batch, synced_gpus=in_lockstep)[:, batch["input_ids"].size(1) :]
            for index, rows in zip(indexes, sampled.split(count), strict=True):
                groups[index] = Group(prompts[index], [settings.through_end_token(row) for row in rows.tolist()])
    finally:
        model.generation_config = checkpoint_config
    return [groups[index] for index in range(len(prompts))]


def _layout(prompt: Prompt) -> Hashable:
    """Prompts with the same layout can stack into one batch."""
    image_shapes = tuple((name, tuple(getattr(value, "shape", ())[1:])) for name, value in prompt.image_inputs.items())
    return tuple(prompt.token_inputs), image_shapes

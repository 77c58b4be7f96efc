"""Sampling with one prefill for each prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.cache import GroupCache
from open_r1.rollout.settings import SamplingSettings, Seeds
from open_r1.sharing.attention import hidden_states
from open_r1.sharing.head import finish_logits
from open_r1.sharing.packing import pack
from open_r1.sharing.path import SharedPath


def sample_shared(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    count: int,
    settings: SamplingSettings,
    path: SharedPath,
    in_lockstep: bool,
    seeds: Seeds = None,
) -> list[Group]:
    cache = GroupCache([len(prompt) for prompt in prompts], count)
    hidden, positions = _prefill(model, prompts, path, cache)
    hidden = hidden.expand(-1, count, -1)  # (prompts, count, width)
    positions = positions.expand(*positions.shape[:-1], count)

    device, config = hidden.device, model.config.get_text_config()
    processors = settings.logits_processors(device)
    end_tokens = torch.tensor(settings.eos_token_id, device=device)
    tokens = _prompt_tokens(prompts, count).to(device)  # (prompts * count, tokens so far)
    prompt_width = tokens.size(1)
    finished = torch.zeros(len(tokens), dtype=torch.bool, device=device)
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds or ()]
    for step in range(settings.max_new_tokens):
        logits = finish_logits(model.get_output_embeddings()(hidden).flatten(0, 1).float(), config)
        if step < settings.min_new_tokens:
            logits[:, end_tokens] = -torch.inf
        logits = processors(tokens, logits)
        chosen = (
            _draw(logits.softmax(dim=-1), generators) if settings.do_sample else logits.argmax(dim=-1, keepdim=True)
        )
        tokens = torch.cat([tokens, chosen], dim=1)
        finished |= torch.isin(chosen[:, 0], end_tokens)
        if step + 1 == settings.max_new_tokens or _all_finished(finished, in_lockstep):
            break
        # To the model, a group's newest tokens are one row of `count` tokens at the same position.
        cache.advance()
        positions = positions + 1
        hidden = hidden_states(model, cache.attend, input_ids=chosen.view(-1, count), position_ids=positions)

    sampled = tokens[:, prompt_width:].unflatten(0, (len(prompts), count)).tolist()
    return [
        Group(prompt, [settings.through_end_token(row) for row in rows])
        for prompt, rows in zip(prompts, sampled, strict=True)
    ]


def _draw(probabilities: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    if not generators:
        return probabilities.multinomial(1)
    groups = probabilities.chunk(len(generators))
    return torch.cat([group.multinomial(1, generator=own) for group, own in zip(groups, generators, strict=True)])


def _prefill(
    model: PreTrainedModel, prompts: Sequence[Prompt], path: SharedPath, cache: GroupCache
) -> tuple[Tensor, Tensor]:
    """Fill the cache. Returns each prompt's last state, (prompts, 1, width), and position, (..., prompts, 1)."""
    # With one completion of one token, a packed group is exactly its prompt.
    row = pack(model, path.family, path.with_filler([Group(prompt, [[0]]) for prompt in prompts]))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        cache.store_prompts(layer, key, value)
        return path.kernel(row.plan, query, key, value, *options)

    last = row.branch_index[: len(prompts)]
    hidden = hidden_states(model, attend, **row.inputs)
    return hidden[0, last].unsqueeze(1), row.inputs["position_ids"][..., last].transpose(-1, -2)


def _prompt_tokens(prompts: Sequence[Prompt], count: int) -> Tensor:
    """What the repetition penalty looks at. Rows are padded with a token that they already hold."""
    width = max(map(len, prompts))
    rows = [pad(prompt.token_ids, (width - len(prompt), 0), value=int(prompt.token_ids[-1])) for prompt in prompts]
    return torch.stack(rows).repeat_interleave(count, dim=0)


def _all_finished(finished: Tensor, in_lockstep: bool) -> bool:
    unfinished = (~finished).sum()
    if in_lockstep:
        torch.distributed.all_reduce(unfinished)
    return not unfinished

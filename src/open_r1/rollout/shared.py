"""Decoding every group of a batch together, from one prefill for each prompt."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.cache import GroupCache
from open_r1.rollout.drawing import check_chosen, choose
from open_r1.rollout.layers import quick_layers
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.attention import run_decoder
from open_r1.sharing.head import entropy, finish_logits
from open_r1.sharing.prefill import Prefill

# Finding out which completions have ended makes the host wait for a GPU.
_TOKENS_BETWEEN_LOOKS = {"cpu": 1, "accelerator": 8}
_TOKENS_BEFORE_SPEEDING_UP = 4  # one-word answers would not pay for setting it up


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    prefills: Sequence[Prefill],
    draws: Tensor,
    settings: SamplingSettings,
    in_lockstep: bool = False,
    with_entropies: bool = False,
) -> list[Group]:
    """`draws` is (tokens, completions). To the model, the newest tokens of all unfinished completions are one row."""
    most_tokens, count = settings.max_new_tokens, draws.size(1) // len(prompts)
    cache = GroupCache([own.layers for own in prefills], count, most_tokens)
    hidden = torch.stack([own.last_state for own in prefills]).repeat_interleave(count, dim=0)
    positions = torch.cat([own.last_position for own in prefills], dim=-1).repeat_interleave(count, dim=-1)

    device, config, head = hidden.device, model.config.get_text_config(), model.get_output_embeddings()
    chooser = _Chooser(prompts, settings, draws.to(device), config.vocab_size)
    entropies = torch.zeros(chooser.tokens.shape if with_entropies else 0, device=device)
    live, ended = torch.arange(len(hidden), device=device), torch.zeros(len(hidden), dtype=torch.bool, device=device)
    interval = _TOKENS_BETWEEN_LOOKS["cpu" if device.type == "cpu" else "accelerator"]
    with ExitStack() as speed_ups:
        for step in range(most_tokens):
            if step == _TOKENS_BEFORE_SPEEDING_UP and not in_lockstep:
                speed_ups.enter_context(quick_layers(model, len(live)))
            logits = finish_logits(head(hidden).float(), config)
            if with_entropies:
                entropies[live, step] = entropy((logits / settings.temperature).log_softmax(dim=-1))
            chosen = chooser.choose(logits, step, live)
            if step + 1 == most_tokens:
                break
            ended |= (chosen.unsqueeze(1) == chooser.end_tokens).any(dim=1)
            if step % interval == 0:
                going_on = [row for row, has_ended in enumerate(ended.tolist()) if not has_ended]
                if not _on_any_rank(len(going_on), in_lockstep, device):
                    break
                going_on = going_on or [0]  # the other ranks need this one to call its layers
                if len(going_on) < len(live):
                    cache.keep(going_on)
                    live, ended, chosen = live[going_on], ended[going_on], chosen[going_on]
                    positions = positions[..., going_on]
            cache.advance()
            positions = positions + 1
            output = run_decoder(model, cache.attend, positions, input_ids=chosen.unsqueeze(0))
            hidden = output.last_hidden_state[0]

    check_chosen(chooser.tokens)
    completions = [settings.through_end_token(row) for row in chooser.tokens[:, : step + 1].tolist()]
    measured = [row[: len(own)] for row, own in zip(entropies[..., : step + 1].tolist(), completions, strict=False)]
    parts = [slice(start, start + count) for start in range(0, len(completions), count)]
    return [Group(p, completions[own], entropies=measured[own] or None) for p, own in zip(prompts, parts, strict=True)]


class _Chooser:
    """Applies the sampling settings, and keeps the tokens."""

    def __init__(self, prompts: Sequence[Prompt], settings: SamplingSettings, draws: Tensor, vocabulary: int) -> None:
        device, count = draws.device, draws.size(1) // len(prompts)
        self.end_tokens, self._suppressed = (
            torch.tensor([token for token in tokens if token < vocabulary], dtype=torch.long, device=device)
            for tokens in (settings.eos_token_id, settings.suppress_tokens)
        )
        self.tokens = torch.zeros(draws.shape[::-1], dtype=torch.long, device=device)
        self._settings = settings
        self._draws = draws
        self._processors = replace(settings, suppress_tokens=()).logits_processors(device)
        self._prompts = None if settings.repetition_penalty == 1 else _prompt_tokens(prompts, count).to(device)

    def choose(self, logits: Tensor, step: int, live: Tensor) -> Tensor:
        logits.index_fill_(1, self._suppressed, -torch.inf)
        if step < self._settings.min_new_tokens:
            logits.index_fill_(1, self.end_tokens, -torch.inf)
        seen = None if self._prompts is None else torch.cat([self._prompts, self.tokens[:, :step].relu()], dim=1)[live]
        for processor in self._processors:  # the list's own call inspects each one's signature, for every token
            logits = processor(seen, logits)
        chosen = choose(logits, self._draws[step, live]) if self._settings.do_sample else logits.argmax(dim=-1)
        self.tokens[live, step] = chosen
        return chosen.relu()  # a failed draw is reported at the end, which spares a wait for the device


def _prompt_tokens(prompts: Sequence[Prompt], count: int) -> Tensor:
    """What the repetition penalty looks at. Rows are padded with a token that they already hold."""
    width = max(map(len, prompts))
    rows = [pad(prompt.token_ids, (width - len(prompt), 0), value=int(prompt.token_ids[-1])) for prompt in prompts]
    return torch.stack(rows).repeat_interleave(count, dim=0)


def _on_any_rank(count: int, in_lockstep: bool, device: torch.device) -> bool:
    if not in_lockstep:
        return count > 0
    total = torch.tensor(count, device=device)
    torch.distributed.all_reduce(total)
    return bool(total)

"""A key-value cache that holds each prompt once, however many completions continue it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

_STEPS_PER_GROWTH = 64


class GroupCache:
    """One run of slots for each prompt: its own tokens, then one slot for each completion at each step.

        prompt, padded | a0 b0 c0 | a1 b1 c1 | ...

    A group's queries attend to that run together, so the prompt's keys are stored and read once. A mask hides
    the padding and the other completions.
    """

    def __init__(self, prompt_lengths: Sequence[int], group_size: int) -> None:
        self._prompt_lengths = list(prompt_lengths)
        self._group_size = group_size
        self._used = max(prompt_lengths)
        self._keys: dict[int, Tensor] = {}  # by layer: (prompts, key heads, slots, head size)
        self._values: dict[int, Tensor] = {}
        self._mask: Tensor | None = None  # (prompts, 1, queries for each key head, slots)

    def store_prompts(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Keep a layer's keys and values from a row that starts with the prompts, one after another."""
        for store, row in ((self._keys, key), (self._values, value)):
            by_token = row[0, :, : sum(self._prompt_lengths)].transpose(0, 1)
            store[layer] = pad_sequence(list(by_token.split(self._prompt_lengths)), batch_first=True).transpose(1, 2)

    def advance(self) -> None:
        """Make room for one more token of every completion."""
        self._used += self._group_size
        if self._used > self._keys[0].size(2):
            for store in (self._keys, self._values):
                for layer in store:
                    store[layer] = pad(store[layer], (0, 0, 0, _STEPS_PER_GROWTH * self._group_size)).contiguous()
            self._mask = None

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """Add the newest tokens and attend. Inputs are (prompts, heads, group size, head size)."""
        keys, values = self._keys[layer][:, :, : self._used], self._values[layer][:, :, : self._used]
        keys[:, :, -self._group_size :] = key
        values[:, :, -self._group_size :] = value
        # Query heads that share a key head stack into one block, so that keys are never repeated.
        stacked = query.reshape(*key.shape[:2], -1, query.size(-1))
        if self._mask is None:
            self._mask = self._build_mask(stacked)
        mask = self._mask[..., : self._used]
        output = scaled_dot_product_attention(stacked, keys, values, mask, dropout_p=dropout, scale=scale)
        return output.reshape(query.shape).transpose(1, 2)

    def _build_mask(self, queries: Tensor) -> Tensor:
        device, first_slot = queries.device, max(self._prompt_lengths)
        slots = torch.arange(self._keys[0].size(2), device=device)
        member = torch.arange(queries.size(2), device=device).unsqueeze(1) % self._group_size
        is_own = (slots >= first_slot) & ((slots - first_slot) % self._group_size == member)
        is_prompt = slots < torch.tensor(self._prompt_lengths, device=device).view(-1, 1, 1, 1)
        return torch.where(is_prompt | is_own, 0.0, -torch.inf).to(queries.dtype)

"""A key-value cache that holds each prompt once, however many completions continue it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from open_r1.sharing.transfers import without_autocast

# Few completions run to a generous limit, so room beyond this many tokens is taken only when they get there.
FIRST_CAPACITY = 256
_SHRINK_AT = 0.7  # of the slots: often enough to skip most idle work, seldom enough for the copying not to show
_TENSOR_CORE_MULTIPLE = 8  # of a matrix's sides, without which cuBLAS takes a slower kernel


class _Views(NamedTuple):
    """Views of one layer's cache, at one step. Keys are transposed."""

    keys: Tensor
    values: Tensor
    newest_keys: Tensor
    newest_values: Tensor
    prompt_keys: Tensor
    prompt_values: Tensor


class _Queries:
    """A buffer for a step's queries. Heads that share a key head stack into one block, so keys are never repeated."""

    def __init__(self, key_rows: Tensor, keys: Tensor, stacked: int) -> None:
        grid, head_size = keys.shape[1:4], keys.size(5)
        self.by_slot = keys.new_zeros(grid.numel(), stacked, head_size)
        self.by_group = self.by_slot.view(grid[0] * grid[1], -1, head_size)
        self.flat = self.by_slot.view(-1, head_size)
        self.zero = self.flat.new_zeros(())
        within = torch.arange(stacked, device=key_rows.device).unsqueeze(1)
        self.rows = (key_rows.unsqueeze(2) * stacked + within).flatten(1, 2)  # (1, heads, completions)
        self.output_rows = self.rows.mT.contiguous()


class GroupCache:
    """The KV cache of a batch of groups. Each unfinished completion has a slot in a grid of (prompts, members).

    All of a group's queries meet its prompt's keys in one product, and each meets its own keys in another. Keys
    and scores are fp32, as a fused kernel's scores are: Qwen's are too large for 16 bits.
    """

    can_go_back = True

    def __init__(
        self,
        prompts: Sequence[Sequence[Tensor]],
        group_size: int,
        max_tokens: int,
        for_tensor_cores: bool = False,
        window: int | None = None,
    ) -> None:
        """`prompts` has, for each prompt and layer, its keys and values as (2, key heads, tokens, head size).

        `for_tensor_cores` leaves keys in their own dtype, and pads lengths. Only a `StaticCache` can attend to those.
        Under a sliding `window`, the prompts' last tokens are enough. A completion's own are all kept.
        """
        first, lengths = prompts[0][0], [layers[0].size(2) for layers in prompts]
        outer, head_size = (len(prompts[0]), len(prompts), first.size(1)), first.size(3)
        multiple, key_dtype = (_TENSOR_CORE_MULTIPLE, first.dtype) if for_tensor_cores else (1, torch.float32)
        longest, self._max_tokens = (size + -size % multiple for size in (max(lengths), max_tokens))
        self._length, self._window, self._prompt_lengths = 0, window, lengths
        self._queries: _Queries | None = None
        # (layers, prompts, key heads, tokens, head size)
        self._prompt_keys = first.new_zeros((*outer, longest, head_size), dtype=key_dtype)
        self._prompt_values = torch.zeros_like(self._prompt_keys, dtype=first.dtype)
        for prompt, layers in enumerate(prompts):
            keys, values = torch.stack(list(layers), dim=1)
            self._prompt_keys[:, prompt, :, : lengths[prompt]] = keys
            self._prompt_values[:, prompt, :, : lengths[prompt]] = values
        # (prompts × key heads, 1, tokens), counted from the completion's first token, and so below 0 unless they pad
        offsets = torch.arange(longest) - torch.tensor(lengths).view(-1, 1, 1)
        self._prompt_offsets = offsets.repeat_interleave(first.size(1), dim=0).to(first.device)
        self._mask = torch.where(self._prompt_offsets < 0, 0.0, -torch.inf)
        # (layers, prompts, key heads, members, tokens, head size)
        shape = (*outer, group_size, min(self._max_tokens, FIRST_CAPACITY), head_size)
        self._keys, self._values = first.new_zeros(shape, dtype=key_dtype), first.new_zeros(shape)
        self._assign_slots(list(itertools.product(range(len(prompts)), range(group_size))))

    def make_room(self) -> bool:
        """Make room for one more token of every completion, and say whether that moved the cache."""
        self._length += 1
        return self.reserve(self._length)

    def reserve(self, tokens: int) -> bool:
        """Make room for so many tokens of every completion, and say whether that moved the cache."""
        before = self._keys.size(4)
        while (capacity := self._keys.size(4)) < min(tokens, self._max_tokens):
            growth = (0, 0, 0, min(capacity, self._max_tokens - capacity))
            self._keys, self._values = pad(self._keys, growth), pad(self._values, growth)
        return capacity > before

    def past(self, layer: int, index: int, length: int) -> Tensor:
        """The keys and values of a completion's prompt and of `length` of its own tokens."""
        prompt, member = self._slots[index]
        parts = [
            (of_prompts[layer, prompt, :, : self._prompt_lengths[prompt]], own[layer, prompt, :, member, :length])
            for of_prompts, own in ((self._prompt_keys, self._keys), (self._prompt_values, self._values))
        ]
        return torch.stack([torch.cat(pair, dim=1).to(self._values.dtype) for pair in parts])

    def extend(self, layer: int, index: int, length: int, state: Tensor) -> None:
        """Write keys and values that end at `length` tokens."""
        prompt, member = self._slots[index]
        span = layer, prompt, slice(None), member, slice(length - state.size(2), length)
        self._keys[span], self._values[span] = state

    def eager_steps(self) -> "GroupCache":
        return self

    def fixed_steps(self, lengths: Tensor, is_running: Tensor, heads: int) -> "StaticCache":
        return StaticCache(self, lengths, heads)

    def commit(self) -> None:
        """Nothing is left to do: writing a token's keys twice is harmless."""

    def advance(self) -> None:
        """Prepare `attend` for the next token."""
        self.make_room()
        oldest, self._visible = 0, self._mask
        if self._window is not None:
            oldest = self._length - self._window
            self._visible = self._mask.masked_fill(self._prompt_offsets < oldest, -torch.inf)
        recent = slice(max(oldest, 0), self._length)
        keys, values = (cached.flatten(1, 3)[:, :, recent] for cached in (self._keys, self._values))
        prompts = self._prompt_keys.flatten(1, 2).mT, self._prompt_values.flatten(1, 2)
        self._views = list(map(_Views, keys.mT, values, keys[:, :, -1], values[:, :, -1], *prompts))

    def keep(self, indexes: Sequence[int]) -> None:
        """Go on with these of the current completions, which are given in order."""
        slots = [self._slots[index] for index in indexes]
        members = {
            prompt: [slot[1] for slot in group] for prompt, group in itertools.groupby(slots, lambda slot: slot[0])
        }
        width = max(map(len, members.values()))
        if len(members) * width <= _SHRINK_AT * self._keys.size(1) * self._keys.size(3):
            self._shrink(list(members), [kept + kept[:1] * (width - len(kept)) for kept in members.values()])
            slots = [(prompt, member) for prompt, kept in enumerate(members.values()) for member in range(len(kept))]
        self._assign_slots(slots)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """Add the newest tokens and attend. Inputs are (1, heads, completions, head size).

        It runs for every layer and token, so whatever view or index can be made ahead, is.
        """
        size, views = query.size(-1), self._views[layer]
        if self._queries is None:
            self._queries = _Queries(self._key_rows, self._keys, query.size(1) // key.size(1))
        queries, scale = self._queries, scale or size**-0.5
        views.newest_keys[self._key_rows] = key.float()
        views.newest_values[self._key_rows] = value
        queries.flat[queries.rows] = query.float()
        with without_autocast(query.device):
            on_prompt = torch.baddbmm(self._visible, queries.by_group, views.prompt_keys, alpha=scale)
            on_suffix = torch.baddbmm(queries.zero, queries.by_slot, views.keys, alpha=scale)
            scores = torch.cat([on_prompt.view(*on_suffix.shape[:2], -1), on_suffix], dim=-1)
            weights = scores.softmax(-1).to(value.dtype)
            of_prompt, of_suffix = weights.split_with_sizes([on_prompt.size(-1), on_suffix.size(-1)], dim=-1)
            output = torch.bmm(of_suffix, views.values).view_as(queries.by_group)
            output.baddbmm_(of_prompt.view_as(on_prompt), views.prompt_values)
        return output.view(-1, size)[queries.output_rows]

    def _assign_slots(self, slots: list[tuple[int, int]]) -> None:
        (prompts, members), (_, key_heads, width) = torch.tensor(slots).unbind(1), self._keys.shape[1:4]
        self._slots = slots
        # (1, key heads, completions): indexes in the flattened grid
        rows = (prompts * key_heads + torch.arange(key_heads).view(1, -1, 1)) * width + members
        self._key_rows = rows.to(self._keys.device)
        self._queries = None

    def _shrink(self, prompts: list[int], members: list[list[int]]) -> None:
        self._prompt_keys, self._prompt_values = self._prompt_keys[:, prompts], self._prompt_values[:, prompts]
        self._prompt_offsets = self._prompt_offsets.unflatten(0, (-1, self._keys.size(2)))[prompts].flatten(0, 1)
        self._mask = torch.where(self._prompt_offsets < 0, 0.0, -torch.inf)
        self._prompt_lengths = [self._prompt_lengths[prompt] for prompt in prompts]
        grid = (torch.tensor(prompts).view(-1, 1, 1), torch.arange(self._keys.size(2)).view(-1, 1))
        index = (slice(None), *grid, torch.tensor(members).unsqueeze(1))
        self._keys, self._values = self._keys[index].contiguous(), self._values[index].contiguous()


class StaticCache:
    """A `GroupCache` as a recorded step uses it: every shape and address is fixed, and lengths are a tensor.

    Attention spans the whole capacity, under a mask. It is valid until the cache drops completions or grows.
    """

    def __init__(self, cache: GroupCache, lengths: Tensor, heads: int) -> None:
        """`lengths` counts each completion's tokens, the newest included. Its owner updates it in place."""
        self._lengths = lengths
        self._keys, self._values = cache._keys.flatten(1, 3), cache._values.flatten(1, 3)  # (layers, slots, …)
        self._prompt_keys, self._prompt_values = cache._prompt_keys.flatten(1, 2), cache._prompt_values.flatten(1, 2)
        self._queries = _Queries(cache._key_rows, cache._keys, heads // cache._keys.size(2))

        (slots, capacity), prompt_width = self._keys.shape[1:3], self._prompt_keys.size(2)
        self._key_rows = cache._key_rows
        # (slots, 1, the prompt's tokens and then the completion's)
        self._mask = pad(cache._mask.repeat_interleave(cache._keys.size(3), dim=0), (0, capacity))
        self.follow_lengths()
        if (window := cache._window) is not None:
            of_prompts = cache._prompt_offsets.repeat_interleave(cache._keys.size(3), dim=0)
            own = torch.arange(capacity, device=lengths.device).expand(slots, 1, -1)
            self._last_seen_at = torch.cat([of_prompts, own], dim=2) + window  # the greatest length that sees each
        self._has_window = window is not None
        self._scores = self._mask.new_zeros(slots, self._queries.by_slot.size(1), prompt_width + capacity)
        # Plus a length, these give the newest token's index among the flattened keys, and in the flattened mask.
        rows = cache._key_rows
        self._offsets = torch.stack([rows * capacity - 1, rows * (prompt_width + capacity) + prompt_width - 1])

    def follow_lengths(self) -> None:
        """Follow `lengths` wherever they have jumped to. `advance` only follows them by one token."""
        capacity = self._keys.size(2)
        is_unwritten = torch.arange(capacity, device=self._lengths.device) >= self._slot_lengths()
        self._mask[..., -capacity:] = torch.where(is_unwritten, -torch.inf, 0.0)

    def _slot_lengths(self) -> Tensor:
        return self._lengths.new_zeros(self._keys.size(1)).index_put_((self._key_rows,), self._lengths).view(-1, 1, 1)

    def advance(self) -> None:
        """Prepare `attend` for the next token."""
        self._newest_index, in_mask = self._offsets + self._lengths
        self._mask.view(-1).index_fill_(0, in_mask.view(-1), 0.0)
        self._visible = self._mask
        if self._has_window:
            self._visible = self._mask.masked_fill(self._last_seen_at < self._slot_lengths(), -torch.inf)

    def commit(self) -> None:
        """As `GroupCache.commit`."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
    ) -> Tensor:
        """As `GroupCache.attend`."""
        size, queries, keys, values = query.size(-1), self._queries, self._keys[layer], self._values[layer]
        keys.view(-1, size)[self._newest_index] = key.to(keys.dtype)
        values.view(-1, size)[self._newest_index] = value
        queries.flat[queries.rows] = query.to(keys.dtype)
        on_prompt, on_suffix = self._split(self._scores)
        with without_autocast(query.device):
            _multiply_into(on_prompt, queries.by_group, self._prompt_keys[layer].mT)
            _multiply_into(on_suffix, queries.by_slot, keys.mT)
            weights = torch.add(self._visible, self._scores, alpha=scale or size**-0.5).softmax(-1)
            of_prompt, of_suffix = self._split(weights.to(value.dtype))
            output = torch.bmm(of_suffix, values).view_as(queries.by_group)
            output.baddbmm_(of_prompt, self._prompt_values[layer])
        return output.view(-1, size).index_select(0, queries.output_rows.view(-1)).view(1, query.size(2), -1, size)

    def _split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the prompt's columns by group, and of the completion's by slot."""
        groups, prompt_width = self._prompt_keys.shape[1:3]
        return scores.view(groups, -1, scores.size(2))[..., :prompt_width], scores[..., prompt_width:]


def _multiply_into(scores: Tensor, queries: Tensor, keys: Tensor) -> None:
    """Write a batched product into columns of fp32 scores."""
    if keys.dtype != scores.dtype:  # only a GPU has this form, which does not round the sums to 16 bits
        torch.bmm(queries, keys, scores.dtype, out=scores)
    elif scores.is_cpu:  # which would multiply one matrix at a time for an output with gaps
        scores.copy_(torch.bmm(queries, keys))
    else:
        torch.bmm(queries, keys, out=scores)

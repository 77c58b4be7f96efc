"""A step's rows on the device: what each feeds to the model, and how its next token is drawn.

A row is a completion's newest token, or one that is drafted after it. Between two looks of the host, rows advance by
themselves. At a look they are written anew, so any completion can take any row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from open_r1.sampling.completions import Completion
from open_r1.sampling.drawing import KEY_STEP, Race, key_at, policy_log_probs
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.head import entropy
from open_r1.sharing.transfers import index_on, to_device

# The lines of the table. Each axis of the positions follows them, and a last line says which rows are not padding.
_NEWEST, _INDEX, _KEY, _WRITTEN, _STEP, _POSITIONS = range(6)


class Entry(NamedTuple):
    completion: Completion
    draft: Sequence[int] = ()


def table_of(entries: Sequence[Entry], rows: int, axes: int) -> Tensor:
    """The entries as (lines, rows), on the host."""
    columns = []
    for completion, draft in entries:
        before, origin = completion.prefix.length, completion.origin or ()
        key = key_at(completion.key, completion.unseen)
        for n, token in enumerate((completion.newest, *draft), len(completion.tokens)):
            positions = [start + n for start in origin]
            columns.append([token, before + n, key_at(key, n), n - completion.turn_start, 0, *positions, 1])
    return torch.tensor(columns + [[0] * (_POSITIONS + axes + 1)] * (rows - len(columns))).T.contiguous()


class Rules:
    """The sampling settings as tensors, for all of a batch's steps."""

    def __init__(
        self, settings: SamplingSettings, vocabulary: int, rows: int, with_entropies: bool, device: torch.device
    ) -> None:
        self.settings, self.with_entropies, self._vocabulary = settings, with_entropies, vocabulary
        self._filters = replace(settings, suppress_tokens=(), repetition_penalty=1.0).logits_processors(device)
        self._race = Race(vocabulary, device)
        self._ends, self._suppressed = (
            index_on(device, [token for token in tokens if token < vocabulary])
            for tokens in (settings.eos_token_id, settings.suppress_tokens)
        )
        self._has_seen = None  # (rows, vocabulary): the tokens that the repetition penalty applies to
        if settings.repetition_penalty != 1:
            self._has_seen = torch.zeros(rows, vocabulary, dtype=torch.bool, device=device)

    def follow(self, entries: Sequence[Entry]) -> None:
        """Note what each row has seen."""
        if self._has_seen is None:
            return
        seen = [
            torch.cat([one.prefix.prompt.token_ids, torch.tensor([*one.tokens, *draft[:count]], dtype=torch.long)])
            for one, draft in entries
            for count in range(len(draft) + 1)
        ]
        flat = [tokens[tokens < self._vocabulary] + row * self._vocabulary for row, tokens in enumerate(seen)]
        if flat:
            self._has_seen.zero_().view(-1).index_fill_(0, to_device(torch.cat(flat), self._has_seen.device), True)

    def choose(self, logits: Tensor, table: Tensor) -> Tensor:
        """Draw each row's token, in the order of `generate`'s processors. `logits` are changed."""
        settings = self.settings
        if self._has_seen is not None:
            has_seen, penalty = self._has_seen[: len(logits)], settings.repetition_penalty
            has_seen.scatter_(1, table[_NEWEST].unsqueeze(1), True)
            logits = logits.where(~has_seen, torch.where(logits < 0, logits * penalty, logits / penalty))
        if len(self._suppressed):
            logits.index_fill_(1, self._suppressed, -torch.inf)
        if settings.min_new_tokens:
            is_early = (table[_WRITTEN] < settings.min_new_tokens).unsqueeze(1)
            logits.index_copy_(1, self._ends, logits.index_select(1, self._ends).masked_fill_(is_early, -torch.inf))
        for processor in self._filters:  # the list's own call inspects each one's signature, for every token
            logits = processor(None, logits)
        return self._race.choose(logits, table[_KEY]) if settings.do_sample else logits.argmax(dim=-1)


class Rows:
    """A table on the device, and what has been drawn since it was written. `draw` can be recorded."""

    def __init__(self, table: Tensor, position_shape: Sequence[int], rules: Rules, most_steps: int) -> None:
        """`position_shape` is that of `position_ids` for a batch of one, without its tokens."""
        self.table, self._rules, device = table, rules, table.device
        self.newest, self.indexes = table[_NEWEST], table[_INDEX]
        self.positions = table[_POSITIONS:-1].view(*position_shape, -1)
        changes = [KEY_STEP if line == _KEY else 1 for line in range(_INDEX, len(table) - 1)]
        self._changes = index_on(device, changes).unsqueeze(1)
        # (steps, the token, its log-prob and the entropy, rows). fp32 holds a token exactly, and one copy is one wait.
        self._drawn = torch.zeros(most_steps, 2 + rules.with_entropies, table.size(1), device=device)

    def draw(self, logits: Tensor) -> Tensor:
        """Give each row its next token, and return the log-probs of all."""
        log_probs = policy_log_probs(logits, self._rules.settings)
        chosen = self._rules.choose(logits, self.table)
        torch.clamp(chosen, min=0, out=self.newest)  # a failed draw is reported at the next look
        drawn = [chosen.float(), log_probs.gather(1, self.newest.unsqueeze(1)).squeeze(1)]
        if self._rules.with_entropies:
            drawn.append(entropy(log_probs))
        self._drawn.index_copy_(0, self.table[_STEP, :1], torch.stack(drawn).unsqueeze(0))
        self.table[_INDEX:-1].addcmul_(self._changes, self.table[-1:])
        return log_probs

    def read(self, steps: int) -> Tensor:
        """What the last steps drew, as (rows, steps, values) on the host. This waits for the device."""
        return self._drawn[:steps].cpu().permute(2, 0, 1)

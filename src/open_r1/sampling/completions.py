"""A batch's completions while they are being sampled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.drawing import check_chosen, choose, policy_log_probs
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.head import entropy
from open_r1.sharing.transfers import to_device


class Completions:
    """A batch's completions as they are sampled: it applies the settings, and keeps the tokens on the device.

    `draw` reads nothing back and updates its tensors in place, so it can be recorded. The public ones have an entry
    for each completion that `keep` has not dropped.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        last_positions: Tensor,
        draws: Tensor,
        settings: SamplingSettings,
        vocabulary: int,
        with_entropies: bool,
    ) -> None:
        """`last_positions` is (…, prompts), on the device, and `draws` is (tokens, completions)."""
        device, (max_tokens, total) = last_positions.device, draws.shape
        self._prompts, self._group_size, self._settings = prompts, total // len(prompts), settings
        self._draws = draws.T.to(device)
        self._processors = replace(settings, suppress_tokens=()).logits_processors(device)
        ends, suppressed = (
            torch.tensor([token for token in tokens if token < vocabulary], dtype=torch.long)
            for tokens in (settings.eos_token_id, settings.suppress_tokens)
        )
        self._is_end = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, ends, True).to(device)
        self._suppressed = suppressed.to(device)
        self._tokens = torch.zeros(total, max_tokens, dtype=torch.long, device=device)
        # (current completions, tokens): what the repetition penalty looks at, a prompt and then its completion
        self._history: Tensor | None = None
        self._prompt_width = width = max(map(len, prompts))
        if settings.repetition_penalty != 1:
            # Unused entries repeat the prompt's last token, which changes nothing.
            padded = [pad(p.token_ids, (width - len(p), max_tokens), value=int(p.token_ids[-1])) for p in prompts]
            self._history = torch.stack(padded).repeat_interleave(self._group_size, dim=0).to(device)
        self._log_probs = torch.zeros(total, max_tokens, device=device)
        self._entropies = torch.zeros(total, max_tokens, device=device) if with_entropies else None

        self._members = torch.arange(total, device=device)
        self._last_positions = last_positions.repeat_interleave(self._group_size, dim=-1)
        self.lengths = torch.zeros_like(self._members)
        self.newest = torch.zeros_like(self._members)
        self.is_running = torch.ones_like(self._members, dtype=torch.bool)
        self._rooms = [settings.room_after(prompt) for prompt in prompts for _ in range(self._group_size)]
        self._context_ends = None  # by completion, if the model's context is what limits any
        if min(self._rooms) < settings.max_new_tokens:
            self._context_ends = torch.tensor(self._rooms).to(device)

    def __len__(self) -> int:
        return len(self._members)

    def positions(self) -> Tensor:
        """`position_ids` of the newest tokens, as one sequence."""
        return self._last_positions + self.lengths

    def draw(self, logits: Tensor) -> None:
        """Add a token to each completion. One that has ended stays as long as it is. `logits` are changed."""
        settings, at = self._settings, (self._members, self.lengths)
        log_probs = policy_log_probs(logits, settings)
        if self._entropies is not None:
            self._entropies[at] = entropy(log_probs)
        logits.index_fill_(1, self._suppressed, -torch.inf)
        if settings.min_new_tokens:
            logits.masked_fill_((self._written() < settings.min_new_tokens).unsqueeze(1) & self._is_end, -torch.inf)
        for processor in self._processors:  # the list's own call inspects each one's signature, for every token
            logits = processor(self._history, logits)
        chosen = choose(logits, self._draws[at]) if settings.do_sample else logits.argmax(dim=-1)
        self._tokens[at] = chosen
        torch.clamp(chosen, min=0, out=self.newest)  # a failed draw is reported at the end, which spares a wait
        self._log_probs[at] = log_probs.gather(1, self.newest.unsqueeze(1)).squeeze(1)
        if self._history is not None:
            self._history[:, self._prompt_width :].scatter_(1, self.lengths.unsqueeze(1), self.newest.unsqueeze(1))
        self.lengths += self.is_running
        self.is_running.masked_fill_(self._is_end[self.newest], False)
        if self._context_ends is not None:
            self.is_running.logical_and_(self.lengths < self._context_ends[self._members])

    def _written(self) -> Tensor:
        """The tokens that `min_new_tokens` counts."""
        return self.lengths

    def unfinished(self) -> list[int]:
        """The indexes of the unfinished completions among the current ones. This waits for the device."""
        return [index for index, is_running in enumerate(self.is_running.tolist()) if is_running]

    def keep(self, indexes: Sequence[int]) -> None:
        """Go on with these of the current completions."""
        index = torch.tensor(indexes).to(self._members.device)
        self._members, self._last_positions, self.lengths, self.newest, self.is_running = (
            tensor.index_select(-1, index)
            for tensor in (self._members, self._last_positions, self.lengths, self.newest, self.is_running)
        )
        if self._history is not None:
            self._history = self._history.index_select(0, index)

    def groups(self, steps: int) -> list[Group]:
        """All of the batch's completions, after `steps` draws."""
        check_chosen(tokens := self._tokens[:, :steps].cpu())
        drawn = zip(tokens.tolist(), self._rooms, strict=True)
        completions = [self._settings.through_end_token(ids[:room]) for ids, room in drawn]

        def by_completion(scores: Tensor | None) -> list[list[float]]:
            if scores is None:
                return []
            return [own[: len(ids)].tolist() for own, ids in zip(scores[:, :steps].cpu(), completions, strict=True)]

        log_probs, entropies = by_completion(self._log_probs), by_completion(self._entropies)
        parts = [slice(start, start + self._group_size) for start in range(0, len(completions), self._group_size)]
        return [
            Group(prompt, completions[part], log_probs[part], entropies[part] or None)
            for prompt, part in zip(self._prompts, parts, strict=True)
        ]


class TurnCompletions(Completions):
    """Completions that pause after each turn, and go on after an observation. Their `lengths` count observations too.

    One that has paused still writes past its end, so `draws` needs an entry more than a completion has tokens.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._turn_starts, self._turn_ends = torch.zeros_like(self.lengths), torch.zeros_like(self.lengths)

    def limit_first_turn(self, tokens: int) -> None:
        self._turn_ends.fill_(tokens)

    def draw(self, logits: Tensor) -> None:
        super().draw(logits)
        self.is_running.logical_and_(self.lengths < self._turn_ends)

    def _written(self) -> Tensor:
        return self.lengths - self._turn_starts

    def keep(self, indexes: Sequence[int]) -> None:
        super().keep(indexes)
        self._turn_starts, self._turn_ends = self._turn_starts[list(indexes)], self._turn_ends[list(indexes)]

    def state(self, tail: int) -> list[tuple[int, bool, list[int]]]:
        """Each one's length, whether it is running, and up to `tail` last tokens of its turn. This waits once."""
        at = (self.lengths.unsqueeze(1) + torch.arange(-tail, 0, device=self.lengths.device)).clamp(min=0)
        counts = torch.stack([self.lengths, self.is_running, self._written().clamp(max=tail)], dim=1)
        table = torch.cat([counts, self._tokens[self._members.unsqueeze(1), at]], dim=1).cpu()
        states = ((length, is_running, ids[tail - count :]) for length, is_running, count, *ids in table.tolist())
        return [(length, bool(is_running), [max(token, 0) for token in ids]) for length, is_running, ids in states]

    def tokens(self, index: int, span: slice) -> list[int]:
        check_chosen(tokens := self._tokens[self._members[index : index + 1], span][0].cpu())
        return tokens.tolist()

    def scores(self, index: int, span: slice) -> list[list[float]]:
        """The log-probs of those tokens and then, if they are kept, the entropies. This waits once."""
        kept = [scores for scores in (self._log_probs, self._entropies) if scores is not None]
        return torch.cat([scores[self._members[index : index + 1], span] for scores in kept]).tolist()

    def resume(self, index: int, start: int, observation: Tensor, last_position: Tensor, limit: int) -> None:
        """Put an observation's tokens at `start`, and let the completion write up to `limit` more."""
        end, device = start + len(observation), self.lengths.device
        self.lengths[index], self._turn_starts[index], self._turn_ends[index] = end, end, end + limit
        self.newest[index], self.is_running[index] = int(observation[-1]), True
        self._last_positions[..., index] = to_device(last_position - end, device)
        if self._history is not None:  # also over what it wrote while it paused
            unused = self._history.size(1) - self._prompt_width - end
            padded = pad(observation, (0, unused), value=int(observation[-1]))
            self._history[index, self._prompt_width + start :] = to_device(padded, device)

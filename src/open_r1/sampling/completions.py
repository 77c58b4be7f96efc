"""Completions while they are being sampled, as the host knows them. The cache can be rebuilt from these alone."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from open_r1.modeling.prompt import Prompt, Transcript, all_token_ids, token_identities

if TYPE_CHECKING:  # so that sampling needs only torch and transformers
    from open_r1.tools.episode import Episode

States = dict[int, Tensor]  # of the recurrent layers, by their numbers


@dataclass(eq=False)
class Prefix:
    """A prompt without its last token, which all its completions share. As in scoring, that token opens each suffix."""

    prompt: Prompt
    length: int = field(init=False)
    last_position: Tensor | None = None  # `position_ids` of the prompt's last token, once it has been prefilled

    # While it is in the cache
    pages: list[int] | None = None
    states: States = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.length = len(self.prompt) - 1


@dataclass(eq=False)
class Completion:
    prefix: Prefix
    key: int  # of its random numbers
    room: int  # the most tokens that it may have
    episode: Episode | None = None

    tokens: list[int] = field(default_factory=list)  # all that it sees after the prompt, observations included
    log_probs: list[float] = field(default_factory=list)  # of the turn that is being written
    entropies: list[float] = field(default_factory=list)
    drawn_at: list[int] = field(default_factory=list)  # as `Group` has it
    turn_start: int = 0
    unseen: int = 0  # the episode's length less that of `tokens`. A draw goes by the former, which no window changes
    identities: list[Hashable] = field(default_factory=list)  # of the tokens before the turn
    is_writing: bool = True  # or its turn has ended
    is_over: bool = False
    origin: list[int] | None = None  # for each axis, the newest token's position less the number of `tokens`

    # While it is in the cache
    pages: list[int] = field(default_factory=list)  # its own. The first starts with the prefix's last, partial one
    cached: int = 0  # tokens of its suffix. It can take a step when that is all but the newest: `len(tokens)`
    row: int | None = None  # of the step, where its recurrent states are while it writes
    saved: tuple[int, States] | None = None  # otherwise, those states after so many tokens of its suffix
    bookmark: tuple[int, States] | None = None  # and likewise where a window is expected to change the context next

    def __post_init__(self) -> None:
        if self.episode is not None:
            self.start_turn()

    @property
    def newest(self) -> int:
        return self.tokens[-1] if self.tokens else int(self.prefix.prompt.token_ids[-1])

    @property
    def tokens_left(self) -> int:
        """The most that its turn may still get."""
        turn_end = self.room if self.episode is None else self.turn_start + self.episode.turn_limit
        return turn_end - len(self.tokens)

    @property
    def transcript(self) -> Sequence[int]:
        if self.episode is None:
            return self.tokens
        return Transcript.of([*self.episode.context, self.tokens[self.turn_start :]])

    def add(self, drawn: Sequence[Sequence[float]], end_tokens: Container[int]) -> int:
        """Take (token, log-prob, and perhaps entropy) entries through the end of the turn, and count them."""
        before = len(self.tokens)
        for token, log_prob, *entropy in drawn:
            self.tokens.append(int(token))
            self.log_probs.append(log_prob)
            self.entropies += entropy
            if self.tokens[-1] in end_tokens:
                break
        self.is_writing = self.tokens[-1] not in end_tokens and self.tokens_left > 0
        return len(self.tokens) - before

    def start_turn(self) -> None:
        """Go on in the episode's context. The cache keeps whatever beginning that has in common with the last one."""
        assert self.episode is not None
        before, context = self.identities + self.tokens[self.turn_start :], Transcript.of(self.episode.context)
        self.tokens, self.identities = all_token_ids(context), token_identities(context)
        self.turn_start, self.unseen = len(self.tokens), self.episode.length - len(self.tokens)
        self.is_writing, self.log_probs, self.entropies, self.drawn_at = True, [], [], []
        common = sum(itertools.takewhile(bool, map(operator.eq, before, self.identities)))
        # A suffix opens with the prompt's last token. At least one token is read, which gives the new positions.
        if self.cached > max(valid := min(1 + common, len(self.tokens) - 1), 0):
            self._rewind(valid)

    def _rewind(self, valid: int) -> None:
        """Keep at most so many tokens in the cache. Recurrent states can only go back to where they were saved."""
        if self.prefix.states:
            self.saved = self.bookmark if self.bookmark and self.bookmark[0] <= valid else (0, self.prefix.states)
            valid = self.saved[0]
        self.cached, self.bookmark = valid, None

    def leave_cache(self) -> None:
        self.pages, self.cached, self.row, self.saved, self.bookmark = [], 0, None, None, None


def leave_cache(completions: Sequence[Completion]) -> None:
    """Forget all that a cache holds of the completions and their prefixes."""
    for completion in completions:
        completion.leave_cache()
        completion.prefix.pages, completion.prefix.states = None, {}

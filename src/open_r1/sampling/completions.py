"""Completions while they are being sampled, as the host knows them. The cache can be rebuilt from these alone."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from open_r1.modeling.prompt import Observation, Prompt, Transcript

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

    tokens: list[int] = field(default_factory=list)  # all after the prompt, those of observations included
    log_probs: list[float] = field(default_factory=list)  # of the turn that is being written
    entropies: list[float] = field(default_factory=list)
    turn_start: int = 0
    is_writing: bool = True  # or its turn has ended
    is_over: bool = False
    origin: list[int] | None = None  # for each axis, the newest token's position less the number of `tokens`

    # While it is in the cache
    pages: list[int] = field(default_factory=list)  # its own. The first starts with the prefix's last, partial one
    cached: int = 0  # tokens of its suffix. It can take a step when that is all but the newest: `len(tokens)`
    row: int | None = None  # of the step, where its recurrent states are while it writes
    saved: tuple[int, States] | None = None  # otherwise, those states after so many tokens of its suffix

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
        return Transcript.of([*self.episode.segments, self.tokens[self.turn_start :]])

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

    def observe(self, observation: Observation) -> None:
        """Start the next turn after this observation."""
        self.tokens += observation.token_ids.tolist()
        self.turn_start, self.is_writing, self.log_probs, self.entropies = len(self.tokens), True, [], []

    def leave_cache(self) -> None:
        self.pages, self.cached, self.row, self.saved = [], 0, None, None

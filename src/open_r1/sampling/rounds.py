"""Playing episodes in rounds, each of which samples one turn from its whole context.

This is the plain twin of `turns.py`, and the way for vLLM, whose prefix cache keeps the history, and for any model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from open_r1.modeling.prompt import Prompt
from open_r1.sharing.history import with_history

if TYPE_CHECKING:  # so that sampling needs only torch and transformers
    from open_r1.tools.episode import Episode


class Written(NamedTuple):
    """A turn, with what the sampler knows of each token."""

    tokens: Sequence[int]
    log_probs: Sequence[float] = ()
    drawn_at: Sequence[int] = ()


Write = Callable[[Sequence["Episode"], Sequence[Prompt]], Sequence[Written]]


def play_in_rounds(episodes: Sequence[Episode], write: Write, gather: Callable[[int], Sequence[int]]) -> None:
    """Play episodes to their ends. Ranks that `gather` take the same rounds, even with nothing to `write`."""
    while any(gather(len(playing := [episode for episode in episodes if not episode.is_over]))):
        histories = [with_history(episode.prompt, episode.context, episode.family) for episode in playing]
        for episode, turn in zip(playing, write(playing, histories), strict=True):
            episode.end_turn(turn.tokens[: episode.turn_limit], turn.log_probs, drawn_at=turn.drawn_at)
        for episode in playing:  # their tools are all running by now
            episode.observe()

"""Completions in turns: one whose turn ends keeps its pages while its tools run, and the others go on decoding.

Its observation is then computed into the cache, and it joins the next step, whichever turn the others are at.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from typing import Any

from open_r1.sampling.completions import Completion

_TAIL = 48  # of a running turn: enough to hold a call's closing tag and what was written since the last look
_SECONDS_FOR_QUICK_TOOLS = 0.005  # waited once, so that calls that were made together are computed together


class Lingering:
    """How long later batches go on once the due one has ended, so that slow tools have calls during the update.

    That work is needed in any case. It lasts at most as long as the wait that it saves the next batch.
    """

    _ends_at = math.inf

    def is_over(self, seconds_saved: float) -> bool:
        self._ends_at = min(self._ends_at, time.monotonic() + seconds_saved)
        return time.monotonic() >= self._ends_at


class Turns:
    """Hands turns to their episodes, and observations back to their completions."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self._answers: dict[Completion, Future[Any]] = {
            one: one.episode.response for one in completions if one.episode and one.episode.response
        }
        self._just_asked: list[Future[Any]] = []

    def end_if_due(self, completion: Completion) -> bool:
        """End the turn if it is complete or has run past a call, and say whether it has ended."""
        episode, start = completion.episode, completion.turn_start
        assert episode is not None
        tail = completion.tokens[max(start, len(completion.tokens) - _TAIL) :]
        if completion.is_writing and not episode.runs_past_a_call(tail, lambda: completion.tokens[start:]):
            return False
        episode.end_turn(completion.tokens[start:], completion.log_probs, completion.entropies, completion.drawn_at)
        del completion.tokens[episode.context_length :]  # a result that the model made up
        completion.is_writing, completion.is_over = False, episode.is_over
        if episode.response is not None:
            self._answers[completion] = episode.response
            self._just_asked.append(episode.response)
        return True

    def take_answers(self) -> list[Completion]:
        """Give each completion whose tools have answered its observation. Returns those that are over instead."""
        if self._just_asked:
            self._wait(self._just_asked, timeout=_SECONDS_FOR_QUICK_TOOLS)
            self._just_asked = []
        answered = [completion for completion, answer in self._answers.items() if answer.done()]
        for completion in answered:
            del self._answers[completion]
            episode = completion.episode
            assert episode is not None
            if episode.observe():
                completion.start_turn()
            completion.is_over = episode.is_over
        return [completion for completion in answered if completion.is_over]

    def wait_for_an_answer(self) -> None:
        self._wait(list(self._answers.values()), return_when=FIRST_COMPLETED)

    def _wait(self, answers: Sequence[Future[Any]], **options: Any) -> None:
        episode = next((completion.episode for completion in self._answers), None)
        with nullcontext() if episode is None else episode.runner.waiting():
            wait(answers, **options)

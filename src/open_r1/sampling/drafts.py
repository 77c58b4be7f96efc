"""Drafts by lookup: guessing a completion's next tokens from text that was already written, with no second model.

A step has a row for each drafted token, and keeps the tokens through the first that differs from its draft. So a draft
changes no token, only the time. The choice to draft goes by counts and never by the clock, so a seed repeats a run.
"""

import itertools
from collections import Counter, deque
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from open_r1.sampling.completions import Completion, Prefix
from open_r1.sampling.rows import Entry
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.steps import row_bucket
from open_r1.sharing.transfers import device_kind

MAX_DRAFT = 8
_UNGATED_DRAFT = 4  # tokens, under `--speculation lookup`
_ORDERS = (4, 2, 1)  # of the n-grams. Further ones gained nothing in a replay of sampled completions
_CONTEXT = max(_ORDERS)
_RECENT_TOKENS = 1 << 15
_RECENT_GUESSES = 512  # of one kind, after which the earlier ones count half

# A step takes as long as its rows and these: for reading the weights, and for a look of the host after every step.
_FIXED_ROWS = {"cpu": 10, "gpu": 128}
_LOOK_ROWS = {"cpu": 1, "gpu": 24}
_MOST_DRAFTED_ROWS = {"cpu": 48, "gpu": 128}
_PATIENCE, _RARELY = 32, 8  # after so many looks without a draft, only one in so many tries for one


class NGrams:
    """For each n-gram, the token that most often followed it, by a running majority vote."""

    def __init__(self) -> None:
        self.votes: dict[tuple[int, ...], tuple[int, int]] = {}
        self.tokens = 0

    def add(self, text: Sequence[int], skipped: Container[int] = ()) -> None:
        """Count each token that has a whole context before it."""
        votes, text = self.votes, tuple(text)
        self.tokens += len(text)
        for end, token in enumerate(text[_CONTEXT:], _CONTEXT):
            if token not in skipped:
                for order in _ORDERS:
                    leader, lead = votes.get(gram := text[end - order : end], (token, 0))
                    votes[gram] = (
                        (token, lead + 1) if leader == token else (leader, lead - 1) if lead > 1 else (token, 1)
                    )


class RecentRollouts:
    """What lasts from batch to batch: the latest completions, and how often each kind of guess was right."""

    def __init__(self) -> None:
        self._unindexed: deque[Sequence[int]] = deque()
        self._waiting_tokens = 0
        self._generations = deque([NGrams()], maxlen=2)  # the newer first
        self._guesses: Counter[Hashable] = Counter()
        self._hits: Counter[Hashable] = Counter()

    def add(self, tokens: Sequence[int]) -> None:
        self._unindexed.append(tokens)
        self._waiting_tokens += len(tokens)
        while self._waiting_tokens > _RECENT_TOKENS:
            self._waiting_tokens -= len(self._unindexed.popleft())

    def indexes(self, skipped: Container[int]) -> Sequence[NGrams]:
        """Index what has been added. That waits until now, since a large batch never asks."""
        while self._unindexed:
            if self._generations[0].tokens > _RECENT_TOKENS:
                self._generations.appendleft(NGrams())
            self._generations[0].add(self._unindexed.popleft(), skipped)
        self._waiting_tokens = 0
        return self._generations

    def chance(self, kind: Hashable) -> float:
        return self._hits[kind] / (self._guesses[kind] + 2)  # from 0, so that a kind has to prove itself

    def count(self, kind: Hashable, was_right: bool) -> None:
        self._guesses[kind] += 1
        self._hits[kind] += was_right
        if self._guesses[kind] == _RECENT_GUESSES:
            self._guesses[kind], self._hits[kind] = _RECENT_GUESSES // 2, self._hits[kind] // 2


@dataclass
class _Siblings:
    """A prompt and its completions, with how many tokens of each are in the index."""

    opening: list[int]  # the prompt's last tokens
    index: NGrams | None = None
    indexed: dict[Completion, int] = field(default_factory=dict)

    def text_from(self, completion: Completion, start: int) -> list[int]:
        """The completion's tokens from `start` on, after their context."""
        if start >= _CONTEXT:
            return completion.tokens[start - _CONTEXT :]
        return (self.opening + completion.tokens)[start:]


class Drafter:
    """Drafts for one batch, from each completion's prompt, itself, its siblings and recent rollouts."""

    def __init__(
        self, recent: RecentRollouts, settings: SamplingSettings, device_type: str, always: bool = False
    ) -> None:
        self._recent, self._device_type, self._always = recent, device_type, always
        self._device = device_kind(device_type)
        self._ends, self._suppressed = set(settings.eos_token_id), set(settings.suppress_tokens)
        self._groups: dict[Prefix, _Siblings] = {}
        self._guessed: dict[Completion, tuple[int, list[tuple[int, Hashable]]]] = {}  # where, and what of which kind
        self._idle_looks = 0

    def most_rows(self, completions: int) -> int:
        return completions + min(_MOST_DRAFTED_ROWS[self._device], completions * MAX_DRAFT)

    def draft(self, completions: Sequence[Completion]) -> list[Entry]:
        self._count_guesses()
        count, fixed = len(completions), _FIXED_ROWS[self._device]
        least = 0.0 if self._always else count / (count + fixed)  # a row that is less likely would lower the rate
        self._idle_looks += 1
        if not self._always and (count > fixed * 2 or (self._idle_looks > _PATIENCE and self._idle_looks % _RARELY)):
            return list(map(Entry, completions))
        recent = self._recent.indexes(self._suppressed)
        own = {prefix: self._index_of(prefix, members) for prefix, members in _by_prefix(completions).items()}
        guesses = [list(self._guess(one, [own[one.prefix], *recent], least)) for one in completions]
        guesses = self._worth_their_rows(guesses)
        if any(guesses):
            self._idle_looks = 0
        return [Entry(one, [token for token, _ in draft]) for one, draft in zip(completions, guesses, strict=True)]

    def finish(self, completion: Completion) -> None:
        self._recent.add(completion.tokens)
        if completion.prefix.pages is None:  # no sibling runs
            self._groups.pop(completion.prefix, None)
        else:
            self._siblings(completion.prefix).indexed.setdefault(completion, 0)

    def _siblings(self, prefix: Prefix) -> _Siblings:
        if prefix not in self._groups:
            self._groups[prefix] = _Siblings(
                ([-1] * _CONTEXT + prefix.prompt.token_ids[-_CONTEXT:].tolist())[-_CONTEXT:]
            )
        return self._groups[prefix]

    def _index_of(self, prefix: Prefix, running: Sequence[Completion]) -> NGrams:
        siblings = self._siblings(prefix)
        if siblings.index is None:
            siblings.index = NGrams()
            siblings.index.add(prefix.prompt.token_ids.tolist(), self._suppressed)
        for completion, done in (dict.fromkeys(running, 0) | siblings.indexed).items():
            if done < len(completion.tokens):
                siblings.index.add(siblings.text_from(completion, done), self._suppressed)
            siblings.indexed[completion] = len(completion.tokens)
        return siblings.index

    def _guess(self, completion: Completion, indexes: Sequence[NGrams], least: float) -> Iterator[tuple[int, float]]:
        """Give the next tokens, each with its chance of being reached and right, while that is at least `least`."""
        context = tuple(self._groups[completion.prefix].text_from(completion, len(completion.tokens)))
        guessed, chance = list[tuple[int, Hashable]](), 1.0
        self._guessed[completion] = len(completion.tokens), guessed
        for depth in range(min(_UNGATED_DRAFT if self._always else MAX_DRAFT, completion.tokens_left - 1)):
            if (match := _longest_match(context, indexes)) is None:
                return
            token, kind = match[0], (*match[1:], depth > 0)
            guessed.append((token, kind))  # even if it is not drafted, the next look shows whether it was right
            chance *= self._recent.chance(kind)
            if chance < least or token in self._ends:
                return
            yield token, chance
            context = (*context[1:], token)

    def _count_guesses(self) -> None:
        for completion, (start, guessed) in self._guessed.items():
            for (token, kind), drawn in zip(guessed, completion.tokens[start : start + MAX_DRAFT], strict=False):
                self._recent.count(kind, token == drawn)
                if token != drawn:
                    break
        self._guessed = {}

    def _worth_their_rows(self, guesses: list[list[tuple[int, float]]]) -> list[list[tuple[int, float]]]:
        """Keep the likeliest: all that have a row, or so many that a step should give the most tokens for its time."""
        count, fixed, look = len(guesses), _FIXED_ROWS[self._device], _LOOK_ROWS[self._device]
        ranked = sorted(
            (-own[depth][1], depth, number) for number, own in enumerate(guesses) for depth in range(len(own))
        )
        ranked = ranked[: self.most_rows(count) - count]
        if not self._always:
            tokens = itertools.accumulate((-chance for chance, _, _ in ranked), initial=float(count))
            costs = (fixed + look * (n > 0) + row_bucket(count + n, self._device_type) for n in itertools.count())
            rates = [expected / cost for expected, cost in zip(tokens, costs, strict=False)]
            ranked = ranked[: rates.index(max(rates))]
        kept = Counter(number for _, _, number in ranked)
        return [own[: kept[number]] for number, own in enumerate(guesses)]


def _longest_match(context: tuple[int, ...], indexes: Sequence[NGrams]) -> tuple[int, int, bool, int] | None:
    """The token that follows the context, and what tells how sure that is: the order, the source and its lead."""
    for order in _ORDERS:
        for source, index in enumerate(indexes):
            if found := index.votes.get(context[-order:]):
                return found[0], order, source > 0, min(found[1], 3)
    return None


def _by_prefix(completions: Sequence[Completion]) -> dict[Prefix, list[Completion]]:
    groups: dict[Prefix, list[Completion]] = {}
    for completion in completions:
        groups.setdefault(completion.prefix, []).append(completion)
    return groups

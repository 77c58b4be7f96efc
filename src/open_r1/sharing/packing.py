"""The packed sequence, and the plan that says what attends to what.

A group becomes a prefix, which is its prompt without the last token, and one suffix for each completion:

    p0 p1 p2 | p3 a0 a1 | p3 b0 | ...next group
    prefix     suffix     suffix
    predicts:  a0 a1 a2   b0 b1

The prompt's last token opens every suffix, so each of a suffix's tokens predicts one token of its completion.
A prefix attends to itself. A suffix attends to its prefix and to itself. Nothing is padded.
A prompt that is already prefilled has no prefix in the sequence. Its keys are appended to the sequence's.
Completions in turns also share what they have in common after the prompt, as a prefix tree:

    completion 0:  p3 a0 a1 [crop X] b0 b1
    completion 1:  p3 a0 a1 [crop X] c0        adds c0
    completion 2:  p3 a0 a1 [crop Y] d0        adds [crop Y] d0

Under a window, each context of an episode is a completion, which opens with the history that was shown then. They
share their trunk, which is the text without its images. Each adds its own turn and the few that still have theirs:

    turn 3:  p3 a0 x1 b0 [screen 2] c0
    turn 4:  p3 a0 x1 b0 x2 c0 [screen 3] d0        adds x2 c0 [screen 3] d0

Single turns soon differ, and each keeps a suffix to itself.
"""

import functools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import Family, TowerInputs, token_kinds
from open_r1.modeling.prompt import (
    Group,
    Observation,
    Prompt,
    Transcript,
    all_token_ids,
    generated_mask,
    observations_of,
    segments_of,
    token_identities,
)
from open_r1.modeling.spill import in_memory
from open_r1.sharing.mlp import lean_mlps
from open_r1.sharing.plan import Plan
from open_r1.sharing.tower import embedded, join_pieces, tower_features
from open_r1.sharing.transfers import device_of, to_device

# (layer, its inputs…) -> output. Attention's inputs are a query, a key, a value, the scale and the dropout. The first
# three are (batch, heads, tokens, head size), after the rotary embedding, and its output is (batch, tokens, heads,
# head size). A gated delta net has `DeltaInputs`.
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class PackedSequence:
    """Groups as one sequence of prefixes and suffixes. Its tensors are on the CPU."""

    token_ids: Tensor  # (tokens,)
    positions: Tensor  # `position_ids` for a batch of one
    pieces: list[TowerInputs]  # of its images and videos, unless their `features` are known
    features: Tensor | None
    plan: Plan
    suffix_index: Tensor  # (completion tokens,): the index in the sequence that predicts each, in order
    feature_index: Tensor | None = None  # (image tokens,): each one's index among the features, if an image recurs

    def by_token(self, features: Tensor | None) -> Tensor | None:
        """The tower's (levels, features, width), with one feature for each image token."""
        if features is None or self.feature_index is None:
            return features
        return features.index_select(1, to_device(self.feature_index, features.device))

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Suffix:
    """The tokens that one completion reads in its group's part of a packed sequence."""

    indexes: Tensor  # (tokens that it reads,), counted from the group's first suffix
    shared: int = 0  # the first of those, which an earlier completion has added
    generated: Tensor | None = None  # which of them predict a token that the model wrote; None for all

    @property
    def added(self) -> int:
        return len(self.indexes) - self.shared

    @property
    def predicting(self) -> Tensor:
        return self.indexes if self.generated is None else self.indexes[self.generated]


def separate_suffixes(lengths: Sequence[int]) -> list[Suffix]:
    return list(map(Suffix, torch.arange(sum(lengths)).split(list(lengths))))


class PrefixTree:
    """The tokens after a prompt, with each beginning once. A completion of one turn shares nothing."""

    def __init__(self) -> None:
        self.tokens = 0
        self._children: dict[tuple[int, Hashable], int] = {}  # by a token's index and the next token, the next's index

    def add(self, completion: Sequence[int]) -> Suffix:
        first = self.tokens
        if not isinstance(completion, Transcript):
            self.tokens += len(completion)
            return Suffix(torch.arange(first, self.tokens))
        identities, indexes = [None, *token_identities(completion)[:-1]], [-1]
        for token in identities:
            if (index := self._children.get((indexes[-1], token))) is None:
                break
            indexes.append(index)
        shared = len(indexes) - 1
        self.tokens += len(identities) - shared
        indexes += range(first, self.tokens)
        self._children.update(
            zip(zip(indexes[shared:], identities[shared:], strict=False), indexes[shared + 1 :], strict=True)
        )
        return Suffix(torch.tensor(indexes[1:]), shared, torch.tensor(generated_mask(completion), dtype=torch.bool))


def prefix_tree(completions: Sequence[Sequence[int]]) -> list[Suffix]:
    return list(map(PrefixTree().add, completions))


def added_tokens(completions: Sequence[Sequence[int]]) -> int:
    return sum(suffix.added for suffix in prefix_tree(completions))


def observations_from(completion: Sequence[int], start: int) -> list[Observation]:
    """Return the observations whose images come after the first `start` tokens of the completion's suffix."""
    found, read = [], 1  # the prompt's last token
    for written, observation in observations_of(completion):
        if observation.image_inputs and written + read + observation.image_start >= start:
            found.append(observation)
        read += len(observation)
    return found


def plan_sequence(shapes: Sequence[tuple[int, Sequence[int]]], prefilled: Container[int] = ()) -> tuple[Plan, Tensor]:
    """Call `plan_trees` for groups of single turns, given as (prompt length, completion lengths)."""
    return plan_trees([(prompt, separate_suffixes(lengths)) for prompt, lengths in shapes], prefilled)


def plan_trees(trees: Sequence[tuple[int, Sequence[Suffix]]], prefilled: Container[int] = ()) -> tuple[Plan, Tensor]:
    """Build the plan and `suffix_index` for groups given as (prompt length, `prefix_tree`).

    The groups whose indexes are in `prefilled` find their prefixes' keys after the sequence's own, in turn.
    """
    query_lengths, key_lengths, keys, predicting = [], [], [], []
    end = 0
    appended = sum(
        sum(suffix.added for suffix in tree) + (0 if index in prefilled else prompt - 1)
        for index, (prompt, tree) in enumerate(trees)
    )
    for index, (prompt_length, tree) in enumerate(trees):
        prefix = torch.arange(prompt_length - 1) + (appended if index in prefilled else end)
        if index in prefilled:
            appended += len(prefix)
        elif len(prefix):
            end += len(prefix)
            query_lengths.append(len(prefix))
            key_lengths.append(len(prefix))
            keys.append(prefix)
        for suffix in tree:
            predicting.append(end + suffix.predicting)
            if suffix.added:
                query_lengths.append(suffix.added)
                key_lengths.append(len(prefix) + len(suffix.indexes))
                keys += [prefix, end + suffix.indexes]
        end += sum(suffix.added for suffix in tree)
    return Plan(query_lengths, key_lengths, torch.cat(keys)), torch.cat(predicting)


def pack(
    model: PreTrainedModel, family: Family, groups: Sequence[Group], prefilled: Container[Prompt] = ()
) -> PackedSequence:
    tokens, positions, trees = [], [], []
    shown: list[Prompt] = []  # the prompts and observations, in the order of their tokens
    # Always our own positions: the model's stored `rope_deltas` belong to whichever batch it saw last.
    positions_of = functools.cache(functools.partial(family.positions, model))
    for group in groups:
        if (prompt := group.prompt) not in prefilled:
            tokens.append(prompt.token_ids[:-1])
            positions.append(positions_of(prompt)[..., :-1])
            shown.append(prompt)
        trees.append((len(prompt), tree := prefix_tree(group.completions)))
        for completion, suffix in zip(group.completions, tree, strict=True):
            token_ids = torch.cat([prompt.token_ids[-1:], torch.tensor(all_token_ids(completion))])
            tokens.append(token_ids[suffix.shared : -1])
            positions.append(suffix_positions(prompt, completion, positions_of)[..., suffix.shared : -1])
            shown += observations_from(completion, suffix.shared)

    pieces, features, feature_index = media_of(model, family, shown)
    plan, suffix_index = plan_trees(trees, {index for index, group in enumerate(groups) if group.prompt in prefilled})
    return PackedSequence(
        torch.cat(tokens), torch.cat(positions, -1), pieces, features, plan, suffix_index, feature_index
    )


def suffix_positions(prompt: Prompt, completion: Sequence[int], positions_of: Callable[[Prompt], Tensor]) -> Tensor:
    """Compute a suffix's positions, from the prompt's last token on. Its images count as they would in a prompt."""
    parts = [positions_of(prompt)[..., -1:]]
    for segment in segments_of(completion):
        has_images = isinstance(segment, Observation) and segment.image_inputs
        within = positions_of(segment) if has_images else torch.arange(len(segment))  # type: ignore[arg-type]
        parts.append(parts[-1][..., -1:] + 1 + within)
    return torch.cat(parts, dim=-1)


def media_of(
    model: PreTrainedModel, family: Family, shown: Sequence[Prompt]
) -> tuple[list[TowerInputs], Tensor | None, Tensor | None]:
    """Return a sequence's `pieces`, `features` and `feature_index`. Images that recur meet the tower once."""
    shown = [part for part in shown if part.image_inputs]
    keys = [part.pixels_digest if isinstance(part, Observation) else part for part in shown]
    by_key = dict(zip(keys, shown, strict=True))
    distinct, index = list(by_key.values()), None
    if len(distinct) < len(shown):
        counts = [int(token_kinds(model.config, part.token_ids).count_nonzero()) for part in distinct]
        spans = dict(zip(by_key, torch.arange(sum(counts)).split(counts), strict=True))
        index = torch.cat([spans[key] for key in keys])
    known = [part.image_features for part in distinct if part.image_features is not None]
    if known and len(known) == len(distinct):
        return [], torch.cat(list(map(in_memory, known)), dim=1), index
    return [piece for part in distinct for piece in family.pieces(model.config, part)], None, index


def run_packed(model: PreTrainedModel, family: Family, packed: PackedSequence, attend: Attend, **options: Any) -> Any:
    """Run the model, without its head, on a packed sequence."""
    features = tower_features(model, join_pieces(packed.pieces, family)) if packed.pieces else packed.features
    features = packed.by_token(features)
    decoder = model.get_decoder()
    with lean_mlps(decoder), attending(model, attend, packed.positions) as arguments:
        return decoder(**embedded(model, packed.token_ids, features), **arguments, **options)


@contextmanager
def attending(model: PreTrainedModel, attend: Attend, positions: Tensor) -> Iterator[dict[str, Any]]:
    """Give the arguments for one call of the decoder, with `attend` in place of its attention and its cache."""
    positions = to_device(positions, device_of(model))
    # transformers takes a 4-D mask as ready-made, so this empty one stops it from building a dense one.
    no_mask = positions.new_empty((1, 1, 0, 0), dtype=torch.bool)
    missed = set(range(model.config.get_text_config().num_hidden_layers))

    def counted(layer: int, *given: Any) -> Tensor:
        missed.discard(layer)
        return attend(layer, *given)

    yield {"position_ids": positions, "attention_mask": no_mask, "use_cache": False, "attend": counted}
    if missed:  # it would have run along the packed sequence, from one completion into the next
        raise RuntimeError(
            f"Layer {min(missed)} mixes tokens in a way that cannot be shared. Use --share_prompt false."
        )

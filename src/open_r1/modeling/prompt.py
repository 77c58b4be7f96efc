"""A prompt as the model reads it, and a group of completions that share one."""

import hashlib
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from open_r1.modeling.spill import Spill, SpilledTensor

Holder = TypeVar("Holder")


@dataclass(frozen=True, eq=False)
class Unprocessed:
    """What the processor was given, for vLLM, which runs a processor of its own."""

    tokenize: Callable[[], list[int]]
    images: Sequence[Any]
    options: Mapping[str, Any]
    videos: Sequence[tuple[Any, dict[str, Any]]] = ()  # each its frames, and the metadata that has their times

    @cached_property
    def token_ids(self) -> list[int]:
        """The tokens with one placeholder for each image and video. Only vLLM reads them, so they are made late."""
        return self.tokenize()


@dataclass(frozen=True, eq=False)
class Prompt:
    """The processor's output for one row. It stays on the CPU, and is equal only to itself."""

    token_ids: Tensor  # (tokens,), image tokens included
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # each (tokens,), such as modality markers
    image_inputs: Mapping[str, Any] = field(default_factory=dict)  # of images and videos, as for a batch of one
    unprocessed: Unprocessed | None = None  # None for text alone
    # (levels, image tokens, width), from a frozen vision tower, which is then not called. Qwen3-VL has several levels.
    image_features: Tensor | SpilledTensor | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    def spilled(self, spill: Spill, image: Callable[[Any], Any] = lambda image: image) -> Self:
        """The prompt with its pixels in `spill`. `image` puts one of its images there, which its row may have too."""
        given, features = self.unprocessed, self.image_features
        if given is not None:
            images = list(map(image, given.images))
            given = replace(given, images=images, videos=spill.videos(given.videos))
        features = spill.tensor(features) if isinstance(features, Tensor) else features
        return replace(self, image_inputs=spill.inputs(self.image_inputs), unprocessed=given, image_features=features)

    def image_digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.image_inputs.values():
            is_tensor = isinstance(values, Tensor)
            digest.update(repr(values.shape if is_tensor else values).encode())
            digest.update(values.contiguous().flatten().view(torch.uint8).numpy().data if is_tensor else b"")
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Observation(Prompt):
    """All that stands between two of the model's turns: a tool's result, in the chat template's marks.

    Two are equal if their tokens and their pixels are. Crops of one size have the same tokens.
    """

    digest: str = ""
    pixels_digest: str = ""
    image_start: int = 0  # the tokens before its first image's, which are text like any other

    @classmethod
    def of(cls, encoded: Prompt, placeholder_ids: Container[int] = ()) -> "Observation":
        token_ids, pixels = encoded.token_ids.tolist(), encoded.image_digest()
        start = next((index for index, token in enumerate(token_ids) if token in placeholder_ids), 0)
        digest = hashlib.sha256(f"{token_ids} {pixels}".encode()).hexdigest()
        start = start if encoded.image_inputs else len(token_ids)
        return cls(**vars(encoded), digest=digest, pixels_digest=pixels, image_start=start)

    def image_digest(self) -> str:
        return self.pixels_digest

    def without_pixels(self) -> "Observation":
        """Its tokens alone, for the record of an episode in which a window showed it otherwise."""
        return Observation.of(Prompt(self.token_ids))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Observation) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


Segment = Sequence[int] | Observation  # a turn that the model wrote, or what it got back
Placed = tuple[int, Observation]  # after so many of the tokens that the model wrote


@dataclass(frozen=True)
class Transcript(Sequence[int]):
    """A completion in turns. As a sequence it is only the tokens that the model wrote, and only those are scored."""

    tokens: tuple[int, ...]
    observations: tuple[Placed, ...] = ()  # each before the last of `tokens`

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Transcript":
        tokens: list[int] = []
        observations = []
        for segment in segments:
            if isinstance(segment, Observation):
                observations.append((len(tokens), segment))
            else:
                tokens += segment
        return cls(tuple(tokens), tuple(observations))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Any:
        return self.tokens[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)


def as_history(segments: Sequence[Segment]) -> list[Observation]:
    """Turn a context into observations alone, so that none of it is scored. Each run of text becomes one."""
    history: list[Observation] = []
    for has_images, run in itertools.groupby(segments, lambda part: bool(getattr(part, "image_inputs", None))):
        parts: list[Any] = list(run)
        if not has_images:
            parts = [Observation.of(Prompt(torch.tensor(all_token_ids(Transcript.of(parts)))))]
        history += parts
    return history


def contexts_of(completion: Sequence[int], histories: Sequence[Placed]) -> list[tuple[int, Sequence[int]]]:
    """Split a completion into the stretches that were each sampled in one growing context, with their first tokens.

    A window starts a new context wherever it changes what came before. The `histories` at that token are what the
    model then saw after the prompt. Each stretch is a completion of its own, which opens with them.
    """
    by_start = {at: [part for _, part in pairs] for at, pairs in itertools.groupby(histories, lambda pair: pair[0])}
    if not (starts := [start for start in by_start if start < len(completion)]):
        return [(0, completion)]
    contexts: list[tuple[int, Sequence[int]]] = []
    for start, end in itertools.pairwise([*starts, len(completion)]):
        later = [(at - start, part) for at, part in observations_of(completion) if start < at < end]
        contexts.append((start, Transcript(tuple(completion[start:end]), (*((0, p) for p in by_start[start]), *later))))
    return contexts


def observations_of(completion: Sequence[int]) -> tuple[Placed, ...]:
    return completion.observations if isinstance(completion, Transcript) else ()


def segments_of(completion: Sequence[int]) -> list[Segment]:
    """Split a completion into its turns and the observations between them."""
    segments: list[Segment] = []
    start = 0
    for end, observation in observations_of(completion):
        segments += [completion[start:end], observation] if start < end else [observation]
        start = end
    return [*segments, completion[start:]]


def all_token_ids(completion: Sequence[int]) -> list[int]:
    """Every token after the prompt, those of observations and their images included."""
    parts = (part.token_ids.tolist() if isinstance(part, Observation) else part for part in segments_of(completion))
    return [token for part in parts for token in part]


def token_identities(completion: Sequence[int]) -> list[Hashable]:
    """`all_token_ids`, with an observation's digest for each of its tokens from its first image on.

    Where two completions begin with equal identities, the model computes the same, and has whole images in common.
    """
    identities: list[Hashable] = []
    for part in segments_of(completion):
        if isinstance(part, Observation):
            identities += part.token_ids[: part.image_start].tolist() + [part.digest] * (len(part) - part.image_start)
        else:
            identities += part
    return identities


def generated_mask(completion: Sequence[int]) -> list[int]:
    """Mark each of `all_token_ids` with 1 if the model wrote it, and else 0."""
    return [mark for part in segments_of(completion) for mark in [int(not isinstance(part, Observation))] * len(part)]


def full_length(completion: Sequence[int]) -> int:
    return len(completion) + sum(len(observation) for _, observation in observations_of(completion))


def hashable(completion: Sequence[int]) -> Sequence[int]:
    """The completion as a key, under which those with other observations differ."""
    return completion if isinstance(completion, Transcript) else tuple(completion)


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    completions: Sequence[Sequence[int]]  # each runs through its end token, without padding, and may be a `Transcript`
    log_probs: Sequence[Sequence[float]] | None = None  # as the sampler that drew them has them
    entropies: Sequence[Sequence[float]] | None = None  # at each token, if the sampler was asked for them
    drawn_at: Sequence[Sequence[int]] | None = None  # for each token, the step of its weights, if updates came between

    def __post_init__(self) -> None:
        if not self.completions or not all(self.completions):
            raise ValueError("A group needs at least one completion, and a completion at least one token.")

    def distinct(self) -> "Group":
        """Return the group with each completion once, in order."""
        return Group(self.prompt, list(dict.fromkeys(map(hashable, self.completions))))


def by_prompt(holders: Sequence[Holder]) -> list[list[Holder]]:
    """Group whatever has a `prompt`, in order."""
    groups: dict[Prompt, list[Holder]] = {}
    for holder in holders:
        groups.setdefault(holder.prompt, []).append(holder)  # type: ignore[attr-defined]
    return list(groups.values())

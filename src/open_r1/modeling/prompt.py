"""A prompt as the model reads it, and a group of completions that share one."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Unprocessed:
    """What the processor was given, for an engine that runs a processor of its own."""

    token_ids: list[int]  # with one placeholder for each image and video
    images: Sequence[Any]
    options: Mapping[str, Any]
    videos: Sequence[tuple[Any, dict[str, Any]]] = ()  # each its frames, and the metadata that has their times


class LazyUnprocessed(Unprocessed):
    """Calls `tokenize` when `token_ids` is first read, which only vLLM does."""

    def __init__(
        self, tokenize: Callable[[], list[int]], images: Sequence[Any], options: Mapping[str, Any], videos: Any = ()
    ) -> None:
        vars(self).update(images=images, options=options, videos=videos)  # the fields are frozen
        self._tokenize = tokenize

    @cached_property
    def token_ids(self) -> list[int]:
        return self._tokenize()


@dataclass(frozen=True, eq=False)
class Prompt:
    """The processor's output for one row. It stays on the CPU, and is equal only to itself."""

    token_ids: Tensor  # (tokens,), image tokens included
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # each (tokens,), such as modality markers
    image_inputs: Mapping[str, Any] = field(default_factory=dict)  # of images and videos, as for a batch of one
    unprocessed: Unprocessed | None = None  # None for text alone
    # (levels, image tokens, width), from a frozen vision tower, which is then not called. Qwen3-VL has several levels.
    image_features: Tensor | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    def image_digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.image_inputs.values():
            is_tensor = isinstance(values, Tensor)
            digest.update(repr(values.shape if is_tensor else values).encode())
            digest.update(values.contiguous().flatten().view(torch.uint8).numpy().data if is_tensor else b"")
        return digest.hexdigest()


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    completions: Sequence[Sequence[int]]  # each runs through its end token, without padding
    log_probs: Sequence[Sequence[float]] | None = None  # as an outside engine that sampled them gives them
    entropies: Sequence[Sequence[float]] | None = None  # at each token, if the sampler was asked for them

    def __post_init__(self) -> None:
        if not self.completions or not all(self.completions):
            raise ValueError("A group needs at least one completion, and a completion at least one token.")

    def distinct(self) -> "Group":
        """With each completion once, in order."""
        return Group(self.prompt, list(dict.fromkeys(map(tuple, self.completions))))

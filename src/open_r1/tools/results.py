"""Reading what a tool, a `step` or a `reset` returns."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from open_r1.data.images import load_image

Shrink = Callable[[Image.Image], Image.Image]
_SUCCESS_KEYS = ("success", "is_success")
_FLAG = bool | np.bool_ | int


class WrongType(TypeError):
    """A result that no model could cause, so the code is at fault."""


class Transition(NamedTuple):
    """What one `step` gave."""

    parts: tuple[Any, ...] | None  # the observation, or None at the episode's end
    reward: float | None = None
    is_terminal: bool = False  # the game ended by its own rules, and not for time
    success: bool | None = None  # if its `info` says


def read_step(result: Any, shrink: Shrink) -> Transition:
    """Read an observation alone, or one with a reward: gymnasium's five values, gym's four, or three."""
    if not (isinstance(result, tuple | list) and len(result) in (3, 4, 5) and not _is_part(result[1])):
        return Transition(None if result is None else parts_of(result, shrink))
    observation, reward, *ends = result
    info = ends.pop() if len(ends) > 1 else {}
    if not _is_finite(reward):
        raise WrongType(f"Its reward is {reward!r:.60}, and must be a finite number.")
    if not all(isinstance(end, _FLAG) for end in ends) or not isinstance(info, Mapping | None):
        raise WrongType(f"Its reward is followed by {tuple(result[2:])!r:.60}, and not by flags and then a dict.")
    success = next((bool(info[key]) for key in _SUCCESS_KEYS if info and key in info), None)
    return Transition(None if any(ends) else parts_of(observation, shrink), float(reward), bool(ends[0]), success)


def read_reset(result: Any, shrink: Shrink) -> tuple[Any, ...]:
    """Read nothing, an observation, or gymnasium's `(observation, info)`."""
    if isinstance(result, tuple | list) and len(result) == 2 and not _is_part(result[1]):
        result = result[0] if isinstance(result[1], Mapping | None) else result
    return () if result is None else parts_of(result, shrink)


def parts_of(result: Any, shrink: Shrink, takes_any: bool = False) -> tuple[Any, ...]:
    """Split a result into text and images. It may be either, an RGB array, or a list of those or of TRL's parts.

    With `takes_any`, anything else is shown as its `str`, and so is a list of plain strings, such as a search's.
    """
    given = list(result) if isinstance(result, list | tuple) else [result]
    items = list(map(_content, given))
    images = [item for item in items if isinstance(item, Image.Image)]
    are_parts = all(isinstance(item, str | Image.Image) for item in items)
    if takes_any and not images and (not are_parts or all(isinstance(item, str) for item in given)):
        items = [str(result)]
    elif not are_parts:
        odd = next(item for item in items if not isinstance(item, str | Image.Image))
        shown = f"An array of {odd.dtype} in the shape {odd.shape}" if isinstance(odd, np.ndarray) else repr(odd)
        raise WrongType(f"{' '.join(shown.split()):.80} is not text, an image or an RGB array of uint8.")
    if any(0 in image.size for image in images):
        raise ValueError("The image is empty.")
    return tuple(whole_characters(item) if isinstance(item, str) else shrink(load_image(item)) for item in items)


def whole_characters(text: str) -> str:
    """Replace halves of characters, which could not be tokenized."""
    return text.encode(errors="replace").decode()


def _content(item: Any) -> Any:
    if isinstance(item, Mapping) and item.get("type") in ("text", "image") and item["type"] in item:
        item = item[item["type"]]
    return Image.fromarray(item) if _is_picture(item) else item


def _is_picture(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim == 3 and item.shape[2] in (3, 4)


def _is_part(item: Any) -> bool:
    return isinstance(_content(item), str | Image.Image)


def _is_finite(reward: Any) -> bool:
    try:
        return math.isfinite(reward)
    except (TypeError, ValueError):
        return False

"""A turn after the prompt: as reward functions get it, and as records hold it."""

import functools
import io
import itertools
import math
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from open_r1.data.images import load_image
from open_r1.utils.errors import UsageError

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
CALL_BLOCK = re.compile(f"{CALL_START}(.*?)(?:{CALL_END}|\\Z)", re.S)
REWARD_COLUMNS = ("turns", "environments")
ENVIRONMENT = "environment"  # the name of its reward
IMAGE_FOLDER = "tool_images"  # beside the records
_IMAGE_FILE = re.compile(rf"{IMAGE_FOLDER}/[0-9a-f]{{32}}\.png")


@dataclass(frozen=True)
class Turn:
    role: str  # assistant for the model's, tool for a tool's result, and user for an environment's
    parts: tuple[Any, ...]  # text and images, in order
    name: str | None = None  # of the tool
    is_error: bool = False
    # Of the model's own
    tool_calls: tuple[Mapping[str, Any], ...] = ()  # each its `name` and `arguments`
    is_cut_off: bool = False  # by --max_turn_length
    reward: float | None = None  # that the environment paid for it
    success: bool | None = None  # on the last of an episode that was paid: whether it was won
    token_ids: tuple[int, ...] = field(default=(), compare=False)  # as they were sampled. No record holds them

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Any]:
        return [part for part in self.parts if not isinstance(part, str)]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of its text and its pixels."""
        digest = xxhash.xxh3_128()
        for part in self.parts:
            content = part.encode(errors="replace") if isinstance(part, str) else part.tobytes()
            digest.update(f"{len(content)} {getattr(part, 'size', '')}".encode())
            digest.update(content)
        return digest.hexdigest()

    def message(self) -> dict[str, Any]:
        """Return the turn as a message, as TRL gives it to reward functions."""
        message: dict[str, Any] = {
            "role": self.role,
            **({"name": self.name} if self.name else {}),
            "content": self.text,
        }
        if self.images:
            kinds = ("text" if isinstance(part, str) else "image" for part in self.parts)
            message["content"] = [{"type": kind, kind: part} for kind, part in zip(kinds, self.parts, strict=True)]
        if self.tool_calls:
            message["content"] = CALL_BLOCK.sub("", self.text).strip()
            message["tool_calls"] = [{"type": "function", "function": dict(call)} for call in self.tool_calls]
        return message

    def described(self) -> dict[str, Any]:
        """Return the turn as a reward function finds it in `turns`. A field that does not apply is left out."""
        others = {"name": self.name, "is_error": self.is_error, "tool_calls": list(self.tool_calls)}
        others = {name: value for name, value in (others | {"cut_off": self.is_cut_off}).items() if value}
        paid = {name: value for name in ("reward", "success") if (value := getattr(self, name)) is not None}
        return {"role": self.role, "text": self.text, "images": self.images} | others | paid

    def record(self) -> dict[str, Any]:
        """Return the turn for a record, with each image's file and the offset in the text at which it stands."""
        ends = itertools.accumulate(len(part) if isinstance(part, str) else 0 for part in self.parts)
        offsets = [end for end, part in zip(ends, self.parts, strict=True) if not isinstance(part, str)]
        files = list(map(ImageFile.of, self.images))
        return self.described() | {"images": files} | ({"image_places": offsets} if offsets else {})

    @classmethod
    def from_record(cls, record: Mapping[str, Any], folder: Path) -> "Turn":
        """Read a turn from a record. Its images are paths, for `loaded` to read."""
        text, files, parts, start = record["text"], record.get("images", ()), list[Any](), 0
        for file, offset in zip(files, record.get("image_places") or itertools.repeat(0), strict=False):
            parts += [text[start:offset], folder / file]
            start = offset
        kept = tuple(part for part in (*parts, text[start:]) if part)
        calls = tuple(record.get("tool_calls", ()))
        outcome = record.get("cut_off", False), record.get("reward"), record.get("success")
        return cls(record["role"], kept, record.get("name"), record.get("is_error", False), calls, *outcome)

    def loaded(self) -> "Turn":
        parts = tuple(part if isinstance(part, str) else load_image(part) for part in self.parts)
        return replace(self, parts=parts)


def after_the_prompt(turns: Sequence[Turn]) -> Sequence[Turn]:
    """The turns without what `reset` showed, which is in the prompt too."""
    return turns[1:] if turns and turns[0].role != "assistant" else turns


def environment_reward(turns: Sequence[Sequence[Mapping[str, Any]]], **columns: Any) -> list[float | None]:
    """The reward `environment`: the sum of what was paid for an episode's turns, if anything was."""
    paid = [[turn["reward"] for turn in own or () if "reward" in turn] for own in turns]
    return [math.fsum(rewards) if rewards else None for rewards in paid]


environment_reward.__name__ = ENVIRONMENT


class ImageFile(str):
    """An image's path in a record, named by its content. It carries the file to the process that writes it."""

    png: bytes

    @classmethod
    def of(cls, image: Image.Image) -> "ImageFile":
        image.save(content := io.BytesIO(), "PNG", compress_level=1)
        file = cls(f"{IMAGE_FOLDER}/{xxhash.xxh3_128_hexdigest(content.getvalue())}.png")
        file.png = content.getvalue()
        return file


def save_images(records: Iterable[Mapping[str, Any]], folder: Path) -> None:
    """Write the images of the records' turns, and of their samples'."""
    for record in records:
        save_images(record.get("samples", ()), folder)
        for file in (file for turn in record.get("turns", ()) for file in turn["images"]):
            if isinstance(file, ImageFile) and not (path := folder / file).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_suffix(".draft").write_bytes(file.png)
                path.with_suffix(".draft").replace(path)


def saved_images(folder: Path) -> list[Path]:
    """The files that `save_images` has written there."""
    return [path for path in folder.glob(f"{IMAGE_FOLDER}/*") if _IMAGE_FILE.fullmatch(f"{IMAGE_FOLDER}/{path.name}")]


def copy_images(source: Path, target: Path) -> None:
    """Copy the saved images along with records that go from one folder to another."""
    for path in saved_images(source):
        if not (copy := target / IMAGE_FOLDER / path.name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def recorded_turns(record: Mapping[str, Any], folder: Path) -> list[Turn]:
    try:
        return [Turn.from_record(turn, folder) for turn in record.get("turns") or ()]
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"A record in {folder} has `turns` that are not each a role, a text and images.") from error


def reward_columns(turns: Sequence[Turn], environment: object = None) -> dict[str, Any]:
    """What a reward function gets of a completion in turns, beside its messages."""
    return dict(zip(REWARD_COLUMNS, ([turn.described() for turn in turns], environment), strict=True)) if turns else {}

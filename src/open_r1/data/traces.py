"""The turns of a row that is trained on in each of its replies."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from open_r1.data.chats import as_parts, tidy_chat
from open_r1.data.images import ImageSource, image_sources
from open_r1.data.turns import CALL_END, CALL_START, Turn
from open_r1.utils.errors import UsageError

_CALLERS = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's roles, whose text is a call's JSON
_ROLES = {"observation": "tool", "tool_response": "tool", **dict.fromkeys(_CALLERS, "assistant")}
_REPLIERS = ("assistant", "gpt", *_CALLERS)
_IMAGE_MARK = re.compile("(<image>)")


def split_dialogue(messages: list[Any]) -> tuple[list[Any], list[Any]]:
    """The messages before the first reply, and those from it on."""
    roles = (isinstance(one, Mapping) and str(one.get("role") or one.get("from")).lower() for one in messages)
    first = next((place for place, role in enumerate(roles) if role in _REPLIERS), len(messages))
    return messages[:first], messages[first:]


def read_trace(messages: Sequence[Any], images: Sequence[ImageSource], folder: Path) -> tuple[list[Turn], int]:
    """The turns, and how many of the row's last `images` they take: one for each mark, and each part that is empty."""
    turns = [_turn(message, folder) for message in messages]
    taken = sum(part is None for turn in turns for part in turn.parts)
    if taken > len(images):
        raise UsageError(f"its later turns have places for {taken} image(s), but the row holds {len(images)}")
    if turns[0].role != "assistant" or turns[-1].role != "assistant":
        raise UsageError("its turns after the question must start and end with a reply of the assistant")
    for turn in turns:
        if turn.role == "assistant" and (turn.images or not turn.text.strip()):
            raise UsageError("one of its replies is empty or holds an image, and a model writes only text")
    spare = iter(images[len(images) - taken :])
    filled = [tuple(next(spare) if part is None else part for part in turn.parts) for turn in turns]
    return [Turn(turn.role, parts, turn.name) for turn, parts in zip(turns, filled, strict=True)], taken


def _turn(message: Any, folder: Path) -> Turn:
    """An image that the message does not hold is None."""
    calls = (message.get("tool_calls") or ()) if isinstance(message, Mapping) else ()
    (tidy,), inline = tidy_chat([{**message, "content": message.get("content") or ""} if calls else message], "reply")
    held, role = iter(inline.get("image", ())), str(_ROLES.get(tidy["role"], tidy["role"]))
    parts: list[Any] = []
    for part in as_parts(tidy["content"]):
        if part["type"] == "video":
            raise UsageError("a turn after its first reply holds a video, and only the question may")
        if part["type"] == "image":
            parts += image_sources(next(held, None), folder) or [None]
        elif role == "assistant":
            parts.append(_tagged(part["text"]) if tidy["role"] in _CALLERS else part["text"])
        else:
            parts += [None if piece == "<image>" else piece for piece in _IMAGE_MARK.split(part["text"]) if piece]
    for call in calls:
        parts.append("\n" * any(parts) + _tagged(_as_json(call)))
    return Turn(role, tuple(parts), tidy.get("name"))


def _as_json(call: Any) -> str:
    try:
        function = call.get("function") or call
        arguments = json.loads(given) if isinstance(given := function.get("arguments") or {}, str) else given
        kept = {name: value for name, value in arguments.items() if value is not None}  # Arrow adds other rows' keys
        return json.dumps({"name": function["name"], "arguments": kept}, ensure_ascii=False)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"its tool call {call!r:.80} needs a name and an object of arguments") from error


def _tagged(call: str) -> str:
    return f"{CALL_START}\n{call.strip()}\n{CALL_END}"

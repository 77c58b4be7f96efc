"""The replies that a row holds: an answer to imitate, a chosen and a rejected one, or a trace of several turns."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import as_parts, chat_or_text, split_reply, tidy_chat
from open_r1.data.columns import Cells, unpacked
from open_r1.data.images import ImageSource, image_sources
from open_r1.data.turns import CALL_END, CALL_START, Turn, after_the_prompt
from open_r1.grading.solutions import as_text
from open_r1.utils.errors import UsageError

SIDES = ("chosen", "rejected")
_TURN_KEYS = ({"role", "content"}, {"from", "value"})
_CALLERS = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's roles, whose text is a call's JSON
_ROLES = {"observation": "tool", "tool_response": "tool", **dict.fromkeys(_CALLERS, "assistant")}
_REPLIERS = ("assistant", "gpt", *_CALLERS)
_IMAGE_MARK = re.compile("(<image>)")


def read_target(cells: Cells, last_turn: str | None, solution: Any) -> tuple[str, ...]:
    """Read the reply to imitate: a `completion`, the dialogue's last turn or the solution, after any `thinking`."""
    name, completion = cells.first(("completion",))
    answer = _reply(completion, name) if name else last_turn or ("" if solution is None else as_text(solution))
    if not answer.replace("<answer>", "").replace("</answer>", "").strip():
        raise UsageError("its answer is empty")
    thinking = cells.first(("thinking",))[1]
    if thinking is None or "</think>" in answer or "</thinking>" in answer:
        return (answer,)
    return (f"{_tagged(as_text(thinking), 'think')}\n{_tagged(answer, 'answer')}",)


def read_pair(cells: Cells, last_turn: str | None, solution: Any) -> tuple[str, ...]:
    sides = tuple(_reply(cells.first((name,))[1], name) for name in SIDES)
    if not any(sides) and (rejected := cells.get("rejected_response")):  # ms-swift's, beside a whole dialogue
        sides = (last_turn or _reply(cells.get("response"), "response"), _reply(rejected, "rejected_response"))
    for name, side in zip(SIDES, sides, strict=True):
        if not side.strip():
            raise UsageError(f"its {name} reply is missing or empty")
    if sides[0].strip() == sides[1].strip():
        raise UsageError("its chosen and rejected replies are the same")
    margin(cells)
    return sides


def dialogue_of_pair(cells: Cells) -> list[Any]:
    """The turns before the reply, where both sides are whole dialogues."""
    sides = [chat_or_text(side) for side in cells.filled(SIDES).values()]
    earlier = [side[:-1] for side in sides if isinstance(side, list) and len(side) > 1 and _is_turn(side[0])]
    if len(earlier) == 2 and tidy_chat(earlier[0]) != tidy_chat(earlier[1]):
        raise UsageError("its chosen and rejected dialogues differ before their last turn, so they share no prompt")
    return earlier[0] if earlier else []


def margin(cells: Cells) -> float:
    """Read the margin by which a reward model should prefer the chosen side."""
    given = cells.first(("margin",))[1] or 0
    try:
        value = float(given)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise UsageError(f"its margin {given!r:.60} is not a number")
    return value


@dataclass(frozen=True)
class Replies:
    """What a trainer reads from each row, beside its prompt."""

    read: Callable[[Cells, str | None, Any], tuple[str, ...]]
    count: int
    answer_columns: tuple[str, ...] = ()  # the data needs one of these, or a solution
    sides: tuple[str, ...] = ()  # the data needs each of these, which may hold whole dialogues
    every_turn: bool = False  # of a dialogue is a reply, and not only its last

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that replies are read from, beside a dialogue and a solution."""
        return (*SIDES, "response", "rejected_response", "margin") if self.sides else (*self.answer_columns, "thinking")

    def dialogue(self, cells: Cells) -> list[Any]:
        """The turns before the reply, if the row's sides hold them."""
        return dialogue_of_pair(cells) if self.sides else []


ANSWER = Replies(read_target, 1, answer_columns=("completion",))
PAIR = Replies(read_pair, 2, sides=SIDES)
REPLIES_OF = {"grpo": None, "ppo": None, "distill": None, "sft": ANSWER, "dpo": PAIR, "reward-model": PAIR}
EVERY_ANSWER = replace(ANSWER, every_turn=True)


def replies_of(command: str, args: Any) -> Replies | None:
    return EVERY_ANSWER if getattr(args, "assistant_only_loss", False) else REPLIES_OF[command]


def _reply(cell: Any, name: str) -> str:
    turns = unpacked(cell)
    *earlier, last = turns if isinstance(turns, list) and turns else [turns]
    if not _is_turn(last):
        if isinstance(cell, str) or cell is None:
            return cell or ""
        if isinstance(last, Mapping) and (last.keys() & {"role", "from"} or last.keys() >= {"type", "text"}):
            raise UsageError(f"its {name} must be text, or messages that each have a role and a content")
        return as_text(cell)
    chat = tidy_chat([*earlier, last], name)[0]
    if chat[-1]["role"] != "assistant":
        raise UsageError(f"its {name} chat ends on a turn of the {chat[-1]['role']}, not of the assistant")
    if earlier and (name not in SIDES or chat[0]["role"] == "assistant"):
        advice = "Put the others in its prompt" + (", or add --assistant_only_loss" if name == "completion" else "")
        raise UsageError(f"its {name} has several turns, and only the last would be read. {advice}")
    if any(part["type"] != "text" for part in as_parts(chat[-1]["content"])):
        raise UsageError(f"its {name} reply holds an image or a video, and a model writes only text")
    return split_reply(chat)[1] or ""


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and any(value.keys() >= keys for keys in _TURN_KEYS)


def _tagged(text: str, tag: str) -> str:
    opening, closing = ("" if mark in text else mark for mark in (f"<{tag}>", f"</{tag}>"))
    return f"{opening}{text.strip()}{closing}"


def split_dialogue(messages: list[Any]) -> tuple[list[Any], list[Any]]:
    """The messages before the first reply, and those from it on."""
    roles = (isinstance(one, Mapping) and str(one.get("role") or one.get("from")).lower() for one in messages)
    first = next((index for index, role in enumerate(roles) if role in _REPLIERS), len(messages))
    return messages[:first], messages[first:]


def read_trace(messages: Sequence[Any], images: Sequence[ImageSource], folder: Path) -> tuple[list[Turn], int]:
    """Read the turns, and count the row's last `images` that they take: one for each mark, and each empty part."""
    turns = [_turn(message, folder) for message in messages]
    taken = sum(part is None for turn in turns for part in turn.parts)
    if taken > len(images):
        raise UsageError(f"its later turns have places for {taken} image(s), but the row holds {len(images)}")
    if after_the_prompt(turns)[0].role != "assistant" or turns[0].role == "tool" or turns[-1].role != "assistant":
        raise UsageError("its turns after the question must start and end with a reply of the assistant")
    for turn in turns:
        if turn.role == "assistant" and (turn.images or not turn.text.strip()):
            raise UsageError("one of its replies is empty or holds an image, and a model writes only text")
    spare = iter(images[len(images) - taken :])
    filled = [tuple(next(spare) if part is None else part for part in turn.parts) for turn in turns]
    return [Turn(turn.role, parts, turn.name) for turn, parts in zip(turns, filled, strict=True)], taken


def _turn(message: Any, folder: Path) -> Turn:
    """Read a message as a turn. An image that the message does not hold is None."""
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
            parts.append(_tagged_call(part["text"]) if tidy["role"] in _CALLERS else part["text"])
        else:
            parts += [None if piece == "<image>" else piece for piece in _IMAGE_MARK.split(part["text"]) if piece]
    for call in calls:
        parts.append(("\n" if any(parts) else "") + _tagged_call(_as_json(call)))
    return Turn(role, tuple(parts), tidy.get("name"))


def _as_json(call: Any) -> str:
    try:
        function = call.get("function") or call
        arguments = json.loads(given) if isinstance(given := function.get("arguments") or {}, str) else given
        kept = {name: value for name, value in arguments.items() if value is not None}  # Arrow adds other rows' keys
        return json.dumps({"name": function["name"], "arguments": kept}, ensure_ascii=False)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"its tool call {call!r:.80} needs a name and an object of arguments") from error


def _tagged_call(call: str) -> str:
    return f"{CALL_START}\n{call.strip()}\n{CALL_END}"

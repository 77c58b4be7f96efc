"""The replies that a row holds: an answer to imitate, or a chosen and a rejected one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from open_r1.data.chats import chat_or_text, split_reply, tidy_chat
from open_r1.data.columns import Cells, unpacked
from open_r1.errors import UsageError
from open_r1.rewards.solutions import as_text

SIDES = ("chosen", "rejected")
_TURN_KEYS = ({"role", "content"}, {"from", "value"})


def read_answer(cells: Cells, last_turn: str | None, solution: Any) -> tuple[str, ...]:
    """A `completion`, or else the dialogue's last turn, or else the solution; after the `thinking`, if there is any."""
    name, completion = cells.first(("completion",))
    answer = _reply(completion, name) if name else last_turn or ("" if solution is None else as_text(solution))
    if not answer.replace("<answer>", "").replace("</answer>", "").strip():
        raise UsageError("its answer is empty")
    thinking = cells.first(("thinking",))[1]
    if thinking is None or "</think>" in answer:
        return (answer,)
    return (f"{_tagged(as_text(thinking), 'think')}\n{_tagged(answer, 'answer')}",)


def read_pair(cells: Cells, last_turn: str | None, solution: Any) -> tuple[str, ...]:
    sides = tuple(_reply(cells.first((name,))[1], name) for name in SIDES)
    for name in (name for name, side in zip(SIDES, sides, strict=True) if not side):
        raise UsageError(f"its {name} reply is missing or empty")
    if sides[0] == sides[1]:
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
    """By how much a reward model should prefer the chosen side."""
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


ANSWER = Replies(read_answer, 1)
PAIR = Replies(read_pair, 2)
REPLIES_OF = {"grpo": None, "ppo": None, "sft": ANSWER, "dpo": PAIR, "reward-model": PAIR}


def _reply(cell: Any, name: str) -> str:
    turns = unpacked(cell)
    last = turns[-1] if isinstance(turns, list) and turns else turns
    if not _is_turn(last):
        return "" if cell is None else as_text(cell)
    chat, images = tidy_chat([last], name)
    if chat[0]["role"] != "assistant":
        raise UsageError(f"its {name} chat ends on a turn of the {chat[0]['role']}, not of the assistant")
    if images or any(part["type"] == "image" for part in chat[0]["content"] if isinstance(part, dict)):
        raise UsageError(f"its {name} reply holds an image, and a model writes only text")
    return split_reply(chat)[1] or ""


def _is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and any(value.keys() >= keys for keys in _TURN_KEYS)


def _tagged(text: str, tag: str) -> str:
    return text if f"<{tag}>" in text else f"<{tag}>{text}</{tag}>"

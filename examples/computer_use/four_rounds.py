"""The history of Qwen's computer use: the last four rounds with their screens, and a line for each older action.

--history_func examples/computer_use/four_rounds.py:four_rounds
"""

from typing import Any

ROUNDS = 4


def four_rounds(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    older = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"][:-ROUNDS]
    if not older:
        return turns
    task = turns[0]["text"] if turns[0]["role"] == "user" else ""  # what `reset` said stays, without its screen
    actions = (turns[index]["text"].rpartition("</think>")[2].strip() for index in older)
    lines = [f"Step {number}: {action}" for number, action in enumerate(actions, start=1)]
    return [{"role": "user", "text": "\n".join([task, "Previous actions:", *lines])}, *turns[older[-1] + 1 :]]

"""The passage and the system message that a row keeps in columns beside its question."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from open_r1.data.chats import Chat, texts, with_texts
from open_r1.data.columns import Cells, ColumnNames, kind_of, unpacked
from open_r1.grading.finding import find_answers
from open_r1.grading.solutions import as_text, solution_text
from open_r1.grading.verdict import grade
from open_r1.utils.errors import UsageError

_LEADING_MARKS = re.compile(r"\s*(?:<(?:image|video)>\s*)*")
_SENTENCE = re.compile(r"\S+(?:\s+\S+){3}|\S\s+\S+[.!?:]\s*$|[\u3002\uff01\uff1f]|[\u4e00-\u9fff]{8}")


def read_passages(
    cells: Cells, names: ColumnNames, left_out: Collection[str], solution: Any, options: Sequence[str]
) -> dict[str, str]:
    """Return the row's passages by column, without the columns in `left_out`."""
    passages = {}
    for name, cell in cells.filled([name for name in names.passages if name.lower() not in left_out]).items():
        items = unpacked(cell)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            text = "\n".join(item.strip() for item in items)
        elif names.passage_column or (isinstance(cell, str) and not isinstance(items, dict)):
            text = as_text(cell)
        else:  # an object may be anything, the answer's record included
            continue
        if text.strip() in ("", "nan") or kind_of(text):
            continue
        if not names.passage_column and solution is not None and _gives_away(text, solution, options):
            raise UsageError(
                f"its {name} would be shown to the model, and states the solution. "
                f"Pass --passage_column none to hide it, or --passage_column {name} to show it"
            )
        passages[name] = text
    return passages


def with_passages(chat: Chat, passages: Sequence[str]) -> Chat:
    """Put each passage that the chat lacks before its first question, but after the images that lead it."""
    first = next((place for place, turn in enumerate(chat) if turn["role"] == "user"), None)
    if not passages or first is None or not (asked := texts([chat[first]])):
        return chat
    held, lacking = _spaced(" ".join(texts(chat))), ""
    for passage in passages:
        if _spaced(passage) not in held:
            held, lacking = f"{held} {_spaced(passage)}", f"{lacking}{passage}\n"
    question = _LEADING_MARKS.sub(lambda marks: marks[0] + lacking, asked[0], count=1)
    return [*chat[:first], *with_texts([chat[first]], [question, *asked[1:]]), *chat[first + 1 :]]


def is_sentence(cell: Any) -> bool:
    """Whether a cell reads as a message, and not as a label such as "Windows" or "nervous system"."""
    return isinstance(cell, str) and bool(_SENTENCE.search(cell[:200]))


def _gives_away(passage: str, solution: Any, options: Sequence[str]) -> bool:
    """Whether the passage is the solution, or would be paid for an answer that it boxes or declares."""
    is_marked = "\\boxed" in passage or any(answer.is_declared for answer in find_answers(passage))
    is_bare = passage.strip("($). ").lower() == solution_text(solution).lower()
    return is_bare or (is_marked and grade(passage, solution, options).correct)


def _spaced(text: str) -> str:
    return " ".join(text.split())

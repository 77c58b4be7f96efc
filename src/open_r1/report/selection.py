"""Choosing the rollouts that a page has room for, and putting them in the form that browser.js reads.

Whole rows are chosen, so that each can be followed over time.
"""

import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from open_r1.data.recorded import columns_of
from open_r1.data.turns import Turn, recorded_turns
from open_r1.grading.solutions import as_text, solution_text
from open_r1.grading.verdict import extract_answer
from open_r1.report.pictures import Pictures
from open_r1.report.reading import SOLVED_AT, GroupIndex, RunRecords, completions_of, is_number
from open_r1.utils.files import Record

# For a whole page.
MOST_BYTES = 15_000_000
MOST_COMPLETIONS = 20_000
_MAX_LISTED = 1000  # of the rows never solved
_LONGEST_TEXT = 8000
_FEWEST_ROWS = 50  # in a run that repeats a few rows many times, each gives up some of its groups


@dataclass(frozen=True)
class Selection:
    data: dict[str, Any]
    notes: list[str]  # what was sampled, and what is missing


def select(run: RunRecords, pictures: Pictures, share: float) -> Selection:
    by_row: dict[int, list[GroupIndex]] = defaultdict(list)
    for group in run.groups:
        by_row[group.row].append(group)
    unsolved = _never_solved(run, by_row)
    listed = [_listing(run, row, by_row[row]) for row in unsolved[: int(_MAX_LISTED * share)]]
    room, completions_left = MOST_BYTES * share - len(script_json(listed)), MOST_COMPLETIONS * share
    for_a_row = (budget / min(len(by_row) or 1, _FEWEST_ROWS) for budget in (room, completions_left))
    bytes_for_a_row, completions_for_a_row = for_a_row

    rows: dict[int, Any] = {}
    never_solved = set(unsolved)
    groups: list[dict[str, Any]] = []
    crops: list[str] = []
    for row in _in_order_of_interest(run, list(by_row), unsolved):
        if completions_left <= 0 or not pictures.has_time:
            break
        prompt = run.prompts.get(row, {"row": row})
        row_groups, size, count = [], 0, 0
        for group in _spread_out(by_row[row]):
            known = len(pictures.crops)
            row_groups.append(_group(run, group, pictures))
            size += len(script_json(row_groups[-1])) + sum(map(len, pictures.crops[known:]))
            count += len(group.lines)
            if size > bytes_for_a_row or count >= completions_for_a_row:
                break
        described = _listing(run, row, by_row[row], _LONGEST_TEXT) | {"pictures": pictures.of(prompt)}
        described |= {"missing": pictures.missing.get(row), "neverSolved": row in never_solved}
        if (room := room - size - len(script_json(described))) < 0:
            break
        rows[row], completions_left = described, completions_left - count
        groups, crops = groups + row_groups, list(pictures.crops)
    groups.sort(key=lambda group: (group["step"], group["row"]))
    data: dict[str, Any] = {
        "name": run.name,
        "rewards": run.reward_names,
        "deciding": run.deciding_rewards,
        "decidedBy": _decided_by(run, [group for row in unsolved or by_row for group in by_row[row]]),
        "solvedAt": SOLVED_AT,
        "isGame": any(group.is_won is not None for group in run.groups),
    }
    data |= {"rows": rows, "groups": groups, "neverSolved": listed, "neverSolvedCount": len(unsolved)}
    return Selection(data | {"rowCount": len(by_row), "crops": crops}, _notes(run, rows, groups, len(by_row)))


def script_json(content: Any) -> bytes:
    """JSON that cannot end the script element around it."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def _never_solved(run: RunRecords, by_row: dict[int, list[GroupIndex]]) -> list[int]:
    """The rows that no rollout solved, with those that were tried most first."""
    if games := {row: won for row, own in by_row.items() if (won := [g.is_won for g in own if g.is_won is not None])}:
        return sorted((row for row, won in games.items() if not any(won)), key=lambda row: (-len(games[row]), row))
    names = run.deciding_rewards
    best = {
        row: [group.best[name] for group in groups if (name := group.first_of(names))] for row, groups in by_row.items()
    }
    unsolved = [row for row, rewards in best.items() if rewards and max(rewards) < SOLVED_AT]
    return sorted(unsolved, key=lambda row: (-len(best[row]), row))


def _decided_by(run: RunRecords, groups: Sequence[GroupIndex]) -> list[str]:
    names = run.deciding_rewards
    used = {group.first_of(names) for group in groups}
    return [name for name in names if name in used]


def _in_order_of_interest(run: RunRecords, rows: list[int], unsolved: list[int]) -> list[int]:
    """Some of the newest rows, then rows at random. One place in five goes to a row that was never solved."""
    random.Random(0).shuffle(rows)
    turns = itertools.zip_longest(*(rows[start::4] for start in range(4)), unsolved)
    newest = [group.row for group in run.groups[-8:]]
    return [row for row in dict.fromkeys(itertools.chain(newest, *turns)) if row is not None]


def _spread_out(groups: Sequence[GroupIndex]) -> Iterator[GroupIndex]:
    """Order groups so that any prefix spans the run: the last and the first, then ever finer steps between them."""
    strides = (2**power for power in reversed(range(len(groups).bit_length())))
    indexes = itertools.chain([len(groups) - 1], *(range(0, len(groups), stride) for stride in strides))
    return (groups[index] for index in dict.fromkeys(indexes))


def _listing(run: RunRecords, row: int, groups: Sequence[GroupIndex], longest: int = 160) -> dict[str, Any]:
    prompt = run.prompts.get(row, {})
    solution = prompt.get("solution")
    return {
        "row": row,
        "question": _shortened(str(prompt.get("question", "(not recorded)")) or _level(prompt), longest),
        "solution": None if solution is None else _shortened(solution_text(solution) or as_text(solution), longest),
        "tries": sum(len(group.lines) for group in groups),
        "groups": len(groups),
    }


def _level(prompt: Record) -> str:
    """Name a row that has no question by its columns."""
    return ", ".join(f"{name} {as_text(value)}" for name, value in columns_of(prompt).items())


def _group(run: RunRecords, group: GroupIndex, pictures: Pictures) -> dict[str, Any]:
    completions = [
        {
            "text": _shortened(record["completion"], _LONGEST_TEXT),
            "answer": (answer := extract_answer(record["completion"])) and _shortened(answer, 160),
            "rewards": [_rounded(record["rewards"].get(name)) for name in run.reward_names],
            "advantage": None if record.get("left_out") else _rounded(record.get("advantage")),
        }
        | _earlier_turns(record, group, pictures)
        for record in completions_of(group)
    ]
    return {"step": group.step, "row": group.row, "completions": completions}


def _earlier_turns(record: Record, group: GroupIndex, pictures: Pictures) -> dict[str, Any]:
    """Return the turns before the last, which is the completion's text, and what that one earned."""
    recorded = recorded_turns(record, group.lines[0][0].parent)
    turns = [
        {
            "role": turn.name or turn.role,
            "kind": "error" if turn.is_error else "written" if turn.role == "assistant" else "observed",
            "text": _shortened(turn.text, _LONGEST_TEXT // 4),
            "crops": pictures.of_turn(turn, group.row),
        }
        | _verdicts(turn)
        for turn in recorded[:-1]
    ]
    return ({"turns": turns} if turns else {}) | (_verdicts(recorded[-1]) if recorded else {})


def _verdicts(turn: Turn) -> dict[str, Any]:
    verdicts = {"reward": _rounded(turn.reward), "won": turn.success, "cutOff": turn.is_cut_off or None}
    return {name: value for name, value in verdicts.items() if value is not None}


def _rounded(value: Any) -> float | None:
    return float(f"{value:.4g}") if is_number(value) else None


def _shortened(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]} [… {len(text) - longest:,} characters left out …] {text[-longest // 2 :]}"


def _notes(run: RunRecords, rows: dict[int, Any], groups: Sequence[dict[str, Any]], row_count: int) -> list[str]:
    shown, total = sum(len(group["completions"]) for group in groups), sum(len(group.lines) for group in run.groups)
    notes = [f"All {total:,} rollouts are here."]
    if shown < total:
        notes = [
            f"Sampled: {shown:,} of {total:,} rollouts are here, in whole groups, from {len(rows):,} of {row_count:,} "
            "rows. They are the newest rows and others at random, with one place in five for a row that was never "
            "solved. The curves, the findings and the count of rows never solved use the whole run."
        ]
    if reasons := [row["missing"] for row in rows.values() if row["missing"]]:
        notes.append(
            f"{len(reasons):,} of these rows lack a picture, the first because {reasons[0].rstrip('.')}. "
            "open-r1 report takes --dataset_name and --image_folder for data that has moved."
        )
    return notes

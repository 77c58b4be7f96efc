"""A run folder as the report needs it. The run may be writing, or may have been killed in the middle of a line."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from open_r1.rewards.lookup import ABOUT_FORM
from open_r1.runs.folder import RunFolder
from open_r1.runs.history import describe_changes
from open_r1.runs.provenance import Training, by_seed
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record, read_mapping, settings_of

SOLVED_AT = 0.5  # of the deciding reward, as in `open-r1 eval`
_IDS = b'"completion_ids":'


@dataclass
class GroupIndex:
    """Where a group's completions stand in the files. A long run's text would not fit in a page, so it stays there."""

    step: int
    row: int
    lines: list[tuple[Path, int]] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)  # of each reward
    is_won: bool | None = None  # by any of its episodes, if an environment paid them

    def first_of(self, rewards: Sequence[str]) -> str | None:
        """Return the first of the rewards that applies to this group."""
        return next((name for name in rewards if name in self.best), None)


@dataclass
class RunRecords:
    name: str
    folder: Path
    settings: dict[str, Any] = field(default_factory=dict)
    summary: Record = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)  # the step of each digest that it has saved
    is_version_1: bool = True  # which kept none
    metrics: list[Record] = field(default_factory=list)  # of training and of validation, by step
    prompts: dict[int, Record] = field(default_factory=dict)
    groups: list[GroupIndex] = field(default_factory=list)
    reward_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what changed on the way, and what could not be read
    about: Record = field(default_factory=dict)  # all of run.json

    def series(self, metric: str) -> tuple[list[int], list[float]]:
        points = [(record["step"], record[metric]) for record in self.metrics if is_number(record.get(metric))]
        return [step for step, _ in points], [value for _, value in points]

    @property
    def steps_done(self) -> int:
        return max((record["step"] for record in self.metrics), default=0)

    @property
    def completions_in_a_step(self) -> float | None:
        recorded = sum(len(group.lines) for group in self.groups) / max(self.steps_done, 1)
        return self.summary.get("completions_per_step") or recorded or None

    @property
    def deciding_rewards(self) -> list[str]:
        """The rewards that judge answers. The first of these that applies to a row says whether it is solved."""
        names = [name for name in self.reward_names if not name.startswith(ABOUT_FORM)]
        return sorted(names, key=lambda name: not name.startswith(("accuracy", "iou")))

    @property
    def deciding_reward(self) -> str | None:
        return next(iter(self.deciding_rewards), None)


def read_run(folder: Path, name: str, with_rollouts: bool = True) -> RunRecords:
    files, run = RunFolder(folder), RunRecords(name, folder)
    if not (files.run.is_file() or files.metrics.is_file()):
        inside = [str(found.parent) for found in sorted(folder.glob("*/run.json"))[:5]]
        advice = f"Did you mean {', '.join(inside)}?" if inside else "Name the --output_dir of a training run."
        raise UsageError(f"{folder} holds no run.json or metrics.jsonl. {advice}")
    if files.run.is_file():
        content = read_mapping(files.run)
        run.settings, run.summary = settings_of(content, files.run), content.get("summary") or {}
        run.about = content
        run.is_version_1 = content.get("format_version", 1) == 1
        run.notes += [f"After step {c['step']}: {describe_changes(c['settings'])}." for c in content.get("changes", ())]
    run.weights = {r.get("weights", ""): r["step"] for _, r in _records(files.weights, run.notes, _has_whole("step"))}
    for file in (files.metrics, files.eval_metrics):
        run.metrics += (record for _, record in _records(file, run.notes, _has_whole("step")))
    run.metrics.sort(key=lambda record: record["step"])

    if not with_rollouts:
        return run
    groups: dict[tuple[int, int], GroupIndex] = {}
    names = dict.fromkeys(
        key[8:-5] for logged in run.metrics for key in logged if key[:8] + key[-5:] == "rewards//mean"
    )
    for file in sorted(files.rollouts.parent.glob("*.jsonl")):
        for offset, record in _records(file, run.notes, _is_rollout):
            if (group := groups.get(key := (record["step"], record["row"]))) is None:
                group = groups[key] = GroupIndex(*key)
            group.lines.append((file, offset))
            if (success := _success(record)) is not None:
                group.is_won = bool(group.is_won or success)
            for reward, value in record["rewards"].items():
                names[reward] = None
                if is_number(value):
                    group.best[reward] = max(value, group.best.get(reward, value))
    run.groups, run.reward_names = [groups[key] for key in sorted(groups)], list(names)
    # After the rollouts: a running job describes a row before it records the row's completions.
    for file in sorted(files.prompts.parent.glob("*.jsonl")):
        run.prompts |= {record["row"]: record for _, record in _records(file, run.notes, _has_whole("row"))}
    return run


def _success(rollout: Record) -> bool | None:
    turns = rollout.get("turns")
    return turns[-1].get("success") if turns and isinstance(turns, list) and isinstance(turns[-1], dict) else None


def seed_groups(runs: Sequence[RunRecords]) -> list[list[int]]:
    """Group the indexes of the runs that differ only in their seed."""
    return by_seed(range(len(runs)), lambda index: Training.of_run(runs[index].about, step=None))


def completions_of(group: GroupIndex) -> list[Record]:
    records = []
    for path, offset in group.lines:
        with path.open("rb") as file:
            file.seek(offset)
            records.append(json.loads(file.readline()))
    return records


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _records(path: Path, notes: list[str], is_sound: Callable[[Any], bool]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its offset in the file, and without its token ids, which are most of the parsing."""
    if not path.is_file():
        return
    offset, damaged = 0, []
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            before, found, after = line.partition(_IDS)
            has_ids = found and after.lstrip().startswith(b"[")
            try:
                record = json.loads(before + found + b"[]" + after.partition(b"]")[2] if has_ids else line)
            except (ValueError, RecursionError):
                record = None
            if is_sound(record):
                yield offset, record
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
            elif line.strip():
                notes.append(f"The last line of {_short(path)} is half written, and is left out.")
            offset += len(line)
    if damaged:
        notes.append(f"{len(damaged):,} damaged line(s) of {_short(path)} are left out, the first being {damaged[0]}.")


def _short(path: Path) -> str:
    return f"{path.parent.name}/{path.name}" if path.parent.name in ("prompts", "rollouts") else path.name


def _has_whole(name: str) -> Callable[[Any], bool]:
    return lambda record: isinstance(record, dict) and isinstance(record.get(name), int)


def _is_rollout(record: Any) -> bool:
    kinds = {"step": int, "row": int, "completion": str, "rewards": dict}
    return isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in kinds.items())

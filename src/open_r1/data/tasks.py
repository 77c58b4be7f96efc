"""Tasks: the template, rewards and weights that some rows have in place of the run's."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import Template, template_text
from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.files import read_mapping


@dataclass(frozen=True)
class Task:
    """A task's prompt and reward settings. Those that are None fall back to the run's."""

    question_template: str | None = None
    system_prompt: str | None = None
    reward_funcs: tuple[str, ...] | None = None
    reward_weights: tuple[float, ...] | None = None

    def over(self, other: "Task") -> "Task":
        """Fill in these settings from the other's. Weights stay with the rewards that they were given for."""
        other = replace(other, reward_weights=None) if self.reward_funcs else other
        return replace(other, **self.record())

    def template(self, run: Template | None) -> Template | None:
        if self.question_template is None and self.system_prompt is None:
            return run
        run = run or Template()
        system_prompt = run.system_prompt if self.system_prompt is None else self.system_prompt or None
        return Template(self.question_template or run.question, system_prompt)

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


NO_TASK = Task()
_LONGEST_NAME = 100
TASK_KEYS = [field.name for field in fields(Task)]


def task_name(cell: Any) -> str | None:
    """A cell as a task's name. None for what cannot be a name, as where a `task` column holds whole instructions."""
    name = str(cell).strip() if isinstance(cell, str | int | float) else ""
    return name if 0 < len(name) <= _LONGEST_NAME else None


def read_tasks(given: Any, where: str = "--tasks", folder: Path = Path()) -> dict[str, Task]:
    """Tasks by name, from a mapping, its JSON, or a file of it. Paths in a file are relative to that file."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except json.JSONDecodeError as error:
            raise UsageError(f"{where} is not valid JSON ({error.msg}).") from error
    elif isinstance(given, str):
        path = folder / Path(given).expanduser()
        content = read_mapping(path)
        return read_tasks(content.get("tasks", content), str(path), path.parent)
    if not isinstance(given, Mapping | None):
        raise UsageError(f"{where}: `tasks` must map each task's name to its settings.")
    return {
        str(name): read_task(settings or {}, f"{where}: task {name}", folder)
        for name, settings in (given or {}).items()
    }


def read_task(settings: Any, where: str, folder: Path) -> Task:
    if not isinstance(settings, Mapping):
        raise UsageError(f"{where} must map some of {', '.join(TASK_KEYS)} to values.")
    if unknown := settings.keys() - TASK_KEYS:
        key = unknown.pop()
        raise UsageError(f"{where}: unknown key {key}.{suggestion(str(key), TASK_KEYS)} Use {', '.join(TASK_KEYS)}.")
    template, system_prompt, names, weights = (settings.get(key) for key in TASK_KEYS)
    if not isinstance(template, str | None) or not isinstance(system_prompt, str | None):
        raise UsageError(f"{where}: a template and a system prompt are text. Put one that starts with {{ in quotes.")
    try:
        task = Task(
            template and template_text(template, folder),
            system_prompt,
            None if names is None else tuple(_beside(str(name), folder) for name in _listed(names)),
            None if weights is None else tuple(float(weight) for weight in _listed(weights)),
        )
        task.template(None)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{where}: {error}") from error
    if task.reward_funcs == () or not all(map(math.isfinite, task.reward_weights or ())):
        raise UsageError(f"{where} needs at least one of reward_funcs, and finite reward_weights.")
    return task


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else str(value).split()


def _beside(reward: str, folder: Path) -> str:
    file, _, function = reward.rpartition(":")
    if file.endswith(".py"):
        return f"{(folder / Path(file).expanduser()).absolute()}:{function}"
    return str((folder / reward).absolute()) if "/" in reward else reward

"""A `data_config` YAML: VLM-R1's list of datasets, each with a share of its rows."""

import logging
import math
import random
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from open_r1.data.columns import ColumnNames
from open_r1.data.images import is_file
from open_r1.data.sources import Source, SourceRequest, may_be_on_the_hub, open_sources
from open_r1.data.tasks import TASK_KEYS, read_task, read_tasks
from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.files import read_mapping

logger = logging.getLogger(__name__)

MIX_IN_A_FOLDER = "data_config.yaml"
_COLUMN_KEYS = [field.name for field in fields(ColumnNames)]
_KEYS = ["json_path", "image_folder", "sampling_strategy", "config", "split", *_COLUMN_KEYS, "task", *TASK_KEYS]
_STRATEGY = re.compile(r"(first|end|random) ?: ?(?:(\d+)|(\d+(?:\.\d+)?) ?%)")


def mix_file(name: str | Path) -> Path | None:
    """Return the mix that a name stands for, if any: a YAML file, or a folder that `open-r1 filter` wrote."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    return path / MIX_IN_A_FOLDER if is_file(path / MIX_IN_A_FOLDER) else None


def open_mix(path: Path, request: SourceRequest) -> list[Source]:
    """Open each source of a mix file. An entry's own settings win over those in `request`."""
    mix = read_mapping(path)
    if mix.keys() - {"tasks"} != {"datasets"} or not isinstance(mix["datasets"], list):
        raise UsageError(
            f"{path} must hold `datasets`, with a list of entries that each have a `json_path`, and at most `tasks`."
        )
    tasks, sources = read_tasks(mix.get("tasks"), str(path), path.parent), []
    for given in mix["datasets"]:
        entry = _checked(given, path)
        settings = read_task({key: given.get(key) for key in TASK_KEYS}, f"{path}: {entry['json_path']}", path.parent)
        opened = _open_entry(entry, path, request)
        sources += [replace(source, task=entry.get("task"), settings=settings, tasks=tasks) for source in opened]
    return sources


def _checked(entry: Any, path: Path) -> dict[str, str]:
    if not isinstance(entry, dict) or not entry.get("json_path"):
        raise UsageError(f"{path}: every entry needs a `json_path`, and this one has none: {entry}.")
    if unknown := entry.keys() - _KEYS:
        key = unknown.pop()
        raise UsageError(f"{path}: unknown key {key}.{suggestion(str(key), _KEYS)} An entry takes {', '.join(_KEYS)}.")
    return {key: str(value).strip() for key, value in entry.items() if value is not None}


def _open_entry(entry: dict[str, str], path: Path, request: SourceRequest) -> list[Source]:
    def beside_the_mix(name: str) -> Path:
        return path.parent / Path(name.replace("\\", "/")).expanduser()

    name, local = entry["json_path"], beside_the_mix(entry["json_path"])
    if mix_file(local):
        raise UsageError(f"{path}: {name} is another mix. List its entries here.")
    entry_request = SourceRequest(
        request.split.fixed_at(entry["split"], f"{path}: {name}") if "split" in entry else request.split,
        entry.get("config", request.config),
        str(beside_the_mix(entry["image_folder"])) if "image_folder" in entry else request.image_folder,
        replace(request.columns, **{key: entry[key] for key in _COLUMN_KEYS if key in entry}),
        f"`config` in {path}",
    )
    sources = open_sources(name if may_be_on_the_hub(name) and not local.exists() else str(local), entry_request)
    strategy = entry.get("sampling_strategy", "all").lower()
    if strategy == "all":
        return sources
    chosen = _sample(strategy, sum(len(source.rows) for source in sources), f"{path}: {name}")
    start = 0
    for index, source in enumerate(sources):
        end = start + len(source.rows)
        sources[index] = replace(source, selected=[row - start for row in chosen if start <= row < end])
        start = end
    return sources


def _sample(strategy: str, rows: int, entry: str) -> Sequence[int]:
    parsed = _STRATEGY.fullmatch(strategy)
    if parsed is None or not float(parsed[2] or parsed[3]):
        raise UsageError(
            f"{entry} has the sampling_strategy {strategy}. Use all, first:N, end:N or random:N, "
            "where N is a number of rows or a percentage above 0."
        )
    count = int(parsed[2]) if parsed[2] else math.ceil(rows * Fraction(parsed[3]) / 100)
    if count > rows:
        logger.warning(f"{entry} has {rows} rows, fewer than {strategy} asks for. Taking them all.")
        count = rows
    if parsed[1] == "random":  # a fixed seed, so that every rank, run and check sees the same rows
        return sorted(random.Random(0).sample(range(rows), count))
    return range(count) if parsed[1] == "first" else range(rows - count, rows)

"""Writing some rows of any data to a folder, which is then read as those rows were, with no flags."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from open_r1.data.conventions import Conventions
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.data.mixes import MIX_IN_A_FOLDER, open_mix
from open_r1.data.recorded import is_plain
from open_r1.data.sources import Source, SourceRequest
from open_r1.data.tables import ArrowTable
from open_r1.data.tasks import NO_TASK
from open_r1.utils.errors import UsageError
from open_r1.utils.files import write_records, write_text


def write_subset(examples: Examples, rows: Sequence[int], folder: Path, needs_question: bool = True) -> None:
    """Write a file for each source, with its own columns, and a mix that says how each is read.

    Embedded images and videos are copied. Those in files of their own stay where they are.
    """
    by_source, with_files = defaultdict(list), set()
    for row in rows:
        example, index = examples[row], examples.source_index(row)
        by_source[index].append(example.place.source_row)
        if not all(isinstance(media, bytes) for media in (*example.images, *example.videos)):
            with_files.add(index)
    entries = []
    for number, (index, own) in enumerate(by_source.items(), start=1):
        stem = folder / ("train" if len(by_source) == 1 else f"train-{number}")
        entries.append(_written(source := examples.sources[index], own, stem))
        if index in with_files:
            entries[-1]["image_folder"] = str(source.image_folder.absolute())
    tasks = {name: task.record() for source in examples.sources for name, task in source.tasks.items()}
    mix = {"datasets": entries, **({"tasks": tasks} if tasks else {})}
    write_text(folder / MIX_IN_A_FOLDER, yaml.safe_dump(mix, sort_keys=False, allow_unicode=True))

    # How a row is read can depend on the rows around it, so that is tried and not assumed.
    sources = open_mix(folder / MIX_IN_A_FOLDER, SourceRequest())
    written = Examples(sources, examples.template, tasks=examples.tasks, needs_question=needs_question)
    for row, copy in zip(rows, written, strict=True):
        if _as_trained_on(copy) != _as_trained_on(examples[row]):
            raise UsageError(f"Without the other rows, {examples[row].place} would be read in another way.")


def _written(source: Source, rows: Sequence[int], stem: Path) -> dict[str, Any]:
    """Write a source's rows, and return their entry in the mix."""
    conventions = Conventions(source)
    if isinstance(source.rows, ArrowTable) and not all(is_plain(source.rows[row]) for row in rows):
        source.rows.dataset.select(rows).to_parquet(file := stem.with_suffix(".parquet"))
    else:
        write_records(file := stem.with_suffix(".jsonl"), (conventions.on_its_own(source.rows[row]) for row in rows))
    columns = replace(source.columns, **conventions.as_flags())
    task = source.task or (None if source.settings == NO_TASK else Path(source.name).stem)
    entry = {"json_path": file.name, "task": task}
    return {
        key: value for key, value in (entry | asdict(columns) | source.settings.record()).items() if value is not None
    }


def _as_trained_on(example: Example) -> tuple[Any, ...]:
    return example.prompt, example.solution, example.options, example.images, example.videos, example.task

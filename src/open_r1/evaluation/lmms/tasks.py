"""Finding lmms-eval's tasks by name, and loading them with their data."""

import copy
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loguru
import tenacity
import xxhash
from huggingface_hub import get_token
from lmms_eval.evaluator_utils import get_task_list
from lmms_eval.tasks import TaskManager

from open_r1.evaluation.lmms import MODEL_NAME
from open_r1.evaluation.lmms.relay import task_environment
from open_r1.utils.errors import UsageError, first_line, suggestion

_NO_SCORES = ("submission", "bypass")
_FEWSHOT_SEED = 1234  # lmms-eval's


@dataclass(frozen=True, eq=False)
class Benchmark:
    """What gives one score: a task, or a group that averages its tasks."""

    name: str
    task_dict: Mapping[Any, Any]  # as lmms-eval's `evaluate` takes it
    metric: str | None  # None if it only writes a submission
    limit: int | None = None  # on each task's rows

    @functools.cached_property
    def tasks(self) -> dict[str, Any]:
        return _tasks_in(self.task_dict)

    @property
    def version(self) -> str | None:
        """The version that its files declare. They give their metadata as a mapping or as a list of them."""
        declared = [task.config.metadata or {} for task in self.tasks.values()]
        entries = [entry for given in declared for entry in (given if isinstance(given, list) else [given])]
        return ", ".join(sorted({str(entry["version"]) for entry in entries if "version" in entry})) or None

    @property
    def higher_is_better(self) -> bool:
        return all(task.higher_is_better().get(self.metric, True) for task in self.tasks.values())

    def rows_of(self, task: Any) -> range:
        return range(len(task.eval_docs))[: self.limit]


def load_benchmarks(
    names: Sequence[str], include_path: Sequence[Path] = (), data_folder: Path | None = None, limit: int | None = None
) -> list[Benchmark]:
    """Load tasks, groups and tags. `NAME:METRIC` chooses another metric than the first."""
    manager = _Manager(include_path, data_folder)
    chosen = [given.partition(":")[::2] for given in dict.fromkeys(names)]
    for name, _ in chosen:
        manager.check(name)
    benchmarks: dict[str, Benchmark] = {}
    for name, metric in chosen:
        for part, task_dict in _scored_parts(manager.load(name)):
            if part in benchmarks:
                raise UsageError(f"--benchmarks names {part} twice. Its results.json will hold all of its metrics.")
            benchmarks[part] = Benchmark(part, task_dict, _main_metric(part, task_dict, metric), limit)
    return list(benchmarks.values())


def show_only_errors() -> None:
    """Take the place of lmms-eval's log, which has several lines for each row."""
    loguru.logger.remove()
    loguru.logger.add(lambda line: print(line, end="", file=sys.stderr), level="ERROR", format="lmms-eval: {message}")


@functools.cache
def _built_in_index() -> Mapping[str, Any]:
    """Index lmms-eval's own task files, which takes several seconds."""
    return TaskManager().task_index


class _Manager(TaskManager):
    def __init__(self, include_path: Sequence[Path], data_folder: Path | None) -> None:
        for flag, folder in [*(("--include_path", path) for path in include_path), ("--benchmark_data", data_folder)]:
            if folder is not None and not folder.is_dir():
                raise UsageError(f"{flag} {folder} is not a folder.")
        self._data_folder = data_folder
        try:
            super().__init__(include_path=list(map(str, include_path)), model_name=MODEL_NAME)
        except Exception as error:  # whatever is wrong with a user's file
            raise UsageError(f"A file in --include_path is no task file: {' '.join(str(error).split())}") from error

    def initialize_tasks(self, include_path: Any = None, include_defaults: bool = True) -> dict[str, Any]:
        self._included = super().initialize_tasks(include_path, include_defaults=False)
        return {**self._included, **copy.deepcopy(_built_in_index())}

    def check(self, name: str) -> None:
        if name not in self.task_index:
            raise UsageError(
                f"lmms-eval has no task {name}.{suggestion(name, self.all_tasks)} "
                "`lmms-eval tasks list` lists them, and --include_path adds a folder of task files."
            )
        if name in self._included and name in _built_in_index():
            raise UsageError(f"--include_path has a task {name}, and so has lmms-eval. Give yours another name.")

    def load(self, name: str) -> dict[Any, Any]:
        try:
            with task_environment():
                task_dict = self.load_task_or_group([name], "chat")
        except UsageError:
            raise
        except (Exception, SystemExit) as error:  # a task's code can raise anything
            raise UsageError(f"The task {name} did not load: {cause_of(error)}") from error
        for task_name, task in _tasks_in(task_dict).items():
            task.set_fewshot_seed(_FEWSHOT_SEED)
            if not len(task.eval_docs):
                raise UsageError(f"The task {task_name} has no rows.")
        return task_dict

    def _get_config(self, name: str) -> dict[str, Any]:
        """Read a task's file, refuse it before its data is fetched, and point it at a copy of that."""
        config = super()._get_config(name)
        if (kind := config.get("output_type", "generate_until")) != "generate_until":
            raise UsageError(f"The task {name} is of the type {kind}. Only generate_until is answered.")
        options = config.get("dataset_kwargs") or {}
        if options.get("token") is True and get_token() is None:  # many ask for a login to read public data
            del options["token"]
        if self._data_folder is not None and (dataset := config.get("dataset_path")) and "/" in dataset:
            places = [self._data_folder / dataset, self._data_folder / dataset.rpartition("/")[2]]
            if not (found := [place for place in (*places, Path(dataset)) if place.is_dir()]):
                fetch = f"hf download {dataset} --repo-type dataset --local-dir {places[0]}"
                raise UsageError(f"{name} reads {dataset}, which --benchmark_data lacks. To fetch it: {fetch}")
            config["dataset_path"] = str(found[0])
        if (folder := config.get("dataset_path")) and Path(folder).is_dir():
            # `datasets` files its cache under the folder's name and card alone, and would serve another copy's rows.
            config["dataset_kwargs"] = options | {"description": _fingerprint(Path(folder))}
        return config


def _fingerprint(folder: Path) -> str:
    folder = folder.resolve()
    files = (file for file in folder.rglob("*") if not str(file.relative_to(folder)).startswith("."))
    stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())
    return xxhash.xxh3_64_hexdigest(ascii(stamps).encode())


def cause_of(error: BaseException) -> str:
    """Describe what a task's code raised, behind lmms-eval's retries."""
    while isinstance(error, tenacity.RetryError) and (last := error.last_attempt.exception()):
        error = last
    return f"{type(error).__name__}: {first_line(error)}"


def _tasks_in(task_dict: Mapping[Any, Any]) -> dict[str, Any]:
    return dict(sorted((output.task_name, output.task) for output in get_task_list(task_dict)))


def _scored_parts(task_dict: Mapping[Any, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield the tasks, and the groups that have a score. Any other group is only a list."""
    for key, value in [*task_dict.items()][::-1]:  # lmms-eval gives them last first
        if isinstance(key, str):
            yield key, {key: value}
        elif key.config["aggregate_metric_list"]:
            yield key.group_name, {key: value}
        else:
            yield from _scored_parts(value)


def _main_metric(name: str, task_dict: Mapping[Any, Any], chosen: str) -> str | None:
    ((key, value),) = task_dict.items()
    listed = value.aggregation() if isinstance(key, str) else (m["metric"] for m in key.config["aggregate_metric_list"])
    metrics = [metric for metric in listed if not any(word in metric for word in _NO_SCORES)]
    if chosen and chosen not in metrics:
        raise UsageError(f"{name} has no metric {chosen}. It has {', '.join(metrics) or 'none'}.")
    return chosen or next(iter(metrics), None)

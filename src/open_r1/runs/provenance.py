"""Which training made some weights, and which runs differ only in their seed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from open_r1.runs import checkpoints, final_model
from open_r1.runs.drafts import listed_files, read_manifest
from open_r1.runs.folder import RunFolder
from open_r1.runs.history import settings_at
from open_r1.runs.privacy import hidden
from open_r1.utils.files import Record, read_whole_records, settings_of

Item = TypeVar("Item")

_SEEDS = ("seed", "data_seed")
# They say where a run is kept and what it is called, and differ between any two runs.
NAMING_SETTINGS = ("output_dir", "run_name", "logging_dir", "hub_model_id", "resume_from_checkpoint", "local_rank")


@dataclass(frozen=True)
class Training:
    """A run's settings up to one of its steps."""

    step: int | None
    settings: Record
    processes: int | None = None
    changes: Sequence[Record] = field(default_factory=list)
    # What the settings only name, or from Python do not: the trainer, the rewards, and digests of the model and rows.
    inputs: Record = field(default_factory=dict)
    best_step: int | None = None  # whose weights a final model has, under --load_best_model_at_end
    weights: str | None = None  # as the run saved them, before any merge

    @classmethod
    def of_record(cls, record: Any) -> "Training | None":
        if not (isinstance(record, Mapping) and isinstance(record.get("settings"), Mapping)):
            return None
        known = {f.name: record[f.name] for f in fields(cls) if record.get(f.name) is not None}
        return cls(known.pop("step", None), **known)

    @classmethod
    def of_run(cls, about: Record, step: int | None) -> "Training":
        """Read the training up to `step` from `about`, the content of a run.json."""
        settings, changes = settings_of(about, Path("run.json")), list(about.get("changes", ()))
        if step is not None:
            settings, changes = settings_at(step, settings, changes), [c for c in changes if c["step"] < step]
        summary = about.get("summary") or {}
        older = {"trainer": summary.get("trainer"), "model": summary.get("origin", {}).get("weights")}
        return cls(step, settings, summary.get("processes"), changes, summary.get("inputs", older))

    @property
    def seed(self) -> str:
        seed, data_seed = map(self.settings.get, _SEEDS)
        return str(seed) if data_seed in (None, seed) else f"{seed}/{data_seed}"

    def differs_only_in_seed(self, other: "Training") -> bool:
        """Whether two trainings differ in their seed alone. A setting that only one has recorded is passed over."""
        names = (self.settings.keys() & other.settings.keys()) - {*_SEEDS, *NAMING_SETTINGS}
        pairs = [(hidden(self.settings[name], name), hidden(other.settings[name], name)) for name in names]
        pairs += [(own, other.inputs[name]) for name, own in self.inputs.items() if own and other.inputs.get(name)]
        pairs += [(self.step, other.step), (self.processes, other.processes), (self.changes, other.changes)]
        pairs.append((self.best_step is None, other.best_step is None))
        return self.seed != other.seed and all(hidden(own) == hidden(theirs) for own, theirs in pairs)


def training_of_model(folder: Path, weights: str | None) -> Training | None:
    """Read a model's training from its manifest, if that is of these weights."""
    for manifest in (folder / checkpoints.MANIFEST, folder / final_model.MANIFEST):
        if listed_files(manifest) is not None and (saved := read_manifest(manifest)).get("weights", "") == weights:
            return Training.of_record(saved.get("training", saved))  # a merged model has its adapter's
    return None


def training_of_evaluation(results: Record, folder: Path) -> Training | None:
    """Read the training that results record. For validation and older results, look it up in their run's folder."""
    if training := Training.of_record(results.get("training")):
        return training
    model, folder = Path(str(results.get("model_name_or_path"))), folder.resolve()
    for run in map(RunFolder, (folder, *folder.parents[:3], model, model.parent)):
        if not (run.run.is_file() and run.is_the_runs(run.run)):
            continue
        about, steps = run.about(), {r["weights"]: r["step"] for r in read_whole_records(run.weights)}
        if folder.parent == run.validation:
            return Training.of_run(about, results.get("step"))
        if results.get("weights") in steps:
            return Training.of_run(about, steps[results["weights"]])
        if not results.get("weights") and (step := step_by_path(str(model), about)) is not None:
            return Training.of_run(about, step)
    return None


def step_by_path(model: str, about: Record) -> int | None:
    """The step of a model that is named as a run's folder or one of its checkpoints. Version 1 says no more."""
    path, output_dir = Path(model), Path(str(about.get("output_dir")))
    if path == output_dir:
        return (about.get("summary") or {}).get("steps")
    number = path.name.removeprefix("checkpoint-")
    return int(number) if path.parent == output_dir and number.isdecimal() else None


def by_seed(
    items: Sequence[Item],
    training_of: Callable[[Item], Training | None],
    are_alike: Callable[[Item, Item], bool] = lambda one, other: True,
) -> list[list[Item]]:
    """Group the items whose runs differ only in their seed, in order. No seed counts twice in a group."""

    def fit(one: Item, other: Item) -> bool:
        first, second = training_of(one), training_of(other)
        return bool(first and second and first.differs_only_in_seed(second) and are_alike(one, other))

    groups: list[list[Item]] = []
    for item in items:
        group = next((group for group in groups if all(fit(item, member) for member in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(item)
    return groups


def common_name(names: Sequence[str]) -> str:
    """Name a group by what its names share: `seed1/eval` and `seed2/eval` give `seed*/eval`."""
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (by characters, on purpose)
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1].lstrip("0123456789")  # noqa: RUF071
    return f"{start}*{end}" if start or end else ", ".join(names)

"""The owner of a run's folder. It knows which files are the run's, and it removes or replaces no others.

docs/reference.md gives their format.
"""

import logging
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from open_r1.data.turns import IMAGE_FOLDER, copy_images, saved_images
from open_r1.runs import card_edits, checkpoints, final_model
from open_r1.runs.drafts import DRAFTS, abandon, read_manifest
from open_r1.runs.lock import locked
from open_r1.utils.errors import UsageError
from open_r1.utils.files import (
    FORMAT_VERSION,
    Record,
    append_records,
    as_recorded,
    keep_records,
    package_versions,
    read_mapping,
    read_whole_records,
    write_json,
    write_records,
)
from open_r1.utils.processes import ONE_PROCESS, Processes

logger = logging.getLogger(__name__)

# What the beginning of each file holds if it is a run's.
_SIGNATURES = {
    "run.json": rb'"format_version"\s*:',
    "metrics.jsonl": rb'\A\{"step":',
    "eval_metrics.jsonl": rb'\A\{"step":',
    "weights.jsonl": rb'\A\{"step": ?\d+, ?"weights":',
    "prompts/train.jsonl": rb'\A\{"row": ?\d+, ?"source":',
    "rollouts/train.jsonl": rb'\A\{"step": ?\d+, ?"row":',
    "skipped_rows.jsonl": rb'\A\{("step": ?\d+, ?)?"row": ?\d+, ?"source":',
    "report.html": "· open-r1</title>".encode(),
}
_OF_ONE_STEP = re.compile(
    r"validation/step-(\d+).*/(results\.json|predictions\.jsonl|tool_images/.*)|completions/\w+_(\d+)\.parquet"
)


class RunFolder:
    """A run's files. Only the main process writes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.run = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.eval_metrics = self.path / "eval_metrics.jsonl"
        self.weights = self.path / "weights.jsonl"
        self.prompts = self.path / "prompts" / "train.jsonl"
        self.rollouts = self.path / "rollouts" / "train.jsonl"
        self.skipped_rows = self.path / "skipped_rows.jsonl"
        self.report = self.path / "report.html"
        self.model_card = self.path / "README.md"
        self.validation = self.path / "validation"
        self.records = [self.metrics, self.eval_metrics, self.weights, self.prompts, self.rollouts, self.skipped_rows]
        self.failure: str | None = None  # why a file could not be written
        self.unwritten: dict[str, list[Record]] = {}  # by file, the records that wait since then
        self._described_rows: set[int] = set()

    # Who writes

    @contextmanager
    def in_use(self, command: str, processes: Processes = ONE_PROCESS, nests: bool = False) -> Iterator[None]:
        """Keep other jobs out, and finish a save that the last one was killed in. Every process calls this."""
        with locked(self.path, command, processes, nests):
            processes.on_first(self.finish_saving)
            yield

    def finish_saving(self) -> None:
        """Publish a draft that had begun to replace something, and drop any other."""
        if (self.path / DRAFTS).exists():
            checkpoints.finish_publishing(self.path)
            final_model.finish_publishing(self.path)
            shutil.rmtree(self.path / DRAFTS)

    # Whose files they are

    def is_the_runs(self, file: Path) -> bool:
        """Whether a file with one of the run's names is missing, empty, or as a run writes it."""
        if not file.is_file():
            return not file.is_dir()
        with file.open("rb") as opened:
            start = opened.read(65_536)
        return not start or bool(re.search(_SIGNATURES[self._name(file)], start))

    def refuse_to_destroy(self, inputs: Iterable[str] = ()) -> None:
        """Refuse a folder where a record would take the place of a user's file, or of one of the run's `inputs`."""
        read = {Path(name).resolve() for name in inputs}
        for file in (self.run, *self.records):
            if file.resolve() in read or not self.is_the_runs(file):
                whose = "is this run's data" if file.resolve() in read else "is not a run's"
                raise UsageError(
                    f"{file} {whose}, and the run would write its records there. "
                    "Move it, or choose another --output_dir."
                )

    def holds_a_run(self) -> bool:
        has_steps = any(file.exists() and file.stat().st_size for file in (self.metrics, self.rollouts))
        was_validated = self.is_the_runs(self.eval_metrics) and any(
            record["step"] > 0 for record in read_whole_records(self.eval_metrics)
        )
        return has_steps or was_validated or self.holds_weights()

    def holds_weights(self) -> bool:
        return bool(checkpoints.after(-1, self.path) or final_model.by_usual_names(self.path))

    def holds(self, model: Path) -> bool:
        """Whether a model's folder is this one, or one of its checkpoints."""
        return model.resolve() == self.path.resolve() or self.has_checkpoint(model)

    def has_checkpoint(self, checkpoint: Path) -> bool:
        """Whether it lies in this folder, or is linked from it. A user may have renamed it."""
        is_linked = checkpoint.resolve() in map(Path.resolve, checkpoints.after(-1, self.path))
        is_inside = checkpoint.resolve().parent == self.path.resolve() and (checkpoint / "trainer_state.json").exists()
        return is_linked or is_inside

    def ends_at(self, step: int) -> bool:
        """Whether the final model is whole, is that step's, and is the newest."""
        return final_model.manifest(self.path).get("step") == step and not checkpoints.after(step, self.path)

    def about(self) -> Record:
        """The content of run.json, or nothing."""
        return read_mapping(self.run) if self.run.is_file() and self.run.stat().st_size else {}

    def _model_files(self) -> list[Path]:
        """The final model's files, if the run wrote them. Version 1 listed none, nor does pushing to the Hub."""
        about = self.about()
        is_unlisted = about.get("format_version") == 1 or about.get("push_to_hub")
        return final_model.listed(self.path) or (final_model.by_usual_names(self.path) if is_unlisted else [])

    def _files_of_steps(self, after: int) -> list[Path]:
        """Return the validation results and tables of completions of later steps."""
        files = [*self.validation.glob("step-*/*"), *self.path.glob("completions/completions_*")]
        files += [image for folder in self.validation.glob("step-*") for image in saved_images(folder)]
        matches = {file: match for file in files if (match := _OF_ONE_STEP.fullmatch(self._name(file)))}
        return [file for file, match in matches.items() if int(match[1] or match[3]) > after]

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    # Making room

    def clear(self) -> None:
        """Remove a run, whose files would pass for the next one's. Weights that it did not write are set aside.

        The weights go before the records that describe them, so that a kill leaves an earlier state of the run.
        """
        _remove(self._model_files())
        for folder in reversed(checkpoints.of_the_run(self.path)):
            checkpoints.remove(folder)
        self._set_aside([*final_model.by_usual_names(self.path), *checkpoints.after(-1, self.path)], "another-trainers")
        card = card_edits.read(self.path)
        if card_edits.is_edited(card):
            self._set_aside([self.model_card], "edited-card")
        elif card_edits.is_a_trainers(card):
            self.model_card.unlink()
        described = [self.report, *self.records, self.run]
        _remove([*self._files_of_steps(after=-1), *filter(self.is_the_runs, described)])
        _remove(saved_images(self.rollouts.parent))

    def go_back_to(self, step: int) -> None:
        """Set the weights of later steps aside, with a copy of their records. -1 sets the whole run aside."""
        saved = read_manifest(self.path / final_model.MANIFEST)
        planned = saved.get("steps", self.about().get("summary", {}).get("steps", step + 1))
        model_step = saved.get("step", planned)  # version 1 did not say, and the plan is the latest that it can be
        model = (self._model_files() or final_model.by_usual_names(self.path)) if model_step > step else []
        label = f"after-step-{step}" if step >= 0 else "earlier-run"
        aside = self._set_aside([*model, *checkpoints.after(step, self.path)], label)
        if aside is None and step < 0:
            aside = abandon(self.path, [], label)
            logger.warning(f"The records of the earlier run in {self.path} are now in {aside}.")
        if aside is None:
            return
        for file in filter(Path.is_file, (self.run, *self.records, *self._files_of_steps(after=-1))):
            (aside / self._name(file)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, aside / self._name(file))
        copy_images(self.rollouts.parent, aside / self.rollouts.parent.name)

    def make_room_for(self, draft: Path) -> None:
        """Set aside the files that a draft of the final model would replace, unless they are the run's or its card."""
        ours = {*self._model_files(), self.model_card}
        replaced = [self.path / file.name for file in draft.iterdir() if (self.path / file.name).is_file()]
        self._set_aside({*replaced, *final_model.by_usual_names(self.path)} - ours, "replaced")

    def set_rollouts_aside(self, step: int) -> None:
        """Move the rollouts aside, for a run that goes on with other data, where row numbers mean other rows."""
        files = [file for file in (self.rollouts, self.prompts) if file.exists() and file.stat().st_size]
        self._set_aside(files, f"rows-until-step-{step}")
        self._described_rows = set()

    def _set_aside(self, paths: Iterable[Path], label: str) -> Path | None:
        if not (paths := list(paths)):
            return None
        aside = abandon(self.path, paths, label)
        logger.warning(f"Moved {', '.join(map(self._name, paths))} to {aside}.")
        return aside

    # Records

    def take_records_from(self, other: "RunFolder") -> None:
        """Copy the records of the folder whose checkpoint this run continues. `begin` then drops the later steps."""
        for ours, theirs in zip(self.records, other.records, strict=True):
            if other.path.resolve() != self.path.resolve() and theirs.exists() and other.is_the_runs(theirs):
                write_records(ours, read_whole_records(theirs))
        copy_images(other.rollouts.parent, self.rollouts.parent)

    def begin(
        self,
        settings: Record,
        summary: Record,
        skipped_rows: Iterable[Record],
        step: int,
        changes: Sequence[Record] = (),
        unwritten: Mapping[str, list[Record]] | None = None,
    ) -> None:
        """Start recording after `step`. Later records belong to steps that are about to be taken again.

        `unwritten` are records up to that step which a full disk kept out of their files.
        """
        if (about := self.about()).get("format_version") == 1 and (files := self._model_files()):
            final_model.adopt(files, {"steps": about["summary"]["steps"]})
        beside = {"changes": changes, "summary": summary, "versions": package_versions()}
        write_json(self.run, {"format_version": FORMAT_VERSION, **settings, **beside})
        _remove(self._files_of_steps(after=step))
        for file in (self.metrics, self.eval_metrics, self.weights, self.rollouts):
            keep_records(file, lambda record: record["step"] <= step)
        # Those with a step were found only when they were sampled.
        keep_records(self.skipped_rows, lambda record: 0 < record.get("step", 0) <= step)
        waiting = {file: (unwritten or {}).get(self._name(file), []) for file in self.records}
        for file, records in waiting.items():
            records = [record for record in records if record.get("step", 0) <= step]
            if records and list(deque(read_whole_records(file), len(records))) != records:
                append_records(file, records)
        append_records(self.skipped_rows, skipped_rows)
        sampled = {record["row"] for record in read_whole_records(self.rollouts)}
        described = {record["row"]: record for record in read_whole_records(self.prompts) if record["row"] in sampled}
        if self.prompts.exists():
            write_records(self.prompts, described.values())
        self._described_rows = set(described)
        self.failure, self.unwritten = None, {}

    def add_prompts(self, records: Iterable[Record]) -> None:
        new = {record["row"]: record for record in records if record["row"] not in self._described_rows}
        self.append(self.prompts, new.values())
        self._described_rows |= new.keys()

    def append(self, file: Path, records: Iterable[Record]) -> None:
        """Add records. Those that cannot be written wait in `unwritten`, for the trainer to save with a checkpoint."""
        records = list(records)
        if self._name(file) not in self.unwritten:
            with self.noting_failure(file):
                append_records(file, records)
                return
        self.unwritten.setdefault(self._name(file), []).extend(as_recorded(records))

    @contextmanager
    def noting_failure(self, file: Path) -> Iterator[None]:
        """Turn an error in writing `file` into `failure`, so that the step can end and be saved."""
        try:
            yield
        except OSError as error:
            self.note_failure(file, error)

    def raise_failure(self) -> None:
        """Raise a noted failure, after a write outside the steps. A step's end does that itself."""
        failure, self.failure = self.failure, None
        if failure:
            raise UsageError(failure)

    def note_failure(self, file: Path, error: OSError) -> None:
        self.failure = self.failure or f"Could not write {file}: {error.strerror or error}."


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
        for folder in file.parents[: 2 if file.parent.name == IMAGE_FOLDER else 1]:
            if folder.name.startswith(("step-", IMAGE_FOLDER)):
                with suppress(OSError):  # it is not empty
                    folder.rmdir()

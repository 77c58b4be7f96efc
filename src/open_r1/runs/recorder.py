"""Writing a training run into its folder."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState

from open_r1.data.example import Example, Problem
from open_r1.data.recorded import recorded_columns, with_columns
from open_r1.data.turns import IMAGE_FOLDER, Turn, save_images
from open_r1.data.videos import VideoSegment
from open_r1.modeling.weight_files import weights_digest
from open_r1.runs.folder import RunFolder
from open_r1.runs.history import describe_changes, settings_at, warn_of_unused_changes
from open_r1.runs.summary import RunSummary
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollout:
    """One graded completion."""

    example: Example
    prompt_tokens: int
    completion: str
    completion_ids: list[int]
    rewards: dict[str, float]  # NaN where a reward does not apply
    advantage: float | None  # None if dynamic sampling left its group out
    is_altered: bool = False  # it was sampled from another prompt or other images than its row's
    # With several turns, `completion` is the last one's text, and `completion_ids` all that follows the prompt.
    turns: Sequence[Turn] = ()
    generated: Sequence[int] = ()
    is_cut_off: bool = False
    staleness: int | None = None  # the age of its oldest token in optimizer steps, under `--max_staleness`


def debug_log_path(output_dir: str) -> Path | None:
    """Return the file for a readable log of every completion, if R1-V's DEBUG_MODE asks for one."""
    if os.environ.get("DEBUG_MODE", "").lower() != "true":
        return None
    path = Path(os.environ.get("LOG_PATH") or Path(output_dir, "debug_log.txt"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"LOG_PATH {path} cannot be written: {error.strerror}.") from error
    return path


@dataclass(frozen=True)
class Resumption:
    """A checkpoint that has passed every check."""

    checkpoint: Path
    saved: Record  # its manifest
    changed: dict[str, Record]  # the settings that differ from its own
    has_other_rows: bool


class RunRecorder(TrainerCallback):
    def __init__(
        self, output_dir: str, settings: Record, summary: RunSummary, skipped: Sequence[Problem], debug_log: Path | None
    ) -> None:
        self.folder = RunFolder(output_dir)
        self.settings = settings
        self.changes: list[Record] = []  # of the settings, each with the last step before it
        self.had_finished = False  # the folder already held all that this run would write
        self.resumption: Resumption | None = None
        self.links: dict[str, Record] = {}  # to what lies outside the folder: the first model, and wandb's run
        self._debug_log = debug_log
        self.describe(summary, skipped)

    def describe(self, summary: RunSummary, skipped: Sequence[Problem]) -> None:
        """Set what the run's opening records will say."""
        self._summary, self._skipped = summary, [problem.record() for problem in skipped]

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        folder, resumption, step = self.folder, self.resumption, state.global_step
        if self.had_finished:
            return
        is_in_place = resumption is not None and folder.has_checkpoint(resumption.checkpoint)
        if args.should_save and (is_in_place or folder.holds_a_run()):
            folder.go_back_to(step if is_in_place else -1)
            if not is_in_place:  # a caller trains anew in a used folder, which a command would have refused
                folder.clear()
        if not state.is_world_process_zero:
            return
        print(self._summary.text(state.max_steps), file=sys.stderr)
        if resumption is not None and not is_in_place:
            folder.take_records_from(RunFolder(resumption.checkpoint.resolve().parent))
        summary = self._summary.record(state.max_steps) | self.links
        unwritten = resumption.saved.get("unwritten") if resumption else None
        folder.begin(self.settings, summary, self._skipped, step, self.changes, unwritten)
        if resumption is not None and resumption.has_other_rows:
            folder.set_rollouts_aside(step)

    def record_changes(self, step: int, steps: int) -> None:
        """Set the settings and their history, once it is known how many `steps` the run has in all."""
        self.changes, self.had_finished = [], False
        if (resumption := self.resumption) is None:
            return
        if "origin" not in resumption.saved:
            logger.warning(
                f"{resumption.checkpoint} does not identify its rows or its first model. Taking them on trust."
            )
        if left_out := resumption.saved.get("left_out"):
            logger.warning(
                f"{resumption.checkpoint} was pushed to the Hub without {', '.join(left_out)}. What those held "
                "starts afresh, so the run will differ from one that was never stopped."
            )
        self.changes = list(resumption.saved.get("changes", ()))
        if step >= steps:
            warn_of_unused_changes(step, resumption.changed)
            self.settings = settings_at(step, self.settings, [{"step": step, "settings": resumption.changed}])
            self.had_finished = self.folder.has_checkpoint(resumption.checkpoint) and self.folder.ends_at(step)
        elif resumption.changed:
            logger.info(f"From step {step + 1} on: {describe_changes(resumption.changed)}.")
            self.changes.append({"step": step, "settings": resumption.changed})

    def describe_weights(self, state: TrainerState, draft: Path, is_the_runs: bool) -> Record:
        """What a manifest says of a draft's weights. The run's own are also noted, for scores to be matched with."""
        weights = {"step": state.global_step, "weights": weights_digest(draft)}
        if is_the_runs and state.is_world_process_zero:
            self.folder.append(self.folder.weights, [weights])
        unwritten = {"unwritten": self.folder.unwritten} if self.folder.unwritten else {}
        return {**weights, "steps": state.max_steps, "settings": self.settings, "changes": self.changes, **unwritten}

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Record, **kwargs: Any) -> None:
        is_validation = any(key.startswith("eval_") for key in logs)
        if (is_validation or "loss" in logs) and state.is_world_process_zero:
            file = self.folder.eval_metrics if is_validation else self.folder.metrics
            self.folder.append(file, [{"step": state.global_step, **logs}])

    def add_skipped(self, state: TrainerState, problems: Sequence[Problem]) -> None:
        if problems and state.is_world_process_zero:
            records = ({"step": state.global_step + 1} | problem.record() for problem in problems)
            self.folder.append(self.folder.skipped_rows, records)

    def add_rollouts(self, state: TrainerState, rollouts: Sequence[Rollout]) -> None:
        """Record what feeds the step in progress. Every rank must call this."""
        step = state.global_step + 1
        examples = {rollout.example.place: rollout.example for rollout in rollouts}
        prompts = {place: _prompt_record(example) for place, example in examples.items()}
        records = gather_object([(prompts[r.example.place], _rollout_record(step, r)) for r in rollouts])
        if not state.is_world_process_zero:
            return
        self.folder.add_prompts(prompt for prompt, _ in records)
        with self.folder.noting_failure(self.folder.rollouts.parent / IMAGE_FOLDER):
            save_images((rollout for _, rollout in records), self.folder.rollouts.parent)
        self.folder.append(self.folder.rollouts, (rollout for _, rollout in records))
        if self._debug_log is not None:
            with (
                self.folder.noting_failure(self._debug_log),
                self._debug_log.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.writelines(_debug_entry(*record) for record in records)


def _prompt_record(example: Example) -> Record:
    record = {
        "row": example.place.row,
        "source": example.place.source,
        "source_row": example.place.source_row,
        "question": example.question,
        "solution": example.solution,
        "images": _whereabouts(example.images),
        **({"videos": _whereabouts(example.videos)} if example.videos else {}),
    }
    return with_columns(record, recorded_columns(example))


def _whereabouts(sources: Sequence[Any]) -> list[Record]:
    def of(index: int, source: Any) -> Record:
        if isinstance(source, VideoSegment):
            return {**of(index, source.file), **source.record()}
        if isinstance(source, tuple):
            return {"frames": _whereabouts(source)}
        return {"path": str(source)} if isinstance(source, Path) else {"embedded": index}

    return [of(index, source) for index, source in enumerate(sources)]


def _rollout_record(step: int, rollout: Rollout) -> Record:
    turns = [turn.record() for turn in rollout.turns]
    return {
        "step": step,
        "row": rollout.example.place.row,
        "prompt_tokens": rollout.prompt_tokens,
        "completion": rollout.completion,
        "completion_ids": rollout.completion_ids,
        "rewards": rollout.rewards,
        "advantage": rollout.advantage or 0.0,
        **({"left_out": True} if rollout.advantage is None else {}),
        **({} if rollout.staleness is None else {"staleness": rollout.staleness}),
        **({"altered": True} if rollout.is_altered else {}),
        **({"generated": rollout.generated, "turns": turns, "cut_off": rollout.is_cut_off} if turns else {}),
    }


def _debug_entry(prompt: Record, rollout: Record) -> str:
    rewards = ", ".join(f"{name} {value:g}" for name, value in rollout["rewards"].items())
    earlier = "".join(f"{turn['role']}: {turn['text']}\n" for turn in rollout.get("turns", [])[:-1])
    return (
        f"----- step {rollout['step']}, row {rollout['row']}: {rewards} -----\n"
        f"{earlier}Completion: {rollout['completion']}\nSolution: {prompt['solution']}\n"
    )

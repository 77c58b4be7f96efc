"""Writing a training run into its folder."""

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
from open_r1.errors import UsageError
from open_r1.runs.folder import Record, RunFolder, append_records
from open_r1.runs.summary import RunSummary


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


def debug_log_path(output_dir: str) -> Path | None:
    """R1-V's switch for a readable log of every completion."""
    if os.environ.get("DEBUG_MODE", "").lower() != "true":
        return None
    path = Path(os.environ.get("LOG_PATH") or Path(output_dir, "debug_log.txt"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"LOG_PATH {path} cannot be written: {error.strerror}.") from error
    return path


class RunRecorder(TrainerCallback):
    def __init__(
        self, output_dir: str, settings: Record, summary: RunSummary, skipped: Sequence[Problem], debug_log: Path | None
    ) -> None:
        self._folder = RunFolder(output_dir)
        self._settings = settings
        self._debug_log = debug_log
        self.resumed_from: Path | None = None
        self.describe(summary, skipped)

    def describe(self, summary: RunSummary, skipped: Sequence[Problem]) -> None:
        """Set what the run's opening records will say."""
        self._summary, self._skipped = summary, [problem.record() for problem in skipped]

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            print(self._summary.text(state.max_steps), file=sys.stderr)
            if self.resumed_from is not None:
                self._folder.take_records_from(RunFolder(self.resumed_from.parent))
            self._folder.begin(self._settings, self._summary.record(state.max_steps), self._skipped, state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Record, **kwargs: Any) -> None:
        is_validation = any(key.startswith("eval_") for key in logs)
        if (is_validation or "loss" in logs) and state.is_world_process_zero:
            file = self._folder.eval_metrics if is_validation else self._folder.metrics
            append_records(file, [{"step": state.global_step, **logs}])

    def add_skipped(self, state: TrainerState, problems: Sequence[Problem]) -> None:
        if problems and state.is_world_process_zero:
            append_records(self._folder.skipped_rows, ({"step": state.global_step + 1} | p.record() for p in problems))

    def add_rollouts(self, state: TrainerState, rollouts: Sequence[Rollout]) -> None:
        """Record what feeds the step in progress. Every rank must call this."""
        step = state.global_step + 1
        examples = {rollout.example.place: rollout.example for rollout in rollouts}
        prompts = {place: _prompt_record(example) for place, example in examples.items()}
        records = gather_object([(prompts[r.example.place], _rollout_record(step, r)) for r in rollouts])
        if not state.is_world_process_zero:
            return
        self._folder.add_prompts(prompt for prompt, _ in records)
        append_records(self._folder.rollouts, (rollout for _, rollout in records))
        if self._debug_log is not None:
            with self._debug_log.open("a", encoding="utf-8", errors="backslashreplace") as file:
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
        if isinstance(source, tuple):
            return {"frames": _whereabouts(source)}
        return {"path": str(source)} if isinstance(source, Path) else {"embedded": index}

    return [of(index, source) for index, source in enumerate(sources)]


def _rollout_record(step: int, rollout: Rollout) -> Record:
    return {
        "step": step,
        "row": rollout.example.place.row,
        "prompt_tokens": rollout.prompt_tokens,
        "completion": rollout.completion,
        "completion_ids": rollout.completion_ids,
        "rewards": rollout.rewards,
        "advantage": rollout.advantage or 0.0,
        **({"left_out": True} if rollout.advantage is None else {}),
        **({"altered": True} if rollout.is_altered else {}),
    }


def _debug_entry(prompt: Record, rollout: Record) -> str:
    rewards = ", ".join(f"{name} {value:g}" for name, value in rollout["rewards"].items())
    return (
        f"----- step {rollout['step']}, row {rollout['row']}: {rewards} -----\n"
        f"Completion: {rollout['completion']}\nSolution: {prompt['solution']}\n"
    )

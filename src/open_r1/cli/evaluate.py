"""`open-r1 eval`: score checkpoints."""

import gc
import itertools
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.evaluation import results
from open_r1.evaluation.compare import compared
from open_r1.evaluation.curve import curve_of, models_to_score, save_curve
from open_r1.evaluation.describing import card_cells, describe
from open_r1.evaluation.flags import EvalFlags
from open_r1.evaluation.jobs import EvaluationJob, plan_jobs, refuse_to_replace
from open_r1.evaluation.predictions import AnsweredRow, Prediction
from open_r1.evaluation.results import set_aside
from open_r1.evaluation.running import Answering, attention_of, launched_processes, loading, resolve_dtype
from open_r1.evaluation.table import as_markdown
from open_r1.evaluation.wide_table import Scored, WideTable
from open_r1.runs import model_card
from open_r1.runs.lock import locked
from open_r1.runs.privacy import without_secrets
from open_r1.runs.provenance import Training, training_of_model
from open_r1.utils.errors import UsageError
from open_r1.utils.files import as_recorded
from open_r1.utils.flags import build
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_MAIN_FLAGS = (
    "model_name_or_path dataset_name benchmarks output_dir all_checkpoints dataset_split question_template "
    "max_completion_length max_pixels reward_funcs num_generations batch_size dtype use_vllm"
)


Evaluated = tuple[list[Prediction], results.Results]


class Suite(Protocol):
    """The jobs of one command, and what becomes of their answers."""

    jobs: list[EvaluationJob]

    def title(self, job: EvaluationJob) -> str: ...

    def records(self, job: EvaluationJob, rows: Sequence[AnsweredRow]) -> list[Prediction]: ...

    def save(self, job: EvaluationJob, predictions: list[Prediction], settings: Mapping[str, Any]) -> Evaluated: ...


class DatasetSuite:
    """Plans a job for each model and template, on the rows of --dataset_name. Our rewards grade them."""

    def __init__(self, flags: EvalFlags, models: Mapping[str, str], processes: Processes) -> None:
        sources = build(DataOptions, flags, question_template=None).sources(Split.to_score(flags.dataset_split))
        logger.info(f"Scoring {', '.join(source.name for source in sources)}")
        self.jobs = plan_jobs(flags, sources, models, processes)
        self._leaves_out_bad_rows = flags.leave_out_bad_rows
        if any(job.rows.problems for job in self.jobs) and not flags.leave_out_bad_rows:
            logger.warning("Skipped rows count as wrong. --leave_out_bad_rows takes them out of the total.")
        folders = [Path(flags.output_dir), *(job.folder for job in self.jobs)]
        refuse_to_replace(sources, (folder / name for folder in folders for name in results.FILES))

    def title(self, job: EvaluationJob) -> str:
        return job.label

    def records(self, job: EvaluationJob, rows: Sequence[AnsweredRow]) -> list[Prediction]:
        return job.grader.predictions(rows)

    def save(self, job: EvaluationJob, predictions: list[Prediction], settings: Mapping[str, Any]) -> Evaluated:
        if not self._leaves_out_bad_rows:
            predictions = job.grader.with_failed(predictions, job.rows)
        return predictions, results.save(job.folder, predictions, settings, keeps_other=True)


def main(argv: Sequence[str]) -> str:
    flags = EvalFlags.parse(argv, "eval", _MAIN_FLAGS)
    with launched_processes() as (processes, device), ExitStack() as locks:
        resolve_dtype(flags, device, processes)
        attention = attention_of(flags, device)
        suite = _suite(flags, processes)  # whatever can be refused is, before any weights load
        jobs, output_dir = suite.jobs, Path(flags.output_dir)
        for folder in dict.fromkeys([output_dir, *(job.folder for job in jobs)]):
            locks.enter_context(locked(folder, "eval", processes))
        scored: list[Evaluated] = []
        for _, same in itertools.groupby(jobs, key=lambda job: id(job.checkpoint)):
            gc.collect()  # a prepared model refers to itself, and the next one needs its room
            scored += _run_checkpoint(suite, list(same), flags, attention, device, processes)
        if processes.rank > 0:
            return ""
        predictions, settings = zip(*scored, strict=True)
        trainings = [Training.of_record(asked["training"]) for asked in settings]
        if flags.benchmarks:
            table = WideTable.of(list(map(Scored, map(as_recorded, settings), trainings)))
            save_curve(output_dir, table.formatted("csv") if flags.all_checkpoints else "")
            return table.formatted("markdown")
        if jobs[0].label:  # an earlier evaluation's files would pass for this one's
            set_aside(output_dir, results.FILES)
        if flags.all_checkpoints:
            save_curve(output_dir, curve_of([job.label for job in jobs], settings))
    if len(jobs) == 1:
        return describe(settings[0])
    evaluations = [(job.label, graded) for job, graded in zip(jobs, predictions, strict=True)]
    unnoted = ["question_template"] if flags.question_template else []  # the labels name those that were asked for
    return as_markdown(*compared(evaluations, settings, trainings, unnoted=unnoted))


def _suite(flags: EvalFlags, processes: Processes) -> Suite:
    models = models_to_score(flags.model_name_or_path, flags.all_checkpoints)
    if not flags.benchmarks:
        return DatasetSuite(flags, models, processes)
    from open_r1.evaluation.lmms.suite import BenchmarkSuite  # lmms-eval is an extra

    return BenchmarkSuite(flags, models, processes)


def _run_checkpoint(
    suite: Suite,
    jobs: Sequence[EvaluationJob],
    flags: EvalFlags,
    attention: str | None,
    device: torch.device,
    processes: Processes,
) -> list[Evaluated]:
    """Answer and save the jobs of one checkpoint. Only the first process returns them."""
    checkpoint, scored = jobs[0].checkpoint, []
    weights = checkpoint.weights()
    training = training_of_model(Path(checkpoint.name), weights)

    def save(job: EvaluationJob, answering: Answering, records: list[Prediction]) -> None:
        settings = _settings(job, flags, processes) | {"batch_size": answering.batch_size, "weights": weights}
        predictions, summed = suite.save(job, records, settings | {"training": training and asdict(training)})
        answering.finish()
        if training is not None and summed["score"] is not None:
            model_card.add_score(Path(checkpoint.name), card_cells(summed), weights)
        scored.append((predictions, summed))

    with loading(jobs, flags, attention, device, processes) as loaded:
        if len({*processes.gather(weights), checkpoint.weights()}) > 1:
            raise UsageError(f"The weights in {checkpoint.name} changed while they loaded. Run this again.")
        for job in jobs:
            answering = Answering(job, loaded, flags, processes)
            records = answering.records(f"Evaluating {suite.title(job)}".strip(), partial(suite.records, job))
            processes.on_first(partial(save, job, answering, records))
    return scored


def _settings(job: EvaluationJob, flags: EvalFlags, processes: Processes) -> dict[str, Any]:
    """Return the settings in force, whether they came from a flag or from the checkpoint."""
    trained_with = job.checkpoint.trained_with
    return vars(flags) | {
        **without_secrets({"environment_kwargs": job.interaction and job.interaction.options.environment_kwargs}),
        "model_name_or_path": job.checkpoint.name,
        "base_model_name_or_path": job.checkpoint.base,
        "quantization": job.checkpoint.quantization,
        "question_template": job.template.name,
        "system_prompt": job.template.system_prompt,
        "chat_template_kwargs": trained_with.chat_template_kwargs or None,
        "task_templates": job.rows.task_templates,
        "reward_funcs": job.reward_names,
        "max_completion_length": job.max_completion_length,
        "max_pixels": flags.max_pixels or trained_with.max_pixels,
        "min_pixels": flags.min_pixels or trained_with.min_pixels,
        **asdict(job.encoder.video),
        **asdict(job.encoder.habits),
        **(job.interaction.record() if job.interaction else {"tools": None, "environment": None}),
        **({"success_decides": job.grader.success_decides} if job.interaction else {}),
        "processes": processes.count,
        "sources": [source.name for source in job.rows.examples.sources],
        "skipped_rows": [problem.record() for problem in job.rows.problems],
        "prompt": job.encoder.shown(job.load(job.rows.usable[0]).prompt),
    }

"""`open-r1 eval`: score checkpoints."""

import gc
import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.evaluation import results
from open_r1.evaluation.compare import compared
from open_r1.evaluation.curve import models_to_score, save_curve
from open_r1.evaluation.flags import EvalFlags
from open_r1.evaluation.jobs import EvaluationJob, plan_jobs, refuse_to_replace
from open_r1.evaluation.predictions import Prediction
from open_r1.evaluation.results import set_aside
from open_r1.evaluation.running import Answering, Loaded, attention_of, launched_processes, loading, resolve_dtype
from open_r1.evaluation.table import as_markdown
from open_r1.runs import model_card
from open_r1.runs.lock import locked
from open_r1.runs.privacy import without_secrets
from open_r1.runs.provenance import Training, training_of_model
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import build
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_MAIN_FLAGS = (
    "model_name_or_path dataset_name output_dir all_checkpoints dataset_split question_template "
    "max_completion_length max_pixels reward_funcs num_generations batch_size dtype use_vllm"
)


def main(argv: Sequence[str]) -> str:
    flags = EvalFlags.parse(argv, "eval", _MAIN_FLAGS)
    with launched_processes() as (processes, device), ExitStack() as locks:
        resolve_dtype(flags, device, processes)
        attention = attention_of(flags, device)
        models = models_to_score(flags.model_name_or_path, flags.all_checkpoints)
        data = build(DataOptions, flags, question_template=None)
        sources = data.sources(Split.to_score(flags.dataset_split))
        logger.info(f"Scoring {', '.join(source.name for source in sources)}")
        jobs = plan_jobs(flags, sources, models, processes)  # whatever can be refused is, before any weights load
        if any(job.rows.problems for job in jobs) and not flags.leave_out_bad_rows:
            logger.warning("Skipped rows count as wrong. --leave_out_bad_rows takes them out of the total.")
        folders = dict.fromkeys([Path(flags.output_dir), *(job.folder for job in jobs)])
        refuse_to_replace(sources, (folder / name for folder in folders for name in results.FILES))
        for folder in folders:
            locks.enter_context(locked(folder, "eval", processes))
        scored: list[tuple[list[Prediction], results.Results]] = []
        for _, checkpoint_jobs in itertools.groupby(jobs, key=lambda job: id(job.checkpoint)):
            if scored:  # a prepared model refers to itself, and the next one needs its room
                gc.collect()
            scored += _run_checkpoint(list(checkpoint_jobs), flags, attention, device, processes)
        if processes.rank > 0:
            return ""
        predictions, settings = zip(*scored, strict=True)
        if jobs[0].label:  # an earlier evaluation's files would pass for this one's
            set_aside(Path(flags.output_dir), results.FILES)
        if flags.all_checkpoints:
            save_curve(Path(flags.output_dir), [job.label for job in jobs], settings)
    if len(jobs) == 1:
        return results.describe(settings[0])
    evaluations = [(job.label, graded) for job, graded in zip(jobs, predictions, strict=True)]
    trainings = [Training.of_record(asked["training"]) for asked in settings]
    unnoted = ["question_template"] if flags.question_template else []  # the labels name those that were asked for
    return as_markdown(*compared(evaluations, settings, trainings, unnoted=unnoted))


def _run_checkpoint(
    jobs: Sequence[EvaluationJob], flags: EvalFlags, attention: str | None, device: torch.device, processes: Processes
) -> list[tuple[list[Prediction], results.Results]]:
    checkpoint = jobs[0].checkpoint
    weights = checkpoint.weights()
    with loading(jobs, flags, attention, device, processes) as loaded:
        if len({*processes.gather(weights), checkpoint.weights()}) > 1:
            raise UsageError(f"The weights in {checkpoint.name} changed while they loaded. Run this again.")
        return [_run(job, loaded, weights, flags, processes) for job in jobs]


def _run(
    job: EvaluationJob, loaded: Loaded, weights: str | None, flags: EvalFlags, processes: Processes
) -> tuple[list[Prediction], results.Results]:
    answering, folder = Answering(job, loaded, flags, processes), Path(job.checkpoint.name)
    predictions = answering.records(f"Evaluating {job.label}".strip(), job.grader.predictions)
    if processes.rank > 0:
        return predictions, {}
    if not flags.leave_out_bad_rows:
        predictions = job.grader.with_failed(predictions, job.rows)
    training = training_of_model(folder, weights)
    settings = _settings(job, flags, processes) | {"batch_size": answering.batch_size, "weights": weights}
    settings |= {"training": training and asdict(training)}
    summed = results.save(job.folder, predictions, settings, keeps_other=True)
    answering.finish()
    if training is not None and summed["total"]:
        model_card.add_score(folder, results.card_cells(summed), weights)
    return predictions, summed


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

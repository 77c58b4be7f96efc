"""How a checkpoint is asked a benchmark's questions, and what the task is handed of its replies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import Template
from open_r1.evaluation.flags import AnsweringFlags
from open_r1.evaluation.jobs import EvaluationJob, Respondent, job_name
from open_r1.evaluation.lmms.rows import BenchmarkExamples, TaskRows
from open_r1.evaluation.predictions import AnsweredRow, Grader, Prediction, Reply
from open_r1.grading.finding import final_text
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import Processes

_BARE = "{question}"
_ASKS_FOR_A_FORM = re.compile(r"<(think|thinking|answer)>|\\boxed")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # one would fail a task that writes an Excel file
_USUAL_LENGTH = 4096  # of lmms-eval's transformers back end, where a task sets none


@dataclass(frozen=True)
class Generation:
    """What tasks ask of sampling. As in lmms-eval's transformers back end, their `until` is not among it."""

    max_new_tokens: int
    repeats: int
    sampling: Mapping[str, Any] | None  # None for greedy answers

    @classmethod
    def of(cls, name: str, given: Sequence[Mapping[str, Any]], repeats: int) -> "Generation":
        if any((options.get("num_beams") or 1) > 1 for options in given):
            raise UsageError(f"{name} asks for a beam search, which the sampler lacks.")
        first, *others = map(_sampling, given)
        if any(other != first for other in others):
            raise UsageError(f"The tasks of {name} sample in different ways. Name them one by one.")
        length = max(options.get("max_new_tokens") or options.get("max_gen_toks") or _USUAL_LENGTH for options in given)
        return cls(length, repeats if first else 1, first)


def _sampling(options: Mapping[str, Any]) -> dict[str, Any] | None:
    if not options.get("temperature"):
        return None
    cuts = {"top_p": options.get("top_p") or 1.0, "top_k": max(options.get("top_k") or 0, 0)}
    return {"temperature": options["temperature"], **cuts}


@dataclass(frozen=True)
class BenchmarkJob:
    job: EvaluationJob
    thinks: bool  # so that the task is handed the final answer, and not the whole reply

    @property
    def protocol(self) -> str:
        return "final_answer" if self.thinks else "whole_reply"

    def records(self, rows: Sequence[AnsweredRow]) -> list[Prediction]:
        """Make each row's record. Its `answer` is what the task is handed."""
        return list(map(self._record, rows))

    def _record(self, row: AnsweredRow) -> Prediction:
        def described(reply: Reply) -> Prediction:
            answer = final_text(reply.completion) if self.thinks else reply.completion
            return {"answer": answer and _CONTROL_CHARACTER.sub("\ufffd", answer)} | reply.record()

        first, *samples = map(described, row.replies)
        about = {"question": row.question, "solution": row.solution, "image_digest": row.image_digest}
        return asdict(row.place) | about | first | ({"samples": samples} if samples else {})


def plan_benchmark(
    name: str,
    tasks: Mapping[str, TaskRows],
    generation: Generation,
    respondent: Respondent,
    flags: AnsweringFlags,
    processes: Processes,
    model_label: str = "",
) -> list[BenchmarkJob]:
    """Check a benchmark's rows, and make a job for each template."""
    jobs = []
    checker = replace(respondent.row_checker(flags), allows_missing_media=True)
    for given in flags.templates:
        template = _template(respondent, given, flags.system_prompt)
        rows = checker.usable_rows(BenchmarkExamples(tasks, template), processes)
        opening = respondent.encoder.opened_thinking(rows.examples[rows.usable[0]].prompt)
        thinks = bool(opening or respondent.interaction or _ASKS_FOR_A_FORM.search(_all_text(template)))
        is_the_tasks_own = not thinks and template == Template(_BARE)
        # A limit that was meant for a bare answer would cut the thinking off.
        length = generation.max_new_tokens if is_the_tasks_own else max(generation.max_new_tokens, respondent.length)
        label, folder = job_name(flags, model_label, given)
        job = respondent.job(label, Path(folder, name), template, rows, Grader(()), flags)
        job = replace(job, max_completion_length=flags.max_completion_length or length)
        job = replace(job, sampling=generation.sampling, samples=generation.repeats - 1)
        jobs.append(BenchmarkJob(job, thinks))
    return jobs


def _template(respondent: Respondent, given: str | None, system_prompt: str | None) -> Template:
    """Choose the template. A model that was not trained here, or only to answer directly, gets the task's prompt."""
    trained_with = respondent.checkpoint.trained_with
    was_trained_here = trained_with.think_tag is not None
    if given is None and (not was_trained_here or trained_with.question_template == "direct"):
        given = _BARE
    return trained_with.template(given, system_prompt)


def _all_text(template: Template) -> str:
    return f"{template.text} {template.system_prompt}"

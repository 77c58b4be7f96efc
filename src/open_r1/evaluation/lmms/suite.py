"""`eval --benchmarks`: the benchmarks of one command, from their names to their files."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from open_r1.evaluation import results
from open_r1.evaluation.flags import EvalFlags
from open_r1.evaluation.jobs import EvaluationJob, respondents_of
from open_r1.evaluation.lmms.jobs import BenchmarkJob, Generation, plan_benchmark
from open_r1.evaluation.lmms.rows import TaskRows
from open_r1.evaluation.lmms.scoring import SUBMISSIONS, Rehearsal, needs_a_judge, rehearse, score
from open_r1.evaluation.lmms.tasks import Benchmark, load_benchmarks, show_only_errors
from open_r1.evaluation.predictions import AnsweredRow, Prediction
from open_r1.rewards.judge import Judge
from open_r1.rewards.judge_server import JudgeServer
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)


class BenchmarkSuite:
    """Plans a job for each model, template and benchmark. Whatever can be refused is, before any weights load."""

    def __init__(self, flags: EvalFlags, models: Mapping[str, str], processes: Processes) -> None:
        show_only_errors()
        self._flags = flags
        respondents = respondents_of(flags, models)
        benchmarks = _loaded(flags, processes)
        self._rehearsals: dict[str, Rehearsal] = {}
        self._judge: JudgeServer | None = None
        processes.on_first(lambda: self._rehearse(benchmarks))
        planned: list[tuple[Benchmark, BenchmarkJob]] = []
        for label, respondent in respondents.items():
            for benchmark in benchmarks:
                asking = _rows(benchmark), _generation(benchmark), respondent, flags, processes, label
                planned += [(benchmark, job) for job in plan_benchmark(benchmark.name, *asking)]
        self._planned = {job.job.folder: (benchmark, job) for benchmark, job in planned}
        self.jobs = [job.job for _, job in planned]

    def _rehearse(self, benchmarks: Sequence[Benchmark]) -> None:
        self._rehearsals = {benchmark.name: rehearse(benchmark) for benchmark in benchmarks}
        judged = [benchmark for benchmark in benchmarks if self._rehearsals[benchmark.name].needs_judge]
        if self._flags.judge_base_url or (judged and os.environ.get("OPENAI_BASE_URL")):
            judge = Judge(self._flags)
            judge.ask_test_question()
            self._judge = judge.server
        elif judged:
            raise needs_a_judge(judged[0])

    def title(self, job: EvaluationJob) -> str:
        return ", ".join(filter(None, [job.label, job.folder.name]))

    def records(self, job: EvaluationJob, rows: Sequence[AnsweredRow]) -> list[Prediction]:
        return self._planned[job.folder][1].records(rows)

    def save(
        self, job: EvaluationJob, predictions: Sequence[Prediction], settings: Mapping[str, Any]
    ) -> tuple[list[Prediction], results.Results]:
        """Have the task score the answers, and write the files. A bad row is handed in as an empty answer."""
        (benchmark, asked), rehearsal = self._planned[job.folder], self._rehearsals[job.folder.name]
        unasked = {"question": None, "solution": None, "completion": "", "answer": None, "cut_off": False}
        failed = [asdict(bad.place) | unasked | {"not_asked": bad.reason} for bad in job.rows.problems]
        by_key = {(p["source"], p["source_row"]): p for p in sorted([*predictions, *failed], key=lambda p: p["row"])}

        def answers(*key: Any) -> list[str]:
            return [reply["answer"] or "" for reply in (by_key[key], *by_key[key].get("samples", ()))]

        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=job.folder) as scratch:
            (written := Path(scratch, "files")).mkdir()  # whose permissions are copied, and the scratch's are private
            threads = self._flags.judge_concurrency if rehearsal.needs_judge else 1  # one keeps guesses in order
            try:
                scores = score(benchmark, answers, written, self._judge, threads)
            except UsageError as error:
                raise UsageError(
                    f"{error}\nThe answers are kept, and the next command will not sample them."
                ) from error
            predictions = [p | {"metrics": scores.by_row.get(key, {})} for key, p in by_key.items()]
            files = sorted(str(file.relative_to(written)) for file in written.rglob("*") if file.is_file())
            was_judged = self._judge is not None and scores.judging.was_asked
            summed = {
                "benchmark": benchmark.name,
                "score": scores.score,
                "metric": benchmark.metric,
                "full_score": rehearsal.full_score(scores.score) if benchmark.higher_is_better else None,
                "metrics": scores.metrics,
                **({"metrics_by_task": scores.by_task} if scores.by_task else {}),
                "protocol": asked.protocol,
                "task_version": benchmark.version,
                "lmms_eval_version": metadata.version("lmms-eval"),
                "sampling": job.sampling,
                "judge_model": self._judge.model if self._judge and was_judged else None,
                "judge_failures": len(scores.judging.unanswered),
                "files": files,
                **results.counts_of_answers(predictions),
            }
            summed |= {name: value for name, value in settings.items() if name not in summed}
            results.write(job.folder, predictions, summed, keeps_other=True, companions=[SUBMISSIONS])
            shutil.copytree(written, job.folder, dirs_exist_ok=True)
        if benchmark.metric and scores.score is None:
            logger.warning(f"{benchmark.name} gave no number for {benchmark.metric}. Some tasks give none for 0.")
        if files and scores.score is None:
            logger.info(f"{benchmark.name} wrote {', '.join(str(job.folder / file) for file in files)}")
        return predictions, summed


def _loaded(flags: EvalFlags, processes: Processes) -> list[Benchmark]:
    """Load the benchmarks on each node's first process, which may fetch and unpack them, and then on the others."""
    benchmarks, refusal = [], None
    arguments = flags.benchmarks or (), flags.include_path or (), flags.benchmark_data, flags.limit
    if processes.count == 1 or os.environ.get("LOCAL_RANK", "0") == "0":
        try:
            benchmarks = load_benchmarks(*arguments)
        except UsageError as error:
            refusal = str(error)
    if refusal := next(filter(None, processes.gather(refusal)), None):
        raise UsageError(refusal)
    return benchmarks or load_benchmarks(*arguments)


def _rows(benchmark: Benchmark) -> dict[str, TaskRows]:
    return {
        name: TaskRows(task.eval_docs, benchmark.rows_of(task), task.doc_to_messages, task.doc_to_target)
        for name, task in benchmark.tasks.items()
    }


def _generation(benchmark: Benchmark) -> Generation:
    configs = [task.config for task in benchmark.tasks.values()]
    repeats = max(config.repeats for config in configs)
    return Generation.of(benchmark.name, [config.generation_kwargs or {} for config in configs], repeats)

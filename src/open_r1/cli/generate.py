"""`open-r1 generate`: a checkpoint's answers to one question or to a file of them. Nothing is graded."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from datasets import Dataset

from open_r1.data.options import DataOptions, SourceFlags
from open_r1.data.recorded import with_columns
from open_r1.data.sources import Source, dataset_source
from open_r1.data.splits import Split
from open_r1.data.turns import save_images
from open_r1.evaluation.flags import AnsweringFlags
from open_r1.evaluation.jobs import plan_jobs, refuse_to_replace
from open_r1.evaluation.predictions import AnsweredRow, Prediction, Reply
from open_r1.evaluation.results import set_aside
from open_r1.evaluation.running import Answering, attention_of, launched_processes, loading, resolve_dtype
from open_r1.grading.verdict import extract_answer
from open_r1.runs.lock import locked
from open_r1.utils.errors import UsageError
from open_r1.utils.files import as_recorded, read_whole_records, write_records
from open_r1.utils.flags import REQUIRED, build, flag

logger = logging.getLogger(__name__)

_MAIN_FLAGS = (
    "model_name_or_path question image video dataset_name output_dir question_template max_completion_length "
    "max_pixels num_generations batch_size dtype"
)
_FILE = "answers.jsonl"


@dataclass(kw_only=True)
class GenerateFlags(AnsweringFlags):
    """Answer a question, or a file of them."""

    model_name_or_path: str = flag(REQUIRED, "A model or a LoRA adapter.")
    question: str | None = flag(None, "One question, in place of --dataset_name. <image> marks may place its images.")
    image: list[str] | None = flag(None, "The question's images.", action="extend")
    video: list[str] | None = flag(None, "The question's videos.", action="extend")
    task: str | None = flag(None, "The question's task, if the checkpoint was trained with a template for each.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.question_template or ()) > 1:
            raise UsageError("--question_template takes one template here. Put quotes around one with spaces.")
        if self.question is None and not (self.dataset_name or self.data_file_paths):
            raise UsageError("Give a --question, or a file of them with --dataset_name.")
        of_files = [option.name for option in fields(SourceFlags) if option.name != "tasks"]
        for name in ["image", "video", "task"] if self.question is None else [*of_files, "dataset_split"]:
            if getattr(self, name):
                raise UsageError(f"--{name} {'needs' if self.question is None else 'does not go with'} --question.")


def main(argv: Sequence[str]) -> str:
    flags = GenerateFlags.parse(argv, "generate", _MAIN_FLAGS)
    sources = _sources(flags)
    with launched_processes() as (processes, device):
        resolve_dtype(flags, device, processes)
        attention = attention_of(flags, device)
        (job,) = plan_jobs(flags, sources, {"": flags.model_name_or_path}, processes)
        if flags.task and flags.task not in {*(job.checkpoint.trained_with.tasks or ()), *job.rows.examples.task_names}:
            raise UsageError(f"--task {flags.task} has no settings of its own in this checkpoint or in --tasks.")
        if flags.output_dir:
            refuse_to_replace(sources, [job.folder / _FILE])
            _refuse_a_users_file(job.folder / _FILE)
        with locked(job.folder, "generate", processes) if flags.output_dir else nullcontext():
            with loading([job], flags, attention, device, processes) as loaded:
                answering = Answering(job, loaded, flags, processes)
                records = answering.records("Answering", lambda rows: list(map(_record, rows)))
            if flags.output_dir and processes.rank == 0:
                _keep_other_answers(job.folder, records)
                save_images(records, job.folder)
                write_records(job.folder / _FILE, records)
                answering.finish()
    if flags.question is not None:
        return "\n\n".join(_as_text(reply) for reply in (records[0], *records[0].get("samples", ())))
    if flags.output_dir:
        skipped = f", {len(job.rows.problems)} rows skipped" if job.rows.problems else ""
        cut_off = sum(record["cut_off"] for record in records)
        return f"Wrote {len(records)} answers to {job.folder / _FILE} ({cut_off} cut off{skipped})."
    return "\n".join(json.dumps(as_recorded(_without_pixels(record)), ensure_ascii=False) for record in records)


def _sources(flags: GenerateFlags) -> list[Source]:
    if flags.question is None:
        data = build(DataOptions, flags, question_template=None)
        return data.sources(Split.to_answer(flags.dataset_split))
    for kind, names in (("image", flags.image), ("video", flags.video)):
        for name in names or ():
            if not Path(name).expanduser().exists():
                raise UsageError(f"--{kind} {name} does not exist.")
    row = {"problem": flags.question, "images": flags.image, "videos": flags.video, "task": flags.task}
    return [dataset_source(Dataset.from_list([{k: v for k, v in row.items() if v is not None}]), "--question")]


def _refuse_a_users_file(file: Path) -> None:
    if file.is_file():
        with file.open("rb") as opened:
            start = opened.read(64)
        if start and not re.match(rb'\{"row": \d+, "source":', start):
            raise UsageError(f"{file} was not written by open-r1 generate. Move it, or choose another --output_dir.")


def _keep_other_answers(folder: Path, records: Sequence[Prediction]) -> None:
    if (folder / _FILE).is_file() and list(read_whole_records(folder / _FILE)) not in ([], as_recorded(records)):
        set_aside(folder, [_FILE])


def _record(row: AnsweredRow) -> Prediction:
    def described(reply: Reply) -> Prediction:
        return {"completion": reply.completion, "answer": extract_answer(reply.completion)} | reply.record()

    greedy, *samples = map(described, row.replies)
    about = {"question": row.question} | ({} if row.solution is None else {"solution": row.solution})
    record = asdict(row.place) | about | greedy | ({"samples": samples} if samples else {})
    unrepeated = {name: value for name, value in row.recorded_columns.items() if (name, value) not in about.items()}
    return with_columns(record, unrepeated)


def _without_pixels(record: Prediction) -> Prediction:
    """Replace the turns' images with their count: in print, they have no folder to go to."""
    turns = {"turns": [turn | {"images": len(turn["images"])} for turn in record["turns"]]} if "turns" in record else {}
    samples = {"samples": list(map(_without_pixels, record["samples"]))} if "samples" in record else {}
    return record | turns | samples


def _as_text(reply: Prediction) -> str:
    if reply["cut_off"]:
        logger.warning("An answer was cut off at its length limit. --max_completion_length sets another.")
    earlier = [f"[{turn['role']}] {turn['text']}" for turn in reply.get("turns", ())[:-1]]
    return "\n".join([*earlier, reply["completion"].strip()])

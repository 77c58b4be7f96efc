"""`open-r1 generate`: a checkpoint's answers to one question or to a file of them. Nothing is graded."""

import argparse
import json
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path

from datasets import Dataset

from open_r1.data.options import DataOptions
from open_r1.data.recorded import with_columns
from open_r1.data.sources import Source, dataset_source
from open_r1.data.splits import Split
from open_r1.data.turns import save_images
from open_r1.evaluation.earlier import set_aside
from open_r1.evaluation.flags import TEMPLATE_HELP, parse_with_answering_flags
from open_r1.evaluation.jobs import plan_jobs, refuse_to_replace
from open_r1.evaluation.predictions import AnsweredRow, Prediction, Reply
from open_r1.evaluation.running import Answering, attention_of, launched_processes, loading, resolve_dtype
from open_r1.grading.verdict import extract_answer
from open_r1.runs.lock import locked
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import Parser, build
from open_r1.utils.json_files import as_recorded, read_whole_records, write_records

logger = logging.getLogger(__name__)

_MAIN_FLAGS = (
    "model_name_or_path question image video dataset_name output_dir question_template max_completion_length "
    "max_pixels num_generations batch_size dtype"
)
_FILE = "answers.jsonl"
_OF_ASKING = ("question_template", "system_prompt", "tasks")  # the data flags that one question has a use for


def main(argv: Sequence[str]) -> str:
    flags = _parse(argv)
    sources = _sources(flags)
    with launched_processes() as (processes, device):
        resolve_dtype(flags, device, processes)
        attention = attention_of(flags, device)
        (job,) = plan_jobs(flags, sources, {"": flags.model_name_or_path}, processes, grades=False)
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


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    about = "Answer a question, or a file of them, asked as the checkpoint was trained."
    parser = Parser(_MAIN_FLAGS, prog="open-r1 generate", description=about)
    add = parser.add_argument
    add("--model_name_or_path", required=True, help="a model or a LoRA adapter")
    add("--question", help="one question, in place of --dataset_name. <image> marks may place its images")
    add("--image", nargs="+", action="extend", metavar="FILE", help="the question's images")
    add("--video", nargs="+", action="extend", metavar="FILE", help="the question's videos")
    add("--task", help="the question's task, if the checkpoint was trained with a template for each")
    add("--output_dir", help=f"where {_FILE} goes. Without it, the answers are printed as JSON lines")
    add("--question_template", nargs=1, help=f"{TEMPLATE_HELP}. Default: the checkpoint's, or think")
    parser.set_defaults(reward_funcs=None)
    flags = parse_with_answering_flags(parser, argv)
    if flags.question is None and not (flags.dataset_name or flags.data_file_paths):
        raise UsageError("Give a --question, or a file of them with --dataset_name.")
    of_data = [option.name for option in fields(DataOptions) if option.name not in _OF_ASKING]
    others = ["image", "video", "task"] if flags.question is None else [*of_data, "dataset_split"]
    for name in (name for name in others if getattr(flags, name)):
        raise UsageError(f"--{name} {'needs' if flags.question is None else 'does not go with'} --question.")
    return flags


def _sources(flags: argparse.Namespace) -> list[Source]:
    if flags.question is None:
        data = build(DataOptions, flags, question_template=None)
        return data.sources(Split.to_answer(flags.dataset_split))
    for flag in ("image", "video"):
        for name in (name for name in getattr(flags, flag) or () if not Path(name).expanduser().exists()):
            raise UsageError(f"--{flag} {name} does not exist.")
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
    """For printing: the turns' images have no folder to go to."""
    turns = {"turns": [turn | {"images": len(turn["images"])} for turn in record["turns"]]} if "turns" in record else {}
    samples = {"samples": list(map(_without_pixels, record["samples"]))} if "samples" in record else {}
    return record | turns | samples


def _as_text(reply: Prediction) -> str:
    if reply["cut_off"]:
        logger.warning("An answer was cut off at its length limit. --max_completion_length sets another.")
    earlier = [f"[{turn['role']}] {turn['text']}" for turn in reply.get("turns", ())[:-1]]
    return "\n".join([*earlier, reply["completion"].strip()])

"""`open-r1 eval`."""

import argparse
import datetime
import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from open_r1.data.chats import PRESETS, Template
from open_r1.data.examples import Examples
from open_r1.data.options import DataOptions
from open_r1.data.tasks import NO_TASK, Task, read_tasks
from open_r1.data.videos import VideoSettings
from open_r1.engines.devices import refuse_unusable_gpu
from open_r1.engines.failures import failing_together
from open_r1.errors import UsageError
from open_r1.evaluation import compare, results
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.batching import CPU_BATCH_SIZE, gpu_batch_size
from open_r1.evaluation.flags import parse
from open_r1.evaluation.predictions import AnsweredRow, Grader, Prediction
from open_r1.evaluation.progress import SavedProgress
from open_r1.evaluation.samplers import Loaded, with_transformers, with_vllm
from open_r1.flags import build
from open_r1.modeling.checkpoint import Checkpoint, find_checkpoint
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.loading import usable_attention
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.modeling.screening import Screen, ScreenedRows
from open_r1.processes import ONE_PROCESS, Processes
from open_r1.rewards.calling import RewardCaller
from open_r1.rewards.guards import check_signatures
from open_r1.rewards.lookup import find_rewards, is_built_in, needs_solution
from open_r1.rewards.tasks import TaskRewards
from open_r1.rollout.decoding import refuse_graph
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.rollout.vllm_requests import check_image_count
from open_r1.runs.lock import locked
from open_r1.sharing.path import sharing_obstacle
from open_r1.tools.functions import BUILT_IN
from open_r1.tools.interaction import Interaction, interaction_of, reward_column_names
from open_r1.tools.options import NO_TOOLS, TurnOptions

logger = logging.getLogger(__name__)

_SPLITS = ("test", "validation", "val", "valid", "train")


@dataclass(frozen=True)
class Job:
    """One checkpoint, asked in one way."""

    label: str
    folder: Path
    checkpoint: Checkpoint
    template: Template
    encoder: PromptEncoder
    rows: ScreenedRows
    grader: Grader
    max_completion_length: int
    interaction: Interaction | None = None

    def load(self, row: int) -> LoadedRow:
        return load_row(self.rows.examples[row], self.encoder, self.rows.column_names)


def main(argv: Sequence[str]) -> str:
    flags = parse(argv)
    refuse_unusable_gpu()
    with _launched_processes() as (processes, device), ExitStack() as locks:
        attention = usable_attention(flags.attn_implementation, device, half_precision=flags.dtype != "float32")
        if flags.dtype != "float32":
            logger.warning(f"With --dtype {flags.dtype}, rounding can change a close answer with --batch_size.")
        jobs = _plan(flags, processes)  # whatever can be refused is, before any weights load
        for folder in dict.fromkeys([Path(flags.output_dir), *(job.folder for job in jobs)]):
            locks.enter_context(locked(folder, "eval", processes))
        scored = []
        for _, checkpoint_jobs in itertools.groupby(jobs, key=lambda job: id(job.checkpoint)):
            scored += _run_checkpoint(list(checkpoint_jobs), flags, attention, device, processes)
        if len(jobs) == 1:
            return results.describe(scored[0][1])
        for name in ("results.json", "predictions.jsonl"):  # an earlier evaluation's would pass for this one's
            Path(flags.output_dir, name).unlink(missing_ok=True)
    predictions, settings = zip(*scored, strict=True)
    if flags.question_template:  # they differ on request, and the labels say so
        settings = tuple(job_settings | {"question_template": None} for job_settings in settings)
    return compare.table([(job.label, graded) for job, graded in zip(jobs, predictions, strict=True)], settings)


@contextmanager
def _launched_processes() -> Iterator[tuple[Processes, torch.device]]:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ONE_PROCESS, device
        return
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device.index)
    # Only Python objects are exchanged, and one process may finish long before another.
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    with failing_together():
        yield Processes(torch.distributed.get_rank(), torch.distributed.get_world_size()), device
    torch.distributed.destroy_process_group()


def _plan(flags: argparse.Namespace, processes: Processes) -> list[Job]:
    data = build(DataOptions, flags, question_template=None)
    sources = data.sources([flags.dataset_split] if flags.dataset_split else _SPLITS)
    logger.info(f"Scoring {', '.join(source.name for source in sources)}")
    models, templates = flags.model_name_or_path, list(dict.fromkeys(flags.question_template or [None]))
    jobs = []
    decoded_sizes: dict[int, list[tuple[int, int]]] = {}
    for model, model_label in zip(models, compare.short_names(models), strict=True):
        refuse_reward_model(model)
        checkpoint = find_checkpoint(model, flags.base_model_name_or_path)
        if (given := flags.chat_template_kwargs) is not None:
            checkpoint = replace(checkpoint, trained_with=replace(checkpoint.trained_with, chat_template_kwargs=given))
        is_known = flags.sharing_verified or not unlisted_part(checkpoint.config)
        refuse_graph(
            flags.decoding, is_shared=flags.share_prompt and is_known and not sharing_obstacle(checkpoint.config)
        )
        encoder = checkpoint.encoder(
            flags.min_pixels, flags.max_pixels, VideoSettings.of(flags, checkpoint.trained_with)
        )
        interaction = interaction_of(_turn_options(checkpoint, flags), encoder, checkpoint.config)
        length = flags.max_completion_length or checkpoint.trained_with.max_completion_length or 512
        rewards = find_rewards(flags.reward_funcs or ["accuracy"], length, flags)
        rewards += interaction.rewards if interaction else []
        screen = Screen(
            encoder,
            flags.max_prompt_length,
            max_bad_rows=flags.max_bad_rows,
            decodes_images=True,
            measures_prompts=flags.use_vllm or flags.batch_size is None,
            video=encoder.video,
            decoded_sizes=decoded_sizes,
        )
        for number, given in enumerate(templates, start=1):
            template = checkpoint.trained_with.template(given, flags.system_prompt)
            tasks, trained = read_tasks(data.tasks), _trained_tasks(checkpoint, given, flags)
            tasks = trained | {name: task.over(trained.get(name, NO_TASK)) for name, task in tasks.items()}
            examples = Examples(sources, template, needs_solution(rewards), tasks=tasks)
            examples.task_names -= trained.keys()  # a benchmark need not have them all
            task_rewards = TaskRewards(rewards, None, map(_unweighted, examples.task_settings), length, flags)
            rows = replace(screen, rewards=task_rewards).admit(examples, processes)
            check_signatures(task_rewards.functions, reward_column_names(rows, interaction))
            _refuse_unloaded_rewards(checkpoint, rows, flags)
            if flags.use_vllm:
                tool_images = interaction.max_images if interaction else 0
                check_image_count(checkpoint.config.model_type, rows.most_images + tool_images)
            parts = [model_label] * (len(models) > 1)
            parts += [given if given in PRESETS else f"template{number}"] * (len(templates) > 1)
            folder = Path(flags.output_dir, "-".join(parts).replace("/", "-"))
            grader = Grader(rewards, flags.correct_threshold, None, task_rewards, RewardCaller(flags.reward_timeout))
            jobs.append(Job(", ".join(parts), folder, checkpoint, template, encoder, rows, grader, length, interaction))
    if flags.base_model_name_or_path and not any(job.checkpoint.base for job in jobs):
        raise UsageError("--base_model_name_or_path goes with a LoRA adapter, and --model_name_or_path names none.")
    written = {(job.folder / name).resolve() for job in jobs for name in ("results.json", "predictions.jsonl")}
    for source in (source for source in sources if Path(source.name).resolve() in written):
        raise UsageError(f"{source.name} is the data, and the results would replace it. Choose another --output_dir.")
    return jobs


def _turn_options(checkpoint: Checkpoint, flags: argparse.Namespace) -> TurnOptions:
    """As the checkpoint was trained, except for what flags say. Its file chooses no code to run."""
    trained = TurnOptions.of(checkpoint.trained_with)
    if NO_TOOLS in (flags.environment, *(flags.tools or ())):
        return TurnOptions.of(flags)
    if flags.tools or flags.environment:
        return TurnOptions.of(flags, replace(trained, tools=None, environment=None))
    if trained.environment or not set(trained.tools or ()) <= BUILT_IN.keys():
        name, code = ("--environment", [trained.environment]) if trained.environment else ("--tools", trained.tools)
        raise UsageError(
            f"{checkpoint.name} was trained with {name} {' '.join(code or ())}. "
            f"Pass {name} to load that code, or {name} {NO_TOOLS} to score single turns."
        )
    return TurnOptions.of(flags, trained)


def _trained_tasks(checkpoint: Checkpoint, template: str | None, flags: argparse.Namespace) -> dict[str, Task]:
    """The tasks as the checkpoint was trained on them, except for what flags say. Its file chooses no code to run."""
    tasks = {}
    for name, saved in (checkpoint.trained_with.tasks or {}).items():
        rewards = tuple(saved.get("reward_funcs", ()))
        tasks[name] = Task(
            saved.get("question_template") if template is None else None,
            saved.get("system_prompt") if flags.system_prompt is None else None,
            rewards if rewards and not flags.reward_funcs and all(map(is_built_in, rewards)) else None,
        )
    return tasks


def _refuse_unloaded_rewards(checkpoint: Checkpoint, rows: ScreenedRows, flags: argparse.Namespace) -> None:
    for name, saved in (checkpoint.trained_with.tasks or {}).items() if not flags.reward_funcs else ():
        if saved.get("reward_funcs") and name in rows.tasks and not rows.tasks[name].reward_funcs:
            raise UsageError(
                f"The task {name} was trained with {' '.join(saved['reward_funcs'])}. "
                "Name its rewards with --tasks, or those of all rows with --reward_funcs."
            )


def _unweighted(task: Task) -> Task:
    """The task without its reward weights, since an evaluation reports each reward by itself."""
    return replace(task, reward_weights=None)


def _run_checkpoint(
    jobs: Sequence[Job], flags: argparse.Namespace, attention: str | None, device: torch.device, processes: Processes
) -> list[tuple[list[Prediction], results.Results]]:
    first = jobs[0]
    if flags.use_vllm:
        rows, length = [job.rows for job in jobs], first.max_completion_length
        tool_images = 0
        if first.interaction is not None:
            tool_images = first.interaction.max_images
            length += first.interaction.room_for_reset(length, max(own.longest_prompt for own in rows))
        loading = with_vllm(first.checkpoint, first.encoder, rows, length, flags, device, processes, tool_images)
    else:
        loading = with_transformers(first.checkpoint, flags, attention, device)
    weights = first.checkpoint.weights()
    with loading as loaded:
        if len({*processes.gather(weights), first.checkpoint.weights()}) > 1:
            raise UsageError(f"The weights in {first.checkpoint.name} changed while they loaded. Run this again.")
        return [_run(job, loaded, weights, flags, processes) for job in jobs]


def _run(
    job: Job, loaded: Loaded, weights: str | None, flags: argparse.Namespace, processes: Processes
) -> tuple[list[Prediction], results.Results]:
    sampling = SamplingSettings(
        job.max_completion_length,
        job.encoder.end_token_ids(loaded.generation_config),
        job.encoder.placeholder_ids,
        temperature=flags.temperature,
        top_k=flags.top_k,
        top_p=flags.top_p,
    )
    tokenizer, interaction = job.encoder.tokenizer, job.interaction
    answerer = Answerer(loaded.sampler(sampling), tokenizer, flags.num_generations, flags.seed, interaction)
    deciding = [
        job.checkpoint.fingerprint(),
        asdict(sampling),
        flags.dtype,
        flags.use_vllm,
        flags.num_generations,
        flags.seed,
        *([interaction.options] if interaction else []),
    ]
    saved = SavedProgress(job.folder, deciding)
    if saved:
        logger.info(f"Picking up an interrupted evaluation, which had answered {len(saved)} rows.")

    # For one batch size, the batches are the same however many processes share them.
    usable, size = job.rows.usable, flags.batch_size or _fitting_batch_size(job, loaded.model, answerer, processes)
    batches = processes.share([usable[start : start + size] for start in range(0, len(usable), size)])
    mine: list[Prediction] = []
    title = f"Evaluating {job.label}".strip() + (f" (1 of {processes.count} processes)" if processes.count > 1 else "")
    with tqdm(total=sum(map(len, batches)), desc=title, unit="row", disable=processes.rank > 0) as bar:
        for batch in batches:
            rows = [job.load(row) for row in batch]
            mine += job.grader.predictions(_answered(rows, answerer, loaded.model, saved))
            bar.update(len(rows))

    predictions = sorted(itertools.chain(*processes.gather(mine)), key=lambda prediction: prediction["row"])
    if processes.rank > 0:
        return predictions, results.tally(predictions)
    settings = _settings(job, flags, processes) | {"batch_size": size, "weights": weights}
    summed = results.save(job.folder, predictions, settings)
    saved.remove()
    return predictions, summed


def _answered(rows: Sequence[LoadedRow], answerer: Answerer, model: Any, saved: SavedProgress) -> list[AnsweredRow]:
    if answerer.interaction is None:
        if (tokens := saved.find(rows)) is None:
            saved.add(rows, tokens := answerer.generate(model, rows))
        return list(map(answerer.answered, rows, tokens))
    if (replies := saved.find_turns(rows)) is None:
        replies = answerer.replies(model, rows)
        if not answerer.interaction.has_instances:  # rewards may read those, and they cannot be saved
            saved.add_turns(rows, replies)
    return list(map(answerer.with_replies, rows, replies))


def _fitting_batch_size(job: Job, model: Any, answerer: Answerer, processes: Processes) -> int:
    """A batch size that fits in memory. It is the same in every process, whose GPUs may differ."""
    if not (isinstance(answerer.sampler, Sampler) and answerer.sampler.shares_prompts):
        return CPU_BATCH_SIZE  # `generate` takes all of a batch's images through the tower at once
    memory = min(processes.gather(torch.cuda.mem_get_info(model.device)[1]))
    rows, lengths = (
        math.ceil(len(job.rows.usable) / processes.count),
        (job.rows.longest_prompt, job.max_completion_length),
    )
    size = gpu_batch_size(model, memory, rows, *lengths, group_size=max(answerer.samples, 1))
    logger.info(f"Taking {size} rows at once. --batch_size sets another number.")
    return size


def _settings(job: Job, flags: argparse.Namespace, processes: Processes) -> dict[str, Any]:
    """What was in force, whether it came from a flag or from the checkpoint."""
    trained_with = job.checkpoint.trained_with
    return vars(flags) | {
        "model_name_or_path": job.checkpoint.name,
        "base_model_name_or_path": job.checkpoint.base,
        "question_template": job.template.name,
        "system_prompt": job.template.system_prompt,
        "chat_template_kwargs": trained_with.chat_template_kwargs or None,
        "task_templates": job.rows.task_templates,
        "reward_funcs": flags.reward_funcs or ["accuracy"],
        "max_completion_length": job.max_completion_length,
        "max_pixels": flags.max_pixels or trained_with.max_pixels,
        "min_pixels": flags.min_pixels or trained_with.min_pixels,
        **asdict(job.encoder.video),
        **(job.interaction.record() if job.interaction else {"tools": None, "environment": None}),
        "processes": processes.count,
        "sources": [source.name for source in job.rows.examples.sources],
        "skipped_rows": [problem.record() for problem in job.rows.problems],
        "prompt": job.encoder.shown(job.load(job.rows.usable[0]).prompt),
    }

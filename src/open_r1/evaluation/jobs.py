"""The jobs of `eval` and `generate`, made before any weights load: each checkpoint, how it is asked, and its rows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from open_r1.data.chats import PRESETS, Template
from open_r1.data.examples import Examples
from open_r1.data.sources import Source
from open_r1.data.tasks import NO_TASK, Task, read_tasks
from open_r1.data.turns import ENVIRONMENT
from open_r1.data.videos import VideoSettings
from open_r1.dataset.checking import CheckedRows, RowChecker
from open_r1.evaluation.flags import AnsweringFlags, EvalFlags
from open_r1.evaluation.predictions import Grader
from open_r1.grading.grounding import solution_boxes
from open_r1.modeling.checkpoint import Checkpoint
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.rewards.calling import RewardCaller, check_signatures
from open_r1.rewards.judge import ask_test_questions
from open_r1.rewards.lookup import TEXT_REWARDS, find_rewards, is_built_in, needs_solution, own_metric
from open_r1.rewards.tasks import TaskRewards
from open_r1.runs.model_card import ModelCard
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.vllm.requests import check_image_count, check_model
from open_r1.sharing.config import sharing_obstacle
from open_r1.tools.functions import BUILT_IN_TOOLS
from open_r1.tools.interaction import Interaction, interaction_of, reward_column_names
from open_r1.tools.options import NO_TOOLS, TurnOptions, has_environment, is_paid_by_environment
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)

_ROWS_TRIED = 50


@dataclass(frozen=True)
class EvaluationJob:
    """One checkpoint, asked in one way."""

    label: str
    folder: Path
    checkpoint: Checkpoint
    template: Template
    encoder: PromptEncoder
    rows: CheckedRows
    grader: Grader
    max_completion_length: int
    interaction: Interaction | None = None
    reward_names: Sequence[str] = ()
    samples: int = 0  # beside each row's first answer
    sampling: Mapping[str, Any] | None = None  # a task's own settings, by which the first answer is drawn too

    @property
    def tool_images(self) -> int:
        return self.interaction.max_images if self.interaction else 0

    def load(self, row: int) -> LoadedRow:
        return load_row(self.rows.examples[row], self.encoder, self.rows.column_names)


@dataclass(frozen=True)
class Respondent:
    """A checkpoint with its limits and tools, which are the same whatever it is asked."""

    checkpoint: Checkpoint
    encoder: PromptEncoder
    turns: TurnOptions
    interaction: Interaction | None
    length: int  # of a completion

    @classmethod
    def of(cls, checkpoint: Checkpoint, flags: AnsweringFlags) -> "Respondent":
        video = VideoSettings.of(flags, checkpoint.trained_with)
        encoder = checkpoint.encoder(flags.min_pixels, flags.max_pixels, video)
        encoder.habits = encoder.habits.with_settings(vars(flags))
        turns = _turn_options(checkpoint, flags)
        if (length := flags.max_completion_length or _trained_length(checkpoint, flags)) is None:
            length, turns.max_turn_length = turns.default_lengths()
        return cls(checkpoint, encoder, turns, interaction_of(turns, encoder, checkpoint.config), length)

    def row_checker(self, flags: AnsweringFlags) -> RowChecker:
        return RowChecker(
            self.encoder,
            flags.max_prompt_length,
            max_bad_rows=flags.max_bad_rows,
            decodes_images=True,
            measures_prompts=flags.use_vllm or flags.batch_size is None,
            video=self.encoder.video,
        )

    def job(
        self, label: str, folder: Path, template: Template, rows: CheckedRows, grader: Grader, flags: AnsweringFlags
    ) -> EvaluationJob:
        asking = self.checkpoint, template, self.encoder, rows, grader, self.length, self.interaction
        job = EvaluationJob(label, folder, *asking, samples=flags.num_generations)
        if flags.use_vllm:
            check_model(self.checkpoint.config, getattr(torch, flags.dtype, None))
            check_image_count(self.checkpoint.config.model_type, rows.most_images + job.tool_images)
        return job


def respondents_of(flags: AnsweringFlags, models: Mapping[str, str]) -> dict[str, Respondent]:
    checkpoints = {label: _checkpoint(model, flags) for label, model in models.items()}
    if flags.base_model_name_or_path and not any(checkpoint.base for checkpoint in checkpoints.values()):
        raise UsageError("--base_model_name_or_path goes with a LoRA adapter, and --model_name_or_path names none.")
    return {label: Respondent.of(checkpoint, flags) for label, checkpoint in checkpoints.items()}


def job_name(flags: AnsweringFlags, model_label: str, template: str | None) -> tuple[str, Path]:
    """Name a job, and its folder. An only model with an only template writes to --output_dir itself."""
    parts = [model_label] if model_label else []
    if len(flags.templates) > 1:
        parts.append(template if template in PRESETS else f"template{flags.templates.index(template) + 1}")
    return ", ".join(parts), Path(flags.output_dir or "", "-".join(parts).replace("/", "-"))


def plan_jobs(
    flags: AnsweringFlags, sources: Sequence[Source], models: Mapping[str, str], processes: Processes
) -> list[EvaluationJob]:
    """Make a job for each model and template. `models` are by label."""
    jobs = []
    decoded_sizes: dict[int, list[tuple[int, int]]] = {}
    respondents = respondents_of(flags, models)
    given_rewards, names = None, []
    if isinstance(flags, EvalFlags):  # `generate` grades nothing
        given_rewards, checkpoints = flags.reward_funcs, [one.checkpoint for one in respondents.values()]
        is_a_game = has_environment(flags) and is_paid_by_environment(flags, Examples(sources, needs_question=False))
        names = given_rewards or [ENVIRONMENT if is_a_game else _metric(checkpoints, sources)]
        if ENVIRONMENT in names and not has_environment(flags):
            raise UsageError(f"--reward_funcs {ENVIRONMENT} needs --environment.")
    for model_label, respondent in respondents.items():
        checkpoint, interaction, length = respondent.checkpoint, respondent.interaction, respondent.length
        rewards = find_rewards(names, length, flags)
        if interaction and names:
            rewards += interaction.own_rewards(rewards)
            interaction.must_pay = ENVIRONMENT in names and (bool(given_rewards) or len(rewards) == 1)
        checker = replace(respondent.row_checker(flags), decoded_sizes=decoded_sizes)
        for given in flags.templates:
            template = checkpoint.trained_with.template(given, flags.system_prompt)
            saved = _trained_tasks(checkpoint, given, flags.system_prompt, given_rewards)
            tasks = saved | {
                name: task.over(saved.get(name, NO_TASK)) for name, task in read_tasks(flags.tasks).items()
            }
            needs_question = not has_environment(respondent.turns)
            examples = Examples(sources, template, needs_solution(rewards), None, tasks, needs_question)
            examples.task_names -= saved.keys()  # a benchmark need not have them all
            if isinstance(flags, EvalFlags):
                task_rewards = TaskRewards(rewards, None, map(_unweighted, examples.task_settings), length, flags)
                grading = replace(checker, rewards=task_rewards, allows_unpaid=flags.allow_unpaid_answers)
                rows = grading.usable_rows(examples, processes)
                check_signatures(task_rewards.functions, reward_column_names(rows.column_names, interaction))
                if not given_rewards:
                    _refuse_unloaded_rewards(checkpoint, rows)
                ask_test_questions(task_rewards.functions)
                call = RewardCaller(flags.reward_timeout)
                grader = Grader(
                    rewards, flags.correct_threshold, None, task_rewards, call, success_decides=not given_rewards
                )
            else:
                rows, grader = checker.usable_rows(examples, processes), Grader(())
            job = respondent.job(*job_name(flags, model_label, given), template, rows, grader, flags)
            jobs.append(replace(job, reward_names=names))
    return jobs


def refuse_to_replace(sources: Sequence[Source], files: Iterable[Path]) -> None:
    written = set(map(Path.resolve, files))
    for name in (source.name for source in sources):
        if Path(name).resolve() in written:
            raise UsageError(f"{name} is the data, and the results would replace it. Choose another --output_dir.")


def _checkpoint(model: str, flags: AnsweringFlags) -> Checkpoint:
    refuse_reward_model(model)
    checkpoint = find_checkpoint(model, flags.base_model_name_or_path, flags.quantize_base)
    if (given := flags.chat_template_kwargs) is not None:
        checkpoint = replace(checkpoint, trained_with=replace(checkpoint.trained_with, chat_template_kwargs=given))
    is_known = flags.sharing_verified or not unlisted_part(checkpoint.config)
    is_shared = flags.share_prompt and is_known and not sharing_obstacle(checkpoint.config)
    Decoding.of(flags).refuse_what_cannot_be(checkpoint.config, is_shared)
    return checkpoint


def _metric(checkpoints: Iterable[Checkpoint], sources: Sequence[Source]) -> str:
    """The metric that the checkpoints were trained with. One serves them all, so that their scores compare."""
    metrics = {metric for checkpoint in checkpoints if (metric := _trained_metric(checkpoint))}
    if not metrics <= TEXT_REWARDS.keys():  # a grounding model may be scored on questions too
        has_boxes = any(
            solution_boxes(example.solution) for example in Examples(sources, needs_question=False).sample(_ROWS_TRIED)
        )
        metrics = metrics if has_boxes else metrics & TEXT_REWARDS.keys()
    if len(metrics) > 1:
        raise UsageError(f"The models were trained with {' and '.join(sorted(metrics))}. Choose with --reward_funcs.")
    if (metric := next(iter(metrics), "accuracy")) != "accuracy":
        logger.info(f"Grading by {metric}, as in training. --reward_funcs names another.")
    return metric


def _trained_metric(checkpoint: Checkpoint) -> str | None:
    if checkpoint.trained_with.metric:
        return own_metric([checkpoint.trained_with.metric])
    # A model of format version 2 has it only among the rewards in its manifest.
    card = ModelCard.saved_in(Path(checkpoint.name))
    return own_metric([name.removesuffix("_reward") for name in card.rewards]) if card and not card.tasks else None


def _turn_options(checkpoint: Checkpoint, flags: AnsweringFlags) -> TurnOptions:
    """Return the turns' options as trained, except for what flags say. A checkpoint's file chooses no code to run."""
    trained = TurnOptions.of(checkpoint.trained_with)
    if NO_TOOLS in (flags.environment, *(flags.tools or ())):
        return TurnOptions.of(flags)
    if trained.history_func and not flags.history_func and (flags.tools or flags.environment or trained.tools):
        raise UsageError(
            f"{checkpoint.name} was trained with --history_func {trained.history_func}. Pass --history_func to load "
            f"that code, or --history_func {NO_TOOLS} to show whole episodes."
        )
    if (
        flags.environment
        and flags.environment_kwargs is None
        and (names := checkpoint.trained_with.environment_arguments)
    ):
        raise UsageError(
            f"{checkpoint.name} was trained with --environment_kwargs for {', '.join(names)}, whose values it does "
            "not hold. Pass them, or '{}' for the environment's defaults."
        )
    if flags.tools or flags.environment:
        return TurnOptions.of(flags, replace(trained, tools=None, environment=None))
    if trained.environment or not set(trained.tools or ()) <= BUILT_IN_TOOLS.keys():
        name, code = ("--environment", [trained.environment]) if trained.environment else ("--tools", trained.tools)
        raise UsageError(
            f"{checkpoint.name} was trained with {name} {' '.join(code or ())}. "
            f"Pass {name} to load that code, or {name} {NO_TOOLS} to score single turns."
        )
    return TurnOptions.of(flags, trained)


def _trained_length(checkpoint: Checkpoint, flags: AnsweringFlags) -> int | None:
    """The checkpoint's limit, unless that followed its turns and should follow these, or was for a single turn."""
    trained = checkpoint.trained_with
    has_followed = (
        trained.max_turn_length and trained.max_completion_length == TurnOptions.of(trained).default_lengths()[0]
    )
    return (
        None if has_followed or (has_environment(flags) and not trained.environment) else trained.max_completion_length
    )


def _trained_tasks(
    checkpoint: Checkpoint, template: str | None, system_prompt: str | None, reward_funcs: Sequence[str] | None
) -> dict[str, Task]:
    """The tasks as the checkpoint was trained on them, except for what flags say. Its file chooses no code to run."""
    tasks = {}
    for name, saved in (checkpoint.trained_with.tasks or {}).items():
        rewards = tuple(saved.get("reward_funcs", ()))
        tasks[name] = Task(
            saved.get("question_template") if template is None else None,
            saved.get("system_prompt") if system_prompt is None else None,
            rewards if rewards and not reward_funcs and all(map(is_built_in, rewards)) else None,
        )
    return tasks


def _refuse_unloaded_rewards(checkpoint: Checkpoint, rows: CheckedRows) -> None:
    for name, saved in (checkpoint.trained_with.tasks or {}).items():
        if saved.get("reward_funcs") and name in rows.tasks and not rows.tasks[name].reward_funcs:
            raise UsageError(
                f"The task {name} was trained with {' '.join(saved['reward_funcs'])}. "
                "Name its rewards with --tasks, or those of all rows with --reward_funcs."
            )


def _unweighted(task: Task) -> Task:
    """The task without its reward weights, since an evaluation reports each reward by itself."""
    return replace(task, reward_weights=None)

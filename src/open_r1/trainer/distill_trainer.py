"""On-policy distillation: GRPO's step, with the teacher of `rl/teacher.py` and the loss of `rl/distillation.py`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from open_r1.config.checks import check_metric_name
from open_r1.config.distill import DistillConfig
from open_r1.evaluation.validation import greedy_metrics
from open_r1.rl.distillation import DistillationObjective, DistillationStep, NoAdvantages
from open_r1.rl.step import Step
from open_r1.rl.teacher import Teacher
from open_r1.rl.teacher_setup import is_a_second_model, set_up_teacher
from open_r1.rl.vllm_sampler import VLLMRolloutSampler
from open_r1.runs.summary import RunSummary
from open_r1.trainer.assembly import ResolvedArguments, TrainerArguments
from open_r1.trainer.grpo_trainer import GRPOTrainer
from open_r1.utils.errors import UsageError


class DistillTrainer(GRPOTrainer):
    """Takes the arguments of `GRPOTrainer`, with a `DistillConfig`. It needs no `reward_funcs`."""

    command = "distill"
    config_class = DistillConfig
    _name = "on-policy distillation"
    _tag_names = ["trl", "distillation"]  # noqa: RUF012
    _paper = {"title": "On-Policy Distillation of Language Models", "id": "2306.13649"}  # noqa: RUF012
    _phases = ("loading", "sampling", "rewards", "reference", "teacher")

    def _check(self, arguments: TrainerArguments) -> ResolvedArguments:
        if not isinstance(arguments.args, DistillConfig):
            raise UsageError("`args` must be an open_r1.trainer.DistillConfig.")
        self._needs_rewards = arguments.args.grpo_weight > 0
        for name in ("advantage_func", "loss_func", "token_advantage_func"):
            if arguments.keywords[name] and not self._needs_rewards:
                raise UsageError(f"`{name}` cannot be honoured: it belongs to GRPO's loss, and `grpo_weight` is 0.")
        resolved = super()._check(arguments)
        if resolved.functions.contrast_images_func is not None:
            raise UsageError("--contrast_images_func cannot be honoured in distillation. Use open-r1 grpo.")
        if resolved.run.interaction is not None and resolved.run.interaction.window is not None:
            raise UsageError(
                "--keep_images and --history_func cannot be honoured in distillation: a teacher has prompts of its own."
            )
        if not isinstance(arguments.eval_dataset, Mapping):  # several have their names in their metrics
            check_metric_name(arguments.args, _validation_metrics(resolved))
        self._teacher_setup = set_up_teacher(resolved.run)
        self._keeps_first_adapter = not (is_a_second_model(resolved.run) or resolved.run.identity.teacher_follows)
        return resolved

    def _build_step(self) -> Step:
        step = super()._build_step()
        self.teacher = Teacher(self._context, self._run, self._policy, self._teacher_setup)
        self._has_second_tower = self.teacher.frozen is not None
        is_sampled, grpo_weight = self.args.divergence == "sampled", self.args.grpo_weight
        objective = DistillationObjective(**vars(step.objective), is_sampled=is_sampled, grpo_weight=grpo_weight)
        estimator = step.estimator if self._needs_rewards else NoAdvantages()
        return DistillationStep(
            **vars(replace(step, objective=objective, estimator=estimator, balancer=None)), teacher=self.teacher
        )

    def _choose_step(self) -> None:
        super()._choose_step()
        if self._bridge.overridden:
            raise UsageError(
                f"`{min(self._bridge.overridden)}` is overridden, and distillation never calls it. "
                "Use --token_weight_func, or subclass `DistillationObjective`."
            )

    def _restore_state(self, checkpoint: Path) -> None:
        super()._restore_state(checkpoint)
        self.teacher.load()

    def _summary(self) -> RunSummary:
        return replace(super()._summary(), teacher=self.teacher.describe())


def _validation_metrics(resolved: ResolvedArguments) -> list[str]:
    rows = resolved.run.rows.checked[-1]
    is_lacking = {"accuracy": "solution" not in rows.column_names, "reward": not resolved.rewards}
    return [
        name
        for name in ("loss", "divergence", *greedy_metrics(resolved.rewards, rows.tasks))
        if not is_lacking.get(name)
    ]


class DistillVLLMTrainer(DistillTrainer):
    """Distillation with vLLM as the student's sampler."""

    _sampler_class = VLLMRolloutSampler

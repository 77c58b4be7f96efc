"""Distillation's settings: GRPO's for sampling, and those of TRL's `DistillationConfig` for the teacher."""

from dataclasses import dataclass
from typing import Any

from open_r1.config.checks import Ranges, Unsupported, check_choices, check_ranges, refuse_unsupported
from open_r1.config.grpo import OF_GROUP_ADVANTAGES, GRPOConfig
from open_r1.rl.teacher_setup import teacher_pixel_limits
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

_OF_THE_POLICY_LOSS = (
    *OF_GROUP_ADVANTAGES,
    "epsilon",
    "epsilon_high",
    "delta",
    "advantage_func",
    "loss_func",
    "token_advantage_func",
)
_UNSUPPORTED: Unsupported = {
    "sync_ref_model": ((False,), "there is no reference model. Use --teacher_follows_student"),
    "offload_ref_model": ((True,), "there is no reference model. Use --offload_teacher"),
    "use_bias_correction_kl": ((False,), "there is no reference model"),
}
_OF_A_NAMED_MODEL: Unsupported = dict.fromkeys(
    ("teacher_model_revision", "teacher_model_init_kwargs"),
    ((None,), "without --teacher_model_name_or_path, the teacher is loaded as the student is"),
)
_RANGES: Ranges = {
    "num_generations": (lambda value: value >= 1, "at least 1"),
    "beta": (lambda value: 0 <= value <= 1, "from 0, for the forward KL, to 1, for the reverse KL"),
    "grpo_weight": (lambda value: value >= 0, "0 or more"),
}


@dataclass
class DistillConfig(GRPOConfig):
    """Distillation's settings. `beta` chooses the divergence, as in TRL, and there is no reference model."""

    teacher_model_name_or_path: str | None = flag(
        None, "A model with the student's vocabulary. Default: the starting weights, with a hint or other pixel limits."
    )
    teacher_follows_student: bool = flag(False, "Teach with the student's current weights. The two can drift together.")
    teacher_model_revision: str | None = flag(None, "The teacher's branch, tag or commit on the Hub.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = flag(None, "Arguments of its from_pretrained, as JSON.")
    teacher_hint: str | None = flag(None, "Text that only the teacher sees, such as 'The answer is {solution}.'")
    teacher_max_pixels: int | None = flag(None, "The largest area of an image for the teacher. Default: --max_pixels.")
    teacher_min_pixels: int | None = flag(None, "The smallest area of an image for the teacher. Default: --min_pixels.")
    offload_teacher: bool = flag(True, "Keep a teacher that is not sharded on the CPU between uses.")
    divergence: str = flag("full", "full: over the whole vocabulary. sampled: the reverse KL at the sampled token.")
    beta: float = flag(1.0, "1 is the reverse KL, 0 the forward KL, and a value between them a Jensen-Shannon one.")
    grpo_weight: float = flag(0.0, "Add GRPO's loss on --reward_funcs, times this. With 0, rewards are only logged.")
    num_generations: int = flag(4, "Completions of each prompt. They share it, so more cost little.")
    num_generations_eval: int | None = flag(1, "Completions of each prompt, for the validation loss.")
    loss_type: str = flag("dapo", "How the tokens' losses are averaged. dapo gives every token the same weight.")
    router_aux_loss_coef: float | None = flag(0.0, "Add a mixture of experts' load-balancing loss, times this.")

    _VALID_DICT_FIELDS = [*GRPOConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]  # noqa: RUF012

    @property
    def kl_weight(self) -> float:
        return 0.0

    def _check_counts(self) -> None:
        check_teaching(self)
        if self.grpo_weight:
            return super()._check_counts()
        reason = "it belongs to GRPO's loss, and --grpo_weight is 0"
        refuse_unsupported(self, {name: ((getattr(DistillConfig, name),), reason) for name in _OF_THE_POLICY_LOSS})
        check_choices(self, {"loss_type": ("dapo", "grpo", "bnpo", "dr_grpo", "luspo")})  # the others are policy losses
        self._check_generation_batch()
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model = "loss"


def check_teaching(flags: Any) -> None:
    """Refuse a teacher or a divergence that cannot work. `flags` has the fields of a `DistillConfig`."""
    check_choices(flags, {"divergence": ("full", "sampled")})
    check_ranges(flags, _RANGES)
    refuse_unsupported(flags, _UNSUPPORTED)
    if flags.divergence == "sampled" and flags.beta != 1:
        raise UsageError(f"--beta {flags.beta:g} needs --divergence full: a sampled token gives the reverse KL.")
    if flags.teacher_follows_student and flags.teacher_model_name_or_path:
        raise UsageError("--teacher_follows_student and --teacher_model_name_or_path exclude each other.")
    if not flags.teacher_model_name_or_path:
        refuse_unsupported(flags, _OF_A_NAMED_MODEL)
        if not flags.teacher_hint and teacher_pixel_limits(flags, flags) == (flags.min_pixels, flags.max_pixels):
            raise UsageError(
                "--teacher_model_name_or_path is required, unless --teacher_hint or --teacher_max_pixels lets the "
                "student teach itself."
            )

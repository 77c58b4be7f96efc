"""TRL's `GRPOConfig`, with batch sizes that count prompts and with our own options."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import trl

from open_r1.runs.options import BATCH_SIZES, RESOLVED_COUNTS, ResolvedCount, RolloutOptions
from open_r1.tools.options import DEFAULT_LENGTH, DefaultLength, TurnOptions
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag
from open_r1.utils.patching import replaced

# The settings that only GRPO's comparison within a group reads.
OF_GROUP_ADVANTAGES = (
    "scale_rewards",
    "multi_objective_aggregation",
    "importance_sampling_level",
    "off_policy_mask_threshold",
    "turn_advantage",
    "turn_gamma",
    "gigpo_weight",
    "dynamic_sampling",
    "curriculum",
    "sapo_temperature_neg",
    "sapo_temperature_pos",
    "vespo_k_pos",
    "vespo_k_neg",
    "vespo_lambda_pos",
    "vespo_lambda_neg",
)


@dataclass
class GRPOConfig(RolloutOptions, trl.GRPOConfig):
    """GRPO's settings. Batch sizes are given in prompts. Once built, they hold completions, which TRL reads."""

    per_device_train_batch_size: int = flag(1, "Prompts on each device at once. Each brings its whole group.")
    per_device_eval_batch_size: int = flag(8, "Prompts on each device at once, in validation.")
    generation_batch_size: int | None = flag(None, "Prompts sampled together, over all devices. Default: one step's.")
    max_completion_length: int | None = flag(DEFAULT_LENGTH, "The most tokens in a completion, results included.")
    loss_type: str = flag("grpo", "grpo, dapo, dr_grpo, bnpo, cispo, sapo, luspo or vespo, as in TRL.")
    beta: float = flag(0.04, "The weight of the KL penalty. With 0, no reference model is loaded.")
    use_bias_correction_kl: bool = flag(False, "Weigh the KL penalty by the importance ratio.")
    vllm_importance_sampling_mode: str = flag(
        "token_truncate", "How vLLM's gap is corrected: token_truncate, token_mask, sequence_truncate or sequence_mask."
    )
    vllm_device: str | None = flag(None, "Accepted from R1-V's scripts. vLLM runs on the training devices.")
    vllm_engine_kwargs: dict[str, Any] | str | None = flag(None, "Other arguments of vllm.LLM, as a JSON object.")

    _VALID_DICT_FIELDS = [*trl.GRPOConfig._VALID_DICT_FIELDS, "vllm_engine_kwargs", "environment_kwargs"]  # noqa: RUF012

    def __post_init__(self) -> None:
        self._resolve()
        self.follow_turns(TurnOptions.of(self))
        functions = [option.name for option in fields(self) if option.name.endswith("_func")]
        for name in ("tools", "environment", *functions):
            given = getattr(self, name)
            if any(map(callable, given if isinstance(given, list) else [given])):
                raise UsageError(f"A config holds only the name of {name}. Pass the function itself to the trainer.")
        self._check_counts()
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model: str | None = "reward"  # transformers would take the loss, which says little
        self.per_device_train_batch_size *= self.num_generations
        self.per_device_eval_batch_size *= self.num_generations_eval or self.num_generations
        if self.generation_batch_size is not None:
            self.generation_batch_size *= self.num_generations
        # TRL's rules for top-p and the repetition penalty under vLLM are about its own way of correcting.
        with older_names_allowed(), replaced(self, use_vllm=False):
            self._run_trls_checks()
        for name in (*BATCH_SIZES, *RESOLVED_COUNTS):
            if getattr(self, name) != self._given[name]:
                setattr(self, name, count := ResolvedCount(getattr(self, name)))
                count.given = self._given[name]

    def follow_turns(self, turns: TurnOptions) -> None:
        """Give every turn its room, unless `max_completion_length` was chosen."""
        if not isinstance(self.max_completion_length, DefaultLength):
            return
        if (lengths := turns.default_lengths())[0] != DEFAULT_LENGTH:
            self.max_completion_length, self.max_turn_length = lengths
            self._given.update(max_completion_length=lengths[0], max_turn_length=lengths[1])

    def _run_trls_checks(self) -> None:
        if self.num_generations > 1:
            return super().__post_init__()
        # TRL insists on groups of two or more, so it checks a config whose groups are twice the size.
        sizes = {name: size for name in ("num_generations", *BATCH_SIZES) if (size := getattr(self, name)) is not None}
        with replaced(self, **{name: 2 * size for name, size in sizes.items()}):
            super().__post_init__()
        self.generation_batch_size = self.per_device_train_batch_size * self.world_size * self.steps_per_generation

    def to_dict(self) -> dict[str, Any]:
        """What wandb shows: batch sizes as they were given."""
        return super().to_dict() | {name: self._given[name] for name in (*BATCH_SIZES, *RESOLVED_COUNTS)}

    def _check_counts(self) -> None:
        if self.num_generations < 2:
            raise UsageError(
                f"--num_generations {self.num_generations} cannot work: GRPO compares the completions of one prompt "
                "with each other. Use 2 or more; 8 is usual."
            )
        self._check_generation_batch()

    def _check_generation_batch(self) -> None:
        at_once = self.per_device_train_batch_size * int(os.environ.get("WORLD_SIZE", "1"))
        if self.generation_batch_size is not None and self.generation_batch_size % at_once:
            raise UsageError(
                f"--generation_batch_size {self.generation_batch_size} must be a multiple of {at_once}, "
                "the number of prompts that all devices hold at once."
            )


@contextmanager
def older_names_allowed() -> Iterator[None]:
    """Silence the warning about `gradient_checkpointing`, whose newer name some supported releases lack."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`gradient_checkpointing.*` is deprecated", FutureWarning)
        yield

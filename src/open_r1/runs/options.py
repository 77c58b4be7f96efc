"""Our own flags of a training run, and what follows from its arguments."""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from open_r1.data.options import TrainingRowFlags
from open_r1.dataset.rehearsal import RehearsalFlags
from open_r1.distributed.settings import resolve_backend
from open_r1.rewards.calling import TimeoutFlags
from open_r1.rewards.judge import JudgeFlags
from open_r1.runs.privacy import without_secrets
from open_r1.sampling.decoding import DecodingFlags
from open_r1.sharing.config import SharingFlags
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS
from open_r1.tools.options import TurnFlags
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size", "generation_batch_size")
RESOLVED_COUNTS = ("steps_per_generation", "gradient_accumulation_steps", "num_iterations")
_OTHER_COUNTS = ("steps_per_generation", "num_generations_eval", "num_ppo_epochs", "num_mini_batches")
_FUNCTION = "FILE.py:function or module:function. See docs/algorithm.md."


class ResolvedCount(int):
    """A count as TRL reads it. It remembers what it was given as, for `dataclasses.replace` to start from."""

    given: int | None


@dataclass
class CommonOptions(TrainingRowFlags, SharingFlags):
    """Our options, in any trainer."""

    _given: ClassVar[dict[str, Any]]  # on each instance: its fields before any were resolved

    ulysses_size: int = flag(
        1, "Processes that compute each packed sequence together. It changes memory, not the result."
    )
    logit_computation_mini_batch_size: int = flag(0, "How many completions' logits exist at once. 0 chooses by itself.")
    max_tokens_per_pass: int = flag(MAX_TOKENS_PER_PASS, "A larger batch is split. It changes memory, not the result.")
    reuse_prefill: bool = flag(True, "Keep a prompt's graph from sampling for training, and between passes.")
    freeze_vision: bool = flag(False, "Train the language model only.")
    vision_cache_gb: float = flag(2.0, "CPU memory, in each process, for a frozen vision tower's features.")
    pure_bf16: bool = flag(False, "Keep weights and AdamW's state in bf16, with compensated updates.")
    peak_tflops: float | None = flag(None, "One device's peak, for the mfu metric. Default: known for common GPUs.")
    use_cache: bool = flag(True, "Whether saved models use their KV cache.")

    def _resolve(self: Any) -> None:
        """Keep the fields as they were given, and resolve the backend. Call first in a config's `__post_init__`."""
        for name in (*BATCH_SIZES, *RESOLVED_COUNTS):
            if isinstance(count := getattr(self, name, None), ResolvedCount):
                setattr(self, name, count.given)
        self._given = {f.name: copy.deepcopy(getattr(self, f.name)) for f in fields(self) if f.init}
        for name in (*BATCH_SIZES, "gradient_accumulation_steps", *_OTHER_COUNTS):
            if getattr(self, name, None) is not None and getattr(self, name) < 1:
                raise UsageError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        resolve_backend(self)

    def to_dict(self) -> dict[str, Any]:
        """What wandb and TensorBoard show. transformers hides only the tokens at the top level."""
        settings = super().to_dict()  # type: ignore[misc]
        return settings | without_secrets(settings)


@dataclass
class RolloutOptions(CommonOptions, DecodingFlags, TurnFlags, JudgeFlags, TimeoutFlags, RehearsalFlags):
    """Our options, in the trainers that sample."""

    offload_ref_model: bool = flag(True, "Keep a reference model that is not sharded on the CPU between uses.")
    dynamic_sampling: bool = flag(False, "Replace groups whose rewards are all equal with other rows', as in DAPO.")
    dynamic_sampling_rounds: int = flag(3, "How many times a batch may sample further rows.")

    max_staleness: int = flag(
        0, "Start later steps' groups early, so that a token may be from weights this many steps old. It is not exact."
    )
    max_stale_ratio: float = flag(2.0, "The most that a stale token's importance ratio may weigh.")

    eval_temperature: float = flag(0.0, "Validation draws each answer at this temperature. With 0 it is greedy.")
    eval_top_p: float = flag(1.0, "With --eval_temperature.")

    advantage_func: str | None = flag(None, f"From rewards to advantages: grpo, rloo, reinforce_baseline, {_FUNCTION}")
    loss_func: str | None = flag(None, f"Each token's loss: clipped, cispo, sapo, vespo, {_FUNCTION}")
    token_advantage_func: str | None = flag(None, f"Gives each token its own advantage: {_FUNCTION}")
    token_weight_func: str | None = flag(None, f"Gives each token's loss a weight: {_FUNCTION}")
    images_func: str | None = flag(None, f"Gives some completions of a group other images: {_FUNCTION}")
    score_original_images: bool = flag(False, "Train those completions on their row's own images, as in NoisyRollout.")
    contrast_images_func: str | None = flag(None, f"Makes the images for `contrast_log_probs`: {_FUNCTION}")
    next_rows_func: str | None = flag(None, f"Chooses each batch's rows: {_FUNCTION}")

    turn_advantage: str = flag(
        "episode", "How turns' rewards become advantages: episode, discounted or gigpo. See docs/agents.md."
    )
    turn_gamma: float = flag(0.95, "The discount from one turn to the next, in discounted and gigpo.")
    gigpo_weight: float = flag(1.0, "The weight of a turn's own advantage, beside its episode's.")

    curriculum: bool = flag(False, "Skip most visits to rows whose last groups had no signal, as in GRESO.")
    curriculum_exploration: float = flag(0.25, "The chance that a row is still sampled after one such group.")


def completions_in_a_step(args: Any) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def batch_lifetime(args: Any) -> int:
    """Count the micro-batches that one batch of rollouts feeds."""
    return args.steps_per_generation * args.num_iterations


def steps_on_batches(args: Any, batches: int) -> int:
    """Count the optimizer steps that so many batches of rollouts feed."""
    return math.ceil(batches * batch_lifetime(args) / args.gradient_accumulation_steps)


def batches_in_flight(max_staleness: int, accumulation_steps: int, lifetime: int) -> int:
    """Count the batches that `--max_staleness` lets a process sample at once."""
    return max((max_staleness + 1) * accumulation_steps // lifetime, 1) if max_staleness else 1


def kl_weight(args: Any) -> float:
    """The weight of the reference model in the loss. It is `beta`, except in distillation."""
    return getattr(args, "kl_weight", getattr(args, "beta", 0.0))


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def options_of(args: Any) -> RolloutOptions:
    """Our options, at their defaults where a config lacks them."""
    return RolloutOptions(**{f.name: getattr(args, f.name) for f in fields(RolloutOptions) if hasattr(args, f.name)})


def given_settings(args: Any) -> dict[str, Any]:
    """Settings from which our config builds the same run again. Secrets are left out."""
    if isinstance(args, CommonOptions):
        settings = dict(args._given)
    else:
        settings = args.to_dict() | {"generation_batch_size": None, "debug": ""}
        group_sizes = {"train": args.num_generations, "eval": args.num_generations_eval or args.num_generations}
        for mode, group_size in group_sizes.items():
            prompts = settings[f"per_device_{mode}_batch_size"] / group_size
            settings[f"per_device_{mode}_batch_size"] = int(prompts) if prompts.is_integer() else prompts
    return without_secrets(settings)

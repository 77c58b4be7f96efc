"""What the step's parts know of the training loop that calls them: its settings, its position, and where metrics go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import Tensor
from transformers import TrainerState, TrainingArguments

from open_r1.distributed.interruptions import Interruptions
from open_r1.rl.losses import LossSettings
from open_r1.utils.processes import Processes


@dataclass(frozen=True)
class BatchSizes:
    """How rollouts are batched, under TRL's names. Sizes count completions."""

    num_generations: int
    num_generations_eval: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    steps_per_generation: int  # the micro-batches that are sampled together
    num_iterations: int  # how often each is trained on

    @classmethod
    def of(cls, args: TrainingArguments) -> "BatchSizes":
        given = {size.name: getattr(args, size.name) for size in fields(cls)}
        return cls(**given | {"num_generations_eval": args.num_generations_eval or args.num_generations})


class RewardSettings(NamedTuple):
    """The terms of the reward, and how they become advantages."""

    functions: Sequence[Any]
    names: Sequence[str]
    weights: Tensor
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"


class LoopState(NamedTuple):
    """Where the loop stands."""

    trainer_state: TrainerState  # with `global_step`; users' functions get it too
    is_training: bool = True  # or validating
    accumulation_steps: int = 1  # the micro-batches in this update
    ends_update: bool = True  # whether the optimizer steps after this micro-batch


@dataclass
class StepContext:
    """The sources are asked anew at each use, since a callback may put a setting on a schedule."""

    sizes: BatchSizes
    processes: Processes
    interruptions: Interruptions
    loss_settings: Callable[[], LossSettings]
    reward_settings: Callable[[], RewardSettings]
    loop: Callable[[], LoopState]
    report: Callable[[str, float], None]  # takes a metric's name and value
    micro_batches_done: int = 0

    @property
    def is_training(self) -> bool:
        return self.loop().is_training

    @property
    def global_step(self) -> int:
        return self.loop().trainer_state.global_step

    @property
    def group_size(self) -> int:
        return self.sizes.num_generations if self.is_training else self.sizes.num_generations_eval

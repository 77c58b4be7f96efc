"""PPO's settings: GRPO's for sampling and rewards, and its own for the critic and the updates."""

from dataclasses import dataclass

from open_r1.config.checks import Ranges, Unsupported, check_ranges, refuse_unsupported
from open_r1.config.grpo import OF_GROUP_ADVANTAGES, GRPOConfig
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import flag

_OF_GRPO = (*OF_GROUP_ADVANTAGES, "loss_type", "use_bias_correction_kl", "num_generations_eval")
_UNSUPPORTED: Unsupported = {
    "num_iterations": ((1,), "PPO calls it --num_ppo_epochs"),
    "steps_per_generation": ((None,), "--num_mini_batches sets the size of a batch of rollouts"),
    "generation_batch_size": ((None,), "--num_mini_batches sets the size of a batch of rollouts"),
}
_RANGES: Ranges = {
    "num_generations": (lambda value: value >= 1, "at least 1"),
    "gamma": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "lam": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "epsilon": (lambda value: value > 0, "above 0"),
    "cliprange_value": (lambda value: value > 0, "above 0"),
    "critic_learning_rate": (lambda value: value >= 0, "0 or more"),
    "lr_scheduler_type": (lambda value: value not in ("reduce_lr_on_plateau", "greedy"), "one that follows the steps"),
    "metric_for_best_model": (lambda value: value not in ("loss", "eval_loss"), "a score, such as accuracy"),
}


@dataclass
class PPOConfig(GRPOConfig):
    """PPO's settings. A step is one batch of rollouts: `num_mini_batches` updates in each of `num_ppo_epochs`.

    Once built, `gradient_accumulation_steps` holds all of a step's micro-batches, which is what transformers reads.
    """

    num_generations: int = flag(1, "Completions of each prompt. They share it, so more cost little.")
    num_ppo_epochs: int = flag(2, "Passes over each batch of rollouts.")
    num_mini_batches: int = flag(1, "Updates in each pass. Each has --gradient_accumulation_steps micro-batches.")
    gamma: float = flag(1.0, "The discount for each token.")
    lam: float = flag(0.95, "GAE's lambda. 1 trusts the rewards alone, and 0 the critic.")
    whiten_advantages: bool = flag(True, "Give each batch's advantages a mean of 0 and a variance of 1.")
    epsilon: float = flag(0.2, "The policy's clipping range.", aliases=["--cliprange"])
    cliprange_value: float = flag(0.2, "How far a value may move from the one that the rollouts were judged by.")
    beta: float = flag(0.04, "The KL penalty in each token's reward. 0 loads no reference.", aliases=["--kl_coef"])
    critic_model_name_or_path: str | None = flag(None, "A model or a reward model. Default: --model_name_or_path.")
    critic_learning_rate: float = flag(1e-5, "The critic's peak learning rate, on the policy's schedule.")
    loss_type: str = flag("dapo", "PPO's losses are means over an update's tokens.")
    disable_dropout: bool = flag(True, "With dropout, the ratio of unchanged weights would not be 1.")

    @property
    def micro_batches_in_an_update(self) -> int:
        return self._given["gradient_accumulation_steps"]

    @property
    def updates_in_a_step(self) -> int:
        return self.num_ppo_epochs * self.num_mini_batches

    def _check_counts(self) -> None:
        refuse_unsupported(self, {name: ((getattr(PPOConfig, name),), "it belongs to GRPO") for name in _OF_GRPO})
        refuse_unsupported(self, _UNSUPPORTED)
        check_ranges(self, _RANGES)
        self.num_iterations = self.num_ppo_epochs
        self.steps_per_generation = self.micro_batches_in_an_update * self.num_mini_batches
        self.gradient_accumulation_steps = self.steps_per_generation * self.num_ppo_epochs

    def _run_trls_checks(self) -> None:
        super()._run_trls_checks()
        if self.fp16 and self.deepspeed_plugin is None:
            raise UsageError("--fp16 needs DeepSpeed in PPO, for the critic's loss scale. Use --bf16.")
        if self.deepspeed_plugin and "scheduler" in self.deepspeed_plugin.deepspeed_config:
            raise UsageError("--deepspeed's scheduler would count steps, not updates. Use --lr_scheduler_type.")

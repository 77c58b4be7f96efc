"""PPO, on GRPO's rollouts and scoring.

To transformers, a step is one batch of rollouts with all its micro-batches, and ends with its last update. So steps
are counted, logged and saved in whole batches. The earlier updates are made here.

    _roll_out       after sampling and grading: old log-probs, the critic's values, and GAE
    _compute_loss   TRL's clipped policy loss, with an advantage for each token
    training_step   the critic's clipped loss, and the updates
"""

import logging
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from open_r1.engines.critic import CriticEngine
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.overrides import replaced
from open_r1.rollout.settings import SamplingSettings
from open_r1.runs.summary import Batching
from open_r1.sharing.scoring import Scores
from open_r1.sharing.ulysses import check_ulysses_size
from open_r1.trainer import advantages, batches, reuse
from open_r1.trainer.batches import PROMPTS, Batch, Generation
from open_r1.trainer.critic import Critic, critic_config
from open_r1.trainer.dynamic import total_rewards
from open_r1.trainer.grpo_trainer import Qwen2VLGRPOTrainer
from open_r1.trainer.ppo_config import PPOConfig
from open_r1.trainer.rows import Handle
from open_r1.trainer.vllm_trainer import Qwen2VLGRPOVLLMTrainer

logger = logging.getLogger(__name__)

_CRITIC_FOLDER = "critic"


class PPOTrainer(Qwen2VLGRPOTrainer):
    """Takes the arguments of `Qwen2VLGRPOTrainer`, with a `PPOConfig`."""

    command = "ppo"
    config_class = PPOConfig
    _name = "PPO"
    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012
    _phases = (*Qwen2VLGRPOTrainer._phases, "critic")
    _skips_without_signal = False
    _samples_groups_in_validation = False
    _resumed_critic: Path | None = None

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        args = args or PPOConfig()
        if not isinstance(args, PPOConfig):
            raise UsageError("`args` must be an open_r1.trainer.PPOConfig.")
        if any(options.get("optimizers", ())):
            raise UsageError("`optimizers` cannot be honoured: the policy's and the critic's are made from `args`.")
        super().__init__(model, reward_funcs, args, *others, **options)
        frozen_vision = self._options.freeze_vision or reuse.vision_is_frozen(self._bare(self.model))
        adaptation = self._peft_config, options.get("quantization_config")
        self.critic = Critic(self._critic_config, self._setup, args, self.accelerator, *adaptation, frozen_vision)

    def _check_backend(self, args: Any, sampling: SamplingSettings) -> None:
        super()._check_backend(args, sampling)
        self._critic_config = critic_config(args.critic_model_name_or_path, self._setup)
        check_ulysses_size(args.ulysses_size, self._critic_config, args.world_size)

    def _batching(self) -> Batching:
        completions, left_over = self.args.generation_batch_size, super()._batching().rows_left_over_per_epoch
        return Batching(completions // self.num_generations, completions, left_over, self.args.updates_in_a_step)

    # Optimizers and schedules

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        return super().create_scheduler(num_training_steps * self.args.updates_in_a_step, optimizer)

    def _at_start(self) -> None:
        super()._at_start()
        self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True  # `training_step` knows better when
        with replaced(self, optimizer=None, lr_scheduler=None, _created_lr_scheduler=False):
            with replaced(self.args, learning_rate=self.args.critic_learning_rate):
                optimizer = self.create_optimizer(self.critic.model)
            companion = CriticEngine(
                self.critic.model,
                optimizer,
                lambda own: self.create_scheduler(self.state.max_steps, own),
                self.args,
                self.accelerator,
            )
        self.critic.start(companion, self._make_scorer(self._features is not None and self.critic.has_policys_tower))
        if self._resumed_critic is not None:
            companion.restore(self._resumed_critic)

    def _save_own_state(self, checkpoint: Path) -> None:
        super()._save_own_state(checkpoint)
        self.critic.companion.save(checkpoint / _CRITIC_FOLDER)

    def _restore_own_state(self, checkpoint: Path) -> None:
        super()._restore_own_state(checkpoint)
        if not (checkpoint / _CRITIC_FOLDER).is_dir():
            raise UsageError(f"{checkpoint} holds no critic. To start from it, pass it as --model_name_or_path.")
        self._resumed_critic = checkpoint / _CRITIC_FOLDER

    # Advantages

    @torch.no_grad()
    def _judge(self, generation: Generation) -> None:
        args, tensors = self.args, generation.tensors
        rewards = total_rewards(torch.tensor(generation.rewards), self.reward_weights).to(args.device)
        tensors["completion_mask"] = tensors["completion_mask"] * ~rewards.isnan().unsqueeze(1)  # unscored is not 0
        ids, mask = tensors["completion_ids"], tensors["completion_mask"].bool()
        old = self._log_probs(self.model, ids, mask)
        with self.meter.phase("critic"):
            values = self.critic.values(batches.to_groups(generation.prompts, ids, mask), ids)
        log_ratios = old - tensors.get("ref_per_token_logps", old)
        paid = advantages.token_rewards(rewards.nan_to_num(), log_ratios, mask, self.beta)
        estimates = advantages.generalised_advantages(paid, values, mask, args.gamma, args.lam)
        used = advantages.whitened(estimates, mask, self._processes) if args.whiten_advantages else estimates
        # Each completion carries the number of tokens in its update, over all processes.
        counts = self.accelerator.reduce(mask.view(args.num_mini_batches, -1).sum(dim=1), "sum")
        tensors |= {
            "old_per_token_logps": old,
            "old_values": values,
            "returns": estimates + values,
            "token_advantages": used,
            "advantages": used.sum(dim=1) / mask.sum(dim=1).clamp(min=1),  # for the records
            "tokens_in_update": counts.clamp(min=1).repeat_interleave(len(ids) // args.num_mini_batches),
        }
        self._report_judgement(tensors, mask, log_ratios, estimates)

    def _report_judgement(self, tensors: Batch, mask: Tensor, log_ratios: Tensor, errors: Tensor) -> None:
        parts = (log_ratios, tensors["old_values"], tensors["returns"], errors)
        (kl, _), (value, _), (_, spread), (_, unexplained) = (
            advantages.moments(p, mask, self._processes) for p in parts
        )
        self._report("critic/value", value)
        self._report("critic/explained_variance", 1 - unexplained / spread if spread else math.nan)
        if self.beta != 0:
            self._report("kl", kl)
        self._logs["advantages"].extend(self.accelerator.gather(tensors["advantages"]).tolist())

    def _roll_out(self, handles: list[Handle]) -> Generation:
        # TRL's advantages, and its share of groups with no signal, mean nothing here.
        with replaced(self, _logs=self._logs | {"advantages": []}):
            generation = super()._roll_out(handles)
        self._metrics["train"].pop("frac_reward_zero_std")
        self._judge(generation)
        return generation

    # The losses and the updates

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        self._micro_batch = inputs
        # TRL spreads its count evenly over the updates. The KL penalty is already in the advantages.
        tokens = inputs["tokens_in_update"][0] * self.args.num_mini_batches
        with replaced(self, beta=0.0):
            given = inputs | {"advantages": inputs["token_advantages"], "num_items_in_batch": tokens}
            return super()._compute_loss(model, given)

    def training_step(self, model: nn.Module, handles: list[Handle], num_items_in_batch: Any = None) -> Tensor:
        size, ends_step = self.args.micro_batches_in_an_update, self.accelerator.sync_gradients
        ends_update = (self._step + 1) % size == 0
        with (
            replaced(self, current_gradient_accumulation_steps=size),
            replaced(self.accelerator, sync_gradients=ends_update),
        ):
            with (
                self.accelerator.no_sync(model) if Engine.of(self.args).is_plain and not ends_update else nullcontext()
            ):
                loss = super().training_step(model, handles, num_items_in_batch)
            if ends_update and not ends_step:
                self._update_policy(model)
        self._metrics["train"].pop("step_time", None)  # TRL's would be an update's
        with self.meter.phase("critic"):
            self._train_critic(self._micro_batch, ends_update)
        return loss / self.args.updates_in_a_step

    def _update_policy(self, model: nn.Module) -> None:
        self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        if not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        model.zero_grad()

    def _train_critic(self, batch: Batch, ends_update: bool) -> None:
        ids, mask, size = batch["completion_ids"], batch["completion_mask"], self.args.micro_batches_in_an_update
        weights = mask * self.args.world_size / batch["tokens_in_update"][0]  # engines average over the processes

        def sums(scores: Scores) -> Tensor:
            """This micro-batch's part of the update's mean loss, and of its share of clipped tokens."""
            own = advantages.clipped_value_losses(
                scores.values, batch["old_values"], batch["returns"], self.args.cliprange_value
            )
            return torch.stack([(part * weights).sum() for part in own])

        def loss_of(scores: Scores) -> Tensor:
            return sums(scores)[0] + self.router_aux_loss_coef * scores.router_loss / size

        scores = self.critic.learn(batches.to_groups(batch[PROMPTS], ids, mask), ids, loss_of, ends_update)
        loss, clipped = self.accelerator.reduce(sums(scores) * size, "mean").tolist()
        self._report("value_loss", loss)
        self._report("critic/clip_ratio", clipped)
        if ends_update:
            self._critic_learning_rate = self.critic.companion.scheduler.get_last_lr()[0]
            self._report("critic/grad_norm", norm := self.critic.companion.update())
            self._report("critic/skipped_update_ratio", float(not math.isfinite(norm)))
            if not math.isfinite(norm) and not self.args.fp16:
                logger.warning(f"The critic skipped an update in step {self.state.global_step + 1}: it is not finite.")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # the last update's, as the policy's is, and not a mean
            logs["critic/learning_rate"] = self._critic_learning_rate
        super().log(logs, start_time)


class PPOVLLMTrainer(PPOTrainer, Qwen2VLGRPOVLLMTrainer):
    """PPO with vLLM as its rollout back end."""

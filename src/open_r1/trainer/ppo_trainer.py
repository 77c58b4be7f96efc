"""PPO: GRPO's step with a critic's advantages, and several updates from each batch of rollouts.

To transformers, a step is one batch of rollouts with all its micro-batches, and ends with its last update. So steps
are counted, logged and saved in whole batches. The earlier updates are made here.
"""

import logging
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from open_r1.config.ppo import PPOConfig
from open_r1.dataset.loading import ExampleId
from open_r1.distributed.critic_backend import CriticBackend
from open_r1.rl.critic import Critic, CriticAdvantages, critic_config
from open_r1.rl.policy import vision_is_frozen
from open_r1.rl.step import Step
from open_r1.rl.types import RolloutBatch
from open_r1.rl.vllm_sampler import VLLMRolloutSampler
from open_r1.runs.summary import Batching
from open_r1.sharing.ulysses import check_ulysses_size
from open_r1.trainer.assembly import ResolvedArguments, TrainerArguments
from open_r1.trainer.grpo_trainer import GRPOTrainer
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced

logger = logging.getLogger(__name__)

_CRITIC_FOLDER = "critic"


class PPOTrainer(GRPOTrainer):
    """Takes the arguments of `GRPOTrainer`, with a `PPOConfig`."""

    command = "ppo"
    config_class = PPOConfig
    _name = "PPO"
    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}  # noqa: RUF012
    _phases = (*GRPOTrainer._phases, "critic")
    _resumed_critic: Path | None = None

    def _check(self, arguments: TrainerArguments) -> ResolvedArguments:
        args = arguments.args
        if not isinstance(args, PPOConfig):
            raise UsageError("`args` must be an open_r1.trainer.PPOConfig.")
        if any(arguments.trl_arguments.get("optimizers", ())):
            raise UsageError("`optimizers` cannot be honoured: the policy's and the critic's are made from `args`.")
        if arguments.keywords["advantage_func"] or args.advantage_func:
            raise UsageError(
                "--advantage_func compares a group's rewards, and PPO does not. Use --token_advantage_func."
            )
        resolved = super()._check(arguments)
        self._critic_config = critic_config(args.critic_model_name_or_path, resolved.run.setup)
        check_ulysses_size(args.ulysses_size, self._critic_config, args.world_size)
        return resolved

    def _build_step(self) -> Step:
        run, step = self._run, super()._build_step()
        frozen_vision = run.options.freeze_vision or vision_is_frozen(self._policy.bare)
        adaptation = run.peft_config, run.quantization
        self.critic = Critic(self._critic_config, run.setup, self.args, self.accelerator, *adaptation, frozen_vision)
        gae = self.args.gamma, self.args.lam, self.args.whiten_advantages, self.args.num_mini_batches
        estimator = CriticAdvantages(self._context, self._policy, self.critic, *gae)
        objective = replace(step.objective, has_kl_term=False)
        return replace(step, estimator=estimator, objective=objective, balancer=None)

    def _batching(self) -> Batching:
        completions, left_over = self.args.generation_batch_size, super()._batching().rows_left_over_per_epoch
        return Batching(completions // self.num_generations, completions, left_over, self.args.updates_in_a_step)

    # Optimizers and schedules

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        return super().create_scheduler(num_training_steps * self.args.updates_in_a_step, optimizer)

    def _at_start(self) -> None:
        super()._at_start()
        self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True  # `_train_on` knows better when
        with replaced(self, optimizer=None, lr_scheduler=None, _created_lr_scheduler=False):
            with replaced(self.args, learning_rate=self.args.critic_learning_rate):
                optimizer = self.create_optimizer(self.critic.model)
            backend = CriticBackend(
                self.critic.model,
                optimizer,
                lambda stepped: self.create_scheduler(self.state.max_steps, stepped),
                self.args,
                self.accelerator,
            )
        has_features = self._policy.features is not None and self.critic.has_policys_tower
        self.critic.start(backend, self._policy.make_scorer(has_features, has_logits=False))
        if self._resumed_critic is not None:
            backend.restore(self._resumed_critic)

    def _save_state(self, checkpoint: Path) -> None:
        super()._save_state(checkpoint)
        self.critic.backend.save(checkpoint / _CRITIC_FOLDER)

    def _restore_state(self, checkpoint: Path) -> None:
        super()._restore_state(checkpoint)
        if not (checkpoint / _CRITIC_FOLDER).is_dir():
            raise UsageError(f"{checkpoint} holds no critic. To start from it, pass it as --model_name_or_path.")
        self._resumed_critic = checkpoint / _CRITIC_FOLDER

    # The updates

    def _train_on(self, model: nn.Module, inputs: list[ExampleId], num_items_in_batch: Any) -> Tensor:
        micro_batch = self._rl_step.next_micro_batch(inputs)
        size, ends_step = self.args.micro_batches_in_an_update, self.accelerator.sync_gradients
        self._step += 1
        ends_update = self._step % size == 0
        with (
            replaced(self, current_gradient_accumulation_steps=size),
            replaced(self.accelerator, sync_gradients=ends_update),
        ):
            with self.accelerator.no_sync(model) if self._run.backend.is_plain and not ends_update else nullcontext():
                loss = self._rl_step.learn(model, micro_batch)
            if ends_update and not ends_step:
                self._update_policy(model)
        with self.meter.phase("critic"):
            self._train_critic(micro_batch, ends_update)
        return loss / self.args.updates_in_a_step

    def _update_policy(self, model: nn.Module) -> None:
        self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        if not self.accelerator.optimizer_step_was_skipped:
            self.lr_scheduler.step()
        model.zero_grad()

    def _train_critic(self, micro_batch: RolloutBatch, ends_update: bool) -> None:
        parts = self.critic.learn(micro_batch, self.router_aux_loss_coef, ends_update)
        loss, clipped = self.accelerator.reduce(parts * self.args.micro_batches_in_an_update, "mean").tolist()
        self._report("value_loss", loss)
        self._report("critic/clip_ratio", clipped)
        if ends_update:
            self._critic_learning_rate = self.critic.backend.scheduler.get_last_lr()[0]
            self._report("critic/grad_norm", norm := self.critic.backend.update())
            self._report("critic/skipped_update_ratio", float(not math.isfinite(norm)))
            if not math.isfinite(norm) and not self.args.fp16:
                logger.warning(f"The critic skipped an update in step {self.state.global_step + 1}: it is not finite.")

    def prediction_step(
        self, model: nn.Module, example_ids: list[ExampleId], *trl_inputs: Any, **trl_options: Any
    ) -> Any:
        """Answer validation rows greedily, and compute no loss, which would need the critic."""
        self._validator.answer(example_ids)
        return None, None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # the last update's, as the policy's is, and not a mean
            logs["critic/learning_rate"] = self._critic_learning_rate
        super().log(logs, start_time)


class PPOVLLMTrainer(PPOTrainer):
    """PPO with vLLM as its sampler."""

    _sampler_class = VLLMRolloutSampler

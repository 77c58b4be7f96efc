"""PPO's critic: a second model with a scalar head, which scores the same packed sequences as the policy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PreTrainedConfig, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import disable_dropout_in_model

from open_r1.distributed import fsdp
from open_r1.distributed.critic_backend import CriticBackend
from open_r1.modeling.loading import load_config, load_processor
from open_r1.modeling.prompt import Group, Transcript
from open_r1.modeling.scalar import training_the_head
from open_r1.modeling.shapes import patch_layout
from open_r1.patches import import_model_code
from open_r1.rl import gae
from open_r1.rl.advantages import total_rewards
from open_r1.rl.context import StepContext
from open_r1.rl.policy import Policy
from open_r1.rl.scorer import Learner, Scorer, blank_scores, packs, plan_passes
from open_r1.rl.types import RolloutBatch, rewards_of
from open_r1.runs.model_setup import ModelSetup, load_with_scalar_head, make_trainable
from open_r1.sampling.drawing import own_randomness
from open_r1.sharing.passes import Pass
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced


def critic_config(name: str | None, setup: ModelSetup) -> PreTrainedConfig:
    """Load the critic's config, and no weights. It must take the policy's own tokens and patches."""
    if name is None:
        return setup.config
    try:
        config = load_config(name)
        processor = load_processor(name, config)
    except UsageError as error:
        raise UsageError(str(error).replace("--model_name_or_path", "--critic_model_name_or_path")) from error
    vocabulary = getattr(processor, "tokenizer", processor).get_vocab()
    if patch_layout(config) != patch_layout(setup.config) or vocabulary != setup.encoder.tokenizer.get_vocab():
        raise UsageError(f"--critic_model_name_or_path {name} must have the policy's family, tokenizer and patch size.")
    import_model_code(config)
    return config


class Critic:
    backend: CriticBackend
    _is_accumulating = False

    def __init__(
        self,
        config: PreTrainedConfig,
        setup: ModelSetup,
        args: TrainingArguments,
        accelerator: Accelerator,
        peft_config: Any,
        quantization: Any,
        frozen_vision: bool,
    ) -> None:
        """Load the critic. It trains its head and what the policy trains, with its own adapter if that has one."""
        self._args = args
        self.has_policys_tower = config is setup.config
        model = load_with_scalar_head(config.name_or_path, config, setup, args, quantization)
        if peft_config is not None:
            keeps_dtype = is_deepspeed_zero3_enabled()  # it gathers parameters of one dtype together
            with own_randomness(args.device, args.seed):  # ranks draw differently by now, and FSDP broadcasts nothing
                model = peft.get_peft_model(
                    model, training_the_head(peft_config), autocast_adapter_dtype=not keeps_dtype
                )
        disable_dropout_in_model(model)
        make_trainable(model.train(), setup, frozen_vision, accelerator)
        if args.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable(args.gradient_checkpointing_kwargs)
        self.model = model

    def start(self, backend: CriticBackend, scorer: Scorer) -> None:
        self.backend = backend
        self._scorer = scorer

    @torch.no_grad()
    def values(self, batch: RolloutBatch) -> Tensor:
        """Return the value of the state before each token, as (completions, width) on the CPU."""
        with self._scorer.meter.phase("critic"):
            scores = self._scorer.without_gradient(
                blank_scores(batch, self._args.device), self.model, self._plan(batch)
            )
            fsdp.reshard(self.model)
            return scores.values.cpu()

    def learn(self, micro_batch: RolloutBatch, router_loss_weight: float, ends_update: bool) -> Tensor:
        """Add one micro-batch's gradient. Returns its part of the update's mean loss, and of its clipped share."""
        backend, args = self.backend, self._args
        tensors: list[Any] = [micro_batch.padded(name) for name in ("old_values", "returns", "mask")]
        old_values, returns, mask = (to_device(tensor, args.device) for tensor in tensors)
        tokens_in_update = micro_batch.loss_tokens[0] / args.num_mini_batches
        weights = mask * args.world_size / tokens_in_update  # engines average over the processes
        router_loss_weight /= args.micro_batches_in_an_update

        def backward(loss: Tensor) -> None:
            backend.backward(loss, ends_update and not self._is_accumulating)

        learner = Learner(backend.model, self._accumulating, backward, ends_update)
        with nullcontext() if ends_update else backend.accumulating():
            for pack in packs(self._scorer, learner, self._plan(micro_batch), blank_scores(micro_batch, args.device)):
                by_token = gae.clipped_value_losses(pack.scores.values, old_values, returns, args.cliprange_value)
                loss, clipped = ((part * weights).sum() for part in by_token)
                pack.backward(loss + router_loss_weight * pack.scores.router_loss)
        return torch.stack([loss.detach(), clipped])

    @contextmanager
    def _accumulating(self) -> Iterator[None]:
        with self.backend.accumulating(), replaced(self, _is_accumulating=True):
            yield

    def _plan(self, batch: RolloutBatch) -> list[Pass]:
        passes = plan_passes(self._scorer, batch)
        if self.has_policys_tower:
            return passes
        plain = {one.prompt: replace(one.prompt, image_features=None) for one in batch.trajectories}
        return [
            replace(
                one_pass,
                groups=[Group(plain[g.prompt], list(map(_without_features, g.completions))) for g in one_pass.groups],
                finishes=one_pass.finishes and plain[one_pass.finishes],
            )
            for one_pass in passes
        ]


def _without_features(completion: Sequence[int]) -> Sequence[int]:
    if not isinstance(completion, Transcript):
        return completion
    pairs = ((at, replace(observation, image_features=None)) for at, observation in completion.observations)
    return Transcript(completion.tokens, tuple(pairs))


@dataclass
class CriticAdvantages:
    """PPO's estimator: GAE over the critic's values, with the KL penalty in each token's reward."""

    context: StepContext
    policy: Policy
    critic: Critic
    gamma: float
    lam: float
    whitens: bool
    updates: int  # for each pass over a batch of rollouts

    def assign_advantages(self, batch: RolloutBatch) -> None:
        beta, processes, report = self.context.loss_settings().beta, self.context.processes, self.context.report
        rewards_per_func = rewards_of(batch.trajectories)
        rewards = total_rewards(rewards_per_func, self.context.reward_settings().weights)
        batch.assign("mask", mask := batch.mask & ~rewards.isnan().unsqueeze(1))  # unscored is not 0

        old_log_probs, values = self.policy.log_probs(batch), self.critic.values(batch)
        log_ratios = old_log_probs - (self.policy.reference_log_probs(batch) if beta != 0 else old_log_probs)
        token_rewards = gae.token_rewards(rewards.nan_to_num(), log_ratios, mask, beta)
        estimates = gae.generalised_advantages(token_rewards, values, mask, self.gamma, self.lam)
        returns = estimates + values
        batch.advantages = gae.whitened(estimates, mask, processes) if self.whitens else estimates
        for name, tensor in {"old_log_probs": old_log_probs, "old_values": values, "returns": returns}.items():
            batch.assign(name, tensor)
        by_update = torch.stack(processes.gather(mask.view(self.updates, -1).sum(dim=1))).sum(dim=0)
        batch.loss_tokens = (by_update.clamp(min=1) * self.updates).tolist()

        moments = gae.moments_of_each([log_ratios, values, returns, estimates], mask, processes)
        (kl, _), (value, _), (_, variance), (_, unexplained) = moments
        report("critic/value", value)
        report("critic/explained_variance", 1 - unexplained / variance if variance else math.nan)
        if beta != 0:
            report("kl", kl)

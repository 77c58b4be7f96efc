"""A micro-batch's loss, put together from the terms and the weights in `losses.py`."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from open_r1.rl import losses
from open_r1.rl.context import StepContext
from open_r1.rl.functions import UserFunction, UserFunctions
from open_r1.rl.losses import POLICY_LOSSES, LossSettings
from open_r1.rl.metrics import loss_metrics
from open_r1.rl.types import Loss, LossInputs, Terms
from open_r1.sharing.scoring import Scores
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import FunctionFailed, UsageError
from open_r1.utils.processes import Processes

# The KL estimate holds exp(reference - policy), which overflows once the two drift far apart.
MAX_KL_LOG_RATIO = 20.0


@dataclass
class EntropyBonus:
    """The entropy bonus, with a fixed coefficient or one that follows a target."""

    coefficient: float = 0.0
    target: float | None = None  # makes the coefficient adaptive
    delta: float = 0.0  # by which that moves after each step
    bounds: tuple[float, float] = (0.0, math.inf)
    last_entropy: float = math.inf  # the mean of the last step's
    _sum_and_count: Tensor = field(default_factory=lambda: torch.zeros(2))  # of this step's

    def __post_init__(self) -> None:
        self.is_enabled = self.coefficient != 0 or self.target is not None

    def __call__(self, entropies: Tensor, mask: Tensor) -> Tensor | float:
        """Return the coefficient times the mean entropy. An adaptive one applies only at or below its target."""
        if not self.is_enabled:
            return 0.0
        applies = self.target is None or self.last_entropy <= self.target
        return applies * self.coefficient * (entropies * mask).sum() / mask.sum().clamp(min=1)

    def observe(self, entropies: Tensor, mask: Tensor) -> None:
        self._sum_and_count += torch.stack([(entropies.detach() * mask).sum(), mask.sum()]).cpu()

    def end_step(self, processes: Processes) -> None:
        """Move an adaptive coefficient by the entropies that the step has observed."""
        total, count = torch.stack(processes.gather(self._sum_and_count)).sum(dim=0).tolist()
        self._sum_and_count.zero_()
        if self.target is None:
            return
        self.last_entropy = total / max(count, 1)
        if self.last_entropy <= self.target:
            self.coefficient = min(self.coefficient + self.delta, self.bounds[1])
        else:
            self.coefficient = max(self.coefficient - self.delta, self.bounds[0])


@dataclass
class Objective:
    """Computes a micro-batch's loss.

    The scores may hold a graph for some completions only. The others are constants, and add no gradient.
    """

    context: StepContext
    functions: UserFunctions = field(default_factory=UserFunctions)
    entropy_bonus: EntropyBonus = field(default_factory=EntropyBonus)
    has_kl_term: bool = True  # PPO's is in the advantages

    def __call__(self, inputs: LossInputs, scores: Scores, contrast_log_probs: Tensor | None = None) -> Loss:
        settings = self.settings()
        terms = replace(self._terms(inputs, scores, settings), contrast_log_probs=contrast_log_probs)
        token_losses = self.token_losses(inputs, scores, terms, settings)
        weights = losses.averaging_weights(inputs.mask, settings, self.mean_tokens(inputs)) * inputs.token_weights
        policy_loss = (torch.where(inputs.mask, token_losses, 0) * weights).sum()
        bonus = self.entropy_bonus(scores.entropies, terms.entropy_mask)
        total = policy_loss - bonus + settings.router_aux_loss_coef * scores.router_loss
        return Loss(total / self.accumulation_steps, policy_loss, scores.router_loss, terms)

    def token_losses(self, inputs: LossInputs, scores: Scores, terms: Terms, settings: LossSettings) -> Tensor:
        if self.functions.loss_func is not None:
            return self._users_loss(self.functions.loss_func, inputs, terms, settings)
        policy_losses = POLICY_LOSSES[terms.policy_loss](**vars(terms), settings=settings)
        return policy_losses if terms.kl is None else policy_losses + settings.beta * terms.kl

    def _terms(self, inputs: LossInputs, scores: Scores, settings: LossSettings) -> Terms:
        mask, log_probs, advantages = inputs.mask, scores.log_probs, inputs.advantages
        old_log_probs = log_probs.detach() if inputs.old_log_probs is None else inputs.old_log_probs
        ratio = losses.importance_ratio(log_probs, old_log_probs, mask, settings.importance_sampling_level)
        name = self.functions.policy_loss or (settings.loss_type if settings.loss_type in POLICY_LOSSES else "clipped")
        terms = Terms(name, log_probs, old_log_probs, scores.entropies, ratio, advantages, entropy_mask=mask)

        if settings.beta != 0:
            assert inputs.ref_log_probs is not None, "beta was 0 when the batch was sampled"
            terms.ref_log_probs = torch.minimum(inputs.ref_log_probs, log_probs.detach() + MAX_KL_LOG_RATIO)
            terms.kl = losses.kl_estimate(log_probs, terms.ref_log_probs)
            if settings.use_bias_correction_kl:
                terms.kl = terms.kl * losses.importance_ratio(log_probs, old_log_probs, mask)

        # Each policy loss is proportional to a positive factor on its advantage, so masks and weights go there.
        sampler_log_probs, correction = _sampler_correction(inputs, scores, terms, settings)
        terms.correction = correction
        if name == "vespo" and self.functions.loss_func is None:  # its one weight takes the sampler's ratio in
            log_ratio = (log_probs - old_log_probs).clamp(-20, 20) + correction.log().clamp(math.log(1e-8), 20)
            terms.gamma_weights = losses.vespo_weights(log_ratio, advantages, mask & (correction > 0), settings)
            correction = correction > 0
        if (threshold := settings.off_policy_mask_threshold) is not None:
            is_kept = losses.off_policy_mask(log_probs, sampler_log_probs, advantages, mask, threshold)
            correction = correction * is_kept
        if (share := settings.top_entropy_quantile) < 1:
            terms.entropy_mask = losses.high_entropy_mask(scores.entropies, mask, share, self.context.processes)
            correction, terms.correction = correction * terms.entropy_mask, terms.correction * terms.entropy_mask
        terms.advantages = advantages * correction
        return terms

    def _users_loss(self, function: UserFunction, inputs: LossInputs, terms: Terms, settings: LossSettings) -> Tensor:
        names = ("log_probs", "old_log_probs", "ref_log_probs", "advantages", "entropies", "contrast_log_probs")
        try:
            result = function(
                **{name: getattr(terms, name) for name in names},
                **{name: getattr(settings, name) for name in ("beta", "epsilon_low", "epsilon_high")},
                **{name: to_device(values, inputs.mask.device) for name, values in inputs.of_turns().items()},
                mask=inputs.mask.clone(),
                settings=settings,
                log_metric=lambda name, value: terms.logged.update({name: float(torch.as_tensor(value).detach())}),
            )
            if not function.checked(result, inputs.mask.shape).requires_grad and torch.is_grad_enabled():
                raise function.failure("returned a loss that has no gradient, so nothing would be trained")
        except FunctionFailed as failure:  # the other processes are in their backward pass, and could not save
            raise UsageError(str(failure)) from failure
        return result

    def metrics(self, inputs: LossInputs, loss: Loss) -> dict[str, float]:
        """Return a micro-batch's metrics, once all of it has been scored. This also moves an adaptive entropy bonus."""
        settings, processes, loop = self.settings(), self.context.processes, self.context.loop()
        metrics = loss_metrics(inputs, loss, settings, processes, self.context.global_step)
        if not self.entropy_bonus.is_enabled:
            return metrics
        # TRL gives these loss types' as their part of the step's loss.
        is_of_step = settings.loss_type in ("dapo", "cispo", "vespo")
        policy_loss = sum(processes.gather(loss.policy_loss.item())) / processes.count
        metrics["policy_loss"] = policy_loss / (self.accumulation_steps if is_of_step else 1)
        if loop.is_training:
            self.entropy_bonus.observe(loss.terms.entropies, loss.terms.entropy_mask)
        if loop.is_training and loop.ends_update:
            self.entropy_bonus.end_step(processes)
            metrics["entropy_coef"] = self.entropy_bonus.coefficient
        return metrics

    def settings(self) -> LossSettings:
        settings = self.context.loss_settings()
        return settings if self.has_kl_term else replace(settings, beta=0.0)

    @property
    def accumulation_steps(self) -> int:
        return self.context.loop().accumulation_steps if self.context.is_training else 1

    def mean_tokens(self, inputs: LossInputs) -> float:
        """Count an average micro-batch's tokens with a loss. Backends average gradients over the processes."""
        micro_batches = self.context.sizes.steps_per_generation if self.context.is_training else 1
        return max(inputs.loss_tokens, 1) / (self.context.processes.count * micro_batches)

    @property
    def is_separable(self) -> bool:
        """Whether a completion's gradient needs no other completion's scores."""
        return self.functions.loss_func is None and self.settings().top_entropy_quantile >= 1

    @property
    def is_a_sum(self) -> bool:
        """Whether the step's loss is a sum over its groups, whichever share a micro-batch."""
        return self.is_separable and self.settings().loss_type != "bnpo" and not self.entropy_bonus.is_enabled

    @property
    def needs_advantage(self) -> bool:
        """Whether a completion with no advantage has no gradient, and no part in another's."""
        settings = self.settings()
        has_other_terms = settings.beta != 0 or settings.router_aux_loss_coef != 0 or self.entropy_bonus.is_enabled
        return self.is_separable and not has_other_terms


def _sampler_correction(
    inputs: LossInputs, scores: Scores, terms: Terms, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return the log-probs that the tokens were drawn with, and the weights that correct for them. Notes the gaps."""
    drawn_with, correction = terms.old_log_probs, torch.ones_like(inputs.mask, dtype=terms.log_probs.dtype)
    if inputs.vllm_log_probs is not None:  # they leave suppressed tokens out
        drawn_with = (inputs.vllm_log_probs + scores.kept_log_mass).where(inputs.is_scored, math.nan)
        terms.vllm_gaps = (terms.old_log_probs - drawn_with).where(inputs.is_fresh, math.nan)
        if settings.vllm_importance_sampling_correction:
            correction = losses.sampler_ratio(terms.vllm_gaps, inputs.mask, settings)[1]
    if inputs.is_stale is not None:
        is_weighed = inputs.is_stale & inputs.mask & inputs.is_scored
        if inputs.sampler_log_probs is not None:
            drawn_with = inputs.sampler_log_probs.where(is_weighed, drawn_with)
        # Where vLLM gave no log-prob, the ratio is 1, as it is for a fresh token.
        terms.stale_gaps = (terms.old_log_probs - drawn_with).where(is_weighed & ~drawn_with.isnan(), 0)
        correction = correction * losses.stale_ratio(terms.stale_gaps, settings)
    return drawn_with, correction

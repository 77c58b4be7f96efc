"""What is logged about a batch of rollouts and about a loss. The names that TRL has mean what they mean there."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from open_r1.rl.advantages import nanstd, total_rewards
from open_r1.rl.losses import LossSettings, completion_mean, dropped_tokens, sampler_ratio
from open_r1.rl.types import Loss, LossInputs, Terms
from open_r1.tools.episode import Episode
from open_r1.utils.processes import Processes

# Counts that wait among the metrics until they are logged as one ratio, so that every token weighs the same.
DROPPED_TOKENS, SCORED_TOKENS = "vllm/dropped_tokens", "vllm/scored_tokens"
_MEAN_RATIO, _MEAN_SQUARE = "staleness/mean_ratio", "staleness/mean_square"


def length_metrics(lengths: Sequence[int], is_truncated: Sequence[bool]) -> dict[str, float]:
    ended = [length for length, is_cut in zip(lengths, is_truncated, strict=True) if not is_cut] or [0]
    return {"completions/clipped_ratio": statistics.fmean(is_truncated)} | {
        f"completions/{name}_{kind}": float(statistic(values))
        for kind, values in (("length", lengths), ("terminated_length", ended))
        for name, statistic in (("mean", statistics.fmean), ("min", min), ("max", max))
    }


class TurnCounts(NamedTuple):
    """Of one episode. An environment's answer counts as a call."""

    turns: int
    cut_off_turns: int
    calls: int
    errors: int
    success: bool | None  # None unless it was paid

    @classmethod
    def of(cls, episode: Episode) -> "TurnCounts":
        own = [turn for turn in episode.turns if turn.role == "assistant"]
        return cls(len(own), sum(turn.is_cut_off for turn in own), episode.calls, episode.errors, own[-1].success)


def turn_metrics(episodes: Sequence[TurnCounts]) -> dict[str, float]:
    turns, cut_off, calls, errors, outcomes = zip(*episodes, strict=True)
    metrics = {
        "completions/mean_turns": statistics.fmean(turns),
        "completions/clipped_turn_ratio": sum(cut_off) / sum(turns),
        "tools/call_frequency": statistics.fmean(calls),
        "tools/failure_frequency": sum(errors) / max(sum(calls), 1),
        "tools/use_ratio": statistics.fmean(count > 0 for count in calls),
    }
    is_paid = any(outcome is not None for outcome in outcomes)
    return metrics | ({"environment/success_rate": statistics.fmean(map(bool, outcomes))} if is_paid else {})


def reward_metrics(rewards_per_func: Tensor, weights: Tensor, names: Sequence[str]) -> dict[str, float]:
    """`rewards_per_func` is (completions, functions). Functions of one name are pooled."""
    if not names:
        return {}
    totals = total_rewards(rewards_per_func, weights)
    metrics = {"reward": totals.nanmean(), "reward_std": nanstd(totals)}
    metrics["rewards/unscored_ratio"] = totals.isnan().float().mean()
    for name in dict.fromkeys(names):
        values = rewards_per_func[:, [other == name for other in names]].flatten()
        metrics |= {f"rewards/{name}/mean": values.nanmean(), f"rewards/{name}/std": nanstd(values)}
    return {name: value.item() for name, value in metrics.items()}


class Statistic(NamedTuple):
    """One number from the `values` of all processes."""

    kind: str  # mean, sum, min or max
    values: Tensor
    mask: Tensor | None = None


@torch.no_grad()
def loss_metrics(
    inputs: LossInputs, loss: Loss, settings: LossSettings, processes: Processes, step: int
) -> dict[str, float]:
    terms, mask = loss.terms, inputs.mask
    wanted = {"entropy": _token_mean(terms.entropies, mask)} | _of_clipping(inputs, terms, settings)
    if terms.kl is not None and terms.ref_log_probs is not None and inputs.ref_log_probs is not None:
        wanted["kl"] = _token_mean(terms.kl, mask)
        wanted["kl/clipped_ratio"] = _token_mean(inputs.ref_log_probs != terms.ref_log_probs, mask)
    if terms.divergences is not None:
        wanted["divergence"] = Statistic("mean", terms.divergences, mask)
    if settings.router_aux_loss_coef:
        wanted["aux_loss"] = Statistic("mean", loss.router_loss)
    if inputs.sampler_log_probs is not None:
        is_known = mask & inputs.is_scored & inputs.is_fresh & ~inputs.sampler_log_probs.isnan()
        wanted |= _of_gap("sampler", terms.old_log_probs - inputs.sampler_log_probs, is_known)
    if terms.vllm_gaps is not None:
        wanted |= _of_vllm(terms.vllm_gaps, inputs, settings)
    if terms.stale_gaps is not None:
        wanted |= _of_staleness(terms.stale_gaps, inputs, settings, step)
    wanted |= {name: Statistic("mean", terms.entropies.new_tensor(value)) for name, value in terms.logged.items()}
    return _with_effective_sample_size(_over_processes(wanted, processes))


def _token_mean(values: Tensor, mask: Tensor) -> Statistic:
    """Average over the tokens. A value that a completion's tokens have in common counts once."""
    return Statistic("mean", values, None if values.size(1) == 1 else mask)


def _of_clipping(inputs: LossInputs, terms: Terms, settings: LossSettings) -> dict[str, Statistic]:
    mask, advantages = inputs.mask, inputs.advantages
    if terms.gamma_weights is not None:
        return {"vespo/phi_seq_mean": _token_mean(terms.gamma_weights, mask)}
    if terms.policy_loss == "cispo":
        return {"cispo_clip_ratio": _token_mean((terms.ratio > settings.epsilon_high) & (advantages > 0), mask)}
    if terms.policy_loss != "clipped":
        return {}
    low = (terms.ratio < 1 - settings.epsilon_low) & (advantages < 0)
    high = (terms.ratio > 1 + settings.epsilon_high) & (advantages > 0)
    has_tokens = None if low.size(1) == 1 else mask.any(dim=1, keepdim=True)
    return {
        "clip_ratio/low_mean": _token_mean(low, mask),
        "clip_ratio/high_mean": _token_mean(high, mask),
        "clip_ratio/region_mean": _token_mean(low | high, mask),
        "clip_ratio/low_min": Statistic("min", completion_mean(low.float(), mask), has_tokens),
        "clip_ratio/high_max": Statistic("max", completion_mean(high.float(), mask), has_tokens),
    }


def _of_gap(sampler: str, gaps: Tensor, mask: Tensor) -> dict[str, Statistic]:
    """How far a sampler's log-probs of its tokens are from the trainer's, under the same weights."""
    sizes = gaps.abs().nan_to_num(math.inf)
    return {
        f"{sampler}/logprob_gap": Statistic("mean", sizes, mask),
        f"{sampler}/logprob_gap_max": Statistic("max", sizes, mask),
    }


def _of_vllm(gaps: Tensor, inputs: LossInputs, settings: LossSettings) -> dict[str, Statistic]:
    mask, sizes = inputs.mask & inputs.is_fresh, gaps.abs()
    scored = mask & inputs.is_scored
    wanted = _of_gap("vllm", gaps, scored) | {
        DROPPED_TOKENS: Statistic("sum", dropped_tokens(gaps, scored, settings)),
        SCORED_TOKENS: Statistic("sum", scored),
    }
    if not settings.vllm_importance_sampling_correction:
        return wanted
    raw, used = sampler_ratio(gaps, mask, settings)
    counted = mask if settings.vllm_importance_sampling_mode.startswith("token") else None
    wanted["sampling/frac_modified_importance_sampling_ratio"] = Statistic("mean", raw != used, counted)
    for kind in ("mean", "max"):
        wanted[f"sampling/sampling_logp_difference/{kind}"] = Statistic(kind, sizes, mask & ~sizes.isnan())
    for kind in ("min", "mean", "max"):
        wanted[f"sampling/importance_sampling_ratio/{kind}"] = Statistic(kind, used, counted)
        wanted[f"sampling/raw_importance_sampling_ratio/{kind}"] = Statistic(kind, raw, counted)
    return wanted


def _of_staleness(gaps: Tensor, inputs: LossInputs, settings: LossSettings, step: int) -> dict[str, Statistic]:
    assert inputs.drawn_at is not None
    ages, scored, ratios = step - inputs.drawn_at, inputs.mask & inputs.is_scored, gaps.clamp(max=20).exp()
    return {
        "staleness/mean": Statistic("mean", ages, inputs.mask),
        "staleness/max": Statistic("max", ages, inputs.mask),
        "staleness/logprob_gap": Statistic("mean", gaps.abs(), scored),
        "staleness/truncated_ratio": Statistic("mean", ratios > settings.max_stale_ratio, scored),
        _MEAN_RATIO: Statistic("mean", ratios, scored),
        _MEAN_SQUARE: Statistic("mean", ratios.square(), scored),
    }


def _with_effective_sample_size(metrics: dict[str, float]) -> dict[str, float]:
    """Put Kish's (Σw)² / (n Σw²), of the ratios before their truncation, in the place of its two parts."""
    mean, mean_square = metrics.pop(_MEAN_RATIO, 0.0), metrics.pop(_MEAN_SQUARE, 0.0)
    return metrics | ({"staleness/effective_sample_size": mean**2 / mean_square} if mean_square else {})


def _over_processes(wanted: Mapping[str, Statistic], processes: Processes) -> dict[str, float]:
    """Reduce over all processes, in one wait and one exchange. Of no values, the mean is 0 and the extremes NaN."""
    parts = []
    for kind, values, mask in wanted.values():
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        values = values.float().where(mask, {"min": math.inf, "max": -math.inf}.get(kind, 0))
        parts.append(torch.stack([getattr(values, "sum" if kind == "mean" else kind)(), mask.sum()]))
    mine = {name: (wanted[name].kind, *part) for name, part in zip(wanted, torch.stack(parts).tolist(), strict=True)}
    shares, metrics = processes.gather(mine), {}
    for name in dict.fromkeys(name for share in shares for name in share):
        (kind, *_), values, counts = zip(*(share[name] for share in shares if name in share), strict=True)
        if kind in ("min", "max"):
            metrics[name] = (min if kind == "min" else max)(values) if sum(counts) else math.nan
        else:
            metrics[name] = sum(values) / (max(sum(counts), 1) if kind == "mean" else 1)
    return metrics

"""What has gone wrong in a run, in plain words. docs/runs.md lists the thresholds."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from open_r1.report.reading import RunRecords, is_number
from open_r1.rewards.lookup import ABOUT_FORM
from open_r1.runs.summary import LARGEST_DROPPED_RATIO, largest_sampler_gap

FEWEST_STEPS_FOR_A_TREND = 5  # logged ones
_MAX_WINDOW = 10  # logged steps, so that a long run's last few are not averaged away
_WATCHED = ("loss", "grad_norm", "reward", "entropy", "kl")
_MASTERED = 0.9  # of the deciding reward
_RARE, _LEAST_GAIN = 0.05, 0.02  # of the same
_LEAST_EARLY_GAIN = 0.1  # over the opening, whose few steps are noisy
_OPENING, _LONG_FLAT = 3, 20  # logged steps
_LEAST_EFFECTIVE_SAMPLE_SIZE = 0.5
_UNUSED = 0.05  # of the completions, that call a tool


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    advice: str


class _Ends(NamedTuple):
    """A metric's means over the first and the last fifth of the logged steps."""

    early: float
    late: float
    is_a_trend: bool


def findings_of(run: RunRecords, beats_its_start: bool = False) -> list[Finding]:
    """List a run's faults. `beats_its_start` is what its evaluations show, which outweighs a flat training curve."""
    failures = (_not_numbers, _collapsed_reward, _exploded_entropy, _exploded_gradient, _collapsed_entropy, _never_paid)
    stalls = () if beats_its_start or _has_learnt(run) else (_format_only, _not_learning)
    waste = (
        _no_signal,
        _cut_off,
        _turns_cut_off,
        _collapsed_tool_use,
        _failing_tools,
        _sampler_drift,
        _vllm_drops,
        _too_stale,
        _skipped_updates,
    )
    return [finding for check in (*failures, *stalls, *waste) if (finding := check(run))]


def too_short_to_judge(run: RunRecords) -> str | None:
    logged = sum("loss" in record for record in run.metrics)
    if logged >= FEWEST_STEPS_FOR_A_TREND:
        return None
    return f"Too few steps are logged to judge the run: {logged}, where a trend needs {FEWEST_STEPS_FOR_A_TREND}."


def _running_means(values: Sequence[float]) -> list[float]:
    """Average each stretch of a fifth of the values. Empty if they are too few for a trend."""
    if len(values) < FEWEST_STEPS_FOR_A_TREND:
        return []
    size = _window(values)
    return [statistics.fmean(values[end - size : end]) for end in range(size, len(values) + 1)]


def _window(values: Sequence[float]) -> int:
    return min(max(len(values) // 5, 2), _MAX_WINDOW)


def _lower_rate(run: RunRecords) -> str:
    return f"--learning_rate {(run.settings.get('learning_rate') or 1e-6) / 2:g}"


def _not_numbers(run: RunRecords) -> Finding | None:
    """Find metrics that became NaN. A single one is a skipped update, or under --fp16 the loss scaler's doing."""
    first_steps = {}
    for name in _WATCHED:
        logged = [record for record in run.metrics if name in record]
        steps = [record["step"] for record in logged if not is_number(record[name])]
        is_frequent = len(steps) > len(logged) / 10 and not (name == "grad_norm" and run.settings.get("fp16"))
        if steps and (is_frequent or steps[-1] == logged[-1]["step"]):
            first_steps[name] = steps[0]
    if not first_steps:
        return None
    evidence = ", ".join(f"{name} from step {step}" for name, step in first_steps.items())
    advice = f"Try {_lower_rate(run)} from a checkpoint before that."
    if first_steps.keys() == {"reward"}:
        advice = "See why no reward function scored those completions."
    return Finding("Metrics turned to null", f"They were logged as NaN or as infinite: {evidence}.", advice)


def _collapsed_reward(run: RunRecords) -> Finding | None:
    for name, metric in ((run.deciding_reward, f"rewards/{run.deciding_reward}/mean"), ("The reward", "reward")):
        steps, values = run.series(metric)
        if not (means := _running_means(values)):
            continue
        # One batch's reward differs from the next one's by chance, and the best stretch is a lucky one.
        best, noise = max(means), statistics.median(abs(a - b) for a, b in itertools.pairwise(values))
        noise_of_hits = _chance(run, best, steps, _window(values))
        for size in (_window(values), 2):  # the second is for a fall that has only just happened
            late = statistics.fmean(values[-size:])
            if best <= 0 or late > best / 2 or best - late <= max(5 * noise / math.sqrt(size), 3 * noise_of_hits, 0.05):
                continue
            peak = steps[means.index(best) + _window(values) - 1]
            return Finding(
                "The reward collapsed",
                f"{name} fell from {best:.2g} around step {peak} to {late:.2g}.",
                f"Read the latest rollouts, and try {_lower_rate(run)} from a checkpoint before the fall.",
            )
    return None


def _chance(run: RunRecords, share: float, steps: Sequence[int], size: int) -> float:
    """Return the standard error of a share of hits over `size` logged steps. Rare hits leave most steps alike."""
    if not (run.completions_in_a_step and 0 < share < 1):
        return 0.0
    return math.sqrt(share * (1 - share) / (size * steps[-1] / len(steps) * run.completions_in_a_step))


def _has_learnt(run: RunRecords) -> bool:
    """Whether validation has risen, or the task is mastered, or the rise came so soon that the first fifth hides it."""
    values, held_out = run.series(f"rewards/{run.deciding_reward}/mean")[1], _ends(run, "eval_accuracy")
    if _has_mastered(run) or (held_out and held_out.late - held_out.early > _LEAST_GAIN):
        return True
    if len(values) < FEWEST_STEPS_FOR_A_TREND:
        return False
    gain = statistics.fmean(values[_OPENING:]) - statistics.fmean(values[:_OPENING])
    return gain > max(_noise(values, _OPENING), _LEAST_EARLY_GAIN)


def _noise(values: Sequence[float], size: int) -> float:
    """Return how far a mean over `size` logged steps moves by chance."""
    return statistics.fmean(abs(a - b) for a, b in itertools.pairwise(values)) / math.sqrt(max(size, 1))


def _not_learning(run: RunRecords) -> Finding | None:
    """Find a deciding reward that is only hit by chance, or that has long been flat, where no other finding says so."""
    name, accuracy = run.deciding_reward, _accuracy(run)
    if not (accuracy and accuracy.is_a_trend) or _collapsed_reward(run) or _format_only(run):
        return None
    values = run.series(f"rewards/{name}/mean")[1]
    if accuracy.late - accuracy.early > max(_noise(values, len(values) // 5), _LEAST_GAIN) or not any(values):
        return None
    if min(values) >= 0 and max(statistics.fmean(values), accuracy.late) < _RARE:
        return Finding(
            "The run is not learning",
            f"{name} has averaged {statistics.fmean(values):.2g} over {run.steps_done} steps, with no rise: right "
            "answers are too rare to teach anything.",
            "Try open-r1 check, easier rows or a cold start, and read the rollouts below.",
        )
    chooses_rows = any(run.settings.get(flag) for flag in ("curriculum", "dynamic_sampling", "next_rows_func"))
    if len(values) < _LONG_FLAT or chooses_rows:  # those keep the rows that are hard, however much is learnt
        return None
    return Finding(
        "The run is not learning",
        f"{name} went from {accuracy.early:.2g} to {accuracy.late:.2g} in {run.steps_done} steps, which is no rise "
        "beyond its noise.",
        "Try more steps or a higher --learning_rate, and read the rollouts below.",
    )


def _exploded_entropy(run: RunRecords) -> Finding | None:
    means = _running_means(run.series("entropy")[1])
    if not means or means[-1] - min(means) < min(max(2 * min(means), 0.5), 2):
        return None
    bonus = " and a lower --entropy_coef" if run.settings.get("entropy_coef") else ""
    return Finding(
        "Entropy exploded",
        f"It rose from {min(means):.2g} to {means[-1]:.2g}: the model's answers are turning into noise.",
        f"Try {_lower_rate(run)}{bonus}.",
    )


def _exploded_gradient(run: RunRecords) -> Finding | None:
    norms = [norm for norm in run.series("grad_norm")[1] if norm > 0]  # a step with no signal has none
    if len(norms) < FEWEST_STEPS_FOR_A_TREND:
        return None
    size = max(_window(norms), 3)
    usual, late = statistics.median(norms[:size]), statistics.median(norms[-size:])
    if late <= 10 * usual and max(norms[size:]) <= 100 * usual:
        return None
    return Finding(
        "The gradient exploded",
        f"Its norm was {usual:.2g} at first, reached {max(norms):.2g}, and is now {late:.2g}.",
        f"Try {_lower_rate(run)}{'' if run.settings.get('max_grad_norm', 1) else ' and --max_grad_norm 1'}.",
    )


def _ends(run: RunRecords, metric: str) -> _Ends | None:
    if not (values := run.series(metric)[1]):
        return None
    fifth = max(len(values) // 5, min(len(values) // 2, 3), 1)
    early, late = statistics.fmean(values[:fifth]), statistics.fmean(values[-fifth:])
    return _Ends(early, late, len(values) >= FEWEST_STEPS_FOR_A_TREND)


def _accuracy(run: RunRecords) -> _Ends | None:
    return _ends(run, f"rewards/{run.deciding_reward}/mean")


def _has_mastered(run: RunRecords) -> bool:
    accuracy = _accuracy(run)
    return accuracy is not None and accuracy.late >= _MASTERED


def _collapsed_entropy(run: RunRecords) -> Finding | None:
    entropy = _ends(run, "entropy")
    # Supervised training is meant to lower it, and a model that is always right has no reason to vary.
    if not (entropy and entropy.is_a_trend and run.reward_names) or _has_mastered(run):
        return None
    if entropy.late > entropy.early * (0.25 if entropy.late < 0.05 else 0.1):
        return None
    return Finding(
        "Entropy collapsed",
        f"It fell from {entropy.early:.2g} to {entropy.late:.2g}: the model has stopped trying other answers.",
        f"Try {_lower_rate(run)}, --epsilon_high 0.28 or --entropy_coef 0.001.",
    )


def _never_paid(run: RunRecords) -> Finding | None:
    """Find rewards that never paid. `length` is left out: it is a penalty, so 0 is its best."""
    means = {name: run.series(f"rewards/{name}/mean")[1] for name in run.reward_names if not name.startswith("length")}
    names = [name for name, values in means.items() if len(values) >= FEWEST_STEPS_FOR_A_TREND and not any(values)]
    if not names:
        return None
    advice = (
        "Read the rollouts below for right answers that earn nothing. Try open-r1 check, easier rows or a cold start."
    )
    if all(name.startswith(ABOUT_FORM) for name in names):
        advice = "See below which tags the model writes. Try --think_tag thinking, or a cold start with open-r1 sft."
    return Finding(
        "A reward stays at 0",
        f"No completion has earned {' or '.join(names)} in {run.steps_done} steps, so that teaches nothing.",
        advice,
    )


def _no_signal(run: RunRecords) -> Finding | None:
    share = _ends(run, "frac_reward_zero_std")
    if not (share and share.is_a_trend and share.late >= 0.75):
        return None
    evidence = f"In {share.late:.0%} of recent groups all completions got the same reward, so they teach nothing."
    advice = f"--num_generations {2 * (run.settings.get('num_generations') or 8)}"
    unused = [f"--{name}" for name in ("curriculum", "dynamic_sampling") if not run.settings.get(name)]
    if unused and run.summary.get("trainer") != "ppo":
        advice = f"{', '.join(unused)} or {advice}"
    if _has_mastered(run):
        evidence, advice = f"{evidence} Nearly all are solved.", f"harder rows, {advice}"
    return Finding("Most groups have no signal", evidence, f"Try {advice}.")


def _cut_off(run: RunRecords) -> Finding | None:
    share, limit = _ends(run, "completions/clipped_ratio"), run.settings.get("max_completion_length") or 512
    if not (share and share.late > 0.25):
        return None
    return Finding(
        "Many answers are cut off",
        f"{share.late:.0%} of recent completions reached the length limit before they ended.",
        f"Try --max_completion_length {2 * limit}, or add length to --reward_funcs.",
    )


def _turns_cut_off(run: RunRecords) -> Finding | None:
    share, limit = _ends(run, "completions/clipped_turn_ratio"), run.settings.get("max_turn_length")
    if not (share and limit and share.late > 0.25):
        return None
    return Finding(
        "Many turns are cut off",
        f"{share.late:.0%} of recent turns reached the limit of one turn before they ended. Their episodes went on.",
        f"Try --max_turn_length {2 * limit}, unless an action is meant to be that short.",
    )


def _format_only(run: RunRecords) -> Finding | None:
    name = next((name for name in run.reward_names if name.startswith(("format", "boxed_format"))), None)
    form, accuracy = _ends(run, f"rewards/{name}/mean"), _accuracy(run)
    if not (form and accuracy and form.is_a_trend):
        return None
    if form.late - form.early < 0.2 or accuracy.late - accuracy.early > 0.05:
        return None
    weights = " ".join("0.1" if other == name else "1" for other in run.reward_names)
    return Finding(
        "The format reward rises while accuracy does not",
        f"{name} went from {form.early:.2f} to {form.late:.2f}, and {run.deciding_reward} from {accuracy.early:.2f} "
        f"to {accuracy.late:.2f}: the model is learning the tags, not the task.",
        f"Try --reward_weights {weights}, and see below whether right answers are graded as right.",
    )


def _collapsed_tool_use(run: RunRecords) -> Finding | None:
    use = _ends(run, "tools/use_ratio")
    if run.series("environment/success_rate")[0]:  # a game may be won or lost at its first move
        return None
    if not (use and use.is_a_trend) or use.late > max(0.25 * use.early, _UNUSED):
        return None
    fell = use.early > _UNUSED
    return Finding(
        "Tool use collapsed" if fell else "The tools are not used",
        f"{use.late:.0%} of recent completions call a tool" + (f", down from {use.early:.0%}." if fell else "."),
        "Try a cold start with open-r1 sft --assistant_only_loss, or a bonus for right answers that used a tool.",
    )


def _failing_tools(run: RunRecords) -> Finding | None:
    share = _ends(run, "tools/failure_frequency")
    if not (share and share.late > 0.25):
        return None
    return Finding(
        "Many tool calls fail",
        f"{share.late:.0%} of recent calls gave the model an error.",
        "Try searching the rollouts below for 'error'. Slow tools need a longer --tool_timeout.",
    )


def _sampler_drift(run: RunRecords) -> Finding | None:
    in_fp32 = str(run.summary.get("precision")).startswith("float32") and not run.settings.get("tf32")
    limit = largest_sampler_gap(in_fp32)
    dropout = "--lora_dropout 0, or " if run.settings.get("use_peft") and run.settings.get("lora_dropout") else ""
    for prefix, name, twin in (("sampler", "The sampler", "--decoding eager"), ("vllm", "vLLM", "--use_vllm false")):
        if (gap := _ends(run, f"{prefix}/logprob_gap")) and gap.late > limit:
            return Finding(
                f"{name}'s log-probs drifted from the trainer's",
                f"They are {gap.late:.2g} apart on average, and rounding explains up to {limit:g}: samples are off "
                "the policy.",
                f"Try {dropout}{twin} to compare.",
            )
    return None


def _vllm_drops(run: RunRecords) -> Finding | None:
    share = _ends(run, "vllm/dropped_ratio")
    if not (share and share.late > LARGEST_DROPPED_RATIO):
        return None
    return Finding(
        "The importance correction drops many tokens",
        f"{share.late:.1%} of recent tokens got a weight of 0 for the gap between vLLM's log-probs and the trainer's, "
        "so their rewards teach nothing.",
        "Try --vllm_importance_sampling_mode token_truncate.",
    )


def _too_stale(run: RunRecords) -> Finding | None:
    share = _ends(run, "staleness/effective_sample_size")
    if not (share and share.late < _LEAST_EFFECTIVE_SAMPLE_SIZE):
        return None
    return Finding(
        "The effective sample size collapsed",
        f"Recent stale tokens are worth {share.late:.0%} of as many fresh ones: the weights move far while a "
        "completion waits for its step.",
        "Try a lower --max_staleness or --learning_rate.",
    )


def _skipped_updates(run: RunRecords) -> Finding | None:
    shares = run.series("skipped_update_ratio")[1]
    if run.settings.get("fp16") or not any(shares):  # its loss scaler finds its level by overflowing
        return None
    return Finding(
        "Some updates were skipped",
        f"{statistics.fmean(shares):.1%} of them had a gradient that was not finite.",
        "Try a lower --learning_rate.",
    )

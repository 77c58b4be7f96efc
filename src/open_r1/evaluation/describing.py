"""An evaluation's results in words: for the terminal, for tables and for a model's card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from open_r1.data.turns import ENVIRONMENT
from open_r1.data.videos import VideoSettings
from open_r1.evaluation.results import HOW_IT_WAS_ASKED, Results
from open_r1.evaluation.score import SHARES, SUCCESS, Score, left_out
from open_r1.rewards.compute_score import PARTS
from open_r1.rewards.lookup import CORRECT_THRESHOLD
from open_r1.runs.privacy import without_paths

_USUAL = {"reward_funcs": ["accuracy"], "correct_threshold": CORRECT_THRESHOLD, **vars(VideoSettings())}
_USUAL |= {"think_tag": "think", "box_order": "xy", "judge_after_rules": False}
_PRIVATE = ("judge_prompt", "judge_request_kwargs", "environment_kwargs")  # a card must not quote them


def describe(results: Results) -> str:
    lines = []
    if results["total"]:
        lines.append(f"{results['metric']} {_in_words(results)}")
    if results["total"] and len(tasks := results.get("by_task", {})) > 1:
        for name, totals in tasks.items():
            metric = "" if totals["metric"] == results["metric"] else f"{totals['metric']} "
            lines.append(f"  {name}: {metric + _in_words(totals) if totals['total'] else 'unscored'}")
        lines.append(f"  mean over tasks: {results['task_mean_score']:.1%}")
    counts = [f"{results['format_failures']} format failures", f"{results['cut_off']} cut off"]
    if "success_rate" in results:
        lines.append(_games_in_words(results))
        counts = counts[1:] if results["metric"] == SUCCESS else counts
    elif "tool_use_ratio" in results:
        counts.append(f"{results['tool_use_ratio']:.0%} used a tool")
    rare = {
        "turns at --max_turn_length": results.get("cut_off_turns"),
        "checks stopped": results["stopped"],
        "tool errors": results.get("tool_errors"),
        "rows unscored": results["unscored"],
        "bad rows counted as wrong": results["failed_rows"],
        "bad rows left out": left_out(results),
    }
    lines.append(", ".join(counts + [f"{count} {what}" for what, count in rare.items() if count]))
    if "best_constant_accuracy" in results:
        lines.append(f"the best constant answer scores {results['best_constant_accuracy']:.1%}")
    if "pass_at_k" in results:
        passes = [f"pass@{k} {share:.1%}" for k, share in results["pass_at_k"].items() if share is not None]
        votes = [f"majority vote {results['majority_accuracy']:.1%}"] if "majority_accuracy" in results else []
        lines.append(f"sampled: {', '.join(passes + votes)}")
    shown = (ENVIRONMENT, "accuracy_reward", f"{results['metric']}_reward")
    means = results["rewards"] | results.get(PARTS, {})
    means = {name: mean for name, mean in means.items() if name not in shown and mean is not None}
    lines += [f"mean {name} {mean:.4g}" for name, mean in means.items()]
    return "\n".join(lines)


def _games_in_words(results: Results) -> str:
    words = f"mean return {results['mean_return']:.4g} in {results['mean_turns']:.1f} turns"
    if results["metric"] != SUCCESS:
        words = f"success {results['success_rate']:.1%}, {words}"
    if results["distinct_starts"] < results["levels"]:
        words += f"; the {results['levels']} levels start in only {results['distinct_starts']} way(s)"
    return words


def data_in_words(results: Mapping[str, Any]) -> str:
    """The scored files, each with its folder, since many are called test.jsonl."""
    sources = [results["benchmark"]] if "benchmark" in results else results.get("sources")
    return ", ".join("/".join(Path(str(source)).parts[-2:]) for source in sources) if isinstance(sources, list) else ""


def asked_in_words(results: Mapping[str, Any]) -> str:
    """The template and the limits that an evaluation was made with."""
    parts = [f"template {results.get('question_template') or 'think'}"]
    for name in (*HOW_IT_WAS_ASKED[1:], "max_prompt_length"):
        if name in _PRIVATE and results.get(name):
            parts.append(f"a {name} of its own")
            continue
        if (value := results.get(name)) not in (None, "", {}, _USUAL.get(name)):
            parts.append(f"{name} {' '.join(map(str, value)) if isinstance(value, list) else value}")
    return "; ".join(parts)


def card_cells(results: Mapping[str, Any]) -> list[str]:
    """Describe an evaluation for a model's card: what it was measured on, how, and the score."""
    results = without_paths(results)
    how = f"{asked_in_words(results)}{'' if results.get('sampling') else '; greedy'}"
    # Many files are called test.jsonl, and the digest of the rows tells them apart without their folders.
    rows = f"{results['total']:,} rows (hash {results['rows_digest'][:8]})"
    if "benchmark" in results:
        data = f"{results['benchmark']} of lmms-eval {results['lmms_eval_version']}, {rows}"
        words = f"{results['metric']} {results['score']:.4g}"
    else:
        data, score = f"{', '.join(results['sources'])}, {rows}", Score.of_results(results)
        words = "{} {:.1%} (95% interval {:.1%} to {:.1%})".format(score.metric, score.value, *score.interval)
    counts = {
        "bad {} left out of the total": left_out(results),
        "bad {} counted as wrong": results.get("failed_rows"),
        "{} unscored": results.get("unscored"),
    }
    notes = [f"{count:,} {note.format('row' if count == 1 else 'rows')}" for note, count in counts.items() if count]
    return [data, how, "; ".join([words, *notes])]


def _in_words(totals: Results) -> str:
    score = Score.of_results(totals)
    rows = f"{totals['correct']} of {score.total}" if score.metric in SHARES else f"the mean of {score.total} rows"
    return "{:.1%} ({}), 95% interval {:.1%} to {:.1%}".format(score.value, rows, *score.interval)

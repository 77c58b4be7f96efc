"""Which curves a report has, and their numbers. charts.js draws them, and curves.py for a page without scripts."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from open_r1.evaluation.describing import data_in_words
from open_r1.evaluation.score import ACCURACY, left_out
from open_r1.report.evaluations import Evaluation
from open_r1.report.reading import RunRecords, is_number, seed_groups

PHASES = ("loading", "sampling", "environment", "rewards", "reference", "teacher", "critic", "update", "waiting")
_MAX_TASKS = 12


@dataclass(frozen=True)
class _Panel:
    metric: str
    title: str
    hint: str = ""
    is_share: bool = False


_PANELS = (
    _Panel("eval_score", "Validation score", "held-out rows, by the run's own metric", is_share=True),
    _Panel("eval_accuracy", "Validation accuracy", "held-out rows", is_share=True),
    _Panel("eval_success_rate", "Validation success", "held-out levels that were won", is_share=True),
    _Panel("eval_mean_return", "Validation return", "held-out levels"),
    _Panel("environment/success_rate", "Success", "episodes that were won", is_share=True),
    _Panel("eval_loss", "Validation loss", "held-out rows"),
    _Panel("mean_token_accuracy", "Token accuracy", is_share=True),
    _Panel("rewards/accuracies", "Pairs ranked right", is_share=True),
    _Panel("accuracy", "Pairs ranked right", is_share=True),
    _Panel("rewards/margins", "Reward margin"),
    _Panel("frac_reward_zero_std", "Groups with no signal", "equal rewards teach nothing", is_share=True),
    _Panel("curriculum/skipped_ratio", "Rows skipped", "by the curriculum", is_share=True),
    _Panel("entropy", "Entropy", "nats for each token"),
    _Panel("completions/mean_length", "Completion length", "tokens"),
    _Panel("completions/clipped_ratio", "Cut off", "at the length limit", is_share=True),
    _Panel("completions/mean_turns", "Turns", "that the model wrote in a completion"),
    _Panel("completions/clipped_turn_ratio", "Turns cut off", "at --max_turn_length", is_share=True),
    _Panel("tools/use_ratio", "Tool use", "completions with at least one call", is_share=True),
    _Panel("eval_tool_use_ratio", "Validation tool use", "held-out rows", is_share=True),
    _Panel("tools/call_frequency", "Tool calls", "for each completion"),
    _Panel("tools/failure_frequency", "Tool errors", "the share of calls", is_share=True),
    _Panel("kl", "KL", "from the reference"),
    _Panel("divergence", "Divergence", "from the teacher, for each token"),
    _Panel("loss", "Loss"),
    _Panel("value_loss", "Value loss"),
    _Panel("grad_norm", "Gradient norm", "before clipping"),
    _Panel("learning_rate", "Learning rate"),
    _Panel("sampler/logprob_gap", "The sampler's log-prob gap"),
    _Panel("vllm/logprob_gap", "vLLM's log-prob gap"),
    _Panel("staleness/mean", "Age of the tokens, in steps"),
    _Panel("staleness/effective_sample_size", "Effective sample size"),
    _Panel("vllm/dropped_ratio", "Tokens dropped", "the share, by vLLM's importance correction"),
)


@dataclass(frozen=True)
class Series:
    run: int  # the index of its run, or of the first of the runs that it is the mean of
    steps: Sequence[int]
    values: Sequence[float | None]  # None where what was logged is no number
    low: Sequence[float | None] = ()  # a 95% interval or, for a mean, one standard deviation
    high: Sequence[float | None] = ()
    phase: str | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    hint: str
    series: Sequence[Series]
    kind: str = "smoothed"  # or "exact", or "stacked"
    is_share: bool = False
    min_span: float = 0.0  # of its vertical axis
    means: Sequence[Series] = field(default_factory=list)  # of the runs that differ only in their seed


def charts_of(runs: Sequence[RunRecords], evaluations: Sequence[Evaluation] = ()) -> list[Chart]:
    names = dict.fromkeys(name for run in runs for name in run.reward_names)
    rewards = [_Panel(f"rewards/{name}/mean", name, "mean") for name in names]
    if len(rewards) != 1:
        rewards.insert(0, _Panel("reward", "Reward", "the weighted sum"))
    groups = [indexes for indexes in seed_groups(runs) if len(indexes) > 1]
    logged = (_chart(runs, panel, groups) for panel in (*rewards, *_task_panels(runs), *_PANELS))
    return [*_of_checkpoints(evaluations, groups), *(chart for chart in logged if chart.series), *_of_time(runs)]


def _task_panels(runs: Sequence[RunRecords]) -> list[_Panel]:
    logged = {name for run in runs for record in run.metrics for name in record}
    tasks = sorted(
        {found[1] for name in logged if (found := re.fullmatch("(?:eval_)?tasks/(.*)/accuracy", name, re.S))}
    )
    shown = "" if len(tasks) <= _MAX_TASKS else f", of which the first {_MAX_TASKS} follow"
    return [
        panel
        for prefix, where in (("", "in training"), ("eval_", "held out"))
        for panel in (
            _Panel(
                f"{prefix}task_mean_accuracy", "Mean accuracy over tasks", f"{where}; {len(tasks)} tasks{shown}", True
            ),
            *(
                _Panel(f"{prefix}tasks/{task}/accuracy", task, f"accuracy {where}, with its 95% interval", True)
                for task in tasks[:_MAX_TASKS]
            ),
        )
        if len(tasks) > 1
    ]


def _chart(runs: Sequence[RunRecords], panel: _Panel, groups: Sequence[Sequence[int]]) -> Chart:
    series = []
    for index, run in enumerate(runs):
        records = [record for record in run.metrics if panel.metric in record]
        values, low, high = (
            [value if is_number(value := record.get(panel.metric + end)) else None for record in records]
            for end in ("", "_low", "_high")
        )
        if any(value is not None for value in values):
            band = (low, high) if any(high) else ((), ())
            series.append(Series(index, [record["step"] for record in records], values, *band))
    is_grpos_loss = panel.metric == "loss" and any(run.series("frac_reward_zero_std")[0] for run in runs)
    return Chart(
        panel.title,
        "GRPO's starts at 0" if is_grpos_loss else panel.hint,
        series,
        "exact" if panel.metric.startswith(("eval_", "learning_rate")) else "smoothed",
        panel.is_share,
        0.02 if is_grpos_loss else 0.0,  # without a KL term it is 0 but for rounding
        _means(series, groups),
    )


def _of_checkpoints(evaluations: Sequence[Evaluation], groups: Sequence[Sequence[int]]) -> Iterator[Chart]:
    """A curve for each way in which several checkpoints of a run were scored."""
    scored = [one for one in evaluations if one.step is not None and not one.is_validation and one.has_a_share]
    while scored:
        alike, series = [one for one in scored if one.is_like(scored[0])], []
        for run in dict.fromkeys(one.run for one in alike if one.run is not None):
            starts = [one for one in evaluations if run in one.start_of and one.has_a_share and one.is_like(alike[0])]
            points = {one.step or 0: one for one in (*starts, *(one for one in alike[::-1] if one.run == run))}
            ordered = [points[step] for step in sorted(points)]
            low, high = zip(*(one.score.interval for one in ordered), strict=True)
            interval = () if alike[0].is_benchmark else (low, high)
            series.append(Series(run, sorted(points), [one.score.value for one in ordered], *interval))
        if any(len(set(one.steps) - {0}) > 1 for one in series):
            hint = f"on {data_in_words(alike[0].results)}{'' if alike[0].is_benchmark else ', with its 95% interval'}"
            if outside := max(left_out(one.results) for one in alike):
                hint += f"; {outside} bad rows left out"
            title = f"{'Accuracy' if alike[0].score.metric == ACCURACY else 'Score'} of the checkpoints"
            yield Chart(title, hint, series, "exact", True, means=_means(series, groups))
        scored = [one for one in scored if not one.is_like(alike[0])]


def _means(series: Sequence[Series], groups: Sequence[Sequence[int]]) -> list[Series]:
    """Average each group of seeds, at the steps that all of them have."""
    by_run = {one.run: dict(zip(one.steps, one.values, strict=True)) for one in series}
    means = []
    for indexes in groups:
        if not by_run.keys() >= set(indexes):
            continue
        by_step = {step: [by_run[index].get(step) for index in indexes] for step in by_run[indexes[0]]}
        known = {step: [v for v in values if v is not None] for step, values in by_step.items() if None not in values}
        points = [(statistics.fmean(values), statistics.stdev(values)) for values in known.values()]
        lines = ([mean + sign * std for mean, std in points] for sign in (0, -1, 1))
        if known:
            means.append(Series(indexes[0], list(known), *lines))  # type: ignore[arg-type]
    return means


def _of_time(runs: Sequence[RunRecords]) -> Iterator[Chart]:
    for index, run in enumerate(runs):
        steps, phases = run.series("seconds/step")[0], {name: run.series(f"seconds/{name}")[1] for name in PHASES}
        series = [
            Series(index, steps, values, phase=name)
            for name, values in phases.items()
            if len(values) == len(steps) and sum(values) > 0
        ]
        if series:
            hint = f"{run.name}, seconds" if len(runs) > 1 else "seconds"
            yield Chart("Where a step's time went", hint, series, "stacked")

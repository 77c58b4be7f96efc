"""The step benchmark's results as Markdown."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.measure import Measurement
from benchmarks.workloads import SIDES

Runs = Sequence[Measurement | None]  # None ran out of memory
Result = Mapping[str, Runs]  # by side

SIDE_NAMES = {"trl": "stock TRL", "trl-vllm": "stock TRL with vLLM", "unshared": "ours, unshared", "ours": "ours"}
_AGAINST = {"trl": "against TRL", "trl-vllm": "against TRL with vLLM", "unshared": "against unshared"}


def sides_in(results: Mapping[str, Result]) -> list[str]:
    """The tables' columns. vLLM has one only where it was measured."""
    return [side for side in SIDES if side != "trl-vllm" or any(side in result for result in results.values())]


def seconds(runs: Runs) -> list[float]:
    return [] if None in runs else [step for run in runs if run for step in run.step_seconds]


def working_gb(runs: Runs) -> float | None:
    """The highest peak, above what is fixed."""
    return max(run.peak_bytes - run.fixed_bytes for run in runs if run) / 1e9 if seconds(runs) else None


def time_table(results: Mapping[str, Result]) -> str:
    sides = sides_in(results)
    others = [side for side in sides if side != "ours"]
    rows = [["workload", "tokens", *(SIDE_NAMES[side] for side in sides), *(_AGAINST[side] for side in others)]]
    for name, result in results.items():
        runs = [run for own in result.values() for run in own if run]
        prompts = {run.prompt_tokens for run in runs}
        if len(prompts) > 1:
            raise RuntimeError(f"The sides of {name} saw prompts of different lengths: {prompts}")
        tokens = f"{prompts.pop()} + {statistics.mean(run.completion_tokens for run in runs):.0f}" if runs else ""
        steps = {side: seconds(result.get(side, ())) for side in SIDES}
        cells = [_spread(steps[side]) if steps[side] else _absence(result, side) for side in sides]
        ratios = [_ratio(result[side], result["ours"]) if steps[side] and steps["ours"] else "" for side in others]
        rows.append([name, tokens, *cells, *ratios])
    return markdown(rows)


def memory_table(results: Mapping[str, Result]) -> str:
    sides = sides_in(results)
    rows = [["workload", *(SIDE_NAMES[side] for side in sides), "share of TRL's", "ours in all"]]
    for name, result in results.items():
        gb = {side: working_gb(result.get(side, ())) for side in SIDES}
        cells = [_absence(result, side) if gb[side] is None else f"{gb[side]:.2f} GB" for side in sides]
        share = f"{gb['ours'] / gb['trl']:.2f}" if gb["ours"] and gb["trl"] else ""
        in_all = f"{max(run.peak_bytes for run in result['ours'] if run) / 1e9:.1f} GB" if gb["ours"] else ""
        rows.append([name, *cells, share, in_all])
    return markdown(rows)


def profile_table(results: Mapping[str, Result]) -> str:
    rows = [["workload", "sampling", "reference", "update", "times a prompt is computed", "share of the matmul rate"]]
    for name, result in results.items():
        if runs := [run for run in result.get("ours", ()) if run]:
            phases = [statistics.mean(run.phase_seconds[phase] for run in runs) for phase in rows[0][1:4]]
            share = statistics.mean(run.share_of_matmul_rate for run in runs)
            rows.append(
                [name, *(f"{own:.1f} s" for own in phases), f"{runs[0].prompt_computations:.0f}", f"{share:.0%}"]
            )
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _spread(steps: Sequence[float]) -> str:
    return f"{statistics.median(steps):.1f} s" + (f" ({min(steps):.1f} to {max(steps):.1f})" if len(steps) > 1 else "")


def _ratio(theirs: Runs, ours: Runs) -> str:
    """Of the medians of all steps, with the range of the same ratio over the rounds."""

    def of(slow: Runs, fast: Runs) -> float:
        return statistics.median(seconds(slow)) / statistics.median(seconds(fast))

    rounds = [of([slow], [fast]) for slow, fast in zip(theirs, ours, strict=True)]
    return f"{of(theirs, ours):.1f}×" + (f" ({min(rounds):.1f} to {max(rounds):.1f})" if len(rounds) > 1 else "")


def _absence(result: Result, side: str) -> str:
    return "out of memory" if side in result else ""

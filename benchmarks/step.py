"""Times whole GRPO steps beside the unmodified `trl.GRPOTrainer`: `python -m benchmarks.step`."""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.measure import TRAINERS, Measurement, measure
from benchmarks.workloads import WORKLOADS, Workload, save_model
from open_r1.runs.folder import package_versions


def compare(model: str, workload: Workload, rounds: int, steps: int) -> dict[str, list[Measurement]]:
    """The sides take turns, so that a noisy spell on the machine falls on both."""
    measurements: dict[str, list[Measurement]] = {side: [] for side in TRAINERS}
    for _ in range(rounds):
        for side in TRAINERS:
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
                measurements[side].append(process.submit(measure, side, model, workload, steps).result())
    return measurements


def table_row(name: str, workload: Workload, measurements: dict[str, list[Measurement]]) -> str:
    # Unpacking fails unless both sides saw the same prompt.
    (prompt_tokens,) = {run.prompt_tokens for runs in measurements.values() for run in runs}
    cells, medians = [name, f"{prompt_tokens} + {workload.completion_tokens}"], {}
    for side, runs in measurements.items():
        seconds = [step for run in runs for step in run.step_seconds]
        medians[side] = statistics.median(seconds)
        cells.append(f"{medians[side]:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
        cells.append(f"{max(run.peak_bytes for run in runs) / 1e9:.1f} GB")
    return f"| {' | '.join(cells)} | {medians['trl'] / medians['ours']:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1, help="processes for each side and workload")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each process, after one to warm up")
    flags = parser.parse_args()
    if min(flags.rounds, flags.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    versions = package_versions()
    print(f"{device}; {', '.join(f'{name} {versions[name]}' for name in ('torch', 'transformers', 'trl'))}\n")
    print("| workload | prompt + completion tokens | stock TRL | its peak | ours | our peak | speed-up |")
    print("| --- | --- | --- | --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        for name in flags.workloads:
            measurements = compare(model, WORKLOADS[name], flags.rounds, flags.steps)
            print(table_row(name, WORKLOADS[name], measurements), flush=True)


if __name__ == "__main__":
    main()

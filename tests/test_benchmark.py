"""That the benchmark runs and adds up. Speed itself is never asserted."""

import pytest

from benchmarks import grading, startup
from benchmarks.measure import TRAINERS, Measurement, measure
from benchmarks.step import table_row
from benchmarks.workloads import Workload, save_model


def test_both_sides_take_the_same_steps(tmp_path):
    save_model(tmp_path)
    trl, ours = (measure(side, str(tmp_path), Workload((56, 56), 2), steps=1) for side in TRAINERS)
    assert len(trl.step_seconds) == len(ours.step_seconds) == 1
    assert trl.prompt_tokens == ours.prompt_tokens == 50


@pytest.mark.parametrize("kind", startup.KINDS)
def test_start_up_is_measured_on_all_the_rows(checkpoint, tmp_path, kind):
    dataset = startup.write_dataset(tmp_path, kind, rows=30, image_side=40)
    assert startup.start_up(checkpoint(), dataset).rows == 30


def test_the_grading_benchmark_counts_both_kinds_of_mistake():
    cases = [{"completion": "3", "solution": solution, "correct": ok} for solution in (3, 4, 5) for ok in (True, False)]
    assert grading.table_row("cases", cases).startswith("| cases | 6 | 1 | 2 |")


def test_the_table_gives_medians_spreads_and_the_ratio():
    measurements = {
        "trl": [Measurement([9.0, 12.0], 4 * 10**9, 50), Measurement([30.0], 5 * 10**9, 50)],
        "ours": [Measurement([3.0], 10**9, 50)],
    }
    row = table_row("w", Workload((56, 56), 2), measurements)
    assert row == "| w | 50 + 2 | 12.0 s (9.0 to 30.0) | 5.0 GB | 3.0 s (3.0 to 3.0) | 1.0 GB | 4.0× |"

"""Times whole steps beside TRL's unmodified trainers: `python -m benchmarks.step`."""

import argparse
import importlib.util
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import tables
from benchmarks.measure import Measurement, measure_within_memory
from benchmarks.models import QUARTERS
from benchmarks.processes import describe_machine, in_own_process
from benchmarks.workloads import MAIN, SIDES, VARIANTS, WITHOUT_VLLM, WORKLOADS, Workload, save_model


def compare(workload: Workload, flags: argparse.Namespace) -> tables.Result:
    """The sides take turns, so that a noisy spell on the machine falls on all of them."""
    result: dict[str, list[Measurement | None]] = {side: [] for side in workload.sides if side in flags.sides}
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), workload)
        for _ in range(flags.rounds):
            for side, runs in result.items():
                if None not in runs:
                    runs.append(
                        in_own_process(measure_within_memory, side, model, workload, flags.steps, flags.seconds)
                    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*WORKLOADS, "variants"], default=list(MAIN))
    add("--sides", nargs="+", choices=SIDES, default=SIDES if importlib.util.find_spec("vllm") else WITHOUT_VLLM)
    add("--rounds", type=int, default=2, help="processes for each side and workload")
    add("--steps", type=int, default=4, help="timed steps in each process, after one to warm up")
    add("--seconds", type=float, default=30, help="a process starts no step once its timed steps have taken this long")
    add("--real_size", action="store_true", help="Qwen2-VL-2B's size in bf16, for a GPU")
    add("--prompts", type=int, help="in a step, each in a micro-batch of its own; default: the workload's")
    add("--save", type=Path, help="a JSON file for every measurement, which benchmarks.plot draws")
    flags = parser.parse_args()
    if min(flags.rounds, flags.steps, 1 if flags.prompts is None else flags.prompts) < 1 or flags.seconds <= 0:
        parser.error("--rounds, --steps and --prompts must be at least 1, and --seconds above 0")

    if "trl-vllm" in flags.sides and not importlib.util.find_spec("vllm"):
        parser.error('--sides trl-vllm needs vLLM: pip install -e ".[vllm]"')

    results: dict[str, tables.Result] = {}
    for name in (own for given in flags.workloads for own in (VARIANTS if given == "variants" else [given])):
        workload = replace(WORKLOADS[name], prompts=flags.prompts or WORKLOADS[name].prompts)
        is_resized = flags.real_size and workload.model not in ("smolvlm", "deep", *QUARTERS)
        results[name] = compare(replace(workload, model="2b") if is_resized else workload, flags)
        print(tables.time_table({name: results[name]}).splitlines()[-1], file=sys.stderr)
        if flags.save:
            flags.save.write_text(json.dumps(results, default=asdict, indent=1))
    print(describe_machine())
    for table in (tables.time_table, tables.memory_table, tables.profile_table):
        print(f"\n{table(results)}")


if __name__ == "__main__":
    main()

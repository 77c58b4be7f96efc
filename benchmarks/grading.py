"""The grader's mistakes and speed on labelled completions: `python -m benchmarks.grading FILE.jsonl…`.

Each line of a file has a `completion`, a `solution` and whether the completion is `correct`; and perhaps the
`question` or `problem`, and a list of `options`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from open_r1.data.tables import JsonTable
from open_r1.rewards import accuracy_reward


def table_row(name: str, cases: list[dict[str, Any]]) -> str:
    seconds, paid_wrongly, refused_wrongly = [], 0, 0
    for case in cases:
        began = time.perf_counter()
        columns = {name: [case.get(name)] for name in ("solution", "question", "problem", "options")}
        correct = accuracy_reward([case["completion"]], **columns) == [1]
        seconds.append(time.perf_counter() - began)
        paid_wrongly += correct and not case["correct"]
        refused_wrongly += case["correct"] and not correct
    times = f"{sum(seconds) * 1e3:.0f} ms | {max(seconds) * 1e3:.1f} ms"
    return f"| {name} | {len(cases)} | {paid_wrongly} | {refused_wrongly} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print("| file | completions | wrong but paid | right but refused | all of them | the slowest |")
    print("| --- | --- | --- | --- | --- | --- |")
    for file in parser.parse_args().files:
        print(table_row(file.stem, list(JsonTable(file))))


if __name__ == "__main__":
    main()

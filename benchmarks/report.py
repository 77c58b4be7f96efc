"""The time and size of a report on a long run: `python -m benchmarks.report`."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import markdown
from tests.support.runs import write_run

_WORDS = ["the", "cube", "is", "left", "of", "a", "small", "sphere,", "so", "we", "count", "2", "and", "more."]


def measure(rows: int, words: int, steps: int = 3125) -> list[str]:
    """Each step has 8 groups of 8."""

    def thinking(rng: random.Random) -> str:
        return " ".join(rng.choices(_WORDS, k=words))

    with tempfile.TemporaryDirectory() as folder:
        run = write_run(Path(folder, "run"), steps, rows, groups=8, group_size=8, images=100, text=thinking)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "open_r1", "report", run], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - began
        records, page = ((run / name).stat().st_size / 1e6 for name in ("rollouts/train.jsonl", "report.html"))
    return [f"{steps * 64:,}", f"{rows:,}", f"{records:,.0f} MB", f"{seconds:.0f} s", f"{page:.1f} MB"]


if __name__ == "__main__":
    header = ["rollouts", "rows", "their file", "time", "page"]
    print(markdown([header, measure(25_000, words=400), measure(200, words=400), measure(2_500, words=10)]))

"""Time and memory from a dataset's name to a trainer that is ready: `python -m benchmarks.startup`."""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.rewards import accuracy_reward
from open_r1.trainer import GRPOConfig, GRPOTrainer
from tests.support.checkpoints import save_checkpoint
from tests.support.data import picture

# (kind, rows, image side): more rows, then larger images.
CASES = [("jsonl", 70_000, 64), ("jsonl", 700_000, 64), ("jsonl", 70_000, 512)]
CASES += [("parquet", 70_000, 16), ("parquet", 70_000, 96)]
_DISTINCT_IMAGES = 500
_ROW_GROUP = 100  # as `datasets` writes images


@dataclass(frozen=True)
class StartUp:
    rows: int
    seconds: float
    added_bytes: int


def png(side: int, seed: int) -> bytes:
    picture((side, side), seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_dataset(folder: Path, kind: str, rows: int, image_side: int) -> str:
    images = [png(image_side, seed) for seed in range(min(rows, _DISTINCT_IMAGES))]

    def record(row: int, image: object) -> dict[str, object]:
        return {
            "image": image,
            "problem": f"How many items are in scene {row}?",
            "solution": f"<answer> {row % 11} </answer>",
        }

    path = folder / f"train.{kind}"
    if kind == "jsonl":
        for number, image in enumerate(images):
            (folder / f"{number}.png").write_bytes(image)
        path.write_text("".join(json.dumps(record(row, f"{row % len(images)}.png")) + "\n" for row in range(rows)))
        return str(path)
    text = datasets.Value("string")
    schema = datasets.Features(image=datasets.Image(), problem=text, solution=text).arrow_schema
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, _ROW_GROUP):
            group = [record(r, {"bytes": images[r % len(images)]}) for r in range(start, min(start + _ROW_GROUP, rows))]
            writer.write_table(pa.Table.from_pylist(group, schema))
    return str(path)


def start_up(model: str, dataset: str) -> StartUp:
    """Memory is the peak of the process's own pages. The system drops those of mapped files when it needs to."""
    process, is_ready = psutil.Process(), threading.Event()

    def own_bytes() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not is_ready.wait(0.02):
            samples.append(own_bytes())

    samples = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        cache, datasets.config.HF_DATASETS_CACHE = datasets.config.HF_DATASETS_CACHE, Path(folder)  # a first run
        began = time.perf_counter()
        rows = DataOptions(dataset).examples(Split(), needs_solution=True)
        trainer = GRPOTrainer(model, [accuracy_reward], GRPOConfig(folder, max_prompt_length=1024), rows)
        next(iter(trainer.get_train_dataloader()))
        seconds = time.perf_counter() - began
        is_ready.set()
        datasets.config.HF_DATASETS_CACHE = cache
    return StartUp(len(trainer.train_dataset), seconds, max(samples) - samples[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rows")
    scale = parser.parse_args().scale
    print("| source | rows | images, as files | start-up | for each row | memory added |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    for kind, rows, side in CASES:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            model = save_checkpoint("qwen2_vl", Path(folder, "model"))
            dataset = write_dataset(Path(folder), kind, int(rows * scale), side)
            run = process.submit(start_up, model, dataset).result()
        cells = [kind, f"{run.rows:,}", f"{run.rows * len(png(side, 0)) / 1e9:.2f} GB", f"{run.seconds:.0f} s"]
        cells += [f"{run.seconds / run.rows * 1e3:.2f} ms", f"{run.added_bytes / 1e6:.0f} MB"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

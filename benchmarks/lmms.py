"""Sets `eval --benchmarks` beside lmms-eval alone: its scores of published answers, and its transformers back end.

python -m benchmarks.lmms --mathvista MathVista/results/gpt4/output_gpt4.json --mmmu MMMU/mmmu/example_outputs/qwen_vl
python -m benchmarks.lmms --images FOLDER
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import benchmarks, data, judge
from tests.support.checkpoints import save_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_BLANK = Image.new("RGB", (28, 28))  # scoring needs no image
_MATHVISTA = ("pid", "question", "query", "choices", "unit", "precision", "answer", "question_type", "answer_type")

Published = tuple[str, list[dict[str, Any]], list[str], dict[str, str]]  # a task, its rows, replies and judge's replies


def mathvista(file: Path) -> Published:
    records = list(json.loads(file.read_text(encoding="utf-8")).values())
    rows = [
        {name: record[name] for name in (*_MATHVISTA, "metadata")} | {"decoded_image": _BLANK} for record in records
    ]
    asked = (f"{record['query']}\n\n{record['response'].strip()}\n\nExtracted answer: " for record in records)
    extractions = {prompt: str(record["extraction"]) or "none" for prompt, record in zip(asked, records, strict=True)}
    return "mathvista_testmini_cot", rows, [record["response"] for record in records], extractions


def mmmu(folder: Path) -> Published:
    def options(record: dict[str, Any]) -> str:
        """One row's options mark 30 images, where the dataset has columns for seven."""
        return re.sub(r"<(image \d+)>", r"\1", str(list(record.get("index2ans", {}).values())))

    records = [one for file in sorted(folder.glob("*/output.json")) for one in json.loads(file.read_text("utf-8"))]
    rows = [
        {name: str(record[name]) for name in ("id", "question_type", "answer")}
        | {"question": "<image 1>?", "options": options(record)}
        | {f"image_{number}": _BLANK for number in range(1, 8)}
        for record in records
    ]
    return "mmmu_val", rows, [record["response"] for record in records], {}


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Tasks read their judge's address when they are imported, so each side needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def our_score(task: str, replies: list[str], folder: Path, judge_url: str) -> float:
    from open_r1.cli import main
    from open_r1.evaluation.answering import Answerer, Reply

    flags = [f"--model_name_or_path={save_checkpoint('qwen2_vl', folder / 'model')}", f"--output_dir={folder / 'ours'}"]
    flags += [f"--benchmark_data={folder}", f"--judge_base_url={judge_url}", "--batch_size=100"]
    with (
        mock.patch.object(Answerer, "generate", lambda _, model, rows: [[[0]]] * len(rows)),
        mock.patch.object(
            Answerer, "_replies", lambda _, row, ids: [Reply(replies[row.example.place.row], [0], False)]
        ),
    ):
        assert main(["eval", *flags, "--benchmarks", task]) == 0
    return json.loads((folder / "ours" / task / "results.json").read_text())["score"]


def their_score(task: str, replies: list[str], folder: Path, judge_url: str) -> float:
    os.chdir(folder)  # where `datasets` finds a copy under its Hub name
    os.environ.update(OPENAI_API_URL=judge_url, HF_TOKEN="none", LMMS_EVAL_DATASETS_CACHE=str(folder / "cache"))
    from lmms_eval.api.model import lmms
    from lmms_eval.evaluator import simple_evaluate

    class Replay(lmms):
        is_simple, loglikelihood, generate_until_multi_round = False, None, None

        def generate_until(self, requests: Any) -> list[str]:
            return [replies[request.doc_id] for request in requests]

    results = simple_evaluate(model=Replay(), tasks=[task], bootstrap_iters=0, process_docs_parallel=1)["results"][task]
    return next(value for name, value in results.items() if name != "alias")


def scores(published: Published) -> tuple[float, float]:
    task, rows, replies, extractions = published
    dataset, subset, split, _ = benchmarks.LAYOUTS[task]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch, judge.serving(patch) as server:
        benchmarks.write_dataset(Path(folder, dataset), subset, {split: rows})
        server.reply = lambda prompt: next((said for end, said in extractions.items() if prompt.endswith(end)), "YES")
        arguments = task, replies, Path(folder), server.url
        return in_a_new_process(our_score, *arguments), in_a_new_process(their_score, *arguments)


def our_answers(model: str, folder: Path, dtype: str) -> tuple[list[str], float]:
    import open_r1.cli.evaluate  # noqa: F401 (so that neither side is timed importing torch)
    from open_r1.cli import main

    flags = [f"--model_name_or_path={model}", f"--dtype={dtype}", "--benchmarks", "counting"]
    began = time.perf_counter()
    assert main(["eval", *flags, f"--include_path={folder}", f"--output_dir={folder / dtype}"]) == 0
    seconds = time.perf_counter() - began
    return [
        p["completion"].strip() for p in data.read_jsonl(folder / dtype / "counting" / "predictions.jsonl")
    ], seconds


def their_answers(model: str, folder: Path, dtype: str) -> tuple[list[str], float]:
    import open_r1.cli.evaluate  # noqa: F401 (so that neither side is timed importing torch)

    began = time.perf_counter()
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.models.chat import huggingface
    from lmms_eval.tasks import TaskManager

    # It would load a model without its head, and has no argument for the dtype.
    load = functools.partial(huggingface.AutoModelForImageTextToText.from_pretrained, model, dtype=dtype)
    with mock.patch.object(huggingface.AutoModel, "from_pretrained", lambda name, **given: load()):
        backend = huggingface.Huggingface(model, device="cpu", device_map="cpu")
    process = type(backend.processor).__call__  # it passes `audios`, which transformers refuses

    def without_audio(processor: Any, audios: Any, videos: Any, **inputs: Any) -> Any:
        return process(processor, **inputs)

    type(backend.processor).__call__ = without_audio
    found = simple_evaluate(model=backend, tasks=["counting"], task_manager=TaskManager(include_path=str(folder)))
    answers = [sample["filtered_resps"][0].strip() for sample in found["samples"]["counting"]]
    return answers, time.perf_counter() - began


def with_one_tile(model: str, folder: Path) -> str:
    """Copy SmolVLM with a processor that does not split an image into 13 tiles."""
    AutoModelForImageTextToText.from_pretrained(model).save_pretrained(folder)
    AutoProcessor.from_pretrained(model, do_image_splitting=False).save_pretrained(folder)
    return str(folder)


def answers(model: str, images: list[Path], dtypes: list[str], one_tile: bool) -> Iterator[str]:
    questions = ("How many objects are there?", "Describe the largest object.")
    rows = [
        {"image": Image.open(file), "question": questions[row % 2], "answer": "0"} for row, file in enumerate(images)
    ]
    with tempfile.TemporaryDirectory() as folder:
        benchmarks.write_task(Path(folder), "counting", rows, generation_kwargs={"max_new_tokens": 24})
        model = with_one_tile(model, Path(folder, "model")) if one_tile else model
        for dtype in dtypes:
            sides = (in_a_new_process(side, model, Path(folder), dtype) for side in (our_answers, their_answers))
            (ours, our_seconds), (theirs, their_seconds) = sides
            same = sum(one == other for one, other in zip(ours, theirs, strict=True))
            yield f"| {dtype} | {same} of {len(rows)} | {our_seconds:.0f} s | {their_seconds:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mathvista", type=Path, nargs="*", default=[], help="Files of results/ in its repository.")
    parser.add_argument("--mmmu", type=Path, nargs="*", default=[], help="Folders of example_outputs/ in its own.")
    parser.add_argument("--images", type=Path, help="A folder of pictures to ask about.")
    parser.add_argument("--rows", type=int, default=12, help="How many of them.")
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--one_tile", action="store_true", help="Show SmolVLM each picture whole, and not in tiles.")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    flags = parser.parse_args()
    lines = ["| published answers | rows | ours | lmms-eval's |"] if flags.mathvista or flags.mmmu else []
    for read, path in [*((mathvista, file) for file in flags.mathvista), *((mmmu, folder) for folder in flags.mmmu)]:
        ours, theirs = scores(published := read(path))
        lines.append(f"| {path.name} | {len(published[1]):,} | {ours!r} | {theirs!r} |")
    if flags.images:
        files = sorted(file for file in flags.images.iterdir() if file.suffix in (".png", ".jpg"))[: flags.rows]
        lines += [
            "| dtype | equal answers | ours | its back end |",
            *answers(flags.model, files, flags.dtypes, flags.one_tile),
        ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()

"""Times a real model's sampling with and without drafts: `python -m benchmarks.drafts questions.jsonl`."""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

import torch

from benchmarks.processes import describe_machine
from benchmarks.tables import markdown
from benchmarks.workloads import DEVICE
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model

INSTRUCTION = "\nThink step by step, and check each step."
MODES = ("none", "auto", "lookup")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="a JSONL file with the column `question`, such as GSM8K's")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--shapes", nargs="+", default=["6x1x1", "4x1x2", "2x1x8"], help="each is batches x prompts x completions")
    add("--temperature", type=float, default=1.0)
    add("--max_completion_length", type=int, default=384)
    add("--speculation", nargs="+", choices=MODES[1:], default=MODES[1:])
    flags = parser.parse_args()

    checkpoint = find_checkpoint(flags.model)
    model, encoder = checkpoint.load(dtype="float32" if DEVICE.type == "cpu" else "bfloat16"), checkpoint.encoder()
    prepare_model(model.to(DEVICE), sharing := sharing_config(model.config))
    ends = encoder.end_token_ids(model.generation_config)
    settings = SamplingSettings(
        flags.max_completion_length, ends, encoder.placeholder_ids, temperature=flags.temperature
    )
    questions = [json.loads(line)["question"] + INSTRUCTION for line in flags.questions.read_text().splitlines()]

    rows = [["completions at once", "mean length", "--speculation", "tokens a step", "time", "sooner", "same tokens"]]
    for shape in flags.shapes:
        batches, size, count = map(int, shape.split("x"))
        prompts = [encoder.encode([{"role": "user", "content": text}]) for text in questions[: batches * size]]
        modes = ["none", *flags.speculation]
        samplers = {mode: Sampler(settings, sharing, decoding=Decoding(speculation=mode)) for mode in modes}
        seconds, tokens = dict.fromkeys(modes, 0.0), {mode: list[list[int]]() for mode in modes}
        for start, mode in itertools.product(range(0, len(prompts), size), modes):  # in turns, against a drifting clock
            began = time.perf_counter()
            groups = samplers[mode].sample(model, prompts[start : start + size], count, range(start, start + size))
            seconds[mode] += time.perf_counter() - began
            tokens[mode] += [list(completion) for group in groups for completion in group.completions]
        for mode, sampler in samplers.items():
            counts, same = (
                sampler.decoding.counts,
                sum(a == b for a, b in zip(tokens[mode], tokens["none"], strict=True)),
            )
            cells = [size * count, f"{statistics.mean(map(len, tokens[mode])):.0f}", mode]
            cells += [f"{counts.tokens / counts.completion_steps:.2f}", f"{seconds[mode]:.1f} s"]
            cells += [f"{seconds['none'] / seconds[mode]:.2f}×", f"{same} of {len(tokens[mode])}"]
            rows.append(list(map(str, cells)))
    print(f"{describe_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    with torch.no_grad():
        main()

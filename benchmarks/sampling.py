"""Times sampling alone, on batches with a long tail: `python -m benchmarks.sampling`."""

import argparse
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import describe_machine, in_own_process
from benchmarks.tables import markdown
from benchmarks.workloads import DEVICE, QUESTION, WORKLOADS, Workload, save_model, weights_dtype
from open_r1.runs.saved_model import files_for_vllm, find_checkpoint
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.vllm.colocated import ColocatedVLLM, EngineSettings
from open_r1.sampling.vllm.requests import VLLMSampler
from open_r1.sharing.config import sharing_config
from open_r1.sharing.scoring import prepare_model
from open_r1.utils.processes import ONE_PROCESS
from tests.support.data import chat, picture

_TAIL = WORKLOADS["tail"]
BATCHES = {
    "tail": _TAIL,
    "even": replace(_TAIL, completion_tokens=100, mean_length=None, long_image_size=None),
    "tail-16": replace(_TAIL, prompts=2),
    "one-long": Workload((56, 56), 16_384, group_size=1, prompts=64),  # the other 63 have `SHORT` tokens
    # One of eight GPUs' share of EasyR1's batch for Geometry3K. The image and the mean length are guesses.
    "easyr1": Workload((504, 392), 2048, group_size=5, prompts=64, mean_length=400),
}
SIDES = ("auto", "eager", "vllm")
SHORT = 32


@dataclass(frozen=True)
class OneLongCompletion(SamplingSettings):
    long_prompt: Any = None

    def room_after(self, prompt: Sized) -> int:
        return self.max_new_tokens if prompt is self.long_prompt else SHORT


def measure(side: str, folder: str, name: str, workload: Workload, rounds: int) -> list[tuple[float, int]]:
    """The seconds and the tokens of each round, from the encoded prompts to the last token. A small batch warms up."""
    checkpoint, dtype = find_checkpoint(folder), weights_dtype(workload)
    model, encoder = checkpoint.load(dtype=dtype), checkpoint.encoder()
    ends, sizes = encoder.end_token_ids(model.generation_config), workload.image_sizes()
    least = 0 if workload.mean_length else workload.completion_tokens
    settings = SamplingSettings(workload.completion_tokens, ends, encoder.placeholder_ids, min_new_tokens=least)
    batches = [
        [encoder.encode(chat(QUESTION, 1), [picture(size, number * len(sizes) + i)]) for i, size in enumerate(sizes)]
        for number in range(rounds + 1)  # other images each time, which no cache can know
    ]
    if side == "vllm":
        context = max(map(len, batches[0])) + workload.completion_tokens
        sequences = workload.prompts * workload.group_size
        # Its CPU build fails on a seeded request whose prefill it has split.
        options = {"max_num_batched_tokens": 32_768} if DEVICE.type == "cpu" else {}
        engine_settings = EngineSettings(
            getattr(torch, dtype), context, 1, sequences, memory_share=0.8, options=options
        )
        engine = ColocatedVLLM(
            model.config, encoder.processor, engine_settings, DEVICE, ONE_PROCESS, files_for_vllm(folder)
        )
        sampler: Sampler | VLLMSampler = VLLMSampler(settings, engine)
    else:
        prepare_model(model.to(DEVICE), sharing := sharing_config(model.config))
        sampler = Sampler(settings, sharing, decoding=Decoding(side))
    replace(sampler, settings=settings.within(40)).sample(model, batches.pop()[:1], 2)

    outcomes = []
    for number, prompts in enumerate(batches):
        if name == "one-long":
            sampler = replace(sampler, settings=OneLongCompletion(**vars(settings), long_prompt=prompts[0]))
        began = time.perf_counter()
        groups = sampler.sample(
            model, prompts, workload.group_size, [number * len(sizes) + i for i in range(len(sizes))]
        )
        outcomes.append((time.perf_counter() - began, sum(len(one) for group in groups for one in group.completions)))
    if isinstance(sampler, Sampler) and sampler.decoding.mode != side:
        raise RuntimeError("Recorded decoding failed, so this is not the path that was to be measured.")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=BATCHES, default=["tail", "even"])
    add("--sides", nargs="+", choices=SIDES, help="--decoding's values, and vLLM. Default: auto, and vLLM if installed")
    add("--model", choices=["small", "2b", "3b", "7b"], default="small", help="the real sizes are in bf16, for a GPU")
    add("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")

    rows = [["workload", "sampler", "mean length", "time", "tokens a second", "completions a second"]]
    for name in flags.workloads:
        workload = replace(BATCHES[name], model=flags.model)
        completions = workload.prompts * workload.group_size
        with tempfile.TemporaryDirectory() as folder:
            in_own_process(save_model, Path(folder), workload)  # which leaves a GPU free for the sides
            for side in flags.sides or ["auto", *(["vllm"] if importlib.util.find_spec("vllm") else [])]:
                seconds, tokens = zip(*in_own_process(measure, side, folder, name, workload, flags.rounds), strict=True)
                rates = [count / taken for count, taken in zip(tokens, seconds, strict=True)]
                spread = f" ({min(rates):,.0f} to {max(rates):,.0f})" if len(rates) > 1 else ""
                cells = [f"{statistics.mean(tokens) / completions:.0f}", f"{statistics.median(seconds):.1f} s"]
                cells += [f"{statistics.median(rates):,.0f}{spread}", f"{completions / statistics.median(seconds):.1f}"]
                rows.append([name, side, *cells])
                print(markdown(rows).splitlines()[-1], file=sys.stderr)
    print(f"{describe_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()

"""Each process's memory on a long prompt, with and without `--ulysses_size`: `python -m benchmarks.ulysses`."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from benchmarks.measure import DEVICE, held_bytes, varied_reward
from benchmarks.processes import describe_machine, launch
from benchmarks.tables import markdown
from benchmarks.workloads import Workload, save_model, video_row, weights_dtype
from open_r1.runs.meter import peak_bytes
from open_r1.trainer import GRPOConfig, GRPOTrainer
from tests.support.data import chat

PROCESSES = 2
_FRAME, _TOKENS_IN_A_PAIR = (448, 308), 176
# glibc then gives every freed tensor back, so that the resident size is what is allocated, as a GPU reports it.
_NO_FREED_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": "65536"}


class Activations(TrainerCallback):
    """The peak of sampling, the reference's pass and training, above what a process holds between two steps."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for weight in self._trainer.model.parameters():  # or they would count on the side that has two backward passes
            weight.grad = torch.zeros_like(weight)
        self._held = held_bytes(self._trainer)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bytes = peak_bytes(args.device) - self._held


def _frames(tokens: int) -> int:
    return 2 * max(tokens // _TOKENS_IN_A_PAIR, 1)


def _row(folder: Path, kind: str, tokens: int, seed: int) -> dict[str, Any]:
    if kind == "video":
        return video_row(folder, _FRAME, _frames(tokens), seed)
    return {"prompt": chat("abcd"[seed] * tokens, 0)}


def one_rank(folder: Path, kind: str, tokens: int, size: int, checkpointing: bool, dtype: str) -> None:
    """A short step to warm up, then one in which every process has a long prompt of its own."""
    args = GRPOConfig(
        str(folder / "run"),
        ulysses_size=size,
        gradient_checkpointing=checkpointing,
        max_frames=_frames(tokens),
        max_completion_length=16,
        generation_kwargs={"min_new_tokens": 16},
        model_init_kwargs={"dtype": dtype},
        offload_ref_model=False,
        bf16=False,
        max_steps=2,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    with tempfile.TemporaryDirectory() as clips:
        lengths = [1] * PROCESSES + [tokens] * PROCESSES
        rows = [_row(Path(clips), kind, length, seed) for seed, length in enumerate(lengths)]
        trainer = GRPOTrainer(str(folder / "model"), varied_reward, args, Dataset.from_list(rows))
        trainer.add_callback(activations := Activations(trainer))
        trainer.train()
    warm_up, log = trainer.state.log_history[:2]
    for_a_completion = (log["num_tokens"] - warm_up["num_tokens"]) / PROCESSES / args.num_generations
    result = {
        "bytes": activations.bytes,
        "seconds": log["seconds/step"],
        "grad_norm": log["grad_norm"],
        "tokens": round(for_a_completion - log["completions/mean_length"]),
    }
    (folder / f"rank{args.process_index}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


def measure(folder: Path, *arguments: object) -> list[dict[str, float]]:
    launch(
        PROCESSES, ["-m", "benchmarks.ulysses", "--as_rank", json.dumps([str(folder), *arguments])], **_NO_FREED_BLOCKS
    )
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(PROCESSES)]


def compare(folder: Path, kind: str, tokens: int, checkpointing: bool, dtype: str) -> list[str]:
    whole, split = (measure(folder, kind, tokens, size, checkpointing, dtype) for size in (1, PROCESSES))
    return [
        f"{kind}, {whole[0]['tokens']:,} tokens" + ", gradient checkpointing" * checkpointing,
        *(", ".join(f"{rank['bytes'] / 1e9:.2f}" for rank in own) + " GB" for own in (whole, split)),
        ", ".join(f"{own['bytes'] / unsplit['bytes']:.2f}" for own, unsplit in zip(split, whole, strict=True)),
        f"{whole[0]['seconds']:.0f} s, {split[0]['seconds']:.0f} s",
        f"{abs(split[0]['grad_norm'] / whole[0]['grad_norm'] - 1):.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", choices=["video", "text"], default=["video", "text"])
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--gradient_checkpointing", action="store_true")
    parser.add_argument("--real_size", action="store_true", help="Qwen2-VL-2B's size in bf16, for two GPUs")
    parser.add_argument("--as_rank", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        return one_rank(Path(flags.as_rank[0]), *flags.as_rank[1:])
    if DEVICE.type == "cuda" and torch.cuda.device_count() < PROCESSES:
        parser.error(f"this needs {PROCESSES} GPUs, or none")
    workload = replace(Workload(_FRAME, 16), model="2b" if flags.real_size else "small")
    rows = [["prompt", "each rank, unsplit", "split", "share", "step, unsplit and split", "gap in the gradient's norm"]]
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"), workload)
        given = flags.tokens, flags.gradient_checkpointing, weights_dtype(workload)
        rows += [compare(Path(folder), kind, *given) for kind in flags.prompts]
    print(f"{describe_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()

"""Checks and times the shared path on a GPU, on a random model of Qwen2-VL-2B's size: `bash run_scripts/gpu.sh`.

It needs no network, and only torch and transformers. It ends with status 1 if a check fails.
"""

import argparse
import copy
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from benchmarks.models import qwen2_vl
from benchmarks.processes import describe_machine
from open_r1.modeling.prompt import Group, Prompt
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.attention import sdpa_segments
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.packing import plan_row
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS, unshared_passes
from open_r1.sharing.path import SharedPath, prepare_model, shared_path
from open_r1.sharing.prefill import prefill
from open_r1.sharing.scoring import score

TOKEN_IDS = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4}
TEXT_TOKENS = 46
GROUP_SIZE = 8
# As in benchmarks/workloads.py: the image's tokens across and down, and each completion's.
WORKLOADS = {"clevr": (17, 11, 64), "large": (28, 18, 64), "geoqa": (9, 6, 224), "long": (50, 41, 32)}


@dataclass(frozen=True)
class Side:
    is_shared: bool
    attention: str

    def __str__(self) -> str:
        return f"{'shared' if self.is_shared else 'unshared'}, {self.attention}"

    def prepare(self, weights: PreTrainedModel, dtype: torch.dtype) -> tuple[PreTrainedModel, SharedPath | None]:
        gc.collect()  # a prepared model refers to itself, so earlier ones are still there
        with torch.device(weights.device):
            model = AutoModelForImageTextToText.from_config(
                copy.deepcopy(weights.config), dtype=dtype, attn_implementation=self.attention
            )
        model.load_state_dict(weights.state_dict())
        path = shared_path(model.config, self.attention) if self.is_shared else None
        prepare_model(model, path)
        return model.train(), path


def random_prompt(across: int, down: int) -> Prompt:
    text = torch.randint(10, 1000, (TEXT_TOKENS - 2,))
    token_ids = torch.cat([text[:8], torch.tensor([3, *[1] * (across * down), 4]), text[8:]])
    image = {
        "pixel_values": torch.randn(4 * across * down, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, 2 * down, 2 * across]]),
    }
    return Prompt(token_ids, {"mm_token_type_ids": (token_ids == 1).long()}, image)


# Checks


def check_fused_kernels(config: PreTrainedConfig, device: torch.device) -> Iterator[tuple[bool, str]]:
    """A trunk and two branches with grouped heads must each take one fused call."""
    text, plan = config.text_config, plan_row([(200, [64, 31])])[0].to(device)
    heads, size = text.num_attention_heads, text.hidden_size // text.num_attention_heads
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [
            torch.randn(1, count, sum(plan.query_lengths), size, dtype=dtype, device=device, requires_grad=True)
            for count in (heads, text.num_key_value_heads, text.num_key_value_heads)
        ]
        names = [node.name() for node in _graph(sdpa_segments(plan, *inputs, None, 0.0).grad_fn)]
        fused = [name for name in names if "FlashAttention" in name or "EfficientAttention" in name]
        yield len(fused) == 3, f"SDPA in {dtype} is fused for {len(fused)} of 3 segments: {', '.join(sorted({*fused}))}"


def check_exactness(weights: PreTrainedModel, sides: list[Side]) -> Iterator[tuple[bool, str]]:
    """Against the unshared path in fp32. In bf16, sharing may be at most twice as far from it as not sharing is."""
    groups = [
        Group(random_prompt(*grid), [torch.randint(10, 1000, (length,)).tolist() for length in lengths])
        for grid, lengths in (((9, 6), (24, 1, 9)), ((4, 7), (5, 16)))
    ]

    def outcome(side: Side, dtype: torch.dtype) -> list[Tensor]:
        model, path = side.prepare(weights, dtype)
        first = groups[0].prompt  # is prefilled, and the other is packed
        prefilled = {first: prefill(model, [first], path)[0].layers} if path else None
        log_probs = score(model, groups, path, HeadSettings(), prefilled=prefilled).log_probs
        (log_probs.sum(dim=1) * torch.tensor([1.0, -2.0, 0.5, -1.0, 1.5], device=weights.device)).sum().backward()
        gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])
        return [log_probs.detach().cpu(), gradient]

    def errors(side: Side, dtype: torch.dtype) -> list[float]:
        return [(_norm(own - true) / _norm(true)) for own, true in zip(outcome(side, dtype), exact, strict=True)]

    exact = outcome(Side(False, "sdpa"), torch.float32)
    in_bf16 = [2 * error for error in errors(Side(False, "sdpa"), torch.bfloat16)]
    cases = [(Side(True, "sdpa"), torch.float32, [1e-4, 1e-3])]
    for side, dtype, limits in cases + [(side, torch.bfloat16, in_bf16) for side in sides if side.is_shared]:
        for what, error, limit in zip(("log-probs", "gradients"), errors(side, dtype), limits, strict=True):
            yield error <= limit, f"{side} in {dtype}: {what} are off by {error:.1e}, and may be by {limit:.1e}"


def check_decoding(weights: PreTrainedModel) -> Iterator[tuple[bool, str]]:
    """The cache against a whole pass over what was sampled from it, with completions that end early."""
    model, path = Side(True, "sdpa").prepare(weights, torch.float32)
    end_tokens = tuple(range(10, model.config.text_config.vocab_size // 16))
    sampler = Sampler(SamplingSettings(24, end_tokens, (1, 2)), path, with_entropies=True)
    groups = sampler.sample(model, [random_prompt(9, 6), random_prompt(4, 7)], 4)
    with torch.no_grad():
        expected = score(model, groups, path, HeadSettings()).entropies.cpu()
    sampled = [torch.tensor(own) for group in groups for own in group.entropies or ()]
    gap = max((own - whole[: len(own)]).abs().max().item() for own, whole in zip(sampled, expected, strict=True))
    yield gap < 1e-4, f"entropies from the cache are within {gap:.1e} of those from a whole pass"


def _graph(node: Any) -> set[Any]:
    return {node}.union(*(_graph(earlier) for earlier, _ in node.next_functions if earlier is not None))


def _norm(values: Tensor) -> float:
    """In parts, since a sum of billions of terms loses its precision."""
    return sum(part.double().square().sum().item() for part in values.flatten().split(2**24)) ** 0.5


# Timing


def time_steps(weights: PreTrainedModel, side: Side, workload: tuple[int, int, int], steps: int) -> str:
    """Sampling, the reference, the training pass and AdamW, for one group, without a trainer around them."""
    (model, path), (reference, _) = (side.prepare(weights, torch.bfloat16) for _ in range(2))
    optimizer, is_gpu = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), weights.device.type == "cuda"
    sampler = Sampler(SamplingSettings(workload[2], (0,), (1, 2), min_new_tokens=workload[2]), path)
    fixed, ends = _allocated(is_gpu) + 3 * sum(parameter.nbytes for parameter in model.parameters()), []
    for _ in range(steps + 1):
        prompt = random_prompt(*workload[:2])
        prefills = {prompt: prefill(model, [prompt], path)[0]} if path else {}
        groups = sampler.sample(model, [prompt], GROUP_SIZE, prefills=prefills)
        for piece in [groups] if path else [own.groups for own in unshared_passes(groups, MAX_TOKENS_PER_PASS)]:
            with torch.no_grad():
                theirs = score(reference, piece, path, HeadSettings(entropies=False)).log_probs
            layers = {prompt: prefills.pop(prompt).layers} if path else None
            ours = score(model, piece, path, HeadSettings(), prefilled=layers).log_probs
            (0.04 * (theirs - ours).exp() - ours * torch.randn_like(ours[:, :1])).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_gpu:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = [end - start for start, end in itertools.pairwise(ends)]
    memory = f", {(torch.cuda.max_memory_allocated() - fixed) / 1e9:.1f} GB" if is_gpu else ""
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}){memory}"


def _allocated(is_gpu: bool) -> int:
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated() if is_gpu else 0


def run(config: PreTrainedConfig, device: torch.device, workloads: dict[str, tuple[int, int, int]], steps: int) -> bool:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the patch embedding would not be fp32
    with device:
        weights = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    has_flash = device.type == "cuda" and is_flash_attn_2_available()
    sides = [Side(shared, kind) for kind in ("sdpa", "flash_attention_2")[: 1 + has_flash] for shared in (False, True)]
    print(f"{describe_machine()}\n" + ("" if has_flash else "flash-attn cannot run here, and is left out.\n"))
    has_passed = True
    checks = check_fused_kernels(config, device), check_exactness(weights, sides), check_decoding(weights)
    for passed, finding in itertools.chain(*checks):
        print("ok    " if passed else "FAILED", finding, flush=True)
        has_passed &= passed

    print("\nA step's time, and its peak memory above weights, reference, gradients and optimizer state:\n")
    print(f"| workload | {' | '.join(map(str, sides))} |\n{'| --- ' * (len(sides) + 1)}|")
    for name, workload in workloads.items():
        cells = []
        for side in sides:
            try:
                cells.append(time_steps(weights, side, workload, steps))
            except torch.OutOfMemoryError:
                cells.append("out of memory")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available():
        parser.error("no GPU is visible. On a CPU, use python -m benchmarks.step")
    workloads = {name: WORKLOADS[name] for name in flags.workloads}
    sys.exit(0 if run(qwen2_vl(1, **TOKEN_IDS), torch.device("cuda"), workloads, flags.steps) else 1)


if __name__ == "__main__":
    main()

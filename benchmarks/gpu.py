"""Checks and times the shared path on a GPU, on a random model of Qwen2-VL-2B's size: `bash run_scripts/gpu.sh`.

It needs no network, and only torch and transformers. It ends with status 1 if a check fails.
"""

import argparse
import itertools
import statistics
import sys
import time

import torch
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from benchmarks.gpu_checks import check_decoding, check_exactness, check_fused_kernels, check_one_attention_call
from benchmarks.gpu_models import TOKEN_IDS, Side, random_prompt
from benchmarks.models import qwen2_vl
from benchmarks.processes import describe_machine
from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import MAX_TOKENS_PER_PASS, unshared_passes
from open_r1.sharing.prefill import prefill
from open_r1.sharing.scoring import score
from open_r1.utils.errors import UsageError

GROUP_SIZE = 8
# As in benchmarks/workloads.py: the image's tokens across and down, and each completion's.
WORKLOADS = {"clevr": (17, 11, 64), "large": (28, 18, 64), "geoqa": (9, 6, 224), "long": (50, 41, 32)}


def time_steps(weights: PreTrainedModel, side: Side, workload: tuple[int, int, int], steps: int) -> str:
    """Sampling, the reference, the training pass and AdamW, for one group, without a trainer around them."""
    (model, path), (reference, _) = (side.prepare(weights, torch.bfloat16) for _ in range(2))
    optimizer, is_gpu = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), weights.device.type == "cuda"
    settings = SamplingSettings(workload[2], (0,), (1, 2), min_new_tokens=workload[2])
    sampler = Sampler(settings, path, decoding=Decoding(side.decoding))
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


def run(
    config: PreTrainedConfig,
    device: torch.device,
    workloads: dict[str, tuple[int, int, int]],
    steps: int,
    with_checks: bool = True,
) -> bool:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # or the unshared path's patch embedding would not be fp32
    with device:
        weights = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    has_flash = device.type == "cuda" and is_flash_attn_2_available()
    sides = [Side(shared, kind) for kind in ("sdpa", "flash_attention_2")[: 1 + has_flash] for shared in (False, True)]
    print(f"{describe_machine()}\n" + ("" if has_flash else "flash-attn cannot run here, and is left out.\n"))
    has_passed = True
    checks = [check_fused_kernels(config, device), check_one_attention_call(weights)]
    checks += [check_exactness(weights, sides), check_decoding(weights)]
    for passed, finding in itertools.chain(*checks) if with_checks else ():
        print("ok    " if passed else "FAILED", finding, flush=True)
        has_passed &= passed
    if workloads:
        _print_times(weights, [sides[0], Side(True, "sdpa", "eager"), *sides[1:]], workloads, steps)
    return has_passed


def _print_times(
    weights: PreTrainedModel, sides: list[Side], workloads: dict[str, tuple[int, int, int]], steps: int
) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--skip_checks", action="store_true")
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        refuse_unusable_gpu()
    except UsageError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("no GPU is visible. On a CPU, use python -m benchmarks.step")
    workloads = {name: WORKLOADS[name] for name in flags.workloads}
    if flags.skip_checks and not workloads:  # only to see that there is a GPU
        return
    config = qwen2_vl(1, **TOKEN_IDS)
    sys.exit(0 if run(config, torch.device("cuda"), workloads, flags.steps, not flags.skip_checks) else 1)


if __name__ == "__main__":
    main()

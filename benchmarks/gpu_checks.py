"""The checks of `benchmarks.gpu`. Each yields its findings, with whether they pass."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.gpu_models import Side, random_prompt
from open_r1.modeling.prompt import Group
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.recording import refusing_waits
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.attention import sdpa_segments
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.packing import plan_sequence
from open_r1.sharing.prefill import prefill
from open_r1.sharing.scoring import score
from open_r1.utils.errors import first_line

_LOG_PROBS = "log-probs"
LONGEST_COMPLETION = 640  # more than two of a GPU's pages


def check_fused_kernels(config: PreTrainedConfig, device: torch.device) -> Iterator[tuple[bool, str]]:
    """A trunk and two branches with grouped heads must each take one fused call."""
    text, plan = config.text_config, plan_sequence([(200, [64, 31])])[0].to(device)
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
    """Against the unshared path in fp32, for the log-probs and for each weight's gradient by itself.

    In bf16, sharing may be at most twice as far from it as not sharing is, or within a few hundredths.
    """
    groups = [
        Group(random_prompt(*grid), [torch.randint(10, 1000, (length,)).tolist() for length in lengths])
        for grid, lengths in (((9, 6), (24, 1, 9)), ((4, 7), (5, 16)))
    ]

    def outcome(side: Side, dtype: torch.dtype) -> dict[str, Tensor]:
        model, path = side.prepare(weights, dtype)
        first = groups[0].prompt  # is prefilled, and the other is packed
        prefilled = {first: prefill(model, [first], path)[0].layers} if path else None
        log_probs = score(model, groups, path, HeadSettings(), prefilled=prefilled).log_probs
        (log_probs.sum(dim=1) * torch.tensor([1.0, -2.0, 0.5, -1.0, 1.5], device=weights.device)).sum().backward()
        return {_LOG_PROBS: log_probs.detach().cpu()} | {name: own.grad.cpu() for name, own in model.named_parameters()}

    def errors(side: Side, dtype: torch.dtype) -> dict[str, float]:
        return {name: _norm(own - exact[name]) / sizes[name] for name, own in outcome(side, dtype).items()}

    exact = outcome(Side(False, "sdpa"), torch.float32)
    sizes = {name: _norm(true) for name, true in exact.items()}
    # A gradient that is truly zero holds only rounding, and is measured against the others.
    least = 1e-3 * statistics.median(sizes.values())
    sizes = {name: max(size, least) for name, size in sizes.items()}
    unshared = errors(Side(False, "sdpa"), torch.bfloat16)
    in_bf16 = {name: max(2 * error, 0.05) for name, error in unshared.items()} | {_LOG_PROBS: 2 * unshared[_LOG_PROBS]}
    cases = [(Side(True, "sdpa"), torch.float32, dict.fromkeys(exact, 1e-3) | {_LOG_PROBS: 1e-4})]
    for side, dtype, limits in cases + [(side, torch.bfloat16, in_bf16) for side in sides if side.is_shared]:
        found = errors(side, dtype)
        worst = max(found.keys() - {_LOG_PROBS}, key=lambda name: _nan_as_worst(found[name] / limits[name]))
        for name, what in ((_LOG_PROBS, "log-probs are"), (worst, f"the worst gradient, of {worst}, is")):
            error, limit = found[name], limits[name]
            yield error <= limit, f"{side} in {dtype}: {what} off by {error:.1e}, and may be by {limit:.1e}"


def check_one_attention_call(weights: PreTrainedModel) -> Iterator[tuple[bool, str]]:
    """On a GPU, every layer and block must take torch's variable-length kernel, and a pass must not wait."""
    if weights.device.type != "cuda":
        return
    if torch.cuda.get_device_capability() < (8, 0):
        yield True, "this card is older than Ampere, so each segment takes an SDPA call"
        return
    model, path = Side(True, "sdpa").prepare(weights, torch.bfloat16)
    groups = [Group(random_prompt(*grid), [[10, 11, 12], [13]]) for grid in ((9, 6), (4, 7))]
    nodes = _graph(score(model, groups, path, HeadSettings()).log_probs.grad_fn)
    calls = sum("varlen" in node.name() for node in nodes)
    layers = model.config.text_config.num_hidden_layers + model.config.vision_config.depth
    yield calls == layers, f"a pass makes {calls} variable-length attention calls in its {layers} layers and blocks"
    try:
        with refusing_waits():
            score(model, groups, path, HeadSettings()).log_probs.sum().backward()
    except RuntimeError as error:
        yield False, f"a pass waits for the GPU: {first_line(error)}"
    else:
        yield True, "a pass and its backward pass never wait for the GPU"


def check_decoding(weights: PreTrainedModel) -> Iterator[tuple[bool, str]]:
    """The sampler's log-probs of its own tokens against a whole pass in fp32.

    Completions are long and uneven, and more than the slots, so that slots and pages are used again. In bf16, the gap
    may be a few times that of a whole pass in bf16.
    """
    vocabulary, longest = weights.config.text_config.vocab_size, LONGEST_COMPLETION
    ends = range(10, 10 + 3 * vocabulary // longest)  # random weights draw them about once in a third of that length
    settings, prompts = SamplingSettings(longest, tuple(ends), (1, 2)), [random_prompt(9, 6), random_prompt(4, 7)]
    exact, path = Side(True, "sdpa").prepare(weights, torch.float32)

    @torch.no_grad()
    def whole_pass(model: PreTrainedModel, groups: list[Group]) -> Tensor:
        padded = score(model, groups, path, HeadSettings(entropies=False)).log_probs.cpu()
        completions = (completion for group in groups for completion in group.completions)
        return torch.cat([row[: len(completion)] for row, completion in zip(padded, completions, strict=True)])

    for mode, in_bf16 in (("eager", False), ("graph", False), ("graph", True)):
        name, sampler = (
            f"{mode} decoding in {'bf16' if in_bf16 else 'fp32'}",
            Sampler(settings, path, decoding=Decoding(mode, max_running=32)),
        )
        with torch.autocast(weights.device.type, torch.bfloat16, enabled=in_bf16):
            groups = sampler.sample(exact, prompts, 24, seeds=[0, 1])
        lengths = sorted(len(completion) for group in groups for completion in group.completions)
        expected = whole_pass(exact, groups)
        gaps = (torch.tensor([x for group in groups for own in group.log_probs or () for x in own]) - expected).abs()
        limits = [1e-4, 1e-3]
        if in_bf16:
            rounded, _ = Side(True, "sdpa").prepare(weights, torch.bfloat16)
            rounding = (whole_pass(rounded, groups) - expected).abs()
            limits = [2 * rounding.mean().item(), 3 * rounding.max().item()]
        if sampler.decoding.mode != mode:
            yield False, f"{name} fell back to eager steps"
        elif not lengths[len(lengths) // 2] < longest // 2 < lengths[-1]:
            yield False, f"{name}: completions of {lengths[0]} to {lengths[-1]} tokens are not uneven enough"
        else:
            found = f"{gaps.mean():.1e} on average and {gaps.max():.1e} at most"
            allowed = f"{limits[0]:.1e} and {limits[1]:.1e}"
            yield (
                bool(gaps.mean() <= limits[0] and gaps.max() <= limits[1]),
                f"{name}: {len(gaps):,} log-probs are off by {found}, and may be by {allowed}",
            )


def _graph(root: Any) -> set[Any]:
    nodes, unvisited = {root}, [root]
    while unvisited:
        earlier = {node for node, _ in unvisited.pop().next_functions if node is not None} - nodes
        nodes |= earlier
        unvisited += earlier
    return nodes


def _nan_as_worst(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _norm(values: Tensor) -> float:
    """In parts, since a sum of billions of terms loses its precision."""
    return sum(part.double().square().sum().item() for part in values.flatten().split(2**24)) ** 0.5

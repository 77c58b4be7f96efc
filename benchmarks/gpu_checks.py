"""The checks of `benchmarks.gpu`. Each yields its findings, with whether they pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks.gpu_models import Side, random_prompt
from open_r1.errors import first_line
from open_r1.modeling.prompt import Group
from open_r1.rollout.decoding import Decoding
from open_r1.rollout.recording import refusing_waits
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.sharing.attention import sdpa_segments
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.packing import plan_row
from open_r1.sharing.prefill import prefill
from open_r1.sharing.scoring import score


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
    """Eager and recorded steps against a whole pass over what they sampled, with completions that end early."""
    model, path = Side(True, "sdpa").prepare(weights, torch.float32)
    settings = SamplingSettings(40, tuple(range(10, model.config.text_config.vocab_size // 8)), (1, 2))
    prompts = [random_prompt(9, 6), random_prompt(4, 7)]
    for mode, in_bf16 in (("eager", False), ("graph", False), ("graph", True)):
        sampler = Sampler(settings, path, with_entropies=True, decoding=Decoding(mode))
        with torch.autocast(weights.device.type, torch.bfloat16, enabled=in_bf16):
            groups = sampler.sample(model, prompts, 16, seeds=[0, 1])
        with torch.no_grad():
            expected = score(model, groups, path, HeadSettings()).entropies.cpu()
        sampled = [torch.tensor(own) for group in groups for own in group.entropies or ()]
        gap = max((own - whole[: len(own)]).abs().max().item() for own, whole in zip(sampled, expected, strict=True))
        name = f"{mode} decoding in {'bf16' if in_bf16 else 'fp32'}"
        if sampler.decoding.mode != mode:
            yield False, f"{name} fell back to eager steps"
        else:
            yield gap < (0.01 if in_bf16 else 1e-4), f"{name}: entropies are within {gap:.1e} of a whole pass's"


def _graph(root: Any) -> set[Any]:
    nodes, unvisited = {root}, [root]
    while unvisited:
        earlier = {node for node, _ in unvisited.pop().next_functions if node is not None} - nodes
        nodes |= earlier
        unvisited += earlier
    return nodes


def _norm(values: Tensor) -> float:
    """In parts, since a sum of billions of terms loses its precision."""
    return sum(part.double().square().sum().item() for part in values.flatten().split(2**24)) ** 0.5

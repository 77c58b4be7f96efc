"""Forms of the decoder's layers that launch fewer kernels: decoding gives them a few tokens, thousands of times.

Experts get a form that any GPU can record. torch's `grouped_mm` has a kernel only for bf16 on Hopper and on Blackwell's
data-centre cards. Elsewhere it loops over the experts on the host, which a CUDA graph cannot do.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from open_r1.utils.patching import replaced

_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_multimodal_rotary_pos_emb")
_MAX_ROTATED_BY_MATRIX = 128  # of a head. Reading a larger one's matrix takes longer than the kernels that it saves
_RANK_MULTIPLE = 8  # without which cuBLAS takes a slower kernel
_MIN_PACKED_WEIGHTS = 2**16  # below this, a call of oneDNN takes longer than the product
_EVERY_EXPERT = "open_r1_every_expert"
_WITH_A_GROUPED_KERNEL = (9, 10)  # major compute capabilities


class NormByLength(nn.Module):
    """RMSNorm from each row's length. A CPU has no fused kernel for it, and this takes half as long as its parts."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, epsilon
        self._weight, self._floor = weight * len(weight) ** 0.5, weight.new_tensor((epsilon * len(weight)) ** 0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden / torch.hypot(torch.linalg.vector_norm(hidden, dim=-1, keepdim=True), self._floor) * self._weight


class NormInFp32(nn.Module):
    """RMSNorm with a weight that 16 bits would round, in three calls."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self._weight, self._epsilon = weight, epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.rms_norm(hidden.float(), self._weight.shape, self._weight, self._epsilon).to(hidden.dtype)


class FusedLinear(nn.Module):
    """Linear layers with one input, as one matrix product. Its outputs stand side by side."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype) -> None:
        super().__init__()
        self.sizes = [len(weight) for weight in weights]
        weight = torch.cat([part.to(dtype) for part in weights]) if len(weights) > 1 else weights[0].to(dtype)
        is_large = weight.is_cpu and dtype == torch.float32 and weight.numel() >= _MIN_PACKED_WEIGHTS
        if is_large and torch.backends.mkldnn.is_available():  # for few rows, twice as fast as the weight as it lies
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        else:
            self._weight = weight.T.contiguous() if weight.is_cpu else weight.T
        self._bias = None
        if any(bias is not None for bias in biases):
            filled = [weight.new_zeros(n) if bias is None else bias for n, bias in zip(self.sizes, biases, strict=True)]
            self._bias = torch.cat(filled).to(dtype)
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def forward(self, hidden: Tensor) -> Tensor:
        rows = self._inputs(hidden.flatten(0, -2))
        if self._weight.is_mkldnn:
            output = torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")
        else:
            output = torch.mm(rows, self._weight) if self._bias is None else torch.addmm(self._bias, rows, self._weight)
        return output.view(*hidden.shape[:-1], -1)

    def add_to(self, residual: Tensor, rows: Tensor) -> None:
        """Add the output to `residual`, within the product where it can."""
        if self._weight.is_mkldnn or self._bias is not None:
            residual += self(rows)
        else:
            residual.addmm_(self._inputs(rows), self._weight)

    def _inputs(self, rows: Tensor) -> Tensor:
        return rows.to(self._weight.dtype)

    def output_of(self, layer: int, hidden: Tensor) -> Tensor:
        """One layer's columns. The first of the layers to ask computes them all."""
        if hidden is not self._input or layer not in self._unread:
            self._input, self._unread = hidden, dict(enumerate(self(hidden).split(self.sizes, dim=-1)))
        return self._unread.pop(layer)


class LowRank(NamedTuple):
    """An adapter, which adds `up @ down` to a weight."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)


class AdaptedLinear(FusedLinear):
    """A `FusedLinear` whose adapters stay apart, since adding one to a 16-bit weight would round most of it away.

    The adapters' `down` projections are further inputs, and their `up` further columns of the weight:
    W x + B (A x) = [W B] [x; A x]. So both parts are summed in fp32, inside one product.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        adapters: Sequence[LowRank],
        dtype: torch.dtype,
    ) -> None:
        downs, ups = torch.cat([one.down for one in adapters]), torch.block_diag(*(one.up for one in adapters))
        gap = -len(downs) % _RANK_MULTIPLE
        ups = pad(ups, (0, gap)).to(dtype).split([len(weight) for weight in weights])
        widened = [torch.cat([weight.to(dtype), up], dim=1) for weight, up in zip(weights, ups, strict=True)]
        super().__init__(widened, biases, dtype)
        self._down = pad(downs, (0, 0, 0, gap)).to(dtype).T

    def _inputs(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._down.dtype)
        return torch.cat([rows, rows @ self._down], dim=-1)


class Rescaled(nn.Module):
    """A layer whose outputs are scaled in fp32 before they get their bias, as DoRA's magnitudes ask."""

    def __init__(self, layer: nn.Module, gain: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.layer, self._gain, self._bias = layer, gain, bias

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.layer(hidden)
        return torch.addcmul(self._bias, output, self._gain).to(output.dtype)


class FusedPart(nn.Module):
    """Stands where one of a `FusedLinear`'s layers stood."""

    def __init__(self, fused: FusedLinear, layer: int) -> None:
        super().__init__()
        self.fused, self.layer = fused, layer

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fused.output_of(self.layer, hidden)


@contextmanager
def rotating_by_matrix(decoder: nn.Module) -> Iterator[None]:
    """For one step, apply the rotary embedding as a matrix product: two kernels in each layer in place of ten.

    At a given position the embedding is a linear map, so the model's own function gives its matrix, whatever the
    family's convention.
    """
    code = sys.modules[type(decoder).__module__]
    found = {name: getattr(code, name) for name in _ROTARY_FUNCTIONS if hasattr(code, name)}
    # Gemma 4's rotates one tensor at a time.
    originals = {name: function for name, function in found.items() if "x" not in signature(function).parameters}
    with replaced(code, **{name: partial(_rotate, original, {}) for name, original in originals.items()}):
        yield


def _rotate(
    original: Callable[..., Any],
    matrices: dict[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    *angles: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Rotate `query` and `key`, each (1, heads, completions, head size). Layers with the same angles share a matrix."""
    if query.size(3) > _MAX_ROTATED_BY_MATRIX:
        return original(query, key, *angles, **options)
    if angles[0] not in matrices:
        completions, size = query.shape[2:]
        # Each unit vector is a head. It is written out in full, since `original` may be a kernel that cannot broadcast.
        basis = torch.eye(size, dtype=query.dtype, device=query.device).view(1, size, 1, size)
        rotated, _ = original(basis.repeat(1, 1, completions, 1), key, *angles, **options)
        matrices[angles[0]] = rotated[0].transpose(0, 1)
    return tuple(torch.bmm(x[0].transpose(0, 1), matrices[angles[0]]).transpose(0, 1)[None] for x in (query, key))


def with_fixed_shapes(module: Any) -> Any:
    """Switch a copy of a layer's experts to `every_expert` where `grouped_mm` would wait. Other modules pass."""
    is_plain_experts = hasattr(module, "_apply_gate") and module.has_gate and not module.has_bias
    if not is_plain_experts or getattr(module, "has_post_expert_norm", False):
        return module
    weight = module.down_proj
    if weight.is_cuda and not _has_grouped_kernel(weight):
        module.config = copy.copy(module.config)  # which the model itself reads too
        module.config._experts_implementation = _EVERY_EXPERT
    return module


def _has_grouped_kernel(weight: Tensor) -> bool:
    major, _ = torch.cuda.get_device_capability(weight.device)
    return weight.dtype == torch.bfloat16 and major in _WITH_A_GROUPED_KERNEL


def every_expert(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run every expert on every token, and mix the outputs of those that the router chose.

    A decoding step is bound by reading the weights, and a batch of tokens chooses most of the experts anyway.
    transformers' `batched_mm` has fixed shapes too, but copies an expert for each token that chose it.
    """
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if not experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    widened = torch.bmm(hidden.to(gate_up.dtype).expand(len(gate_up), -1, -1), gate_up)
    outputs = torch.bmm(experts._apply_gate(widened), down).transpose(0, 1)  # (tokens, experts, width)
    chosen = outputs.gather(1, top_k_index.unsqueeze(2).expand(-1, -1, outputs.size(2)))
    return (chosen * top_k_weights.unsqueeze(2)).sum(dim=1).to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(_EVERY_EXPERT, every_expert)

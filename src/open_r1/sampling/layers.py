"""Forms of the decoder's layers that launch fewer kernels: decoding gives them a few tokens, thousands of times.

Experts get a form that any GPU can record. torch's `grouped_mm` has a kernel only for bf16 on Hopper and on Blackwell's
data-centre cards. Elsewhere it loops over the experts on the host, which a CUDA graph cannot do.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from open_r1.sharing.head import replaced_forward
from open_r1.utils.patching import replaced

_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_multimodal_rotary_pos_emb")
_MAX_ROTATED_BY_MATRIX = 128  # of a head. Reading a larger one's matrix takes longer than the kernels that it saves
_RANK_MULTIPLE = 8  # without which cuBLAS takes a slower kernel
_BLOCK_OUTPUTS = 32
_MIN_BLOCKED_WEIGHTS = 2**18  # below this, joining the blocks' outputs costs more than they save
_EVERY_EXPERT = "open_r1_every_expert"
_WITH_A_GROUPED_KERNEL = (9, 10)  # major compute capabilities


@contextmanager
def quick_layers(model: PreTrainedModel) -> Iterator[None]:
    """Fuse the decoder's norms. The weights must be whole."""
    with ExitStack() as stack:
        for module in filter(is_rms_norm, model.get_decoder().modules()):
            stack.enter_context(replaced_forward(module, partial(_norm, module.weight, module.variance_epsilon)))
        yield


def is_rms_norm(module: nn.Module) -> bool:
    """Whether it is Llama's kind. Those that add 1 to their weight name their epsilon otherwise."""
    is_named = type(module).__name__.endswith("RMSNorm")
    return is_named and hasattr(module, "variance_epsilon") and getattr(module, "weight", None) is not None


def is_zero_centered_norm(module: nn.Module) -> bool:
    """Whether it scales by 1 plus its weight, in fp32."""
    return type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def _norm(weight: Tensor, epsilon: float, hidden: Tensor) -> Tensor:
    """Apply RMSNorm in two calls in place of eight. Under autocast, the weight's dtype may not be the input's."""
    return weight * torch.rms_norm(hidden, weight.shape, eps=epsilon)


class NormByLength(nn.Module):
    """RMSNorm from each row's length. A CPU has no fused kernel for it, and this takes half as long as its parts."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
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
        self._sizes = [len(weight) for weight in weights]
        weight = torch.cat([part.to(dtype) for part in weights]) if len(weights) > 1 else weights[0].to(dtype)
        self._weight = _for_few_rows(weight) if weight.is_cpu else weight.T
        self._bias = None
        if any(bias is not None for bias in biases):
            filled = [
                weight.new_zeros(n) if bias is None else bias for n, bias in zip(self._sizes, biases, strict=True)
            ]
            self._bias = torch.cat(filled).to(dtype)
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).to(self._weight.dtype)
        if self._weight.dim() == 3:
            output = torch.bmm(rows.expand(len(self._weight), -1, -1), self._weight).transpose(0, 1).flatten(1)
            output = output[:, : sum(self._sizes)].contiguous()  # without what fills the last block
            output = output if self._bias is None else output.add_(self._bias)
        else:
            output = torch.mm(rows, self._weight) if self._bias is None else torch.addmm(self._bias, rows, self._weight)
        return output.view(*hidden.shape[:-1], -1)

    def output_of(self, layer: int, hidden: Tensor) -> Tensor:
        """One layer's columns. The first of the layers to ask computes them all."""
        if hidden is not self._input or layer not in self._unread:
            self._input, self._unread = hidden, dict(enumerate(self(hidden).split(self._sizes, dim=-1)))
        return self._unread.pop(layer)


def _for_few_rows(weight: Tensor) -> Tensor:
    """The transposed weight, as a CPU reads it fastest: a large one as (blocks, inputs, outputs of a block)."""
    if weight.dtype != torch.float32 or weight.numel() < _MIN_BLOCKED_WEIGHTS:
        return weight.T.contiguous()
    if gap := -len(weight) % _BLOCK_OUTPUTS:
        weight = pad(weight, (0, 0, 0, gap))
    return weight.unflatten(0, (-1, _BLOCK_OUTPUTS)).mT.contiguous()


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

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self._down.dtype)
        return super().forward(torch.cat([hidden, hidden @ self._down], dim=-1))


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

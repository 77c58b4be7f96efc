"""The gated delta rule over runs of tokens, on `fla`'s kernel or its plain twin, and how a layer hands its inputs over.

transformers has no interface for that, as it has for attention. But the layer calls functions of its own file, for
the convolution and for the delta rule. For the length of a call, those are ours.
"""

import functools
import importlib
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from open_r1.sharing.kernel_checks import outside_any_pass, passes_check
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import first_line
from open_r1.utils.patching import replaced

CHUNK = 64  # tokens, within which the rule is a few matrix products
_TOLERANCE = 0.05  # of the relative error. A state that is lost or transposed gives more than 0.3


class DeltaInputs(NamedTuple):
    projected: Tensor  # (tokens, channels): queries, keys and values, before the convolution
    convolution: Tensor  # (channels, kernel size)
    gates: Tensor  # (tokens, 2, value heads), in fp32: the log of the decay g, and the step size β


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def matrix_size(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def state_size(self) -> int:
        return self.matrix_size + (self.kernel_size - 1) * self.channels

    def unflatten(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Views of S, as (…, value heads, key size, value size), and of the convolution's (…, inputs, channels)."""
        matrices, tails = states.split([self.matrix_size, self.state_size - self.matrix_size], dim=-1)
        return matrices.unflatten(-1, (self.value_heads, self.key_size, -1)), tails.unflatten(-1, (-1, self.channels))

    def heads(self, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """(…, channels) as queries and keys, (…, 2, value heads, key size), and as values."""
        pairs, values = mixed.tensor_split([2 * self.key_heads * self.key_size], dim=-1)
        pairs = pairs.unflatten(-1, (2, self.key_heads, 1, self.key_size))
        pairs = pairs.expand(*pairs.shape[:-2], self.value_heads // self.key_heads, -1).flatten(-3, -2)
        return pairs, values.unflatten(-1, (self.value_heads, self.value_size))


def delta_rule(
    shape: DeltaShape, lengths: Sequence[int], mixed: Tensor, gates: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the rule. Returns the outputs, (tokens, value heads, value size), and each run's last S.

    Runs must come shortest first.
    """
    rule = _on_fla if mixed.is_cuda and _fla_works(shape, mixed.device, mixed.dtype) else on_torch
    return rule(shape, lengths, mixed, gates, initial)


def on_torch(
    shape: DeltaShape, lengths: Sequence[int], mixed: Tensor, gates: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the rule on transformers' torch form, in padded batches of runs within twice each other's chunks.

    The padding has gates of zero, which leave S as it is.
    """
    runs = zip(mixed.split(list(lengths)), gates.split(list(lengths)), initial, strict=True)
    outputs, finals = [], []
    for _, alike in itertools.groupby(runs, lambda run: math.ceil(len(run[0]) / CHUNK).bit_length()):
        inputs, their_gates, starts = zip(*alike, strict=True)
        chunk = min(CHUNK, len(inputs[-1]))
        padded = _padded(inputs), _padded(their_gates), torch.stack(starts)
        output, final = _call(torch_form(), shape, *padded, chunk_size=chunk)
        outputs += [own[: len(run)] for own, run in zip(output, inputs, strict=True)]
        finals.append(final)
    return torch.cat(outputs), torch.cat(finals)


def _padded(runs: Sequence[Tensor]) -> Tensor:
    gaps = (len(runs[-1]) - len(run) for run in runs)
    return torch.stack(
        [pad(run, (0, 0) * (run.dim() - 1) + (0, gap)) if gap else run for run, gap in zip(runs, gaps, strict=True)]
    )


@functools.cache
def torch_form() -> Callable[..., Any]:
    """transformers' function, without the wrappers that would choose another."""
    code = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    function = code.torch_chunk_gated_delta_rule
    if isinstance(function, torch.nn.Module):  # which the `kernels` package has made of it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _on_fla(
    shape: DeltaShape, lengths: Sequence[int], mixed: Tensor, gates: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """All runs in one call, with no padding."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    packing = {"cu_seqlens": to_device(offsets, mixed.device), "cu_seqlens_cpu": offsets}  # so that it does not wait
    output, final = _call(chunk_gated_delta_rule, shape, mixed.unsqueeze(0), gates.unsqueeze(0), initial, **packing)
    return output.squeeze(0), final


def _call(
    rule: Callable[..., Any], shape: DeltaShape, mixed: Tensor, gates: Tensor, initial: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    (pairs, values), (decay, beta) = shape.heads(mixed), gates.unbind(-2)
    options |= {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(*pairs.unbind(-3), values, g=decay, beta=beta.to(values.dtype), **options)


_verdicts: dict[tuple[DeltaShape, torch.device, torch.dtype], bool] = {}


def _fla_works(shape: DeltaShape, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `fla` is installed and agrees with the torch form. The first failure is a warning."""
    warning = "Gated delta nets run on transformers' torch form, which is much slower: fla {}."
    return passes_check((shape, device, dtype), _verdicts, lambda case: _fault(*case), warning)


def _fault(shape: DeltaShape, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the kernel's outputs, last states and gradients with the torch form's on the CPU."""
    if dtype == torch.float32:
        return "is used only in 16 bits"
    with outside_any_pass():
        lengths, generator = [1, 30, CHUNK + 9], torch.Generator().manual_seed(0)
        mixed = torch.randn(sum(lengths), shape.channels, generator=generator).to(dtype)
        gates = torch.rand(sum(lengths), 2, shape.value_heads, generator=generator) * torch.tensor([[-0.05], [1]])
        initial = torch.randn(len(lengths), shape.value_heads, shape.key_size, shape.value_size, generator=generator)

        def with_gradients(rule: Callable[..., tuple[Tensor, Tensor]], *given: Tensor) -> list[Tensor]:
            inputs = [tensor.detach().requires_grad_() for tensor in given]
            results = rule(shape, lengths, *inputs)
            gradients = torch.autograd.grad([result.float().square().mean() for result in results], inputs)
            return [tensor.detach().cpu().float() for tensor in (*results, *gradients)]

        try:
            actual = with_gradients(_on_fla, *(tensor.to(device) for tensor in (mixed, gates, initial)))
        except ModuleNotFoundError as error:
            return f'cannot be imported ({error}). Install it with: pip install ".[fla]"'
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (Triton's errors have no base of their own)
            return f"failed ({type(error).__name__}: {first_line(error)})"
        expected = with_gradients(on_torch, mixed.float(), gates, initial)
    worst = torch.stack([(x - y).norm() / y.norm() for x, y in zip(actual, expected, strict=True)]).max().item()
    return None if worst < _TOLERANCE else f"differs from it by {worst:.0%}"


def calls_known_functions(code: ModuleType) -> bool:
    return hasattr(code, "causal_conv1d_fn") and hasattr(code, "torch_chunk_gated_delta_rule")


def install_delta_nets(decoder: nn.Module) -> None:
    """Route the delta nets through `attend`, in calls that have it. For good, as `install_attention` does."""
    for layer in decoder.modules():
        if any(map(is_delta_net, layer.children())):
            torch_form()  # looked up while its name is still transformers'
            layer.register_forward_pre_hook(_wrap_delta_net)


class RoutedDeltaNet(nn.Module):
    """Stands where a delta net stood, for calls that all have `attend`.

    The hook of `install_delta_nets` makes a net refer to itself, which would keep a short-lived model in memory.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _forward(self.net, self.net, *args, **kwargs)


def is_delta_net(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def _wrap_delta_net(layer: nn.Module, inputs: Any) -> None:
    """Route a layer's delta net before every call, since `train` and `eval` make transformers reset `forward`."""
    for net in filter(is_delta_net, layer.children()):
        if getattr(net.forward, "func", None) is not _forward:
            net.forward = partial(_forward, net, net.forward)


def _forward(
    net: Any, ordinary: Callable[..., Tensor], *args: Any, attend: Callable[..., Tensor] | None = None, **kwargs: Any
) -> Tensor:
    if attend is None:
        return ordinary(*args, **kwargs)
    taken: list[Tensor] = []

    def convolution(projected: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **unused: Any) -> Tensor:
        if bias is None and activation in ("silu", "swish"):
            taken.extend([projected[0].T, weight])
        return projected  # the layer only splits this, and `rule` reads none of the parts

    def convolution_of(conv1d: nn.Conv1d, projected: Tensor, *unused: Any, **options: Any) -> Tensor:
        return convolution(projected, conv1d.weight.squeeze(1), conv1d.bias, **options)

    def rule(*unused: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
        if len(taken) != 2:
            raise RuntimeError(f"The convolution of {type(net).__name__} is not Qwen3.5's. Use --share_prompt false.")
        gates = torch.stack([g[0].float(), beta[0].float()], dim=1)
        return attend(net.layer_idx, DeltaInputs(taken[0], taken[1], gates)).unsqueeze(0), None

    code = sys.modules[type(net).__module__]
    ours: dict[str, Any] = {"causal_conv1d_fn": convolution, "torch_chunk_gated_delta_rule": rule}
    if hasattr(code, "causal_conv1d_forward"):  # through which newer releases call the first, or a kernel
        ours["causal_conv1d_forward"] = convolution_of
    with replaced(code, **ours):
        return type(net).forward(net, *args, **kwargs)  # and not a kernel's, which would call neither

"""Recording a step once, and replaying it without its Python: as a CUDA graph, or on a CPU from a tape.

Both replay the same operations on the same memory, with every Python value as it was when recorded. So a step that
bakes a position in, or reads a value back, fails on a CPU as it would on a GPU.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

Step = Callable[[], Tensor]


class Recorder(Protocol):
    def record(self, step: Step) -> tuple[Tensor, Step]:
        """Run a step once. Gives its result, and a function that runs it again and overwrites its own last result."""

    def end_all(self) -> None:
        """Give up what has been recorded, which can no longer be replayed."""


_LOW_MEMORY = 0.125  # of a GPU
_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)
# Common ops as torch's own functions and methods, which make the same call and take half as long to start.
_BOUND: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "addmm", "bmm", "div", "hypot", "index_select", "mm", "mul")},
    **{name: getattr(Tensor, name) for name in ("add_", "addmm_", "copy_", "mul_")},
    "linalg_vector_norm": torch.linalg.vector_norm,
}


@functools.cache
def recorder_for(device: torch.device) -> Recorder:
    """The one recorder of a device in this process. Clearing the cache gives its memory back."""
    return CudaGraphRecorder(device) if device.type == "cuda" else TapeRecorder()


class CudaGraphRecorder:
    """Captures CUDA graphs into one memory pool. A graph's result lasts only until another graph is replayed.

    `torch.cuda.graph` is not used: it would empty the allocator's cache, which training then has to fill again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # A pool goes with its last graph, so one that is never replayed owns it.
        self._pool_owner = torch.cuda.CUDAGraph()
        with self._on_own_stream(), _capturing(self._pool_owner, pool=None):
            torch.zeros(1, device=device)

    def end_all(self) -> None:
        # Only together: ending a graph frees its stream's cuBLAS workspace, whose address the others hold (pytorch
        # issue 193402).
        while self._graphs:
            self._graphs.pop().reset()

    def record(self, step: Step) -> tuple[Tensor, Step]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with self._on_own_stream():
            # A capture runs nothing, and cuBLAS must have run on this stream. A wait is found here too, since one
            # that broke a capture off would leave the allocator and the random generator in capture mode.
            with refusing_waits():
                result = step()
            free, total = torch.cuda.mem_get_info(self._device)
            if free < _LOW_MEMORY * total:  # during a capture, the allocator cannot give cached blocks back
                torch.cuda.empty_cache()
            with _capturing(graph, self._pool_owner.pool()):
                output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return result, replay

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL has threads of its own
    try:
        yield
    finally:
        graph.capture_end()


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Raise a `RuntimeError` wherever the host would wait for a GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class TapeRecorder:
    def record(self, step: Step) -> tuple[Tensor, Step]:
        with _Tape() as tape:
            output = step()

        def replay() -> Tensor:
            with torch.inference_mode():  # skips autograd's bookkeeping
                for call in tape.calls:
                    call()
            return output

        return output, replay

    def end_all(self) -> None:
        """A tape goes with the function that replays it."""


def unrecorded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a tape call the function anew in every replay, so that only its result needs a fixed shape."""

    def call(*arguments: Any) -> Tensor:
        if not isinstance(tape := _get_current_dispatch_mode(), _Tape):
            return function(*arguments)
        with _disable_current_modes():
            result = function(*arguments)
        tape.calls.append(lambda: result.copy_(function(*arguments)))
        return result

    return call


class _Tape(TorchDispatchMode):
    """Notes each operation as a call that writes into the tensors that it first returned. Views need no call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(op, args):
            raise RuntimeError(f"{op} makes the host read a tensor, which a recorded step cannot do")
        result = op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append(functools.partial(_binding(op), *args, **kwargs))
        elif op in _COPIES:  # their `out=` forms would copy twice
            self.calls.append(functools.partial(result.copy_, args[0]))
        elif not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            outputs = [result] if isinstance(result, Tensor) else list(result)
            if variant := _out_variant(op):
                names = [argument.name for argument in variant._schema.arguments if argument.is_out]
                kwargs |= dict(zip(names, outputs, strict=True))
                self.calls.append(functools.partial(_binding(variant), *args, **kwargs))
            else:
                self.calls.append(functools.partial(_copy_results, outputs, functools.partial(op, *args, **kwargs)))
        return result


def _depends_on_values(op: Any, args: tuple[Any, ...]) -> bool:
    if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@functools.cache
def _out_variant(op: Any) -> Any:
    """The overload that takes the same inputs and writes into `out=`, or None."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((other for other in overloads if other._schema.is_mutable and inputs(other) == inputs(op)), None)


def _binding(op: Any) -> Callable[..., Any]:
    return _BOUND.get(op.overloadpacket.__name__, op)


def _copy_results(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    for output, new in zip(outputs, [result] if isinstance(result, Tensor) else result, strict=True):
        output.copy_(new)

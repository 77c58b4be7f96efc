"""Streams and CUDA graphs for the stand-in GPU."""

import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.fake_gpu_tensor import DEVICE, DeviceTensor, map_tensors, tensors_in


class Stream:
    """Every op runs at once, so there is no order to keep."""

    device = DEVICE

    def __init__(self, device=None, priority=0):
        self.waited_for = []

    def wait_stream(self, stream):
        self.waited_for.append(stream)


class Graph:
    """`torch.cuda.CUDAGraph`. It keeps addresses and Python values, and computes nothing until it is replayed."""

    def __init__(self, gpu):
        self.kernels = []  # the names of its ops
        self._gpu, self._steps, self._overwritten, self._pool = gpu, [], [], None
        self._own, self._borrowed = weakref.WeakSet(), []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if self._gpu.stream is self._gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._gpu.capturing is not None or self._pool is not None:
            raise RuntimeError("A capture is under way, or this graph already has one.")
        self._gpu.capturing, self._pool = self, pool or (0, id(self))

    def before(self, inputs, written):
        """Note the tensors that an op is about to read and write."""
        on_device = [tensor for tensor in inputs if isinstance(tensor, DeviceTensor)]
        self._borrowed += [weakref.ref(x.allocation) for x in on_device if x.allocation not in self._own]
        self._overwritten += [(x.host, x.host.clone()) for x in written if x.allocation not in self._own]

    def record(self, name, kernel, args, kwargs, results):
        """`results` are the op's new tensors."""
        self._own.update(tensor.allocation for tensor in results)
        if name is not None:
            self.kernels.append(name)
        self._steps.append((kernel, args, kwargs, [tensor.host for tensor in results]))

    def capture_end(self):
        if self._gpu.capturing is not self:
            raise RuntimeError("This graph is not being captured.")
        self._gpu.capturing = None
        self._gpu.graphs.append(self)
        with _disable_current_modes(), torch.inference_mode():
            for tensor, earlier in reversed(self._overwritten):
                tensor.copy_(earlier)
            for result in (result for *_, results in self._steps for result in results):
                result.fill_(torch.nan if result.is_floating_point() else 0)
        self._overwritten = []

    def pool(self):
        if self not in self._gpu.graphs:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def replay(self):
        if self not in self._gpu.graphs:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if any(allocation() is None for allocation in self._borrowed):
            raise RuntimeError("The graph uses a tensor that has been freed. A GPU would not notice.")
        self._gpu.calls["replay"] += 1
        with _disable_current_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for kernel, args, kwargs, results in self._steps:
                for buffer, values in zip(results, tensors_in(kernel(*args, **kwargs)), strict=False):
                    buffer.copy_(values)


def with_scalars_baked_in(values):
    """A 0-dim CPU tensor is read when its op is launched, and never again."""
    return map_tensors(lambda x: x if isinstance(x, DeviceTensor) or x.dim() else x.clone(), values)

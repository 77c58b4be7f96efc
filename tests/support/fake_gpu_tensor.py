"""The stand-in GPU's tensors: they report `cuda:0` and hold their values on the CPU."""

import torch
from torch import Tensor

DEVICE = torch.device("cuda", 0)


class Allocation:
    """Shared by a tensor and its views, so it dies when a GPU would free their memory."""


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, allocation=None):
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host, tensor.allocation = host, allocation or Allocation()
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise RuntimeError(f"{op} got a tensor of the stand-in GPU outside `fake_gpu()`.")

    @property
    def data(self):
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.host, self.allocation = other.host, other.allocation

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def register_hook(self, hook):
        """Also leave the hooks where `fake_gpu_autograd` finds them: a node does not show them to Python."""
        handle = super().register_hook(hook)
        if self.grad_fn is not None:
            self.grad_fn.metadata.setdefault("tensor_hooks", {})[self.output_nr] = self._backward_hooks
        return handle

    def __repr__(self):
        return f"DeviceTensor({self.host!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)


def tensors_in(values):
    """The tensors among an op's arguments or results."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def map_tensors(function, values):
    if isinstance(values, Tensor):
        return function(values)
    if isinstance(values, (list, tuple)):
        mapped = [map_tensors(function, value) for value in values]
        return mapped if isinstance(values, list) else tuple(mapped)
    return values

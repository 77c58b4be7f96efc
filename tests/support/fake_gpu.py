"""A stand-in for a GPU, on which CI runs the code that only GPUs run.

    with fake_gpu() as gpu:
        model.to("cuda")
        gpu.reset()
        ...
        assert gpu.waits == 0, gpu.waited_at

Its tensors report `cuda:0`, so torch's own dispatcher applies CUDA's autocast rules and takes CUDA's branches. It
refuses mixed devices, counts launches, waits and bytes, and has no compiler for Triton. It knows nothing of speed or
of races between streams. `torch.cuda.is_available()` stays false, since libraries remember the answer: whole commands
run in a process of their own, through `fake_gpu_node.py`.
"""

import ctypes
import functools
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.attention import bias
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from open_r1.sampling.recording import recorder_for
from tests.support.fake_gpu_autograd import Backend
from tests.support.fake_gpu_graphs import Graph, Stream, with_scalars_baked_in
from tests.support.fake_gpu_kernels import KERNELS, sdpa
from tests.support.fake_gpu_tensor import Allocation, DeviceTensor, Memory, map_tensors, set_data, tensors_in

aten = torch.ops.aten
_CPU = torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their result, or its size, depends on values.
_READ_ON_THE_HOST = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READ_ON_THE_HOST |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense"}
_ON_CUBLAS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_NAMES = {
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "scaled_dot_product_attention_backward",
}


class FakeGPU(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()  # what Python launched, by op name. A graph's replay is one "replay"
        self.waited_at = []  # each wait's op and the line that caused it
        self.captures = []  # for each graph that was captured, the names of its ops
        self.pool_users = Counter()  # living graphs, by their memory pool
        self.memory = Memory(80 * 2**30)
        self.capability = (9, 0)
        self.stream = self.default_stream = Stream()
        self.capturing = None
        self.sync_debug_mode = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and its guard would slow every op

    @property
    def waits(self):
        return len(self.waited_at)

    def reset(self):
        """Start counting launches and waits again."""
        self.calls.clear()
        self.waited_at.clear()

    def wait(self, cause):
        if self.sync_debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        if self.capturing is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {cause}")
        files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        file, line = next(own for own in files if "/torch/" not in own[0] and "support/fake_gpu" not in own[0])
        self.waited_at.append(f"{cause} at {Path(file).name}:{line}")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, is_view, is_composite, written_places = _facts(op)
        if name in ("_pin_memory", "pin_memory"):
            return args[0].clone()
        if name == "is_pinned":
            return False
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        inputs, target = tensors_in([args, list(kwargs.values())]), kwargs.get("device")
        on_device = [tensor for tensor in inputs if isinstance(tensor, DeviceTensor)]
        if not on_device and (target is None or target.type != "cuda"):
            return op(*args, **kwargs)
        if is_composite:  # inference mode skips the step at which torch takes these apart
            with self:
                return (sdpa if name == "scaled_dot_product_attention" else op.decompose)(*args, **kwargs)

        written = tensors_in([args[place] if place < len(args) else kwargs.get(key) for place, key in written_places])
        if len(on_device) < len(inputs):
            _check_devices(name, args, inputs, written)
        if _goes_to_triton(op, args, kwargs):
            raise RuntimeError(f"Failed to find C compiler, which Triton needs for {name}.")
        for cause in _waits(op, name, args, kwargs, self.capability):
            self.wait(cause)
        if name in _ON_CUBLAS and self.stream.workspace is None:
            self.stream.workspace = Allocation(self.memory, 0)
        graph = None if is_view else self.capturing
        if graph is not None:
            if name in _ON_CUBLAS:
                graph.borrow(self.stream.workspace)
            graph.before(inputs, written)
            args = with_scalars_baked_in(args)
        kernel, host_args = KERNELS.get(op, op), map_tensors(_host, args)
        host_kwargs = {key: _CPU if key == "device" else map_tensors(_host, value) for key, value in kwargs.items()}
        with torch._C._DisableAutocast():
            results = kernel(*host_args, **host_kwargs)

        if written:
            for tensor in written:
                _follow_shape(tensor)
            results = None if results is None else written[0] if isinstance(results, torch.Tensor) else tuple(written)
        elif is_view:
            with torch.inference_mode(args[0].is_inference()):  # a view shares its base's version counter
                results = map_tensors(lambda host: DeviceTensor(host, args[0].allocation), results)
        elif target is None or target.type == "cuda":
            results = map_tensors(self._on_device, results)
        launched = None if is_view or name in _NO_KERNEL else name
        if graph is not None:
            graph.record(launched, kernel, host_args, host_kwargs, [] if written else tensors_in(results))
        elif launched:
            self.calls[name] += 1
        return results

    def _on_device(self, host):
        return DeviceTensor(host, Allocation(self.memory, host.untyped_storage().nbytes()))


def _goes_to_triton(op, args, kwargs):
    """Whether torch would replace the op with a Triton kernel, by its own table and conditions."""
    registry = sys.modules.get("torch._native.registry")  # since torch 2.12
    graphs, key = registry._graphs if registry else {}, (op.name().removeprefix("aten::"), "CUDA")
    overrides = graphs.get(key) or graphs.get(("aten", *key))  # newer releases name the library too
    if not overrides:
        return False
    with patch("torch.accelerator.current_accelerator", lambda: torch.device("cuda")):  # which torch 2.16 asks
        return any(one.dsl_name == "triton" and one.active and one.cond_fn(*args, **kwargs) for one in overrides)


@functools.cache
def _facts(op):
    """An op's name, whether it only makes a view, whether it is made of other ops, and the arguments that it writes."""
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    written = [(place, own.name) for place, own in enumerate(arguments) if own.alias_info and own.alias_info.is_write]
    is_view = op.is_view or name in ("_unsafe_view", "unsafe_split") or torch.Tag.inplace_view in op.tags
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CUDA")
    return _NAMES.get(name, name), is_view, is_composite, written


def _host(tensor):
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def _follow_shape(tensor):
    """After `unsqueeze_`, `resize_`, or an `out` of another size."""
    host = _host(tensor)
    if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
        with torch.inference_mode(tensor.is_inference()), torch._C._DisableTorchDispatch():
            tensor.data = DeviceTensor(host, tensor.allocation)


def _check_devices(name, args, inputs, written):
    if name in ("_to_copy", "copy_") or name.startswith("new_") or name.endswith("_like"):
        return
    indices = tensors_in(args[1]) if name in _INDEXING else []
    on_cpu = [x for x in inputs if not isinstance(x, DeviceTensor) and not any(x is index for index in indices)]
    on_cpu = [x for x in on_cpu if not (name == "cat" and x.shape == (0,))]
    if any(x.dim() for x in on_cpu) or not all(isinstance(x, DeviceTensor) for x in written):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! ({name})"
        )


def _waits(op, name, args, kwargs, capability):
    """Why the host would wait for the stream in this op: a cause for each wait."""
    if name in _READ_ON_THE_HOST or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        return [name]
    if name == "_grouped_mm" and not (capability[0] in (9, 10) and args[0].dtype == torch.bfloat16):
        return [name]  # it has no kernel there, and loops over the groups on the host
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        destination = args[0].device if name == "copy_" else kwargs.get("device") or source.device
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if source.device.type == destination.type or not source.numel():
            return []
        return ["copy to the host"] if source.is_cuda else [] if non_blocking else ["blocking copy to the device"]
    if name in _INDEXING:
        indices = tensors_in(args[1])
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        has_cpu_value = name != "index" and not args[2].is_cuda
        if has_cpu_value and len(indices) == len(masks) == 1 and masks[0].is_cuda and not any(args[3:4]):
            return []  # torch makes this a `masked_fill_`
        causes = ["boolean mask" for mask in masks if mask.is_cuda]
        causes += ["index on the CPU" for index in indices if not index.is_cuda]
        return causes + ["value on the CPU"] * has_cpu_value
    return []


@contextmanager
def _without_a_driver():
    """Let torch's C++ handle CUDA tensors. Python cannot undo either change, so they are undone through ctypes."""
    libraries = Path(torch.__file__).parent / "lib"
    c10, bindings = (ctypes.CDLL(str(libraries / name)) for name in ("libc10.so", "libtorch_python.so"))
    cuda = 1  # c10::DeviceType::CUDA
    guards = (ctypes.c_void_p * (cuda + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    set_requires_device_init = bindings["_ZN5torch5utils24set_requires_device_initEN3c1010DeviceTypeEb"]
    torch.ones((), requires_grad=True).backward()  # the engine counts devices once, and must not count this one
    real_guard, only_lifted_cpu_tensors = guards[cuda], torch._C._only_lift_cpu_tensors()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then shows its copy
    try:
        yield
    finally:
        guards[cuda] = real_guard
        torch._C._set_only_lift_cpu_tensors(only_lifted_cpu_tensors)
        set_requires_device_init(ctypes.c_int8(cuda), ctypes.c_bool(not torch.cuda.is_initialized()))


def _cuda_module(gpu):
    """What takes the place of `torch.cuda`'s own."""

    @contextmanager
    def stream(chosen):
        with patch.object(gpu, "stream", chosen or gpu.stream):
            yield

    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = mode if isinstance(mode, int) else ("default", "warn", "error").index(mode)

    def properties(device=None):
        major, minor = gpu.capability
        return SimpleNamespace(major=major, minor=minor, memory_clock_rate=2_619_000, memory_bus_width=5120)

    return {
        "_lazy_init": lambda: None,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: "stand-in GPU",
        "mem_get_info": lambda device=None: (gpu.memory.total - gpu.memory.allocated, gpu.memory.total),
        "memory_reserved": lambda device=None: gpu.memory.allocated,
        "memory_allocated": lambda device=None: gpu.memory.allocated,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "Stream": Stream,
        "stream": stream,
        "current_stream": lambda device=None: gpu.stream,
        "default_stream": lambda device=None: gpu.default_stream,
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"_gpu": gpu}),
    }


def _outside_the_mode(function, *args):
    with _disable_current_modes():
        return function(*args)


@contextmanager
def fake_gpu():
    """Make `cuda:0` exist, and give its `FakeGPU`. Its tensors are of no use afterwards."""
    with ExitStack() as stack:
        enter, gpu = stack.enter_context, FakeGPU()
        enter(torch.enable_grad())
        enter(_without_a_driver())
        enter(patch.multiple(torch.cuda, **_cuda_module(gpu)))
        enter(patch.object(torch.Tensor, "data", property(torch._C.TensorBase.data.__get__, set_data)))
        stack.callback(recorder_for.cache_clear)  # it has this device's stream and pool
        enter(patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False))
        # Or `model.to` would untie tied weights.
        enter(patch.object(torch.__future__, "_swap_module_params_on_conversion", True))

        engine = Backend(torch.autograd.Variable._execution_engine)
        enter(patch.object(torch.autograd.Variable, "_execution_engine", engine))
        real_task_id = torch._C._current_graph_task_id
        enter(patch.object(torch._C, "_current_graph_task_id", lambda: max(engine.task_id, real_task_id())))

        enter(torch.library._scoped_library("aten", "IMPL")).impl("scaled_dot_product_attention", sdpa, "AutogradCUDA")
        # These ask the driver. SDPA then gets its mask as a tensor.
        for question in ("_can_use_flash_attention", "_can_use_mem_efficient_attention"):
            enter(patch.object(torch._C, question, lambda *args: False))
        enter(patch.object(bias, "_raise_kernel_warnings", lambda params: None))
        # torch cannot construct this subclass under any dispatch mode.
        enter(patch.object(bias, "CausalBias", functools.partial(_outside_the_mode, bias.CausalBias)))
        yield enter(gpu)

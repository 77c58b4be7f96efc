"""Put this folder on PYTHONPATH to let vLLM's CPU back end take new weights. It would repack only the first ones."""

import importlib.abc
import importlib.machinery
import sys


def leave_linear_layers_unpacked(module):
    linear = module.torch.nn.functional.linear
    module.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(layer, "cpu_linear", linear)


def convolve_with_unpacked_weights(module):
    """The delta nets' kernel for AVX-512 BF16 takes it that the function replaced above has packed them."""
    module.torch.cpu._is_avx512_bf16_supported = lambda: False


def pack_experts_every_time(module):
    set_up = module.UnquantizedFusedMoEMethod._setup_kernel

    def set_up_anew(self, *args, **kwargs):
        self.moe_kernel = None
        set_up(self, *args, **kwargs)

    module.UnquantizedFusedMoEMethod._setup_kernel = set_up_anew


_PATCHES = {
    "vllm.model_executor.layers.utils": leave_linear_layers_unpacked,
    "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention": convolve_with_unpacked_weights,
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": pack_experts_every_time,
}


class _Patching(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            _PATCHES[name](module)

        spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.insert(0, _Patching())

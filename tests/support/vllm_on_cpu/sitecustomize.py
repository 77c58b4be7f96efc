"""Put this folder on PYTHONPATH to let vLLM's CPU back end take new weights. It would repack the first ones."""

import importlib.abc
import importlib.machinery
import sys

_MODULE = "vllm.model_executor.layers.utils"


class _Patching(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != _MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_patch(module):
            run(module)
            linear = module.torch.nn.functional.linear
            module.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(layer, "cpu_linear", linear)

        spec.loader.exec_module = run_and_patch
        return spec


sys.meta_path.insert(0, _Patching())

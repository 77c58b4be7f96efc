"""Loading the policy's weights into vLLM's model."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def load_all(model: Any, weights: Iterable[tuple[str, Tensor]], is_tied: bool) -> None:
    """Stream all weights through one call, and make sure that each found a place and each place a weight.

    One call, because vLLM walks all of its modules in each. It asks for a weight once it has copied the last.
    """
    spare: tuple[str, ...] = ("lm_head.",) if is_tied else ()
    # vLLM keeps SigLIP and CLIP one level deeper, and leaves out what follows the layer that gives the features.
    if is_nested := hasattr(getattr(model, "vision_tower", None), "vision_model"):
        spare += ("model.vision_tower.",)
    # It expects Qwen3-VL's experts as they were published, and transformers holds them transposed.
    transposes = any(getattr(module, "is_fused_checkpoint_transposed", False) for module in model.modules())
    watcher = _ReadWatcher()

    def offered() -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            if transposes and ".experts." in name:
                weight = weight.mT
            if not name.startswith(spare):
                watcher.unread[id(weight)] = name, weight
            if is_nested:
                name = re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
            yield name, weight

    stream = offered()
    with watcher:
        filled = model.load_weights(stream)
    for _ in stream:  # what vLLM did not ask for has no place either, and other ranks wait in its gather
        pass
    if unplaced := [name for name, _ in watcher.unread.values() if name not in filled]:
        raise RuntimeError(f"vLLM has no place for the weight {', '.join(unplaced[:5])}.")
    if unfilled := sorted({name for name, _ in model.named_parameters()} - filled):
        raise RuntimeError(f"No weight reached vLLM's {', '.join(unfilled[:5])}.")


@contextmanager
def repacking_experts(model: Any, model_config: Any) -> Iterator[None]:
    """Let vLLM lay new experts out as its kernel needs them. Some kernels would read a plain copy as noise."""
    from vllm.model_executor.model_loader import reload

    experts = [module for module in model.modules() if "w13_weight" in dict(module.named_parameters(recurse=False))]
    for module in experts:
        reload.initialize_layerwise_reload(module)
    yield
    for module in experts:
        reload.finalize_layerwise_reload(module, model_config)


class _ReadWatcher(TorchFunctionMode):
    """Takes a weight out of `unread` when a torch function uses its values.

    vLLM passes over some weights in silence, such as any bias that it lacks. The names that it returns cannot tell
    which: they are its own, and several of ours may be fused into one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unread: dict[int, tuple[str, Tensor]] = {}  # by `id`, which holding the tensor keeps unique

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for given in (*args, *(kwargs or {}).values()):
                for item in given if isinstance(given, list | tuple) else (given,):
                    self.unread.pop(id(item), None)
        return result

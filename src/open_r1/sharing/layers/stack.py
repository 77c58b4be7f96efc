"""A decoder's layers by kind, as its config describes them, and a pass of all of them over a tree."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, PreTrainedConfig

from open_r1.modeling.families import family_of
from open_r1.modeling.shapes import head_size, key_width, layer_config
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.delta_kernels import CHUNK, DeltaShape, calls_known_functions
from open_r1.sharing.layers.delta_net import GatedDeltaNet
from open_r1.sharing.layers.interface import LayerKind, Tree
from open_r1.sharing.plan import Kernel

FULL, SLIDING, DELTA_NET = "full_attention", "sliding_attention", "linear_attention"


def layer_types(text_config: Any) -> list[str]:
    alike = SLIDING if getattr(text_config, "sliding_window", None) else FULL
    return getattr(text_config, "layer_types", None) or [alike] * text_config.num_hidden_layers


def unknown_layers(config: PreTrainedConfig) -> str | None:
    """Names the layers that no kind here can run, if the model has any."""
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING}
    if DELTA_NET in others and _has_delta_nets(text):
        others.remove(DELTA_NET)
    if others:
        return f"{' and '.join(sorted(others))} layers"
    if getattr(text, "attn_logit_softcapping", None):
        return "layers that cap their attention scores"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "layers in which text attends both ways"
    return None


def _has_delta_nets(text_config: Any) -> bool:
    kind = MODEL_MAPPING.get(type(text_config), None)
    return isinstance(kind, type) and calls_known_functions(sys.modules[kind.__module__])


@dataclass(frozen=True)
class LayerStack:
    kinds: list[LayerKind]
    sources: list[int]  # the layer whose state each one reads: itself, except where Gemma 4 reuses earlier keys

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LayerStack":
        """Read the layers from a config. Those of an unknown type count as full attention, which serves estimates."""
        text = config.get_text_config()
        names = layer_types(text)
        by_name = {name: _kind(config, name, names.index(name)) for name in set(names)}
        with_keys = len(names) - (getattr(text, "num_kv_shared_layers", None) or 0)
        last_with_keys = {name: layer for layer, name in enumerate(names[:with_keys])}
        sources = [layer if layer < with_keys else last_with_keys[name] for layer, name in enumerate(names)]
        return cls([by_name[name] for name in names], sources)

    @property
    def longest_reach(self) -> int:
        """The tokens after which every layer has shown how it forgets: the widest window, or a delta net's chunk."""
        return max(getattr(kind, "window", CHUNK) or 0 for kind in self.kinds)

    @property
    def has_delta_nets(self) -> bool:
        return any(isinstance(kind, GatedDeltaNet) for kind in self.kinds)

    @property
    def has_two_way_images(self) -> bool:
        return any(isinstance(kind, Attention) and kind.two_way_images for kind in self.kinds)

    def by_kind(self) -> dict[LayerKind, list[int]]:
        """The layers that have a state of their own."""
        layers: dict[LayerKind, list[int]] = {}
        for layer in sorted(set(self.sources)):
            layers.setdefault(self.kinds[layer], []).append(layer)
        return layers

    def cache_bytes(self, itemsize: int) -> tuple[int, int]:
        """What the whole cache holds for each token, and for each sequence."""
        sizes = [self.kinds[layer].cache_bytes(itemsize) for layer in set(self.sources)]
        return sum(size for size, _ in sizes), sum(size for _, size in sizes)


def _kind(config: PreTrainedConfig, name: str, layer: int) -> LayerKind:
    text = layer_config(config.get_text_config(), layer)
    if name == DELTA_NET and hasattr(text, "linear_num_key_heads"):
        heads = text.linear_num_key_heads, text.linear_num_value_heads
        sizes = text.linear_key_head_dim, text.linear_value_head_dim, text.linear_conv_kernel_dim
        return GatedDeltaNet(DeltaShape(*heads, *sizes))
    window, size = text.sliding_window if name == SLIDING else None, head_size(text)
    is_two_way = family_of(config).two_way_images(text, window is not None)
    return Attention(text.num_attention_heads, key_width(text) // size, size, window, is_two_way)


class TreePass:
    """The `attend` of one pass: it runs each layer over the tree, as that layer's kind does."""

    def __init__(
        self,
        stack: LayerStack,
        tree: Tree,
        kernel: Kernel,
        device: torch.device,
        pasts: Sequence[Callable[[int], Tensor]] = (),
        lengths: Sequence[int] = (),
    ) -> None:
        """Each of `pasts` gives its state by a layer's number. Runs of `lengths` tokens keep their last states."""
        self._stack, self._pasts = stack, pasts
        self._spans: Sequence[slice] = [
            slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])
        ]
        self._runs = {kind: kind.over(tree, kernel, device) for kind in stack.by_kind()}
        self._states: list[list[Tensor]] = [[] for _ in lengths]

    def __call__(self, layer: int, *inputs: Any) -> Tensor:
        source = self._stack.sources[layer]
        output, state_after = self._runs[self._stack.kinds[layer]]([past(source) for past in self._pasts], *inputs)
        for span, states in zip(self._spans, self._states, strict=True):
            states.append(state_after(span) if source == layer else output.new_empty(0))
        return output

    def take_states(self) -> list[list[Tensor]]:
        """Hand over the state in each layer after each run of `lengths` tokens.

        Gradient checkpointing keeps this object and calls it again. It must not hold the graph that holds it.
        """
        states, self._states, self._spans = self._states, [], ()
        return states

"""A prompt's keys and values, or its recurrent states, computed apart from its completions.

Sampling starts from them. With their graph kept, they also serve the training pass: its suffixes attend to them,
and its backward pass goes on through them into the prompt and the vision tower. So the prompt is computed once
for both, and once however many passes its group is split into.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.families import token_kinds
from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.layers.interface import Tree
from open_r1.sharing.layers.stack import LayerStack, TreePass
from open_r1.sharing.packing import pack, run_packed
from open_r1.sharing.transfers import device_of


@dataclass(eq=False)
class Prefill:
    layers: list[Tensor]  # each layer's state. Attention's is (2, key heads, tokens, head size): keys, then values
    last_position: Tensor  # `position_ids` of the last token, for a batch of one, on the host

    @cached_property
    def detached_kv(self) -> list[Tensor]:
        """`layers`, cut off from the prompt. Their gradients add up here, until a backward pass reaches `layers`."""
        copies = [layer.detach().requires_grad_(layer.requires_grad) for layer in self.layers]
        for layer, copy in zip(self.layers, copies, strict=True):
            if layer.requires_grad:
                layer.register_hook(lambda gradient, copy=copy: gradient + copy.grad)
        return copies


def prefill(model: PreTrainedModel, prompts: Sequence[Prompt], sharing: SharingConfig) -> list[Prefill]:
    """Compute the prompts' KV caches in one packed sequence. They share one graph, and so one backward pass."""
    # With one completion of one token, a packed group is exactly its prompt.
    packed = pack(model, sharing.family, sharing.with_dummy_prompt([Group(prompt, [[0]]) for prompt in prompts]))
    device = device_of(model)
    tree = Tree(packed.plan, token_kinds(model.config, packed.token_ids) > 0)
    attend = TreePass(LayerStack.of(model.config), tree, sharing.kernel, device, lengths=list(map(len, prompts)))
    run_packed(model, sharing.family, packed, attend)
    return [
        Prefill(layers, packed.positions[..., last : last + 1].clone())
        for layers, last in zip(attend.take_states(), packed.suffix_index.tolist(), strict=False)
    ]

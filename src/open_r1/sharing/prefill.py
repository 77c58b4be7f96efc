"""A prompt's keys and values, computed apart from its completions.

Sampling starts from them. With their graph kept, they also serve the training pass: its suffixes attend to them,
and its backward pass goes on through them into the prompt and the vision tower. So the prompt is computed once
for both, and once however many passes its group is split into.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sharing.attention import run_packed
from open_r1.sharing.packing import pack
from open_r1.sharing.path import SharedPath
from open_r1.sharing.transfers import to_device


@dataclass(eq=False)
class Prefill:
    layers: list[Tensor]  # each (2, key heads, prompt tokens, head size): keys, then values
    last_state: Tensor  # (width,), which predicts the first token; without a graph
    last_position: Tensor  # `position_ids` of the last token, for a batch of one

    @cached_property
    def detached_kv(self) -> list[Tensor]:
        """`layers`, cut off from the prompt. Their gradients add up here, until a backward pass reaches `layers`."""
        copies = [layer.detach().requires_grad_(layer.requires_grad) for layer in self.layers]
        for layer, copy in zip(self.layers, copies, strict=True):
            if layer.requires_grad:
                layer.register_hook(lambda gradient, copy=copy: gradient + copy.grad)
        return copies

    on_loan = property(lambda self: self.detached_kv)  # its released name


def prefill(model: PreTrainedModel, prompts: Sequence[Prompt], path: SharedPath) -> list[Prefill]:
    """Compute the prompts' KV caches in one packed sequence. They share one graph, and so one backward pass."""
    # With one completion of one token, a packed group is exactly its prompt.
    packed = pack(model, path.family, path.with_filler([Group(prompt, [[0]]) for prompt in prompts]))
    device, lengths = model.get_input_embeddings().weight.device, [len(prompt) for prompt in prompts]
    plan = packed.plan.to(device)
    captured: list[Tensor] | None = []

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if captured is not None:
            captured.append(torch.cat([key, value])[:, :, : sum(lengths)])
        return path.kernel(plan, query, key, value, *options)

    hidden = run_packed(model, path.family, packed, attend).last_hidden_state[0].detach()
    # Gradient checkpointing keeps `attend` and calls it again. It must not hold on to the graph that holds it.
    by_prompt, captured = zip(*(layer.split(lengths, dim=2) for layer in captured or ()), strict=True), None
    return [
        Prefill(list(layers), hidden[last].clone(), to_device(packed.positions[..., last : last + 1], device))
        for layers, last in zip(by_prompt, packed.suffix_index.tolist(), strict=False)
    ]

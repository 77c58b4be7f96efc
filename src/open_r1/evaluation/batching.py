"""How many rows `open-r1 eval` takes at once, unless `--batch_size` says."""

import math

import torch
from transformers import PreTrainedModel

from open_r1.sharing.layers.stack import LayerStack

CPU_BATCH_SIZE = 8
_MAX_COMPLETIONS = 256  # up to about this many, a GPU's step takes as long as reading the weights
_USABLE_MEMORY = 0.7  # of a GPU. The rest is for the prefill's activations and the allocator
_BYTES_FOR_A_LOGIT = 32  # through the filters and the draw


def gpu_batch_size(
    model: PreTrainedModel, memory: float, rows: int, prompt_tokens: int, completion_tokens: int, group_size: int
) -> int:
    """As many of a process's `rows` as fit in `memory` bytes at their full length, and at least a CPU's batch."""
    text, size = model.config.get_text_config(), model.dtype.itemsize
    weights = 2 * size * model.num_parameters()  # with the copy for recorded decoding
    sizes = prompt_tokens, completion_tokens, torch.float32.itemsize, size
    for_a_prompt, for_a_completion = LayerStack.of(model.config).cache_bytes(*sizes)
    # The prefill has a prompt's keys too, and a cache that grows or shrinks exists twice for a moment.
    for_a_row = 2 * (for_a_prompt + group_size * for_a_completion)
    for_a_row += group_size * text.vocab_size * _BYTES_FOR_A_LOGIT
    fitting = math.floor((_USABLE_MEMORY * memory - weights) / for_a_row)
    return max(min(fitting, rows, _MAX_COMPLETIONS // group_size), CPU_BATCH_SIZE)

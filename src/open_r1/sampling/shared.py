"""Decoding every group of a batch together, from one prefill for each prompt."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.completions import Completions
from open_r1.sampling.decoder_cache import DecoderCache
from open_r1.sampling.layers import quick_layers
from open_r1.sampling.settings import SamplingSettings
from open_r1.sampling.steps import EagerSteps, RecordedSteps, start_decoding
from open_r1.sharing.prefill import Prefill

# Finding out which completions have ended makes the host wait for a GPU.
_TOKENS_BETWEEN_LOOKS = {"cpu": 1, "accelerator": 8}


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    prefills: Sequence[Prefill],
    draws: Tensor,
    settings: SamplingSettings,
    in_lockstep: bool = False,
    with_entropies: bool = False,
    recorded: Callable[[Completions, DecoderCache], RecordedSteps] | None = None,
    eager_steps: int = 0,
) -> list[Group]:
    """Sample a token for each of `draws`, which is (tokens, completions), until every completion has ended.

    Steps are eager, unless `recorded` takes over after the first `eager_steps`.
    """
    device = prefills[0].last_state.device
    for_tensor_cores = recorded is not None and not eager_steps and device.type == "cuda"
    completions, cache = start_decoding(model, prompts, prefills, draws, settings, with_entropies, for_tensor_cores)
    steps: EagerSteps | RecordedSteps = EagerSteps(model, completions, cache)
    interval, drawn = tokens_between_looks(device), 1
    with nullcontext() if in_lockstep else quick_layers(model):
        while tokens_left := settings.max_new_tokens - drawn:
            if (drawn - 1) % interval == 0:
                unfinished = completions.unfinished()
                if not _on_any_rank(len(unfinished), in_lockstep, device):
                    break
                steps.shed(unfinished or [0], tokens_left)  # the other ranks need this one to call its layers
            if recorded is not None and drawn - 1 == eager_steps:
                steps = recorded(completions, cache)
            steps.step()
            drawn += 1
    return completions.groups(drawn)


def tokens_between_looks(device: torch.device) -> int:
    return _TOKENS_BETWEEN_LOOKS["cpu" if device.type == "cpu" else "accelerator"]


def _on_any_rank(count: int, in_lockstep: bool, device: torch.device) -> bool:
    if not in_lockstep:
        return count > 0
    total = torch.tensor(count, device=device)
    torch.distributed.all_reduce(total)
    return bool(total)

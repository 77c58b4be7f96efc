"""The plain twin of the packed sequence: a padded batch, where every completion carries its prompt and images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from open_r1.modeling.families import family_of
from open_r1.modeling.prompt import Group, Prompt, generated_mask, observations_of, segments_of
from open_r1.sharing.head import finish_logits, replaced_forward
from open_r1.sharing.history import with_history
from open_r1.sharing.router import group_balancing_loss, routing_by_token
from open_r1.sharing.transfers import device_of, to_device
from open_r1.utils.errors import UsageError


def padded_batch(
    model: PreTrainedModel, prompts: Sequence[Prompt], endings: Sequence[Sequence[int]] | None = None
) -> dict[str, Any]:
    """Build a batch with a sequence for each prompt, padded on the left, then its ending, padded on the right."""
    endings = endings or [[] for _ in prompts]
    prompt_width, ending_width = max(map(len, prompts)), max(map(len, endings))
    sequences = []
    for prompt, ending in zip(prompts, endings, strict=True):
        token_ids = torch.cat([prompt.token_ids, torch.tensor(ending, dtype=torch.long)])
        sequence = {name: pad(marks, (0, len(ending))) for name, marks in prompt.token_inputs.items()}
        sequence["attention_mask"] = torch.ones_like(token_ids)
        margins = (prompt_width - len(prompt), ending_width - len(ending))
        sequence = {name: pad(values, margins) for name, values in sequence.items()}
        # Any text token can pad. The prompt's last is one, whereas token 0 might be an image placeholder.
        sequences.append(sequence | {"input_ids": pad(token_ids, margins, value=int(prompt.token_ids[-1]))})

    device = device_of(model)
    batch: dict[str, Any] = {
        name: torch.stack([sequence[name] for sequence in sequences]).to(device) for name in sequences[0]
    }
    for name, first in prompts[0].image_inputs.items():
        values = [prompt.image_inputs[name] for prompt in prompts]
        if isinstance(first, Tensor):
            is_pixels = first.is_floating_point() and first.dim() > 1  # 16 bits would round a video's frame times
            batch[name] = torch.cat(values).to(device, model.dtype if is_pixels else None)
        else:
            batch[name] = [item for value in values for item in value]
    return batch


def unshared_forward(model: PreTrainedModel, group: Group, router_loss: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the states that predict the completions' tokens, the router's loss and its `routing_by_completion`."""
    if len(group.completions) > 1 and any(map(observations_of, group.completions)):  # their images do not stack
        alone = (unshared_forward(model, Group(group.prompt, [one]), router_loss) for one in group.completions)
        by_completion, losses, routings = zip(*alone, strict=True)
        routing = torch.cat(routings)
        return torch.cat(by_completion), group_balancing_loss([routing]) if router_loss else losses[0], routing
    turns = list(map(segments_of, group.completions))
    prompts = [with_history(group.prompt, earlier, family_of(model.config)) for *earlier, _ in turns]
    endings: list[Any] = [segments[-1] for segments in turns]
    batch = padded_batch(model, prompts, [ending[:-1] for ending in endings])
    config = model.config.get_text_config()
    # The model's own forward runs to its end, but its head hands us its input and returns made-up logits.
    # What the model then does to those shows whether `finish_logits` knows this architecture.
    probe = torch.linspace(-40, 40, config.vocab_size, device=batch["input_ids"].device).view(1, 1, -1)
    captured = []

    def capture(hidden: Tensor) -> Tensor:
        captured.append(hidden)
        return probe.clone()

    with replaced_forward(model.get_output_embeddings(), capture):
        options = {"output_router_logits": True} if router_loss else {}
        outputs = type(model).forward(model, **batch, **options, use_cache=False)
    expected = finish_logits(probe, config)
    if outputs.logits.shape != probe.shape or not torch.allclose(outputs.logits.float(), expected, atol=1e-3):
        raise UsageError(
            f"Model type {model.config.model_type} changes its logits after the output layer in a way that is "
            "not supported, so its log-probs would be wrong."
        )
    indexes = (torch.tensor(generated_mask(c)).nonzero()[:, 0] + len(group.prompt) - 1 for c in group.completions)
    states = [
        sequence.index_select(0, to_device(own, sequence.device))
        for sequence, own in zip(captured[0], indexes, strict=True)
    ]
    if not router_loss:
        return torch.cat(states), probe.new_zeros(()), probe.new_zeros(len(states), 0)
    is_token = batch["attention_mask"].unsqueeze(2)
    routing = routing_by_token(outputs.router_logits, model.config).view(*is_token.shape[:2], -1)
    return torch.cat(states), outputs.aux_loss, (routing * is_token).sum(dim=1)

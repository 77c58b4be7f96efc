"""`open-r1 verify-sharing`: whether the shared path gives a checkpoint the unshared path's results."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.loading import reads_images
from open_r1.modeling.prompt import Group
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.sampler import Sampler
from open_r1.sampling.settings import SamplingSettings
from open_r1.sharing.config import SharingConfig, sharing_config, sharing_obstacle
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.scoring import prepare_model, score
from open_r1.utils.errors import CheckFailed, UsageError, first_line, is_out_of_memory
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

# In fp32, rounding leaves about 1e-5. A wrong position, mask or image gives 1e-2 or more.
LARGEST_ERROR = 1e-3
_ROWS = [("What is in the picture?", [(112, 84)]), ("Name a colour.", []), ("Do these differ?", [(56, 140), (84, 84)])]
_REPLIES = ["It is noise, and nothing more than that.", "No", "I cannot tell."]
_SAMPLED_TOKENS = 8
_ROOM_AFTER_THE_REACH = 128  # tokens of the template and a reply
_MAX_REACH = 16384


@dataclass
class VerifyFlags:
    """Compare the shared and unshared paths on a model."""

    model_name_or_path: str = flag(REQUIRED, "A model or a LoRA adapter.")
    use_cpu: bool = flag(False, "If the GPU cannot hold the model twice over in fp32.")


def main(argv: Sequence[str]) -> str:
    flags = parse(VerifyFlags, argv, "verify-sharing")
    if not flags.use_cpu:
        refuse_unusable_gpu()
    name = flags.model_name_or_path
    refuse_reward_model(name)
    checkpoint = find_checkpoint(name, quantizes_base=False)
    verdict = f"{name} ({checkpoint.config.model_type}) cannot share prompts"
    if obstacle := sharing_obstacle(checkpoint.config):
        raise CheckFailed(f"{verdict}: {obstacle}. It trains on the unshared path.")
    encoder = checkpoint.encoder()
    groups = _groups(encoder, reads_images(checkpoint.config), _reach(checkpoint.config, encoder))
    device = None if flags.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    sharing = sharing_config(checkpoint.config, is_verified=True)
    assert sharing is not None
    try:
        model = checkpoint.load(dtype="float32").to(device or "cpu").requires_grad_().eval()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            errors = dict(_errors(model, groups, sharing, encoder.placeholder_ids))
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError) as error:
        if is_out_of_memory(error):
            raise UsageError("Ran out of memory: this needs 8 bytes for each parameter. Try --use_cpu.") from error
        raise CheckFailed(f"{verdict}: the comparison ended in {type(error).__name__}: {first_line(error)}") from error

    table = [f"{'ok' if error <= LARGEST_ERROR else 'DIFFERS':8} {error:.1e}  {what}" for what, error in errors.items()]
    if not all(error <= LARGEST_ERROR for error in errors.values()):
        raise CheckFailed("\n".join([*table, f"{verdict}. It trains on the unshared path."]))
    advice = "Pass --sharing_verified to use it." if unlisted_part(checkpoint.config) else "It is on by default."
    return "\n".join([*table, f"The shared path agrees to within {LARGEST_ERROR:g}. {advice}"])


def _reach(config: PreTrainedConfig, encoder: PromptEncoder) -> int:
    """How long one prompt must be for a wrong window or a lost state to show. No prompt can pass the context."""
    reach = LayerStack.of(config).longest_reach
    if reach + _ROOM_AFTER_THE_REACH >= (encoder.context_length or math.inf):
        return 0
    if reach > _MAX_REACH:
        raise UsageError(f"The comparison cannot be made: a window of {reach} tokens is more than {_MAX_REACH}.")
    return reach


def _long_question(encoder: PromptEncoder, tokens: int, noise: random.Random) -> str:
    """Numbers at random, of somewhat more than so many tokens."""
    numbers = " ".join(str(noise.randrange(1000)) for _ in range(tokens + 16))
    return encoder.tokenizer.decode(encoder.literals.as_text(numbers)[: tokens + 16])


def _groups(encoder: PromptEncoder, with_images: bool, reach: int) -> list[Group]:
    noise, groups = random.Random(0), []
    rows = [(question, sizes if with_images else []) for question, sizes in _ROWS]
    if reach:
        rows.append((_long_question(encoder, reach, noise), []))
    for question, sizes in rows:
        images = [Image.frombytes("RGB", size, noise.randbytes(3 * size[0] * size[1])) for size in sizes]
        chat = [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": question}]}]
        prompt = chat if images or encoder.processor.chat_template else question
        try:
            encoder.check(prompt, sizes)
        except UsageError as error:
            raise UsageError(f"The comparison cannot be made: {error}.") from error
        groups.append(
            Group(encoder.encode(prompt, images), [encoder.encode_reply(prompt, reply) for reply in _REPLIES])
        )
    return groups


def _errors(
    model: PreTrainedModel, groups: Sequence[Group], sharing: SharingConfig, placeholders: tuple[int, ...]
) -> Iterator[tuple[str, float]]:
    """Each difference between the two paths. The unshared one goes first, while the model has its own attention."""
    prepare_model(model, None)
    weights = torch.linspace(-1, 2, len(groups) * len(_REPLIES), device=model.device).view(len(groups), -1, 1)
    expected = []
    for group, group_weights in zip(groups, weights, strict=True):  # one at a time, which takes less memory
        log_probs = score(model, [group], None, HeadSettings()).log_probs
        (log_probs * group_weights).sum().backward()
        expected.append(log_probs.detach())
    size = _gradient_norm(model)

    prepare_model(model, sharing)
    log_probs = score(model, groups, sharing, HeadSettings()).log_probs
    yield "the largest gap in a log-prob", (log_probs - torch.cat(expected)).abs().max().item()
    (-log_probs * weights.flatten(0, 1)).sum().backward()  # what is left is the difference, and no copy is needed
    yield "the relative error of the gradient", _gradient_norm(model) / size
    model.zero_grad()

    settings = SamplingSettings(_SAMPLED_TOKENS, (), placeholders)
    prompts = [group.prompt for group in groups]
    samplers = [Sampler(settings, sharing, with_entropies=True, decoding=Decoding(mode)) for mode in ("eager", "graph")]
    sampled = [group for sampler in samplers for group in sampler.sample(model, prompts, 2, range(len(prompts)))]
    with torch.no_grad():
        whole = torch.cat([score(model, [group], None, HeadSettings()).entropies for group in sampled]).cpu()
    decoded = torch.tensor([entropies for group in sampled for entropies in group.entropies or ()])
    yield "the largest gap in the entropy of a sampled token", (decoded - whole).abs().max().item()


def _gradient_norm(model: PreTrainedModel) -> float:
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()

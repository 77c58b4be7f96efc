"""What we ask of vLLM, and what we check of its answers. Nothing here needs vLLM itself."""

import importlib.util
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.rounds import Written, play_in_rounds
from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.sharing.layers.stack import DELTA_NET
from open_r1.tools.episode import Episode
from open_r1.utils.errors import UsageError
from open_r1.utils.processes import ONE_PROCESS, Processes

# Yields every whole weight under its transformers name. It may gather, so every process must go through it.
Weights = Callable[[], Iterable[tuple[str, Tensor]]]

_NEVER = -100.0  # the lowest logit bias that vLLM's server takes


@dataclass(frozen=True)
class VLLMRequest:
    """One prompt and its whole group."""

    token_ids: list[int]  # with one placeholder for each image and video, which vLLM expands
    images: Sequence[Image.Image]
    image_options: dict[str, Any]
    expanded_ids: list[int]  # what it must arrive at
    sampling: dict[str, Any]  # vLLM's `SamplingParams`
    videos: Sequence[tuple[Any, dict[str, Any]]] = ()  # frames, and the metadata that has their times

    @property
    def engine_prompt(self) -> dict[str, Any]:
        prompt: dict[str, Any] = {"prompt_token_ids": self.token_ids}
        if media := {kind: list(items) for kind, items in (("image", self.images), ("video", self.videos)) if items}:
            prompt |= {"multi_modal_data": media, "mm_processor_kwargs": self.image_options}
        return prompt


@dataclass(frozen=True)
class Response:
    prompt_ids: list[int]
    completions: list[list[int]]
    log_probs: list[list[float]]
    drawn_at: list[list[int]] = field(default_factory=list)  # as `Group` has it


class Generating(Protocol):
    def generate(self, requests: Sequence[VLLMRequest]) -> list[Response]: ...


class VLLMEngine(Generating, Protocol):
    """vLLM in this process, or behind a server."""

    def load_weights(self, weights: Weights) -> None:
        """Replace every weight, and forget whatever was computed with the old ones."""

    def rest(self) -> None:
        """Free what can be freed: sampling is over until the next `load_weights`."""


@dataclass(frozen=True)
class VLLMSampler:
    """Samples through vLLM, with `Sampler`'s interface. Its groups carry vLLM's log-probs."""

    settings: SamplingSettings
    engine: Generating
    ranks: Processes = ONE_PROCESS  # that must make the same calls, as those of one tensor-parallel engine must
    shares_prompts = keeps_turns = True

    def sample(
        self, model: object, prompts: Sequence[Prompt], count: int, seeds: Seeds = None, prefills: object = None
    ) -> list[Group]:
        """Sample `count` completions of each prompt. `model` and `prefills` are unused: the engine has its own."""
        requests = self.requests(prompts, count, seeds)
        answered = zip(prompts, requests, self.engine.generate(requests), strict=True)
        return [self.group(prompt, request, response) for prompt, request, response in answered]

    def requests(self, prompts: Sequence[Prompt], count: int, seeds: Seeds) -> list[VLLMRequest]:
        seeds = seeds or self.seeds(len(prompts))
        return [
            build_request(prompt, self.settings, count, seeds[index] if seeds else None)
            for index, prompt in enumerate(prompts)
        ]

    def seeds(self, count: int) -> list[int]:
        """Draw from torch's generator, which differs by rank and is saved with a checkpoint. vLLM's own is neither."""
        return torch.randint(2**48, (count,)).tolist() if self.settings.do_sample else []

    def play(self, model: object, groups: Sequence[Sequence[Episode]], seeds: Seeds = None, **unused: object) -> None:
        """Play episodes to their ends, a turn at a time. vLLM's prefix cache holds each one's history."""
        seeds = seeds or self.seeds(len(groups))
        streams = {
            episode: random.Random(f"{seed}/{member}")
            for group, seed in zip(groups, seeds, strict=False)
            for member, episode in enumerate(group)
        }

        def next_seed(episode: Episode) -> int | None:
            return streams[episode].getrandbits(48) if streams else None

        def write(playing: Sequence[Episode], histories: Sequence[Prompt]) -> list[Written]:
            sharing: dict[Prompt, list[Episode]] = {}
            for episode, history in zip(playing, histories, strict=True):
                sharing.setdefault(history, []).append(episode)
            requests = [
                build_request(history, self.settings.within(members[0].turn_limit), len(members), next_seed(members[0]))
                for history, members in sharing.items()
            ]
            written: dict[Episode, Written] = {}
            for history, request, response in zip(sharing, requests, self.engine.generate(requests), strict=True):
                completions = self.group(history, request, response).completions
                turns = map(Written, completions, response.log_probs, response.drawn_at or [[]] * len(completions))
                written.update(zip(sharing[history], turns, strict=True))
            return [written[episode] for episode in playing]

        play_in_rounds([episode for group in groups for episode in group], write, self.ranks.gather)

    def group(self, prompt: Prompt, request: VLLMRequest, response: Response) -> Group:
        """Check a response, and return its group."""
        if response.prompt_ids != request.expanded_ids:
            raise UsageError(
                f"vLLM made a prompt of {len(response.prompt_ids)} tokens that differs from the trainer's, of "
                f"{len(prompt)}, so it would sample for another input. Its processor treats this model or these "
                "pixel limits differently. Train with --use_vllm false."
            )
        if any(token in self.settings.suppress_tokens for ids in response.completions for token in ids):
            raise UsageError("vLLM sampled a suppressed token, such as an image placeholder. Lower --temperature.")
        return Group(prompt, response.completions, response.log_probs, drawn_at=response.drawn_at or None)


def build_request(prompt: Prompt, settings: SamplingSettings, count: int, seed: int | None) -> VLLMRequest:
    """Build the request for one group. It spells every setting out, or vLLM would take the checkpoint's."""
    settings = settings.within(settings.room_after(prompt))
    sampling = {
        "n": count,
        "seed": seed,
        "max_tokens": settings.max_new_tokens,
        "min_tokens": settings.min_new_tokens,
        "temperature": settings.temperature if settings.do_sample else 0.0,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "min_p": settings.min_p or 0.0,
        "repetition_penalty": settings.repetition_penalty,
        "stop_token_ids": list(settings.eos_token_id),
        "logit_bias": dict.fromkeys(settings.suppress_tokens, _NEVER),
        "logprobs": 0,  # of the sampled token alone
        "detokenize": False,
    }
    expanded, given = prompt.token_ids.tolist(), prompt.unprocessed
    if given is None:
        return VLLMRequest(expanded, (), {}, expanded, sampling)
    return VLLMRequest(given.token_ids, given.images, dict(given.options), expanded, sampling, given.videos)


def log_probs_mode(settings: SamplingSettings) -> str:
    """Choose vLLM's log-probs that mean what the trainer's do: over the whole vocabulary, at the temperature.

    Its raw ones are those at temperature 1, whatever else shapes the sampling. Its processed ones have the
    temperature, but also every filter, which the trainer can undo only for the suppressed tokens.
    """
    if settings.temperature == 1:
        return "raw_logprobs"
    filters = {
        "--top_k": settings.top_k > 0,
        "--top_p": settings.top_p < 1,
        "--min_p": bool(settings.min_p),
        "--repetition_penalty": settings.repetition_penalty != 1,
        "min_new_tokens": settings.min_new_tokens > 0,
    }
    if in_use := [name for name, is_on in filters.items() if is_on]:
        raise UsageError(
            f"--use_vllm cannot combine {in_use[0]} with --temperature {settings.temperature}: vLLM's log-probs would "
            "not be comparable with the trainer's, which would bias the importance correction. Use one of the two."
        )
    return "processed_logprobs"


def check_model(config: PreTrainedConfig, dtype: torch.dtype | None) -> None:
    """Refuse a model that vLLM cannot compute, or computes differently from transformers."""
    if config.model_type == "gemma4_unified":
        raise UsageError(
            "--use_vllm cannot take gemma4_unified (Gemma 4 12B): an image's tokens attend both ways in every layer "
            "in transformers, and only in the sliding ones in vLLM. Leave it out."
        )
    if dtype == torch.float32 and DELTA_NET in (getattr(config.get_text_config(), "layer_types", None) or ()):
        raise UsageError(
            f"--use_vllm cannot run the delta nets of {config.model_type} in fp32. Train with --bf16, and evaluate "
            "with --dtype bfloat16."
        )


def check_image_count(model_type: str, most_images: int) -> None:
    if model_type == "llava_onevision" and most_images > 1:
        raise UsageError(
            "--use_vllm cannot take several images for LLaVA-OneVision, in a row or from tools: it cuts them into "
            "other tiles than the model's own processor does. Leave it out."
        )


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UsageError('--use_vllm needs vLLM. Install it with: pip install ".[vllm]"')

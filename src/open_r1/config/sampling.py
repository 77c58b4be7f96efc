"""From TRL's sampling flags to the settings in force."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace

import trl
from transformers import GenerationConfig, PreTrainedConfig

from open_r1.dataset.checking import CheckedRows
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import context_length
from open_r1.sampling.settings import SamplingSettings
from open_r1.utils.errors import UsageError, first_line

logger = logging.getLogger(__name__)

_MAX_TOKENS_IF_UNSET = 4096  # a whole context could be a million, which vLLM would make room for
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id")  # completions have neither
_REFUSED = {
    "temperature": "log-probs must use the sampler's temperature, so set it with --temperature",
    "num_return_sequences": "set it with --num_generations",
    "do_sample": "a group needs different completions",
    "max_length": "set it with --max_completion_length",
    "return_dict_in_generate": "only the tokens are used",
}


def requested_sampling(args: trl.GRPOConfig, encoder: PromptEncoder) -> SamplingSettings:
    """Turn the flags into settings. `with_end_tokens` adds the model's own, and `within_context` an unset length."""
    extra = {name: value for name, value in (args.generation_kwargs or {}).items() if name not in _WITHOUT_EFFECT}
    for name, in_force in (("temperature", args.temperature), ("do_sample", True)):
        if extra.get(name) == in_force:
            del extra[name]
    for name in extra:
        if name in _REFUSED or not hasattr(GenerationConfig(), name):
            reason = _REFUSED.get(name, "transformers has no such option")
            raise UsageError(f"--generation_kwargs cannot set {name}: {reason}.")
    if args.cache_implementation is not None:
        extra["cache_implementation"] = args.cache_implementation

    end_tokens = extra.pop("eos_token_id", None) or ()
    settings = SamplingSettings(
        max_new_tokens=args.max_completion_length or 0,
        eos_token_id=(end_tokens,) if isinstance(end_tokens, int) else tuple(end_tokens),
        # A sampled placeholder would be one image token more than the prompt has features for.
        suppress_tokens=(*encoder.placeholder_ids, *(extra.pop("suppress_tokens", None) or ())),
        temperature=args.temperature,
        top_k=args.top_k or 0,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
    )
    known = {f.name: extra.pop(f.name) for f in fields(settings) if f.name in extra}
    settings = replace(settings, **known, generate_options=extra)
    if extra:
        logger.warning(f"Sampling takes the slower unshared path, which alone can honour {', '.join(extra)}.")
        try:
            with_end_tokens(replace(settings, max_new_tokens=1), encoder, GenerationConfig()).generation_config()
        except ValueError as error:
            raise UsageError(f"--generation_kwargs or --cache_implementation: {first_line(error)}") from error
    return settings


def within_context(
    settings: SamplingSettings, config: PreTrainedConfig, datasets: Sequence[CheckedRows]
) -> SamplingSettings:
    """End completions at the model's context. An unset length is what the longest prompt leaves, within a limit."""
    settings = replace(settings, context_length=(context := context_length(config)))
    if settings.max_new_tokens:
        return settings
    room = context - max(rows.longest_prompt for rows in datasets) if context else _MAX_TOKENS_IF_UNSET
    if room < 1:
        raise UsageError(f"The longest prompt fills the model's context of {context}. Set --max_prompt_length.")
    return replace(settings, max_new_tokens=min(room, _MAX_TOKENS_IF_UNSET))


def with_end_tokens(settings: SamplingSettings, encoder: PromptEncoder, declared: GenerationConfig) -> SamplingSettings:
    return replace(settings, eos_token_id=tuple(dict.fromkeys(encoder.end_token_ids(declared) + settings.eos_token_id)))

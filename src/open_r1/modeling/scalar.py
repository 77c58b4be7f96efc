"""A model whose head gives one number for each token: a reward model, or a critic.

The number's layer takes the place of the vocabulary's, so everything that freezes, shards, adapts or saves a policy
treats this model alike. Plain transformers refuses its weights for their shape, and never takes it for a policy.
"""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from open_r1.modeling.loading import model_file, saved_class
from open_r1.utils.errors import UsageError
from open_r1.utils.files import REWARD_MODEL_FILE, write_json


def is_reward_model(name: str) -> bool:
    return model_file(name, REWARD_MODEL_FILE) is not None


def mark_as_reward_model(folder: str | Path) -> None:
    write_json(Path(folder, REWARD_MODEL_FILE), {"format_version": 1})


def refuse_reward_model(name: str) -> None:
    if is_reward_model(name):
        raise UsageError(f"--model_name_or_path {name} is a reward model, which writes no text. See --reward_funcs.")


def has_scalar_head(model: nn.Module) -> bool:
    return getattr(model, "has_scalar_head", False)


def load_scalar_model(name: str, config: PreTrainedConfig, load: Callable[[Any], PreTrainedModel]) -> PreTrainedModel:
    """Load a reward model as it was saved, or a language model with a new head. `load` is given the class."""
    architecture = saved_class(config)
    if architecture is None or not architecture.can_generate():
        raise UsageError(f"{name} cannot take a scalar head: it is not one of transformers' own generating models.")
    if is_reward_model(name):
        return load(_built_with_scalar_head(architecture))
    return give_scalar_head(load(architecture))


def give_scalar_head(model: PreTrainedModel) -> PreTrainedModel:
    """Replace the vocabulary's layer with one that has a single output.

    It starts at zero: final states are large, and a random head would begin with confident, wrong values.
    """
    old = model.get_output_embeddings()
    head = nn.Linear(old.in_features, 1, bias=False, dtype=old.weight.dtype, device=old.weight.device)
    nn.init.zeros_(head.weight)
    model.set_output_embeddings(head)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    if getattr(text := model.config.get_text_config(), "final_logit_softcapping", None):  # Gemma's would cap a value
        text.final_logit_softcapping = None
    model.config.num_labels, model.all_tied_weights_keys, model.has_scalar_head = 1, {}, True
    return model


def training_the_head(peft_config: Any) -> Any:
    """A copy of an adapter's config under which the head trains whole, and is saved with the adapter."""
    if peft_config is None:
        return None
    config = copy.deepcopy(peft_config)
    config.task_type, config.modules_to_save = "CAUSAL_LM", sorted({*(config.modules_to_save or ()), "lm_head"})
    return config


@functools.cache
def _built_with_scalar_head(architecture: Any) -> type:
    def post_init(model: PreTrainedModel) -> None:
        architecture.post_init(give_scalar_head(model))

    # transformers finds a checkpoint's legacy names, and what a class supports, by its name and module.
    return type(architecture.__name__, (architecture,), {"post_init": post_init, "__module__": architecture.__module__})

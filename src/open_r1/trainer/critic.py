"""PPO's critic: a second model with a scalar head, which scores and trains on the same packed rows as the policy."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from trl.trainer.utils import disable_dropout_in_model

from open_r1.engines import fsdp
from open_r1.engines.critic import CriticEngine
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.loading import load_config, load_processor
from open_r1.modeling.prompt import Group
from open_r1.modeling.scalar import training_the_head
from open_r1.modeling.transformers_patches import import_model_code
from open_r1.rollout.drawing import own_randomness
from open_r1.sharing.scoring import Scores
from open_r1.trainer.preparation import ModelSetup, load_with_scalar_head, make_trainable
from open_r1.trainer.scorer import Learner, Scorer


def critic_config(name: str | None, setup: ModelSetup) -> PreTrainedConfig:
    """Loads no weights. The critic reads the policy's own tokens and patches, so it must take the same ones."""
    if name is None:
        return setup.config
    try:
        config = load_config(name)
        processor = load_processor(name, config)
    except UsageError as error:
        raise UsageError(str(error).replace("--model_name_or_path", "--critic_model_name_or_path")) from error
    tokenizer = getattr(processor, "tokenizer", processor)
    if _inputs_of(config, tokenizer) != _inputs_of(setup.config, setup.encoder.tokenizer):
        raise UsageError(f"--critic_model_name_or_path {name} must have the policy's family, tokenizer and patch size.")
    import_model_code(config)
    return config


def _inputs_of(config: PreTrainedConfig, tokenizer: Any) -> tuple[Any, ...]:
    patch_size = getattr(getattr(config, "vision_config", None), "patch_size", None)
    return config.model_type, patch_size, getattr(config, "scale_factor", None), tokenizer.get_vocab()


class Critic:
    companion: CriticEngine

    def __init__(
        self,
        config: PreTrainedConfig,
        setup: ModelSetup,
        args: Any,
        accelerator: Any,
        peft_config: Any,
        quantization: Any,
        frozen_vision: bool,
    ) -> None:
        """It trains what the policy trains, with an adapter of its own if the policy has one, and its head."""
        self.has_policys_tower = config is setup.config
        model = load_with_scalar_head(config.name_or_path, config, setup, args, quantization)
        if peft_config is not None:
            keeps_dtype = Engine.of(args).zero_stage == 3  # it gathers parameters of one dtype together
            with own_randomness(args.device, args.seed):  # ranks draw differently by now, and FSDP broadcasts nothing
                model = peft.get_peft_model(
                    model, training_the_head(peft_config), autocast_adapter_dtype=not keeps_dtype
                )
        disable_dropout_in_model(model)
        make_trainable(model, setup, frozen_vision, accelerator)
        if args.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable(args.gradient_checkpointing_kwargs)
        self.model = model.train()

    def start(self, companion: CriticEngine, scorer: Scorer) -> None:
        self.companion, self._scorer = companion, scorer

    @torch.no_grad()
    def values(self, groups: Sequence[Group], like: Tensor) -> Tensor:
        scores = self._scorer.without_gradient(Scores.blank(like), self.model, self._plan(groups))
        fsdp.reshard(self.model)
        return scores.values

    def learn(
        self, groups: Sequence[Group], like: Tensor, loss_of: Callable[[Scores], Tensor], ends_update: bool
    ) -> Scores:
        """Add one micro-batch's gradient, and return its scores."""
        companion, latest = self.companion, Scores.blank(like)
        learner = Learner(companion.model, companion.accumulating, companion.backward, ends_update)

        def noted(scores: Scores, is_scored: Tensor) -> Tensor:
            nonlocal latest
            latest = scores.detached()
            return loss_of(scores)

        with nullcontext() if ends_update else companion.accumulating():
            companion.backward(self._scorer.loss(latest, learner, self._plan(groups), noted), ends_update)
        return latest

    def _plan(self, groups: Sequence[Group]) -> list[Any]:
        if not self.has_policys_tower:
            groups = [replace(group, prompt=replace(group.prompt, image_features=None)) for group in groups]
        self._scorer.meter.ask(groups)
        return self._scorer.plan(groups)

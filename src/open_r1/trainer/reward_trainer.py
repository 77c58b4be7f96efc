"""TRL's reward trainer, for a vision-language model with a scalar head, computing each pair's prompt once."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import trl
from accelerate.utils import is_peft_model
from torch import Tensor

from open_r1.config.checks import refuse_unsupported
from open_r1.config.supervised import RewardConfig
from open_r1.data.columns import Cells
from open_r1.data.replies import margin
from open_r1.modeling.prompt import Group
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.scalar import give_scalar_head, has_scalar_head, mark_as_reward_model, training_the_head
from open_r1.runs.model_setup import load_with_scalar_head
from open_r1.sharing.scoring import Scores, final_values, with_ends_read
from open_r1.trainer.supervised import ReplyBatch, Supervised, chosen_first
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced


class RewardTrainer(Supervised, trl.RewardTrainer):
    """The Bradley-Terry loss, on DPO's rows. A `margin` column says by how much the chosen side should win."""

    command = "reward-model"
    config_class = RewardConfig
    _writes_text = False
    _metric_names = ("accuracy", "margin")

    def _check(self, args: Any) -> None:
        refuse_unsupported(args, {"logit_computation_mini_batch_size": ((0,), "a reward model has no logits")})

    def _build(self, model: Any, args: Any, processing_class: Any = None, **trl_arguments: Any) -> None:
        """Hand TRL a model with a scalar head and a tokenizer. By itself it would load a text classifier."""
        if isinstance(model, str):
            quantization = trl_arguments.pop("quantization_config", None)
            model = load_with_scalar_head(model, self._run.setup.config, self._run.setup, args, quantization)
        elif not has_scalar_head(model):
            if is_peft_model(model):
                raise UsageError("A `model` that has an adapter cannot take a new head. Pass `peft_config` instead.")
            give_scalar_head(model)
        trl_arguments["peft_config"] = training_the_head(trl_arguments.get("peft_config"))
        with replaced(args, model_init_kwargs=None):
            super()._build(model, args, processing_class=self._run.setup.encoder.tokenizer, **trl_arguments)
        self.processing_class = processing_class
        default = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        self.router_aux_loss_coef = default if args.router_aux_loss_coef is None else args.router_aux_loss_coef
        self.aux_loss_enabled = self.router_aux_loss_coef != 0

    def _groups(self, rows: Sequence[LoadedRow]) -> list[Group]:
        return list(map(with_ends_read, super()._groups(rows)))

    def _reply_batch(self, rows: Sequence[LoadedRow], groups: Sequence[Group]) -> ReplyBatch:
        replies = super()._reply_batch(rows, groups)
        margins = [margin(Cells(row.example.columns)) for row in rows for _ in row.replies]
        return replies | {"margins": replies["mask"].float().new_tensor(margins)}

    def _loss(self, scores: Scores, replies: ReplyBatch, tokens_in_step: Tensor | None) -> Tensor:
        rewards = final_values(scores.values, replies["mask"].sum(dim=1).tolist())
        outputs = SimpleNamespace(logits=chosen_first(rewards).unsqueeze(1))
        inputs = {"attention_mask": replies["tokens"], "margin": replies["margins"][::2]}
        loss = trl.RewardTrainer.compute_loss(self, lambda **_: outputs, inputs)
        if self.aux_loss_enabled:
            self._report("aux_loss", self.accelerator.gather(scores.router_loss.detach()).mean().item())
            loss = loss + self.router_aux_loss_coef * scores.router_loss
        return self._part_of_step(loss, tokens_in_step)

    def _save_beside_weights(self, folder: Path) -> None:
        super()._save_beside_weights(folder)
        mark_as_reward_model(folder)

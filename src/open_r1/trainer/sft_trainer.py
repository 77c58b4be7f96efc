"""TRL's supervised trainer, on GRPO's prompts and with the loss on the answer alone."""

from types import SimpleNamespace
from typing import Any

import trl
from torch import Tensor

from open_r1.config.checks import Unsupported, check_choices, refuse_unsupported
from open_r1.config.supervised import SFTConfig
from open_r1.sharing.scoring import Scores
from open_r1.tools.interaction import interaction_for
from open_r1.trainer.supervised import ReplyBatch, Supervised
from open_r1.utils.patching import replaced

_ALWAYS_PACKED = "a micro-batch is always packed without padding, so raise --per_device_train_batch_size"
_UNSUPPORTED: Unsupported = {
    "packing": ((False,), _ALWAYS_PACKED),
    "eval_packing": ((None, False), _ALWAYS_PACKED),
    "packing_strategy": (("bfd",), _ALWAYS_PACKED),
    "completion_only_loss": ((None, True), "the loss is on the answer alone"),
    "dataset_text_field": (("text",), "a row needs a question and an answer; see --question_column"),
    "dataset_kwargs": ((None,), "rows are encoded as they are needed"),
}


class SFTTrainer(Supervised, trl.SFTTrainer):
    """Rows have a question and a `solution` or a `completion`, and perhaps `thinking`; or they are chats."""

    command = "sft"
    config_class = SFTConfig
    _metric_names = ("mean_token_accuracy", "entropy")
    _statistics = ("is_top1",)

    def _check(self, args: Any) -> None:
        refuse_unsupported(args, _UNSUPPORTED)
        check_choices(args, {"loss_type": ("nll", "dft")})

    def _prepare_turns(self, args: Any) -> None:
        self._run.interaction = interaction_for(args, self._run.setup.encoder, self._run.setup.config)

    def _build(self, model: Any, args: Any, **trl_arguments: Any) -> None:
        with replaced(args, assistant_only_loss=False):  # TRL would look for chats among our example ids
            super()._build(model, args, **trl_arguments)

    def _loss(self, scores: Scores, replies: ReplyBatch, tokens_in_step: Tensor | None) -> Tensor:
        outputs = SimpleNamespace(
            log_probs=scores.log_probs,
            entropy=scores.entropies,
            is_top1=scores.is_top1,
            label_mask=replies["mask"],
            aux_loss=scores.router_loss,
        )
        inputs = {"attention_mask": replies["tokens"]}  # TRL only adds it up
        return trl.SFTTrainer.compute_loss(self, lambda **_: outputs, inputs, num_items_in_batch=tokens_in_step)

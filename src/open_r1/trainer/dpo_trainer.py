"""TRL's DPO trainer, computing each pair's prompt and images once."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch import Tensor, nn
from torch.nn.functional import pad

from open_r1.config.checks import Ranges, Unsupported, check_choices, check_ranges, refuse_unsupported
from open_r1.config.supervised import DPOConfig
from open_r1.modeling.prompt import Group
from open_r1.modeling.rows import LoadedRow
from open_r1.sharing.passes import Pass
from open_r1.sharing.scoring import Scores
from open_r1.trainer.supervised import ReplyBatch, Supervised, chosen_first
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced

_SORTING_LOSSES = ("aot", "aot_unpaired")
_LOSSES_WITH_A_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo")
LOSS_TYPES = (*_LOSSES_WITH_A_DIVERGENCE, *_SORTING_LOSSES, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
_RANGES: Ranges = {
    "beta": (lambda value: value > 0, "above 0"),
    "label_smoothing": (lambda value: 0 <= value < 0.5, "from 0 to below 0.5"),
}
_AS_IT_GOES = "the reference scores each batch as it comes; with --use_peft it takes no memory"
_UNSUPPORTED: Unsupported = {
    "precompute_ref_log_probs": ((False,), _AS_IT_GOES),
    "precompute_ref_batch_size": ((None,), _AS_IT_GOES),
}
_LOADED_LATER = nn.Module()


class DPOTrainer(Supervised, trl.DPOTrainer):
    """Rows have `chosen` and `rejected` beside a prompt. The reference is loaded from where the model came from."""

    command = "dpo"
    config_class = DPOConfig
    _metric_names = ("rewards/accuracies", "rewards/margins", "rewards/chosen", "logps/chosen", "mean_token_accuracy")
    _phases = ("loading", "reference")
    _has_reference = True

    def _check(self, args: Any) -> None:
        """Refuse what TRL finds only once the weights have loaded."""
        refuse_unsupported(args, _UNSUPPORTED)
        check_ranges(args, _RANGES)
        check_choices(args, {"loss_type": LOSS_TYPES, "f_divergence_type": _DIVERGENCES})
        for loss in args.loss_type:
            if args.f_divergence_type != "reverse_kl" and loss not in _LOSSES_WITH_A_DIVERGENCE:
                raise UsageError(f"--f_divergence_type needs a --loss_type of {', '.join(_LOSSES_WITH_A_DIVERGENCE)}.")
            if args.use_weighting and loss in _SORTING_LOSSES:
                raise UsageError(f"--use_weighting cannot weigh the pairs of --loss_type {loss}, which sorts them.")
            if loss == "exo_pair" and not args.label_smoothing:
                raise UsageError("--loss_type exo_pair needs a --label_smoothing above 0, such as 0.001.")

    def _build(self, model: Any, args: Any, **trl_arguments: Any) -> None:
        # A reference that is a second model is ours to load, place and sync. TRL is told that it has one already.
        with replaced(args, sync_ref_model=False):
            super()._build(model, args, ref_model=None if self._run.peft_config else _LOADED_LATER, **trl_arguments)

    @property
    def _statistics(self) -> tuple[str, ...]:
        return ("is_top1", "mean_logits", "log_sum_sq_probs") if self.args.use_weighting else ("is_top1", "mean_logits")

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        self._ref_model = None if model is _LOADED_LATER else model

    @torch.no_grad()
    def _reply_batch(self, rows: Sequence[LoadedRow], groups: Sequence[Group]) -> ReplyBatch:
        replies, scorer = super()._reply_batch(rows, groups), self._policy.scorer
        with self.meter.phase("reference"), self._policy.reference_in_use() as reference:
            self.meter.ask(groups)
            scores = scorer.without_gradient(Scores.blank(replies["mask"]), reference, scorer.plan(groups))
        return replies | {"reference": scores.log_probs}

    def _is_separable(self, passes: Sequence[Pass]) -> bool:
        return super()._is_separable(passes) and not any(loss in _SORTING_LOSSES for loss in self.loss_types)

    def _loss(self, scores: Scores, replies: ReplyBatch, tokens_in_step: Tensor | None) -> Tensor:
        names = ("log_probs", "mean_logits", "log_sum_sq_probs")
        outputs = SimpleNamespace(
            **{name: chosen_first(getattr(scores, name)) for name in names},
            entropy=chosen_first(scores.entropies),
            is_top1=chosen_first(scores.is_top1).bool(),
            aux_loss=scores.router_loss,
        )
        reference = SimpleNamespace(log_probs=chosen_first(replies["reference"]))
        mask = pad(chosen_first(replies["mask"]).long(), (1, 0))  # TRL takes the first token for the prompt's
        inputs = {"input_ids": mask, "completion_mask": mask, "attention_mask": replies["tokens"]}
        with replaced(self, ref_model=lambda **_: reference):
            loss = trl.DPOTrainer.compute_loss(self, lambda **_: outputs, inputs)
        return self._part_of_step(loss, tokens_in_step)

"""The base of the trainers whose replies come with the data: SFT, DPO and reward models.

TRL keeps each loss and its metrics. We score the replies, and hand TRL a stand-in model that returns those scores.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1.config.checks import Unsupported, check_arguments, check_metric_name, refuse_unsupported, uses_peft
from open_r1.dataset.loading import EpochSampler, ExampleId, Rows, key_of
from open_r1.distributed import fsdp
from open_r1.distributed.interruptions import Interruptions
from open_r1.modeling.prompt import Group, full_length
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.rl.scorer import packs
from open_r1.runs.describe import describe_run
from open_r1.runs.options import completions_in_a_step, options_of
from open_r1.runs.setup import RunSetup
from open_r1.runs.summary import Batching, RunSummary
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import Pass
from open_r1.sharing.scoring import Scores
from open_r1.trainer.base import BaseTrainer
from open_r1.trainer.trl_bridge import is_overridden
from open_r1.utils.errors import UsageError
from open_r1.utils.patching import replaced

# What a loss needs beside the scores. Each is (replies, ...), with a row's replies next to each other.
ReplyBatch = dict[str, Tensor]

_UNSUPPORTED: Unsupported = {
    "truncation_mode": (("keep_start",), "nothing is cut; --max_length skips and reports longer rows"),
    "padding_free": ((False,), "rows are always packed without padding"),
    "chat_template_path": ((None,), "prompts take the checkpoint's own template, as in GRPO and evaluation"),
    "eos_token": ((None,), "a reply ends as the checkpoint's chat template ends it"),
    "pad_token": ((None,), "packed sequences have no padding"),
    "dataset_num_proc": ((None,), "rows are encoded as they are needed"),
    "activation_offloading": ((False,), "use --gradient_checkpointing and --max_tokens_per_pass"),
}
_TRL_ARGUMENTS = ("callbacks", "optimizers", "peft_config", "quantization_config")


class ScoredRows(list[LoadedRow]):
    """A micro-batch on its way through `compute_loss`."""

    def __init__(self, rows: Sequence[LoadedRow], scores: Scores, replies: ReplyBatch) -> None:
        super().__init__(rows)
        self.scores, self.replies = scores, replies


class Supervised(BaseTrainer):
    """Loads rows with their replies and scores those. A subclass gives `_loss`."""

    _metric_names: tuple[str, ...]  # of its validation, beside the loss
    _phases: tuple[str, ...] = ("loading",)
    _has_reference = False
    _writes_text = True
    _statistics: Any = ()  # the further `Scores` that its loss reads

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: Any = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        processing_class: Any = None,
        *,
        run_settings: Mapping[str, Any] | None = None,
        **trl_arguments: Any,
    ) -> None:
        args = args or self.config_class()
        if not isinstance(args, self.config_class):
            raise UsageError(f"`args` must be an open_r1.trainer.{self.config_class.__name__}, which cuts no prompt.")
        trl_arguments = {name: value for name, value in trl_arguments.items() if value is not None}
        if unknown := trl_arguments.keys() - _TRL_ARGUMENTS:
            raise UsageError(
                f"`{min(unknown)}` cannot be honoured. Of TRL's arguments, these can: {', '.join(_TRL_ARGUMENTS)}."
            )
        refuse_unsupported(args, _UNSUPPORTED)
        if not isinstance(eval_dataset, Mapping):
            check_metric_name(args, ["loss", *self._metric_names])
        self._check(args)
        if isinstance(model, str) and self._writes_text:
            refuse_reward_model(model)
        check_arguments(args, options_of(args), uses_peft(model, trl_arguments))
        self._run = run = RunSetup(
            self.command, model, processing_class, args, options_of(args), trl_arguments, run_settings or {}
        )
        self._interruptions = Interruptions(run.processes)
        self._prepare_turns(args)
        train, evaluation = run.check_rows(train_dataset, eval_dataset, max_length=args.max_length)
        rows, at_once = completions_in_a_step(args), args.per_device_train_batch_size * args.world_size
        if args.dataloader_drop_last and len(train) < at_once:
            raise UsageError(f"--dataloader_drop_last leaves none of {len(train)} rows for a batch of {at_once}.")
        run.identity.check_order({"the rows in a step": rows, "--dataloader_drop_last": args.dataloader_drop_last})

        given = {"train_dataset": train, "eval_dataset": evaluation, "data_collator": list, **trl_arguments}
        self._build(model, args, processing_class=run.setup.encoder.processor, **given)
        # We scale the loss. transformers counts a step's tokens only for a model that takes them.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = True
        head = HeadSettings(mini_batch_size=args.logit_computation_mini_batch_size, statistics=self._statistics)
        self._adopt_model(head, self._has_reference)
        self._start_records()

    def _summary(self) -> RunSummary:
        args, checked = self.args, self._run.rows.checked[0]
        rows, replies = completions_in_a_step(args), checked.examples.replies
        at_once = args.per_device_train_batch_size * args.world_size
        left_over = len(checked.usable) % at_once if args.dataloader_drop_last else 0
        batching = Batching(rows, rows * (replies.count if replies else 0), left_over)
        return describe_run(self._run, self.model, batching)

    def _check(self, args: Any) -> None:
        """Refuse this trainer's own flags."""

    def _prepare_turns(self, args: Any) -> None:
        """Tell the encoder of several turns, before it measures any row."""

    def _build(self, model: Any, args: Any, **trl_arguments: Any) -> None:
        """Call TRL's constructor."""
        super().__init__(model, args=args, **trl_arguments)

    # Rows

    def _prepare_dataset(self, dataset: Any, *trl_inputs: Any) -> Any:
        return dataset

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        return EpochSampler(self.train_dataset, 1, shuffle=self.args.shuffle_dataset, seed=self._run.data_seed)

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[Any, Tensor]:
        """Load a step's micro-batches of rows, and count its reply tokens."""
        self.meter.on_step_begin()
        example_ids = super().get_batch_samples(batches, count, device)[0]
        with self.meter.phase("loading"):
            loaded = [self._run.rows.load(micro_batch) for micro_batch in example_ids]
        self._run.rows.load_after(
            [example_id for part in example_ids for example_id in part], completions_in_a_step(self.args)
        )
        self._recorder.add_skipped(self.state, self._run.rows.newly_skipped())
        tokens = sum(len(reply) for rows in loaded for row in rows for reply in row.replies)
        tokens = sum(self._run.processes.gather(tokens)) if self.args.average_tokens_across_devices else tokens
        return loaded, torch.tensor(tokens, device=device)

    def _groups(self, rows: Sequence[LoadedRow]) -> list[Group]:
        return [Group(row.prompt, row.replies) for row in self._policy.with_features(rows, self.model)]

    def _reply_batch(self, rows: Sequence[LoadedRow], groups: Sequence[Group]) -> ReplyBatch:
        lengths = torch.tensor([len(reply) for group in groups for reply in group.completions])
        tokens = torch.tensor([len(row.prompt) + full_length(reply) for row in rows for reply in row.replies])
        mask = torch.arange(int(lengths.max())) < lengths.unsqueeze(1)
        return {"mask": mask.to(self.args.device), "tokens": tokens.to(self.args.device)}

    # The loss

    def _loss(self, scores: Scores, replies: ReplyBatch, tokens_in_step: Tensor | None) -> Tensor:
        """Return this micro-batch's part of its step's loss. Validation has no step, and passes every row."""
        raise NotImplementedError

    def _part_of_step(self, mean_loss: Tensor, tokens_in_step: Tensor | None) -> Tensor:
        return mean_loss if tokens_in_step is None else mean_loss / self.current_gradient_accumulation_steps

    def _is_separable(self, passes: Sequence[Pass]) -> bool:
        """Whether no reply's gradient depends on the score of one in another pass."""
        return len(passes) == 1 or not self._policy.scorer.splits_a_group(passes)

    def _train_on(self, model: nn.Module, rows: list[LoadedRow], num_items_in_batch: Any) -> Tensor:
        rows = self._prepare_inputs(rows)
        scorer, groups = self._policy.scorer, self._groups(rows)
        replies = self._reply_batch(rows, groups)
        self.meter.ask(groups, backward=True)
        passes = scorer.plan(groups)
        is_wrapped = any(is_overridden(self, name) for name in ("compute_loss", "_compute_loss") if hasattr(self, name))
        is_separable = not is_wrapped and self._is_separable(passes)
        for pack in packs(scorer, self._policy.learner(model), passes, Scores.blank(replies["mask"]), is_separable):
            with nullcontext() if pack.is_last else self._unlogged():
                scored = ScoredRows(rows, pack.scores, replies)
                loss = self.compute_loss(model, scored, num_items_in_batch=num_items_in_batch)
            pack.backward(loss)
        return loss.detach()

    def compute_loss(
        self, model: nn.Module, rows: Any, *options: Any, num_items_in_batch: Any = None, **_: Any
    ) -> Tensor:
        """Return the loss. Rows that a caller brings are scored first, with all passes holding their graphs at once."""
        if not isinstance(rows, ScoredRows):
            scorer, groups = replace(self._policy.scorer, keeps_prefills=False), self._groups(rows)
            replies = self._reply_batch(rows, groups)
            rows = ScoredRows(
                rows, scorer.all_at_once(Scores.blank(replies["mask"]), model, scorer.plan(groups)), replies
            )
        return self._loss(rows.scores, rows.replies, num_items_in_batch)

    def _unlogged(self) -> AbstractContextManager[None]:
        """Discard the metrics and the count of tokens that TRL's losses keep as they go."""
        metrics: Any = {"train": defaultdict(list), "eval": defaultdict(list)}
        return replaced(self, _metrics=metrics, _total_train_tokens=self._total_train_tokens)

    # Validation: one loss over all the rows, so that no number depends on the batches or counts a repeated row twice

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, example_ids: list[ExampleId], *trl_inputs: Any, **trl_options: Any
    ) -> Any:
        with self._interruptions.failing_together():
            rows = self._run.rows.load(example_ids)
        scorer, groups = self._policy.scorer, self._groups(rows)
        replies = self._reply_batch(rows, groups)
        scores = scorer.without_gradient(Scores.blank(replies["mask"]), model, scorer.plan(groups), in_full=True)
        both = replies | scores._replace(router_loss=scores.router_loss.expand(len(scores.values)))._asdict()
        for index, example_id in enumerate(example_ids):
            row = {name: values.chunk(len(rows))[index].to("cpu", copy=True) for name, values in both.items()}
            self._validated[key_of(example_id)[1]] = row
        return None, None, None

    @torch.no_grad()
    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self._validated: dict[int, ReplyBatch] = {}
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        fsdp.reshard(self.model)
        by_row = {index: row for share in self._run.processes.gather(self._validated) for index, row in share.items()}
        rows = [by_row[index] for index in sorted(by_row)]
        replies = {name: _joined([row[name] for row in rows]).to(self.args.device) for name in rows[0]}
        scores = Scores._make(replies.pop(name) for name in Scores._fields)
        with self._unlogged():
            loss = self._loss(scores._replace(router_loss=scores.router_loss.mean()), replies, None)
            metrics = {name: values[0] for name, values in self._metrics["eval"].items() if name != "num_tokens"}
        metrics["loss"] = loss.item()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output


def chosen_first(values: Tensor) -> Tensor:
    """Reorder from each pair together to TRL's order: all the chosen sides, then all the rejected ones."""
    return values.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return (
        torch.cat(list(parts)) if parts[0].dim() == 1 else pad_sequence([r for p in parts for r in p], batch_first=True)
    )

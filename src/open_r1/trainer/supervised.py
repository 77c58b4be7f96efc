"""The base of the trainers whose replies come with the data: SFT, DPO and reward models.

TRL keeps each loss and its metrics. We score the replies, and hand TRL a stand-in model that returns those scores.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1.engines import fsdp
from open_r1.errors import UsageError
from open_r1.flags import flag
from open_r1.modeling.prompt import Group
from open_r1.modeling.rows import LoadedRow
from open_r1.runs.summary import Batching
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.passes import Pass
from open_r1.sharing.scoring import Scores
from open_r1.trainer.checks import Unsupported, check_metric_name, refuse_unsupported
from open_r1.trainer.config import CommonOptions, completions_in_a_step, data_seed, older_names_allowed, options_of
from open_r1.trainer.core import Core
from open_r1.trainer.rows import EpochSampler, Handle, Rows, key_of

# What a loss needs beside the scores. Each is (replies, ...), with a row's replies next to each other.
ReplyBatch = dict[str, Tensor]

_UNSUPPORTED: Unsupported = {
    "truncation_mode": (("keep_start",), "nothing is cut; --max_length skips and reports longer rows"),
    "padding_free": ((False,), "rows are always packed without padding"),
    "chat_template_path": ((None,), "prompts take the checkpoint's own template, as in GRPO and evaluation"),
    "eos_token": ((None,), "a reply ends as the checkpoint's chat template ends it"),
    "pad_token": ((None,), "packed rows have no padding"),
    "dataset_num_proc": ((None,), "rows are encoded as they are needed"),
    "activation_offloading": ((False,), "use --gradient_checkpointing and --max_tokens_per_pass"),
}
_TRL_ARGUMENTS = ("callbacks", "optimizers", "peft_config", "quantization_config")


@dataclass
class ReplyOptions(CommonOptions):
    """Goes before TRL's config among a class's bases. Batch sizes count rows."""

    max_length: int | None = flag(None, "Skip and report rows with more tokens, reply included. Nothing is ever cut.")
    shuffle_dataset: bool = flag(True, "false takes the rows in the file's order.")
    chat_template_kwargs: dict[str, Any] | str | None = flag(None, "For the chat template, as a JSON object.")
    remove_unused_columns: bool = flag(False, "Columns are read by their names, so none is removed.")

    def __post_init__(self) -> None:
        self._settle()
        with older_names_allowed():
            super().__post_init__()  # type: ignore[misc]


class Supervised(Core):
    """A subclass gives `_loss`."""

    _metric_names: tuple[str, ...]  # of its validation, beside the loss
    _phases: tuple[str, ...] = ("loading",)
    _has_reference = False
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
        for name in trl_arguments.keys() - _TRL_ARGUMENTS:
            raise UsageError(
                f"`{name}` cannot be honoured. Of TRL's arguments, these can: {', '.join(_TRL_ARGUMENTS)}."
            )
        refuse_unsupported(args, _UNSUPPORTED)
        if not isinstance(eval_dataset, Mapping):
            check_metric_name(args, ["loss", *self._metric_names])
        self._check(args)
        self._settle_model(model, processing_class, args, options_of(args), trl_arguments)
        train, evaluation = self._settle_rows(args, train_dataset, eval_dataset, max_length=args.max_length)
        rows, at_once = completions_in_a_step(args), args.per_device_train_batch_size * args.world_size
        if args.dataloader_drop_last and len(train) < at_once:
            raise UsageError(f"--dataloader_drop_last leaves none of {len(train)} rows for a batch of {at_once}.")
        self._settle_layout(args, {"the rows in a step": rows, "--dataloader_drop_last": args.dataloader_drop_last})

        given = {"train_dataset": train, "eval_dataset": evaluation, "data_collator": list, **trl_arguments}
        self._build(model, args, processing_class=self._setup.encoder.processor, **given)
        # We scale the loss, since each pass has its own backward pass. transformers before 5.19 reads the second.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = True
        self._adopt_model(self._has_reference)
        self._head = HeadSettings(mini_batch_size=args.logit_computation_mini_batch_size, statistics=self._statistics)
        replies = self._rows.screened[0].examples.replies
        left_over = len(train) % at_once * args.dataloader_drop_last
        self._start_records(run_settings or {}, Batching(rows, rows * (replies.count if replies else 0), left_over))

    def _check(self, args: Any) -> None:
        """Refuse this trainer's own flags."""

    def _build(self, model: Any, args: Any, **trl_arguments: Any) -> None:
        """TRL's constructor."""
        super().__init__(model, args=args, **trl_arguments)

    # Rows

    def _prepare_dataset(self, dataset: Any, *trl_inputs: Any) -> Any:
        return dataset

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        self._order = EpochSampler(self.train_dataset, 1, shuffle=self.args.shuffle_dataset, seed=data_seed(self.args))
        return self._order

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[Any, Tensor]:
        """A step's micro-batches of rows, and its number of reply tokens."""
        self.meter.on_step_begin()
        handles = super().get_batch_samples(batches, count, device)[0]
        with self.meter.phase("loading"):
            loaded = [self._rows.load(own) for own in handles]
        indexes = [key_of(handle)[1] for own in handles for handle in own]
        self._rows.load_ahead(self._order.following(indexes, completions_in_a_step(self.args)))
        self._recorder.add_skipped(self.state, self._rows.newly_skipped())
        tokens = sum(len(reply) for rows in loaded for row in rows for reply in row.replies)
        tokens = sum(self._processes.gather(tokens)) if self.args.average_tokens_across_devices else tokens
        return loaded, torch.tensor(tokens, device=device)

    def _groups(self, rows: Sequence[LoadedRow]) -> list[Group]:
        return [Group(row.prompt, row.replies) for row in self._with_features(rows, self.model)]

    def _describe(self, rows: Sequence[LoadedRow], groups: Sequence[Group]) -> ReplyBatch:
        lengths = torch.tensor([len(reply) for group in groups for reply in group.completions])
        tokens = torch.tensor([len(row.prompt) + len(reply) for row in rows for reply in row.replies])
        mask = torch.arange(int(lengths.max())) < lengths.unsqueeze(1)
        return {"mask": mask.to(self.args.device), "tokens": tokens.to(self.args.device)}

    # The loss

    def _loss(self, scores: Scores, replies: ReplyBatch, tokens_in_step: Tensor | None) -> Tensor:
        """This micro-batch's part of its step's loss. In validation there is no step, and it is given every row."""
        raise NotImplementedError

    def _part_of_step(self, mean_loss: Tensor, tokens_in_step: Tensor | None) -> Tensor:
        return mean_loss if tokens_in_step is None else mean_loss / self.current_gradient_accumulation_steps

    def _couples_passes(self, passes: Sequence[Pass], rows: int) -> bool:
        """Whether a reply's gradient depends on the score of one in another pass."""
        return sum(len(own.groups) for own in passes) > rows

    def compute_loss(self, model: nn.Module, rows: Any, *options: Any, num_items_in_batch: Any = None) -> Tensor:
        groups = self._groups(rows)
        replies = self._describe(rows, groups)
        self.meter.ask(groups, backward=True)
        passes, scores = self._scorer.plan(groups), Scores.blank(replies["mask"])
        if len(passes) > 1 and any(self._processes.gather(self._couples_passes(passes, len(rows)))):
            with torch.no_grad():
                scores = self._scorer.without_gradient(scores, self.model, self._scorer.plan(groups), in_full=True)
        return self._scorer.loss(
            scores, self._learner(model), passes, lambda scores, _: self._loss(scores, replies, num_items_in_batch)
        )

    # Validation: one loss over all the rows, so that no number depends on the batches or counts a repeated row twice

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, handles: list[Handle], *trl_inputs: Any, **trl_options: Any) -> Any:
        rows = self._rows.load(handles)
        groups = self._groups(rows)
        replies = self._describe(rows, groups)
        passes = self._scorer.plan(groups)
        scores = self._scorer.without_gradient(Scores.blank(replies["mask"]), model, passes, in_full=True)
        both = replies | scores._replace(router_loss=scores.router_loss.expand(len(scores.values)))._asdict()
        for place, handle in enumerate(handles):
            own = {name: values.chunk(len(rows))[place].to("cpu", copy=True) for name, values in both.items()}
            self._validated[key_of(handle)[1]] = own
        return None, None, None

    @torch.no_grad()
    def evaluation_loop(self, dataloader: Any, *arguments: Any, metric_key_prefix: str = "eval", **options: Any) -> Any:
        self._validated: dict[int, ReplyBatch] = {}
        output = super().evaluation_loop(dataloader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        fsdp.reshard(self.model)
        by_row = {index: row for own in self._processes.gather(self._validated) for index, row in own.items()}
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
    """From each pair together to TRL's order: all the chosen sides, then all the rejected ones."""
    return values.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return (
        torch.cat(list(parts)) if parts[0].dim() == 1 else pad_sequence([r for p in parts for r in p], batch_first=True)
    )

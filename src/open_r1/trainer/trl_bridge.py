"""Subclasses written for `trl.GRPOTrainer`: they get TRL's result, or an error that names the function to use.

The step comes through here only if one of TRL's methods is overridden. Those methods then see rows as dicts and
batches as padded tensors, and what they change is read back. No completion is skipped, and `compute_loss` is called
once for each micro-batch, however many passes that takes.
"""

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
import trl
from peft.tuners.tuners_utils import BaseTunerLayer
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from open_r1.data.chats import place_media, tidy_chat
from open_r1.data.columns import ColumnNames
from open_r1.data.images import image_sources
from open_r1.dataset.loading import ExampleId, example_id_in
from open_r1.distributed import zero3
from open_r1.modeling.rows import LoadedRow
from open_r1.rl.buffer import Batch, assign_tensors, to_tensors
from open_r1.rl.scorer import blank_scores, plan_passes
from open_r1.rl.step import Step
from open_r1.rl.types import LossInputs, RolloutBatch, Trajectory, TrajectoryGroup, trajectories_of
from open_r1.sharing.scoring import Scores
from open_r1.utils.errors import UsageError

if TYPE_CHECKING:
    from open_r1.trainer.grpo_trainer import GRPOTrainer

Images = list[list[Image]] | None  # by completion; None if no prompt has any

_PARTS_OF_TRLS_LOSS = ("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights")
_OF_THE_LOSS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies", *_PARTS_OF_TRLS_LOSS)
_OF_ROLLOUTS = ("_prepare_inputs", "_generate_and_score_completions", "_generate_single_turn")
_NEVER_CALLED = {
    "_tokenize_prompts": "Edit the prompts in `_generate_and_score_completions`, or use --question_template",
    "_generate": "Override `_generate_single_turn`",
    "_get_image_inputs": "Use --images_func, or --max_pixels",
}
_OF_TRLS_TOOL_LOOP = ("_generate_single_turn", "_tool_call_loop", "_get_tool_suffix_ids")
_MEMBERS = "open_r1_trajectories"  # in a batch: each completion's group and trajectory
_NOT_USERS = tuple(f"{Path(inspect.getfile(code)).parent}/" for code in (trl, transformers, torch))
_NOT_USERS += (f"{Path(__file__).parent}/",)


def is_overridden(trainer: transformers.Trainer, name: str) -> bool:
    """Whether a method comes from a user's code: a subclass, a mixin or an assignment."""

    def is_users(function: Any) -> bool:
        return not getattr(getattr(function, "__code__", None), "co_filename", "").startswith(_NOT_USERS)

    return is_users(inspect.unwrap(getattr(trainer, name), stop=is_users))  # a library's decorator may hide theirs


def make_fused_head_copyable(model: nn.Module) -> None:
    """Make a deep copy of the model run its own weights. TRL's fused `forward` closes over the original's."""
    plain: Any = model.forward
    while hasattr(plain, "__code__") and plain.__code__.co_name == "_fused_forward":
        plain = inspect.getclosurevars(plain).nonlocals["original_forward"]
    model.forward = functools.partial(_plain_or_fused, plain, model.forward)  # `deepcopy` binds both to the copy


def _plain_or_fused(plain: Any, fused: Any, *inputs: Any, fused_lm_head: bool = False, **options: Any) -> Any:
    return fused(*inputs, fused_lm_head=True, **options) if fused_lm_head else plain(*inputs, **options)


def refuse_unreached_overrides(trainer: transformers.Trainer, has_turns: bool) -> None:
    for name, advice in _NEVER_CALLED.items():
        if is_overridden(trainer, name):
            raise UsageError(f"`{name}` is overridden, and this trainer never calls it. {advice}.")
    for name in _OF_TRLS_TOOL_LOOP:
        if has_turns and is_overridden(trainer, name):
            raise UsageError(f"`{name}` is overridden, and turns are sampled without it. Use --environment.")
    hooks = {*_OF_THE_LOSS, *_OF_ROLLOUTS, "training_step", "prediction_step", "_calculate_rewards"}
    packages = [(kind, kind.__module__.partition(".")[0]) for kind in type(trainer).__mro__]
    for kind, package in itertools.dropwhile(lambda pair: pair[1] != "open_r1", packages):
        if package not in ("open_r1", "trl", "transformers") and (hidden := hooks & vars(kind).keys()):
            raise UsageError(
                f"`{kind.__name__}.{min(hidden)}` would never be called. Put {kind.__name__} first among the bases."
            )


class Bridge(Step):
    """The step, with each of its stages passed through the trainer's method for it."""

    def __init__(self, trainer: "GRPOTrainer", step: Step) -> None:
        super().__init__(**{part.name: getattr(step, part.name) for part in fields(Step)})
        self.rollouts, self.balancer = copy.copy(step.rollouts), None
        if self.rollouts.run.interaction is None:
            self.rollouts.sample = self._sample
        self.rollouts.grades_early = False
        self.rollouts.regrades_kept_groups = is_overridden(trainer, "_calculate_rewards")
        refuse_unreached_overrides(trainer, has_turns=self.rollouts.run.interaction is not None)
        self.overridden = {name for name in (*_OF_THE_LOSS, *_OF_ROLLOUTS) if is_overridden(trainer, name)}
        self.changes_loss = not self.overridden.isdisjoint(_OF_THE_LOSS)
        self._takes_trls_loss = not self.overridden.isdisjoint(_PARTS_OF_TRLS_LOSS)
        functions = self.objective.functions
        ours = functions.loss_func, functions.policy_loss, functions.token_weight_func, not self.objective.has_kl_term
        if self._takes_trls_loss and (any(ours) or trainer.use_vllm):
            raise UsageError(f"{', '.join(_PARTS_OF_TRLS_LOSS)} are not called in this run. Use --loss_func.")
        if self.changes_loss and functions.loss_reads_contrast:
            raise UsageError("A subclass's loss gets no `contrast_log_probs`. Put all of it in --loss_func.")
        self._trainer = trainer
        self._in_sampling: Sequence[TrajectoryGroup] = ()
        self._offered: list[TrajectoryGroup] = []  # the groups that were last shown as rows
        self._rows: list[dict[str, Any]] = []
        self._as_shown = weakref.WeakKeyDictionary[RolloutBatch, Batch]()  # edits in place last, as they do in TRL
        self._prepared: Batch = {}
        self._batch: RolloutBatch | None = None  # the latest that was shown or read
        self._scores: tuple[Any, Scores] | None = None  # that `learn` will backpropagate, after their `_conditions`

    # The step, through the trainer's methods

    def next_micro_batch(self, rows: Sequence[ExampleId]) -> RolloutBatch:
        if not self.policy.is_training or self.buffer.is_used_up:
            self._offer(self.rollouts.next_groups(rows))
        elif not self._rows:  # resumed among rollouts in use
            self._offer(self.rollouts.load(rows))
        self._prepared = self._trainer._prepare_inputs(self._rows)
        return self._read(self._prepared)

    def learn(self, model: nn.Module, micro_batch: RolloutBatch) -> Tensor:
        if not self.changes_loss:
            return super().learn(model, micro_batch)
        for pack in self.policy.packs(model, micro_batch, is_separable=False, reads_masked=True):
            self._scores = _conditions(model, micro_batch), pack.scores
            loss = self._trainer.compute_loss(model, self._prepared, num_items_in_batch=None)
            self._scores = None
            pack.backward(loss)
        return loss.detach()

    def _sample(self, groups: Sequence[TrajectoryGroup]) -> None:
        self._in_sampling, trajectories = groups, trajectories_of(groups)
        prompt_ids = [trajectory.prompt.token_ids.tolist() for trajectory in trajectories]
        size = self.rollouts.context.group_size
        token_ids, log_probs, _ = self._trainer._generate_single_turn(prompt_ids, _images_of(trajectories), size)
        for index, (trajectory, tokens) in enumerate(zip(trajectories, token_ids, strict=True)):
            self.rollouts.sampler.set_tokens(trajectory, tokens, log_probs and log_probs[index])

    # What those methods do, beneath a subclass

    def prepare_inputs(self, rows: Any) -> Batch:
        if not self.policy.is_training:
            return self._trainer._generate_and_score_completions(rows)
        if self.buffer.is_used_up:
            self.buffer.fill(self._read(self._trainer._generate_and_score_completions(rows)))
        self._batch = micro_batch = self.buffer.micro_batch()
        if micro_batch not in self._as_shown:
            self._as_shown[micro_batch] = self._show(micro_batch)
        return self._as_shown[micro_batch]

    def generate_and_score_completions(self, rows: Sequence[dict[str, Any]]) -> Batch:
        inputs = self._show(self.roll_out(self._groups_of(rows)))
        if "_get_per_token_logps_and_entropies" in self.overridden:
            with torch.no_grad():
                if "old_per_token_logps" in inputs:
                    inputs["old_per_token_logps"] = self._ask_for_scores(self._trainer.model, inputs)[0]
                if "ref_per_token_logps" in inputs:
                    second = self._trainer.ref_model
                    with self.policy.reference_in_use() if second is None else nullcontext(second) as model:
                        inputs["ref_per_token_logps"] = self._ask_for_scores(model, inputs)[0]
        return inputs

    def generate_single_turn(self, prompt_ids: Sequence[Sequence[int]], images: Images) -> tuple[Any, Any, None]:
        trajectories = trajectories_of(groups := self._in_sampling)
        if not _are_their_prompts(trajectories, prompt_ids, images):
            raise UsageError(
                "`_generate_single_turn` cannot take other prompts or images. Edit the rows in "
                "`_generate_and_score_completions`, or use --images_func."
            )
        self.rollouts.sampler.sample(groups)
        log_probs = [one.vllm_log_probs.tolist() for one in trajectories if one.vllm_log_probs is not None]
        return [list(one.token_ids) for one in trajectories], log_probs or None, None

    def compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        batch = self._read(inputs)
        if self._takes_trls_loss:
            return trl.GRPOTrainer._compute_loss(self._trainer, model, inputs)
        outer, self._scores = self._scores, (_conditions(model, batch), scores := self._policy_scores(model, batch))
        flags = {"compute_entropy": True, "compute_aux_loss": self._trainer.aux_loss_enabled}
        log_probs, entropies, router_loss = self._ask_for_scores(model, inputs, **flags)
        self._scores = outer
        scores = scores._replace(log_probs=log_probs, entropies=entropies)
        loss_inputs = LossInputs.of(batch, [True] * len(log_probs), self.policy.device)
        loss = self.objective(loss_inputs, scores if router_loss is None else scores._replace(router_loss=router_loss))
        self.rollouts.sampler.report(self.objective.metrics(loss_inputs, loss))
        return loss.total

    def get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Images = None,
        sampling_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        trainer, batch = self._trainer, self._batch
        if sampling_mask is not None:
            raise UsageError("`sampling_mask` cannot be honoured: scores are over all tokens. Use --loss_func.")
        if batch is None or not _are_its_inputs(batch, input_ids, attention_mask, logits_to_keep, images):
            raise UsageError(
                "`_get_per_token_logps_and_entropies` scores only the batch's own tokens, with its `images`. "
                "For other images use --images_func, and for another loss --loss_func."
            )
        if model is trainer.ref_model and not compute_entropy:
            return self.policy.reference_log_probs(batch).to(self.policy.device), None, None
        if trainer.accelerator.unwrap_model(model) is not trainer.accelerator.unwrap_model(trainer.model):
            raise UsageError(
                "`_get_per_token_logps_and_entropies` gives only the policy's scores and the reference's log-probs. "
                "Call another model in --token_advantage_func."
            )
        scores = self._policy_scores(model, batch)
        return (
            scores.log_probs,
            scores.entropies if compute_entropy else None,
            scores.router_loss if compute_aux_loss else None,
        )

    def _ask_for_scores(self, model: nn.Module, inputs: Batch, **flags: Any) -> Any:
        ids, mask = (torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
        width, images = inputs["completion_ids"].size(1), inputs.get("images")
        return self._trainer._get_per_token_logps_and_entropies(model, ids, mask, width, images=images, **flags)

    def _policy_scores(self, model: nn.Module, batch: RolloutBatch) -> Scores:
        """Score the batch, unless the scores that `learn` will backpropagate are the ones asked for."""
        if self._scores is not None and self._scores[0] == _conditions(model, batch):
            return self._scores[1]
        scorer, blank = replace(self.policy.scorer, keeps_prefills=False), blank_scores(batch, self.policy.device)
        passes = plan_passes(scorer, batch, reads_masked=True)
        if torch.is_grad_enabled():
            return scorer.all_at_once(blank, model, passes)
        with zero3.trace_set_aside(self._trainer.model_wrapped):
            return scorer.all_at_once(blank, self._trainer.model, passes)

    # Batches, to TRL's form and back

    def _show(self, batch: RolloutBatch) -> Batch:
        self._batch, padding = batch, self._trainer._tokenizer.pad_token_id
        token_ids = [trajectory.prompt.token_ids for trajectory in batch.trajectories]
        inputs = to_tensors(batch, padding) | {
            "prompt_ids": pad_sequence(token_ids, True, padding, padding_side="left"),
            "prompt_mask": pad_sequence(list(map(torch.ones_like, token_ids)), True, padding_side="left"),
            _MEMBERS: [(group, trajectory) for group in batch.groups for trajectory in group.trajectories],
        }
        inputs = {
            name: value.to(self.policy.device) if isinstance(value, Tensor) else value for name, value in inputs.items()
        }
        if images := _images_of(batch.trajectories):
            inputs["images"] = images
        return inputs

    def _read(self, inputs: Batch) -> RolloutBatch:
        """Return a copy of the batch that `inputs` was made from, with every edit."""
        members, count = inputs.get(_MEMBERS, ()), len(inputs["completion_ids"])
        if len(members) != count:
            raise UsageError(
                f"A batch must keep `{_MEMBERS}`, with an entry for each completion. Or use --next_rows_func."
            )
        mask = inputs["completion_mask"].cpu()
        is_binary = all(((part == 0) | (part == 1)).all() for part in (mask, inputs.get("tool_mask", mask)))
        if not is_binary or _has_holes(mask):
            raise UsageError(
                "`completion_mask` is also the attention mask, so it can only cut a completion short. To leave tokens "
                "out of the loss or to weigh them, use --token_weight_func."
            )
        if inputs["advantages"].shape not in ((count,), (count, 1), mask.shape):
            raise UsageError(
                f"`advantages` must have the shape ({count},) or {tuple(mask.shape)}. See --advantage_func."
            )

        groups: list[TrajectoryGroup] = []
        for index, ((group, trajectory), ids) in enumerate(
            zip(members, inputs["completion_ids"].tolist(), strict=True)
        ):
            length, sampled = max(int(mask[index].sum()), 1), trajectory.token_ids
            length = max(length, len(sampled)) if ids[: len(sampled)] == sampled else length
            if index == 0 or group is not members[index - 1][0]:
                groups.append(replace(group, trajectories=[]))
            groups[-1].trajectories.append(edited := replace(trajectory))
            edited.replace_tokens(ids[:length])
        batch = RolloutBatch(groups, list(self._batch.loss_tokens) if self._batch else [])
        if not _are_its_prompts(batch, inputs["prompt_ids"], inputs["prompt_mask"], inputs.get("images")):
            raise UsageError(
                "A batch's prompts and images cannot change once it is sampled. Edit the `inputs` of "
                "`_generate_and_score_completions`, or use --images_func with --score_original_images."
            )
        assign_tensors(batch, {name: value for name, value in inputs.items() if name not in (_MEMBERS, "images")})
        self._batch = batch
        return batch

    # Rows, to TRL's form and back

    def _offer(self, groups: list[TrajectoryGroup]) -> None:
        self._offered = groups
        self._rows = [_as_columns(one.row) | group.example_id for group in groups for one in group.trajectories]

    def _groups_of(self, rows: Sequence[dict[str, Any]]) -> list[TrajectoryGroup]:
        """Return the groups to sample, with every edit. Completions whose edits are equal share their prompt again."""
        offered = [group.example_id for group in self._offered for _ in group.trajectories]
        example_ids: list[Any] = list(map(example_id_in, rows))
        if None in example_ids and len(rows) != len(offered):
            raise UsageError("`_generate_and_score_completions` takes only the data's own rows. Use --next_rows_func.")
        is_offered = None in example_ids or example_ids == offered
        groups, self._offered = self._offered if is_offered else self.rollouts.load(example_ids), []
        given = iter(rows)
        for group in groups:
            known: list[tuple[Any, LoadedRow]] = []
            for trajectory, columns in zip(group.trajectories, given, strict=False):
                if columns != example_id_in(columns):  # it is more than an example id
                    trajectory.row = _edited(trajectory.row, columns, known, self.rollouts.run.rows.altered)
            if known and self.rollouts.run.options.dynamic_sampling and self.policy.is_training:
                raise UsageError("--dynamic_sampling draws further rows, which would not be edited. Use --images_func.")
        return groups


def _as_columns(row: LoadedRow) -> dict[str, Any]:
    """Return the row as TRL would give it, with a prompt and images that are the caller's to change."""
    prompt, written = row.example.prompt, row.example.columns.get("prompt")
    if isinstance(written, list) and _placed(written, row, len(row.images)) == prompt:
        prompt = written  # whose content may be a plain string
    columns = {**row.reward_columns, "prompt": prompt}
    return columns | {name: copy.deepcopy(columns[name]) for name in ("prompt", "image", "images") if name in columns}


def _placed(prompt: Any, row: LoadedRow, image_count: int) -> Any:
    counts = {"image": image_count} | ({"video": len(row.videos)} if row.videos else {})
    return prompt if isinstance(prompt, str) else place_media(tidy_chat(prompt)[0], counts)


def _edited(
    row: LoadedRow, columns: dict[str, Any], known: list[tuple[Any, LoadedRow]], altered: Callable[..., LoadedRow]
) -> LoadedRow:
    """Apply a subclass's edits to a row. `known` has the group's altered rows so far, by their prompt and images."""
    before, prompt = _as_columns(row), columns["prompt"]
    changed = [name for name in ("images", "image") if name in columns and columns[name] != before.get(name)]
    cell = columns[changed[0]] if changed else row.images if columns.keys() & {"images", "image"} else []
    inline = tidy_chat(prompt)[1].get("image") if prompt != before["prompt"] and not isinstance(prompt, str) else None
    images = list(image_sources(inline or cell, Path()))
    if prompt == before["prompt"]:
        for name in ColumnNames().question:
            if columns.get(name, before.get(name)) != before.get(name):
                raise UsageError(
                    f"The column {name} is already in the prompt. Edit `prompt`, or use --question_template."
                )
    if (prompt, images) != (before["prompt"], row.images):
        if not any(content == (prompt, images) for content, _ in known):
            with row.example.place.named_in_errors():
                placed = _placed(prompt, row, len(images))
            known.append(((prompt, images), altered(row, images, placed)))
        row = next(seen for content, seen in known if content == (prompt, images))
    of_images = ("image", "images", "original_image_sizes", "seen_image_sizes")
    edits = {
        name: value for name, value in columns.items() if name not in (*of_images, *(example_id_in(columns) or ()))
    }
    return replace(row, reward_columns=row.reward_columns | edits)


def _tokens_of(batch: RolloutBatch) -> list[list[int]]:
    return [trajectory.token_ids for trajectory in batch.trajectories]


def _conditions(model: nn.Module, batch: RolloutBatch) -> Any:
    """Return what scores depend on. Other weights may be swapped in unseen, but then no gradient is asked for."""
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    adapters = [(layer.disable_adapters, list(layer.active_adapters)) for layer in layers]
    return _tokens_of(batch), batch.width, adapters, model.training, torch.is_grad_enabled()


def _has_holes(mask: Tensor) -> bool:
    return bool((mask[:, 1:] > mask[:, :-1]).any())


def _images_of(trajectories: Sequence[Trajectory]) -> Images:
    """Return each completion's images as TRL lists them. They are copies, so that an edit in place is noticed."""
    originals = {id(image): image for trajectory in trajectories for image in trajectory.row.images}
    copies = {key: image.copy() for key, image in originals.items()}
    return [[copies[id(image)] for image in trajectory.row.images] for trajectory in trajectories] if copies else None


def _are_their_prompts(trajectories: Sequence[Trajectory], ids: Sequence[Sequence[int]], images: Images) -> bool:
    if list(map(list, ids)) != [trajectory.prompt.token_ids.tolist() for trajectory in trajectories]:
        return False
    given = [own or [] for own in images or [[]] * len(trajectories)]
    if list(map(len, given)) != [len(trajectory.row.images) for trajectory in trajectories]:
        return False
    originals = (image for trajectory in trajectories for image in trajectory.row.images)
    pairs = {(id(a), id(b)): (a, b) for a, b in zip(itertools.chain(*given), originals, strict=True)}
    return all(isinstance(a, Image) and (a.size, a.tobytes()) == (b.size, b.tobytes()) for a, b in pairs.values())


def _are_its_prompts(batch: RolloutBatch, ids: Tensor, mask: Tensor, images: Images) -> bool:
    given = [row[is_token].tolist() for row, is_token in zip(ids.cpu(), mask.cpu().bool(), strict=True)]
    return _are_their_prompts(batch.trajectories, given, images)


def _are_its_inputs(batch: RolloutBatch, ids: Tensor, mask: Tensor, width: int, images: Images) -> bool:
    if width != batch.width or not _are_its_prompts(batch, ids[:, :-width], mask[:, :-width], images):
        return False
    given = zip(ids[:, -width:].tolist(), _tokens_of(batch), strict=True)
    return not _has_holes(mask[:, -width:].long()) and all(row[: len(tokens)] == tokens for row, tokens in given)

"""The model in training, with what scores beside it: the reference, and a frozen vision tower's features."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import use_adapter

from open_r1.distributed import fsdp, zero3
from open_r1.modeling.parameters import vision_parameters
from open_r1.modeling.prompt import Transcript, observations_of
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.scalar import has_scalar_head
from open_r1.modeling.spill import Spill
from open_r1.patches import fix_gradient_dtypes
from open_r1.rl.reference import Reference
from open_r1.rl.scorer import Learner, Pack, Prefills, Scorer, blank_scores, packs, plan_passes
from open_r1.rl.types import RolloutBatch, Trajectory
from open_r1.runs.checkpoints import holds_reference
from open_r1.runs.meter import StepMeter
from open_r1.runs.model_setup import prefill_can_keep_its_graph
from open_r1.runs.options import RolloutOptions
from open_r1.runs.setup import RunSetup
from open_r1.sharing.features import FeatureCache, Shown
from open_r1.sharing.head import HeadSettings, TeacherTargets
from open_r1.sharing.transfers import to_device
from open_r1.utils.patching import replaced

logger = logging.getLogger(__name__)


def bare_model(model: nn.Module, accelerator: Accelerator) -> PreTrainedModel:
    """Return the transformers model inside a backend's wrapper and an adapter."""
    unwrapped = accelerator.unwrap_model(model)
    return unwrapped.get_base_model() if is_peft_model(unwrapped) else unwrapped


class Policy:
    """The model in training. `models` gives it as it is and as its backend wraps it, since a loop may wrap it later."""

    def __init__(
        self,
        run: RunSetup,
        accelerator: Accelerator,
        models: Callable[[], tuple[nn.Module, nn.Module]],
        head: HeadSettings,
        meter: StepMeter,
        has_router_loss: bool = False,
        learning_rate: Callable[[], float] | None = None,  # for optimizers that update in the backward pass
    ) -> None:
        self.accelerator, self.head, self.meter, self.device = accelerator, head, meter, run.args.device
        self.reference: Reference | None = None  # unless it is the policy without its adapter, or there is none
        self.features: FeatureCache | None = None
        self.prefills: Prefills = {}  # that sampling left for the next micro-batch
        self._run, self._models = run, models
        self._has_router_loss, self._learning_rate = has_router_loss, learning_rate

    @property
    def model(self) -> nn.Module:
        return self._models()[0]

    @property
    def wrapped(self) -> nn.Module:
        return self._models()[1]

    @property
    def bare(self) -> PreTrainedModel:
        return bare_model(self.model, self.accelerator)

    @property
    def is_training(self) -> bool:
        return self.model.training

    def start(self, has_whole_tower: bool, teacher_caches_features: bool = False) -> None:
        """Decide whether to cache vision features. Call it after the weights are cast and any layers are frozen.

        Ranks differ in which features they already have, so the tower must run where its weights are whole.
        """
        sharing, options = self._run.setup.sharing, self._run.options
        self.features, self.prefills = None, {}
        if sharing is not None and has_whole_tower and vision_is_frozen(self.bare):
            is_same = self.reference is None or self.reference.has_the_policys(vision_parameters(self.bare))
            if all(self._run.processes.gather(is_same)):
                self.features = FeatureCache(sharing.family, options.vision_cache_gb * 1e9, self.meter.count_images)
        is_used = self.features is not None or teacher_caches_features
        if not is_used and options.vision_cache_gb != RolloutOptions.vision_cache_gb:
            logger.warning(
                "--vision_cache_gb has no effect. It needs the shared path and a frozen vision tower that the "
                "reference has too; and, with sharded weights, sampling on gathered ones without vLLM."
            )
        self.__dict__.pop("scorer", None)

    # Training

    def packs(
        self,
        model: nn.Module,
        batch: RolloutBatch,
        wanted: Sequence[bool] | None = None,
        is_separable: bool = True,
        with_contrast: bool = False,
        reads_masked: bool = False,
    ) -> Iterator[Pack]:
        """Score a micro-batch for its loss. A completion that is not `wanted` keeps the scores that it already has."""
        if with_contrast:  # one batch of twice the size, so that one backward pass goes through both prompts
            both = RolloutBatch([*batch.groups, *batch.under_contrast_images().groups], width=batch.width)
            return map(Pack.with_contrast_apart, self.packs(model, both, None, is_separable))
        given = {"log_probs": batch.padded("old_log_probs"), "entropies": batch.padded("sampled_entropies")}
        known = {name: to_device(scores, self.device) for name, scores in given.items() if scores is not None}
        passes = plan_passes(self.scorer, batch, wanted, reads_masked)
        prefills, self.prefills = self.prefills, {}
        scores = blank_scores(batch, self.device)._replace(**known)
        return packs(self.scorer, self.learner(model), passes, scores, is_separable, prefills)

    def compared_with(self, teacher: TeacherTargets) -> AbstractContextManager[None]:
        """Compute each token's divergence from the teacher too, inside this context."""
        return replaced(self, scorer=replace(self.scorer, head=replace(self.scorer.head, teacher=teacher)))

    def learner(self, model: nn.Module) -> Learner:
        accelerator = self.accelerator
        options: dict[str, Any] = {} if self._run.backend.zero_stage is None else {"scale_wrt_gas": False}
        if self._run.args.optim in ("lomo", "adalomo") and self._learning_rate and self.is_training:
            options["learning_rate"] = self._learning_rate()

        @contextmanager
        def accumulating() -> Iterator[None]:
            """Only add up gradients: take no step and, under DDP, make no reduction."""
            no_reduction = accelerator.no_sync(model) if self._run.backend.is_plain else nullcontext()
            with no_reduction, replaced(accelerator, sync_gradients=False):
                yield

        backward = functools.partial(accelerator.backward, **options)
        return Learner(model, accumulating, backward, accelerator.sync_gradients)

    # Scoring without a gradient

    def log_probs(self, batch: RolloutBatch, wanted: Sequence[bool] | None = None) -> Tensor:
        """Return the policy's log-probs as (completions, width) on the CPU, with 0 for those that are not `wanted`."""
        with self.meter.phase("reference"), self._outside_training():
            return self._log_probs(self.model, batch, wanted)

    def reference_log_probs(self, batch: RolloutBatch) -> Tensor:
        with (
            self.meter.phase("reference"),
            self._outside_training() if self.reference is None else nullcontext(),
            self.reference_in_use() as model,
        ):
            return self._log_probs(model, batch, None)

    @torch.no_grad()
    def _log_probs(self, model: nn.Module, batch: RolloutBatch, wanted: Sequence[bool] | None) -> Tensor:
        """Score a micro-batch at a time, since that is what is known to fit."""
        count, size = len(batch.trajectories), self._run.args.per_device_train_batch_size
        parts, start = [], 0
        for part in batch.split(count // size if self.is_training and count % size == 0 else 1):
            span = slice(start, start := start + len(part.trajectories))
            passes = plan_passes(self.scorer, part, wanted and wanted[span])
            parts.append(self.scorer.without_gradient(blank_scores(part, self.device), model, passes).log_probs)
        return torch.cat(parts).cpu()

    @contextmanager
    def _outside_training(self) -> Iterator[None]:
        with (
            disable_gradient_checkpointing(self.model, self._run.args.gradient_checkpointing_kwargs),
            zero3.trace_set_aside(self.wrapped),
        ):
            yield

    @functools.cached_property
    def scorer(self) -> Scorer:
        return self.make_scorer(self.features is not None, has_logits=not has_scalar_head(self.bare))

    def make_scorer(self, has_features: bool, has_logits: bool) -> Scorer:
        run, sharing, encoder, dummy_prompt = self._run, self._run.setup.sharing, self._run.setup.encoder, None
        calls_tower = not has_features and run.shows_media
        if not run.backend.is_plain:
            dummy_prompt = encoder.smallest_image_prompt() if calls_tower else encoder.encode(".")
        router_loss = self._has_router_loss
        can_keep = sharing is not None and prefill_can_keep_its_graph(run.args) and not router_loss
        return Scorer(
            sharing if sharing is None or calls_tower else replace(sharing, dummy_prompt=None),
            self.head,
            run.options.max_tokens_per_pass,
            run.processes,
            self.meter,
            self.accelerator.autocast,
            dummy_prompt,
            keeps_prefills=can_keep and run.options.reuse_prefill and run.sp_group is None,
            router_loss=router_loss,
            sp_group=run.sp_group,
            has_logits=has_logits,
        )

    def with_features(self, rows: Sequence[LoadedRow], model: nn.Module) -> list[LoadedRow]:
        """Attach a frozen tower's features to the rows, if there is one. Those that shared a prompt still do."""
        if self.features is None:
            return list(rows)
        attached = self._attached(model, [row.prompt for row in rows])
        return [
            replace(row, prompt=attached[row.prompt], replies=self._with_seen_observations(row.replies, model))
            for row in rows
        ]

    def attach_to_observations(self, trajectories: Sequence[Trajectory], model: nn.Module) -> None:
        spill = next((one.episode.encoder.spill for one in trajectories if one.episode), None)  # with sampling's
        seen = [part for one in trajectories for _, part in (*one.observations, *one.histories)]
        attached = self._attached(model, seen, spill)
        for trajectory in trajectories:
            changed = trajectory.with_observations(attached.__getitem__)
            trajectory.observations, trajectory.histories = changed.observations, changed.histories

    def attach_to_contrast_prompts(self, trajectories: Sequence[Trajectory], model: nn.Module) -> None:
        attached = self._attached(model, [one.contrast_prompt for one in trajectories if one.contrast_prompt])
        for trajectory in trajectories:
            trajectory.contrast_prompt = attached[trajectory.contrast_prompt] if trajectory.contrast_prompt else None

    def _with_seen_observations(self, completions: Sequence[Sequence[int]], model: nn.Module) -> list[Sequence[int]]:
        attached = self._attached(model, [seen for one in completions for _, seen in observations_of(one)])
        return [
            Transcript(tuple(one), tuple((at, attached[seen]) for at, seen in pairs))
            if (pairs := observations_of(one))
            else one
            for one in completions
        ]

    def _attached(self, model: nn.Module, shown: Sequence[Shown], spill: Spill | None = None) -> dict[Shown, Shown]:
        distinct = list(dict.fromkeys(shown))
        if self.features is None or not distinct:
            return dict(zip(distinct, distinct, strict=True))
        with self.accelerator.autocast():
            return dict(zip(distinct, self.features.attach(model, distinct, spill), strict=True))

    # The reference

    def load_reference(self, name: str) -> None:
        run = self._run
        self.reference = Reference(
            name, self.model, run.setup, run.args, self.accelerator, run.options.offload_ref_model
        )

    def restore_reference(self, checkpoint: Path) -> None:
        if self.reference is None:
            return
        # The run may be continued with its checkpoint as the model.
        if (name := self._run.identity.origin.name) != self.reference.location and not holds_reference(checkpoint):
            self.load_reference(name)
        self.reference.restore(checkpoint)

    @contextmanager
    def reference_in_use(self) -> Iterator[nn.Module]:
        if self.reference is not None:
            with self.reference.in_use():
                yield self.reference.model
        else:
            adapted = self.accelerator.unwrap_model(self.model)
            fix_gradient_dtypes(adapted)
            with use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
                yield self.model
                fsdp.reshard(adapted)  # or the adapter would come back only in the gathered copies


def vision_is_frozen(policy: PreTrainedModel) -> bool:
    """Whether the vision tower is frozen and has no adapter, which would be switched off for the reference."""
    vision = vision_parameters(policy)
    adapted = tuple(f"{name}." for name, module in policy.named_modules() if isinstance(module, BaseTunerLayer))
    return bool(vision) and not any(part.requires_grad or name.startswith(adapted) for name, part in vision.items())

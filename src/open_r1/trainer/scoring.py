"""How a trainer's settings become its `Scorer`, its feature cache and its backward passes."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.engines.engine import Engine
from open_r1.modeling.parameters import vision_parameters
from open_r1.modeling.rows import LoadedRow
from open_r1.overrides import replaced
from open_r1.runs.meter import StepMeter
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.ulysses import SequenceParallelGroup
from open_r1.trainer import reuse
from open_r1.trainer.config import PromptOptions
from open_r1.trainer.preparation import ModelSetup
from open_r1.trainer.reference import Reference
from open_r1.trainer.rows import RowStore
from open_r1.trainer.scorer import Learner, Scorer
from open_r1.trainer.survival import Surviving

logger = logging.getLogger(__name__)


class Scoring(Surviving):
    """A base of `Core`, which sets these."""

    meter: StepMeter
    _setup: ModelSetup
    _options: PromptOptions
    _rows: RowStore
    _head: HeadSettings
    _team: SequenceParallelGroup | None
    _reference: Reference | None = None
    _features: FeatureCache | None = None

    def _at_start(self) -> None:
        """By now the engine has cast the weights, and the caller has had the last word on them."""
        policy, path, self._features = self._bare(self.model), self._setup.path, None
        if path is not None and self._has_whole_tower() and reuse.vision_is_frozen(policy):
            is_same = self._reference is None or self._reference.has_the_policys(vision_parameters(policy))
            if all(self._processes.gather(is_same)):
                self._features = FeatureCache(path.family, self._options.vision_cache_gb * 1e9, self.meter.count_images)
        if self._features is None and self._options.vision_cache_gb != PromptOptions.vision_cache_gb:
            logger.warning(
                "--vision_cache_gb has no effect. It needs the shared path and a frozen vision tower that the "
                "reference has too; and, with sharded weights, sampling on gathered ones without vLLM."
            )
        self.__dict__.pop("_scorer", None)

    def _has_whole_tower(self) -> bool:
        """Ranks differ in which features they already have, so the tower must run where its weights are whole."""
        return not Engine.of(self.args).shards_weights

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return self._make_scorer(has_features=self._features is not None)

    def _make_scorer(self, has_features: bool) -> Scorer:
        path, encoder, dummy_prompt = self._setup.path, self._setup.encoder, None
        calls_tower = not has_features and any(rows.most_images or rows.most_videos for rows in self._rows.screened)
        if not Engine.of(self.args).is_plain:
            dummy_prompt = encoder.smallest_image_prompt() if calls_tower else encoder.encode(".")
        can_keep = path is not None and reuse.prefill_can_keep_its_graph(self.args) and not self.aux_loss_enabled
        return Scorer(
            path if path is None or calls_tower else replace(path, filler=None),
            self._head,
            self._options.max_tokens_per_pass,
            self._processes,
            self.meter,
            self.accelerator.autocast,
            dummy_prompt,
            keeps_prefills=can_keep and self._options.reuse_prefill and self._team is None,
            router_loss=self.aux_loss_enabled,
            team=self._team,
        )

    def _with_features(self, rows: Sequence[LoadedRow], model: nn.Module) -> list[LoadedRow]:
        """Repeats of a row stay one object."""
        if self._features is None:
            return list(rows)
        distinct = list(dict.fromkeys(rows))
        with self.accelerator.autocast():
            prompts = self._features.attach(model, [row.prompt for row in distinct])
        attached = {row: replace(row, prompt=prompt) for row, prompt in zip(distinct, prompts, strict=True)}
        return [attached[row] for row in rows]

    def _learner(self, model: nn.Module) -> Learner:
        def backward(loss: Tensor) -> None:
            self.accelerator.backward(loss, **{"scale_wrt_gas": False} if self.is_deepspeed_enabled else {})

        return Learner(model, functools.partial(self._accumulating, model), backward, self.accelerator.sync_gradients)

    @contextmanager
    def _accumulating(self, model: nn.Module) -> Iterator[None]:
        """Around a pass that is not its micro-batch's last: no step, no metrics, and under DDP no reduction."""
        names = ("_total_train_tokens", "_entropy_window_stats")  # what TRL's losses add to as they go
        tallies = {name: getattr(self, name) for name in names if hasattr(self, name)}
        with (
            self.accelerator.no_sync(model) if Engine.of(self.args).is_plain else nullcontext(),
            replaced(self.accelerator, sync_gradients=False),
            replaced(self, **tallies),
            self._unlogged(),
        ):
            yield

    def _unlogged(self) -> AbstractContextManager[None]:
        return replaced(self, _metrics={"train": defaultdict(list), "eval": defaultdict(list)})

    def _report(self, metric: str, value: float) -> None:
        self._metrics["train" if self.model.training else "eval"][metric].append(value)

    def _bare(self, model: nn.Module) -> PreTrainedModel:
        unwrapped = self.accelerator.unwrap_model(model)
        return unwrapped.get_base_model() if is_peft_model(unwrapped) else unwrapped

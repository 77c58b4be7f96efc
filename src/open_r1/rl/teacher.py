"""Distillation's teacher: a frozen second model or the student itself, which scores the student's completions."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.data.hints import Hint
from open_r1.distributed import zero3
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.parameters import has_the_tower_of
from open_r1.modeling.prompt import Group, hashable
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.rl.context import StepContext
from open_r1.rl.distillation import generalized_jsd, sampled_reverse_kl
from open_r1.rl.policy import Policy, bare_model
from open_r1.rl.reference import Reference
from open_r1.rl.scorer import plan_passes, scored_contexts
from open_r1.rl.teacher_setup import is_a_second_model
from open_r1.rl.types import RolloutBatch, Trajectory
from open_r1.runs.flops import FlopCounter
from open_r1.runs.model_setup import ModelSetup
from open_r1.runs.setup import RunSetup
from open_r1.sharing.config import evaluating
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.head import TeacherTargets, finish_logits, linear, output_layer, token_scores
from open_r1.sharing.scoring import read_states
from open_r1.sharing.transfers import to_device
from open_r1.utils.errors import UsageError

# Among a batch's `extras`, with which they are split into micro-batches and saved in checkpoints.
_SCORES, _HEAD = "teacher_scores", "teacher_head"


class Teacher:
    """Scores each batch once, with one pass over each prompt.

    For the full divergence it keeps its last hidden states and its output layer, and never its logits: those are made
    beside the student's, a mini-batch at a time. For the sampled one it keeps one log-prob for each token.
    """

    def __init__(self, context: StepContext, run: RunSetup, policy: Policy, setup: ModelSetup) -> None:
        self._context, self._run, self._policy, self._setup = context, run, policy, setup
        args, self._head = run.args, dict[str, Tensor]()
        self._hint = Hint(args.teacher_hint) if args.teacher_hint else None
        self._is_sampled = args.divergence == "sampled"
        self.frozen: Reference | None = None
        self.load()
        bare = bare_model(self.frozen.model, policy.accelerator) if self.frozen else policy.bare
        if not (self._is_sampled or isinstance(bare.get_output_embeddings(), nn.Linear)):
            raise UsageError("A student with an adapter on lm_head can teach itself only with --divergence sampled.")
        self._flop_counter = FlopCounter(bare) if unlisted_part(setup.config) is None else None
        self._own_features = None
        self._tower_check: tuple[FeatureCache | None, bool] = None, False
        if self.frozen and setup.sharing:
            max_bytes = run.options.vision_cache_gb * 1e9
            self._own_features = FeatureCache(setup.sharing.family, max_bytes, policy.meter.count_images)

    def load(self) -> None:
        """Load the teacher, if it is a second model. A resumed run may have started from another than it was given."""
        policy, args = self._policy, self._run.args
        name = args.teacher_model_name_or_path or self._run.identity.origin.name
        is_loaded = self.frozen is not None and (args.teacher_model_name_or_path or self.frozen.location == name)
        if is_a_second_model(self._run) and not is_loaded:
            self.frozen = Reference(name, policy.model, self._setup, args, policy.accelerator, args.offload_teacher)

    def describe(self) -> str:
        if self.frozen is None:
            return "the student itself" if self._run.identity.teacher_follows else "the student without its adapter"
        args = self._run.args
        name = args.teacher_model_name_or_path or "the starting weights"
        if self._run.backend.shards_weights:
            return f"{name}, sharded"
        return f"{name}, on the CPU between uses" if args.offload_teacher else name

    @torch.no_grad()
    def score(self, batch: RolloutBatch) -> None:
        """Add the teacher's scores of every completion to the batch. Every process must call this."""
        meter, encoder, sharing = self._policy.meter, self._setup.encoder, self._setup.sharing
        dummy = None
        if self._run.backend.shards_weights:
            dummy = encoder.smallest_image_prompt() if self._run.shows_media else encoder.encode(".")
        scorer = replace(self._policy.scorer, sharing=sharing, dummy_prompt=dummy, sp_group=None)
        scores: dict[int, Tensor] = {}
        if self.frozen is None:  # the student's has moved
            self._head = {}
        with meter.phase("teacher"), meter.counting_for(self._flop_counter), self._in_use() as model, scorer.autocast():
            for one_pass in plan_passes(scorer, self._as_it_sees(batch, model)):
                meter.count(one_pass.groups, is_shared=sharing is not None)
                groups = one_pass.groups or [Group(dummy, [[0]])]  # type: ignore[arg-type]
                scores |= zip(one_pass.indexes, read_states(model, groups, sharing, self._read), strict=False)
        batch.extras |= {_SCORES: [scores[index] for index in sorted(scores)], _HEAD: self._head}
        if self._hint is not None:
            hinted = statistics.fmean(self._hint.of(group.row.example) is not None for group in batch.groups)
            self._context.report("teacher/hinted_ratio", statistics.fmean(self._run.processes.gather(hinted)))

    def targets(self, micro_batch: RolloutBatch) -> TeacherTargets:
        keys = [(one.prompt, hashable(own)) for one in micro_batch.trajectories for _, own in scored_contexts(one)]
        scores = dict(zip(keys, micro_batch.extras[_SCORES], strict=True))
        if (dummy := self._policy.scorer.dummy_prompt) is not None:  # its loss counts for nothing
            scores[dummy, (0,)] = scores[keys[0]][:1]
        if self._is_sampled:
            return TeacherTargets(scores, sampled_reverse_kl)
        head = {name: to_device(tensor, self._policy.device) for name, tensor in micro_batch.extras[_HEAD].items()}
        return TeacherTargets(scores, partial(self._full_divergence, head))

    def _full_divergence(self, head: dict[str, Tensor], student: Tensor, tokens: Tensor, states: Tensor) -> Tensor:
        settings = self._policy.head
        logits = linear(states, **head, fp32=settings.fp32).float()
        logits = finish_logits(logits, self._setup.config.get_text_config()) / settings.temperature
        # Models with one tokenizer may pad their output layers to different sizes.
        size = min(logits.size(1), student.size(1))
        student = student if student.size(1) == size else student[:, :size].log_softmax(dim=-1)
        return generalized_jsd(student, logits[:, :size].log_softmax(dim=-1), self._run.args.beta)

    def _read(self, model: PreTrainedModel, states: Tensor, completions: Sequence[Sequence[int]]) -> Tensor:
        if self._is_sampled:
            settings = replace(self._policy.head, entropies=False, suppressed=())
            return token_scores(model, states, completions, settings)["log_probs"]
        if not self._head:
            self._head = output_layer(model, states, copies=self.frozen is None or self._run.backend.shards_weights)
        return states

    @contextmanager
    def _in_use(self) -> Iterator[nn.Module]:
        if self.frozen is not None:
            with self.frozen.in_use():
                yield self.frozen.model
        else:
            as_at_first = nullcontext() if self._run.identity.teacher_follows else self._policy.reference_in_use()
            with evaluating(self._policy.model), zero3.trace_set_aside(self._policy.wrapped), as_at_first:
                yield self._policy.model

    def _as_it_sees(self, batch: RolloutBatch, model: nn.Module) -> RolloutBatch:
        """Return the batch with the teacher's own prompts and image features."""
        uses_original = self._run.options.score_original_images
        shown = {one: group.row if uses_original else one.row for group in batch.groups for one in group.trajectories}
        rows = {row.prompt: row for row in shown.values()}
        seen = dict(zip(rows, self._rows(list(rows.values()), model), strict=True))
        # A student whose output layer is padded further can sample a token that the teacher has no row for.
        size, in_its_place = self._setup.config.get_text_config().vocab_size, self._setup.encoder.tokenizer.eos_token_id

        def as_seen(one: Trajectory) -> Trajectory:
            one, row = one.with_observations(partial(replace, image_features=None)), seen[shown[one].prompt]
            token_ids = [token if token < size else in_its_place for token in one.token_ids]
            return replace(one, row=row, token_ids=token_ids)

        groups = [replace(group, trajectories=list(map(as_seen, group.trajectories))) for group in batch.groups]
        return RolloutBatch(groups)

    def _row(self, row: LoadedRow) -> LoadedRow:
        prompt = self._hint.prompt(row.example) if self._hint else row.example.prompt
        encoder = self._setup.encoder if row.tools is None else self._setup.encoder.offering(row.tools)
        return load_row(replace(row.example, prompt=prompt, images=tuple(row.images)), encoder, ())

    def _rows(self, students: list[LoadedRow], model: nn.Module) -> list[LoadedRow]:
        """Return the teacher's rows for the student's. A tower that both have computes an image once for the two."""
        rows, features = list(map(self._row, students)), self._own_features
        if self._setup.sharing is None or self._run.backend.shards_weights or self._run.interaction is not None:
            return rows
        prompts = [row.prompt for row in rows]
        if self._has_the_students_tower():
            features, model = self._policy.features, self._policy.model
            known = {row.prompt.image_digest(): row.prompt.image_features for row in students}  # the cache may be full
            prompts = [replace(prompt, image_features=known.get(prompt.image_digest())) for prompt in prompts]
        if features is not None:
            prompts = features.attach(model, prompts)
        return [replace(row, prompt=prompt) for row, prompt in zip(rows, prompts, strict=True)]

    def _has_the_students_tower(self) -> bool:
        """And that tower is frozen. The policy has a new cache whenever its tower may have changed."""
        if (features := self._policy.features) is not self._tower_check[0]:
            is_same = self.frozen is None or has_the_tower_of(self.frozen.model, self._policy.bare)
            self._tower_check = features, features is not None and is_same
        return self._tower_check[1]

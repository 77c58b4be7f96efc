"""The built-in sampler as the part that samples, on the weights that are being trained."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from trl.models import unwrap_model_for_generation

from open_r1.dataset.loading import key_of
from open_r1.distributed import fsdp, zero3
from open_r1.modeling.parameters import has_dropout
from open_r1.rl.context import StepContext
from open_r1.rl.policy import Policy
from open_r1.rl.samplers import Flight, OnEnd, Part, RolloutSampler
from open_r1.rl.types import Trajectory, trajectories_of
from open_r1.runs.model_setup import samples_sharded
from open_r1.runs.setup import RunSetup
from open_r1.sampling.decoding import Decoding
from open_r1.sampling.drafts import RecentRollouts
from open_r1.sampling.drawing import seed_of
from open_r1.sampling.sampler import OnGroup, Sampler
from open_r1.sampling.settings import SamplingSettings, Seeds
from open_r1.sampling.shared import Counts
from open_r1.sharing.passes import runs_within
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)


class LocalSampler(RolloutSampler):
    """Samples with the model that is being trained, from one prefill for each prompt."""

    _reuses_prefill = False

    def __init__(self, run: RunSetup, sampling: SamplingSettings, model: Any) -> None:
        super().__init__(run, sampling, model)
        args, sharing = run.args, run.setup.sharing
        if samples_sharded(args) and sampling.generate_options and sharing and sharing.dummy_prompt:
            raise UsageError(
                "Rows with and without images cannot be mixed when `generate` samples on sharded weights: ranks would "
                "wait for each other for ever. Leave out --ds3_gather_for_generation false."
            )
        if samples_sharded(args):
            logger.warning("With --ds3_gather_for_generation false, every token gathers the weights again: it is slow.")
        self._drawn: tuple[int, Counter[bool]] = 0, Counter()  # in that step: in training, and in validation
        self._decoding = Decoding.of(run.options)
        if run.options.max_staleness and (sharing is None or sampling.generate_options or samples_sharded(args)):
            raise UsageError(
                "--max_staleness needs a sampler that can pause: vLLM, or the shared path on gathered weights. "
                "transformers' `generate` and --ds3_gather_for_generation false cannot."
            )
        self._decoding.refuse_what_cannot_be(
            run.setup.config,
            is_shared=sharing is not None and not sampling.generate_options,
            is_sharded=samples_sharded(args),
            is_8bit=getattr(run.quantization, "load_in_8bit", False) or getattr(model, "is_loaded_in_8bit", False),
        )

    def connect(self, context: StepContext, policy: Policy, sampling: SamplingSettings) -> None:
        super().connect(context, policy, sampling)
        self.sampler = Sampler(
            sampling,
            self._run.setup.sharing,
            in_lockstep=samples_sharded(self._run.args),
            fp32_head=self._run.args.cast_lm_head_to_fp32,
            max_tokens_per_pass=self._run.options.max_tokens_per_pass,
            decoding=self._decoding,
        )

    @contextmanager
    def weights(self) -> Iterator[Any]:
        policy, args, backend = self._policy, self._run.args, self._run.backend
        gathers, checkpointing = args.ds3_gather_for_generation, args.gradient_checkpointing_kwargs
        with (
            # TRL only turns checkpointing off. Its own gathering would discard ZeRO-3's prefetch trace.
            unwrap_model_for_generation(policy.wrapped, policy.accelerator, False, None, checkpointing) as model,
            (zero3.gathered if backend.zero_stage == 3 and gathers else zero3.trace_set_aside)(policy.wrapped),
            fsdp.gathered(model, policy.accelerator) if backend.fsdp and gathers else nullcontext(),
            policy.accelerator.autocast(),
        ):
            yield model
        fsdp.reshard(model)

    @property
    def has_whole_tower(self) -> bool:
        return super().has_whole_tower or (self.sampler.shares_prompts and not samples_sharded(self._run.args))

    def describe(self) -> dict[str, Any]:
        if not self.sampler.shares_prompts:
            return super().describe()
        args, length = self._run.args, self.sampler.settings.max_new_tokens
        records = self.sampler.decoding.records(self._policy.bare, args.device, length, samples_sharded(args))
        return super().describe() | {"decoding": "graph" if records else "eager"}

    def start(self) -> None:
        can_keep = self.sampler.shares_prompts and self._policy.scorer.keeps_prefills
        self._reuses_prefill = can_keep and not has_dropout(self._policy.bare)

    def _before_sampling(self, trajectories: Sequence[Trajectory]) -> None:
        """Prefill the first micro-batch's prompts with a graph. It is next, and would hold their graphs in any case.

        Later in a step, the backward pass through both graphs would hold a second copy of the gradients.
        """
        policy, sizes = self._policy, self._context.sizes
        opens_step = policy.is_training and self._context.micro_batches_done % sizes.gradient_accumulation_steps == 0
        if self._reuses_prefill and opens_step and not policy.prefills:
            prompts = list(dict.fromkeys(one.prompt for one in trajectories[: sizes.per_device_train_batch_size]))
            fitting = runs_within([len(prompt) for prompt in prompts], self._run.options.max_tokens_per_pass)[0]
            policy.prefills = {prompt: policy.scorer.prefill(policy.model, prompt) for prompt in prompts[fitting]}

    def _causes_of_gap(self) -> Iterator[str]:
        yield from super()._causes_of_gap()
        yield "a kernel that computes this model wrongly here (compare --decoding eager, and --share_prompt false)"

    def _seeds(self, parts: Sequence[Part], flight: Flight | None = None) -> Seeds:
        """Key each part by the seed, the step, its row, and its number among the step's completions in all processes.

        So its tokens are the same however the step is split, and a row that comes twice gets other ones.
        """
        processes, sizes = self._context.processes, [len(members) for _, members in parts]
        if flight is None:
            step, earlier = self._context.global_step, self._count_drawn(sum(sizes))
        else:
            step, earlier = flight.step, flight.earlier_batches * processes.count * sum(sizes)
        numbers = itertools.accumulate(sizes, initial=earlier + processes.rank * sum(sizes))
        rows = (key_of(group.example_id) for group, _ in parts)
        return [seed_of(self._run.args.seed, step, *row, number) for row, number in zip(rows, numbers, strict=False)]

    def _count_drawn(self, completions: int) -> int:
        """Add so many for each process to the step's completions, and return how many came before them."""
        step, is_training = self._context.global_step, self._context.is_training
        drawn = self._drawn[1] if self._drawn[0] == step else Counter()
        self._drawn = step, drawn + Counter({is_training: self._context.processes.count * completions})
        return drawn[is_training]

    def finish_flight(self, due: Flight, ahead: Sequence[Flight], on_end: OnEnd | None) -> None:
        self._count_drawn(len(trajectories_of(due.groups)))  # dynamic sampling's further rows come after it
        super().finish_flight(due, ahead, on_end)

    @contextmanager
    def _sampler_now(self, on_group: OnGroup | None) -> Iterator[Sampler]:
        counts = self._decoding.counts = Counts()
        yield replace(self.sampler, with_entropies=self.keeps_entropies, on_group=on_group)
        for prompt in counts.prefilled_again:
            self._policy.meter.count_prompt(prompt, forward=True)
        if self.sampler.shares_prompts:
            shares = self._context.processes.gather((counts.tokens, counts.completion_steps, counts.preempted))
            tokens, steps, preempted = map(sum, zip(*shares, strict=True))
            if steps:  # none, if the batch had ended before its step
                self._context.report("sampler/tokens_per_step", tokens / steps)
            self._context.report("sampler/preempted", preempted)

    def before_saving(self) -> None:
        self._decoding.recent = RecentRollouts()  # drafts from them change the rounding

"""Building the GRPO trainer: every check first, then the models, then what records the run."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import trl
from transformers import PreTrainedModel

from open_r1.data.examples import Examples
from open_r1.errors import UsageError
from open_r1.overrides import replaced
from open_r1.rewards.calling import RewardCaller
from open_r1.rewards.compute_score import with_trl_signature
from open_r1.rewards.guards import check_signatures, distinct
from open_r1.rewards.lookup import solution_check
from open_r1.rewards.tasks import TaskRewards
from open_r1.rollout.decoding import Decoding, refuse_graph
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.runs.recorder import debug_log_path
from open_r1.runs.summary import Batching
from open_r1.sharing.head import HeadSettings
from open_r1.trainer import reuse
from open_r1.trainer.batches import Generation
from open_r1.trainer.config import GRPOConfig, completions_in_a_step, options_of
from open_r1.trainer.core import Core
from open_r1.trainer.preparation import samples_sharded
from open_r1.trainer.rollout_checks import (
    check_enough_rows,
    check_rollout_arguments,
    check_whole_groups,
    refuse_multi_turn,
)
from open_r1.trainer.rows import Rows
from open_r1.trainer.sampling import requested_sampling, with_end_tokens, within_context
from open_r1.trainer.scorer import Prefills
from open_r1.trainer.validation import Validating, check_best_metric, is_function

logger = logging.getLogger(__name__)


class Assembled(Core, Validating):
    """The constructor of `Qwen2VLGRPOTrainer`."""

    command = "grpo"
    config_class: Any = GRPOConfig
    _phases: tuple[str, ...] = ("loading", "sampling", "rewards", "reference")
    _measures_prompts = False
    _reuses_prefill = False

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        processing_class: Any = None,
        *,
        max_pixels: int | None = None,
        min_pixels: int | None = None,
        attn_implementation: str | None = None,
        run_settings: Mapping[str, Any] | None = None,
        **trl_arguments: Any,
    ) -> None:
        args = args or GRPOConfig()
        limits = {"max_pixels": max_pixels, "min_pixels": min_pixels}
        overrides: dict[str, Any] = {name: value for name, value in limits.items() if value is not None}
        options = replace(options_of(args), **overrides)
        rewards = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs] * bool(reward_funcs)
        rewards = list(map(with_trl_signature, rewards))

        # Whatever can be refused is refused here, before any weights load.
        refuse_multi_turn(trl_arguments)
        check_rollout_arguments(args, options, len(rewards))
        self._call_rewards = RewardCaller(options.reward_timeout, lambda: self._is_terminating)
        data = [train_dataset, *(eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset])]
        tasks = [task for rows in data if isinstance(rows, Examples) for task in rows.task_settings]
        self._task_rewards = TaskRewards(rewards, args.reward_weights, tasks, args.max_completion_length, options)
        screening = {"solution_flaw": solution_check(rewards), "rewards": self._task_rewards}
        rewards, weights = map(list, zip(*self._task_rewards.terms, strict=True))
        check_whole_groups(args, list(filter(is_function, rewards)))
        debug_log = debug_log_path(args.output_dir)
        self._settle_model(model, processing_class, args, options, trl_arguments, attn_implementation)
        sampling = requested_sampling(args, self._setup.encoder)
        measures = self._measures_prompts or not sampling.max_new_tokens
        handles = self._settle_rows(args, train_dataset, eval_dataset, **screening, measures_prompts=measures)
        check_best_metric(args, rewards, isinstance(eval_dataset, Mapping), self._rows.screened[-1].tasks)
        check_enough_rows(args, len(self._rows.screened[0].usable), len(self._rows.screened[0].problems))
        for rows in self._rows.screened:
            check_signatures(list(filter(is_function, rewards)), rows.column_names)
        sampling = within_context(sampling, self._setup.config, self._rows.screened)
        args.max_completion_length = args.max_completion_length or sampling.max_new_tokens
        order = {
            "the prompts sampled together": args.generation_batch_size // args.num_generations,
            "the completions in a step": completions_in_a_step(args),
            "--num_generations": args.num_generations,
            "--num_iterations": args.num_iterations,
        }
        self._settle_layout(args, order)
        self._check_backend(args, sampling)
        is_8bit = getattr(trl_arguments.get("quantization_config"), "load_in_8bit", False)
        refuse_graph(
            options.decoding,
            is_shared=self._setup.path is not None and not sampling.generate_options,
            is_sharded=samples_sharded(args),
            is_8bit=is_8bit or getattr(model, "is_loaded_in_8bit", False),
        )

        # The head, vLLM and a reference that is a second model are ours to set up, so TRL is told of none of them.
        ours = {"cast_lm_head_to_fp32": False, "use_vllm": False, "sync_ref_model": False, "reward_weights": weights}
        with replaced(args, **ours, beta=0.0 if self._peft_config is None else args.beta):
            super().__init__(model, rewards, args, *handles, self._setup.encoder.processor, **trl_arguments)
        self.beta = args.beta
        self._adopt_model(with_reference=args.beta != 0)

        sampling = with_end_tokens(sampling, self._setup.encoder, self.model.generation_config)
        # TRL counts cut-off completions by this list.
        self.eos_token_ids = self.model.generation_config.eos_token_id = list(sampling.eos_token_id)
        self._head = HeadSettings(
            args.temperature,
            options.logit_computation_mini_batch_size,
            args.cast_lm_head_to_fp32,
            self._entropy_bonus_enabled,
        )
        self._sampler = self._make_sampler(sampling)
        self._prefills: Prefills = {}  # of the prompts that are about to be trained on
        self._generation = self._in_training = Generation([])
        self.reward_func_names: list[str] = distinct(self.reward_func_names)

        overrides |= {"attn_implementation": attn_implementation} if attn_implementation else {}
        in_force = {"engine": "vLLM" if self.use_vllm else "transformers", **sampling.generate_options}
        in_force |= {name: value for name, value in asdict(sampling).items() if name != "generate_options"}
        if self._samples_shared_here:
            place = (self._bare(self.model), args.device, sampling.max_new_tokens, samples_sharded(args))
            in_force["decoding"] = "graph" if self._sampler.decoding.records(*place) else "eager"
        self._start_records({**(run_settings or {}), **overrides}, self._batching(), in_force, debug_log)

    def _batching(self) -> Batching:
        completions, size = completions_in_a_step(self.args), self.num_generations
        return Batching(
            completions / size, completions, len(self.train_dataset) % (self.args.generation_batch_size // size)
        )

    @property
    def _skips_without_signal(self) -> bool:
        """With no other term in the loss, a completion with no advantage has no gradient."""
        has_other_terms = self.beta != 0 or self._entropy_bonus_enabled or self.aux_loss_enabled
        return self._setup.path is not None and not has_other_terms and self.top_entropy_quantile >= 1

    def _check_backend(self, args: trl.GRPOConfig, sampling: SamplingSettings) -> None:
        if args.use_vllm:
            raise UsageError(f"`use_vllm` needs {type(self).__name__.removesuffix('Trainer')}VLLMTrainer.")
        if samples_sharded(args) and sampling.generate_options and self._setup.path and self._setup.path.filler:
            raise UsageError(
                "Rows with and without images cannot be mixed when `generate` samples on sharded weights: ranks would "
                "wait for each other for ever. Leave out --ds3_gather_for_generation false."
            )
        if samples_sharded(args):
            logger.warning("With --ds3_gather_for_generation false, every token gathers the weights again: it is slow.")

    def _make_sampler(self, sampling: SamplingSettings) -> Any:
        return Sampler(
            sampling,
            self._setup.path,
            in_lockstep=samples_sharded(self.args),
            fp32_head=self.args.cast_lm_head_to_fp32,
            max_tokens_per_pass=self._options.max_tokens_per_pass,
            with_entropies=self._skips_without_signal,
            decoding=Decoding(self._options.decoding),
        )

    @property
    def _samples_shared_here(self) -> bool:
        return isinstance(self._sampler, Sampler) and self._sampler.shares_prompts

    def _has_whole_tower(self) -> bool:
        return super()._has_whole_tower() or (self._samples_shared_here and not samples_sharded(self.args))

    def _at_start(self) -> None:
        super()._at_start()
        can_keep = self._samples_shared_here and self._scorer.keeps_prefills
        self._prefills, self._reuses_prefill = {}, can_keep and not reuse.has_dropout(self._bare(self.model))

"""Building the GRPO trainer: every check first, then the models, then what records the run."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import optimi
import trl
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainerCallback

from open_r1.data.chats import Template
from open_r1.engines import fsdp
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.adapters import prepare_quantized
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.families import FAMILIES
from open_r1.modeling.parameters import freeze_vision, vision_parameters
from open_r1.modeling.screening import Screen
from open_r1.processes import Processes
from open_r1.rewards.guards import check_signatures, distinct
from open_r1.rewards.lookup import solution_check
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.runs.checkpoints import find_checkpoint
from open_r1.runs.flops import FlopCounter, peak_tflops
from open_r1.runs.meter import StepMeter
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder, debug_log_path
from open_r1.sharing.features import FeatureCache
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.path import prepare_model
from open_r1.trainer import reuse
from open_r1.trainer.batches import Generation
from open_r1.trainer.checks import check_arguments, check_enough_rows, refuse_multi_turn
from open_r1.trainer.config import GRPOConfig, PromptOptions, given_settings, options_of
from open_r1.trainer.describe import describe_run
from open_r1.trainer.overrides import replaced
from open_r1.trainer.preparation import ModelSetup, for_mixed_rows, samples_sharded, set_up_model
from open_r1.trainer.reference import Reference
from open_r1.trainer.resuming import check_layout, describe_layout
from open_r1.trainer.rows import Rows, RowStore
from open_r1.trainer.sampling import requested_sampling, with_end_tokens
from open_r1.trainer.scorer import Prefills, Scorer
from open_r1.trainer.validation import Validating, check_best_metric, is_function

logger = logging.getLogger(__name__)


class _AtStart(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


class Assembled(Validating):
    """The constructor of `Qwen2VLGRPOTrainer`."""

    _reference: Reference | None = None
    _features: FeatureCache | None = None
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
        is_adapted = not isinstance(model, str) and is_peft_model(model)
        peft_config = model.active_peft_config if is_adapted else trl_arguments.get("peft_config")  # type: ignore[union-attr]
        uses_peft = peft_config is not None

        # Whatever can be refused is refused here, before any weights load.
        refuse_multi_turn(trl_arguments)
        check_arguments(args, options, len(rewards), uses_peft, has_eval_rows=eval_dataset is not None)
        if trl_arguments.get("quantization_config") and Engine.of(args).shards_weights:
            raise UsageError("--load_in_4bit and --load_in_8bit cannot be sharded. Use DDP, or ZeRO-1 or 2.")
        check_best_metric(args, rewards, several_datasets=isinstance(eval_dataset, Mapping))
        debug_log = debug_log_path(args.output_dir)
        setup = set_up_model(model, processing_class, args, options, attn_implementation, peft_config)
        sampling = requested_sampling(args, setup.encoder)
        self._processes = Processes(args.process_index, args.world_size)
        self._options = options
        self._rows = RowStore(setup.encoder, self._screen(setup, rewards), self._processes)
        train_handles = self._rows.handles(train_dataset, "train_dataset")
        train_rows = self._rows.screened[0]
        check_enough_rows(args, len(train_rows.usable), len(train_rows.problems))
        eval_handles = None if eval_dataset is None else self._rows.handles(eval_dataset, "eval_dataset")
        for rows in self._rows.screened:
            check_signatures(list(filter(is_function, rewards)), rows.column_names)
        if any(rows.mixes_text_and_images for rows in self._rows.screened):
            setup = for_mixed_rows(setup, args, sampling)
        self._layout = describe_layout(args, train_rows, uses_peft)
        if checkpoint := find_checkpoint(args.resume_from_checkpoint, args.output_dir):
            check_layout(checkpoint, self._layout, args.ignore_data_skip)
        self._check_backend(args, setup, sampling)

        args.model_init_kwargs, args.pad_to_multiple_of = setup.init_kwargs, None
        # The loader carries only handles, and SIGTERM would kill its workers. A thread of ours decodes the rows.
        if args.dataloader_num_workers:
            logger.info("--dataloader_num_workers starts no workers: a thread decodes the next batch instead.")
        args.dataloader_num_workers, args.dataloader_persistent_workers, args.dataloader_prefetch_factor = (
            0,
            False,
            None,
        )
        # The head, vLLM and a reference that is a second model are ours to set up, so TRL is told of none of them.
        ours = {"cast_lm_head_to_fp32": False, "use_vllm": False, "sync_ref_model": False}
        with replaced(args, **ours, beta=args.beta if uses_peft else 0.0):
            super().__init__(
                model, rewards, args, train_handles, eval_handles, setup.encoder.processor, **trl_arguments
            )
        self.beta, fp32_head = args.beta, args.cast_lm_head_to_fp32
        self._setup = setup
        self._prepare_policy()
        if args.beta != 0 and not uses_peft:
            self._load_reference(setup.config.name_or_path)

        sampling = with_end_tokens(sampling, setup.encoder, self.model.generation_config)
        # TRL counts cut-off completions by this list, and saved models must stop where training did.
        self.eos_token_ids = self.model.generation_config.eos_token_id = list(sampling.eos_token_id)
        self._head = HeadSettings(
            args.temperature, options.logit_computation_mini_batch_size, fp32_head, self._entropy_bonus_enabled
        )
        # With no other term in the loss, a completion with no advantage has no gradient.
        has_other_terms = args.beta != 0 or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        self._skips_without_signal = setup.path is not None and not has_other_terms
        self._sampler = self._make_sampler(sampling)
        self._prefills: Prefills = {}  # of the prompts that are about to be trained on
        self._generation = self._in_training = Generation([])
        self.reward_func_names: list[str] = distinct(self.reward_func_names)
        template = train_rows.examples.template or Template()
        self._prompt_settings = PromptSettings(
            template.question,
            template.system_prompt,
            args.chat_template_kwargs,
            sampling.max_new_tokens,
            options.min_pixels,
            options.max_pixels,
        )

        settings = {"model_name_or_path": setup.config.name_or_path, **(run_settings or {}), **given_settings(args)}
        settings |= overrides | ({"attn_implementation": attn_implementation} if attn_implementation else {})
        summary = describe_run(self, train_rows, setup.path, sampling)
        self._recorder = RunRecorder(args.output_dir, settings, summary, train_rows.problems, debug_log)
        self.add_callback(self._recorder)
        flop_counter = FlopCounter(self._bare(self.model)) if setup.config.model_type in FAMILIES else None
        is_half = args.bf16 or args.fp16 or options.pure_bf16  # the known peaks are for 16 bits
        peak = options.peak_tflops or (peak_tflops(args.device) if is_half else None)
        self.meter = StepMeter(args.device, self._processes, self._report, flop_counter, peak)
        self.add_callback(self.meter)
        self._scorer = self._make_scorer()
        # By then the engine has cast the weights, and the caller has had the last word on them.
        self.add_callback(_AtStart(self._settle_reuse))
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.add_callback(ProgressLines if args.disable_tqdm else Progress)

    def _screen(self, setup: ModelSetup, rewards: list[Any]) -> Screen:
        return Screen(
            setup.encoder, self._options.max_prompt_length, solution_check(rewards), self._options.max_bad_rows
        )

    def _check_backend(self, args: trl.GRPOConfig, setup: ModelSetup, sampling: SamplingSettings) -> None:
        if args.use_vllm:
            raise UsageError("`use_vllm` needs Qwen2VLGRPOVLLMTrainer.")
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
        )

    def _make_scorer(self) -> Scorer:
        path, encoder, stand_in = self._setup.path, self._setup.encoder, None
        calls_tower = self._features is None and any(rows.rows_with_images for rows in self._rows.screened)
        if not Engine.of(self.args).is_plain:
            stand_in = encoder.smallest_image_prompt() if calls_tower else encoder.encode(".")
        return Scorer(
            path if path is None or calls_tower else replace(path, filler=None),
            self._head,
            self._options.max_tokens_per_pass,
            self._processes,
            self.meter,
            stand_in,
            keeps_prefills=path is not None
            and self._options.reuse_prefill
            and reuse.prefill_can_keep_its_graph(self.args),
        )

    def _settle_reuse(self) -> None:
        policy = self._bare(self.model)
        samples_here = isinstance(self._sampler, Sampler) and self._sampler.shares_prompts
        # Ranks differ in which features they already have, so the tower must run where its weights are whole.
        has_whole_tower = not Engine.of(self.args).shards_weights or (samples_here and not samples_sharded(self.args))
        self._features = None
        if self._setup.path is not None and has_whole_tower and reuse.vision_is_frozen(policy):
            is_same = self._reference is None or self._reference.has_the_policys(vision_parameters(policy))
            if all(self._processes.gather(is_same)):
                self._features = FeatureCache(self._options.vision_cache_gb * 1e9, self.meter.count_images)
        if self._features is None and self._options.vision_cache_gb != PromptOptions.vision_cache_gb:
            logger.warning(
                "--vision_cache_gb has no effect. It needs the shared path and a frozen vision tower that the "
                "reference has too; and, with sharded weights, sampling on gathered ones without vLLM."
            )
        self._scorer, self._prefills = self._make_scorer(), {}
        self._reuses_prefill = samples_here and self._scorer.keeps_prefills and not reuse.has_dropout(policy)

    def _prepare_policy(self) -> None:
        if is_peft_model(self.model) and self.model.active_peft_config.is_prompt_learning:
            raise UsageError("`peft_config` cannot be a prompt-learning method: its tokens would not be scored.")
        policy = self._bare(self.model)
        prepare_model(policy, self._setup.path)
        if self._options.freeze_vision:
            freeze_vision(policy)
        if getattr(policy, "is_quantized", False):
            prepare_quantized(policy)
        if self.is_fsdp_enabled:
            is_adapted = is_peft_model(self.model)
            fsdp.shard(self.model, self.accelerator, self._setup.dtype, keep_trained_in_fp32=is_adapted)
            # Otherwise every rank would hold whole gradients until the last micro-batch.
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        # Trainer switches the cache off in the config, from where it would be saved. Scoring never uses it anyway.
        policy.config.use_cache = self.args.use_cache or not isinstance(self.args, GRPOConfig)

    def _load_reference(self, name: str) -> None:
        if self._reference is not None:
            self.remove_callback(self._reference)
        offload = self._options.offload_ref_model
        self._reference = Reference(name, self.model, self._setup, self.args, self.accelerator, offload)
        self.ref_model = self._reference.model
        self.add_callback(self._reference)

    def get_optimizer_cls_and_kwargs(self, args: Any, model: nn.Module | None = None) -> tuple[Any, dict[str, Any]]:
        if not options_of(args).pure_bf16:
            return super().get_optimizer_cls_and_kwargs(args, model)
        # Kahan summation, and not stochastic rounding, under which DDP's replicas would drift apart.
        adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return optimi.AdamW, adam | {"kahan_sum": True, "foreach": False, "triton": False}

    def _report(self, metric: str, value: float) -> None:
        self._metrics["train" if self.model.training else "eval"][metric].append(value)

    def _bare(self, model: nn.Module) -> PreTrainedModel:
        unwrapped = self.accelerator.unwrap_model(model)
        return unwrapped.get_base_model() if is_peft_model(unwrapped) else unwrapped

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:  # first, since saving may push the folder to the Hub
            self._prompt_settings.save(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

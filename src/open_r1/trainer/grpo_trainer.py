"""TRL's GRPO trainer, computing each prompt once.

TRL keeps the rewards, advantages, losses and logging. We replace what touches the model, in the order of a step:

    _prepare_inputs                       decode each row once, and keep groups whole
    _tokenize_prompts, _generate_single_turn   one prefill for each prompt
    _get_per_token_logps_and_entropies    old policy and reference, on packed rows
    _calculate_rewards                    hand the row's columns and images to the reward functions
    _compute_loss                         the policy, on a packed row

Its bases add validation, and surviving faults.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import optimi
import torch
import trl
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainerState
from trl.models import unwrap_model_for_generation

from open_r1.data.chats import Template
from open_r1.engines import fsdp
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.adapters import prepare_quantized
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.families import FAMILIES
from open_r1.modeling.parameters import freeze_vision
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.screening import Screen
from open_r1.processes import Processes
from open_r1.rewards.guards import check_signatures, distinct, guarded
from open_r1.rewards.lookup import solution_check
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.runs.checkpoints import find_checkpoint, manifest
from open_r1.runs.flops import FlopCounter, peak_tflops
from open_r1.runs.meter import StepMeter
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder, debug_log_path
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.path import prepare_model
from open_r1.sharing.scoring import Scores, score
from open_r1.trainer import batches
from open_r1.trainer.batches import PROMPTS, ROLLOUTS, Batch, Generation
from open_r1.trainer.checks import check_arguments, check_enough_rows, refuse_multi_turn
from open_r1.trainer.config import GRPOConfig, given_settings, options_of
from open_r1.trainer.describe import describe_run
from open_r1.trainer.overrides import replaced
from open_r1.trainer.preparation import ModelSetup, for_mixed_rows, samples_sharded, set_up_model
from open_r1.trainer.reference import Reference
from open_r1.trainer.resuming import check_layout, describe_layout
from open_r1.trainer.rows import EpochSampler, Handle, Rows, RowStore, key_of
from open_r1.trainer.sampling import requested_sampling, with_end_tokens
from open_r1.trainer.survival import Surviving
from open_r1.trainer.validation import Validating, check_best_metric, is_function

logger = logging.getLogger(__name__)

_ROLLOUTS_IN_USE = "rollouts_in_use_{}.pt"
# The KL estimate holds exp(reference - policy), which overflows once the two drift far apart.
MAX_KL_LOG_RATIO = 20.0


class Qwen2VLGRPOTrainer(Surviving, Validating):
    """GRPO for vision-language models, with TRL's gradient at a fraction of the work.

    Takes `trl.GRPOTrainer`'s arguments. Rows may have TRL's columns (`prompt`, `image` or `images`) or R1-V's.
    `max_pixels`, `min_pixels` and `attn_implementation` are R1-V's keywords, and override `args`.
    `run_settings` are added to those in `run.json`.
    """

    _step: int
    _buffered_inputs: list[Batch] | None
    _reference: Reference | None = None
    _saved_generation: dict[str, Any] | None = None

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
        self._sampler = self._make_sampler(sampling)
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
        return Sampler(sampling, self._setup.path, samples_sharded(self.args), self.args.cast_lm_head_to_fp32)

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

    # Rows

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        trls = super()._get_train_sampler(dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self._order = EpochSampler(
            trls.data_source, trls.mini_repeat_count, trls.batch_size, trls.repeat_count, trls.shuffle, seed
        )
        return self._order

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._rows.handles(eval_dataset, "eval_dataset")
        return super().get_eval_dataloader(eval_dataset)

    def _prepare_inputs(self, handles: list[Handle]) -> Batch:
        """The next micro-batch. The data loader repeats one batch of handles for as long as its rollouts last."""
        if not self.model.training:
            return batches.to_batch(self._roll_out(handles), self.reward_func_names, self._tokenizer)
        micro_batches = self.args.steps_per_generation
        used = self._step % (micro_batches * self.num_iterations)
        if self._buffered_inputs is None or used == 0:
            saved, self._saved_generation = self._saved_generation, None
            self._in_training = Generation(self._rows.load(handles), **saved) if saved else self._roll_out(handles)
            whole = batches.to_batch(self._in_training, self.reward_func_names, self._tokenizer)
            self._buffered_inputs = batches.split_batch(whole, micro_batches)
        batch = self._buffered_inputs[used % micro_batches]
        if used < micro_batches:  # its first use
            self._recorder.add_rollouts(self.state, batch[ROLLOUTS])
        return batch

    def _roll_out(self, handles: list[Handle]) -> Generation:
        with self.meter.phase("loading"):
            generation = self._generation = Generation(self._rows.load(handles))
        if self.model.training:
            self._rows.load_ahead(self._order.following([key_of(handle)[1] for handle in handles]))
            self._recorder.add_skipped(self.state, self._rows.newly_skipped())
        # TRL sees no image, or it would preprocess one for every completion.
        bare_rows = [{"prompt": row.example.prompt} for row in generation.rows]
        generation.tensors = self._generate_and_score_completions(bare_rows)
        if self.log_completions and self.log_multimodal:
            self._logs["images"].extend(gather_object([row.images for row in generation.rows]))
        return generation

    # Sampling and rewards

    @contextmanager
    def _model_for_sampling(self) -> Iterator[Any]:
        gather, checkpointing = self.args.ds3_gather_for_generation, self.args.gradient_checkpointing_kwargs
        gathers_fsdp = self.is_fsdp_enabled and gather
        with (
            unwrap_model_for_generation(self.model_wrapped, self.accelerator, gather, None, checkpointing) as model,
            fsdp.gathered(model, self.accelerator) if gathers_fsdp else nullcontext(),
            self.accelerator.autocast(),
        ):
            yield model
        fsdp.reshard(model)

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids.tolist() for prompt in self._generation.prompts], None, {}

    def _generate_single_turn(self, *trl_inputs: Any, **trl_options: Any) -> tuple[list[list[int]], Any, None]:
        prompts, counts = zip(*batches.runs_of(self._generation.prompts), strict=True)
        with self.meter.phase("sampling"), self._model_for_sampling() as model:
            groups = self._sampler.sample(model, prompts, max(counts))
            self.meter.count(groups, self._sampler.shares_prompts)
        # Counts differ only under a plain TRL config, whose batches can end in the middle of a group.
        self._generation.completion_ids = [
            list(ids) for group, count in zip(groups, counts, strict=True) for ids in group.completions[:count]
        ]
        log_probs = [
            own for group, count in zip(groups, counts, strict=True) for own in (group.log_probs or ())[:count]
        ]
        return self._generation.completion_ids, log_probs or None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        rows = self._generation.rows
        columns, prompts = [row.reward_columns for row in rows], [row.reward_prompt for row in rows]
        places, named = [row.example.place for row in rows], zip(self.reward_funcs, self.reward_func_names, strict=True)
        checked = [guarded(reward, name, places) if is_function(reward) else reward for reward, name in named]
        with self.meter.phase("rewards"), replaced(self, reward_funcs=checked):
            rewards = super()._calculate_rewards(columns, prompts, completions, completion_ids)  # of all ranks
        self._report("rewards/unscored_ratio", rewards.isnan().all(dim=1).float().mean().item())
        self._generation.rewards = rewards.split(len(rows))[self.accelerator.process_index].tolist()
        return rewards

    # Scoring

    def _score(
        self, model: nn.Module, prompts: list[Prompt], ids: Tensor, mask: Tensor, router_loss: bool = False
    ) -> Scores:
        groups = batches.to_groups(prompts, ids, mask)
        self.meter.count(groups, is_shared=self._setup.path is not None, backward=torch.is_grad_enabled())
        with self.accelerator.autocast():
            scores = score(model, groups, self._setup.path, self._head, router_loss)
        return Scores(*(batches.widen(part, ids.size(1)) if part.dim() else part for part in scores))

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        pixel_values: Scores | None = None,
        **trl_options: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if pixel_values is not None:  # the policy's, from `_compute_loss`
            return pixel_values.log_probs, pixel_values.entropies, pixel_values.router_loss
        prompts, size = self._generation.prompts, batch_size or len(input_ids)
        ids, mask = input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]
        parts = [slice(start, start + size) for start in range(0, len(prompts), size)]
        is_reference = self._reference is not None and model is self.ref_model
        with self.meter.phase("reference"), self._reference.in_use() if is_reference else nullcontext():  # type: ignore[union-attr]
            return torch.cat([self._score(model, prompts[p], ids[p], mask[p]).log_probs for p in parts]), None, None

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        mask = inputs["completion_mask"]
        scores = self._score(model, inputs[PROMPTS], inputs["completion_ids"], mask, self.aux_loss_enabled)
        # TRL asks for the log-probs itself, and passes on only a fixed list of keys. Ours travel in one of them.
        return super()._compute_loss(model, self._loss_inputs(inputs, scores) | {"pixel_values": scores})

    def _loss_inputs(self, inputs: Batch, scores: Scores) -> Batch:
        if self.beta == 0.0:
            return inputs
        reference, mask = inputs["ref_per_token_logps"], inputs["completion_mask"]
        bound = scores.log_probs.detach() + MAX_KL_LOG_RATIO
        counts = torch.stack([((reference > bound) * mask).sum(), mask.sum()])
        clipped, tokens = self.accelerator.reduce(counts, reduction="sum").tolist()
        self._report("kl/clipped_ratio", clipped / max(tokens, 1))
        return inputs | {"ref_per_token_logps": torch.minimum(reference, bound)}

    # Saving and resuming

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:  # first, since saving may push the folder to the Hub
            self._prompt_settings.save(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    def _describe_state(self) -> Mapping[str, Any]:
        reference = self._reference and self._reference.name
        located = str(Path(reference).resolve()) if reference and Path(reference).exists() else reference
        return self._layout | {"reference": located, "micro_batches_done": self._step}

    def _save_own_state(self, checkpoint: Path) -> None:
        if self._reference is not None:
            self._reference.save(checkpoint, self.args.should_save)
        if self._step % (self.args.steps_per_generation * self.num_iterations):  # its rollouts feed later steps too
            torch.save(self._in_training.saved(), checkpoint / _ROLLOUTS_IN_USE.format(self.args.process_index))

    def _restore_own_state(self, checkpoint: Path) -> None:
        check_layout(checkpoint, self._layout, self.args.ignore_data_skip)
        saved, self._recorder.resumed_from = manifest(checkpoint), checkpoint
        if self._reference is not None:
            name = saved.get("reference") or self._reference.name
            if Path(name).is_absolute() and not Path(name).exists():
                logger.warning(f"The run's reference model, {name}, is gone. Using {self._reference.name}.")
            elif name != self._describe_state()["reference"]:  # the run is continued with its checkpoint as the model
                self._load_reference(name)
            self._reference.restore(checkpoint)
        same_processes = saved.get("processes", self.args.world_size) == self.args.world_size
        if not same_processes:
            logger.warning("The number of processes has changed, so samples will differ from a straight run's.")
        steps = TrainerState.load_from_json(checkpoint / "trainer_state.json").global_step
        self._step = steps * self.args.gradient_accumulation_steps
        self._step = saved.get("micro_batches_done", self._step) if same_processes else self._step
        self._step, self._buffered_inputs = 0 if self.args.ignore_data_skip else self._step, None
        file = checkpoint / _ROLLOUTS_IN_USE.format(self.args.process_index)
        if file.exists() and same_processes and not self.args.ignore_data_skip:
            device = self.accelerator.device
            self._saved_generation = torch.load(file, "cpu" if device.type == "cpu" else device, weights_only=True)

"""TRL's GRPO trainer, computing each prompt once.

TRL keeps the rewards, advantages, losses and logging. We replace what touches the model, in the order of a step:

    _prepare_inputs                       decode each row once, and keep groups whole
    _tokenize_prompts, _generate_single_turn   one prefill for each prompt
    _get_per_token_logps_and_entropies    old policy and reference, on packed rows
    _calculate_rewards                    hand the row's columns and images to the reward functions
    _compute_loss                         the policy, on a packed row
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
import trl
from accelerate.utils import gather_object, is_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback
from trl.extras.profiling import profiling_context
from trl.models import unwrap_model_for_generation

from open_r1.data.chats import Template
from open_r1.errors import UsageError
from open_r1.evaluation.answering import Answerer
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.parameters import freeze_vision
from open_r1.modeling.prompt import Prompt
from open_r1.modeling.screening import Screen
from open_r1.processes import Processes
from open_r1.rewards.guards import check_signatures, distinct, guarded
from open_r1.rewards.lookup import solution_check
from open_r1.rollout.sampler import Sampler
from open_r1.runs.folder import RunFolder
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder, debug_log_path
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.path import prepare_model
from open_r1.sharing.scoring import Scores, score
from open_r1.trainer import batches
from open_r1.trainer.batches import PROMPTS, ROLLOUTS, Batch, Generation
from open_r1.trainer.checkpoints import saving_under_live_names
from open_r1.trainer.checks import check_arguments, check_enough_rows, refuse_multi_turn
from open_r1.trainer.config import GRPOConfig, PromptOptions, given_settings, options_of
from open_r1.trainer.describe import describe_run
from open_r1.trainer.preparation import ModelSetup, for_mixed_rows, samples_sharded, set_up_model
from open_r1.trainer.rows import EpochSampler, Handle, Rows, RowStore, key_of
from open_r1.trainer.sampling import requested_sampling, with_end_tokens
from open_r1.trainer.validation import Validation, also_samples_groups, check_best_metric, is_function

# The KL estimate holds exp(reference - policy), which overflows once the two drift far apart.
MAX_KL_LOG_RATIO = 20.0


class Qwen2VLGRPOTrainer(trl.GRPOTrainer):
    """GRPO for vision-language models, with TRL's gradient at a fraction of the work.

    Takes `trl.GRPOTrainer`'s arguments. Rows may have TRL's columns (`prompt`, `image` or `images`) or R1-V's.
    `max_pixels`, `min_pixels` and `attn_implementation` are R1-V's keywords, and override `args`.
    `run_settings` are added to those in `run.json`.
    """

    reward_funcs: list[Any]
    _step: int
    _buffered_inputs: list[Batch] | None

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
        uses_peft = trl_arguments.get("peft_config") is not None or (
            not isinstance(model, str) and is_peft_model(model)
        )

        # Whatever can be refused is refused here, before any weights load.
        refuse_multi_turn(trl_arguments)
        check_arguments(args, options, len(rewards), uses_peft, has_eval_rows=eval_dataset is not None)
        check_best_metric(args, rewards, several_datasets=isinstance(eval_dataset, Mapping))
        debug_log = debug_log_path(args.output_dir)
        setup = set_up_model(model, processing_class, args, options, attn_implementation, uses_peft)
        sampling = requested_sampling(args, setup.encoder)
        self._processes = Processes(args.process_index, args.world_size)
        screen = Screen(setup.encoder, options.max_prompt_length, solution_check(rewards), options.max_bad_rows)
        self._rows = RowStore(setup.encoder, screen, self._processes)
        train_handles = self._rows.handles(train_dataset, "train_dataset")
        train_rows = self._rows.screened[0]
        check_enough_rows(args, len(train_rows.usable), len(train_rows.problems))
        eval_handles = None if eval_dataset is None else self._rows.handles(eval_dataset, "eval_dataset")
        for rows in self._rows.screened:
            check_signatures(list(filter(is_function, rewards)), rows.column_names)
        if any(rows.mixes_text_and_images for rows in self._rows.screened):
            setup = for_mixed_rows(setup, args, sampling)

        # Our head does its own casting. TRL's reaches for an attribute that vision-language models lack.
        fp32_head, args.cast_lm_head_to_fp32 = args.cast_lm_head_to_fp32, False
        args.model_init_kwargs, args.pad_to_multiple_of = setup.init_kwargs, None
        try:
            super().__init__(
                model, rewards, args, train_handles, eval_handles, setup.encoder.processor, **trl_arguments
            )
        finally:
            args.cast_lm_head_to_fp32 = fp32_head

        self._prepare_models(setup, options)
        sampling = with_end_tokens(sampling, setup.encoder, self.model.generation_config)
        # TRL counts cut-off completions by this list, and saved models must stop where training did.
        self.eos_token_ids = self.model.generation_config.eos_token_id = list(sampling.eos_token_id)
        self._sampler = Sampler(sampling, setup.path, in_lockstep=samples_sharded(args), fp32_head=fp32_head)
        self._head = HeadSettings(
            args.temperature, options.logit_computation_mini_batch_size, fp32_head, self._entropy_bonus_enabled
        )
        self._generation = Generation([])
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
        summary = describe_run(self, train_rows, self._sampler)
        self._recorder = RunRecorder(args.output_dir, settings, summary, train_rows.problems, debug_log)
        self.add_callback(self._recorder)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.add_callback(ProgressLines if args.disable_tqdm else Progress)

    def _prepare_models(self, setup: ModelSetup, options: PromptOptions) -> None:
        if is_peft_model(self.model) and self.model.active_peft_config.is_prompt_learning:
            raise UsageError("`peft_config` cannot be a prompt-learning method: its tokens would not be scored.")
        policy = self._bare(self.model)
        prepare_model(policy, setup.path)
        if self.ref_model is not None:
            prepare_model(self._bare(self.ref_model), setup.path)
        if options.freeze_vision:
            freeze_vision(policy)
        # Trainer switches the cache off in the config, from where it would be saved. Scoring never uses it anyway.
        policy.config.use_cache = self.args.use_cache or not isinstance(self.args, GRPOConfig)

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
            return self._roll_out(handles)
        micro_batches = self.args.steps_per_generation
        if self._buffered_inputs is None and not self.args.ignore_data_skip:  # a resumed run starts part-way
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        if self._buffered_inputs is None or self._step % (micro_batches * self.num_iterations) == 0:
            self._buffered_inputs = batches.split_batch(self._roll_out(handles), micro_batches)
        batch = self._buffered_inputs[self._step % micro_batches]
        if ROLLOUTS in batch:  # its first use
            self._recorder.add_rollouts(self.state, batch.pop(ROLLOUTS))
        return batch

    def _roll_out(self, handles: list[Handle]) -> Batch:
        generation = self._generation = Generation(self._rows.load(handles))
        if self.model.training:
            self._rows.load_ahead(self._order.following([key_of(handle)[1] for handle in handles]))
            self._recorder.add_skipped(self.state, self._rows.newly_skipped())
        # TRL sees no image, or it would preprocess one for every completion.
        batch = self._generate_and_score_completions([{"prompt": row.example.prompt} for row in generation.rows])
        if self.log_completions and self.log_multimodal:
            self._logs["images"].extend(gather_object([row.images for row in generation.rows]))
        rollouts = batches.to_rollouts(generation, batch["advantages"], self.reward_func_names, self._tokenizer)
        return batch | {PROMPTS: generation.prompts, ROLLOUTS: rollouts}

    # Sampling and rewards

    @contextmanager
    def _model_for_sampling(self) -> Iterator[nn.Module]:
        gather, checkpointing = self.args.ds3_gather_for_generation, self.args.gradient_checkpointing_kwargs
        with (
            unwrap_model_for_generation(self.model_wrapped, self.accelerator, gather, None, checkpointing) as model,
            self._dist.summon_full_params(self.model_wrapped, recurse=False),
            self.accelerator.autocast(),
        ):
            yield model

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.token_ids.tolist() for prompt in self._generation.prompts], None, {}

    def _generate_single_turn(self, *trl_inputs: Any, **trl_options: Any) -> tuple[list[list[int]], None, None]:
        prompts, counts = zip(*batches.runs_of(self._generation.prompts), strict=True)
        with profiling_context(self, "generate"), self._model_for_sampling() as model:
            groups = self._sampler.sample(model, prompts, max(counts))
        # Counts differ only under a plain TRL config, whose batches can end in the middle of a group.
        self._generation.completion_ids = [
            list(ids) for group, count in zip(groups, counts, strict=True) for ids in group.completions[:count]
        ]
        return self._generation.completion_ids, None, None

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        rows = self._generation.rows
        columns, prompts = [row.reward_columns for row in rows], [row.reward_prompt for row in rows]
        functions, places = self.reward_funcs, [row.example.place for row in rows]
        named = zip(functions, self.reward_func_names, strict=True)
        self.reward_funcs = [guarded(reward, name, places) if is_function(reward) else reward for reward, name in named]
        try:
            rewards = super()._calculate_rewards(columns, prompts, completions, completion_ids)  # of all ranks
        finally:
            self.reward_funcs = functions
        self._log_metric("rewards/unscored_ratio", rewards.isnan().all(dim=1).float().mean().item())
        self._generation.rewards = rewards.split(len(rows))[self.accelerator.process_index].tolist()
        return rewards

    # Scoring

    def _score(
        self, model: nn.Module, prompts: list[Prompt], ids: Tensor, mask: Tensor, router_loss: bool = False
    ) -> Scores:
        with self.accelerator.autocast():
            scores = score(model, batches.to_groups(prompts, ids, mask), self._sampler.path, self._head, router_loss)
        width = ids.size(1)
        return Scores(
            batches.widen(scores.log_probs, width), batches.widen(scores.entropies, width), scores.router_loss
        )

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
            return pixel_values
        prompts, size = self._generation.prompts, batch_size or len(input_ids)
        ids, mask = input_ids[:, -logits_to_keep:], attention_mask[:, -logits_to_keep:]
        parts = [slice(start, start + size) for start in range(0, len(prompts), size)]
        return torch.cat([self._score(model, prompts[p], ids[p], mask[p]).log_probs for p in parts]), None, None

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        mask = inputs["completion_mask"]
        scores = self._score(model, inputs[PROMPTS], inputs["completion_ids"], mask, self.aux_loss_enabled)
        # TRL asks for the log-probs itself, and passes on only a fixed list of keys. Ours travel in one of them.
        inputs = inputs | {"pixel_values": scores}
        if self.beta != 0.0:
            reference, bound = inputs["ref_per_token_logps"], scores.log_probs.detach() + MAX_KL_LOG_RATIO
            inputs["ref_per_token_logps"] = torch.minimum(reference, bound)
            counts = torch.stack([((reference > bound) * mask).sum(), mask.sum()])
            clipped, tokens = self.accelerator.reduce(counts, reduction="sum").tolist()
            mode = "train" if self.model.training else "eval"
            self._metrics[mode]["kl/clipped_ratio"].append(clipped / max(tokens, 1))
        return super()._compute_loss(model, inputs)

    # Validation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        answerer = Answerer(self._sampler, self._tokenizer)
        self._validation = Validation(answerer, self.reward_funcs, self.reward_weights.tolist(), self.state)
        device = self.accelerator.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):  # validating must not change the run
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows, step = self._rows.screened[key_of(dataloader.dataset[0])[0]], self.state.global_step
        folder = RunFolder(self.args.output_dir).validation / f"step-{step}{metric_key_prefix.removeprefix('eval')}"
        settings = asdict(self._prompt_settings) | {"step": step, "skipped_rows": [p.record() for p in rows.problems]}
        metrics = self._validation.finish(folder, settings, self._processes)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(self, model: nn.Module, handles: list[Handle], *trl_inputs: Any, **trl_options: Any) -> Any:
        with self._model_for_sampling() as unwrapped:
            self._validation.answer(unwrapped, list(dict.fromkeys(self._rows.load(handles))))
        if also_samples_groups(self.args, self.reward_funcs):
            return super().prediction_step(model, handles, *trl_inputs, **trl_options)
        return None, None, None

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:  # first, since saving may push the folder to the Hub
            self._prompt_settings.save(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with saving_under_live_names(self._bare(self.model)):
            super()._save_checkpoint(model, trial)

"""TRL's GRPO trainer, with the step of `rl/step.py` in the place of its own.

TRL keeps the config, the model's loading, the order of the rows, logging and callbacks.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1.config.checks import also_samples_groups
from open_r1.config.grpo import GRPOConfig
from open_r1.config.sampling import with_end_tokens
from open_r1.dataset.loading import EpochSampler, ExampleId, Rows, as_loader_ids
from open_r1.evaluation.validation import Validator
from open_r1.rewards.builtin import accuracy_reward
from open_r1.rewards.calling import distinct
from open_r1.rewards.lookup import is_function
from open_r1.rl.buffer import Batch
from open_r1.rl.context import BatchSizes, LoopState, RewardSettings, StepContext
from open_r1.rl.grading import Grading
from open_r1.rl.local_sampler import LocalSampler
from open_r1.rl.losses import LossSettings
from open_r1.rl.objective import EntropyBonus, Objective
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.samplers import RolloutSampler
from open_r1.rl.staleness import StaleRollouts
from open_r1.rl.step import Step
from open_r1.rl.vllm_sampler import VLLMRolloutSampler
from open_r1.runs import tracking
from open_r1.runs.describe import describe_run
from open_r1.runs.options import completions_in_a_step, kl_weight
from open_r1.runs.recorder import debug_log_path
from open_r1.runs.summary import Batching, RunSummary
from open_r1.sharing.head import HeadSettings
from open_r1.tools.interaction import Factories
from open_r1.trainer.assembly import ResolvedArguments, TrainerArguments
from open_r1.trainer.base import BaseTrainer
from open_r1.trainer.trl_bridge import Bridge, is_overridden
from open_r1.utils.errors import UsageError, is_out_of_space
from open_r1.utils.patching import replaced

Function = Callable[..., Any] | str | None


def _kept_in(part: str, name: str) -> Any:
    """Return a property for an attribute of TRL's whose value one of our parts keeps."""
    return property(
        lambda self: getattr(getattr(self, part), name), lambda self, value: setattr(getattr(self, part), name, value)
    )


class GRPOTrainer(BaseTrainer, trl.GRPOTrainer):
    """GRPO for vision-language models, with TRL's gradient at a fraction of the work.

    Takes `trl.GRPOTrainer`'s arguments. Rows may have TRL's columns (`prompt`, `image` or `images`) or R1-V's.
    The further keywords override `args`, and those that end in `_func` also take the function itself: see
    docs/algorithm.md, and for several turns docs/tools.md and docs/agents.md.
    `run_settings` are added to those in `run.json`.
    """

    command = "grpo"
    config_class: Any = GRPOConfig
    _keeps_first_adapter = False  # although there is no KL term
    _phases: tuple[str, ...] = ("loading", "sampling", "rewards", "reference")
    _sampler_class: type[RolloutSampler] = LocalSampler
    _needs_rewards = True
    _has_second_tower = False  # a teacher's, whose features are cached too
    reward_funcs: list[Any]
    reward_processing_classes: list[Any]
    reward_func_names: list[str]
    _current_train_step_time: float
    _step = _kept_in("_context", "micro_batches_done")
    entropy_coef = _kept_in("_entropy_bonus", "coefficient")
    _last_world_entropy = _kept_in("_entropy_bonus", "last_entropy")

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
        advantage_func: Function = None,
        loss_func: Function = None,
        token_advantage_func: Function = None,
        token_weight_func: Function = None,
        images_func: Function = None,
        contrast_images_func: Function = None,
        next_rows_func: Function = None,
        history_func: Function = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        environment: type | str | None = None,
        environment_factory: Factories | None = None,
        run_settings: Mapping[str, Any] | None = None,
        **trl_arguments: Any,
    ) -> None:
        args = args or self.config_class()
        keywords = {
            "max_pixels": max_pixels,
            "min_pixels": min_pixels,
            "attn_implementation": attn_implementation,
            "advantage_func": advantage_func,
            "loss_func": loss_func,
            "token_advantage_func": token_advantage_func,
            "token_weight_func": token_weight_func,
            "images_func": images_func,
            "contrast_images_func": contrast_images_func,
            "next_rows_func": next_rows_func,
            "history_func": history_func,
            "tools": tools,
            "environment": environment,
            "environment_factory": environment_factory,
        }
        positional = model, reward_funcs, args, train_dataset, eval_dataset, processing_class
        arguments = TrainerArguments(*positional, keywords, trl_arguments, run_settings or {})
        debug_log = debug_log_path(args.output_dir)
        self._resolved = resolved = self._check(arguments)
        self._run, self._interruptions, self._sampler = resolved.run, resolved.interruptions, resolved.sampler
        sources = self._loss_settings, self._reward_settings, self._loop_state
        self._context = StepContext(
            BatchSizes.of(args), self._run.processes, self._interruptions, *sources, self._report
        )
        target = args.entropy_target if args.use_adaptive_entropy else None
        bounds = args.entropy_coef_min, args.entropy_coef_max
        self._entropy_bonus = EntropyBonus(args.entropy_coef, target, args.entropy_coef_delta, bounds)

        # The head, vLLM and a reference that is a second model are ours to set up, so TRL is told of none of them.
        ours: dict[str, Any] = {"cast_lm_head_to_fp32": False, "use_vllm": False, "sync_ref_model": False}
        # With a beta, TRL keeps a copy of an adapter that does not start as the bare model: a trained one, or PiSSA.
        beta = 0.0 if self._run.peft_config is None else kl_weight(args) or float(self._keeps_first_adapter)
        processor = self._run.setup.encoder.processor
        rewards = list(resolved.rewards) or [accuracy_reward]  # TRL insists on one, and distillation needs none
        if any(isinstance(reward, str) for reward in rewards):  # TRL loads those as reward models
            ours["model_init_kwargs"] = dict(self._run.setup.init_kwargs)
        with replaced(args, **ours, beta=beta, reward_weights=resolved.reward_weights or None):
            super().__init__(model, rewards, args, *resolved.example_ids, processor, **trl_arguments)
        if not resolved.rewards:
            self.reward_funcs, self.reward_func_names, self.reward_processing_classes = [], [], []
            self.reward_weights = torch.zeros(0)
        self.beta, self.reward_func_names = kl_weight(args), distinct(self.reward_func_names)
        head = HeadSettings(
            args.temperature, self._run.options.logit_computation_mini_batch_size, args.cast_lm_head_to_fp32
        )
        self.use_vllm = self._sampler.is_vllm
        self.data_collator = as_loader_ids
        self._adopt_model(head, with_reference=self.beta != 0)

        sampling = with_end_tokens(resolved.sampling, self._run.setup.encoder, self.model.generation_config)
        self.model.generation_config.eos_token_id = self.eos_token_ids = list(sampling.eos_token_id)
        self._sampler.connect(self._context, self._policy, sampling)
        self._own_step = self._build_step()
        self._validator = Validator(self._own_step.rollouts)
        self._choose_step()
        self._start_records(resolved.sampling.max_new_tokens, debug_log)
        self._own_step.log.recorder = self._recorder

    def _check(self, arguments: TrainerArguments) -> ResolvedArguments:
        if arguments.args.use_vllm and not self._sampler_class.is_vllm:
            raise UsageError(f"`use_vllm` needs {type(self).__name__.removesuffix('Trainer')}VLLMTrainer.")
        return ResolvedArguments(arguments, self.command, self._sampler_class, self._needs_rewards, lambda: self.state)

    def _build_step(self) -> Step:
        context, functions = self._context, self._resolved.functions
        grading = Grading(context, self._resolved.task_rewards, self._run, self.meter)
        grading.calculate = self._own_rewards
        grading.logged_metrics, grading.logged_columns = self._pending_metrics, self._pending_extra_logs
        source = StaleRollouts if self._run.options.max_staleness else RolloutSource
        rollouts = source(context, self._run, self._policy, self._sampler, grading, functions)
        rollouts.log.on_batch = self._log_batch
        return Step.grpo(rollouts, Objective(context, functions, self._entropy_bonus))

    def _choose_step(self) -> None:
        """Choose the step to run. It goes through the bridge only if one of TRL's methods is overridden."""
        self._bridge = bridge = Bridge(self, self._own_step)
        if bridge.overridden and self._run.options.max_staleness:
            raise UsageError(
                f"--max_staleness cannot be honoured while `{min(bridge.overridden)}` is overridden: it would expect "
                "fresh rollouts. Pass a function, such as --loss_func, whose advantages are corrected for their age."
            )
        self._rl_step = bridge if bridge.overridden else self._own_step
        self._own_step.rollouts.grades_early = not is_overridden(self, "_calculate_rewards")
        objective, options = self._own_step.objective, self._run.options
        reads_entropies = objective.entropy_bonus.is_enabled or objective.functions.loss_func or bridge.changes_loss
        self._policy.head = replace(self._policy.head, entropy_gradient=bool(reads_entropies))
        may_skip = objective.needs_advantage and not (bridge.overridden or options.score_original_images)
        self._sampler.keeps_entropies = may_skip and self._run.setup.sharing is not None

    def _at_start(self) -> None:
        self._choose_step()
        self._policy.start(self._sampler.has_whole_tower, self._has_second_tower)
        self._sampler.start()
        self._own_step.buffer.reload()

    def train(self, *args: Any, **options: Any) -> Any:
        with closing(self._own_step.rollouts):
            return super().train(*args, **options)

    def _summary(self) -> RunSummary:
        return describe_run(self._run, self.model, self._batching(), self._sampler.describe())

    def _batching(self) -> Batching:
        completions, size = completions_in_a_step(self.args), self.num_generations
        left_over = len(self.train_dataset) % (self.args.generation_batch_size // size)
        return Batching(completions / size, completions, left_over)

    # What the step reads of TRL's attributes

    def _loss_settings(self) -> LossSettings:
        names = (setting.name for setting in fields(LossSettings))
        holders = self, self.args, self._run.options  # a plain `trl.GRPOConfig` lacks our options
        given = {name: next(getattr(one, name) for one in holders if hasattr(one, name)) for name in names}
        given["router_aux_loss_coef"] = self.router_aux_loss_coef if self.aux_loss_enabled else 0.0
        return LossSettings(**given)

    def _reward_settings(self) -> RewardSettings:
        terms = self.reward_funcs, self.reward_func_names, self.reward_weights
        return RewardSettings(*terms, self.scale_rewards, self.multi_objective_aggregation)

    def _loop_state(self) -> LoopState:
        steps = getattr(self, "current_gradient_accumulation_steps", 1)  # transformers sets it in training
        return LoopState(self.state, self.model.training, steps, self.accelerator.sync_gradients)

    # The step

    def _train_on(self, model: nn.Module, inputs: list[ExampleId], num_items_in_batch: Any) -> Tensor:
        began = time.perf_counter()
        loss = self._rl_step.learn(model, self._rl_step.next_micro_batch(inputs))
        self._step += 1
        self._current_train_step_time += time.perf_counter() - began
        if self.accelerator.sync_gradients:
            self._report("step_time", self._current_train_step_time)
            self._current_train_step_time = 0.0
        return loss

    def _get_train_sampler(self, dataset: Any = None) -> EpochSampler:
        trls = super()._get_train_sampler(dataset)
        counts = trls.mini_repeat_count, trls.batch_size, trls.repeat_count
        return EpochSampler(trls.data_source, *counts, trls.shuffle, self._run.data_seed)

    def _take_train_dataset(self) -> None:
        super()._take_train_dataset()
        self._resolved.check_rows()

    def _own_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        everyones = self._calculate_rewards(inputs, prompts, completions, completion_ids)
        return everyones.split(len(completions))[self.accelerator.process_index]

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        """Return (completions of all processes, terms), with NaN where a term does not apply."""
        device, gather = self.accelerator.device, self.accelerator.gather
        if not self.reward_funcs:
            return torch.zeros(len(completions) * self.accelerator.num_processes, 0)
        own, applies = self._own_step.rollouts.grading.call_functions(inputs, prompts, completions, completion_ids_list)
        rewards = gather(own.to(device).contiguous())
        if terms := [term for term, reward in enumerate(self.reward_funcs) if not is_function(reward)]:
            # TRL runs its own kind of reward model.
            names = ("reward_funcs", "reward_func_names", "reward_processing_classes")
            with replaced(self, **{name: [getattr(self, name)[term] for term in terms] for name in names}):
                scores = super()._calculate_rewards([{}] * len(completions), prompts, completions, completion_ids_list)
            rewards[:, terms] = scores.where(gather(applies[:, terms].to(device).contiguous()), torch.nan)
        return rewards

    def _log_batch(self, columns: Mapping[str, list[Any]]) -> None:
        """Count a batch's tokens, and add its completions to TRL's table."""
        if self.model.training:
            self.state.num_input_tokens_seen += sum(columns["prompt_length"]) + sum(columns["length"])
        self._metrics["train" if self.model.training else "eval"]["num_tokens"] = [self.state.num_input_tokens_seen]
        for name in columns.keys() & {"prompt", "completion", "advantages", "images"}:
            self._logs[name].extend(columns[name])
        for term, name in enumerate(self.reward_func_names):
            self._logs["rewards"][name].extend(rewards[term] for rewards in columns["rewards"])
        for name in sorted({name for logged in columns["logged"] for name in logged}):
            self._logs["extra"][name].extend(logged.get(name) for logged in columns["logged"])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._sampler.before_log(self._metrics["train" if self.model.training else "eval"])
        if self.model.training:
            logs.update(self._own_step.log.task_summary(self._metrics["train"]))
        shows = self.log_completions and bool(self._logs["prompt"])
        others = [name for name in self.args.report_to if name != "wandb"]  # it gets our table
        with replaced(self, log_completions=shows), replaced(self.args, report_to=others):
            try:
                super().log(logs, start_time)
            except OSError as error:
                if not is_out_of_space(error):
                    raise
                self._recorder.folder.note_failure(Path(self.args.output_dir, "completions"), error)
        if shows and "wandb" in self.args.report_to and self.accelerator.is_main_process:
            tracking.log_completions(self._logs, self.state.global_step, self.log_unique_prompts)

    # Validation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        with self._validator.validating():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics.update(
            self._validator.finish(
                dataloader.dataset[0], self._recorder.folder, self._prompt_settings, metric_key_prefix
            )
        )
        return output

    def prediction_step(
        self, model: nn.Module, example_ids: list[ExampleId], *trl_inputs: Any, **trl_options: Any
    ) -> Any:
        self._validator.answer(example_ids)
        if not also_samples_groups(self.args, self.reward_funcs):
            return None, None, None
        with torch.no_grad():
            return self._rl_step.learn(model, self._rl_step.next_micro_batch(example_ids)), None, None

    # What a checkpoint holds beyond any trainer's

    def _manifest(self) -> dict[str, Any]:
        return super()._manifest() | {"micro_batches_done": self._step}

    def _state_now(self) -> list[Callable[[], None]]:
        step = self._own_step
        return [*super()._state_now(), step.buffer.state_now(), step.rollouts.row_choice.state_now()]

    def _save_state(self, checkpoint: Path) -> None:
        super()._save_state(checkpoint)
        self._own_step.buffer.save(checkpoint)
        self._own_step.rollouts.row_choice.save(checkpoint)

    def _restore_state(self, checkpoint: Path) -> None:
        super()._restore_state(checkpoint)
        self._own_step.buffer.restore(self._run.identity.resumption)
        self._own_step.rollouts.row_choice.restore(checkpoint)

    # TRL's own step, for the subclasses that call it. Ours does not.

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        return self._bridge.prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        return self._bridge.generate_and_score_completions(inputs)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        return self._bridge.generate_single_turn(prompt_ids, images)

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        return self._bridge.compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *trl_inputs: Any, **trl_options: Any) -> Any:
        return self._bridge.get_per_token_logps_and_entropies(model, *trl_inputs, **trl_options)


class GRPOVLLMTrainer(GRPOTrainer):
    """Takes the arguments of `GRPOTrainer`, and reads the config's `vllm_*` fields whatever `use_vllm` says."""

    _sampler_class = VLLMRolloutSampler


# The names that R1-V's scripts use. They train any family too.
Qwen2VLGRPOTrainer, Qwen2VLGRPOVLLMTrainer = GRPOTrainer, GRPOVLLMTrainer

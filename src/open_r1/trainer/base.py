"""transformers' hooks, each handed to the part that does its work. All of our trainers have this one base."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from open_r1.errors import RewardFailed, Terminated
from open_r1.overrides import replaced
from open_r1.runs import checkpoints
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder
from open_r1.runs.summary import RunSummary
from open_r1.sharing.head import HeadSettings
from open_r1.trainer.config import CommonOptions, given_settings, options_of
from open_r1.trainer.describe import make_meter, prompt_settings
from open_r1.trainer.policy import Policy, bare_model
from open_r1.trainer.preparation import make_trainable
from open_r1.trainer.resuming import check_layout
from open_r1.trainer.rows import EpochSampler
from open_r1.trainer.run import Run
from open_r1.trainer.saving import CheckpointWriter
from open_r1.trainer.survival import GradientGuard, Interruptions, random_state_now

_CONTINUE = "Continue with --resume_from_checkpoint true."


class _AtStart(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


class BaseTrainer(transformers.Trainer):
    """Goes before the TRL trainer among a class's bases.

    A constructor sets `_run`, calls TRL's, and then `_adopt_model` and `_start_records`.
    """

    command: str  # as in `open-r1 COMMAND`
    config_class: Any
    _phases: tuple[str, ...]  # of a step, beside the update
    _run: Run
    _interruptions: Interruptions

    def _train_on(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        """Add one micro-batch's gradient, and return its loss."""
        raise NotImplementedError

    def _summary(self) -> RunSummary:
        raise NotImplementedError

    # Building

    def _adopt_model(self, head: HeadSettings, with_reference: bool) -> None:
        run, args = self._run, self.args
        make_trainable(self.model, run.setup, run.options.freeze_vision, self.accelerator)
        if self.is_fsdp_enabled:  # otherwise every rank would hold whole gradients until the last micro-batch
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        bare = bare_model(self.model, self.accelerator)
        # Trainer switches the cache off in the config, from where it would be saved. Scoring never uses it anyway.
        bare.config.use_cache = args.use_cache or not isinstance(args, CommonOptions)
        # Saved models must stop where training did.
        generation = self.model.generation_config
        generation.eos_token_id = list(run.setup.encoder.end_token_ids(generation))

        self.train_dataset = run.rows.training_rows
        self.meter = make_meter(run, bare, self._report, self._phases)
        self._policy = Policy(self, run, head, self.meter)
        if with_reference and run.peft_config is None:  # with an adapter, it is the model without that
            self._policy.load_reference(run.setup.config.name_or_path)
        self._checkpoints = CheckpointWriter(self)
        self._gradient_guard = GradientGuard(self, self._report)

    def _start_records(
        self, settings: Mapping[str, Any], max_new_tokens: int | None = None, debug_log: Path | None = None
    ) -> None:
        run, args = self._run, self.args
        self._prompt_settings = prompt_settings(run, max_new_tokens)
        settings = {"model_name_or_path": run.setup.config.name_or_path, **given_settings(args), **settings}
        self._recorder = RunRecorder(
            args.output_dir, settings, self._summary(), run.rows.screened[0].problems, debug_log
        )
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        progress = ProgressLines if args.disable_tqdm else Progress
        for callback in (self._recorder, self.meter, _AtStart(self._at_start), progress):
            self.add_callback(callback)

    def _at_start(self) -> None:
        self._policy.start(has_whole_tower=not self._run.engine.shards_weights)

    def _report(self, metric: str, value: float) -> None:
        self._metrics["train" if self.model.training else "eval"][metric].append(value)

    def get_optimizer_cls_and_kwargs(self, args: Any, model: nn.Module | None = None) -> tuple[Any, dict[str, Any]]:
        if not options_of(args).pure_bf16:
            return super().get_optimizer_cls_and_kwargs(args, model)
        import optimi

        # Kahan summation, and not stochastic rounding, under which DDP's replicas would drift apart.
        adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return optimi.AdamW, adam | {"kahan_sum": True, "foreach": False, "triton": False}

    # Rows

    def _take_train_dataset(self) -> None:
        """Check a `train_dataset` that has replaced the constructor's."""
        self._run.replace_training_rows(self.train_dataset)
        self.train_dataset = self._run.rows.training_rows
        self._recorder.describe(self._summary(), self._run.rows.screened[0].problems)

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, *others: Any, **options: Any
    ) -> Any:
        """A sampler may read the training rows' columns. The loader carries only their handles."""
        rows = self._run.rows
        if dataset is not rows.training_rows:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *others, **options)
        sampler, handles = sampler_fn(dataset), rows.training_handles_dataset
        rows.order = sampler if type(sampler) is EpochSampler else None
        return super()._get_dataloader(handles, description, batch_size, lambda _: sampler, *others, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._run.rows.handles(eval_dataset, "eval_dataset")
        elif self.eval_dataset is not None:  # it may have been replaced
            self.eval_dataset: Any = self._run.rows.handles(self.eval_dataset, "eval_dataset")
        with replaced(self.args, dataloader_drop_last=False):
            return super().get_eval_dataloader(eval_dataset)

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        """Raises `Terminated` if any process gets SIGTERM, and `RewardFailed`, both after saving."""
        if self.train_dataset is not self._run.rows.training_rows:
            self._take_train_dataset()
        checkpoint = checkpoints.checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
        if checkpoint is not None:
            self._restore_state(Path(checkpoint))
            if self.args.should_save:
                checkpoints.set_later_ones_aside(Path(checkpoint), Path(self.args.output_dir))
        self._rewinds: list[Callable[[], None]] = []  # to the end of the last finished step
        with self._interruptions.catching_sigterm():
            try:
                return super().train(checkpoint, *args, **options)
            except RewardFailed as failure:
                message = f"{failure}{self._save_finished_steps()}"
                raise (Terminated if self._interruptions.any_is_terminating() else RewardFailed)(message) from failure

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """transformers' has one backward pass, and a micro-batch here may need several."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer has modes too
            self.optimizer.train()
        if (interval := self.args.torch_empty_cache_steps) and self.state.global_step % interval == 0:
            clear_device_cache()
        return self._train_on(model, inputs, num_items_in_batch)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self._gradient_guard.check(model, super()._get_grad_norm(model, grad_norm))

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, model: nn.Module, *args: Any, **options: Any) -> None:
        self._rewinds, step = self._state_now(), self.state.global_step
        stops = self._interruptions.any_is_terminating() and step < self.state.max_steps
        if stops:
            self.control.should_log, self.control.should_save = True, True
        with replaced(self.args, save_only_model=self.args.save_only_model and not stops):
            super()._maybe_log_save_evaluate(loss, grad_norm, model, *args, **options)
            if stops and self._checkpoints.last_saved_step != step:
                self._save_checkpoint(model, None)
        if stops:
            raise Terminated(
                f"Stopped by SIGTERM after step {step}, which is saved in {self.args.output_dir}. {_CONTINUE}"
            )

    # Saving and resuming

    def _state_now(self) -> list[Callable[[], None]]:
        """Functions that undo what the next step changes before it can fail, so that resuming is still exact."""
        return [random_state_now(self.args.device)]

    def _save_finished_steps(self) -> str:
        """Save, since the unfinished step has changed no weight. Returns a sentence on what was saved."""
        if not self._rewinds:
            return ""
        if self._checkpoints.last_saved_step != self.state.global_step or self.args.save_only_model:
            for rewind in self._rewinds:
                rewind()
            with replaced(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, None)
        return f"\nStep {self.state.global_step} is saved in {self.args.output_dir}. {_CONTINUE}"

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoints.drafts or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        def write(draft: Path) -> None:
            super(BaseTrainer, self)._save_checkpoint(model, trial)
            if not self.args.save_only_model:
                self._save_state(draft)

        self._checkpoints.save(Path(self._get_output_dir(trial)), write, self._manifest())

    def _manifest(self) -> dict[str, Any]:
        return self._run.layout | {"reference": self._policy.reference and self._policy.reference.location}

    def _save_state(self, checkpoint: Path) -> None:
        """Add what transformers does not save. Every process calls this."""
        if self._policy.reference is not None:
            self._policy.reference.save(checkpoint, self.args.should_save)

    def _restore_state(self, checkpoint: Path) -> None:
        check_layout(checkpoint, self._run.layout, self.args.ignore_data_skip)
        self._recorder.resumed_from = checkpoint
        self._policy.restore_reference(checkpoint, checkpoints.manifest(checkpoint).get("reference"))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:  # first, since saving may push the folder to the Hub
            self._prompt_settings.save(output_dir or self.args.output_dir)
        if not self.is_fsdp_enabled:
            return super().save_model(output_dir, _internal_call)
        # With sharded checkpoints, transformers would write no model at all.
        with replaced(self.accelerator.state.fsdp_plugin, state_dict_type=StateDictType.FULL_STATE_DICT):
            return super().save_model(output_dir, _internal_call)

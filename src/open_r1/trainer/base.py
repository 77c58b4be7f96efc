"""transformers' hooks, each handed to the part that does its work. All of our trainers have this one base."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.trainer_utils import suppress_progress_bars

from open_r1.dataset.loading import EpochSampler
from open_r1.distributed.interruptions import GradientGuard, Interruptions, random_state_now, stopped_by
from open_r1.distributed.restoring import Hyperparameters, weights_only
from open_r1.modeling.weight_files import weights_digest
from open_r1.rl.policy import Policy, bare_model
from open_r1.runs import card_edits, checkpoints, tracking
from open_r1.runs.card_facts import CardOptions, card_of
from open_r1.runs.describe import make_meter, prompt_settings
from open_r1.runs.lock import locked
from open_r1.runs.model_card import ModelCard
from open_r1.runs.model_setup import make_trainable
from open_r1.runs.options import CommonOptions, options_of
from open_r1.runs.privacy import secrets_unpicklable, without_secrets
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder
from open_r1.runs.resuming import outdates_best_score
from open_r1.runs.saving import CheckpointWriter, Stopper
from open_r1.runs.setup import RunSetup
from open_r1.runs.summary import RunSummary
from open_r1.sharing.head import HeadSettings
from open_r1.trainer.trl_bridge import make_fused_head_copyable
from open_r1.utils.errors import CannotContinue, Terminated
from open_r1.utils.files import write_text
from open_r1.utils.patching import replaced


class _Hooks(TrainerCallback):
    def __init__(self, at_start: Callable[[], None], after_step: Callable[[], None]) -> None:
        self._at_start, self._after_step = at_start, after_step

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._at_start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._after_step()


class BaseTrainer(transformers.Trainer):
    """Goes before the TRL trainer among a class's bases.

    A constructor sets `_run`, calls TRL's, and then `_adopt_model` and `_start_records`.
    """

    command: str  # as in `open-r1 COMMAND`
    config_class: Any
    _phases: tuple[str, ...]  # of a step, beside the update
    _run: RunSetup
    _interruptions: Interruptions
    _hyperparameters: Hyperparameters | None = None
    _card_options = CardOptions()
    _pushes_in_training = False

    def _train_on(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        """Add one micro-batch's gradient, and return its loss."""
        raise NotImplementedError

    def _summary(self) -> RunSummary:
        raise NotImplementedError

    # Building

    def _adopt_model(self, head: HeadSettings, with_reference: bool) -> None:
        run, args = self._run, self.args
        make_fused_head_copyable(bare_model(self.model, self.accelerator))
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
        self._policy = Policy(
            run,
            self.accelerator,
            lambda: (self.model, self.model_wrapped),
            head,
            self.meter,
            self.aux_loss_enabled,
            self._get_learning_rate,
        )
        if with_reference and run.peft_config is None:  # with an adapter, it is the model without that
            self._policy.load_reference(run.setup.config.name_or_path)
        self._show_reference()
        self._checkpoints = CheckpointWriter(args, self.accelerator)
        self._gradient_guard = GradientGuard(self.accelerator, args, self._report)

    def _show_reference(self) -> None:
        if self._policy.reference is not None:
            self.ref_model = self._policy.reference.model

    def _start_records(self, max_new_tokens: int | None = None, debug_log: Path | None = None) -> None:
        run, args = self._run, self.args
        self._prompt_settings = prompt_settings(run, max_new_tokens)
        self._recorder = RunRecorder(
            args.output_dir, run.identity.settings, self._summary(), run.rows.checked[0].problems, debug_log
        )
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        progress = ProgressLines if args.disable_tqdm else Progress
        for callback in (self._recorder, self.meter, _Hooks(self._at_start, self._after_step), progress):
            self.add_callback(callback)

    def _at_start(self) -> None:
        self._policy.start(has_whole_tower=not self._run.backend.shards_weights)

    def _after_step(self) -> None:
        args, reference = self.args, self._policy.reference
        if reference and args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            reference.follow_policy(args.ref_model_mixup_alpha)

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
        self._recorder.describe(self._summary(), self._run.rows.checked[0].problems)

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, sampler_fn: Any = None, *others: Any, **options: Any
    ) -> Any:
        """Build a loader of example ids. Its sampler may still read the training rows' columns."""
        rows = self._run.rows
        if dataset is not rows.training_rows:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, *others, **options)
        sampler, example_ids = sampler_fn(dataset), rows.training_ids_dataset
        rows.order = sampler if type(sampler) is EpochSampler else None
        return super()._get_dataloader(example_ids, description, batch_size, lambda _: sampler, *others, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._run.evaluation_ids(eval_dataset)
        elif self.eval_dataset is not None:  # it may have been replaced
            self.eval_dataset: Any = self._run.evaluation_ids(self.eval_dataset)
        with replaced(self.args, dataloader_drop_last=False):
            return super().get_eval_dataloader(eval_dataset)

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        """Train. After saving, raises `Terminated` if any process gets SIGTERM or Ctrl-C, or `CannotContinue`."""
        if self.train_dataset is not self._run.rows.training_rows:
            self._take_train_dataset()
        run, folder = self._run, self._recorder.folder
        with folder.in_use(self.command, run.processes, nests=True):
            inputs = [source.name for rows in run.rows.checked for source in rows.examples.sources]
            run.processes.on_first(lambda: folder.refuse_to_destroy(inputs))
            checkpoint = checkpoints.checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
            self._recorder.resumption = None
            self._stopper = Stopper(self.args, self._interruptions, folder, self._save_resumable)
            if checkpoint is not None:
                run.take_habits_of(checkpoint)
                self._prompt_settings = prompt_settings(run, self._prompt_settings.max_completion_length)
                self._restore_state(Path(checkpoint))
            self._link_records()
            # Trackers record the arguments, and may save them with a copy of the model.
            init_kwargs = self.args.model_init_kwargs and without_secrets(self.args.model_init_kwargs)
            with (
                replaced(self, is_in_train=False),  # transformers leaves it set if training fails
                self._pushing_by_ourselves(),
                self._stopper.saving_first(),
                replaced(self.args, model_init_kwargs=init_kwargs),
                secrets_unpicklable(self.args),
            ):
                return super().train(checkpoint, *args, **options)

    def _inputs(self) -> dict[str, Any]:
        """Return what must be equal, beside the settings, for two runs to differ only in their seed."""
        run, rewards = self._run, getattr(self, "reward_func_names", None)
        digests = {"model": run.identity.origin.weights, "rows": run.rows.checked[0].digest}
        return {"trainer": self.command, "rewards": rewards, **digests}

    def _link_records(self) -> None:
        recorder = self._recorder
        recorder.links = {"origin": asdict(self._run.identity.origin), "inputs": self._inputs()}
        if "wandb" in self.args.report_to and self.is_world_process_zero():
            is_in_place = recorder.resumption and recorder.folder.has_checkpoint(recorder.resumption.checkpoint)
            earlier = recorder.folder.about().get("summary", {}).get("wandb") if is_in_place else None
            recorder.links["wandb"] = tracking.start_wandb(self.args, earlier)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **options: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # transformers asks this only after a step
            self.control.should_training_stop = True
            return
        # transformers sets the epoch once it has wrapped a resumed loader to skip batches. On several processes, that
        # no longer reaches the sampler, which would give the first epoch's order.
        if hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **options)

    def _evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        return {} if self._recorder.had_finished else super()._evaluate(*args, **options)

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **options)
        if not self.is_in_train:
            self._recorder.folder.raise_failure()
        return metrics

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Train on a micro-batch, which may take several backward passes where transformers makes one."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free optimizer has modes too
            self.optimizer.train()
        if (interval := self.args.torch_empty_cache_steps) and self.state.global_step % interval == 0:
            clear_device_cache()
        return self._train_on(model, inputs, num_items_in_batch)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        return self._gradient_guard.check(model, self.optimizer, norm, self.state.global_step + 1)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, model: nn.Module, *args: Any, **options: Any) -> None:
        with self._stopper.ending_a_step(self.state, self.control, self._state_now()):
            super()._maybe_log_save_evaluate(loss, grad_norm, model, *args, **options)

    def _finalize_training(self, trial: Any, *args: Any, **options: Any) -> Any:
        """Remove old checkpoints ourselves. With a limit of one, transformers would remove users' files in them too."""
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        with replaced(self.args, save_total_limit=None):
            output = super()._finalize_training(trial, *args, **options)
        if limit == 1 and best is not None and self.args.should_save:
            for folder in checkpoints.of_the_run(Path(self._get_output_dir(trial))):
                if not folder.samefile(best):
                    checkpoints.remove(folder)
        return output

    # Saving

    def _state_now(self) -> list[Callable[[], None]]:
        """Return functions that undo what the next step changes before it can fail, so that resuming stays exact."""
        return [random_state_now(self.args.device)]

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoints.drafts or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        def write(draft: Path) -> None:
            super(BaseTrainer, self)._save_checkpoint(model, trial)
            if not self.args.save_only_model:
                self._save_state(draft)

        run_folder = Path(self._get_output_dir(trial))
        self._checkpoints.save(self.model, self.state, run_folder, write, self._describe_draft)
        if self._pushes:
            self._push_from_checkpoint(str(run_folder / f"checkpoint-{self.state.global_step}"))

    def _save_resumable(self) -> None:
        if self._checkpoints.last_saved_step != self.state.global_step:
            with replaced(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, None)

    @property
    def _holds_best_model(self) -> bool:
        return self.args.load_best_model_at_end and not self.is_in_train and self.state.best_global_step is not None

    def _card(self, is_final: bool) -> ModelCard:
        state, end_tokens = self.state, self.model.generation_config.eos_token_id
        step = state.best_global_step if is_final and self._holds_best_model else state.global_step
        names, weights = getattr(self, "reward_func_names", ()), getattr(self, "reward_weights", ())
        rewards = dict(zip(names, map(float, weights), strict=False))
        return card_of(
            self._run, self._prompt_settings, end_tokens, rewards, self._card_options, state.log_history, step
        )

    def _describe_draft(self, draft: Path, folder: Path | None = None, is_the_runs: bool = True) -> dict[str, Any]:
        """Write the card of a model that goes to `folder`, or of a checkpoint, and return its manifest."""
        card, options = self._card(is_final=folder is not None), self._card_options
        card.write(draft, self._card_title(folder), options.metadata)
        weights = self._recorder.describe_weights(self.state, draft, is_the_runs)
        best = {"best_step": card.step} if folder and self._holds_best_model else {}
        return {**weights, **best, **self._manifest(), "inputs": self._inputs(), "card": card.record()}

    def _manifest(self) -> dict[str, Any]:
        return self._run.identity.record()

    def _save_state(self, checkpoint: Path) -> None:
        """Add what transformers does not save. Every process calls this."""
        if self._policy.reference is not None:
            self._policy.reference.save(checkpoint, self.args.should_save)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model. Then raise `Terminated`, if SIGTERM or Ctrl-C came meanwhile."""
        folder = Path(output_dir or self.args.output_dir)
        if self._checkpoints.drafts is not None:  # it is part of a checkpoint
            return self._write_model(folder)
        is_the_runs = folder.resolve() == self._recorder.folder.path.resolve()
        is_writing = is_the_runs and self.is_world_process_zero()  # callers do save from that process alone
        with (
            self._interruptions.catching_signals() as is_outermost,
            locked(folder, self.command, nests=True) if is_writing else nullcontext(),
        ):
            describe = functools.partial(self._describe_draft, folder=folder, is_the_runs=is_the_runs)
            self._checkpoints.save_model(folder, is_the_runs, self._write_model, describe)
        if not self.is_in_train:
            self._recorder.folder.raise_failure()
        if is_outermost and self._interruptions.received:
            raise stopped_by(self._interruptions.received, f". The model is saved in {folder}.")
        if self._pushes and not _internal_call:
            self._push_model(folder, "Model save")

    def _write_model(self, folder: Path) -> None:
        if self.args.should_save:
            self._save_beside_weights(folder)
        # With sharded checkpoints, transformers would write no model at all.
        plugin, whole = getattr(self.accelerator.state, "fsdp_plugin", None), StateDictType.FULL_STATE_DICT
        with replaced(plugin, state_dict_type=whole) if self.is_fsdp_enabled else nullcontext():
            super().save_model(str(folder), _internal_call=True)

    def _save_beside_weights(self, folder: Path) -> None:
        self._prompt_settings.save(folder)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None, **more: Any
    ) -> None:
        """Write the card of the run's folder, unless its README.md is a user's. Later cards keep what is given here."""
        if self._checkpoints.drafts is not None:  # TRL calls this for a checkpoint, which gets a card of its own
            return
        self._card_options = self._card_options.updated(model_name, dataset_name, tags, more)
        if self.is_world_process_zero():
            folder = self._recorder.folder.path
            text = self._card(is_final=True).text(self._card_title(folder), self._card_options.metadata)
            if card := card_edits.next_card(folder, text, weights_digest(folder)):
                write_text(folder / card_edits.FILE, card)

    def _card_title(self, folder: Path | None) -> str:
        on_the_hub = self.args.hub_model_id and self.args.hub_model_id.rpartition("/")[2]
        return self._card_options.title or on_the_hub or Path(folder or self.args.output_dir).resolve().name

    # The Hub. transformers would upload the whole folder, with the records of the data in it.

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.hub_model_id = self._run.hub.open(token, private)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and upload its own files and its card. `card` are the arguments of `create_model_card`."""
        named = card.get("model_name"), card.get("dataset_name"), card.get("tags")
        self._card_options = self._card_options.updated(*named, card)
        self.save_model(_internal_call=True)
        self.init_hf_repo(token, private)
        return self._push_model(Path(self.args.output_dir), commit_message or "End of training", blocking, revision)

    def push_final_model(self) -> None:
        """Under `push_to_hub`, upload the saved model unless it has just gone as it is. Its card may have changed."""
        folder = Path(self.args.output_dir)
        if self._pushes and self.is_world_process_zero() and not self._run.hub.has_pushed(folder):
            self._push_model(folder, "End of training")

    @property
    def _pushes(self) -> bool:
        return self.args.push_to_hub or self._pushes_in_training

    @contextmanager
    def _pushing_by_ourselves(self) -> Iterator[None]:
        """Switch `push_to_hub` off for others. Trackers save the model with a plain Trainer, which would obey it."""
        with (
            replaced(self, _pushes_in_training=self.args.push_to_hub),
            replaced(self.args, push_to_hub=False),
            suppress_progress_bars() if self._pushes else nullcontext(),
        ):
            try:
                yield
            except (Terminated, CannotContinue):  # the step that was saved first is still on its way
                self._finish_current_push()
                raise

    def _push_model(self, folder: Path, message: str, blocking: bool = True, revision: str | None = None) -> Any:
        if not self.is_world_process_zero():
            return None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        return self._run.hub.push_model(folder, message, blocking, revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            self._run.hub.push_checkpoint(Path(checkpoint_folder))

    def _finish_current_push(self) -> None:
        self._run.hub.wait()

    # Resuming

    def _restore_state(self, checkpoint: Path) -> None:
        identity = self._run.identity
        identity.check(checkpoint, checkpoints.manifest(checkpoint))
        self._recorder.resumption, self._recorder.settings = identity.resumption, identity.settings
        self._policy.restore_reference(checkpoint)
        self._show_reference()

    def _init_training_state(self, max_steps: int, *args: Any, **options: Any) -> tuple[int, int]:
        """Apply the given intervals of logging, saving and validation. transformers would take the checkpoint's."""
        progress, resumption = super()._init_training_state(max_steps, *args, **options), self._recorder.resumption
        self.state.compute_steps(self.args, max_steps)
        if resumption and outdates_best_score(resumption, self.state.best_global_step, self._run.rows.checked):
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None
        self._recorder.record_changes(self.state.global_step, max_steps)
        return progress

    def _prepare_for_training(self, max_steps: int, dataloader: Any, checkpoint: str | None) -> Any:
        """Make the optimizer, and load the checkpoint's into it without running any pickled code."""
        self._hyperparameters = None
        with weights_only(checkpoint, self.is_deepspeed_enabled) if checkpoint else nullcontext():
            prepared = super()._prepare_for_training(max_steps, dataloader, checkpoint)
        self._run.processes.gather(None)  # so that the folder changes only once every process has read it
        return prepared

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        if optimizer is None and self.is_deepspeed_enabled:  # which loads its state next
            self._hyperparameters = Hyperparameters.of(self.optimizer, scheduler)
        return scheduler

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        given = self._hyperparameters or Hyperparameters.of(self.optimizer, self.lr_scheduler)
        super()._load_optimizer_and_scheduler(checkpoint)
        given.apply(self.optimizer, self.lr_scheduler)

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        with weights_only(checkpoint, uses_deepspeed=False):
            super()._load_from_checkpoint(checkpoint, model)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint and "seed" not in self._run.identity.resumption.changed:
            with weights_only(checkpoint, uses_deepspeed=False):
                super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        with weights_only(self.state.best_model_checkpoint, self.is_deepspeed_enabled):
            super()._load_best_model()

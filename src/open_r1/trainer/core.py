"""What all of our trainers share: checked rows, a model on the shared path, the reference and the run folder.

A constructor calls `_settle_model`, `_settle_rows` and `_settle_layout`, which refuse what they can before any weights
load; then TRL's constructor; then `_adopt_model` and `_start_records`.
"""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from open_r1.data.chats import Template
from open_r1.data.replies import REPLIES_OF
from open_r1.engines.devices import refuse_unusable_gpu
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.modeling.screening import Screen
from open_r1.overrides import replaced
from open_r1.processes import Processes
from open_r1.runs.checkpoints import checkpoint_to_resume, manifest
from open_r1.runs.flops import FlopCounter, peak_tflops
from open_r1.runs.meter import StepMeter
from open_r1.runs.progress import Progress, ProgressLines
from open_r1.runs.recorder import RunRecorder
from open_r1.runs.summary import Batching
from open_r1.sharing.ulysses import SequenceParallelGroup
from open_r1.trainer import reuse
from open_r1.trainer.checks import check_arguments
from open_r1.trainer.config import CommonOptions, PromptOptions, given_settings, options_of
from open_r1.trainer.describe import describe_run
from open_r1.trainer.preparation import for_mixed_rows, make_trainable, set_up_model
from open_r1.trainer.reference import Reference
from open_r1.trainer.resuming import check_layout, describe_layout
from open_r1.trainer.rows import RowStore
from open_r1.trainer.scoring import Scoring

logger = logging.getLogger(__name__)


class _AtStart(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


class Core(Scoring):
    """Goes before the TRL trainer among a class's bases."""

    command: str  # as in `open-r1 COMMAND`
    config_class: Any
    _phases: tuple[str, ...]  # of a step, beside the update
    _writes_text = True

    # Before the weights load

    def _settle_model(
        self,
        model: Any,
        processor: Any,
        args: Any,
        options: PromptOptions,
        trl_arguments: Mapping[str, Any],
        attention: str | None = None,
    ) -> None:
        if not (isinstance(args, CommonOptions) or args.use_cpu):  # our own configs have checked
            refuse_unusable_gpu()
        is_adapted = not isinstance(model, str) and is_peft_model(model)
        self._peft_config = model.active_peft_config if is_adapted else trl_arguments.get("peft_config")
        check_arguments(args, options, uses_peft=self._peft_config is not None)
        if options.pure_bf16 and importlib.util.find_spec("optimi") is None:
            raise UsageError("--pure_bf16 needs optimi. Install it with: pip install torch-optimi")
        if trl_arguments.get("quantization_config") and Engine.of(args).shards_weights:
            raise UsageError("--load_in_4bit and --load_in_8bit cannot be sharded. Use DDP, or ZeRO-1 or 2.")
        if self._peft_config is not None and self._peft_config.is_prompt_learning:
            raise UsageError("`peft_config` cannot be a prompt-learning method: its tokens would not be scored.")
        if isinstance(model, str) and self._writes_text:
            refuse_reward_model(model)
        if args.ddp_find_unused_parameters is None:  # with reentrant checkpointing, it marks parameters ready twice
            args.ddp_find_unused_parameters = not reuse.is_reentrant(args)
        self._setup = set_up_model(model, processor, args, options, attention, self._peft_config)
        self._processes = Processes(args.process_index, args.world_size)
        self._options = options
        self._team = SequenceParallelGroup(options.ulysses_size, args.ddp_timeout) if options.ulysses_size > 1 else None
        args.model_init_kwargs, args.pad_to_multiple_of = self._setup.init_kwargs, None

    def _settle_rows(self, args: Any, train: Any, evaluation: Any, **screening: Any) -> tuple[Any, Any]:
        """Datasets of handles, for TRL. `screening` are further fields of `Screen`."""
        if (args.eval_on_start or args.eval_strategy != "no") and evaluation is None:
            raise UsageError("--eval_strategy and --eval_on_start need an `eval_dataset`.")
        encoder, options = self._setup.encoder, self._options
        screen = Screen(
            encoder, options.max_prompt_length, max_bad_rows=options.max_bad_rows, video=encoder.video, **screening
        )
        self._rows = RowStore(encoder, screen, self._processes, REPLIES_OF[self.command])
        train = self._rows.handles(train, "train_dataset")
        evaluation = None if evaluation is None else self._rows.handles(evaluation, "eval_dataset")
        tower_calls = {count for rows in self._rows.screened for count in rows.tower_calls}
        if len(tower_calls) > 1 or 2 in tower_calls:  # the stand-in prompt makes one
            self._setup = for_mixed_rows(self._setup, args)
        # The loader carries only handles, and SIGTERM would kill its workers. A thread of ours decodes the rows.
        if args.dataloader_num_workers:
            logger.info("--dataloader_num_workers starts no workers: a thread decodes the next batch instead.")
        args.dataloader_num_workers, args.dataloader_persistent_workers = 0, False
        args.dataloader_prefetch_factor = None
        return train, evaluation

    def _settle_layout(self, args: Any, order: Mapping[str, Any]) -> None:
        """`order` has the trainer's own settings that decide which rows a step gets."""
        self._layout = describe_layout(args, self.command, self._rows.screened[0], self._peft_config is not None, order)
        if checkpoint := checkpoint_to_resume(args.resume_from_checkpoint, args.output_dir):
            check_layout(checkpoint, self._layout, args.ignore_data_skip)

    # Once they have

    def _adopt_model(self, with_reference: bool) -> None:
        """With an adapter, the reference is the model without it."""
        make_trainable(self.model, self._setup, self._options.freeze_vision, self.accelerator)
        if self.is_fsdp_enabled:  # otherwise every rank would hold whole gradients until the last micro-batch
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        # Trainer switches the cache off in the config, from where it would be saved. Scoring never uses it anyway.
        self._bare(self.model).config.use_cache = self.args.use_cache or not isinstance(self.args, CommonOptions)
        # Saved models must stop where training did.
        generation = self.model.generation_config
        generation.eos_token_id = list(self._setup.encoder.end_token_ids(generation))
        if with_reference and self._peft_config is None:
            self._load_reference(self._setup.config.name_or_path)

    def _load_reference(self, name: str) -> None:
        if self._reference is not None:
            self.remove_callback(self._reference)
        offload = self._options.offload_ref_model
        self._reference = Reference(name, self.model, self._setup, self.args, self.accelerator, offload)
        self.ref_model = self._reference.model
        self.add_callback(self._reference)

    def _start_records(
        self,
        settings: Mapping[str, Any],
        batching: Batching,
        sampling: Mapping[str, Any] | None = None,
        debug_log: Path | None = None,
    ) -> None:
        args, options, rows = self.args, self._options, self._rows.screened[0]
        template = rows.examples.template or Template()
        self._prompt_settings = PromptSettings(
            template.question,
            template.system_prompt,
            args.chat_template_kwargs,
            sampling["max_new_tokens"] if sampling else None,
            options.min_pixels,
            options.max_pixels,
            **asdict(self._setup.encoder.video),
            tasks={name: task.record() for name, task in rows.tasks.items() if task.record()} or None,
        )
        settings = {"model_name_or_path": self._setup.config.name_or_path, **given_settings(args), **settings}
        summary = describe_run(self, rows, self._setup.path, batching, sampling)
        self._recorder = RunRecorder(args.output_dir, settings, summary, rows.problems, debug_log)
        flop_counter = FlopCounter(self._bare(self.model)) if unlisted_part(self._setup.config) is None else None
        is_half = args.bf16 or args.fp16 or options.pure_bf16  # the known peaks are for 16 bits
        peak = options.peak_tflops or (peak_tflops(args.device) if is_half else None)
        self.meter = StepMeter(args.device, self._processes, self._report, flop_counter, peak, self._phases)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        progress = ProgressLines if args.disable_tqdm else Progress
        for callback in (self._recorder, self.meter, _AtStart(self._at_start), progress):
            self.add_callback(callback)

    # transformers' hooks

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._rows.handles(eval_dataset, "eval_dataset")
        with replaced(self.args, dataloader_drop_last=False):
            return super().get_eval_dataloader(eval_dataset)

    def get_optimizer_cls_and_kwargs(self, args: Any, model: nn.Module | None = None) -> tuple[Any, dict[str, Any]]:
        if not options_of(args).pure_bf16:
            return super().get_optimizer_cls_and_kwargs(args, model)
        import optimi

        # Kahan summation, and not stochastic rounding, under which DDP's replicas would drift apart.
        adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return optimi.AdamW, adam | {"kahan_sum": True, "foreach": False, "triton": False}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:  # first, since saving may push the folder to the Hub
            self._prompt_settings.save(output_dir or self.args.output_dir)
        super().save_model(output_dir, _internal_call)

    # What a checkpoint holds beyond transformers' own

    def _describe_state(self) -> dict[str, Any]:
        return self._layout | {"reference": self._reference and self._reference.location}

    def _save_own_state(self, checkpoint: Path) -> None:
        if self._reference is not None:
            self._reference.save(checkpoint, self.args.should_save)

    def _restore_own_state(self, checkpoint: Path) -> None:
        check_layout(checkpoint, self._layout, self.args.ignore_data_skip)
        self._recorder.resumed_from = checkpoint
        if self._reference is not None:
            name = manifest(checkpoint).get("reference") or self._reference.location
            if Path(name).is_absolute() and not Path(name).exists():
                logger.warning(f"The run's reference model, {name}, is gone. Using {self._reference.location}.")
            elif name != self._reference.location:  # the run is continued with its checkpoint as the model
                self._load_reference(name)
            self._reference.restore(checkpoint)

"""What any trainer resolves before its weights load, so that a mistake is refused at once."""

import functools
import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from accelerate.utils import is_peft_model

from open_r1.data.chats import field_names
from open_r1.data.examples import Examples
from open_r1.data.options import OVERLAP_POLICIES
from open_r1.data.replies import replies_of
from open_r1.data.sources import dataset_source
from open_r1.dataset.checking import RowChecker
from open_r1.dataset.loading import RowStore
from open_r1.distributed.backend import Backend
from open_r1.distributed.devices import refuse_unusable_gpu
from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS, default_lora_targets
from open_r1.modeling.checkpoint import saved_prompt_settings
from open_r1.modeling.habits import Habits
from open_r1.runs.checkpoints import checkpoint_to_resume, manifest
from open_r1.runs.hub import HubRepository
from open_r1.runs.identity import Identity
from open_r1.runs.model_setup import for_mixed_rows, is_reentrant, set_up_model
from open_r1.runs.options import CommonOptions, RolloutOptions, data_seed
from open_r1.runs.resuming import finished_run
from open_r1.sharing.ulysses import SequenceParallelGroup
from open_r1.tools.interaction import Interaction
from open_r1.utils.errors import UsageError
from open_r1.utils.files import read_mapping
from open_r1.utils.processes import Processes

logger = logging.getLogger(__name__)


class RunSetup:
    """A run before its weights load: the model's config and processor, the checked rows, and the processes.

    A trainer's constructor makes one, calls `check_rows` and `identity.check_order`, and then lets TRL load weights.
    """

    rows: RowStore
    interaction: Interaction | None = None  # set before `check_rows`, since prompts describe its tools

    def __init__(
        self,
        command: str,
        model: Any,
        processor: Any,
        args: Any,
        options: RolloutOptions,
        trl_arguments: Mapping[str, Any],
        run_settings: Mapping[str, Any],
        attention: str | None = None,
    ) -> None:
        self.command, self.args, self.options = command, args, options
        self.backend, self.data_seed = Backend.of(args), data_seed(args)
        is_adapted = not isinstance(model, str) and is_peft_model(model)
        self.peft_config = model.active_peft_config if is_adapted else trl_arguments.get("peft_config")
        self.quantization = trl_arguments.get("quantization_config")
        if self.quantization is not None and not isinstance(model, str):
            raise UsageError("`quantization_config` cannot change a model that is already loaded. Pass its name.")
        self._check()
        self.setup = set_up_model(model, processor, args, options, attention, self.peft_config)
        if not is_adapted and getattr(self.peft_config, "target_modules", None) == DEFAULT_LORA_TARGETS:
            self._fit_default_targets()
        self._is_loaded = not isinstance(model, str)
        self._choose_habits()
        self.processes = Processes.of(args)
        self._overlap_policy = self._choose_overlap_policy()
        self.identity = Identity(self, run_settings, is_loaded=self._is_loaded)
        self.hub = HubRepository(args)
        if args.push_to_hub:
            self.processes.on_first(self.hub.open)
        size = options.ulysses_size
        self.sp_group = SequenceParallelGroup(size, args.ddp_timeout) if size > 1 else None
        args.pad_to_multiple_of = None
        if isinstance(model, str):
            args.model_init_kwargs = self.setup.init_kwargs

    def _check(self) -> None:
        args, options = self.args, self.options
        if not (isinstance(args, CommonOptions) or args.use_cpu):  # our own configs have checked
            refuse_unusable_gpu()
        if options.pure_bf16 and importlib.util.find_spec("optimi") is None:
            raise UsageError("--pure_bf16 needs optimi. Install it with: pip install torch-optimi")
        if self.quantization and self.backend.shards_weights:
            raise UsageError("--load_in_4bit and --load_in_8bit cannot be sharded. Use DDP, or ZeRO-1 or 2.")
        if self.peft_config is not None and self.peft_config.is_prompt_learning:
            raise UsageError("`peft_config` cannot be a prompt-learning method: its tokens would not be scored.")
        if args.ddp_find_unused_parameters is None:  # with reentrant checkpointing, it marks parameters ready twice
            args.ddp_find_unused_parameters = not is_reentrant(args)

    @functools.cached_property
    def resumed(self) -> str | None:
        """The folder of the checkpoint or the finished model that this run continues."""
        args = self.args
        if finished_run(args):
            return args.output_dir
        return checkpoint_to_resume(args.resume_from_checkpoint, args.output_dir)

    @functools.cached_property
    def resumed_manifest(self) -> Mapping[str, Any]:
        """What the folder in `resumed` says about itself. Empty for a new run."""
        return (finished_run(self.args) or manifest(self.resumed)) if self.resumed else {}

    def _choose_overlap_policy(self) -> str:
        """Resolve --held_out_overlap. A resumed run that recorded none has trained on all of its rows so far."""
        saved = self.resumed_manifest.get("settings", {}).get("held_out_overlap") or "keep"
        policy = self.options.held_out_overlap or (saved if self.resumed else "refuse")
        if policy not in OVERLAP_POLICIES:
            raise UsageError(f"--held_out_overlap must be one of {', '.join(OVERLAP_POLICIES)}, not {policy}.")
        if isinstance(self.args, CommonOptions):  # so that checkpoints record it
            self.args.held_out_overlap = self.args._given["held_out_overlap"] = policy
        return policy

    def _choose_habits(self, imitated: Examples | None = None) -> None:
        """Set the encoder's habits: by flags, or else by the resumed run, the replies, the model or its family."""
        encoder, name = self.setup.encoder, self.resumed or self.setup.config.name_or_path
        habits = encoder.habits
        if name and (Path(name).is_dir() or not self._is_loaded):  # a loaded model's name is no reason to ask the Hub
            habits = habits.with_settings(vars(saved_prompt_settings(name)))
        if encoder.opened_thinking([]) and not self.resumed:  # it may have been trained with its thinking off
            habits = replace(habits, think_tag="think")
        if imitated is not None and not self.resumed:
            habits = habits.taught_by(imitated)
        encoder.habits = habits.with_settings(vars(self.options))

    def take_habits_of(self, checkpoint: str) -> None:
        """Go on with a checkpoint's prompts, where `train` is given one that the arguments did not name."""
        encoder, checked = self.setup.encoder, self.rows.checked
        habits = Habits().with_settings(vars(saved_prompt_settings(checkpoint))).with_settings(vars(self.options))
        if self.interaction and habits.box_order != encoder.habits.box_order:  # its tools are already described
            raise UsageError(f"{checkpoint} was trained with box_order={habits.box_order!r}. Set that in the config.")
        if habits != encoder.habits:
            encoder.habits = habits
            checked[:] = [replace(rows, examples=rows.examples.with_think_tag(habits.think_tag)) for rows in checked]

    def _fit_default_targets(self) -> None:
        """Adapt the layers that this model has, unless the run continues an adapter that has only the usual ones."""
        config = self.setup.config
        if (targets := default_lora_targets(config)) == DEFAULT_LORA_TARGETS:
            return
        saved = Path(self.resumed, "adapter_config.json") if self.resumed else None
        if not (saved and saved.is_file() and read_mapping(saved).get("target_modules") == DEFAULT_LORA_TARGETS):
            self.peft_config.target_modules = targets  # type: ignore[union-attr]

    def check_rows(self, train: Any, evaluation: Any, **checking: Any) -> tuple[Any, Any]:
        """Check every row, and return datasets of example ids for TRL. `checking` are more fields of `RowChecker`."""
        args, options, encoder = self.args, self.options, self.setup.encoder
        if (args.eval_on_start or args.eval_strategy != "no") and evaluation is None:
            raise UsageError("--eval_strategy and --eval_on_start need an `eval_dataset`.")
        checker = RowChecker(
            encoder,
            options.max_prompt_length,
            max_bad_rows=options.max_bad_rows,
            video=encoder.video,
            allows_missing_media=options.allow_missing_media,
            teacher_columns=field_names(getattr(args, "teacher_hint", None) or ""),
            **checking,
        )
        replies = replies_of(self.command, args)
        if replies and isinstance(train, datasets.Dataset):
            self._choose_habits(Examples([dataset_source(train, "train_dataset")], replies=replies))
        elif replies and isinstance(train, Examples):
            self._choose_habits(train)
        self.rows = RowStore(encoder, checker, self.processes, replies, needs_question=not self.has_levels)
        self.rows.set_training_rows(train)
        evaluation = None if evaluation is None else self.rows.example_ids(evaluation, "eval_dataset")
        self.rows.keep_apart(self._overlap_policy)
        self._keep_ranks_in_step()
        # The loader carries only example ids, and SIGTERM would kill its workers. A thread of ours decodes the rows.
        if args.dataloader_num_workers:
            logger.info("--dataloader_num_workers starts no workers: a thread decodes the next batch instead.")
        args.dataloader_num_workers, args.dataloader_persistent_workers = 0, False
        args.dataloader_prefetch_factor = None
        return self.rows.training_ids_dataset, evaluation

    def evaluation_ids(self, rows: Any) -> Any:
        """Check rows that a caller scores later on. They may be the training rows on purpose, so that only warns."""
        first = len(self.rows.checked)
        example_ids = self.rows.example_ids(rows, "eval_dataset")
        self.rows.keep_apart("keep", first)
        return example_ids

    def replace_training_rows(self, rows: Any) -> None:
        """Take the `train_dataset` that a caller has put in the place of the constructor's."""
        sharing, tasks = self.setup.sharing, self.rows.checked[0].examples.task_settings
        self.rows.set_training_rows(rows)
        self.rows.keep_apart(self._overlap_policy)
        self._keep_ranks_in_step()
        gained_a_dummy_prompt = (
            sharing is not None and sharing.dummy_prompt is None and self.setup.sharing is not sharing
        )
        if gained_a_dummy_prompt or not set(self.rows.checked[0].examples.task_settings) <= set(tasks):
            raise UsageError(
                "This `train_dataset` has kinds of rows that the first lacked. Pass it to the constructor."
            )

    @property
    def has_levels(self) -> bool:
        """Whether an environment's `reset` may show the task, and its images."""
        return self.interaction is not None and self.interaction.has_instances

    @property
    def max_images(self) -> int:
        """In one sequence: a prompt's, and those that tools may add."""
        in_a_prompt = max(rows.most_images for rows in self.rows.checked)
        return in_a_prompt + (self.interaction.max_images if self.interaction else 0)

    @property
    def shows_media(self) -> bool:
        """Whether the vision tower may get anything."""
        return bool(self.max_images) or any(rows.most_videos for rows in self.rows.checked)

    def _keep_ranks_in_step(self) -> None:
        tower_calls = {count for rows in self.rows.checked for count in rows.tower_calls}
        if self.interaction and self.interaction.max_images and self.command != "sft":
            tower_calls |= {1 + bool(rows.most_videos) for rows in self.rows.checked}  # a tool may show an image
        if len(tower_calls) > 1 or 2 in tower_calls:  # the dummy prompt makes one
            self.setup = for_mixed_rows(self.setup, self.args)

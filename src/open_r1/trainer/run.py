"""What any trainer settles before its weights load, so that a mistake is refused at once."""

import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from peft.utils.constants import MIN_TARGET_MODULES_FOR_OPTIMIZATION

from open_r1.data.replies import REPLIES_OF
from open_r1.engines.devices import refuse_unusable_gpu
from open_r1.engines.engine import Engine
from open_r1.errors import UsageError
from open_r1.modeling.screening import Screen
from open_r1.processes import Processes
from open_r1.runs.checkpoints import checkpoint_to_resume, manifest
from open_r1.runs.files import Record
from open_r1.runs.history import changed_settings
from open_r1.runs.recorder import Resumption
from open_r1.runs.secrets import without_secrets
from open_r1.sharing.ulysses import SequenceParallelGroup
from open_r1.trainer import reuse
from open_r1.trainer.checks import check_arguments
from open_r1.trainer.config import CommonOptions, PromptOptions, data_seed, given_settings
from open_r1.trainer.origin import Origin, resumed_origin
from open_r1.trainer.preparation import for_mixed_rows, hub_options_in, set_up_model
from open_r1.trainer.reference import is_saved_in
from open_r1.trainer.resuming import (
    ROWS,
    check_adapter,
    check_layout,
    check_settings,
    describe_adapter,
    describe_layout,
    finished_run,
)
from open_r1.trainer.rows import RowStore

logger = logging.getLogger(__name__)


class Run:
    """The model's config and processor, the checked rows, and the processes.

    A trainer's constructor makes one, calls `admit_rows` and `settle_order`, and only then lets TRL load the weights.
    """

    rows: RowStore
    resumption: Resumption  # once a checkpoint has been checked
    _checked: object = None

    def __init__(
        self,
        command: str,
        model: Any,
        processor: Any,
        args: Any,
        options: PromptOptions,
        trl_arguments: Mapping[str, Any],
        run_settings: Mapping[str, Any],
        attention: str | None = None,
    ) -> None:
        self.command, self.args, self.options = command, args, options
        self.engine, self.data_seed = Engine.of(args), data_seed(args)
        is_adapted = not isinstance(model, str) and is_peft_model(model)
        self.peft_config = model.active_peft_config if is_adapted else trl_arguments.get("peft_config")
        self.quantization = trl_arguments.get("quantization_config")
        self._check()
        given = given_settings(args)
        # Now, since peft rewrites a config as it builds the adapter.
        self.adapter = self.peft_config and describe_adapter(vars(self.peft_config))
        self.setup = set_up_model(model, processor, args, options, attention, self.peft_config)
        self.processes = Processes(args.process_index, args.world_size)
        self.settings = {
            "model_name_or_path": self.setup.config.name_or_path,
            **given,
            **without_secrets(dict(run_settings)),
        }
        self._hub_options = hub_options_in(self.setup.init_kwargs or {}) | {
            "local_files_only": not isinstance(model, str)
        }
        self._given_model = self.origin = self._origin_of(
            model if isinstance(model, str) else self.setup.config.name_or_path
        )
        size = options.ulysses_size
        self.sp_group = SequenceParallelGroup(size, args.ddp_timeout) if size > 1 else None
        args.model_init_kwargs, args.pad_to_multiple_of = self.setup.init_kwargs, None

    def _check(self) -> None:
        args, options = self.args, self.options
        if not (isinstance(args, CommonOptions) or args.use_cpu):  # our own configs have checked
            refuse_unusable_gpu()
        check_arguments(args, options, uses_peft=self.peft_config is not None)
        if options.pure_bf16 and importlib.util.find_spec("optimi") is None:
            raise UsageError("--pure_bf16 needs optimi. Install it with: pip install torch-optimi")
        if self.quantization and self.engine.shards_weights:
            raise UsageError("--load_in_4bit and --load_in_8bit cannot be sharded. Use DDP, or ZeRO-1 or 2.")
        if self.peft_config is not None and self.peft_config.is_prompt_learning:
            raise UsageError("`peft_config` cannot be a prompt-learning method: its tokens would not be scored.")
        if args.ddp_find_unused_parameters is None:  # with reentrant checkpointing, it marks parameters ready twice
            args.ddp_find_unused_parameters = not reuse.is_reentrant(args)

    def admit_rows(self, train: Any, evaluation: Any, **screening: Any) -> tuple[Any, Any]:
        """Check every row, and return datasets of handles for TRL. `screening` are further fields of `Screen`."""
        args, options, encoder = self.args, self.options, self.setup.encoder
        if (args.eval_on_start or args.eval_strategy != "no") and evaluation is None:
            raise UsageError("--eval_strategy and --eval_on_start need an `eval_dataset`.")
        screen = Screen(
            encoder, options.max_prompt_length, max_bad_rows=options.max_bad_rows, video=encoder.video, **screening
        )
        self.rows = RowStore(encoder, screen, self.processes, REPLIES_OF[self.command])
        self.rows.admit_for_training(train)
        evaluation = None if evaluation is None else self.rows.handles(evaluation, "eval_dataset")
        self._keep_ranks_in_step()
        # The loader carries only handles, and SIGTERM would kill its workers. A thread of ours decodes the rows.
        if args.dataloader_num_workers:
            logger.info("--dataloader_num_workers starts no workers: a thread decodes the next batch instead.")
        args.dataloader_num_workers, args.dataloader_persistent_workers = 0, False
        args.dataloader_prefetch_factor = None
        return self.rows.training_handles_dataset, evaluation

    def replace_training_rows(self, rows: Any) -> None:
        """Take the `train_dataset` that a caller has put in the place of the constructor's."""
        path, tasks = self.setup.path, self.rows.screened[0].examples.task_settings
        self.rows.admit_for_training(rows)
        self._keep_ranks_in_step()
        gained_a_filler = path is not None and path.filler is None and self.setup.path is not path
        if gained_a_filler or not set(self.rows.screened[0].examples.task_settings) <= set(tasks):
            raise UsageError(
                "This `train_dataset` has kinds of rows that the first lacked. Pass it to the constructor."
            )

    def _keep_ranks_in_step(self) -> None:
        tower_calls = {count for rows in self.rows.screened for count in rows.tower_calls}
        if len(tower_calls) > 1 or 2 in tower_calls:  # the dummy prompt makes one
            self.setup = for_mixed_rows(self.setup, self.args)

    def settle_order(self, order: Mapping[str, Any]) -> None:
        """Check the checkpoint to resume, if any. `order` has the settings that decide which rows a step gets."""
        self._order, args = order, self.args
        critic = getattr(args, "critic_model_name_or_path", None)
        self._other_models = (
            {"the critic's first weights": critic and self._origin_of(critic).weights} if self.command == "ppo" else {}
        )
        if finished := finished_run(args):
            self.check_resumable(Path(args.output_dir), finished)
        elif checkpoint := checkpoint_to_resume(args.resume_from_checkpoint, args.output_dir):
            self.check_resumable(Path(checkpoint), manifest(checkpoint))

    def check_resumable(self, checkpoint: Path, saved: Record) -> None:
        """Refuse a checkpoint of another run, or set `origin` and `resumption`. Every process calls this."""
        args, layout, then = self.args, self.layout, saved.get("settings", {})
        if self._checked == (checkpoint, saved, layout):  # by the constructor
            return
        check_layout(checkpoint, layout, args.ignore_data_skip, saved)
        changed = changed_settings(then, self.settings)
        check_settings(checkpoint, then, changed, args)
        if self.adapter:
            self._check_adapter(checkpoint, saved, self.adapter)
        is_reference = getattr(args, "beta", 0) != 0 and not is_saved_in(checkpoint)
        self.origin = resumed_origin(
            self._given_model, checkpoint, saved, bool(self.adapter), is_reference, self._origin_of
        )
        rows = {"was": saved.get("order", {}).get(ROWS), "now": layout["order"].get(ROWS)}
        has_other_rows = None not in rows.values() and rows["was"] != rows["now"]
        self.resumption = Resumption(
            checkpoint, saved, changed | ({ROWS: rows} if has_other_rows else {}), has_other_rows
        )

        self._checked = checkpoint, saved, layout

    def _check_adapter(self, checkpoint: Path, saved: Record, now: dict[str, Any]) -> None:
        targets = now["target_modules"] or ()
        if self.command == "reward-model":
            now = describe_adapter(now | {"modules_to_save": {*(now["modules_to_save"] or ()), "lm_head"}})
        has_experts = hasattr(self.setup.config.get_text_config(), "output_router_logits")
        is_shortened = isinstance(targets, list) and len(targets) >= MIN_TARGET_MODULES_FOR_OPTIMIZATION
        check_adapter(
            checkpoint, saved.get("adapter"), now, targets in ("all-linear", ()) or is_shortened or has_experts
        )

    def _origin_of(self, name: str) -> Origin:
        is_the_policys = name == self.setup.config.name_or_path  # whose revision that is
        options = {key: value for key, value in self._hub_options.items() if is_the_policys or key != "revision"}
        return Origin.of(name, self.processes, options)

    @property
    def layout(self) -> dict[str, Any]:
        layout = describe_layout(self.args, self.command, self.rows.screened[0], bool(self.adapter), self._order)
        return layout | {"state": layout["state"] | self._other_models}

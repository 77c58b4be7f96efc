"""What a run is, as its checkpoints record it: its settings, its first model, its adapter and its order of rows."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peft.utils.constants import MIN_TARGET_MODULES_FOR_OPTIMIZATION

from open_r1.modeling.loading import weights_folder
from open_r1.modeling.weight_files import weights_digest
from open_r1.runs import checkpoints, final_model, resuming
from open_r1.runs.checkpoints import holds_reference
from open_r1.runs.history import changed_settings
from open_r1.runs.model_setup import hub_options_in, teacher_hub_options
from open_r1.runs.options import given_settings, kl_weight
from open_r1.runs.privacy import without_secrets
from open_r1.runs.recorder import Resumption
from open_r1.utils.errors import UsageError
from open_r1.utils.files import Record
from open_r1.utils.processes import Processes

if TYPE_CHECKING:
    from open_r1.runs.setup import RunSetup

_TEACHER, _STARTING_WEIGHTS, _CURRENT_WEIGHTS = "the teacher's weights", "the student's first", "the student's own"
logger = logging.getLogger(__name__)
_ADVICE = "Name a copy of that model with --model_name_or_path, or start a new run."


@dataclass(frozen=True)
class Origin:
    """The model that a run started from, known by its weights. It is the run's reference, and an adapter's base."""

    name: str  # an absolute path, or a Hub name
    weights: str | None  # their digest; None for a model that was never saved

    @classmethod
    def of(cls, name: str, processes: Processes, hub_options: Mapping[str, Any]) -> "Origin":
        """Look a model up, and digest its weights. Every process calls this."""
        folder = weights_folder(name, **hub_options)
        return cls(
            str(Path(name).resolve()) if name and Path(name).exists() else name,
            weights_digest(folder, processes) if folder else None,
        )


class Identity:
    """Describes a run for its checkpoints, and refuses those of another. Every process makes the same calls.

    Make it before the weights load, when peft rewrites an adapter's config.
    """

    resumption: Resumption  # once a checkpoint has passed

    def __init__(self, run: "RunSetup", run_settings: Mapping[str, Any], is_loaded: bool) -> None:
        self._run, name = run, run.setup.config.name_or_path
        self.settings = {"model_name_or_path": name, **given_settings(run.args), **without_secrets(dict(run_settings))}
        self._adapter = None if run.peft_config is None else resuming.describe_adapter(vars(run.peft_config))
        self._hub_options = hub_options_in(run.setup.init_kwargs) | {"local_files_only": is_loaded}
        self._given_model = self.origin = self._look_up(name)
        self._other_models: dict[str, str | None] = {}
        if run.command == "ppo":
            critic = run.args.critic_model_name_or_path
            self._other_models["the critic's first weights"] = critic and self._look_up(critic).weights
        if run.command == "distill":
            self._other_models[_TEACHER] = self._teacher()
            self.settings["teacher_follows_student"] = self.teacher_follows
        self._checked: object = None

    @property
    def teacher_follows(self) -> bool:
        """Whether the run distils from the student's current weights."""
        return self._other_models.get(_TEACHER) == _CURRENT_WEIGHTS

    def _teacher(self) -> str | None:
        run, args = self._run, self._run.args
        if name := args.teacher_model_name_or_path:
            return Origin.of(name, run.processes, teacher_hub_options(args)).weights
        # A run of format version 2 has no flag for it, and goes on with the teacher that it had.
        followed = run.resumed_manifest.get("state", {}).get(_TEACHER) == _CURRENT_WEIGHTS
        return _CURRENT_WEIGHTS if args.teacher_follows_student or followed else _STARTING_WEIGHTS

    def check_order(self, order: Mapping[str, Any]) -> None:
        """Check what the arguments say to resume. `order` has the settings that decide which rows a step gets."""
        self._order, run = order, self._run
        if run.resumed:
            self.check(Path(run.resumed), run.resumed_manifest)

    def record(self) -> dict[str, Any]:
        """Return what a manifest says of the run."""
        return self._layout | {"origin": asdict(self.origin), "adapter": self._adapter}

    def check(self, checkpoint: Path, saved: Record) -> None:
        """Refuse a checkpoint of another run, or set `origin` and `resumption`."""
        args, layout, then = self._run.args, self._layout, saved.get("settings", {})
        if self._checked == (checkpoint, saved, layout):  # by the trainer's constructor
            return
        resuming.check_layout(checkpoint, layout, args.ignore_data_skip, saved)
        changed = changed_settings(then, self.settings)
        resuming.check_settings(checkpoint, then, changed, args)
        if self._adapter:
            self._check_adapter(checkpoint, saved, self._adapter)
        is_base, is_reference = bool(self._adapter), kl_weight(args) != 0 and not holds_reference(checkpoint)
        is_reference |= self._other_models.get(_TEACHER) == _STARTING_WEIGHTS
        self.origin = resumed_origin(self._given_model, checkpoint, saved, is_base, is_reference, self._look_up)

        rows = {"was": saved.get("order", {}).get(resuming.ROWS), "now": layout["order"].get(resuming.ROWS)}
        if has_other_rows := None not in rows.values() and rows["was"] != rows["now"]:
            changed[resuming.ROWS] = rows
        self.resumption = Resumption(checkpoint, saved, changed, has_other_rows)
        self._checked = checkpoint, saved, layout

    def _check_adapter(self, checkpoint: Path, saved: Record, now: dict[str, Any]) -> None:
        if self._run.command == "reward-model":  # which always trains its head
            now = resuming.describe_adapter(now | {"modules_to_save": {*(now["modules_to_save"] or ()), "lm_head"}})
        targets = now["target_modules"]
        has_experts = hasattr(self._run.setup.config.get_text_config(), "output_router_logits")
        is_shortened = isinstance(targets, list) and len(targets) >= MIN_TARGET_MODULES_FOR_OPTIMIZATION
        may_be_rewritten = targets in ("all-linear", None) or is_shortened or has_experts
        resuming.check_adapter(checkpoint, saved.get("adapter"), now, may_be_rewritten)

    def _look_up(self, name: str) -> Origin:
        is_the_policys = name == self._run.setup.config.name_or_path  # whose revision that is
        options = {key: value for key, value in self._hub_options.items() if is_the_policys or key != "revision"}
        return Origin.of(name, self._run.processes, options)

    @property
    def _layout(self) -> dict[str, Any]:
        run = self._run
        layout = resuming.describe_layout(run.args, run.command, run.rows.checked[0], bool(self._adapter), self._order)
        return layout | {"state": layout["state"] | self._other_models}


def resumed_origin(
    given: Origin,
    checkpoint: Path,
    saved: Mapping[str, Any],
    is_base: bool,
    is_reference: bool,
    look_up: Callable[[str], Origin],
) -> Origin:
    """Where the run's first model is now. `given` must be that model or, if it is no adapter's base, a later one."""
    if not saved.get("origin", {}).get("weights"):  # version 1 kept the reference's name, and no more
        name = saved.get("reference") or given.name
        if Path(name).is_absolute() and not Path(name).exists():
            if is_reference and checkpoint.resolve().parent in (Path(given.name), Path(given.name).parent):
                raise UsageError(f"{checkpoint} cannot be resumed: its reference model, {name}, is gone. {_ADVICE}")
            logger.warning(f"The run's reference model, {name}, is gone. Using {given.name}.")
            return given
        return look_up(name)
    first = Origin(**saved["origin"])
    if given.weights in (first.weights, None):
        return Origin(given.name or first.name, first.weights)
    if is_base or not _descends_from(Path(given.name), first):
        which = "its weights have changed since" if given.name == first.name else f"{given.name} has other weights"
        raise UsageError(f"{checkpoint} cannot be resumed: its run started from {first.name}, and {which}. {_ADVICE}")
    if is_reference and look_up(first.name).weights != first.weights:
        raise UsageError(
            f"{checkpoint} cannot be resumed: its reference model, {first.name}, is gone or has changed. {_ADVICE}"
        )
    return first


def _descends_from(model: Path, first: Origin) -> bool:
    saved = checkpoints.manifest(model) or final_model.manifest(model)
    return saved.get("origin", {}).get("weights") == first.weights

"""The functions with which a user changes the algorithm: finding them, calling them, and checking what they return."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerState

from open_r1.modeling.prompt import by_prompt
from open_r1.modeling.rows import LoadedRow
from open_r1.rl.advantages import ADVANTAGES, total_rewards
from open_r1.rl.context import StepContext
from open_r1.rl.losses import POLICY_LOSSES
from open_r1.rl.types import RolloutBatch, TrajectoryGroup, rewards_of
from open_r1.utils.errors import FunctionFailed, UsageError, describe_failure, suggestion
from open_r1.utils.importing import function_name, import_function, takes_keyword

CONTRAST = "contrast_log_probs"
_OF_BOTH = f"token_turns turn_rewards {CONTRAST}"
_OF_TOKENS = f"mask completion_ids rewards old_log_probs ref_log_probs trajectories tokenizer {_OF_BOTH}"
_OF_LOSSES = f"beta epsilon_low epsilon_high settings log_metric {_OF_BOTH}"
# By flag: how many arguments its function gets by position, and those that it gets by name beside `trainer_state`.
ARGUMENTS = {
    "advantage_func": (1, "rewards_per_func reward_weights reward_names lengths turn_rewards scale_rewards"),
    "loss_func": (0, f"log_probs old_log_probs ref_log_probs advantages entropies mask {_OF_LOSSES}"),
    "token_advantage_func": (1, _OF_TOKENS),
    "token_weight_func": (1, _OF_TOKENS),
    "images_func": (2, "columns"),
    "contrast_images_func": (1, "columns"),
    "next_rows_func": (1, "history usable_rows examples rng"),
}
_BUILT_IN: dict[str, Mapping[str, Callable[..., Any]]] = {"advantage_func": ADVANTAGES, "loss_func": POLICY_LOSSES}


class UserFunction:
    """A function that gets those of its keywords that it takes, and whose errors name its flag."""

    def __init__(
        self, flag: str, function: Callable[..., Any], name: str, trainer_state: Callable[[], TrainerState]
    ) -> None:
        self.flag, self.function, self.name = flag, function, name
        self._trainer_state = trainer_state
        self._signature = inspect.signature(function)
        positional, named = ARGUMENTS[flag]
        keywords = dict.fromkeys([*named.split(), "trainer_state"])
        try:
            self._signature.bind(*[None] * positional, **self._taken(keywords))
        except TypeError as error:
            raise UsageError(
                f"--{flag} {name} cannot be called: {error}. It is given {positional} argument(s) by position, and by "
                f"name {', '.join(keywords)}."
            ) from error

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.function(*arguments, **self._taken(keywords | {"trainer_state": self._trainer_state()}))
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self.failure(f"failed: {describe_failure(error)}") from error

    def names(self, parameter: str) -> bool:
        return parameter in self._signature.parameters

    def takes(self, parameter: str) -> bool:
        return takes_keyword(self._signature, parameter)

    def needs(self, parameter: str) -> bool:
        return self.names(parameter) and self._signature.parameters[parameter].default is inspect.Parameter.empty

    def failure(self, what: str) -> FunctionFailed:
        return FunctionFailed(f"--{self.flag} {self.name} {what}.")

    def checked(self, result: Any, shape: Sequence[int]) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != shape:
            got = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.60}"
            raise self.failure(f"returned {got}, and must return a tensor of the shape {tuple(shape)}")
        return result

    def finite(self, result: Any, counts: Tensor) -> Tensor:
        """Return the result, which must be finite wherever it `counts`. Elsewhere, what is not finite becomes 0."""
        result = self.checked(result, counts.shape).detach().float().cpu()
        if faults := (counts & ~result.isfinite()).nonzero().tolist():
            index = tuple(faults[0])
            raise self.failure(f"returned {result[index]} at {index}, where a finite number is needed")
        return result.where(result.isfinite(), 0)

    def _taken(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.takes(name)}


@dataclass(frozen=True)
class UserFunctions:
    """Each is None unless it was given."""

    advantage_func: UserFunction | None = None
    loss_func: UserFunction | None = None
    token_advantage_func: UserFunction | None = None
    token_weight_func: UserFunction | None = None
    images_func: UserFunction | None = None
    contrast_images_func: UserFunction | None = None
    next_rows_func: UserFunction | None = None
    policy_loss: str | None = None  # a built-in `loss_func`, which is one of `POLICY_LOSSES`

    @classmethod
    def find(cls, given: Mapping[str, Any], trainer_state: Callable[[], TrainerState]) -> "UserFunctions":
        """Look the functions up. `given` has a function, a name or None for each flag."""
        found: dict[str, Any] = {}
        for flag, value in given.items():
            if value is None:
                continue
            function = value if callable(value) else _find(flag, str(value))
            if flag == "loss_func" and function in POLICY_LOSSES.values():
                found["policy_loss"] = function.__name__
            else:
                found[flag] = UserFunction(flag, function, function_name(value), trainer_state)
        return cls(**found)

    @property
    def token_functions(self) -> list[UserFunction]:
        return [function for function in (self.token_advantage_func, self.token_weight_func) if function is not None]

    @property
    def loss_reads_contrast(self) -> bool:
        return bool(self.contrast_images_func and self.loss_func and self.loss_func.takes(CONTRAST))


def _find(flag: str, name: str) -> Callable[..., Any]:
    built_in = _BUILT_IN.get(flag, {})
    if name in built_in:
        return built_in[name]
    if not name.rpartition(":")[0]:
        choices = ", ".join([*built_in, "path/to/file.py:function or package.module:function"])
        raise UsageError(f"--{flag} cannot be {name}.{suggestion(name, built_in)} Use {choices}.")
    return import_function(name, f"--{flag}")


def with_other_images(
    group: TrajectoryGroup, function: UserFunction, altered: Callable[[LoadedRow, Sequence[Image.Image]], LoadedRow]
) -> None:
    """Give each completion the images that `--images_func` has for it. Equal images are encoded once."""
    row, size = group.row, len(group.trajectories)
    if not row.images:
        return
    given = function([image.copy() for image in row.images], size, columns=row.reward_columns)
    if not isinstance(given, list | tuple) or len(given) != size:
        raise function.failure(f"returned {given!r:.60} for {row.example.place}, and must return a list of {size}")
    known = [(row.images, row)]
    for trajectory, entry in zip(group.trajectories, given, strict=True):
        images = row.images if entry is None else list(entry) if isinstance(entry, Iterable) else [entry]
        if len(images) != len(row.images) or not all(isinstance(image, Image.Image) for image in images):
            raise function.failure(f"gave a completion {entry!r:.60}, and not None or {len(row.images)} PIL image(s)")
        if not any(images == other for other, _ in known):
            known.append((images, altered(row, images)))
        trajectory.row = next(seen for other, seen in known if images == other)


def with_contrast_images(
    group: TrajectoryGroup, function: UserFunction, altered: Callable[[LoadedRow, Sequence[Image.Image]], LoadedRow]
) -> None:
    """Give the group's completions a second prompt, with the images that `--contrast_images_func` makes of theirs."""
    for members in by_prompt(group.trajectories):
        if not (row := members[0].row).images:
            continue
        given = function([image.copy() for image in row.images], columns=row.reward_columns)
        images = list(given) if isinstance(given, Iterable) else [given]
        if len(images) != len(row.images) or not all(isinstance(image, Image.Image) for image in images):
            raise function.failure(
                f"returned {given!r:.60} for {row.example.place}, and must return {len(row.images)} PIL image(s)"
            )
        prompt = altered(row, images).prompt
        for trajectory in members:
            trajectory.contrast_prompt = prompt


@dataclass
class TokenShaping:
    """Applies `--token_advantage_func`, and then `--token_weight_func`."""

    context: StepContext
    functions: UserFunctions
    tokenizer: PreTrainedTokenizerBase

    @property
    def is_active(self) -> bool:
        return self.changes_advantages or self.functions.token_weight_func is not None

    @property
    def changes_advantages(self) -> bool:
        return self.functions.token_advantage_func is not None

    @property
    def reads_old_log_probs(self) -> bool:
        return any(function.names("old_log_probs") for function in self.functions.token_functions)

    @property
    def reads_contrast_log_probs(self) -> bool:
        is_taken = any(function.takes(CONTRAST) for function in self.functions.token_functions)
        return is_taken and self.functions.contrast_images_func is not None

    def apply(self, batch: RolloutBatch, contrast_log_probs: Tensor | None = None) -> None:
        if (function := self.functions.token_advantage_func) is not None:
            batch.advantages = self._call(function, batch, contrast_log_probs)
        if (function := self.functions.token_weight_func) is not None:
            batch.assign("token_weights", self._call(function, batch, contrast_log_probs))

    def _call(self, function: UserFunction, batch: RolloutBatch, contrast_log_probs: Tensor | None) -> Tensor:
        rewards_per_func = rewards_of(batch.trajectories)
        keywords = {
            "mask": batch.mask,
            "completion_ids": batch.completion_ids(self.tokenizer.pad_token_id),
            "rewards": total_rewards(rewards_per_func, self.context.reward_settings().weights),
            "old_log_probs": batch.padded("old_log_probs"),
            "ref_log_probs": batch.padded("ref_log_probs"),
            "trajectories": batch.trajectories,
            "tokenizer": self.tokenizer,
            CONTRAST: contrast_log_probs,
            **batch.of_turns(),
        }
        with self.context.interruptions.failing_together():
            return function.finite(function(batch.advantages.expand(-1, batch.width).clone(), **keywords), batch.mask)

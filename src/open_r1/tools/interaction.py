"""A run's tools or environment: checked before any weights load, and the source of its episodes."""

import copy
import functools
import inspect
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import xxhash
from transformers import PreTrainedConfig

from open_r1.data.chats import texts, with_parts_added
from open_r1.data.turns import REWARD_COLUMNS, Turn, environment_reward
from open_r1.grading.grounding import WRITES_ON_GRID
from open_r1.modeling.contexts import ContextEncoder, Stem
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import family_of
from open_r1.modeling.observations import encode_observation
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.tool_format import ToolFormat
from open_r1.tools import gym
from open_r1.tools.context import ToolContext
from open_r1.tools.environments import Environment, Stepper, Toolbox
from open_r1.tools.episode import Episode, Limits
from open_r1.tools.functions import Tool, find_tool, tool_name
from open_r1.tools.options import GYM_PREFIX, NO_TOOLS, TOOL_CONCURRENCY, TOOL_TIMEOUT, TurnOptions
from open_r1.tools.results import read_reset
from open_r1.tools.running import Runner
from open_r1.tools.window import HistoryFunction, Window
from open_r1.utils.errors import FunctionFailed, UsageError, describe_failure
from open_r1.utils.importing import code_digest, function_name, import_function, takes_keyword

Factories = Callable[[], Any] | Mapping[str, Callable[[], Any]]


class LengthLimits(Protocol):
    """Where a completion ends: the part of `SamplingSettings` that an episode reads."""

    @property
    def max_new_tokens(self) -> int: ...

    @property
    def eos_token_id(self) -> tuple[int, ...]: ...

    def room_after(self, prompt: Sized) -> int: ...


def interaction_of(
    options: TurnOptions, encoder: PromptEncoder, config: PreTrainedConfig, factories: Factories | None = None
) -> "Interaction | None":
    """Set up a run's tools or environment, which `encoder` then describes in prompts. None for single turns."""
    tools = [] if options.tools == [NO_TOOLS] else list(options.tools or ())
    if isinstance(options.tools, str):
        raise UsageError(f"`tools` must be a list, such as [{options.tools!r}].")
    environment = None if options.environment == NO_TOOLS else options.environment
    if environment and (tools or factories):
        raise UsageError("--environment has its own protocol, and goes with neither --tools nor `environment_factory`.")
    if options.environment_kwargs and not environment:
        raise UsageError("--environment_kwargs has no effect without --environment.")
    history = None if options.history_func == NO_TOOLS else options.history_func
    if tools or environment or factories:
        options = replace(options, tools=tools, environment=environment, history_func=history)
        return Interaction(options, encoder, config, factories)
    if given := [*options.limits, *(["history_func"] if history else [])]:
        raise UsageError(f"--{given[0]} has no effect without --tools or --environment.")
    return None


def interaction_for(flags: Any, encoder: PromptEncoder, config: PreTrainedConfig) -> "Interaction | None":
    """`interaction_of`, for a command that samples nothing. Under `--assistant_only_loss`, `encoder` takes traces."""
    interaction = interaction_of(TurnOptions.of(flags), encoder, config)
    if interaction is None and getattr(flags, "assistant_only_loss", False):
        encoder.tools = ToolFormat(encoder.processor)
    return interaction


class Interaction:
    def __init__(
        self, options: TurnOptions, encoder: PromptEncoder, config: PreTrainedConfig, factories: Factories | None
    ) -> None:
        if encoder.processor.chat_template is None:
            raise UsageError("Several turns need a chat template, and the checkpoint has none. Use an instruct model.")
        self.options = options
        self.runner = Runner(options.tool_timeout or TOOL_TIMEOUT, options.tool_concurrency or TOOL_CONCURRENCY)
        self.must_pay = False  # set where the environment's rewards are all that there is
        self._images = options.images if encoder.takes_images else 0
        self.max_images = min(self._images, options.keep_images or self._images)  # that the model sees at once
        history = HistoryFunction(options.history_func, encoder.shrunk) if options.history_func else None
        self.window = Window(options.keep_images, history) if options.keep_images or history else None
        self._encoder, self._family = encoder, family_of(config)
        self._played, self._failed, self._has_paid = 0, 0, False
        self._open: list[Any] = []  # environments that have yet to be closed
        self._writes_pixels = WRITES_ON_GRID.get(config.model_type) is False
        self._box_order = encoder.habits.box_order
        self._functions = list(map(find_tool, options.tools or ()))
        self._stepping = options.environment and _find_environment(options, encoder)
        # By the name in a row's `environment` column; by None where all rows have the same.
        self._factories: dict[Any, Any] = dict(factories) if isinstance(factories, Mapping) else {None: factories}
        self._idle: dict[Any, list[Any]] = defaultdict(list)
        self._tools: dict[Any, dict[str, Tool]] = {}
        kinds = [self._stepping.func] if self._stepping else []
        for name, factory in self._factories.items():
            instance = factory and _calling("`environment_factory`", factory)
            if factory and not callable(getattr(instance, "reset", None)):
                raise UsageError(f"`environment_factory` made a {type(instance).__name__}, which has no `reset`.")
            self._tools[name] = self._described([*self._functions, *_methods(instance)])
            if factory:
                self._idle[name].append(instance)
                kinds.append(type(instance))
        self.has_instances = bool(kinds)
        # Now, since the files may be edited while it runs.
        self.code = code_digest([*self._functions, *kinds, *([history.function] if history else [])])
        self.rewards = [_own_reward(kind, self.runner) for kind in dict.fromkeys(kinds) if hasattr(kind, "get_reward")]
        self.rewards += [environment_reward] if self._stepping else []

        schemas = {name: [tool.schema for tool in tools.values()] for name, tools in self._tools.items()}
        self._formats = {name: ToolFormat(encoder.processor, own) for name, own in schemas.items()}
        encoder.tools = max(self._formats.values(), key=lambda one: len(str(one.schemas)))  # rows are measured by it
        encode_observation(encoder, [Turn("user" if self._stepping else "tool", (".",))], end=None)

    def _described(self, functions: Sequence[Callable[..., Any]]) -> dict[str, Tool]:
        coordinates = "in pixels" if self._writes_pixels else "from 0 to 1000 across and down"
        if self._box_order == "yx":
            coordinates = coordinates.replace("across and down", "down and across") + ", y before x"
        tools = {tool.name: tool for tool in (Tool(function, coordinates, self._box_order) for function in functions)}
        if len(tools) < len(functions):
            raise UsageError(f"Two of these tools have one name: {', '.join(one.__name__ for one in functions)}.")
        return tools

    def own_rewards(self, named: Sequence[Any]) -> list[Callable[..., Any]]:
        """Return the rewards that the environment adds to those that are named."""
        return [reward for reward in self.rewards if reward not in named]

    def room_for_reset(self, completion_tokens: int, longest_prompt: int) -> int:
        """The tokens that vLLM keeps for what `reset` may add to a prompt: a completion's, if the context has them."""
        context = self._encoder.context_length
        left = completion_tokens if context is None else max(context - longest_prompt - completion_tokens, 0)
        return min(completion_tokens, left) if self.has_instances else 0

    def record(self) -> dict[str, Any]:
        """Return the tools and limits to save with the model, so that it is evaluated with the same ones."""
        names = [tool_name(tool) for tool in self.options.tools or ()]
        names += [f"{function_name(factory)}()" for factory in self._factories.values() if factory]
        environment = self.options.environment and function_name(self.options.environment)
        history = self.options.history_func and function_name(self.options.history_func)
        limits = {name: limit for name, limit in self.options.limits.items() if not name.startswith("tool_")}
        # Only their names: a value may be an address or a key, and these settings go wherever the model does.
        arguments = sorted(self.options.environment_kwargs or ()) or None
        named = {"environment": environment, "environment_arguments": arguments, "history_func": history}
        return {"tools": names or None, **named, **limits}

    def describe(self) -> dict[str, Any]:
        """What is in force, for the run's summary."""
        given = {name: value for name, value in self.record().items() if value}
        return {
            "max_turns": self.options.turns,
            "max_tool_images": self._images,
            "tool_timeout": self.runner.timeout,
            "tool_concurrency": self.runner.concurrency,
        } | given

    def check_columns(self, names: Sequence[str]) -> None:
        for name in REWARD_COLUMNS:
            if name in names:
                raise UsageError(f"The data has a column {name}, which reward functions get from the turns. Rename it.")
        if None not in self._factories and "environment" not in names:
            raise UsageError("`environment_factory` is a dict, so the data needs an `environment` column to choose by.")

    def begin(self, rows: Sequence[LoadedRow], settings: LengthLimits) -> list[Episode]:
        """Start an episode for each row, with all resets at once. Those that start alike still share their prompt."""
        options, tokens = self.options, settings.max_new_tokens
        limits = Limits(tokens, options.turns, options.max_turn_length or tokens, self._images, settings.eos_token_id)
        names, encoder = list(map(self._name_of, rows)), ContextEncoder(self._encoder, settings.eos_token_id)
        self.runner.try_again()
        with self.runner.waiting():
            instances = list(map(self._instance, names))
        openings = self.runner.results(map(functools.partial(self._reset, encoder), instances, rows, names))
        stem_of = functools.cache(lambda row, name: Stem.of(row, self._encoder.offering(self._formats[name])))
        starts: dict[tuple[LoadedRow, str], tuple[LoadedRow, int]] = {}
        episodes = []
        for row, name, instance, opening in zip(rows, names, instances, openings, strict=True):
            window = (self.window, stem_of(row, name)) if self.window else None
            if (key := (row, opening.digest)) not in starts:
                opened = self._opened(row, opening, self._formats[name], encoder)
                room = settings.room_after(opened.prompt)
                if window is not None:  # the rest of the prompt is then a part of each context
                    opened = replace(opened, prompt=window[1].prompt)
                    room += len(encoder.lead(window[1], opening))
                starts[key] = opened, room
            row, room = starts[key]
            environment = self._environment(row, name, instance)
            parts = encoder, self._formats[name], self._family, replace(limits, tokens=room), self.runner
            episodes.append(Episode(row, environment, instance, *parts, [opening] if opening.parts else [], window))
            # As in TRL, a factory's object serves again. Not before its rewards have read it.
            if self._factories[name] and isinstance(environment, Toolbox):
                weakref.finalize(episodes[-1], _set_idle, self._idle[name], instance, environment)
        return episodes

    def finish(self, episodes: Sequence[Episode], patience: int = 1) -> None:
        """Complete the rewards of episodes that have been played, or raise if the environment is broken.

        It is down once every step has failed in whole batches of at least `patience` episodes together.
        """
        if fault := next((episode.fault for episode in episodes if episode.fault), None):
            raise FunctionFailed(fault)
        if not (steppers := [one.environment for one in episodes if isinstance(one.environment, Stepper)]):
            return
        paid = [turn.reward for episode in episodes for turn in episode.turns if turn.reward is not None]
        self._played, self._has_paid = self._played + len(episodes), self._has_paid or bool(paid)
        self._failed = 0 if any(stepper.has_answered for stepper in steppers) else self._failed + len(episodes)
        if self._failed >= patience and (error := steppers[0].error):
            raise FunctionFailed(
                f"{steppers[0].name} failed in every turn of {self._failed} episodes: {describe_failure(error)}. If "
                "that is the model's doing, let `step` answer with a text in the place of raising."
            )
        if self.must_pay and not self._has_paid and self._played >= patience:
            raise FunctionFailed(
                f"{steppers[0].name} gave no reward, and there is no other. Return (observation, reward, done) from "
                "it, name --reward_funcs, or give the rows a solution column."
            )
        if self._has_paid or self.must_pay:
            cost_of_a_move = min(statistics.median(paid or [0.0]), 0.0)
            for episode in episodes:
                episode.complete_rewards(cost_of_a_move)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Close the environments that are begun inside. Their rewards must be called inside too."""
        try:
            yield
        finally:
            self.runner.try_again()
            self.runner.results(map(self._close, self.hand_over()))

    def hand_over(self) -> list[Any]:
        """Return the open environments, which no `closing` closes until they are taken back."""
        instances, self._open = self._open, []
        return instances

    def take_back(self, instances: Sequence[Any]) -> None:
        self._open += instances

    async def _close(self, instance: Any) -> None:
        try:
            await self.runner.call(instance.close, owner=instance)
        except Exception as error:  # noqa: BLE001 (its episode is whole, and can be trained on)
            self.runner.warn_once(f"{type(instance).__name__}.close", error, "failed", "passed over")

    def _name_of(self, row: LoadedRow) -> Any:
        name = None if None in self._factories else row.reward_columns.get("environment")
        if name not in self._factories:
            raise FunctionFailed(f"{row.example.place} has the environment {name}, which `environment_factory` lacks.")
        return name

    def _instance(self, name: Any) -> Any:
        make, idle = self._stepping or self._factories[name], self._idle[name]
        instance = make and (idle.pop() if idle else _calling("The environment's constructor", make))
        if self._stepping and hasattr(instance, "close"):  # of a factory's object, it is a tool
            self._open.append(instance)
        return instance

    def _environment(self, row: LoadedRow, name: Any, instance: Any) -> Environment:
        if self._stepping:
            return Stepper(instance, self.runner, self._encoder.shrunk)
        sizes = row.reward_columns["seen_image_sizes"] if self._writes_pixels else None
        functions = zip(self._tools[name].items(), [*self._functions, *_methods(instance)], strict=False)
        tools = {called: (tool, function) for (called, tool), function in functions}
        context = ToolContext(row.images, row.reward_columns, sizes, self._box_order)
        return Toolbox(tools, context, self.runner, self._encoder.shrunk)

    async def _reset(self, encoder: ContextEncoder, instance: Any, row: LoadedRow, name: Any) -> Turn:
        """Call `reset` with the columns that it takes, and give what it shows."""
        if not hasattr(instance, "reset"):
            return Turn("user", ())
        columns = row.reward_columns | {"prompt": row.reward_prompt}
        signature = inspect.signature(instance.reset)
        if "seed" in signature.parameters and columns.get("seed") is None:  # or a group would play different levels
            place = row.example.place
            columns["seed"] = (
                xxhash.xxh32_intdigest(ascii((Path(place.source).parts[-2:], place.source_row)).encode()) >> 1
            )
        taken = {key: value for key, value in columns.items() if takes_keyword(signature, key)}
        if name is not None:
            taken.pop("environment", None)
        # A factory's tools may crop what it shows, so that keeps its resolution.
        shrink = self._encoder.shrunk if self._stepping else lambda image: image
        try:
            return await self.runner.call(
                _with_copies(instance.reset, taken),
                lambda result: encoder.stored(Turn("user", read_reset(result, shrink))),
                owner=instance,
            )
        except Exception as error:
            where = f"{type(instance).__name__}.reset, on {row.example.place},"
            raise FunctionFailed(f"{where} failed: {describe_failure(error)}") from error

    def _opened(self, row: LoadedRow, opening: Turn, tools: ToolFormat, encoder: ContextEncoder) -> LoadedRow:
        """The row with what `reset` showed at the end of its last message, and with its own tools."""
        assert not isinstance(row.example.prompt, str)
        if not (opening.parts or row.images or row.videos or "".join(texts(row.example.prompt))):
            raise FunctionFailed(f"{row.example.place} has no question, and the environment's `reset` shows nothing.")
        if opening.images and not self._encoder.takes_images:
            raise FunctionFailed("The environment's `reset` shows an image, and the model reads text only.")
        if not opening.parts and tools is self._encoder.tools:
            return row
        prompt = with_parts_added(row.example.prompt, opening.parts)
        example = replace(row.example, prompt=prompt, images=(*row.images, *opening.images))
        opened = load_row(example, self._encoder.offering(tools), list(row.reward_columns))
        return replace(opened, is_altered=True).spilled(encoder.spill)


def closing(interaction: Interaction | None) -> AbstractContextManager[None]:
    return nullcontext() if interaction is None else interaction.closing()


def reward_column_names(names: Sequence[str], interaction: Interaction | None) -> list[str]:
    """The data's columns, and those that reward functions get of the turns."""
    if interaction is None:
        return list(names)
    interaction.check_columns(names)
    return [*names, *REWARD_COLUMNS]


def _find_environment(options: TurnOptions, encoder: PromptEncoder) -> functools.partial[Any]:
    """Return what makes one environment."""
    given: Any = options.environment
    kwargs = dict(options.environment_kwargs or {})  # type: ignore[arg-type]
    if isinstance(given, str) and given.startswith(GYM_PREFIX):
        if not encoder.takes_images:
            raise UsageError(f"--environment {given} shows its screen, and the model reads text only.")
        gym.check_game(name := given.removeprefix(GYM_PREFIX), kwargs)
        return functools.partial(gym.Gym, name, **kwargs)
    if isinstance(given, str) and not given.rpartition(":")[0]:
        raise UsageError(f"--environment cannot be {given}. Use path/to/file.py:Class, package.module:Class or gym:ID.")
    kind = import_function(given, "--environment") if isinstance(given, str) else given
    if not callable(getattr(kind, "step", None)):
        raise UsageError(f"--environment {given} must be a class with a method `step(text)`.")
    try:
        inspect.signature(kind).bind(**kwargs)
    except TypeError as error:
        raise UsageError(f"--environment {given} cannot be made: {error}. See --environment_kwargs.") from error
    return functools.partial(kind, **kwargs)


def _with_copies(reset: Callable[..., Any], columns: Mapping[str, Any]) -> Callable[[], Any]:
    """Bind `reset` to copies of the columns, since it may draw on its images. They are made once it has a place."""

    async def call_async() -> Any:
        return await reset(**copy.deepcopy(columns))

    return call_async if inspect.iscoroutinefunction(reset) else lambda: reset(**copy.deepcopy(columns))


def _set_idle(idle: list[Any], instance: Any, toolbox: Toolbox) -> None:
    if not toolbox.has_hung:
        idle.append(instance)


def _methods(instance: Any) -> list[Any]:
    """An object's tools, as TRL finds them."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_"))
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward")]


def _calling(what: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise FunctionFailed(f"{what} failed: {describe_failure(error)}") from error


def _own_reward(kind: Any, runner: Runner) -> Callable[..., Any]:
    """An environment's `get_reward`, as a reward function with its class's name."""

    async def reward_of(instance: Any) -> float | None:
        return await runner.call(instance.get_reward, is_timed=False) if type(instance) is kind else None

    def reward(environments: Sequence[Any], **columns: Any) -> list[float | None]:
        if runner.concurrency > 1 or inspect.iscoroutinefunction(kind.get_reward):
            return runner.results(map(reward_of, environments))
        with runner.waiting():  # on this thread, for code that sets a signal
            return [one.get_reward() if type(one) is kind else None for one in environments]

    reward.__name__ = kind.__name__
    return reward

"""A run's tools or environment: checked before any weights load, and the source of its episodes."""

import copy
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, Protocol

from transformers import PreTrainedConfig

from open_r1.data.chats import as_parts
from open_r1.data.turns import REWARD_COLUMNS, Turn
from open_r1.grading.grounding import WRITES_ON_GRID
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import family_of
from open_r1.modeling.observations import encode_observation
from open_r1.modeling.rows import LoadedRow, load_row
from open_r1.modeling.tool_format import ToolFormat
from open_r1.tools.context import ToolContext
from open_r1.tools.environments import Environment, Stepper, Toolbox
from open_r1.tools.episode import Episode, Limits
from open_r1.tools.functions import Tool, find_tool, tool_name
from open_r1.tools.options import MAX_TOOL_IMAGES, MAX_TURNS, NO_TOOLS, TOOL_TIMEOUT, TurnOptions
from open_r1.tools.running import Failures, parts_of, start
from open_r1.utils.errors import FunctionFailed, UsageError, describe_failure
from open_r1.utils.importing import code_digest, function_name, import_function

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
    if tools or environment or factories:
        return Interaction(replace(options, tools=tools, environment=environment), encoder, config, factories)
    if options.limits:
        raise UsageError(f"--{next(iter(options.limits))} has no effect without --tools or --environment.")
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
        self.max_images = (options.max_tool_images or MAX_TOOL_IMAGES) if encoder.takes_images else 0
        self._encoder, self._family = encoder, family_of(config)
        self._failures = Failures(options.tool_timeout or TOOL_TIMEOUT)
        self._writes_pixels = WRITES_ON_GRID.get(config.model_type) is False
        self._box_order = encoder.habits.box_order
        self._functions = list(map(find_tool, options.tools or ()))
        self._stepping = options.environment and _find_environment(options.environment)
        # By the name in a row's `environment` column; by None where all rows have the same.
        self._factories: dict[Any, Any] = dict(factories) if isinstance(factories, Mapping) else {None: factories}
        self._idle: dict[Any, list[Any]] = defaultdict(list)
        self._tools: dict[Any, dict[str, Tool]] = {}
        kinds = [self._stepping] if self._stepping else []
        for name, factory in self._factories.items():
            instance = factory and _calling("`environment_factory`", factory)
            if factory and not callable(getattr(instance, "reset", None)):
                raise UsageError(f"`environment_factory` made a {type(instance).__name__}, which has no `reset`.")
            self._tools[name] = self._described([*self._functions, *_methods(instance)])
            if factory:
                self._idle[name].append(instance)
                kinds.append(type(instance))
        self.has_instances = bool(kinds)
        self.code = code_digest([*self._functions, *kinds])  # now, since the files may be edited while it runs
        self.rewards = [_own_reward(kind) for kind in dict.fromkeys(kinds) if hasattr(kind, "get_reward")]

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
        limits = {name: limit for name, limit in self.options.limits.items() if name != "tool_timeout"}
        return {"tools": names or None, "environment": environment, **limits}

    def describe(self) -> dict[str, Any]:
        """What is in force, for the run's summary."""
        given = {name: value for name, value in self.record().items() if value}
        return {
            "max_turns": MAX_TURNS,
            "max_tool_images": self.max_images,
            "tool_timeout": self._failures.timeout,
        } | given

    def check_columns(self, names: Sequence[str]) -> None:
        for name in REWARD_COLUMNS:
            if name in names:
                raise UsageError(f"The data has a column {name}, which reward functions get from the turns. Rename it.")
        if None not in self._factories and "environment" not in names:
            raise UsageError("`environment_factory` is a dict, so the data needs an `environment` column to choose by.")

    def begin(self, rows: Sequence[LoadedRow], settings: LengthLimits) -> list[Episode]:
        """Start an episode for each row. Those that start alike still share their prompt."""
        options, tokens = self.options, settings.max_new_tokens
        turns, turn_tokens = options.max_turns or MAX_TURNS, options.max_turn_length or tokens
        limits = Limits(tokens, turns, turn_tokens, self.max_images, settings.eos_token_id)
        known: list[tuple[Any, LoadedRow]] = []
        return [self._episode(row, settings, limits, known) for row in rows]

    def _episode(
        self, row: LoadedRow, settings: LengthLimits, limits: Limits, known: list[tuple[Any, LoadedRow]]
    ) -> Episode:
        name = None if None in self._factories else row.reward_columns.get("environment")
        if name not in self._factories:
            raise FunctionFailed(f"{row.example.place} has the environment {name}, which `environment_factory` lacks.")
        make, idle = self._stepping or self._factories[name], self._idle[name]
        instance = make and (idle.pop() if idle else _calling("The environment's constructor", make))
        opening = self._reset(instance, row, with_name=name is None)
        if opening or self._formats[name] is not self._encoder.tools:
            if not any(start == (row, opening) for start, _ in known):
                known.append(((row, opening), self._opened(row, opening, self._formats[name])))
            row = next(opened for start, opened in known if start == (row, opening))

        sizes = row.reward_columns["seen_image_sizes"] if self._writes_pixels else None
        functions = zip(self._tools[name].items(), [*self._functions, *_methods(instance)], strict=False)
        tools = {called: (tool, function) for (called, tool), function in functions}
        toolbox = Toolbox(tools, ToolContext(row.images, row.reward_columns, sizes, self._box_order), self._failures)
        environment: Environment = Stepper(instance, self._failures) if self._stepping else toolbox
        limits = replace(limits, tokens=settings.room_after(row.prompt))
        parts = self._encoder, self._formats[name], self._family, limits, self._failures
        episode = Episode(row, environment, instance, *parts)
        if self._factories[name]:  # as in TRL, an object serves again. Not before its rewards have read it
            weakref.finalize(episode, lambda: None if toolbox.has_hung else idle.append(instance))
        return episode

    def _reset(self, instance: Any, row: LoadedRow, with_name: bool) -> tuple[Any, ...]:
        """Call `reset` with the columns that it takes, and give what it adds to the prompt."""
        if not hasattr(instance, "reset"):
            return ()
        columns = row.reward_columns | {"prompt": row.reward_prompt}
        parameters = inspect.signature(instance.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in columns if (takes_all or name in parameters) and (with_name or name != "environment")]

        def reset() -> tuple[Any, ...]:
            own = copy.deepcopy({name: columns[name] for name in names})  # it may draw on its images
            result = self._failures.result(start(functools.partial(instance.reset, **own)))
            return () if result is None else parts_of(result, takes_any=False)

        return _calling(f"{type(instance).__name__}.reset, on {row.example.place},", reset)

    def _opened(self, row: LoadedRow, opening: Sequence[Any], tools: ToolFormat) -> LoadedRow:
        """The row with what `reset` returned at the end of its last message, and with its own tools."""
        assert not isinstance(row.example.prompt, str)
        *earlier, last = row.example.prompt
        added = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in opening]
        prompt = [*earlier, last | {"content": [*as_parts(last["content"]), *added]}]
        images = (*row.images, *(part for part in opening if not isinstance(part, str)))
        example = replace(row.example, prompt=prompt, images=images)
        return replace(load_row(example, self._encoder.offering(tools), list(row.reward_columns)), is_altered=True)


def reward_column_names(names: Sequence[str], interaction: Interaction | None) -> list[str]:
    """The data's columns, and those that reward functions get of the turns."""
    if interaction is None:
        return list(names)
    interaction.check_columns(names)
    return [*names, *REWARD_COLUMNS]


def _find_environment(given: Any) -> Any:
    if isinstance(given, str) and not given.rpartition(":")[0]:
        raise UsageError(f"--environment cannot be {given}. Use path/to/file.py:Class or package.module:Class.")
    kind = import_function(given, "--environment") if isinstance(given, str) else given
    if not callable(getattr(kind, "step", None)):
        raise UsageError(f"--environment {given} must be a class with a method `step(text)`.")
    return kind


def _methods(instance: Any) -> list[Any]:
    """An object's tools, as TRL finds them."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_"))
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward")]


def _calling(what: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise FunctionFailed(f"{what} failed: {describe_failure(error)}") from error


def _own_reward(kind: Any) -> Callable[..., Any]:
    """An environment's `get_reward`, as a reward function with its class's name."""

    def reward(environments: Sequence[Any], **columns: Any) -> list[float | None]:
        calls = [one.get_reward if type(one) is kind else None for one in environments]
        started = [call and (start(call).result if inspect.iscoroutinefunction(call) else call) for call in calls]
        return [result and result() for result in started]

    reward.__name__ = kind.__name__
    return reward

"""One completion in turns, while it is played. Every sampler drives it through `end_turn` and `observe`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from open_r1.data.turns import Turn, after_the_prompt
from open_r1.modeling.contexts import ContextEncoder, Stem
from open_r1.modeling.families import Family
from open_r1.modeling.marks import decode_reply
from open_r1.modeling.observations import opened_by
from open_r1.modeling.prompt import Observation, Placed, Prompt, Segment, Transcript, as_history
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.tool_format import ToolFormat
from open_r1.tools.environments import Answer, Environment
from open_r1.tools.running import Runner
from open_r1.tools.window import Window
from open_r1.utils.errors import FunctionFailed

_MOST_CHARACTERS_IN_A_TOKEN = 128  # so that a huge result is turned down without being tokenized


@dataclass(frozen=True)
class Limits:
    tokens: int  # of all that the model sees after the prompt
    turns: int
    turn_tokens: int
    images: int
    end_tokens: Sequence[int]


@dataclass(eq=False)
class Episode:
    row: LoadedRow
    environment: Environment
    instance: object  # a user's, which reward functions get
    encoder: ContextEncoder
    format: ToolFormat
    family: Family
    limits: Limits
    runner: Runner
    turns: list[Turn]  # from what `reset` showed, if anything
    window: tuple[Window, Stem] | None = None  # under one, the row's prompt is the stem

    segments: list[Segment] = field(default_factory=list)  # the whole episode, from the model's first turn
    context: list[Segment] = field(default_factory=list)  # what the model sees now, after the prompt
    histories: list[Placed] = field(default_factory=list)  # as `contexts_of` takes them
    log_probs: list[float] = field(default_factory=list)  # of the tokens that the model wrote, if the sampler has them
    entropies: list[float] = field(default_factory=list)
    drawn_at: list[int] = field(default_factory=list)  # as `Group` has it
    response: Future[Answer] | None = None  # while the environment has the turn
    is_over: bool = False
    is_cut_off: bool = False  # by `limits.tokens`. A turn that only reaches its own limit says so itself
    fault: str | None = None  # why the run cannot go on. It is raised once every process has ended its sampling
    calls: int = 0  # that were answered, whether or not there was room for the answer
    errors: int = 0
    _is_won: bool = False
    _lost_moves: dict[int, int] = field(default_factory=dict)  # by the index of a turn whose step failed

    def __post_init__(self) -> None:
        if self.window is not None and not self._show(self._windowed(self.turns)):
            raise FunctionFailed(f"--history_func leaves {self.row.example.place} no room for its first turn.")

    @property
    def prompt(self) -> Prompt:
        return self.row.prompt

    @property
    def length(self) -> int:
        return sum(map(len, self.segments))

    @property
    def context_length(self) -> int:
        return sum(map(len, self.context))

    @property
    def turn_limit(self) -> int:
        return min(self.limits.turn_tokens, self.limits.tokens - self.context_length)

    @property
    def transcript(self) -> Transcript:
        return Transcript.of(self.segments)

    @property
    def _before_the_turn(self) -> Prompt:
        before = self.context[-1] if self.context else self.prompt
        assert isinstance(before, Prompt)
        return before

    @property
    def _opening(self) -> str:
        """Any `<think>` that the template has opened for the turn that is being written."""
        return opened_by(self._before_the_turn, self.encoder.tokenizer) if self.segments else self.row.opening

    def runs_past_a_call(self, tail: Sequence[int], whole_turn: Callable[[], Sequence[int]]) -> bool:
        if not self.format.may_run_past_a_call(tail):
            return False
        return self.format.end_of_calls(whole_turn(), self._opening) is not None

    def end_turn(
        self,
        tokens: Sequence[int],
        log_probs: Sequence[float] = (),
        entropies: Sequence[float] = (),
        drawn_at: Sequence[int] = (),
    ) -> None:
        """Take a sampled turn, less any result that the model made up for its call, and start on the answer."""
        written, end = (tokens[:-1], tokens[-1:]) if tokens[-1] in self.limits.end_tokens else (tokens, ())
        opening, before = self._opening, self._before_the_turn
        if (kept := self.format.end_of_calls(written, opening)) is not None:
            written, end = written[:kept], ()
        calls = self.format.calls(written, end, before.token_ids.tolist(), opening) if self.format.schemas else []
        text, turn = opening + decode_reply(self.encoder.tokenizer, written), (*written, *end)
        self.segments.append(turn)
        self.context.append(turn)
        self.log_probs += log_probs[: len(turn)]
        self.entropies += entropies[: len(turn)]
        self.drawn_at += drawn_at[: len(turn)]

        is_unfinished, is_full = not end and kept is None, self.context_length >= self.limits.tokens
        read = tuple({"name": call.name, "arguments": call.arguments} for call in calls if not call.flaw)
        is_too_long = is_unfinished and not is_full
        self.turns.append(Turn("assistant", (text,), tool_calls=read, is_cut_off=is_too_long, token_ids=turn))
        self._is_last = len(self.segments) == 2 * self.limits.turns - 1
        self.response = self.environment.respond(text, calls, self._is_last or is_full)
        self.is_cut_off = is_full and (is_unfinished or (bool(calls) and not self._is_last))
        self.is_over = self.response is None
        if self.response is not None:
            self.runner.time_answer(self.response)

    def observe(self) -> bool:
        """Wait for the answer to the last turn, and say whether the model goes on. An observation is never cut."""
        if self.response is None:
            return False
        with self.runner.waiting():
            answer, self.response, self.is_over = self.response.result(), None, True
        self._pay(answer)
        results, self.fault = self._within_limits(answer.turns), answer.fault
        self.calls += len(results)
        self.errors += sum(turn.is_error for turn in results)
        if answer.ends or self._is_last:
            return False
        try:
            self.is_cut_off = self.is_over = not self._add(results)
        except FunctionFailed as failure:
            self.fault = str(failure)
        return not self.is_over

    def _add(self, results: Sequence[Turn]) -> bool:
        """Show the model these results, if that leaves it room for a token."""
        if sum(len(turn.text) for turn in results) >= self.limits.tokens * _MOST_CHARACTERS_IN_A_TOKEN:
            return False
        results = list(map(self.encoder.stored, results))
        observation = self.encoder.observation(results, self.turns[-1].token_ids)
        context = [*self.context, observation] if self.window is None else self._windowed([*self.turns, *results])
        is_continued = context[:-1] == self.context and context[-1] == observation
        if not self._show(context, is_continued):
            return False
        self.segments.append(observation if is_continued else observation.without_pixels())
        self.turns += results
        return True

    def _windowed(self, turns: Sequence[Turn]) -> list[Segment]:
        assert self.window is not None
        window, stem = self.window
        return self.encoder.context(stem, window.shown(turns, self.row.reward_columns))

    def _show(self, context: list[Segment], is_continued: bool = False) -> bool:
        if sum(map(len, context)) >= self.limits.tokens:
            return False
        self.context = context
        if not is_continued:
            written = sum(len(segment) for segment in self.segments if not isinstance(segment, Observation))
            self.histories += [(written, part) for part in as_history(context)]
        return True

    def _pay(self, answer: Answer) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=answer.reward)
        self._is_won = self._is_won if answer.success is None else answer.success
        if any(turn.is_error for turn in answer.turns):
            left = self.limits.turns - len(self.segments) // 2
            self._lost_moves[len(self.turns) - 1] = left if answer.ends else 1

    def complete_rewards(self, cost_of_a_move: float) -> None:
        """Give every turn a reward, and the last the outcome, in an environment that pays.

        A step that failed costs what a move does, and so does each that was given up. Or failing would be a way to win.
        """
        for index, turn in enumerate(self.turns):
            if turn.role == "assistant" and turn.reward is None:
                self.turns[index] = replace(turn, reward=cost_of_a_move * self._lost_moves.get(index, 0) or 0.0)
        self.turns[-1] = replace(self.turns[-1], success=self._is_won)

    def _within_limits(self, results: Sequence[Turn]) -> list[Turn]:
        """Replace each result that has more images than the completion has left with an error."""
        left = self.limits.images - sum(len(turn.images) for turn in after_the_prompt(self.turns))
        checked = []
        for turn in results:
            if len(turn.images) > left:
                error = ValueError(f"No more images can be shown: the limit is {self.limits.images}.")
                source = "--max_tool_images" if self.limits.images else "An image for a model of text"
                turn = self.runner.error_turn(turn.role, turn.name, error, source)
            left -= len(turn.images)
            checked.append(turn)
        return checked

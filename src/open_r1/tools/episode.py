"""One completion in turns, while it is played. Every sampler drives it through `end_turn` and `observe`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from open_r1.data.turns import Turn
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.families import Family
from open_r1.modeling.marks import decode_reply
from open_r1.modeling.observations import encode_observation, opened_by
from open_r1.modeling.prompt import Observation, Prompt, Segment, Transcript
from open_r1.modeling.rows import LoadedRow
from open_r1.modeling.tool_format import ToolFormat
from open_r1.tools.environments import Environment, Response
from open_r1.tools.running import Failures

_MOST_CHARACTERS_IN_A_TOKEN = 128  # so that a huge result is turned down without being tokenized


@dataclass(frozen=True)
class Limits:
    tokens: int  # of everything after the prompt
    turns: int
    turn_tokens: int
    images: int
    end_tokens: Sequence[int]


@dataclass(eq=False)
class Episode:
    row: LoadedRow
    environment: Environment
    instance: object  # a user's, which reward functions get
    encoder: PromptEncoder
    format: ToolFormat
    family: Family
    limits: Limits
    failures: Failures

    segments: list[Segment] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of the tokens that the model wrote, if the sampler has them
    entropies: list[float] = field(default_factory=list)
    response: Response | None = None  # while the environment has the turn
    is_over: bool = False
    is_cut_off: bool = False  # by a length, in a turn or before an observation
    calls: int = 0  # that were answered, whether or not there was room for the answer
    errors: int = 0

    @property
    def prompt(self) -> Prompt:
        return self.row.prompt

    @property
    def length(self) -> int:
        return sum(map(len, self.segments))

    @property
    def turn_limit(self) -> int:
        return min(self.limits.turn_tokens, self.limits.tokens - self.length)

    @property
    def transcript(self) -> Transcript:
        return Transcript.of(self.segments)

    @property
    def last_exchange(self) -> tuple[Sequence[int], Observation]:
        turn, observation = self.segments[-2:]
        assert isinstance(observation, Observation) and not isinstance(turn, Observation)
        return turn, observation

    @property
    def _opening(self) -> str:
        """Any `<think>` that the template has opened for the turn that is being written."""
        return opened_by(self.last_exchange[1], self.encoder.tokenizer) if self.segments else self.row.opening

    def runs_past_a_call(self, tail: Sequence[int], whole_turn: Callable[[], Sequence[int]]) -> bool:
        if not self.format.may_run_past_a_call(tail):
            return False
        return self.format.end_of_calls(whole_turn(), self._opening) is not None

    def end_turn(self, tokens: Sequence[int], log_probs: Sequence[float] = (), entropies: Sequence[float] = ()) -> None:
        """Take a sampled turn, less any result that the model made up for its call, and start on the answer."""
        written, end = (tokens[:-1], tokens[-1:]) if tokens[-1] in self.limits.end_tokens else (tokens, ())
        if (kept := self.format.end_of_calls(written, self._opening)) is not None:
            written, end = written[:kept], ()
        before = self.segments[-1] if self.segments else self.prompt
        assert isinstance(before, Prompt)
        calls = self.format.calls(written, end, before.token_ids.tolist(), self._opening) if self.format.schemas else []
        text = self._opening + decode_reply(self.encoder.tokenizer, written)
        read = tuple({"name": call.name, "arguments": call.arguments} for call in calls if not call.flaw)
        self.turns.append(Turn("assistant", (text,), tool_calls=read))
        self.segments.append(turn := (*written, *end))
        self.log_probs += log_probs[: len(turn)]
        self.entropies += entropies[: len(turn)]

        self._end, self.is_cut_off = end[0] if end else None, not end and kept is None
        self._is_last = len(self.segments) == 2 * self.limits.turns - 1
        is_full = self.length >= self.limits.tokens
        self.response = self.environment.respond(text, calls, self._is_last or is_full)
        self.is_cut_off |= is_full and bool(calls) and not self._is_last
        self.is_over = self.response is None

    def observe(self) -> bool:
        """Wait for the answer to the last turn, and say whether the model goes on. An observation is never cut."""
        if self.response is None:
            return False
        results, self.response, self.is_over = self._within_limits(self.response.result()), None, True
        self.calls += len(results)
        self.errors += sum(turn.is_error for turn in results)
        if not results or self._is_last:
            return False
        room = self.limits.tokens - self.length
        may_fit = sum(len(turn.text) for turn in results) < room * _MOST_CHARACTERS_IN_A_TOKEN
        if may_fit and len(observation := encode_observation(self.encoder, results, self._end)) < room:
            self.segments.append(observation)
            self.turns += results
            self.is_over = False
        self.is_cut_off = self.is_over
        return not self.is_over

    def _within_limits(self, results: Sequence[Turn]) -> list[Turn]:
        """Replace each result that has more images than the completion has left with an error."""
        left, checked = self.limits.images - sum(len(turn.images) for turn in self.turns), []
        for turn in results:
            if len(turn.images) > left:
                error = ValueError(f"No more images can be shown: the limit is {self.limits.images}.")
                source = "--max_tool_images" if self.limits.images else "An image for a model of text"
                turn = self.failures.turn(turn.role, turn.name, error, source)
            left -= len(turn.images)
            checked.append(turn)
        return checked

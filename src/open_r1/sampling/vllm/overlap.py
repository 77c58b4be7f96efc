"""vLLM's requests across updates of the weights, for `--max_staleness`. Each token keeps the step that drew it."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from open_r1.modeling.prompt import Group, Prompt
from open_r1.sampling.drawing import seed_of
from open_r1.sampling.sampler import played_group
from open_r1.sampling.settings import Seeds
from open_r1.sampling.turns import Lingering
from open_r1.sampling.vllm.colocated import ColocatedVLLM
from open_r1.sampling.vllm.requests import Response, VLLMEngine, VLLMRequest, VLLMSampler
from open_r1.sampling.vllm.server import CONCURRENT_REQUESTS
from open_r1.tools.episode import Episode
from open_r1.tools.running import Runner, on_a_thread

Futures = Sequence[Future[Any]]


class Started(NamedTuple):
    """A batch in flight."""

    futures: Futures
    groups: Callable[[], list[Group]]  # once they are done


class Overlap:
    """Takes requests from any thread. `start`, `start_episodes` and `finish` are as `Sampler`'s."""

    def __init__(self, sampler: VLLMSampler, runner: Runner | None) -> None:
        self._sampler, self._runner = replace(sampler, engine=self), runner
        self._weights_step = 0

    def start(self, prompts: Sequence[Prompt], count: int, seeds: Seeds) -> Started:
        requests = self._sampler.requests(prompts, count, seeds)
        futures = list(map(self.submit, requests))
        return Started(futures, lambda: list(map(self._sampler.group, prompts, requests, map(Future.result, futures))))

    def start_episodes(self, groups: Sequence[Sequence[Episode]], seeds: Seeds) -> Started:
        """Play them on a thread, so that their rounds wait for no other batch and for no update."""
        played = on_a_thread(partial(self._sampler.play, None, groups, seeds or self._sampler.seeds(len(groups))))

        def result() -> list[Group]:
            played.result()
            return list(map(played_group, groups))

        return Started([played], result)

    def finish(self, model: object, due: Started, ahead: Sequence[Started], **unused: object) -> list[Group]:
        self._run_until(due.futures, ahead[0].futures if ahead else ())
        return due.groups()

    def generate(self, requests: Sequence[VLLMRequest]) -> list[Response]:
        return [future.result() for future in list(map(self.submit, requests))]

    def submit(self, request: VLLMRequest) -> Future[Response]:
        raise NotImplementedError

    @contextmanager
    def between_requests(self, step: int) -> Iterator[None]:
        """Load the weights of this step inside."""
        self._weights_step = step
        yield

    def close(self) -> None:
        """Give up all requests. A thread that waits for one ends."""
        raise NotImplementedError

    def _run_until(self, due: Futures, next_due: Futures) -> None:
        wait(due)


class ServerOverlap(Overlap):
    """A server samples while the trainer updates. Requests under way end before new weights are sent."""

    def __init__(self, sampler: VLLMSampler, runner: Runner | None, server: VLLMEngine) -> None:
        super().__init__(sampler, runner)
        self._server, self._pool = server, ThreadPoolExecutor(CONCURRENT_REQUESTS, "vllm requests")
        self._gate, self._is_open, self._under_way = threading.Condition(), True, 0

    def submit(self, request: VLLMRequest) -> Future[Response]:
        return self._pool.submit(self._answer, request)

    def _answer(self, request: VLLMRequest) -> Response:
        with self._gate:
            self._gate.wait_for(lambda: self._is_open)
            self._under_way += 1
        try:
            (response,) = self._server.generate([request])
            return replace(response, drawn_at=[[self._weights_step] * len(ids) for ids in response.completions])
        finally:
            with self._gate:
                self._under_way -= 1
                self._gate.notify_all()

    @contextmanager
    def between_requests(self, step: int) -> Iterator[None]:
        try:
            with self._gate:
                self._is_open = False
                self._gate.wait_for(lambda: not self._under_way)
            with super().between_requests(step):
                yield
        finally:
            with self._gate:
                self._is_open = True
                self._gate.notify_all()

    def close(self) -> None:
        # It waits for those under way: a server cannot clear its prefix cache for the next weights while one runs.
        self._pool.shutdown(cancel_futures=True)


@dataclass(eq=False)
class _Unfinished:
    """A request, with the tokens that its completions have so far."""

    request: VLLMRequest

    def __post_init__(self) -> None:
        members = range(self.request.sampling["n"])
        self.future = Future[Response]()
        self.response = Response([], [[] for _ in members], [[] for _ in members], [[] for _ in members])
        self.writing = set(members)

    def continuations(self) -> dict[int, VLLMRequest]:
        """Return the requests that go on with it, each under its first completion's number."""
        if not any(self.response.completions):
            return {0: self.request}
        return {member: self._continued(member) for member in sorted(self.writing)}

    def _continued(self, member: int) -> VLLMRequest:
        request, given, tokens = self.request, self.request.sampling, self.response.completions[member]
        # The first seed would start its stream again, and draw with the numbers that drew the first tokens.
        seed = given["seed"] and seed_of(given["seed"], member, len(tokens))
        limits = {name: max(given[name] - len(tokens), 0) for name in ("max_tokens", "min_tokens")}
        prompt = {"token_ids": request.token_ids + tokens, "expanded_ids": request.expanded_ids + tokens}
        return replace(request, **prompt, sampling=given | limits | {"n": 1, "seed": seed})  # type: ignore[arg-type]


class ColocatedOverlap(Overlap):
    """An engine in this process runs only inside `finish`.

    It is left empty, so that it can sleep, take weights and validate. Unfinished completions go on as new requests.
    """

    def __init__(self, sampler: VLLMSampler, runner: Runner | None, engine: ColocatedVLLM) -> None:
        super().__init__(sampler, runner)
        self._engine, self._names = engine, (f"overlap-{number}" for number in itertools.count())
        self._arrivals: queue.SimpleQueue[_Unfinished | None] = queue.SimpleQueue()  # None only wakes the reader
        self._unfinished: dict[_Unfinished, None] = {}  # the oldest first
        self._is_closed = False

    def submit(self, request: VLLMRequest) -> Future[Response]:
        self._arrivals.put(unfinished := _Unfinished(request))
        if self._is_closed:
            unfinished.future.cancel()
        return unfinished.future

    def close(self) -> None:
        self._is_closed = True
        self._arrived(blocks=False)
        for unfinished in self._unfinished:
            unfinished.future.cancel()

    def _arrived(self, blocks: bool) -> list[_Unfinished]:
        """Take in the requests that were submitted. With none in the engine, the wait is for an environment."""
        with self._runner.waiting() if self._runner and blocks else nullcontext():
            arrived = list(filter(None, [self._arrivals.get() for _ in range(max(self._arrivals.qsize(), blocks))]))
        self._unfinished |= dict.fromkeys(arrived)
        return arrived

    def _run_until(self, due: Futures, next_due: Futures) -> None:
        """Step the engine until `due` is done, and then for as long as it is `Lingering`."""
        for future in due:
            future.add_done_callback(lambda _: self._arrivals.put(None))
        in_engine: dict[str, tuple[_Unfinished, int]] = {}
        waiting, free_slots, lingering = deque(self._unfinished), self._engine.slots, Lingering()
        try:
            while True:
                waiting += self._arrived(blocks=not self._unfinished and not _are_done(due))
                if _are_done(due):
                    seconds = self._runner.seconds_worth_hiding if self._runner and not _are_done(next_due) else 0.0
                    if not self._unfinished or lingering.is_over(seconds):
                        return
                while waiting and free_slots > 0:  # vLLM would prepare the images of the others for nothing
                    free_slots -= len((unfinished := waiting.popleft()).writing)
                    for first, request in unfinished.continuations().items():
                        in_engine[name := next(self._names)] = unfinished, first
                        self._engine.add(name, request)
                if self._unfinished:
                    free_slots += self._step(in_engine)
        finally:
            self._engine.abort(list(in_engine))

    def _step(self, in_engine: dict[str, tuple[_Unfinished, int]]) -> int:
        """Take a step of the engine, and count the completions that have ended."""
        for drawn in (all_drawn := self._engine.step()):
            unfinished, first = in_engine[drawn.name]
            response, member = unfinished.response, first + drawn.member
            if not response.prompt_ids:
                response.prompt_ids.extend(drawn.prompt_ids)
            response.completions[member] += drawn.tokens
            response.log_probs[member] += drawn.log_probs
            response.drawn_at[member] += [self._weights_step] * len(drawn.tokens)
            if drawn.is_last:
                unfinished.writing.remove(member)
            if not unfinished.writing:
                del self._unfinished[unfinished]
                unfinished.future.set_result(response)
        return sum(drawn.is_last for drawn in all_drawn)


def _are_done(futures: Futures) -> bool:
    return all(future.done() for future in futures)

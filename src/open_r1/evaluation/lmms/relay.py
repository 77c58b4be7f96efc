"""A server on loopback that stands between lmms-eval's tasks and the judge.

Left alone, a task sends its questions to OpenAI, and scores a request that fails as a wrong answer or as a guess.
Here its requests go to the user's judge and nowhere else, and each failure is seen.
"""

import asyncio
import functools
import json
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from unittest import mock

from open_r1.grading.finding import outside_thinking
from open_r1.rewards.judge_server import JudgeServer, NoReply
from open_r1.utils.importing import running_event_loop

_PASSED_ON = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "response_format")
_STAND_IN = "1"  # any reply lets a task go on at once, where an error would have it wait and retry
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass
class Judging:
    """What a task has asked while it scored. With no `server`, its requests are only noted."""

    server: JudgeServer | None = None
    was_asked: bool = False
    answered: int = 0
    unanswered: dict[str, str] = field(default_factory=dict)  # why, by request
    outage: str | None = None

    @property
    def is_void(self) -> bool:
        """Whether the task has been given a reply that was no judge's."""
        return self.outage is not None or (self.was_asked and self.server is None)


class _Relay(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key = secrets.token_hex()  # the machine's other users can reach the port
        self.judging = Judging()
        self.client: Any = None
        self.loop = running_event_loop("judge requests")
        threading.Thread(target=self.serve_forever, name="judge relay", daemon=True).start()

    def wait_for(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def reply(self, request: dict[str, Any]) -> str | None:
        """Return the judge's reply, or None if it has none to this request."""
        judging, chat = self.judging, request.get("messages")
        judging.was_asked = True
        if judging.server is None or judging.outage:
            return _STAND_IN
        try:
            if not chat:
                raise NoReply("the task asks for something other than a chat completion", is_outage=True)
            fields = {name: request[name] for name in _PASSED_ON if name in request}
            if not (text := outside_thinking(await judging.server.reply(self.client, chat, fields))):
                raise NoReply("""its reply is empty. If it thinks, set --judge_request_kwargs '{"max_tokens": null}'""")
        except NoReply as failure:
            if failure.is_outage:
                judging.outage = str(failure)
                return _STAND_IN
            judging.unanswered[json.dumps(chat)] = str(failure)
            return None
        judging.answered += 1
        judging.unanswered.pop(json.dumps(chat), None)  # a retry has succeeded
        return text


class _Handler(BaseHTTPRequestHandler):
    server: _Relay

    def do_POST(self) -> None:
        if not secrets.compare_digest(self.headers.get("Authorization", ""), f"Bearer {self.server.key}"):
            return self.send_error(HTTPStatus.UNAUTHORIZED)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (text := self.server.wait_for(self.server.reply(request))) is None:
            return self.send_error(HTTPStatus.BAD_REQUEST, "The judge has no reply to this")
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        body = json.dumps({"model": request.get("model"), "choices": [choice]}).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        """Keep quiet: the default prints a line for each request."""


@functools.cache
def _relay() -> _Relay:
    """Start the process's one relay. It lasts, since tasks keep the address that they saw when they were imported."""
    return _Relay()


@contextmanager
def task_environment(server: JudgeServer | None = None) -> Iterator[Judging]:
    """Set the variables under which a task's code runs: its judge is the relay, and its process is the only one."""
    relay = _relay()
    relay.judging, relay.client = Judging(server), server and server.client()  # while the user's key is still set
    address = f"http://127.0.0.1:{relay.server_port}/v1"
    variables = dict.fromkeys(("OPENAI_API_URL", "OPENAI_BASE_URL", "OPENAI_API_BASE", "JUDGE_BASE_URL"), address)
    variables |= {"API_TYPE": "openai", "OPENAI_API_KEY": relay.key, "JUDGE_API_KEY": relay.key}
    variables["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    with mock.patch.dict(os.environ, variables):
        for name in _OF_TORCHRUN:
            os.environ.pop(name, None)
        try:
            yield relay.judging
        finally:
            if relay.client is not None:
                relay.wait_for(relay.client.close())
            relay.judging, relay.client = Judging(), None

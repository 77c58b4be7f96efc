"""Requests to the judge's server, and the rule for which address gets the key."""

import ipaddress
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.flags import AddressFromFile, json_object

_REQUEST_SECONDS = 120
_ABOUT_THE_PROMPT = (400, 403, 413, 422, 451)  # statuses of a content filter, or of a prompt that is too long
_OUR_FIELDS = ("model", "messages", "stream")


class JudgeUnavailable(UsageError):
    """The judge's server answers nothing, even after the retries."""


class NoReply(Exception):
    """One request brought no text. `is_outage` says that the server, and not the prompt, seems to be at fault."""

    def __init__(self, cause: str, is_outage: bool = False) -> None:
        super().__init__(cause)
        self.is_outage = is_outage


class JudgeServer:
    """An OpenAI-compatible address. `options` has the fields of `JudgeFlags`."""

    def __init__(self, options: Any) -> None:
        from_environment = os.environ.get("OPENAI_BASE_URL", "")
        self.url = options.judge_base_url or from_environment
        _check_address(self.url)
        # A file may come from someone else.
        is_the_environments = self.url.rstrip("/") == from_environment.rstrip("/")
        self._is_users = is_the_environments or not isinstance(self.url, AddressFromFile)
        self.model, self._retries = options.judge_model, options.judge_retries
        self._given = _request_fields(options.judge_request_kwargs)
        self._takes_a_temperature = True

    def client(self) -> Any:
        """A client to use with `async with`. It holds the key only if the user named the address."""
        import openai

        if not self._is_users and not _is_this_machine(self.url):
            raise JudgeUnavailable(
                f"--config sets judge_base_url to {self.url}, which would get your questions, solutions and answers. "
                "If you trust it, pass it as --judge_base_url or set OPENAI_BASE_URL. It then gets OPENAI_API_KEY too."
            )
        key = os.environ.get("OPENAI_API_KEY") if self._is_users else None
        return openai.AsyncOpenAI(
            base_url=str(self.url), api_key=key or "none", max_retries=self._retries, timeout=_REQUEST_SECONDS
        )

    async def choose_model(self, client: Any) -> None:
        """Take the only model that is served, unless one was named."""
        import openai

        if self.model:
            return
        try:
            served = [model.id async for model in client.models.list()]
        except (openai.OpenAIError, ValueError, AttributeError) as error:  # the last two: it is no list of models
            raise self.unavailable(f"it did not list its models: {first_line(error)}") from None
        if len(served) != 1:
            raise JudgeUnavailable(f"{self.url} serves {len(served)} models. Choose the judge with --judge_model.")
        self.model = served[0]

    async def reply(self, client: Any, chat: list[dict[str, Any]], fields: Mapping[str, Any] | None = None) -> str:
        """The text of the server's reply. Raises `NoReply` if there is none. The user's fields win over `fields`."""
        import openai

        body: dict[str, Any] = {"temperature": 0, **(fields or {})}
        if not self._takes_a_temperature:
            del body["temperature"]
        body = {name: value for name, value in (body | self._given).items() if value is not None}
        try:
            # In the body alone, so that a file's options cannot change the address or the headers.
            response = await client.chat.completions.with_raw_response.create(
                model=self.model, messages=chat, extra_body=body
            )
        except openai.OpenAIError as error:
            status = getattr(error, "status_code", None)
            is_our_temperature = "temperature" in body and "temperature" not in self._given
            if status in (400, 422) and is_our_temperature and "temperature" in str(error).lower():
                self._takes_a_temperature = False  # reasoning models take only their own
                return await self.reply(client, chat, fields)
            raise NoReply(_scrubbed(first_line(error)), is_outage=status not in _ABOUT_THE_PROMPT) from None
        return _text_of(_scrubbed(response.text))

    def unavailable(self, cause: str) -> JudgeUnavailable:
        advice = "" if self._is_users else " An address from --config gets no key: pass it as --judge_base_url."
        return JudgeUnavailable(f"The judge at {self.url} did not answer: {_scrubbed(cause):.400}{advice}")


def _text_of(response: str) -> str:
    try:
        content = json.loads(response)["choices"][0]["message"].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    except (ValueError, LookupError, TypeError, AttributeError):  # a gateway may send a web page with status 200
        raise NoReply(f"it sent no chat completion, but {response!r:.200}") from None


def _request_fields(given: Any) -> dict[str, Any]:
    fields = json_object("judge_request_kwargs", given or {}, '{"reasoning_effort": "low"}')
    if ours := [name for name in _OUR_FIELDS if name in fields]:
        raise UsageError(f"--judge_request_kwargs cannot set {ours[0]}. See --judge_model and --judge_prompt.")
    return fields


def _check_address(url: str) -> None:
    try:
        address = urlsplit(url)
        _ = address.port  # parsed only when it is read
    except ValueError:  # its message may quote a key
        raise UsageError("--judge_base_url is not a valid address, such as http://localhost:8000/v1.") from None
    if address.scheme not in ("http", "https") or not address.hostname:
        raise UsageError("The judge reward needs --judge_base_url, such as http://localhost:8000/v1.")
    if address.username or address.password or address.query:
        raise UsageError("--judge_base_url is recorded, so it cannot hold a key. Set OPENAI_API_KEY instead.")


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return host == "localhost"


def _scrubbed(text: str) -> str:
    """The text without the key. A placeholder as short as "no" stays, since it may be a verdict."""
    key = os.environ.get("OPENAI_API_KEY", "")
    return text.replace(key, "[the key]") if len(key) > 3 else text

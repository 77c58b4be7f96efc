"""Plays against an OpenEnv server, such as `openenv_server.py`. For another, change the fields that are named here.

--environment examples/catch/openenv_client.py:Remote --environment_kwargs '{"url": "http://127.0.0.1:8000"}'
"""

import base64
import io
from typing import Any

from openenv.core.generic_client import GenericEnvClient
from PIL import Image


class Remote:
    """One session. Its methods are async, so that a batch's sessions need no thread each."""

    def __init__(self, url: str) -> None:
        self.client = GenericEnvClient(base_url=url)

    async def reset(self, seed: int) -> list[Any]:
        await self.client.connect()
        return _shown((await self.client.reset(seed=seed)).observation)

    async def step(self, text: str) -> tuple[list[Any] | None, float, bool, bool, dict[str, Any]]:
        result = await self.client.step({"text": text})
        shown = None if result.done else _shown(result.observation)
        return shown, result.reward or 0.0, result.done, False, {"success": result.observation["success"]}

    async def close(self) -> None:
        await self.client.close()


def _shown(observation: dict[str, Any]) -> list[Any]:
    return [Image.open(io.BytesIO(base64.b64decode(observation["png"]))), observation["text"]]

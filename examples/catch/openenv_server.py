"""Serves Catch by OpenEnv, to this machine alone. It needs `pip install openenv`.

python examples/catch/openenv_server.py [PORT]
"""

import base64
import io
import sys
from typing import Any

import uvicorn
from game import Catch
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

SESSIONS = 1024  # each episode of a batch has one


class Move(Action):
    text: str


class Screen(Observation):
    text: str = ""
    png: str = ""  # in base64
    success: bool = False


class CatchServer(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, **options: Any) -> Screen:
        self.game = Catch()
        return _screen(self.game.reset(seed or 0)[0])

    def step(self, action: Move, **options: Any) -> Screen:
        shown, reward, done, _, info = self.game.step(action.text)
        return Screen(reward=reward, done=True, **info) if done else _screen(shown, reward=reward)

    @property
    def state(self) -> State:
        return State()


def _screen(shown: Any, **fields: Any) -> Screen:
    image, text = shown
    image.save(file := io.BytesIO(), "PNG")
    return Screen(text=text, png=base64.b64encode(file.getvalue()).decode(), **fields)


if __name__ == "__main__":
    app = create_fastapi_app(CatchServer, Move, Screen, max_concurrent_envs=SESSIONS)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")

"""`--environment gym:ID`: a gymnasium environment with discrete actions, seen through `render` and played in words."""

import importlib.util
import json
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from open_r1.grading.finding import final_text
from open_r1.tools.options import GYM_PREFIX
from open_r1.utils.errors import UsageError, first_line

logger = logging.getLogger(__name__)

# Gymnasium's own games name their actions only in their docs. With each is what a move costs there.
_KNOWN_GAMES = {
    "FrozenLake": ("left down right up", 0.0),
    "FrozenLake8x8": ("left down right up", 0.0),
    "CliffWalking": ("up right down left", -1.0),
    "CliffWalkingSlippery": ("up right down left", -1.0),
    "Taxi": ("south north east west pickup dropoff", -1.0),
    "Blackjack": ("stick hit", 0.0),
    "CartPole": ("left right", 0.0),
    "MountainCar": ("left coast right", -1.0),
    "Acrobot": ("minus zero plus", -1.0),
}
_DRAWING = threading.Lock()  # pygame is not safe on several threads


class Gym:
    """`make_kwargs` go to `gymnasium.make`, under those of a row's `environment_kwargs`."""

    def __init__(
        self,
        name: str,
        /,
        action_names: Sequence[str] | None = None,
        invalid_action_reward: float | None = None,
        **make_kwargs: Any,
    ) -> None:
        self._name, self._make_kwargs = name, make_kwargs
        self._given = action_names, invalid_action_reward
        self.env: Any = None

    def reset(self, seed: int, environment_kwargs: Mapping[str, Any] | str | None = None) -> list[Any]:
        import gymnasium

        of_row = json.loads(environment_kwargs) if isinstance(environment_kwargs, str) else environment_kwargs or {}
        of_row = {name: value for name, value in of_row.items() if value is not None}  # Arrow adds other rows' keys
        self.env = gymnasium.make(self._name, **self._make_kwargs | of_row, render_mode="rgb_array")
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise ValueError(f"its actions are {space}, and only Discrete ones can be named. Write a class for it")
        known_names, self._cost = _KNOWN_GAMES.get(self.env.spec.name, ("", 0.0))
        numbers = range(int(space.start), int(space.start + space.n))
        names = self._given[0] or known_names.split() or _own_names(self.env.unwrapped, len(numbers)) or numbers
        self._actions = {str(name).lower(): number for name, number in zip(names, numbers, strict=False)}
        if not len(self._actions) == len(names) == len(numbers):
            raise ValueError(f"it has {len(numbers)} actions, which need as many names, and not {list(names)}")
        # Or writing no action would be the best way to play a game whose moves cost.
        self._invalid_reward = self._cost if self._given[1] is None else float(self._given[1])
        self._return = 0.0
        self.env.reset(seed=int(seed))
        return [f"\nYou are playing {self.env.spec.name}. {self._request}\n", self._screen()]

    def step(self, text: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (action := named_action(text, self._actions)) is None:
            return (
                [f"That is not one action. {self._request}\n", self._screen()],
                self._invalid_reward,
                False,
                False,
                {},
            )
        _, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        if not (terminated or truncated):
            return self._screen(), reward, False, False, info
        if self._cost < 0:  # such a game ends only at its goal, and its threshold is for the mean of many episodes
            info = {"success": terminated} | info
        elif (threshold := self.env.spec.reward_threshold) is not None and "is_success" not in info:
            info = {"success": self._return >= threshold} | info
        return None, reward, terminated, truncated, info

    def close(self) -> None:
        if self.env is not None:
            with _DRAWING:
                self.env.close()

    @property
    def _request(self) -> str:
        return f"Choose one of the actions {', '.join(self._actions)}, and give it in <answer> </answer> tags."

    def _screen(self) -> Any:
        with _DRAWING:
            return self.env.render()


def named_action(text: str, actions: Mapping[str, int]) -> int | None:
    """The one action that a turn's answer names. A turn that names several has chosen none."""
    longest_first = "|".join(map(re.escape, sorted(actions, key=len, reverse=True)))
    named = set(re.findall(rf"(?<![\w-])(?:{longest_first})(?!\w)", (final_text(text) or "").lower()))
    return actions[named.pop()] if len(named) == 1 else None


def check_game(name: str, kwargs: Mapping[str, Any]) -> None:
    """Refuse a game that cannot be made, named or drawn."""
    if importlib.util.find_spec("gymnasium") is None:
        raise UsageError(f'--environment {GYM_PREFIX}{name} needs gymnasium. Install it with: pip install ".[gym]"')
    if module := name.rpartition(":")[0]:
        logger.info(f"--environment: importing {module}, which runs its code.")
    game = Gym(name, **kwargs)
    try:
        if game.reset(seed=0)[-1] is None:
            raise ValueError("it draws nothing with render_mode rgb_array")
    except Exception as error:
        raise UsageError(
            f"--environment {GYM_PREFIX}{name} cannot be played: {first_line(error).rstrip('.')}."
        ) from error
    finally:
        game.close()


def _own_names(env: Any, count: int) -> list[str]:
    """The names that an environment has for its actions, as Atari's and Minigrid's do."""
    if hasattr(env, "get_action_meanings"):
        return list(env.get_action_meanings())
    members = list(getattr(getattr(env, "actions", None), "__members__", ()))
    return members if len(members) == count else []

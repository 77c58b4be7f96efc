"""How a model writes: the tag around its thinking, and the order of a box's coordinates.

A family has its habits from its makers. A checkpoint that we trained keeps those that it was trained with.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from open_r1.data.chats import texts
from open_r1.data.example import Example
from open_r1.data.examples import Examples
from open_r1.grading.grounding import answered_boxes, solution_boxes
from open_r1.utils.errors import UsageError

_CHOICES = {"think_tag": ("think", "thinking"), "box_order": ("xy", "yx")}
# The Instruct models have <think> as a token that they never write (QwenLM/Qwen3-VL, issue 1663).
_THINK_ONLY_BY_TEMPLATE = ("qwen3_vl", "qwen3_vl_moe")
_Y_FIRST = ("gemma3", "gemma4", "gemma4_unified")
_ASKS_FOR_X_FIRST = re.compile(r"[\[(] ?x_?(?:[01]|min)?, ?y_?(?:[01]|min)? ?[,\])]|\bxyxy\b", re.I)
_REPLIES_READ = 50


@dataclass(frozen=True)
class Habits:
    """A model's tag for thinking and its order of coordinates. The defaults serve a checkpoint that records none."""

    think_tag: str = "think"
    box_order: str = "xy"

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value not in _CHOICES[name]:
                raise UsageError(f"--{name} cannot be {value}. Use {' or '.join(_CHOICES[name])}.")

    @classmethod
    def of_family(cls, model_type: str, chat_template: str, skips_thinking: bool) -> "Habits":
        """Return a family's habits. `skips_thinking` says that the template closes `<think>` before the reply."""
        never_writes = model_type in _THINK_ONLY_BY_TEMPLATE and "<think>" not in chat_template
        return cls("thinking" if never_writes or skips_thinking else "think", "yx" if model_type in _Y_FIRST else "xy")

    def with_settings(self, settings: Mapping[str, Any]) -> "Habits":
        """These habits, except for those that the settings give."""
        return replace(self, **{name: settings[name] for name in _CHOICES if settings.get(name) is not None})

    def taught_by(self, examples: Examples) -> "Habits":
        """The habits of a model that has imitated these rows' replies."""
        habits = self
        for example in examples.sample(_REPLIES_READ):
            for reply in example.replies:
                if tag := re.search("</(think|thinking)>", reply):
                    habits = replace(habits, think_tag=tag[1])
                if (boxes := solution_boxes(example.solution)) and answered_boxes(reply) == boxes:
                    habits = replace(habits, box_order="xy")
        return habits

    def box_order_for(self, example: Example) -> str:
        """The model's order, unless the row's prompt asks for x first."""
        if self.box_order == "xy":
            return "xy"
        asked = example.prompt if isinstance(example.prompt, str) else "\n".join(texts(example.prompt))
        return "xy" if _ASKS_FOR_X_FIRST.search(asked) else "yx"

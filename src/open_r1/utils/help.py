"""`--help` for a command with too many flags to read through."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import Any

_WIDTH = 110
_COLUMN = 34


class Help(argparse.Action):
    """The `--help` action.

    Its `const` names the main flags. `--help WORD` explains the flags that have the word in their name.
    """

    def __init__(self, option_strings: Sequence[str], dest: str, const: Sequence[str]) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, nargs="?", const="", default=argparse.SUPPRESS)
        self._main = const

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, word: Any, option: str | None = None) -> None:
        # transformers adds a --no_X beside each switch that is on by default.
        flags = {action.dest: action for action in reversed(parser._actions) if action is not self}
        lines = [f"usage: {parser.prog} FLAGS", "", parser.description or "", ""]
        if word:
            found = [name for name in sorted(flags) if word == "all" or word.replace("-", "_") in name]
            lines += [_explained(flags[name]) for name in found] or [f"No flag has {word} in its name."]
        else:
            others = " ".join(f"--{name}" for name in sorted(flags) if name not in self._main)
            lines += ["main flags:", *(_explained(flags[name]) for name in self._main if name in flags), ""]
            lines.append("other flags (--help WORD explains those with WORD in their name, and --help all every one):")
            lines.append(
                textwrap.fill(others, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            )
        print("\n".join(lines))
        parser.exit()


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(value)
    return str(value).lower() if isinstance(value, bool) else str(getattr(value, "value", value))


def _explained(flag: argparse.Action) -> str:
    text = " ".join((flag.help or "").replace("%%", "%").split())
    if flag.choices:
        text += f" One of {', '.join(map(str, flag.choices))}."
    if flag.default not in (None, "", []) and "default" not in text.lower():
        text += f" (default: {_as_typed(flag.default)})"
    name = f"  --{flag.dest} ".ljust(_COLUMN)
    return textwrap.fill(text.strip(), _WIDTH, initial_indent=name, subsequent_indent=" " * _COLUMN) or name

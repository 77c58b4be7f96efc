"""Command-line parsing whose mistakes are `UsageError`s, and `--config` files."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.help import Help
from open_r1.utils.json_files import settings_of
from open_r1.utils.older_names import renamed_flags, renamed_settings
from open_r1.utils.text_files import read_mapping

Options = TypeVar("Options")

_GIVEN_A_KEY = "judge_base_url"
_TRUSTING = re.compile(r"""trust_remote_code["']\s*:(?!\s*(?:false|null|none)\b)""", re.I)  # in a dict or its JSON


class AddressFromFile(str):
    """An address that `--config` set, and the command line did not. No key may be sent to it."""


def flag(default: Any, help: str) -> Any:
    """A dataclass field that is also a flag."""
    return field(default=default, metadata={"help": help})


def same_flag(kind: Any, name: str) -> Any:
    """A field like that of another dataclass."""
    other = kind.__dataclass_fields__[name]
    return field(default=other.default, metadata=other.metadata)


def switch(text: str) -> bool:
    """The type of a flag that is true or false."""
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"use true or false, not {text}")
    return text.lower() == "true"


def build(kind: type[Options], flags: argparse.Namespace, **overrides: Any) -> Options:
    dataclass: Any = kind
    return kind(**{f.name: getattr(flags, f.name) for f in fields(dataclass) if f.init} | overrides)


class Parser(argparse.ArgumentParser):
    def __init__(self, main_flags: str = "", **options: Any) -> None:
        """Build a command's parser. With `main_flags`, `--help` explains those, and only names the others."""
        if main_flags:
            options |= {"add_help": False, "usage": "%(prog)s FLAGS"}
        super().__init__(allow_abbrev=False, **options)
        if main_flags:
            self.add_argument("-h", "--help", action=Help, const=main_flags.split())

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_fields(self, kind: Any, without: Sequence[str] = ()) -> None:
        """A flag for each field of a dataclass whose fields are all text."""
        for option in fields(kind):
            if option.name not in without:
                names = [f"--{option.name}", *option.metadata.get("aliases", ())]
                self.add_argument(*names, default=option.default, help=option.metadata["help"])

    def parse_flags(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse the command line.

        A mistyped flag is reported first: argparse would report only that the flag it stands for is missing.
        """
        argv = renamed_flags(argv, {action.dest for action in self._actions})
        typed = (word for word in argv if re.fullmatch(r"--[a-z][\w-]*(=.*)?", word, re.S))
        unknown = [word for word in typed if word.partition("=")[0] not in self._option_string_actions]
        if not unknown:
            flags, unknown = self.parse_known_args(argv)
        if unknown:
            known = ["--help", *(f"--{action.dest}" for action in self._actions if action.option_strings)]
            names = dict.fromkeys(word.partition("=")[0] for word in unknown)
            listed = " ".join(f"Unknown flag {name}.{suggestion(name, known)}" for name in names)
            raise UsageError(f"{listed} See {self.prog} --help.")
        return flags

    def parse_flags_and_config(self, argv: Sequence[str], is_training_config: bool = False) -> argparse.Namespace:
        """As `parse_flags`, with defaults from `--config`: a YAML or JSON file, or a run's `run.json`.

        A command that reads a training run's config takes only the settings that it has flags for.
        """
        self.add_argument("--config", type=Path, help="a YAML file, or a run.json, that sets any of these flags")
        first = Parser(prog=self.prog, add_help=False)
        first.add_argument("--config", type=Path)
        path, mistakes = first.parse_known_args(argv)[0].config, []
        address = None
        if path is not None:
            actions = {action.dest: action for action in reversed(self._actions) if action.dest != "config"}
            for name, value in renamed_settings(settings_of(read_mapping(path), path), actions).items():
                if name in actions and name == _GIVEN_A_KEY:
                    address = value
                elif name in actions:
                    self.set_defaults(**{name: _as_if_typed(actions[name], value, path)})
                elif not is_training_config:
                    mistakes.append(f"{path}: unknown setting {name}.{suggestion(str(name), actions)}")
        try:
            flags = self.parse_flags(argv)
        except UsageError as error:
            raise UsageError("\n".join([*mistakes, str(error)])) from error
        if mistakes:
            raise UsageError("\n".join(mistakes))
        if address and getattr(flags, _GIVEN_A_KEY) is None:
            setattr(flags, _GIVEN_A_KEY, AddressFromFile(address))
        if path is not None and _trusts_remote_code(flags) and not _consents(flags, argv):
            raise UsageError(
                f"{path} sets trust_remote_code, which would run code that comes with the model. "
                "If you trust it, add --trust_remote_code."
            )
        return flags


def _trusts_remote_code(flags: argparse.Namespace) -> bool:
    options = [getattr(flags, name, None) for name in ("model_init_kwargs", "vllm_engine_kwargs")]
    return getattr(flags, "trust_remote_code", False) or bool(_TRUSTING.search(str(options)))


def _consents(flags: argparse.Namespace, argv: Sequence[str]) -> bool:
    """Whether the command line itself says to trust remote code."""
    has_flag = any(word.replace("-", "_").startswith("__trust_remote_code") for word in argv)
    return (has_flag and flags.trust_remote_code) or any(map(_TRUSTING.search, argv))


def _as_if_typed(action: argparse.Action, value: Any, path: Path) -> Any:
    """Check and convert a file's value as its flag would. YAML reads `1e-6` as text, for one."""
    if value is None or isinstance(value, dict):
        return value
    if action.nargs == "+" and not isinstance(value, list):
        value = value.split() if isinstance(value, str) else [value]
    if isinstance(value, list):
        return [_convert(action, item, path) for item in value] if action.nargs == "+" else value
    if value is False and "no" in (action.choices or ()):  # YAML reads `save_strategy: no` as false
        value = "no"
    return _convert(action, value, path)


def _convert(action: argparse.Action, value: Any, path: Path) -> Any:
    convert: Any = action.type or str
    try:
        converted = value if convert is str and isinstance(value, bool) else convert(str(value))
    except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
        raise UsageError(f"{path}: {action.dest} cannot be {value!r} ({error}).") from error
    if action.choices is not None and converted not in action.choices:
        raise UsageError(
            f"{path}: {action.dest} cannot be {value!r}. Use one of {', '.join(map(str, action.choices))}."
        )
    return converted

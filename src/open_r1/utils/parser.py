"""Parsing a command line and its `--config` file into dataclasses of flags. Mistakes are `UsageError`s."""

import argparse
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from transformers.hf_argparser import HfArgumentParser, string_to_bool

from open_r1.utils.errors import UsageError, suggestion
from open_r1.utils.files import read_mapping, settings_of
from open_r1.utils.flags import AddressFromFile, Options, build, flag
from open_r1.utils.older_names import renamed_flags, renamed_settings

_GIVEN_A_KEY = "judge_base_url"
_TRUSTING = re.compile(r"""trust_remote_code["']\s*:(?!\s*(?:false|null|none)\b)""", re.I)  # in a dict or its JSON
_HELP_WIDTH = 110
_HELP_COLUMN = 34


@dataclass
class ConfigFlags:
    config: Path | None = flag(None, "A YAML file, or a run.json, that sets any of these flags.")


class Parser(HfArgumentParser):
    def __init__(
        self, kinds: Sequence[Any], prog: str, about: str | None = None, main_flags: str = "", has_help: bool = True
    ) -> None:
        """Build a parser from dataclasses. With `main_flags`, `--help` explains those, and only names the others."""
        super().__init__(kinds, prog=prog, description=about, allow_abbrev=False, add_help=False)
        if has_help:
            self.add_argument("-h", "--help", action=_Help, const=main_flags.split())

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Add a field's flag, with those options of `flag` that transformers does not know."""
        if "convert" in options:
            options["type"] = options.pop("convert")
        if options.pop("positional", False):
            names = (names[0].removeprefix("--"),)
            del options["required"]
        if options.get("action") == "store_true":  # it takes no value, so a positional may follow it
            options = {"action": "store_true", "help": options["help"]}
        if options.get("type") is string_to_bool:  # one whose default is None, as `--bf16`'s is, would demand a value
            options |= {"nargs": "?", "const": True}
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"/--\w+(-\w+)+", "", message)  # each flag's second spelling, with hyphens
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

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
        """Parse a command line that has `ConfigFlags`, with defaults from its YAML or JSON file or `run.json`.

        A command that reads a training run's config takes only the settings that it has flags for.
        """
        path, mistakes = peek(ConfigFlags, argv, self.prog).config, []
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


def parse(kind: type[Options], argv: Sequence[str], command: str) -> Options:
    """Parse a command whose flags are one dataclass. Its docstring is the command's description."""
    return build(kind, Parser([kind], f"open-r1 {command}", kind.__doc__).parse_flags(argv))


def peek(kind: type[Options], argv: Sequence[str], prog: str) -> Options:
    """Parse only the flags of `kind`, and pass over the others."""
    return build(kind, Parser([kind], prog, has_help=False).parse_known_args(argv)[0])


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


class _Help(argparse.Action):
    """`--help`, whose `const` names the main flags. `--help WORD` explains those with the word in their name."""

    def __init__(self, option_strings: Sequence[str], dest: str, const: Sequence[str]) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, nargs="?", const="", default=argparse.SUPPRESS)
        self._main = const

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, word: Any, option: str | None = None) -> None:
        flags: dict[str, argparse.Action] = {}
        for action in parser._actions:
            if action is not self:
                flags.setdefault(action.dest, action)  # and not the --no_X that follows a switch which is on
        positionals = [_name(action) for action in flags.values() if not action.option_strings]
        lines = [" ".join(["usage:", parser.prog, *positionals, "FLAGS"]), "", parser.description or "", ""]
        if word:
            found = [name for name in sorted(flags) if word == "all" or word.replace("-", "_") in name]
            lines += [_explained(flags[name]) for name in found] or [f"No flag has {word} in its name."]
        elif not self._main:
            lines += map(_explained, sorted(flags.values(), key=lambda action: not action.required))
        else:
            others = " ".join(f"--{name}" for name in sorted(flags) if name not in self._main)
            lines += ["main flags:", *(_explained(flags[name]) for name in self._main if name in flags), ""]
            lines.append("other flags (--help WORD explains those with WORD in their name, and --help all every one):")
            lines.append(textwrap.indent(textwrap.fill(others, _HELP_WIDTH - 2, break_on_hyphens=False), "  "))
        print("\n".join(lines))
        parser.exit()


def _name(action: argparse.Action) -> str:
    if action.option_strings:
        return f"--{action.dest}"
    name = str(action.metavar or action.dest.upper())
    return f"{name}..." if action.nargs == "+" else name


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(value)
    return str(value).lower() if isinstance(value, bool) else str(getattr(value, "value", value))


def _explained(action: argparse.Action) -> str:
    text = " ".join((action.help or "").replace("%%", "%").split())
    if action.choices:
        text += f" One of {', '.join(map(str, action.choices))}."
    if action.required and action.option_strings:
        text += " (required)"
    if action.default not in (None, "", []) and "default" not in text.lower():
        text += f" (default: {_as_typed(action.default)})"
    name = f"  {_name(action)} ".ljust(_HELP_COLUMN)
    return textwrap.fill(text.strip(), _HELP_WIDTH, initial_indent=name, subsequent_indent=" " * _HELP_COLUMN) or name

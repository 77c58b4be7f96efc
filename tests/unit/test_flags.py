"""From a dataclass of flags to a command line."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse


@dataclass
class Shared:
    max_rows: int | None = flag(None, "A count.", aliases=["--limit"])
    style: str = flag("plain", "A choice.", choices=["plain", "bold"])


@dataclass(kw_only=True)
class Flags(Shared):
    """Do something."""

    folders: list[Path] = flag(REQUIRED, "Inputs.", positional=True)
    output_dir: str = flag(REQUIRED, "Output.")
    rewards: list[str] = flag(["accuracy"], "A list.")
    quiet: bool = flag(False, "No value.", action="store_true")
    bf16: bool | None = flag(None, "A switch that may be unset.")
    extra: dict[str, int] | None = flag(None, "JSON.", convert=json.loads)


def test_fields_give_types_lists_switches_aliases_and_positionals():
    line = '--quiet a b --output-dir o --limit 3 --bf16 --rewards x y --extra {"n":1}'
    assert parse(Flags, line.split(), "do") == Flags(
        3, folders=[Path("a"), Path("b")], output_dir="o", rewards=["x", "y"], quiet=True, bf16=True, extra={"n": 1}
    )
    assert parse(Flags, ["a", "--output_dir=o"], "do") == Flags(folders=[Path("a")], output_dir="o")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a", "are required: --output_dir. See open-r1 do --help."),
        ("--output_dir o", "are required: folders."),
        ("a --output_dir o --max_rows many", "Argument --max_rows/--limit: invalid int value"),
        ("a --output_dir o --style thin", "Argument --style: invalid choice"),
    ],
)
def test_a_mistake_names_its_flag_in_one_spelling(line, message):
    with pytest.raises(UsageError, match=message):
        parse(Flags, line.split(), "do")


def test_help_shows_positionals_choices_defaults_and_what_is_required(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(Flags, ["--help"], "do")
    out = " ".join(capsys.readouterr().out.split())
    assert out.startswith("usage: open-r1 do FOLDERS... FLAGS Do something. FOLDERS... Inputs.")
    assert "Output. (required)" in out and "One of plain, bold. (default: plain)" in out

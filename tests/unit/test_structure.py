"""The shape that keeps the code readable."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import open_r1


def is_ours(kind):
    return kind.__module__.startswith("open_r1.")


def has_behaviour(kind):
    """Whether a class is more than a group of flags."""
    ours = [base for base in kind.__mro__ if is_ours(base)]
    methods = [member for base in ours for member in vars(base).values() if inspect.isfunction(member)]
    return any(method.__name__ not in ("__init__", "__repr__", "__eq__") for method in methods) or (
        bool(ours) and not dataclasses.is_dataclass(kind)
    )


def test_flags_are_added_to_a_parser_in_one_place():
    files = Path(open_r1.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "add_argument" in file.read_text(encoding="utf-8")] == ["parser.py"]


def test_no_class_has_more_than_one_base_of_ours_beside_groups_of_flags():
    names = [found.name for found in pkgutil.walk_packages(open_r1.__path__, "open_r1.") if "__" not in found.name]
    names = [name for name in names if ".lmms." not in name]  # they import an extra
    classes = {kind for name in names for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)}
    ours = list(filter(is_ours, classes))
    assert len(ours) > 100 and [kind for kind in ours if sum(map(has_behaviour, kind.__bases__)) > 1] == []

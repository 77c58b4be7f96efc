"""The shape that keeps the code readable."""

import importlib
import inspect
import pkgutil

import open_r1


def is_ours(kind):
    return kind.__module__.startswith("open_r1.")


def test_no_class_has_more_than_one_base_of_ours():
    names = [found.name for found in pkgutil.walk_packages(open_r1.__path__, "open_r1.") if "__" not in found.name]
    classes = {kind for name in names for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)}
    ours = list(filter(is_ours, classes))
    assert len(ours) > 100 and [kind for kind in ours if sum(map(is_ours, kind.__bases__)) > 1] == []

"""Every patch of another library is still needed. When a test here fails, remove the patch that it names."""

import inspect
import json
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from open_r1 import patches
from tests.support import data
from tests.support.launching import torchrun

IN_TRAINER = ("make_fused_head_copyable", "is_in_train", "set_epoch")
# Faults that a newer release has mended, with the last release in which each was seen.
LAST_SEEN_IN = {
    "patch_router_setting": ("transformers", "5.17.0"),
    "patch_merging_under_autocast": ("transformers", "5.17.0"),
    "patch_positions_after_videos": ("transformers", "5.19.0"),
    "fix_gradient_dtypes": ("torch", "2.14.1"),
}
PATCHES = [
    name
    for name, function in vars(patches).items()
    if inspect.isroutine(function) and function.__module__ == patches.__name__ and not name.startswith("_")
]


@pytest.fixture(scope="module")
def faults(checkpoint):
    first = "import_bitsandbytes_offline"  # before anything else imports it
    names = dict.fromkeys([first, *IN_TRAINER, *PATCHES])
    out, _ = torchrun("tests/support/library_faults.py", checkpoint(), checkpoint("smolvlm"), *names, processes=1)
    return json.loads(out.partition("FAULTS")[2].splitlines()[0])


@pytest.mark.parametrize("name", [*PATCHES, *IN_TRAINER])
def test_the_fault_is_still_there(faults, name):
    package, last = LAST_SEEN_IN.get(name, (None, None))
    if package and Version(version(package)).release > Version(last).release:
        dependencies = tomllib.loads((data.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        (allowed,) = (one.specifier for one in map(Requirement, dependencies) if one.name == package)
        assert last in allowed, "remove the patch, unless the oldest allowed release has the fault too"
    elif faults[name] is None:
        pytest.skip("needs another processor, package or release")
    else:
        assert faults[name]

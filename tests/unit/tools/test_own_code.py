"""The package's own files are told from a user's, wherever in the package they lie."""

import hashlib
import inspect
from pathlib import Path

import pytest

from open_r1.tools import ToolContext, zoom
from open_r1.utils.errors import describe_failure
from open_r1.utils.importing import code_digest


def test_a_built_in_tools_digest_is_of_its_own_file_alone():
    assert code_digest([zoom]) == hashlib.sha256(Path(inspect.getfile(zoom)).read_bytes()).hexdigest()


def test_a_failure_inside_our_code_names_the_users_line():
    with pytest.raises(ValueError, match="no image 1") as failure:
        zoom([0, 0, 1, 1], context=ToolContext([], {}))
    assert f"({__file__}, line" in describe_failure(failure.value)

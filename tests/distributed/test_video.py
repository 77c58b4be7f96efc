"""Video, on real processes."""

from pathlib import Path

import pytest

from tests.parity.trainer.test_video import mixed_rows
from tests.support import data
from tests.support.launching import needs_deepspeed, train_under


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("kept", [(0, 1), (3, 3)], ids=["text and a clip", "an image and clips in every row"])
def test_rows_that_would_hang_unshared_ranks_are_refused(checkpoint, tmp_path, kept):
    records = data.read_jsonl(file := Path(mixed_rows(tmp_path)[1]))
    data.write_jsonl(file, [records[row] for row in kept])
    _, err = train_under("zero3", checkpoint(), file, tmp_path / "run", "--share_prompt=false", fails=True)
    assert "ranks would wait for each other for ever" in err

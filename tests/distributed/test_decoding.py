"""Recorded decoding, on real processes."""

import pytest

from tests.parity.sampling.test_decoding import LORA, UPDATES
from tests.support import data
from tests.support.decoding import FELL_BACK
from tests.support.launching import case, train_under
from tests.support.training import completions


@pytest.mark.parametrize(
    ("engine", "flags"),
    [case("ddp", ""), case("zero2", ""), *(case(e, f) for e in ("zero3", "fsdp2_full_shard") for f in ("", LORA))],
)
def test_recorded_steps_follow_the_weights_under_every_engine(checkpoint, tmp_path, engine, flags):
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    for mode in ("graph", "eager"):
        _, err = train_under(
            engine, checkpoint(), rows, tmp_path / mode, *UPDATES, *flags.split(), f"--decoding={mode}"
        )
        assert f"decoding {mode}" in err and FELL_BACK not in err
    assert completions(tmp_path / "graph") == completions(tmp_path / "eager")

"""A cluster's environment may lack the packages that a run on images does not need."""

import sys

import pytest

from open_r1.cli import main
from tests.support import data
from tests.support.launching import SMALL_RUN, run
from tests.support.training import metrics
from tests.support.videos import numbered, write_clip

ABSENT = ["wandb", "av", "deepspeed", "qwen_vl_utils", "optimi", "num2words", "math_verify", "bitsandbytes"]
WITHOUT_THEM = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))
import benchmarks.step, tests.conftest, tests.gpu.test_gpu
from open_r1.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_training_on_images_needs_none_of_them(checkpoint, tmp_path):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH)
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    run(["python", "-c", WITHOUT_THEM, "grpo", *given, "--max_steps=1", *SMALL_RUN, "accuracy", "format"])
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0


def test_a_video_file_without_pyav_stops_the_command(tmp_path, monkeypatch, capsys):
    """It is no bad row, which would be skipped. A list of frames needs no decoder."""
    write_clip(tmp_path / "clip.mp4", numbered(4))
    data.picture((56, 56)).save(tmp_path / "frame.png")
    videos = [["frame.png"] * 2] * 30 + ["clip.mp4"]
    records = [{"problem": "What moves?", "solution": "1", "videos": [video]} for video in videos]
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "open_r1.data.video_files", raising=False)
    assert main(["check", f"--dataset_name={data.write_jsonl(tmp_path / 'frames.jsonl', records[:-1])}"]) == 0
    assert main(["check", f"--dataset_name={data.write_jsonl(tmp_path / 'all.jsonl', records)}"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: row 30 of") and "pip install av" in message


@pytest.mark.parametrize(
    ("family", "flag", "package"), [("qwen2_vl", "--pure_bf16", "torch-optimi"), ("smolvlm", "--beta=0", "num2words")]
)
def test_what_needs_a_missing_package_names_it(checkpoint, tmp_path, monkeypatch, capsys, family, flag, package):
    rows = data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH)
    given = [f"--model_name_or_path={checkpoint(family)}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    monkeypatch.setitem(sys.modules, "optimi", None)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    assert main(["grpo", *given, flag]) == 2
    assert f"pip install {package}" in capsys.readouterr().err

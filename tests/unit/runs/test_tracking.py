"""Weights & Biases, with the real client, offline."""

import json
import sys

import pytest
import wandb

from tests.support import data
from tests.support.jobs import contents


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb.teardown()
    yield tmp_path / "wandb"
    wandb.teardown()


def test_a_run_logs_its_table_of_images_and_resumes_as_the_same_run(job, offline, tmp_path, monkeypatch):
    job.rows = data.write_r1v_file(tmp_path / "mixed", data.MIXED_SIZES)
    flags = ["--report_to=wandb", "--log_completions", "--per_device_train_batch_size=4", "--shuffle_dataset=false"]
    flags += ["--hub_token=hf_secret", '--model_init_kwargs={"token": "hf_secret"}']
    monkeypatch.setattr(sys, "argv", job.arguments(*flags))
    assert job(*flags, "--max_steps=1") == job.resume(*flags, "--max_steps=2") == 0
    ids = [file.stem.removeprefix("run-") for file in offline.glob("offline-run-*/*.wandb")]
    assert ids == [job.read()["summary"]["wandb"]["id"]] * 2

    table = json.loads(next(offline.glob("offline-run-*/files/media/table/*.json")).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["prompt"], len(row["image"])) for row in rows[::4]] == [
        ("<image>" * len(sizes) + f"Row {row}?", len(sizes)) for row, sizes in enumerate(data.MIXED_SIZES)
    ]
    assert len(rows) == 16 and {"completion", "token_reward", "advantage"} < rows[0].keys()
    assert not [name for name, (content, _) in contents(offline).items() if b"hf_secret" in content]

    assert job(*flags, "--max_steps=1", "--overwrite_output_dir") == 0
    assert job.read()["summary"]["wandb"]["id"] not in ids

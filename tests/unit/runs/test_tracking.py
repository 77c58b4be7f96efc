"""Weights & Biases, with the real client, offline or against a mock on loopback."""

import gzip
import json
import sys

import pytest
import wandb

from tests.support import data
from tests.support.jobs import contents
from tests.support.mock_hub import serving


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


class MockWandb:
    """As the service does, it finds no run that was deleted, and refuses to use its id again."""

    def __init__(self):
        self.runs, self.deleted = set(), set()

    def answer(self, method, path, headers, body):
        if path != "/graphql":
            return 200, {}
        asked = json.loads(gzip.decompress(body) if headers.get("Content-Encoding") == "gzip" else body)
        name, project = (asked.get("variables") or {}).get("name"), {"name": "huggingface", "entity": {"name": "us"}}
        if "upsertBucket(" in asked["query"]:
            if name in self.deleted:
                return 409, {"errors": [{"message": f"run {name} was previously created and deleted"}]}
            self.runs.add(name)
            return 200, {"data": {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}}
        if "createRunFiles(" in asked["query"]:
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        if "RunResumeStatus" in asked["query"]:
            run = {"name": name, "config": "{}", "summaryMetrics": "{}", "historyTail": "[]", "eventsTail": "[]"}
            run |= {"wandbConfig": '{"t": 1}', "historyLineCount": 0, "eventsLineCount": 0, "logLineCount": 0}
            return 200, {"data": {"model": project | {"bucket": run if name in self.runs - self.deleted else None}}}
        viewer = {"id": "1", "entity": "us", "username": "us"}
        return 200, {"data": {"viewer": viewer, "serverInfo": {"features": []}}}


def test_a_run_that_was_deleted_is_followed_by_a_new_one(job, offline, monkeypatch):
    service, ids = MockWandb(), []
    with serving(service.answer) as address:
        for name, value in {"MODE": "online", "BASE_URL": address, "API_KEY": "0" * 40, "INIT_TIMEOUT": "15"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        for steps in (1, 2, 3, 4):
            service.deleted.update(ids if steps == 3 else ())
            assert job("--report_to=wandb", "--resume_from_checkpoint=auto", f"--max_steps={steps}") == 0
            ids.append(job.read()["summary"]["wandb"]["id"])
        wandb.teardown()
    assert ids[0] == ids[1] != ids[2] == ids[3]

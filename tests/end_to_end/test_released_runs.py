"""What the released commits stored opens and resumes here. Their own code wrote it: see `support/released.py`."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from open_r1.cli import main
from open_r1.modeling.prompt import Group
from open_r1.sampling.sampler import Sampler
from tests.support.checkpoints import load
from tests.support.released import RUNS, unpack
from tests.support.training import metrics, rollouts


@pytest.fixture(scope="module", params=["ab4a0a4", "9cba519"])
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("name", ["reused", "skipping", "ppo"])
def test_a_released_checkpoint_resumes(stored, tmp_path, name, monkeypatch):
    def as_released(self, model, prompts, count, **options):
        """Those releases drew in another way."""
        return [Group(prompt, [next(third_step) for _ in range(count)]) for prompt in prompts]

    old = stored / name
    if name == "ppo":  # whose checkpoint holds no rollouts
        third_step = itertools.cycle(record["completion_ids"] for record in rollouts(old) if record["step"] == 3)
        monkeypatch.setattr(Sampler, "sample", as_released)
    assert (old / "checkpoint-2" / "rollouts_in_use_0.pt").exists() == (name != "ppo")
    given = ["--config", old / "run.json", "--resume_from_checkpoint", old / "checkpoint-2", "--output_dir", tmp_path]
    assert main([RUNS[name].split()[0], *map(str, given), "--max_steps=4"]) == 0
    assert [log["step"] for log in metrics(tmp_path)] == [1, 2, 3, 4] and metrics(tmp_path)[:2] == metrics(old)[:2]
    assert [record for record in rollouts(tmp_path) if record["step"] <= 3] == [
        record | ({"advantage": pytest.approx(record["advantage"], abs=1e-4)}) for record in rollouts(old)
    ]
    second, third, ours = (
        load(folder)[0].state_dict()
        for folder in (old / "checkpoint-2", old / "checkpoint-3", tmp_path / "checkpoint-3")
    )
    assert max((third[key] - second[key]).abs().max() for key in third) > 1e-4
    torch.testing.assert_close(ours, third, rtol=0, atol=1e-6)
    assert metrics(tmp_path)[2]["loss"] == pytest.approx(metrics(old)[2]["loss"], abs=1e-5)


def test_a_released_run_goes_on_in_place(stored, tmp_path):
    folder = shutil.copytree(stored / "reused", tmp_path / "run")
    given = ["grpo", f"--config={folder}/run.json", f"--output_dir={folder}"]
    assert main([*given, "--resume_from_checkpoint=auto"]) == 0
    assert (folder / "model.safetensors").read_bytes() == (stored / "reused" / "model.safetensors").read_bytes()
    assert metrics(folder) == metrics(stored / "reused") and not (folder / "abandoned").exists()
    assert main(["report", str(folder)]) == 0 and "<b>run/eval</b>" in (folder / "report.html").read_text()
    for step, rate in ((3, 0.5), (2, 0.25)):  # the second finds its settings behind the first's change
        flags = [f"--resume_from_checkpoint={folder}/checkpoint-{step}", f"--learning_rate={rate}", "--max_steps=4"]
        assert main([*given, *flags]) == 0
        run = json.loads((folder / "run.json").read_text())
        assert run["format_version"] == 2 and [change["step"] for change in run["changes"]] == [step]
        assert run["changes"][0]["settings"]["learning_rate"] == {"was": 0.01, "now": rate}
        assert [log["learning_rate"] for log in metrics(folder)] == [0.01] * step + [rate] * (4 - step)


def test_a_released_adapter_resumes_only_as_it_was(stored, tmp_path, capsys):
    old = stored / "adapted"
    given = ["grpo", f"--config={old}/run.json", f"--output_dir={tmp_path}", "--max_steps=4"]
    given.append(f"--resume_from_checkpoint={old}/checkpoint-2")
    for flag in ("--lora_r=2", "--lora_target_modules=q_proj", "--freeze_vision"):
        assert main([*given, flag]) == 2 and f"{flag.partition('=')[0]} was" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["adapted", "sft"])
def test_a_released_adapter_goes_on_as_it_would_have(stored, tmp_path, name):
    old = stored / name
    given = [f"--config={old}/run.json", f"--resume_from_checkpoint={old}/checkpoint-2", f"--output_dir={tmp_path}"]
    assert main([RUNS[name].split()[0], *given]) == 0
    second, third, ours = (load_file(at / "adapter_model.safetensors") for at in (old / "checkpoint-2", old, tmp_path))
    assert max((third[key] - second[key]).abs().max() for key in third) > 1e-4
    torch.testing.assert_close(ours, third, rtol=0, atol=1e-6)


def test_a_released_run_is_overwritten_and_its_score_is_not_the_next_ones(stored, tmp_path):
    folder = shutil.copytree(stored / "reused", tmp_path / "run")
    results = folder / "eval" / "results.json"
    results.write_text(json.dumps(json.loads(results.read_text()) | {"model_name_or_path": str(folder)}))
    assert main(["report", str(folder)]) == 0 and "<b>run/eval</b>" in (folder / "report.html").read_text()
    given = [f"--config={folder}/run.json", f"--output_dir={folder}", "--max_steps=1", "--overwrite_output_dir"]
    assert main(["grpo", *given]) == 0 and not any(folder.glob("checkpoint-[23]")) and not any(folder.glob("aband*"))
    assert main(["report", str(folder)]) == 0 and "<b>run/eval</b>" not in (folder / "report.html").read_text()


def test_released_runs_and_results_are_reported_and_compared(stored, capsys):
    scores = stored / "reused" / "eval"
    assert main(["report", *(str(stored / name) for name in RUNS)]) == 0
    page = (stored / "reused" / "report.html").read_text()
    assert all(name in page for name in RUNS)
    assert main(["regrade", str(scores), f"--output_dir={stored / 'regraded'}"]) == 0
    assert main(["compare", str(scores), str(stored / "regraded")]) == 0
    assert json.loads((stored / "regraded" / "results.json").read_text())["total"] == 8

"""The package as a user gets it: in a new environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import data
from tests.support.launching import free_port, needs_deepspeed


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{cwd}/env/bin{os.pathsep}{environment['PATH']}"
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout + done.stderr


def committed_copy(folder):
    """Of the files as they are now, without what a build or an editable install has left among them."""
    shutil.copytree(data.ROOT / "src" / "open_r1", folder / "src" / "open_r1", symlinks=True)
    shutil.copytree(data.ROOT / "local_scripts", folder / "local_scripts")
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(data.ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=copy"]):
        call("git", *command, cwd=folder)
    return folder


@needs_deepspeed
@pytest.mark.parametrize(
    ("source", "own_dependencies"),
    [("wheel", False), *(pytest.param(source, True, marks=pytest.mark.slow) for source in ("wheel", "git"))],
)
def test_an_installed_package_trains_scores_and_reports(checkpoint, tmp_path, source, own_dependencies):
    project, home = committed_copy(tmp_path / "project"), tmp_path / "home"
    rows = data.write_r1v_file(home / "data", data.MIXED_SIZES)
    call(sys.executable, "-m", "venv", "env", cwd=home)
    target = f"git+{project.as_uri()}"
    if source == "wheel":
        call("env/bin/pip", "wheel", "--no-deps", project, cwd=home)
        (target,) = home.glob("*.whl")
    call("env/bin/pip", "install", target, *([] if own_dependencies else ["--no-deps"]), cwd=home)
    shutil.rmtree(project)
    (packages,) = home.glob("env/lib/*/site-packages")
    if not own_dependencies:  # borrowed, which saves minutes. The checkout's editable install does not come along.
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in call("env/bin/python", "-c", "import open_r1; print(open_r1.__file__)", cwd=home)

    given = [f"--dataset_name={rows}", "--max_completion_length=4"]
    training = ["grpo", f"--model_name_or_path={checkpoint()}", *given, "--max_steps=1", "--logging_steps=1"]
    if own_dependencies:  # the base install is enough
        call("env/bin/open-r1", *training, "--output_dir=plain", cwd=home)
    call("env/bin/open-r1", "eval", f"--model_name_or_path={checkpoint()}", *given, "--output_dir=run/eval", cwd=home)
    if own_dependencies:
        call("env/bin/open-r1", "report", "plain", cwd=home)
        call("env/bin/pip", "install", "deepspeed>=0.20.3,<0.21", cwd=home)
    launch = [
        "env/bin/python",
        "-m",
        "torch.distributed.run",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    training += ["--output_dir=run", "--deepspeed=local_scripts/zero3.json"]
    assert "DeepSpeed ZeRO-3" in call(*launch, "--no-python", "env/bin/open-r1", *training, cwd=home)
    call("env/bin/open-r1", "report", "run", cwd=home)
    assert "<b>run/eval</b>" in (home / "run" / "report.html").read_text(encoding="utf-8")

"""Running commands in processes of their own, on loopback."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import data

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the deepspeed extra")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def run(command, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = (
        os.environ
        | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{data.ROOT}{os.pathsep}{data.ROOT / 'src'}"}
        | environment
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, command)), cwd=data.ROOT, env=environment, **pipes) as process:
        try:
            out, err = process.communicate(timeout=600)
        except subprocess.TimeoutExpired:
            for hung in [*process.children(recursive=True), process]:
                hung.kill()
            raise
    assert process.returncode == 0, err[-6000:]
    return out, err


def torchrun(script, *flags, **environment):
    launcher = ["torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return run([*launcher, script, *flags], **environment)

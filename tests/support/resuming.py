"""Comparing a resumed run with a straight one."""

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import load
from tests.support.training import metrics, rollouts


def assert_same_run(resumed, straight):
    assert rollouts(resumed) == rollouts(straight)
    logs = [[(r["step"], r["loss"], r["learning_rate"]) for r in metrics(folder)] for folder in (resumed, straight)]
    assert logs[0] == logs[1]
    adapters = [folder / "adapter_model.safetensors" for folder in (resumed, straight)]
    weights = [load_file(file) if file.exists() else load(file.parent)[0].state_dict() for file in adapters]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def checkpoints(folder):
    return sorted(int(own.name.rpartition("-")[2]) for own in folder.glob("checkpoint-*"))

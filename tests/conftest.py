import functools
import gc
import importlib.util
import logging
import os
import signal
from pathlib import Path

import accelerate.utils.imports
import hypothesis
import pytest
import torch
import transformers

from open_r1.cli import main
from tests.support.checkpoints import save_checkpoint, save_reward_model
from tests.support.distillation import save_teacher
from tests.support.jobs import Job, write_rows
from tests.support.published import PUBLISHED
from tests.support.turns import save_caller

os.environ.update(WANDB_MODE="disabled", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
# accelerate parses DeepSpeed's metadata each time that it unwraps a model, which is a tenth of a tiny run.
accelerate.utils.imports._is_package_available = functools.cache(accelerate.utils.imports._is_package_available)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# In CI, the published layouts meet these modules' tests and one whole step. Their other cases are slow ones.
WITH_EVERY_LAYOUT = ("kinds", "published_layouts", "prefix_tree", "turns", "encoding", "families", "fake_gpu", "plan")
WITH_LMMS_EVAL = ("test_benchmarks", "test_qwen_vl_utils", "test_video_files", "test_tracking")


def pytest_addoption(parser):
    parser.addoption("--with-lmms-eval", action="store_true", help="Only the tests of that extra, and of what it pins.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--with-lmms-eval"):
        items[:] = [item for item in items if item.path.stem in WITH_LMMS_EVAL]
    for item in items:
        family = getattr(item, "callspec", None) and item.callspec.params.get("family")
        is_sample = "written_out_by_hand" in item.name or item.path.stem.endswith(WITH_EVERY_LAYOUT)
        if family in PUBLISHED and not is_sample:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        pytest.skip("needs vLLM")


@pytest.fixture(autouse=True, scope="module")
def imports_set_aside():
    """Each `train()` collects garbage, and would spend most of its time on the objects that imports have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog):
    torch.manual_seed(0)
    logger = logging.getLogger("open_r1")
    logger.handlers, logger.propagate = [], True  # a command run in this process takes the logger over
    caplog.set_level(logging.INFO, logger="open_r1")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a run that was stopped ignores it, and children inherit that


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny checkpoint. Its name says nothing about the model."""
    return functools.cache(
        lambda family="qwen2_vl", wide=False: save_checkpoint(family, tmp_path_factory.mktemp("model"), wide)
    )


@pytest.fixture(scope="session")
def reward_model(checkpoint, tmp_path_factory):
    """The folder of a family's tiny reward model, whose head is random."""
    return functools.cache(
        lambda family="qwen2_vl": save_reward_model(checkpoint(family), tmp_path_factory.mktemp("rm"))
    )


@pytest.fixture(scope="session")
def teacher(checkpoint, tmp_path_factory):
    """The folder of a larger model with a family's tiny checkpoint's tokenizer."""
    return functools.cache(lambda family="qwen2_vl": save_teacher(checkpoint(family), tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def caller(checkpoint, tmp_path_factory):
    """The folder of a family's tiny model that calls `zoom` at random."""
    return functools.cache(
        lambda family="qwen2_vl", wide=False: save_caller(checkpoint(family, wide), tmp_path_factory.mktemp("caller"))
    )


@pytest.fixture
def no_weights_load(checkpoint, monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("weights were loaded")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(fail))


@pytest.fixture
def job(checkpoint, tmp_path):
    return Job(Path(checkpoint()), write_rows(tmp_path / "data"), tmp_path / "run")


@pytest.fixture
def generate(capsys):
    """Runs `open-r1 generate`, and gives what it printed or, with a `status`, its error."""

    def printed(model, *flags, status=0):
        capsys.readouterr()
        assert main(["generate", f"--model_name_or_path={model}", *map(str, flags)]) == status
        return capsys.readouterr()[bool(status)].removesuffix("\n")

    return printed

"""Running commands in processes of their own, on loopback."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import data

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the deepspeed extra")

SCRIPT = "tests/support/ranks.py"
SECOND_MODELS = ("reference_sharded", "critic_sharded", "teacher_sharded")
SMALL_RUN = ["--num_generations=4", "--max_completion_length=6", "--logging_steps=1"]
SMALL_RUN += ["--question_template={question}", "--reward_funcs", "tests.support.training:token_reward"]
# With so large an epsilon, Adam's first update is the gradient itself, and shows its size.
ONE_STEP = ["--max_steps=1", "--learning_rate=1e4", "--adam_epsilon=1e4", "--max_grad_norm=0"]
ONE_STEP += ["--shuffle_dataset=false", "--save_strategy=no"]
SHARDED = "--ds3_gather_for_generation=false"


def small_run(command):
    return (
        SMALL_RUN if command in ("grpo", "ppo", "distill") else ["--logging_steps=1", "--question_template={question}"]
    )


def case(*values, slow=True):
    """Parameters whose first names an engine."""
    marks = [pytest.mark.slow] * slow + [needs_deepspeed] * values[0].startswith("zero")
    return pytest.param(*values, marks=marks, id=" ".join(map(str, values)).strip())


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def environment_with(EXTRA_PATH=None, **variables):
    """This environment's programs and this checkout's code, on the CPU unless the variables say otherwise."""
    python_path = [data.ROOT, data.ROOT / "src", *([data.ROOT / EXTRA_PATH] if EXTRA_PATH else [])]
    given = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, python_path)),
    }
    return os.environ | given | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables


def run(command, fails=False, **variables):
    environment = environment_with(**variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, command)), cwd=data.ROOT, env=environment, **pipes) as process:
        try:
            out, err = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            for hung in [*process.children(recursive=True), process]:
                hung.kill()
            raise
    assert (process.returncode != 0) == fails, err[-9000:]
    return out, err


def torchrun(script, *flags, processes=2, **options):
    launcher = ["torchrun", f"--nproc_per_node={processes}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return run([*launcher, script, *flags], **options)


def engine_flags(engine, folder, **settings):
    """`engine` is ddp or the name of a shipped config."""
    if engine == "ddp":
        return []
    config = json.loads((data.ROOT / "local_scripts" / f"{engine}.json").read_text())
    if engine.startswith("zero3"):  # or a tiny model would stay whole on every rank; biases and norms still do
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 100
    if "shard_size" in config:  # all four ranks are on one node
        config["shard_size"] = 2
    (folder / "engine.json").write_text(json.dumps(config | settings))
    return ["--deepspeed" if engine.startswith("zero") else "--fsdp_config", folder / "engine.json"]


def train_under(engine, model, rows, output_dir, *flags, fails=False, engine_settings=(), **environment):
    """Train in `engine`, which may also be `single`, and make sure that it was really in use."""
    given = [
        f"--model_name_or_path={model}",
        f"--dataset_name={rows}",
        f"--output_dir={output_dir}",
        *small_run(environment.get("COMMAND", "grpo")),
        *flags,
    ]
    if engine == "single":
        return run(["python", SCRIPT, *given], fails=fails, **environment)
    processes = 4 if "hybrid" in engine else 2
    environment |= {"FSDP_ON_CPU": "1"} if engine.startswith("fsdp") else {}
    flags = [*given, *engine_flags(engine, output_dir.parent, **dict(engine_settings))]
    outputs = torchrun(SCRIPT, *flags, processes=processes, fails=fails, **environment)
    for report in [] if fails else reports(output_dir, processes):
        kind = {"ddp": "DistributedDataParallel", "zer": "DeepSpeedEngine", "fsd": "FSDP"}[engine[:3]]
        assert report["engine"].startswith(kind) and report["zero"] == (engine.startswith("zero") and int(engine[4]))
        assert report["offload"] == engine.endswith("offload")
        assert report["mesh"] == ([2, 2] if "hybrid" in engine else [2] if kind == "FSDP" else None)
        shards = engine.startswith(("zero3", "fsdp"))
        assert (report["sharded"] > 0) == shards
        assert all(report[name] is None or (report[name] > 0) == shards for name in SECOND_MODELS)
    return outputs


def reports(output_dir, processes=2):
    return [json.loads((output_dir / f"rank{rank}.json").read_text()) for rank in range(processes)]

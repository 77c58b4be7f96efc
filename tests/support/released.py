"""Run folders that a released commit wrote, kept in `tests/end_to_end/released/`.

That code needs the TRL of its day, so the folders are stored, and not made by each test run. To add a release, run
`python -m tests.support.released COMMIT TRL_VERSION` in a clone, with access to PyPI.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import data
from tests.support.checkpoints import save_checkpoint
from tests.support.launching import run, small_run

ARCHIVES = data.ROOT / "tests" / "end_to_end" / "released"
# In GRPO, the third step trains on rollouts that the second step's checkpoint holds.
RUNS = {
    "reused": "grpo --num_iterations=3",
    "skipping": "grpo --steps_per_generation=3 --beta=0 --loss_type=dapo --mask_truncated_completions --freeze_vision",
    "ppo": "ppo",
    "adapted": "grpo --num_iterations=3 --use_peft --lora_r=4",
    "sft": "sft --use_peft --lora_r=4 --lora_dropout=0 --per_device_train_batch_size=2",
}
_WRITTEN_IN = "written_in.txt"
_RELEASED_MAIN = """
import json, sys
import tests, open_r1, trl
from transformers.models.qwen2_vl import image_processing_qwen2_vl
sys.modules["qwen_vl_utils"] = image_processing_qwen2_vl  # for `smart_resize`; it is no longer a dependency
from open_r1.cli import main
assert open_r1.__file__.startswith(sys.argv[1]) and trl.__file__.startswith(sys.argv[1])
assert not any(main(command) for command in json.loads(sys.argv[2]))
"""


def unpack(commit, folder):
    """Extract a release's runs, with their model and data. Only the paths in their JSON files are rewritten."""
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    written_in = (folder / _WRITTEN_IN).read_text()
    for file in folder.rglob("*.json*"):
        if written_in in (text := file.read_text()):
            file.write_text(text.replace(written_in, str(folder)))
    return folder


def write(commit, trl_version, scratch):
    code, folder = scratch / "src", scratch / "runs"
    tar = subprocess.check_output(["git", "archive", commit, "src", "local_scripts"], cwd=data.ROOT)
    subprocess.run(["tar", "-x", "-C", scratch], input=tar, check=True)
    run(["pip", "install", "--no-deps", f"--target={code}", f"trl=={trl_version}"])

    (folder / "model").mkdir(parents=True)
    (folder / _WRITTEN_IN).write_text(str(folder))
    model = save_checkpoint("qwen2_vl", folder / "model", False)
    rows = data.write_r1v_file(folder / "data", data.MIXED_SIZES * 2)
    given = [f"--model_name_or_path={model}", f"--dataset_name={rows}", "--max_steps=3", "--save_steps=1"]
    given += ["--optim=sgd", "--learning_rate=0.01", "--lr_scheduler_type=constant"]
    commands = [
        [*flags.split(), *given, *small_run(flags.split()[0]), f"--output_dir={folder / name}"]
        for name, flags in RUNS.items()
    ]
    scored = folder / "reused"
    commands.append(["eval", f"--model_name_or_path={scored}", f"--dataset_name={rows}", f"--output_dir={scored}/eval"])
    run(["python", "-c", _RELEASED_MAIN, code, json.dumps(commands)], PYTHONPATH=str(code))

    for unused in folder.glob("*/checkpoint-1"):
        shutil.rmtree(unused)
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz", "w:xz") as archive:
        archive.add(folder, arcname=os.curdir)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(sys.argv[1], sys.argv[2], Path(scratch))

"""Whatever is done to a run's folder, and wherever a job is killed, it describes its weights and keeps a user's files.

The model of a run is the learning rate of each of its steps. Every set of weights in the folder must be what plain
SGD gives for the rates that the folder records.
"""

import functools
import itertools
import json
import os
import shutil
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from open_r1.modeling.weight_files import weights_digest
from tests.support import data
from tests.support.checkpoints import load
from tests.support.jobs import after_step, contents

FLAGS = ["--optim=sgd", "--shuffle_dataset=false", "--save_total_limit=2", "--disable_tqdm"]
USERS_FILES = ("checkpoint-2.tar.gz", "checkpoint-2/notes.txt", "model_best.safetensors", "prompts/test.jsonl")
WRITES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.copyfile")
RATES = st.sampled_from([0.01, 0.03])
KILLS = st.none() | st.integers(1, 100)


def run_until(job, flags, write):
    """Run in a process of its own, which is killed just before its `write`-th change to the folder."""
    if (child := os.fork()) == 0:
        count = itertools.count(1)

        def watch(event, arguments):
            changes = event in WRITES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if changes and str(arguments[0]).startswith(str(job.folder)) and next(count) == write:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            os._exit(job(*FLAGS, *flags))
        finally:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def rates_in(record, steps):
    """Each step's learning rate, by the settings and changes in a manifest or in run.json."""
    rates = [record.get("settings", record)["learning_rate"]] * steps
    for change in reversed([change for change in record["changes"] if "learning_rate" in change["settings"]]):
        rates[: change["step"]] = [change["settings"]["learning_rate"]["was"]] * min(change["step"], steps)
    return tuple(rates)


def plain_twin(job, folder):
    """A function from learning rates to the weights of a run that never stops."""

    @functools.cache
    def weights_after(rates):
        with pytest.MonkeyPatch.context() as patch:
            for step, rate in enumerate(rates[1:], start=1):
                after_step(patch, step, functools.partial(set_rate, rate))
            flags = [f"--learning_rate={rates[0]}", f"--max_steps={len(rates)}", "--save_strategy=no"]
            assert replace(job, folder=folder)(*FLAGS, *flags, "--overwrite_output_dir") == 0
        return {name: weight.clone() for name, weight in load(folder)[0].state_dict().items()}

    def set_rate(rate, optimizer, **others):
        for group in optimizer.param_groups:
            group["lr"] = rate

    return weights_after


class Folder(RuleBasedStateMachine):
    def __init__(self, job, weights_after):
        super().__init__()
        self.job, self.weights_after, self.users_files, self.checked = job, weights_after, {}, set()
        shutil.rmtree(job.folder, ignore_errors=True)

    def launch(self, rate, steps, kill, *flags, may_refuse=False):
        flags, before = [f"--learning_rate={rate}", f"--max_steps={steps}", *flags], contents(self.job.folder)
        status = run_until(self.job, flags, kill)
        assert status in (0, *[-signal.SIGKILL] * bool(kill), *[2] * may_refuse)
        if status == 0:
            done = self.job.read("final_model.json")["step"]
            assert done >= steps and (self.job.folder / "config.json").exists()
            assert len(data.read_jsonl(self.job.folder / "metrics.jsonl")) >= done
        if status == 2:  # but a refused job may have finished a killed one's save
            after = contents(self.job.folder)
            assert all(after[name] == before[name] for name in before if name.startswith("checkpoint-"))
        return status

    @initialize(rate=RATES, kill=KILLS)
    def first(self, rate, kill):
        self.launch(rate, 3, kill)

    @rule(rate=RATES, steps=st.integers(1, 4), kill=KILLS)
    def start(self, rate, steps, kill):
        has_weights = any(self.models())
        status = self.launch(rate, steps, kill, may_refuse=True)
        assert status != 0 or not has_weights

    @rule(rate=RATES, steps=st.integers(2, 5), kill=KILLS)
    def resume(self, rate, steps, kill):
        is_resumable = any(model != self.job.folder for model in self.models())
        has_remains = any(self.job.folder.glob("**/model.safetensors"))
        self.launch(rate, steps, kill, "--resume_from_checkpoint=auto", may_refuse=has_remains and not is_resumable)

    @rule(rate=RATES, steps=st.integers(3, 4), kill=KILLS)
    def go_back(self, rate, steps, kill):
        for oldest in [model for model in self.models() if model != self.job.folder][:1]:
            self.launch(rate, steps, kill, f"--resume_from_checkpoint={oldest}")

    @rule(rate=RATES, steps=st.integers(1, 3), kill=KILLS)
    def overwrite(self, rate, steps, kill):
        self.launch(rate, steps, kill, "--overwrite_output_dir")

    @rule(flag=st.sampled_from(["--resume_from_checkpoint=auto", "--overwrite_output_dir"]))
    def second_job(self, flag):
        def intrude(**others):
            before = contents(self.job.folder)
            assert run_until(self.job, [flag], None) == 2 and contents(self.job.folder) == before

        with pytest.MonkeyPatch.context() as patch:
            after_step(patch, 1, intrude)
            self.launch(0.01, 2, None, "--overwrite_output_dir")

    @rule(name=st.sampled_from(USERS_FILES))
    def add_a_file(self, name):
        (self.job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.job.folder / name).write_text(text := f"{name} {len(self.users_files)}")
        self.users_files[name] = text

    def models(self):
        """The folders that a loader would take for a model, and that claim to be whole."""
        whole = [file.parent for file in sorted(self.job.folder.glob("checkpoint-*/trainer_state.json"))]
        return whole + [self.job.folder] * (self.job.folder / "config.json").exists()

    @invariant()
    def every_model_is_what_the_folder_says(self):
        for model in self.models():
            name = "final_model.json" if model == self.job.folder else "checkpoint.json"
            saved = json.loads((model / name).read_text())
            step, rates = saved["step"], rates_in(saved, saved["step"])
            logged = [log["learning_rate"] for log in data.read_jsonl(self.job.folder / "metrics.jsonl")]
            assert rates == rates_in(self.job.read(), step) == tuple(logged[:step])
            noted = {"step": step, "weights": weights_digest(model)}
            assert noted.items() <= saved.items() and noted in data.read_jsonl(self.job.folder / "weights.jsonl")
            if (rates, saved["weights"]) not in self.checked:
                torch.testing.assert_close(load(model)[0].state_dict(), self.weights_after(rates), rtol=0, atol=0)
                self.checked.add((rates, saved["weights"]))

    @invariant()
    def no_file_of_the_users_is_gone(self):
        """One in a checkpoint may go along with it, to abandoned/ or to the draft that the next job publishes."""
        for name, text in self.users_files.items():
            places = [
                self.job.folder / name,
                *(self.job.folder.rglob(Path(name).name) if "checkpoint-2/" in name else ()),
            ]
            assert text in [file.read_text() for file in places if file.exists()]


@pytest.fixture
def one_thread():
    """A forked process hangs in the thread pool that it inherits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("command", "sequences"),
    [("sft", 5), pytest.param("sft", 40, marks=pytest.mark.slow), pytest.param("grpo", 20, marks=pytest.mark.slow)],
)
def test_any_sequence_of_jobs_and_kills(job, tmp_path, one_thread, command, sequences):
    job.command = command
    machine = functools.partial(Folder, job, plain_twin(job, tmp_path / "twin"))
    options = {"max_examples": sequences, "stateful_step_count": 6, "phases": [Phase.generate]}
    run_state_machine_as_test(machine, settings=settings(**options))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rule_name", ["resume", "go_back", "overwrite"])
def test_a_kill_at_each_write_in_turn(job, tmp_path, one_thread, rule_name):
    job.command = "sft"
    folder = Folder(job, plain_twin(job, tmp_path / "twin"))
    folder.first(0.01, None)
    for name in USERS_FILES:
        folder.add_a_file(name)
    shutil.copytree(job.folder, tmp_path / "start")
    for write in itertools.count(1):
        shutil.rmtree(job.folder)
        shutil.copytree(tmp_path / "start", job.folder)
        getattr(folder, rule_name)(0.03, 4, write)
        has_finished = (job.folder / "config.json").exists() and job.read("final_model.json")["step"] == 4
        for _ in range(2):
            folder.every_model_is_what_the_folder_says()
            folder.no_file_of_the_users_is_gone()
            folder.resume(0.03, 4, None)
        if has_finished:
            break
    assert write > 40

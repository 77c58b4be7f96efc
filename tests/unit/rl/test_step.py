"""The RL step under a plain loop, and the files that lie on its way."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from torch.nn.modules.module import register_module_forward_pre_hook

import open_r1
from open_r1 import grpo
from open_r1.cli import run_command
from open_r1.config.grpo import GRPOConfig
from open_r1.config.sampling import requested_sampling, with_end_tokens
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.rewards.tasks import TaskRewards
from open_r1.rl.context import BatchSizes
from open_r1.rl.functions import UserFunctions
from open_r1.rl.grading import Grading
from open_r1.rl.local_sampler import LocalSampler
from open_r1.rl.losses import LossSettings
from open_r1.rl.objective import Objective
from open_r1.rl.policy import Policy
from open_r1.rl.rollouts import RolloutSource
from open_r1.rl.step import Step
from open_r1.runs.describe import make_meter
from open_r1.runs.model_setup import make_trainable
from open_r1.runs.options import options_of
from open_r1.runs.setup import RunSetup
from open_r1.sharing.head import HeadSettings
from tests.support import data
from tests.support.checkpoints import load
from tests.support.step import step_context

PACKAGE = Path(open_r1.__file__).parent


def even_tokens(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def test_the_step_learns_with_no_trainer(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "__init__", None)
    args = GRPOConfig(tmp_path, use_cpu=True, bf16=False, num_generations=16, max_completion_length=2, beta=0.0)
    model, accelerator, metrics = load(checkpoint())[0].train(), Accelerator(cpu=True), defaultdict(list)
    run = RunSetup("grpo", model, None, args, options_of(args), {}, {})
    rows = DataOptions(str(data.write_r1v_file(tmp_path / "data", [[(56, 56)]]))).examples(Split(), False)
    run.check_rows(rows, None)
    make_trainable(model, run.setup, False, accelerator)

    settings = LossSettings(beta=0.0)
    context = step_context(BatchSizes.of(args), settings, [even_tokens], report=lambda k, v: metrics[k].append(v))
    meter = make_meter(run, model, context.report, ("loading", "sampling", "rewards", "reference"))
    policy = Policy(run, accelerator, lambda: (model, model), HeadSettings(), meter)
    sampling = with_end_tokens(requested_sampling(args, run.setup.encoder), run.setup.encoder, model.generation_config)
    sampler = LocalSampler(run, sampling, model)
    sampler.connect(context, policy, sampling)
    grading = Grading(context, TaskRewards([even_tokens]), run, meter)
    step = Step.grpo(RolloutSource(context, run, policy, sampler, grading, UserFunctions()), Objective(context))

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(20):
        step.learn(model, step.next_micro_batch(run.rows.training_ids([0], repeats=16)))
        context.micro_batches_done += 1
        optimizer.step()
        optimizer.zero_grad()
    assert metrics["reward"][0] < 0.7 and metrics["reward"][-1] > 0.9


def our_stack(frame):
    """The frames of our package, outermost first, as (file, function)."""
    frames = []
    while frame:
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(PACKAGE):
            frames.append((str(file.relative_to(PACKAGE)), frame.f_code.co_qualname))
        frame = frame.f_back
    return frames[::-1]


def test_the_docs_list_every_file_on_the_way_to_the_gradient(checkpoint, tmp_path):
    stages = {
        "RolloutSampler.sample",
        "Grading.call_functions",
        "grpo",
        "RolloutBuffer.fill",
        "Policy.reference_log_probs",
        "token_scores",
        "clipped",
    }
    stacks = {}

    def on_call(frame, event, argument):
        is_a_stage = event == "call" and frame.f_code.co_qualname in stages
        if is_a_stage and ("rl/step.py", "Step.learn") in (stack := our_stack(frame)):
            stacks[frame.f_code.co_qualname] = stack
        elif is_a_stage:
            stacks.setdefault(frame.f_code.co_qualname, stack)

    def on_forward(module, inputs):
        if type(module).__name__.endswith("TextModel") and ("rl/step.py", "Step.learn") in our_stack(sys._getframe()):
            stacks["decoder"] = our_stack(sys._getframe())

    rows = data.write_r1v_file(tmp_path / "data", [[(56, 56)]])
    flags = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    with register_module_forward_pre_hook(on_forward):
        sys.setprofile(on_call)
        try:
            assert (
                run_command(grpo.main, [*flags, "--max_steps=1", "--num_generations=2", "--max_completion_length=2"])
                == 0
            )
        finally:
            sys.setprofile(None)

    section = (data.ROOT / "docs/architecture.md").read_text().partition("## From `grpo.py`")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| \d+ \| `(.+?)`", section, re.M)
    assert stacks.keys() == stages | {"decoder"}
    assert {file for stack in stacks.values() for file, _ in stack} == set(listed) and len(listed) <= 18
    assert len(stacks["decoder"][stacks["decoder"].index(("rl/step.py", "Step.learn")) :]) <= 7

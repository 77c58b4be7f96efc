"""`open-r1 plan`: estimate whether a training command fits the GPUs."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass

from open_r1.cli.check import TrainerFlags, trainer_of
from open_r1.config.arguments import parse_training_flags, training_parser
from open_r1.modeling.loading import load_bare_config
from open_r1.plan.anatomy import Anatomy
from open_r1.plan.estimate import PARTS, Estimate, estimate, fits, starves_vllm, vllm_bytes
from open_r1.plan.job import PlannedRun
from open_r1.plan.prompts import lengths_of
from open_r1.plan.remedies import Remedy, applied, options_that_fit
from open_r1.plan.settings import GB, GIB, check_counts, job_of
from open_r1.utils.flags import flag
from open_r1.utils.parser import peek

_MAIN_FLAGS = (
    "model_name_or_path num_gpus gpu_memory dataset_name prompt_tokens max_pixels max_completion_length deepspeed "
    "use_peft per_device_train_batch_size trainer json"
)


@dataclass
class PlanFlags(TrainerFlags):
    num_gpus: int | None = flag(
        None, "Over all nodes. Default: this machine's GPUs, or its CPU.", aliases=["--nproc_per_node"]
    )
    gpu_memory: float | None = flag(
        None, "Of one, as sold: 24, 40, 80. Default: this one's, or 80.", aliases=["--gpu_memory_gb"]
    )
    prompt_tokens: int | None = flag(None, "The longest prompt, with its images. Default: measured on --dataset_name.")


def main(argv: Sequence[str]) -> str:
    flags = _parse(argv)
    config = load_bare_config(
        flags.model_name_or_path, revision=flags.model_revision, trust_remote_code=flags.trust_remote_code
    )
    model = Anatomy.of(config, flags.lora_target_modules, flags.lora_modules_to_save or ())
    lengths = lengths_of(flags, config, model.tower, flags.trainer)
    job = job_of(flags, config, model, lengths)
    expected = estimate(job)
    does_fit = fits(job)
    options = [] if does_fit else options_that_fit(job)
    if flags.json:
        content = {
            "fits": does_fit,
            "peak_gb": expected.peak / GB,
            "device_gb": job.device_bytes / GB,
            "offloaded_gb": expected.offloaded / GB,
            "vllm_needs_gb": vllm_bytes(job, sequences=1) / GB if job.vllm_share else None,
            "prompt_tokens": job.prompt_tokens,
            "phases": {
                name: {part: size / GB for part, size in phase.items()} for name, phase in expected.phases.items()
            },
            "changes": [
                {"flags": _flags(option), "peak_gb": estimate(applied(job, option)).peak / GB} for option in options
            ],
        }
        return json.dumps(content)
    heading = [
        f"{flags.trainer} on {flags.model_name_or_path}: {job.trained / 1e6:,.0f}M of {model.parameters / 1e6:,.0f}M "
        "parameters train.",
        f"Prompts of {job.prompt_tokens:,} tokens ({lengths.origin}), each with {job.group_size} × "
        f"{job.completion_tokens:,} more.",
    ]
    return "\n".join([*heading, "", *_table(expected), "", *_verdict(job, expected, options)])


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    trainer = trainer_of(peek(TrainerFlags, argv, "open-r1 plan"))
    about = "Estimate the memory on each device for a training command's flags. Loads no weights."
    parser = training_parser(trainer, "open-r1 plan", about, _MAIN_FLAGS, PlanFlags)
    parser.set_defaults(trainer=trainer)
    flags = parse_training_flags(parser, argv, trainer)
    check_counts(flags)
    return flags


def _table(expected: Estimate) -> list[str]:
    by_part = {part: [phase[part] for phase in expected.phases.values()] for part in PARTS}
    by_part = {part: sizes for part, sizes in by_part.items() if part not in ("teacher", "vLLM") or any(sizes)}
    by_part["total"] = [sum(phase.values()) for phase in expected.phases.values()]
    lines = [f"{'GB on a device':16}" + "".join(f"{name:>11}" for name in expected.phases)]
    return lines + [f"{part:16}" + "".join(f"{size / GB:11.2f}" for size in sizes) for part, sizes in by_part.items()]


def _verdict(job: PlannedRun, expected: Estimate, options: Sequence[Sequence[Remedy]]) -> list[str]:
    does_fit, size = fits(job), f"{job.device_bytes / GB:.1f} GB"
    where = f"{size} of CPU memory" if job.on_cpu else f"{job.devices} × {job.device_bytes / GIB:.0f} GiB ({size})"
    lines = [f"It {'fits' if does_fit else 'does not fit'} in {where}: the peak is {expected.peak / GB:.1f} GB."]
    if starves_vllm(job):
        has, needs = job.vllm_share * job.device_bytes / GB, vllm_bytes(job, sequences=1) / GB
        lines.append(f"vLLM's share is {has:.1f} GB, and its weights, one sequence and its workspace need {needs:.1f}.")
    if expected.offloaded:
        lines.append(f"Each process also keeps {expected.offloaded / GB:.1f} GB in CPU memory.")
    if not does_fit:
        lines.append("These would fit, the cheapest first:" if options else "No change of flags makes it fit.")
    for option in options:
        costs = "; ".join(dict.fromkeys(remedy.cost for remedy in option))
        lines.append(f"  {estimate(applied(job, option)).peak / GB:5.1f} GB  {_flags(option)}  ({costs})")
    if not job.on_cpu:
        lines.append("GPU figures are estimates: the method has been checked against measured peaks on a CPU alone.")
    return lines


def _flags(option: Sequence[Remedy]) -> str:
    return " ".join(remedy.flags for remedy in option)

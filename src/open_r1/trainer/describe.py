"""Gathering a run's opening summary from its trainer."""

from dataclasses import asdict

import torch
import trl

from open_r1.modeling.parameters import count_parameters
from open_r1.modeling.screening import ScreenedRows
from open_r1.rollout.sampler import Sampler
from open_r1.runs.summary import RunSummary
from open_r1.sharing.attention import flash_segments


def describe_run(trainer: trl.GRPOTrainer, rows: ScreenedRows, sampler: Sampler) -> RunSummary:
    args, config = trainer.args, trainer.model.config
    trainable, total = count_parameters(trainer.model)
    completions_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    if sampler.path is None:
        attention = f"unshared: each completion computes its own prompt, on {config._attn_implementation}"
    else:
        kernel = "flash-attn" if sampler.path.kernel is flash_segments else "SDPA"
        attention = f"shared prompt: packed rows on {kernel}"
    sampling = asdict(sampler.settings)
    return RunSummary(
        model=config.name_or_path,
        model_type=config.model_type,
        trainable_parameters=trainable,
        parameters=total,
        rows=len(rows.usable),
        skipped_rows=len(rows.problems),
        rows_left_over_per_epoch=len(rows.usable) % (args.generation_batch_size // args.num_generations),
        prompts_per_step=completions_per_step / args.num_generations,
        completions_per_step=completions_per_step,
        device=torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type,
        processes=args.world_size,
        engine=_engine(trainer),
        precision=_precision(trainer),
        attention=attention,
        sampling=sampling.pop("generate_options") | sampling,
    )


def _engine(trainer: trl.GRPOTrainer) -> str:
    if trainer.is_deepspeed_enabled:
        return f"DeepSpeed ZeRO-{trainer.accelerator.state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return "FSDP"
    return "DDP" if trainer.args.world_size > 1 else "one process"


def _precision(trainer: trl.GRPOTrainer) -> str:
    if trainer.args.bf16 or trainer.args.fp16:
        return f"{'bf16' if trainer.args.bf16 else 'fp16'} with fp32 master weights"
    return str(trainer.model.dtype).removeprefix("torch.")

"""What a run records about itself: its opening summary, its prompt's settings, and its meter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments

from open_r1.data.chats import Template
from open_r1.data.tasks import NO_TASK
from open_r1.modeling.adapters import quantization_record
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.modeling.families import unlisted_part
from open_r1.modeling.parameters import count_parameters
from open_r1.rewards.lookup import BUILT_IN, own_metric
from open_r1.runs.flops import FlopCounter, peak_tflops
from open_r1.runs.meter import StepMeter
from open_r1.runs.model_setup import half_dtype
from open_r1.runs.options import kl_weight
from open_r1.runs.setup import RunSetup
from open_r1.runs.summary import Batching, RunSummary
from open_r1.sharing.attention import flash_segments
from open_r1.sharing.config import SharingConfig
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.layers.stack import LayerStack
from open_r1.sharing.varlen import KernelCase, varlen_segments, varlen_works


def prompt_settings(run: RunSetup, max_new_tokens: int | None) -> PromptSettings:
    """How the saved model is to be asked."""
    rows, options = run.rows.checked[0], run.options
    template = rows.examples.template or Template()
    rewards = rows.checker.rewards.of(NO_TASK) if rows.checker.rewards else []
    return PromptSettings(
        template.question,
        template.system_prompt,
        run.args.chat_template_kwargs,
        max_new_tokens,
        options.min_pixels,
        options.max_pixels,
        **asdict(run.setup.encoder.video),
        **asdict(run.setup.encoder.habits),
        tasks={name: task.record() for name, task in rows.tasks.items() if task.record()} or None,
        quantization=quantization_record(run.quantization or getattr(run.setup.config, "quantization_config", None)),
        metric=own_metric([name for reward in rewards for name, known in BUILT_IN.items() if reward is known]),
        **(run.interaction.record() if run.interaction else {}),
    )


def make_meter(
    run: RunSetup, model: PreTrainedModel, report: Callable[[str, float], None], phases: Sequence[str]
) -> StepMeter:
    args, options = run.args, run.options
    flop_counter = FlopCounter(model) if unlisted_part(run.setup.config) is None else None
    is_half = args.bf16 or args.fp16 or options.pure_bf16  # the known peaks are for 16 bits
    peak = options.peak_tflops or (peak_tflops(args.device) if is_half else None)
    runner = run.interaction.runner if run.interaction and "sampling" in phases else None
    waited = None if runner is None else lambda: runner.seconds_waited
    return StepMeter(args.device, run.processes, report, flop_counter, peak, phases, waited)


def describe_run(
    run: RunSetup, model: PreTrainedModel, batching: Batching, sampling: Mapping[str, Any] | None = None
) -> RunSummary:
    args, config, rows, sharing = run.args, model.config, run.rows.checked[0], run.setup.sharing
    trainable, total = count_parameters(model)
    if sharing is None:
        attention = f"unshared: each completion computes its own prompt, on {config._attn_implementation}"
    else:
        attention = f"shared prompt: packed sequences on {_kernel(args, model, sharing)}"
        if (size := run.options.ulysses_size) > 1:
            attention += f", each split over {size} processes"
    return RunSummary(
        trainer=run.command,
        model=config.name_or_path,
        model_type=config.model_type,
        trainable_parameters=trainable,
        parameters=total,
        rows=len(rows.usable),
        skipped_rows=len(rows.problems),
        **batching._asdict(),
        device=torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type,
        processes=args.world_size,
        engine=run.backend.name,
        reference=_reference(run),
        precision=_precision(run, model),
        attention=attention,
        sampling=sampling,
        columns=rows.columns,
    )


def _kernel(args: TrainingArguments, model: PreTrainedModel, sharing: SharingConfig) -> str:
    """Name the attention that passes will run on. Asking makes the kernel's start-up check run now."""
    if sharing.kernel is flash_segments:
        return "flash-attn"
    config = model.config
    dtype = half_dtype(args) or model.dtype
    device, text = torch.device(args.device.type, args.device.index or 0), config.get_text_config()
    kinds = [kind for kind in LayerStack.of(config).by_kind() if isinstance(kind, Attention)]
    cases = [
        KernelCase(device, dtype, one.head_size, one.heads // one.key_heads, True, bool(one.window)) for one in kinds
    ]
    dropout = getattr(text, "attention_dropout", 0)
    if sharing.kernel is not varlen_segments or dropout or not any(map(varlen_works, cases)):
        return "SDPA"
    name = "torch's variable-length flash attention"
    if on_sdpa := [case.head_size for case in cases if not varlen_works(case)]:
        name += f", heads of {on_sdpa[0]} on SDPA"
    if sharing.family.has_grid_tower:
        vision = config.vision_config
        width = getattr(vision, "embed_dim", vision.hidden_size)  # Qwen2-VL's `hidden_size` is its output's
        tower = KernelCase(device, dtype, width // vision.num_heads, is_causal=False)
        if vision._attn_implementation != "sdpa" or not varlen_works(tower):
            name += f", the vision tower on {vision._attn_implementation}"
    return name


def _reference(run: RunSetup) -> str:
    if kl_weight(run.args) == 0:
        return "none"
    if run.peft_config is not None:
        return "the policy with its adapter switched off"
    if run.backend.shards_weights:
        return "a second model, sharded"
    return "a second model" + (", on the CPU between uses" if run.options.offload_ref_model else "")


def _precision(run: RunSetup, model: PreTrainedModel) -> str:
    bits = next((f", {n}-bit base weights" for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)), "")
    if run.options.pure_bf16:
        return "pure bf16 with compensated updates"
    if run.args.bf16 or run.args.fp16:
        return f"{'bf16' if run.args.bf16 else 'fp16'} with fp32 master weights{bits}"
    return str(model.dtype).removeprefix("torch.") + bits

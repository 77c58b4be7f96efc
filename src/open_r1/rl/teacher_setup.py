"""Checking a teacher, before any weights load."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from open_r1.data.hints import Hint
from open_r1.data.images import image_size
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import attention_for, load_config, load_processor
from open_r1.modeling.scalar import refuse_reward_model
from open_r1.modeling.shapes import patch_layout
from open_r1.patches import import_model_code
from open_r1.runs.model_setup import (
    ModelSetup,
    dtype_named,
    for_mixed_rows,
    half_dtype,
    hub_options_in,
    teacher_hub_options,
)
from open_r1.runs.options import CommonOptions
from open_r1.runs.setup import RunSetup
from open_r1.sharing.config import sharing_config
from open_r1.utils.errors import UsageError


def set_up_teacher(run: RunSetup) -> ModelSetup:
    """Load the teacher's config and processor, and refuse a teacher that could not score the student's completions."""
    args, name, rows = run.args, run.args.teacher_model_name_or_path, run.rows.checked[0]
    if args.teacher_hint:
        Hint(args.teacher_hint).check(rows.examples[row] for row in rows.usable)
    with naming_the_teachers_flags():
        setup = _second_model(name, run) if name else _student_itself(run)
    _check_context(setup.encoder, run)
    if run.setup.sharing is not None and run.setup.sharing.dummy_prompt is not None:
        setup = for_mixed_rows(
            replace(setup, sharing=setup.sharing and replace(setup.sharing, dummy_prompt=None)), args
        )
    return setup


def is_a_second_model(run: RunSetup) -> bool:
    """Otherwise the teacher is the student: as it is at each step, or with its adapter switched off."""
    return bool(run.args.teacher_model_name_or_path) or not (run.identity.teacher_follows or run.peft_config)


def _student_itself(run: RunSetup) -> ModelSetup:
    args, student = run.args, run.setup
    processor = copy.deepcopy(student.encoder.processor)  # the student's is in use on the loading thread
    if args.teacher_min_pixels is not None or args.teacher_max_pixels is not None:  # that one has its limits
        options = hub_options_in(student.init_kwargs) | {"trust_remote_code": args.trust_remote_code}
        processor = load_processor(student.config.name_or_path, student.config, **options)
    setup = replace(student, encoder=_encoder(processor, student.config, run))
    if not is_a_second_model(run):
        if not args.offload_teacher:
            raise UsageError("--offload_teacher false has no effect: this teacher needs no second model.")
        return setup
    if not run.identity.origin.weights:
        raise UsageError("The teacher is loaded from the student's files, and it has none. Save the model first.")
    dtype = _dtype(None, run)
    init_kwargs = student.init_kwargs | {"dtype": "auto" if run.backend.fsdp else dtype or "auto"}
    return replace(setup, init_kwargs=init_kwargs, dtype=dtype)


def _second_model(name: str, run: RunSetup) -> ModelSetup:
    args, student, given = run.args, run.setup, run.args.teacher_model_init_kwargs or {}
    hub_options = teacher_hub_options(args)
    hub_options["trust_remote_code"] = given.get("trust_remote_code", args.trust_remote_code)
    config = load_config(name, **hub_options)
    refuse_reward_model(name)
    encoder = _encoder(load_processor(name, config, **hub_options), config, run)
    _check_vocabulary(name, encoder.tokenizer.get_vocab(), student.encoder.tokenizer.get_vocab())
    _check_media(name, encoder, config, run)
    import_model_code(config)

    dtype = _dtype(given.get("dtype"), run)
    attention = attention_for(config, given.get("attn_implementation", student.attention))
    init_kwargs = {"use_kernels": student.uses_hub_kernels} | given | hub_options
    init_kwargs["dtype"] = "auto" if run.backend.fsdp else dtype or "auto"
    sharing = student.sharing and sharing_config(config, attention, run.options.sharing_verified)
    return ModelSetup(config, encoder, sharing, attention, init_kwargs, dtype)


def _dtype(given: Any, run: RunSetup) -> torch.dtype | None:
    """Choose the teacher's dtype. It never trains, so it needs no fp32 master weights."""
    half = half_dtype(run.args)
    dtype = dtype_named(given or half or run.setup.dtype)
    if run.backend.zero_stage and half and dtype not in (half, None):
        raise UsageError(
            f"--teacher_model_init_kwargs asks for {given}, and with DeepSpeed the teacher is held in {half}, as the "
            "student is. Leave its dtype out, or use DDP or FSDP2."
        )
    return dtype


def _encoder(processor: Any, config: PreTrainedConfig, run: RunSetup) -> PromptEncoder:
    args, student = run.args, run.setup.encoder
    if hasattr(processor, "tokenizer") == student.takes_images:
        # The completions continue the student's prompt. The teacher's template might open a <think> that they lack.
        processor.chat_template = student.processor.chat_template
    min_pixels, max_pixels = teacher_pixel_limits(args, run.options)
    return PromptEncoder(processor, config, min_pixels, max_pixels, args.chat_template_kwargs, student.video)


def _check_vocabulary(name: str, teachers: dict[str, int], students: dict[str, int]) -> None:
    if teachers != students:
        token = min({token for token, _ in teachers.items() ^ students.items()})
        raise UsageError(
            f"--teacher_model_name_or_path {name} has another vocabulary than the student: {len(teachers):,} tokens "
            f"against {len(students):,}, and {token!r} is {teachers.get(token, 'missing')} in the teacher's and "
            f"{students.get(token, 'missing')} in the student's. Choose a teacher with the same tokenizer, or train on "
            "its answers with open-r1 sft."
        )


def _check_media(name: str, encoder: PromptEncoder, config: PreTrainedConfig, run: RunSetup) -> None:
    images, videos = (max(getattr(rows, kind) for rows in run.rows.checked) for kind in ("most_images", "most_videos"))
    try:
        encoder.check([], [(1, 1)] * images, [None] * videos)
    except UsageError as error:
        raise UsageError(f"--teacher_model_name_or_path {name} cannot read a row of the data: {error}.") from error
    if run.interaction and run.interaction.max_images and patch_layout(config) != patch_layout(run.setup.config):
        raise UsageError(
            f"--teacher_model_name_or_path {name} must have the student's family and patch size, since it is given "
            "the tools' images as the student saw them."
        )


def _check_context(encoder: PromptEncoder, run: RunSetup) -> None:
    """Refuse a row that is too long as the teacher sees it. Rows were checked only for the student."""
    args, rows, context = run.args, run.rows.checked[0], encoder.context_length
    sees_more = args.teacher_hint or args.teacher_min_pixels or args.teacher_max_pixels
    if context is None or not (sees_more or context < (run.setup.encoder.context_length or math.inf)):
        return
    too_long = []
    for example in map(rows.examples.__getitem__, run.processes.share(rows.usable)):
        prompt = Hint(args.teacher_hint).prompt(example) if args.teacher_hint else example.prompt
        media = list(map(image_size, example.images)), list(map(encoder.video.shape, example.videos))
        if not encoder.surely_fits(prompt, *media) and (length := encoder.length(prompt, *media)) >= context:
            too_long.append(f"{example.place} has {length:,} tokens")
    if too_long := [row for share in run.processes.gather(too_long) for row in share]:
        raise UsageError(
            f"{len(too_long)} rows do not fit the teacher's context of {context:,} tokens: {too_long[0]} as it sees "
            "them. Lower --teacher_max_pixels or --max_prompt_length, or shorten --teacher_hint."
        )


@contextmanager
def naming_the_teachers_flags() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        message = str(error).replace(", or use --resume_from_checkpoint", "")
        raise UsageError(re.sub("--(model_name_or_path|m(ax|in)_pixels)", r"--teacher_\1", message)) from error


def teacher_pixel_limits(flags: Any, student: CommonOptions) -> tuple[int | None, int | None]:
    return (
        student.min_pixels if flags.teacher_min_pixels is None else flags.teacher_min_pixels,
        student.max_pixels if flags.teacher_max_pixels is None else flags.teacher_max_pixels,
    )

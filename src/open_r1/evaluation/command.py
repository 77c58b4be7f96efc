"""`open-r1 eval`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from transformers.hf_argparser import string_to_bool

from open_r1.data.chats import PRESETS, Template
from open_r1.data.examples import Examples
from open_r1.data.sources import open_sources
from open_r1.errors import UsageError
from open_r1.evaluation.predictions import predict, tally
from open_r1.flags import Parser
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.loading import load_config, load_model, load_processor, usable_attention
from open_r1.modeling.screening import screen
from open_r1.rollout.sampler import Sampler
from open_r1.rollout.settings import SamplingSettings
from open_r1.runs.folder import FORMAT_VERSION, make_output_dir, package_versions, write_json, write_records
from open_r1.sharing.path import prepare_model, shared_path


def main(argv: Sequence[str]) -> str:
    flags = _parse(argv)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    flags.dtype = flags.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    attention = usable_attention(flags.attn_implementation, device, half_precision=flags.dtype != "float32")

    splits = [flags.dataset_split] if flags.dataset_split else ["test", "train"]
    sources = open_sources(flags.dataset_name, splits, flags.dataset_config, flags.image_folder)
    examples = Examples(sources, Template(flags.question_template, flags.system_prompt), needs_solution=True)
    config = load_config(flags.model_name_or_path)
    encoder = PromptEncoder(
        load_processor(flags.model_name_or_path, config), config, flags.min_pixels, flags.max_pixels
    )
    rows = screen(examples, encoder)
    make_output_dir(flags.output_dir)

    path = shared_path(config, attention) if flags.share_prompt else None
    model = load_model(flags.model_name_or_path, config, dtype=flags.dtype, attn_implementation=attention).to(device)
    prepare_model(model, path)
    end_tokens = encoder.end_token_ids(model.generation_config)
    greedy = SamplingSettings(flags.max_completion_length, end_tokens, encoder.placeholder_ids, do_sample=False)
    predictions = list(predict(model, encoder, Sampler(greedy, path), rows, flags.batch_size))

    results = tally(predictions)
    write_records(Path(flags.output_dir, "predictions.jsonl"), map(asdict, predictions))
    settings = vars(flags) | {"sources": [source.name for source in sources], "versions": package_versions()}
    write_json(Path(flags.output_dir, "results.json"), {"format_version": FORMAT_VERSION, **results, **settings})
    return (
        f"accuracy {results['accuracy']:.1%} ({results['correct']} of {results['total']}); "
        f"{results['unanswered']} without an answer, {results['cut_off']} cut off; "
        f"the best constant answer scores {results['best_constant_accuracy']:.1%}"
    )


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="open-r1 eval", description="Score a checkpoint's greedy answers.")
    add = parser.add_argument
    add("--model_name_or_path", required=True, help="a model's folder or Hub name")
    add("--dataset_name", required=True, help="a Hub name, a file, a folder or a data_config YAML")
    add("--output_dir", required=True, help="where results.json and predictions.jsonl go")
    add("--question_template", default="think", help=f"{', '.join(PRESETS)}, or text that contains {{question}}")
    add("--system_prompt")
    add("--batch_size", type=int, default=8)
    add("--max_completion_length", type=int, default=512)
    add("--dtype", choices=["float32", "bfloat16", "float16", "auto"], help="default: float32 on a CPU, else bfloat16")
    add("--max_pixels", type=int, help="default: the checkpoint's own, which training saves")
    add("--min_pixels", type=int)
    add("--dataset_split", help="default: test, or train where there is no test")
    add("--dataset_config")
    add("--image_folder", help="where relative image paths start; default: beside the data file")
    add("--attn_implementation")
    add("--share_prompt", type=string_to_bool, nargs="?", const=True, default=True, help="false uses `generate`")
    flags = parser.parse_flags(argv)
    for name in ("batch_size", "max_completion_length"):
        if getattr(flags, name) < 1:
            raise UsageError(f"--{name} must be at least 1, not {getattr(flags, name)}.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("open-r1 eval runs in one process. Start it without torchrun.")
    return flags

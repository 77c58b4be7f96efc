"""A training command's flags: TRL's three dataclasses, with our additions."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import trl
from transformers.hf_argparser import HfArgumentParser, string_to_bool

from open_r1.data.chats import PRESETS, Template
from open_r1.data.examples import Examples
from open_r1.data.sources import open_sources
from open_r1.errors import UsageError, first_line
from open_r1.flags import Parser
from open_r1.modeling.parameters import DEFAULT_LORA_TARGETS
from open_r1.trainer.config import flag

_NEEDED = ("model_name_or_path", "dataset_name")
_UNSUPPORTED = {
    "dataset_streaming": "every row is checked before training starts",
    "ignore_bias_buffers": "no supported model has such buffers",
    "load_in_4bit": "quantized weights are not supported",
    "load_in_8bit": "quantized weights are not supported",
}


@dataclass
class ScriptArguments(trl.ScriptArguments):
    dataset_name: str | None = flag(None, "A Hub name, a JSONL, JSON or parquet file, a folder or a data_config YAML.")
    eval_dataset_name: str | None = flag(None, "Rows to evaluate on. Default: --dataset_test_split of --dataset_name.")
    image_folder: str | None = flag(None, "Where relative image paths start. Default: beside the data file.")
    question_template: str = flag("think", f"A preset ({', '.join(PRESETS)}), or text that contains {{question}}.")
    system_prompt: str | None = flag(None, "A system message for every prompt. Default: none is added.")
    reward_funcs: list[str] = field(
        default_factory=lambda: ["accuracy", "format"],
        metadata={"help": "accuracy, format, path/to/file.py:function or package.module:function."},
    )
    overwrite_output_dir: bool = flag(False, "Replace the run in --output_dir, its checkpoints included.")

    def open_data(self, needs_solution: bool, with_eval: bool) -> tuple[Examples, Examples | None]:
        template = Template(self.question_template, self.system_prompt)

        def examples(name: Any, *splits: str) -> Examples:
            config = self.dataset_config if name == self.dataset_name else None
            return Examples(open_sources(name, splits, config, self.image_folder), template, needs_solution)

        train = examples(self.dataset_name, self.dataset_train_split)
        if self.eval_dataset_name is not None and not with_eval:
            raise UsageError("--eval_dataset_name would not be used. Add --eval_strategy steps, or --do_eval.")
        if self.eval_dataset_name is not None:
            return train, examples(self.eval_dataset_name, self.dataset_test_split, "train")
        try:
            return train, examples(self.dataset_name, self.dataset_test_split) if with_eval else None
        except UsageError as error:
            raise UsageError(f"{error} To evaluate, set --dataset_test_split or --eval_dataset_name.") from error


@dataclass
class ModelArguments(trl.ModelConfig):
    def peft_config(self) -> Any:
        config = trl.get_peft_config(self)
        if config is not None and config.target_modules is None and config.target_parameters is None:
            config.target_modules = DEFAULT_LORA_TARGETS
        return config

    def init_kwargs(self) -> dict[str, Any]:
        named = {"revision": self.model_revision, "dtype": self.dtype, "attn_implementation": self.attn_implementation}
        return {name: value for name, value in named.items() if value is not None}


@dataclass(frozen=True)
class Arguments:
    script: ScriptArguments
    model: ModelArguments
    training: Any
    settings: dict[str, Any]  # the script's and the model's, for run.json


class _Parser(Parser, HfArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        # A switch whose default is None, as TRL makes `--bf16`, would otherwise demand a value.
        if options.get("type") is string_to_bool:
            options |= {"nargs": "?", "const": True}
        return super().add_argument(*names, **options)


def parse_arguments(argv: Sequence[str], config_class: Any, prog: str) -> Arguments:
    parser = _Parser(dataclass_types=[ScriptArguments, ModelArguments, config_class], prog=prog, usage=f"{prog} FLAGS")
    flags = parser.parse_flags_and_config(argv)
    for name in _NEEDED:
        if not getattr(flags, name):
            raise UsageError(f"--{name} is required. See {prog} --help.")
    for name, reason in _UNSUPPORTED.items():
        if getattr(flags, name):
            raise UsageError(f"--{name} cannot be honoured: {reason}. Leave it out.")
    for option in fields(ModelArguments):
        is_lora_flag = option.name.startswith("lora_") or option.name in ("use_rslora", "use_dora")
        if is_lora_flag and not flags.use_peft and getattr(flags, option.name) != option.default:
            raise UsageError(f"--{option.name} has no effect without --use_peft, and every weight would be trained.")
    for name in config_class._VALID_DICT_FIELDS:
        _check_json(name, getattr(flags, name, None))
    script, model, training = (_build(kind, flags) for kind in (ScriptArguments, ModelArguments, config_class))
    training.model_init_kwargs = model.init_kwargs() | (training.model_init_kwargs or {})
    # Permission to overwrite is for one command. It must not come back through --config run.json.
    return Arguments(script, model, training, asdict(script) | asdict(model) | {"overwrite_output_dir": False})


def _check_json(name: str, value: Any) -> None:
    if isinstance(value, str) and (value.startswith("{") or name.endswith("_kwargs")):
        try:
            is_object = isinstance(json.loads(value), dict)
        except json.JSONDecodeError:
            is_object = False
        if not is_object:
            raise UsageError(f"""--{name} takes a JSON object, such as '{{"name": 1}}', not {value}.""")


def _build(kind: type, flags: argparse.Namespace) -> Any:
    try:
        return kind(**{f.name: getattr(flags, f.name) for f in fields(kind) if f.init})
    except UsageError:
        raise
    except ValueError as error:  # TRL's and transformers' own checks, which name the field
        raise UsageError(first_line(error)) from error

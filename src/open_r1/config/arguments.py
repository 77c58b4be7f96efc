"""A training command's flags: TRL's three dataclasses, with our additions."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import trl

from open_r1.config.checks import require
from open_r1.config.distill import DistillConfig
from open_r1.config.grpo import GRPOConfig
from open_r1.config.peer_flags import GroundingFlags, NeedlessFlags, count_prompts, translate_peer_flags
from open_r1.config.ppo import PPOConfig
from open_r1.config.supervised import DPOConfig, RewardConfig, SFTConfig
from open_r1.data.examples import Examples
from open_r1.data.options import SplitOptions
from open_r1.data.replies import REPLIES_OF, Replies
from open_r1.data.splits import NoSuchSplit, Split
from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS, quantization
from open_r1.rewards.lookup import KNOWN_REWARDS
from open_r1.tools.options import default_to_levels
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.flags import build, flag, json_object
from open_r1.utils.parser import ConfigFlags, Parser

logger = logging.getLogger(__name__)

CONFIG_CLASSES: dict[str, Any] = {
    "grpo": GRPOConfig,
    "ppo": PPOConfig,
    "distill": DistillConfig,
    "sft": SFTConfig,
    "dpo": DPOConfig,
    "reward-model": RewardConfig,
}
_MAIN_FLAGS = (
    "model_name_or_path dataset_name output_dir {} per_device_train_batch_size learning_rate max_pixels deepspeed "
    "use_peft config"
)
_IN_SHORT = {  # in place of TRL's and transformers' help
    "model_name_or_path": "A model's folder, or its Hub name.",
    "output_dir": "The run folder: records, checkpoints and the final model.",
    "deepspeed": "A config file, or a shipped one: zero2, zero3, zero3_offload, zero1_no_optimizer.",
    "fsdp_config": "A config file, or a shipped one: fsdp2_full_shard, fsdp2_hybrid_shard, fsdp2_offload.",
    "num_generations": "Completions of each prompt, which share it.",
    "use_peft": "Train a LoRA adapter.",
    "lora_dropout": "Default: 0 in the trainers that sample, which it would put off-policy, and 0.05 in the others.",
    "max_completion_length": "The most tokens in a completion. With an environment, the default is for each turn.",
}
_UNSUPPORTED = {
    "dataset_streaming": "every row is checked before training starts",
    "ignore_bias_buffers": "no supported model has such buffers",
}


@dataclass
class ScriptArguments(SplitOptions, trl.ScriptArguments):
    overwrite_output_dir: bool = flag(False, "Replace the run in --output_dir, its checkpoints included.")

    def open_data(
        self,
        needs_solution: bool,
        with_eval: bool,
        replies: Replies | None,
        may_lack_split: bool = False,
        needs_question: bool = True,
    ) -> tuple[Examples, Examples | None]:
        if self.eval_dataset_name is not None and not with_eval:
            raise UsageError("--eval_dataset_name would not be used. Add --eval_strategy steps, or --do_eval.")
        train = self.examples(Split(self.dataset_train_split), needs_solution, replies, needs_question)
        if not with_eval:
            return train, None
        try:
            return train, self.held_out_examples(needs_solution, replies, needs_question)
        except NoSuchSplit as error:
            if self.eval_dataset_name is not None:
                raise
            if may_lack_split and self.dataset_test_split in (None, "test"):  # configs spell out TRL's default
                logger.warning(f"--do_eval has nothing to evaluate: {error}")
                return train, None
            raise UsageError(f"{error} To evaluate, set --dataset_test_split or --eval_dataset_name.") from error


@dataclass
class RewardArguments(ScriptArguments):
    reward_funcs: list[str] | None = flag(None, f"Default: those that fit the template. {KNOWN_REWARDS}")


@dataclass
class DistillArguments(RewardArguments):
    reward_funcs: list[str] = flag([], f"Default: none. {KNOWN_REWARDS}")


def _script_class(command: str) -> type[ScriptArguments]:
    if command == "distill":
        return DistillArguments
    return ScriptArguments if REPLIES_OF[command] else RewardArguments


@dataclass
class ModelArguments(trl.ModelConfig):
    def peft_config(self) -> Any:
        config = trl.get_peft_config(self)
        if config is not None and config.target_modules is None and config.target_parameters is None:
            config.target_modules = DEFAULT_LORA_TARGETS
        return config

    def quantization_config(self, bf16: bool, uses_vllm: bool) -> Any:
        if not (self.load_in_4bit or self.load_in_8bit):
            return None
        name = "--load_in_4bit" if self.load_in_4bit else "--load_in_8bit"
        if self.load_in_4bit and self.load_in_8bit:
            raise UsageError("--load_in_4bit and --load_in_8bit exclude each other.")
        if self.load_in_8bit and uses_vllm:
            raise UsageError("--use_vllm cannot take 8-bit weights. Use --load_in_4bit.")
        if not self.use_peft:
            raise UsageError(f"{name} needs --use_peft: quantized weights cannot be trained themselves.")
        require("bitsandbytes", name)
        return quantization(
            4 if self.load_in_4bit else 8,
            "bfloat16" if bf16 else "float32" if self.dtype in (None, "auto") else self.dtype,
            bnb_4bit_quant_type=self.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=self.use_bnb_nested_quant,
            bnb_4bit_quant_storage=self.bnb_4bit_quant_storage,
        )

    def init_kwargs(self) -> dict[str, Any]:
        named = {"revision": self.model_revision, "dtype": self.dtype, "attn_implementation": self.attn_implementation}
        return {name: value for name, value in named.items() if value is not None}


@dataclass(frozen=True)
class Arguments:
    script: ScriptArguments
    model: ModelArguments
    training: Any
    settings: dict[str, Any]  # the script's and the model's, for run.json

    @property
    def models_read(self) -> dict[str, Sequence[str]]:
        """By flag, the names that may be models' folders."""
        others = ("critic_model_name_or_path", "teacher_model_name_or_path")
        return {
            "--model_name_or_path": [self.model.model_name_or_path],
            **{f"--{name}": [model] for name in others if (model := getattr(self.training, name, None))},
            "--reward_funcs": getattr(self.script, "reward_funcs", None) or [],
        }


def training_parser(command: str, prog: str, about: str, main_flags: str, other_flags: type = ConfigFlags) -> Parser:
    """Build the parser of a training command's flags. `other_flags` is `ConfigFlags`, or a subclass with more."""
    samples = REPLIES_OF[command] is None
    kinds = [_script_class(command), ModelArguments, CONFIG_CLASSES[command], NeedlessFlags, other_flags]
    parser = Parser([*kinds, GroundingFlags] if samples else kinds, prog, about, main_flags)
    for action in parser._actions:
        action.help = _IN_SHORT.get(action.dest, action.help)
    if samples:  # sampling has no dropout, so a trainer with it would be off-policy
        parser.set_defaults(lora_dropout=0.0)
    return parser


def parse_arguments(
    argv: Sequence[str], command: str, about: str, own_flags: str, counts_completions: bool = False
) -> Arguments:
    """Parse a training command. Its help leads with `own_flags`, beside every trainer's main flags."""
    parser = training_parser(command, f"open-r1 {command}", about, _MAIN_FLAGS.format(own_flags))
    if counts_completions:
        parser.set_defaults(per_device_train_batch_size=8)
    flags = parse_training_flags(parser, argv, command)
    if counts_completions:
        count_prompts(flags)
    kinds = _script_class(command), ModelArguments, CONFIG_CLASSES[command]
    script, model, training = (_build(kind, flags) for kind in kinds)
    training.model_init_kwargs = model.init_kwargs() | (training.model_init_kwargs or {})
    # Permission to overwrite is for one command. It must not come back through --config run.json.
    return Arguments(script, model, training, asdict(script) | asdict(model) | {"overwrite_output_dir": False})


def parse_training_flags(parser: Parser, argv: Sequence[str], command: str) -> argparse.Namespace:
    """Parse with a `training_parser`, and refuse what is wrong whatever the machine."""
    flags = parser.parse_flags_and_config(argv)
    if not flags.model_name_or_path:
        raise UsageError(f"--model_name_or_path is required. See {parser.prog} --help.")
    translate_peer_flags(flags)
    if REPLIES_OF[command] is None:
        default_to_levels(flags)
    for name, reason in _UNSUPPORTED.items():
        if getattr(flags, name):
            raise UsageError(f"--{name} cannot be honoured: {reason}. Leave it out.")
    for option in fields(ModelArguments):
        is_lora_flag = option.name.startswith("lora_") or option.name in ("use_rslora", "use_dora")
        defaults = (option.default, 0) if option.name == "lora_dropout" else (option.default,)
        if is_lora_flag and not flags.use_peft and getattr(flags, option.name) not in defaults:
            raise UsageError(f"--{option.name} has no effect without --use_peft, and every weight would be trained.")
        if "bnb" in option.name and not flags.load_in_4bit and getattr(flags, option.name) != option.default:
            raise UsageError(f"--{option.name} has no effect without --load_in_4bit.")
    for name in CONFIG_CLASSES[command]._VALID_DICT_FIELDS:
        value = getattr(flags, name, None)
        if isinstance(value, str) and (value.startswith("{") or name.endswith("_kwargs")):  # others may name a file
            json_object(name, value)
    return flags


def _build(kind: type, flags: argparse.Namespace) -> Any:
    try:
        return build(kind, flags)
    except UsageError:
        raise
    except ValueError as error:  # TRL's and transformers' own checks, which name the field
        raise UsageError(first_line(error)) from error

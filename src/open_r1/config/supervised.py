"""The configs of the trainers whose replies come with the data: SFT, DPO and reward models."""

from dataclasses import dataclass
from typing import Any

import trl

from open_r1.config.grpo import older_names_allowed
from open_r1.runs.options import CommonOptions
from open_r1.utils.flags import flag


@dataclass
class ReplyOptions(CommonOptions):
    """Our options, in the trainers whose replies come with the data. Batch sizes count rows."""

    max_length: int | None = flag(None, "Skip and report rows with more tokens, reply included. Nothing is ever cut.")
    shuffle_dataset: bool = flag(True, "false takes the rows in the file's order.")
    chat_template_kwargs: dict[str, Any] | str | None = flag(None, "For the chat template, as a JSON object.")
    remove_unused_columns: bool = flag(False, "Columns are read by their names, so none is removed.")

    def __post_init__(self) -> None:
        self._resolve()
        with older_names_allowed():
            super().__post_init__()  # type: ignore[misc]


@dataclass
class SFTConfig(ReplyOptions, trl.SFTConfig):
    assistant_only_loss: bool = flag(False, "Train on every reply of a dialogue or a trace, and not only on its last.")
    tools: list[str] | None = flag(None, "Describe these in each prompt, as GRPO will. They are never called.")

    _VALID_DICT_FIELDS = [*trl.SFTConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]  # noqa: RUF012


@dataclass
class DPOConfig(ReplyOptions, trl.DPOConfig):
    offload_ref_model: bool = flag(False, "Keep an unsharded reference on the CPU, and copy it for each micro-batch.")

    _VALID_DICT_FIELDS = [*trl.DPOConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]  # noqa: RUF012


@dataclass
class RewardConfig(ReplyOptions, trl.RewardConfig):
    learning_rate: float = flag(1e-5, "The peak learning rate. With --use_peft, try 1e-4.")
    router_aux_loss_coef: float | None = flag(None, "The weight of a mixture of experts' loss. Default: the model's.")

    _VALID_DICT_FIELDS = [*trl.RewardConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]  # noqa: RUF012

"""`open-r1 merge`: fold a LoRA adapter into its base model, or write a whole model in 16 bits."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from open_r1.modeling.checkpoint import Checkpoint
from open_r1.modeling.encoding import PromptEncoder
from open_r1.modeling.scalar import has_scalar_head, is_reward_model, mark_as_reward_model
from open_r1.modeling.weight_files import weights_digest
from open_r1.runs import final_model
from open_r1.runs.card_edits import keep_card
from open_r1.runs.folder import RunFolder
from open_r1.runs.model_card import ModelCard
from open_r1.runs.provenance import training_of_model
from open_r1.runs.saved_model import AdapterFlags, find_checkpoint
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse


@dataclass(kw_only=True)
class MergeFlags(AdapterFlags):
    """Write a LoRA adapter and its base model as one plain model, or a whole model in 16 bits."""

    model_name_or_path: str = flag(REQUIRED, "A run's folder or a checkpoint.", aliases=["--adapter"])
    output_dir: str = flag(REQUIRED, "Where the model goes.")
    dtype: str = flag(
        "float32",
        "In 16 bits an adapter is rounded stochastically, which keeps a small one on average.",
        choices=["float32", "bfloat16", "float16"],
    )


def main(argv: Sequence[str]) -> str:
    flags = parse(MergeFlags, argv, "merge")
    checkpoint = find_checkpoint(flags.model_name_or_path, flags.base_model_name_or_path, flags.quantize_base)
    if checkpoint.base is None and flags.dtype == "float32":
        raise UsageError(
            f"--model_name_or_path {checkpoint.name} is a whole model, not a LoRA adapter. To write it in 16 bits, add "
            "--dtype bfloat16."
        )
    encoder, folder = checkpoint.encoder(), RunFolder(flags.output_dir)
    with folder.in_use("merge"):
        if folder.holds_a_run():
            raise UsageError(f"--output_dir {flags.output_dir} already holds a model or a run. Choose another folder.")
        draft = final_model.new_draft(folder.path)
        _write_merged(checkpoint, encoder, getattr(torch, flags.dtype), draft)
        _card_of_merged(checkpoint, encoder).write(draft, folder.path.resolve().name)
        folder.make_room_for(draft)
        keep_card(folder.path, draft)
        training = training_of_model(Path(checkpoint.name), weights := checkpoint.weights())
        about = {"weights": weights_digest(draft), "merged_from": weights}
        final_model.publish(draft, about | ({"training": asdict(training)} if training else {}))
    done = (
        f"Merged {checkpoint.name} into {checkpoint.base}"
        if checkpoint.base
        else f"Wrote {checkpoint.name} in {flags.dtype}"
    )
    return f"{done}. The model is in {flags.output_dir}"


def _card_of_merged(checkpoint: Checkpoint, encoder: PromptEncoder) -> ModelCard:
    """The adapter's card or, if it was saved without one, what its files say."""
    card = ModelCard.saved_in(Path(checkpoint.name)) or ModelCard(
        base_model=checkpoint.base or checkpoint.name,
        prompt=asdict(checkpoint.trained_with),
        takes_images=encoder.takes_images,
        end_tokens=encoder.end_token_ids(checkpoint.generation_config()),
        is_reward_model=is_reward_model(checkpoint.name),
    )
    return replace(card, base_model=checkpoint.base, adapter="merged") if checkpoint.base else card


def _write_merged(checkpoint: Checkpoint, encoder: PromptEncoder, dtype: torch.dtype, folder: Path) -> None:
    # A whole model goes to the nearest values, which are those that --bf16 computed with.
    model = checkpoint.merged(dtype) if checkpoint.base else checkpoint.load(dtype=dtype)
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        # --lora_modules_to_save may have trained a head that used to be tied, and loading must not tie it again.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.generation_config.eos_token_id = list(encoder.end_token_ids(model.generation_config))
    model.to(dtype).save_pretrained(folder)
    encoder.processor.save_pretrained(folder)
    checkpoint.trained_with.save(folder)
    if has_scalar_head(model):
        mark_as_reward_model(folder)

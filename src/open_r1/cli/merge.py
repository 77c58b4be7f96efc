"""`open-r1 merge`: fold a LoRA adapter into its base model."""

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
    """Write a LoRA adapter and its base model as one plain model."""

    model_name_or_path: str = flag(REQUIRED, "The adapter: a run's folder or a checkpoint.", aliases=["--adapter"])
    output_dir: str = flag(REQUIRED, "Where the model goes.")
    dtype: str = flag(
        "float32",
        "16 bits are rounded stochastically, which keeps a small adapter on average.",
        choices=["float32", "bfloat16", "float16"],
    )


def main(argv: Sequence[str]) -> str:
    flags = parse(MergeFlags, argv, "merge")
    adapter = find_checkpoint(flags.model_name_or_path, flags.base_model_name_or_path, flags.quantize_base)
    if adapter.base is None:
        raise UsageError(f"--model_name_or_path {adapter.name} is a whole model, not a LoRA adapter.")
    encoder, folder = adapter.encoder(), RunFolder(flags.output_dir)
    with folder.in_use("merge"):
        if folder.holds_a_run():
            raise UsageError(f"--output_dir {flags.output_dir} already holds a model or a run. Choose another folder.")
        draft = final_model.new_draft(folder.path)
        _write_merged(adapter, encoder, getattr(torch, flags.dtype), draft)
        _card_of_merged(adapter, encoder).write(draft, folder.path.resolve().name)
        folder.make_room_for(draft)
        keep_card(folder.path, draft)
        training = training_of_model(Path(adapter.name), weights := adapter.weights())
        about = {"weights": weights_digest(draft), "merged_from": weights}
        final_model.publish(draft, about | ({"training": asdict(training)} if training else {}))
    return f"Merged {adapter.name} into {adapter.base}. The model is in {flags.output_dir}"


def _card_of_merged(adapter: Checkpoint, encoder: PromptEncoder) -> ModelCard:
    """The adapter's card or, if it was saved without one, what its files say."""
    card = ModelCard.saved_in(Path(adapter.name)) or ModelCard(
        base_model=str(adapter.base),
        prompt=asdict(adapter.trained_with),
        takes_images=encoder.takes_images,
        end_tokens=encoder.end_token_ids(adapter.generation_config()),
        is_reward_model=is_reward_model(adapter.name),
    )
    return replace(card, base_model=str(adapter.base), adapter="merged")


def _write_merged(adapter: Checkpoint, encoder: PromptEncoder, dtype: torch.dtype, folder: Path) -> None:
    model = adapter.merged(dtype)
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        # --lora_modules_to_save may have trained a head that used to be tied, and loading must not tie it again.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.generation_config.eos_token_id = list(encoder.end_token_ids(model.generation_config))
    model.to(dtype).save_pretrained(folder)
    encoder.processor.save_pretrained(folder)
    adapter.trained_with.save(folder)
    if has_scalar_head(model):
        mark_as_reward_model(folder)

"""The files of a model or a checkpoint that may leave the machine. Each is named here, and no other goes."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

from open_r1.modeling.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, files_named
from open_r1.runs import card_edits, checkpoints, final_model
from open_r1.runs.drafts import files_in, for_others, listed_files, read_manifest, seal
from open_r1.runs.model_card import ModelCard
from open_r1.runs.privacy import is_hub_name, without_paths
from open_r1.utils.errors import UsageError
from open_r1.utils.json_files import write_json, write_text
from open_r1.utils.text_files import read_mapping

_CONFIGS = re.compile(
    r"(\w+/)?adapter_config\.json|((generation|tokenizer|(video_|audio_)?(pre)?processor)_)?config\.json"
    r"|(prompt_settings|reward_model)\.json"
)
_MODEL = re.compile(
    rf"{MODEL_WEIGHTS.pattern}|(\w+/)?{ADAPTER_WEIGHTS.pattern}|{_CONFIGS.pattern}"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|tekken|chat_template)\.json|(merges|vocab)\.txt"
    r"|[\w.]+\.(model|tiktoken)|chat_template\.jinja|additional_chat_templates/[\w.-]+\.jinja"
    r"|(?!zero_to_fp32)\w+\.py"  # the code of a model that needs --trust_remote_code
)
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|pytorch_model_fsdp)(_\w+)?\.(pt|pth|bin)"
    r"|(trainer|entropy_ctrl)_state\.json|latest|zero_to_fp32\.py"
    r"|(global_step\d+|critic(/engine)?)/(\w+\.pt|latest|zero_to_fp32\.py)|reference/rank\d+\.safetensors"
    r"|(optimizer|pytorch_model_fsdp)_\d+/(\w+\.distcp|\.metadata)"
)
_NEVER_READ = "training_args.bin"


def stage_model(folder: Path, run_folder: Path, target: Path) -> None:
    """Put the model that a checkpoint or a folder holds into `target`, with a card that has the run's card's edits."""
    is_checkpoint = (folder / checkpoints.MANIFEST).is_file()
    manifest = folder / (checkpoints.MANIFEST if is_checkpoint else final_model.MANIFEST)
    for name in filter(_MODEL.fullmatch, listed_files(manifest) or ()):
        _stage(folder / name, target / name)
    if not files_named(target, MODEL_WEIGHTS, ADAPTER_WEIGHTS):
        raise UsageError(f"--push_to_hub: {folder} holds no whole weights that this run has saved.")
    card = _card(folder)
    if is_checkpoint and card_edits.is_stamped(edited := card_edits.read(run_folder)):
        card = card_edits.carried_over(edited, card, read_manifest(manifest)["weights"])
    write_text(target / card_edits.FILE, card)


def stage_checkpoint(folder: Path, target: Path) -> None:
    """Put a checkpoint that can be resumed into `target`, without its rollouts and its history of rows."""
    saved = read_manifest(folder / checkpoints.MANIFEST)
    for name in saved["files"]:
        if _MODEL.fullmatch(name) or _TRAINING_STATE.fullmatch(name):
            _stage(folder / name, target / name)
    write_text(target / card_edits.FILE, _card(folder))
    left_out = sorted(saved["files"].keys() - files_in(target).keys() - {_NEVER_READ})
    seal(target / checkpoints.MANIFEST, for_others(saved) | {"left_out": left_out})


def _card(folder: Path) -> str:
    """The folder's card. Any other README there may be private notes, or an older card that quotes the data."""
    if card_edits.is_stamped(text := card_edits.read(folder)):
        return text
    if (card := ModelCard.saved_in(folder)) is None:
        raise UsageError(f"--push_to_hub: {folder} has no card. Resume the run, or call `trainer.push_to_hub()`.")
    return card.text(folder.resolve().name)


def _stage(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if _CONFIGS.fullmatch(file.name):
        config = without_paths(json.loads(file.read_bytes()))
        if (base := config.get("base_model_name_or_path")) and not is_hub_name(base):
            is_local = base != read_mapping(file)["base_model_name_or_path"] or Path(base).exists()
            # A bare name could load some other model from the Hub.
            config["base_model_name_or_path"] = f"./{base}" if is_local else base
        write_text(target, json.dumps(config, indent=2) + "\n")
    elif file.name == "trainer_state.json":
        # The metrics' names hold the data's tasks, and the best checkpoint is known by its path.
        forgotten = dict.fromkeys(["best_model_checkpoint", "best_metric", "best_global_step"])
        write_json(target, {**read_mapping(file), **forgotten, "log_history": []})
    elif file.name == ".metadata":  # torch notes where it wrote the shards. This process has just saved the file.
        metadata = pickle.loads(file.read_bytes())
        metadata.storage_meta.checkpoint_id = None
        target.write_bytes(pickle.dumps(metadata))
    else:
        try:  # a link costs nothing, and outlasts a checkpoint that --save_total_limit removes meanwhile
            os.link(file, target)
        except OSError:  # such as on a mounted bucket
            shutil.copyfile(file, target)

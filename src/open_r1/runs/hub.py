"""A run's repository on the Hugging Face Hub: creating it, choosing what may be uploaded, and uploading in training."""

import json
import logging
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from open_r1.modeling.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, weight_files
from open_r1.runs import card_edits, checkpoints, final_model
from open_r1.runs.drafts import files_in, for_others, listed_files, read_manifest, seal
from open_r1.runs.model_card import ModelCard, on_the_hub
from open_r1.runs.privacy import is_hub_name, without_paths
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.files import read_mapping, write_json, write_text

logger = logging.getLogger(__name__)

_STAGING = ".pushing"  # inside the run's folder, so that files can be linked
# The files that may leave the machine. Each is named here, and no other goes.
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


class HubRepository:
    """Only the main process uses it. Each push is one commit, and they go in order."""

    def __init__(self, args: Any) -> None:
        if args.hub_private_repo is None:  # TRL's repository of completions and trackio's Space go by this too
            args.hub_private_repo = True
        self._args = args
        self._api = HfApi(library_name="open-r1")
        self._opened: tuple[str, str] | None = None  # the name that was asked for, and the repository's full one
        self._uploader = ThreadPoolExecutor(1, "hub")
        self._pushes: list[Future[CommitInfo]] = []
        self._replaceable: Future[CommitInfo] | None = None  # a checkpoint's, which a newer one makes needless
        self._last_model: tuple[object, ...] = ()

    def open(self, token: str | None = None, private: bool | None = None) -> str:
        """Create the repository if it is missing, and return its name. A public one must have been asked for."""
        args = self._args
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        if self._opened and self._opened[0] == name and token is None and private is None:
            return self._opened[1]
        self._api.token = token or args.hub_token
        private = args.hub_private_repo if private is None else private
        advice = "Check --hub_model_id, and give a token that may write with HF_TOKEN or --hub_token."
        with _as_usage_error(f"{name} cannot be created on the Hub", advice):
            repository = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            is_private = self._api.model_info(repository).private
        if private and not is_private:
            raise UsageError(
                f"--push_to_hub: {repository} is public. To publish the model there, add --hub_private_repo false. "
                "Otherwise make it private, or name another with --hub_model_id."
            )
        logger.info(f"The model goes to {repository} on the Hub, which is {'private' if is_private else 'public'}.")
        self._opened = name, repository
        return repository

    def push_model(
        self, folder: Path, message: str, blocking: bool = True, revision: str | None = None
    ) -> CommitInfo | Future[CommitInfo]:
        push = self._push(lambda staged: stage_model(folder, folder, staged), message, revision)
        if not blocking:
            push.add_done_callback(_warn_of_failure)
            return push
        advice = "To push it, repeat the command with --resume_from_checkpoint auto."
        try:
            with _as_usage_error(f"The model is saved in {folder}, but did not reach the Hub", advice):
                commit = push.result()
        finally:
            self._remove_staging()
        self._last_model = _state_of(folder)
        return commit

    def has_pushed(self, folder: Path) -> bool:
        """Whether the folder's model and card, as they are now, were the last that this job pushed."""
        return self._last_model == _state_of(folder)

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Start uploading what `hub_strategy` asks for. A failure costs no training, since the next save tries anew."""
        args = self._args
        keeps_all = args.hub_strategy == "all_checkpoints"

        def stage(staged: Path) -> None:
            stage_model(checkpoint, checkpoint.parent, staged)
            if keeps_all or args.hub_strategy == "checkpoint":
                stage_checkpoint(checkpoint, staged / (checkpoint.name if keeps_all else "last-checkpoint"))

        if self._replaceable and not (keeps_all or args.hub_always_push):
            self._replaceable.cancel()  # unless its upload has begun
        self._replaceable = self._push(stage, f"Training in progress, {checkpoint.name}")
        self._replaceable.add_done_callback(_warn_of_failure)

    def wait(self) -> None:
        if waiting := [push for push in self._pushes if not push.done()]:
            logger.info("Waiting for the upload to the Hub to finish.")
            wait(waiting)
        self._remove_staging()

    def _push(self, stage: Callable[[Path], None], message: str, revision: str | None = None) -> Future[CommitInfo]:
        repository, staging = self.open(), Path(self._args.output_dir, _STAGING)
        if not self._pushes:  # a killed job's
            shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True, exist_ok=True)
        staged = Path(tempfile.mkdtemp(dir=staging))
        stage(staged)
        write_text(staged / card_edits.FILE, on_the_hub(card_edits.read(staged), repository))
        push = self._uploader.submit(self._commit, staged, repository, message, revision or self._args.hub_revision)
        push.add_done_callback(lambda done: shutil.rmtree(staged) if done.cancelled() else None)
        self._pushes.append(push)
        return push

    def _commit(self, staged: Path, repository: str, message: str, revision: str | None) -> CommitInfo:
        files = files_in(staged)
        try:
            if revision and revision != "main" and not revision.startswith("refs/"):
                self._api.create_branch(repository, branch=revision, exist_ok=True)
            there = self._api.list_repo_files(repository, revision=revision)
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name, is_folder=False) for name in there if _is_outdated(name, staged)),
                *(CommitOperationAdd(name, file) for name, file in files.items()),
            ]
            return self._api.create_commit(repository, operations, commit_message=message, revision=revision)
        except Exception as error:
            error.add_note(message)
            raise
        finally:
            shutil.rmtree(staged)

    def _remove_staging(self) -> None:
        with suppress(OSError):  # it is missing, or an upload is still in it
            Path(self._args.output_dir, _STAGING).rmdir()


def _state_of(folder: Path) -> tuple[object, ...]:
    return final_model.manifest(folder).get("weights"), card_edits.read(folder)


def _is_outdated(name: str, staged: Path) -> bool:
    """Whether a file on the Hub is left from another model, and a loader could mix it with the staged one's."""
    if (staged / name).exists():
        return False
    folder, slash, _ = name.partition("/")
    if slash:
        return (staged / folder / "checkpoint.json").exists()
    is_weights = MODEL_WEIGHTS.fullmatch(name) or ADAPTER_WEIGHTS.fullmatch(name)
    return bool(is_weights) or name in ("config.json", "adapter_config.json", "reward_model.json")


def _warn_of_failure(push: Future[CommitInfo]) -> None:
    if not push.cancelled() and (error := push.exception()):
        logger.warning(f'The commit "{error.__notes__[-1]}" did not reach the Hub: {first_line(error)}')


@contextmanager
def _as_usage_error(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client, its HTTP library and Xet share no class of errors
        raise UsageError(f"--push_to_hub: {what}: {first_line(error).rstrip('.')}. {advice}") from error


def stage_model(folder: Path, run_folder: Path, target: Path) -> None:
    """Put the model that a checkpoint or a folder holds into `target`, with a card that has the run's card's edits."""
    is_checkpoint = (folder / checkpoints.MANIFEST).is_file()
    manifest = folder / (checkpoints.MANIFEST if is_checkpoint else final_model.MANIFEST)
    for name in filter(_MODEL.fullmatch, listed_files(manifest) or ()):
        _stage(folder / name, target / name)
    if not weight_files(target):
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

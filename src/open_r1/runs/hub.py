"""A run's repository on the Hugging Face Hub: creating it, and uploading to it while training goes on."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from open_r1.modeling.weight_files import ADAPTER_WEIGHTS, MODEL_WEIGHTS
from open_r1.runs import card_edits, final_model, uploads
from open_r1.runs.drafts import files_in
from open_r1.runs.model_card import on_the_hub
from open_r1.utils.errors import UsageError, first_line
from open_r1.utils.json_files import write_text

logger = logging.getLogger(__name__)

_STAGING = ".pushing"  # inside the run's folder, so that files can be linked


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
        push = self._push(lambda staged: uploads.stage_model(folder, folder, staged), message, revision)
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
            uploads.stage_model(checkpoint, checkpoint.parent, staged)
            if keeps_all or args.hub_strategy == "checkpoint":
                uploads.stage_checkpoint(checkpoint, staged / (checkpoint.name if keeps_all else "last-checkpoint"))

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

"""What an evaluation has generated so far, so that an interrupted one picks up where it stopped."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from open_r1.data.turns import save_images
from open_r1.evaluation.answering import Tokens
from open_r1.evaluation.predictions import Reply
from open_r1.modeling.rows import LoadedRow
from open_r1.utils.files import append_records, read_whole_records


class SavedProgress:
    """The completions generated so far, on disk.

    Tokens are filed under the settings and the exact prompt, so changed weights, tools or data are never mixed in.
    """

    def __init__(self, output_dir: Path, settings: Any) -> None:
        digest = hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()
        self._folder = output_dir / f"unfinished-{digest[:12]}"
        # A file for each process and attempt, so that nothing is appended to a half-written line.
        self._file = self._folder / f"{uuid.uuid4().hex}.jsonl"
        self._saved = {r["key"]: r["tokens"] for file in self._folder.glob("*.jsonl") for r in read_whole_records(file)}

    def __len__(self) -> int:
        return len(self._saved)

    def find(self, rows: Sequence[LoadedRow]) -> list[Tokens] | None:
        keys = [_key(row) for row in rows] if self._saved else [None]
        return [self._saved[key] for key in keys] if all(key in self._saved for key in keys) else None

    def add(self, rows: Sequence[LoadedRow], tokens: Sequence[Tokens]) -> None:
        append_records(
            self._file,
            ({"key": _key(row), "tokens": completions} for row, completions in zip(rows, tokens, strict=True)),
        )

    def find_turns(self, row: LoadedRow) -> list[Reply] | None:
        """Find one row's replies of several turns."""
        found: list[Any] | None = self.find([row])
        return found and [Reply.from_record(record, self._folder) for record in found[0]]

    def add_turns(self, row: LoadedRow, replies: Sequence[Reply]) -> None:
        """Save a row's replies, unless a tool failed in one: the cause, such as a server that is down, may pass."""
        if not any(reply.episode.errors for reply in replies):
            records: Any = [reply.record() for reply in replies]
            save_images(records, self._folder)
            self.add([row], [records])

    def remove(self) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)


def _key(row: LoadedRow) -> str:
    digest = hashlib.sha256(f"{row.prompt.token_ids.tolist()} {row.prompt.image_digest()}".encode())
    return f"{row.example.place.row}-{digest.hexdigest()[:16]}"

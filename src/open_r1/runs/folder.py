"""The files of a run folder. docs/runs.md gives their format."""

import json
import math
import platform
import shutil
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from open_r1.errors import UsageError

FORMAT_VERSION = 1
PROMPT_SETTINGS_FILE = "prompt_settings.json"
REWARD_MODEL_FILE = "reward_model.json"
_NOT_SETTINGS = ("format_version", "versions", "summary")
_PACKAGES = ("open-r1", "torch", "transformers", "trl", "accelerate", "datasets", "peft", "math-verify", "pillow")
_MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_config.json", "adapter_model.safetensors")
_EXTRAS = ("deepspeed", "flash-attn", "vllm")

Record = Mapping[str, Any]


class RunFolder:
    """A run's files. Only the main process writes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.run = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.eval_metrics = self.path / "eval_metrics.jsonl"
        self.prompts = self.path / "prompts" / "train.jsonl"
        self.rollouts = self.path / "rollouts" / "train.jsonl"
        self.skipped_rows = self.path / "skipped_rows.jsonl"
        self.report = self.path / "report.html"
        self.validation = self.path / "validation"
        self._described_rows: set[int] = set()

    def holds_a_run(self) -> bool:
        has_steps = any(file.exists() and file.stat().st_size for file in (self.metrics, self.rollouts))
        return has_steps or self.holds_weights()

    def holds_weights(self) -> bool:
        return any(self.path.glob("checkpoint-*")) or any(self.path.glob("*.safetensors"))

    def take_records_from(self, other: "RunFolder") -> None:
        """Copy the records of the folder whose checkpoint this run continues. `begin` then drops the later steps."""
        for name in ("metrics", "eval_metrics", "prompts", "rollouts", "skipped_rows"):
            if other.path.resolve() != self.path.resolve() and getattr(other, name).exists():
                write_records(getattr(self, name), read_whole_records(getattr(other, name)))

    def clear(self) -> None:
        """Remove a run's records, model and checkpoints, which would otherwise pass for the next run's."""
        model_files = [file for pattern in (*_MODEL_FILES, REWARD_MODEL_FILE) for file in self.path.glob(pattern)]
        records = [self.metrics, self.eval_metrics, self.prompts, self.rollouts, self.skipped_rows, self.report]
        for file in records + model_files:
            file.unlink(missing_ok=True)
        for folder in (*self.path.glob("checkpoint-*"), *self.validation.glob("step-*")):
            shutil.rmtree(folder)

    def begin(self, settings: Record, summary: Record, skipped_rows: Iterable[Record], step: int) -> None:
        """Start recording after `step`. Later records belong to steps that are about to be taken again."""
        write_json(
            self.run, {"format_version": FORMAT_VERSION, **settings, "summary": summary, "versions": package_versions()}
        )
        for file in (self.metrics, self.eval_metrics, self.rollouts):
            _keep(file, lambda record: record["step"] <= step)
        # Those with a step were found only when they were sampled.
        _keep(self.skipped_rows, lambda record: 0 < record.get("step", 0) <= step)
        append_records(self.skipped_rows, skipped_rows)
        sampled = {record["row"] for record in read_whole_records(self.rollouts)}
        _keep(self.prompts, lambda record: record["row"] in sampled)
        self._described_rows = {record["row"] for record in read_whole_records(self.prompts)}

    def add_prompts(self, records: Iterable[Record]) -> None:
        new = {record["row"]: record for record in records if record["row"] not in self._described_rows}
        append_records(self.prompts, new.values())
        self._described_rows |= new.keys()


def settings_of(content: Record, path: Path) -> dict[str, Any]:
    """The settings in a `--config` file, which may be a `run.json`."""
    version = content.get("format_version")
    if version is None:
        return dict(content)
    if version != FORMAT_VERSION:
        raise UsageError(f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return {name: value for name, value in content.items() if name not in _NOT_SETTINGS}


def package_versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES + _EXTRAS for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def make_output_dir(path: str | Path) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--output_dir {path} cannot be created: {error.strerror}.") from error


def write_text(path: Path, text: str) -> None:
    _replace(path, [text])


def write_json(path: Path, content: Record) -> None:
    write_text(path, _to_json(content, indent=2) + "\n")


def write_records(path: Path, records: Iterable[Record]) -> None:
    _replace(path, (_to_json(record) + "\n" for record in records))


def append_records(path: Path, records: Iterable[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(_to_json(record) + "\n" for record in records))


def read_whole_records(path: Path) -> Iterable[Record]:
    if path.exists():
        with path.open(encoding="utf-8") as file:
            # A line without its end is one that a killed run was writing.
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def _keep(path: Path, wanted: Callable[[Record], bool]) -> None:
    if path.exists():
        write_records(path, filter(wanted, read_whole_records(path)))


def _replace(path: Path, lines: Iterable[str]) -> None:
    """Write a file atomically: a reader sees the old file or the new one, never a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(lines)
    draft.replace(path)


def _to_json(content: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(content), indent=indent, default=str)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

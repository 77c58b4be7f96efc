"""The facts for a model card, from a run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from open_r1.data.chats import Template, texts
from open_r1.data.example import BadRow
from open_r1.dataset.checking import CheckedRows
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.runs.model_card import ModelCard
from open_r1.runs.setup import RunSetup

_METHODS = {
    "grpo": "GRPO",
    "ppo": "PPO",
    "distill": "on-policy distillation",
    "sft": "supervised fine-tuning",
    "dpo": "DPO",
    "reward-model": "the Bradley-Terry loss",
}
_SETTINGS = {  # beside the learning rate and the seed
    "grpo": ("num_generations", "beta", "loss_type"),
    "ppo": ("num_generations", "beta"),
    "distill": ("num_generations", "divergence", "beta", "grpo_weight", "teacher_hint", "teacher_max_pixels"),
    "dpo": ("beta", "loss_type"),
}
_SCORES = {  # by metric: its name and its format
    "score": ("score", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "failed_rows": ("bad rows counted as wrong", ",.0f"),
    "unscored_rows": ("rows unscored", ",.0f"),
    "reward": ("reward", ".3g"),
    "mean_token_accuracy": ("token accuracy", ".1%"),
    "rewards/accuracies": ("pairs ranked right", ".1%"),
    "divergence": ("divergence", ".3g"),
}
_ROWS_TRIED = 50


@dataclass(frozen=True)
class CardOptions:
    """What a caller has said about the card, in `create_model_card` or `push_to_hub`."""

    title: str | None = None
    data: Sequence[str] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def updated(self, title: str | None, data: Any, tags: Any, more: Mapping[str, Any]) -> "CardOptions":
        """`more` has the keywords of transformers' `create_model_card`."""
        data = data or more.get("dataset_tags") or more.get("dataset")
        given = {"license": more.get("license"), "language": more.get("language"), "tags": _listed(tags)}
        metadata = {**self.metadata, **{name: value for name, value in given.items() if value}}
        return CardOptions(title or self.title, _listed(data) or self.data, metadata)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def card_of(
    run: RunSetup,
    prompt: PromptSettings,
    end_tokens: Sequence[int],
    rewards: Mapping[str, float],
    options: CardOptions,
    history: list[dict[str, Any]],
    step: int,
) -> ModelCard:
    """Return the card of the weights after `step`. `rewards` has each one's weight, and `history` the logs."""
    rows, settings = run.rows.checked[0], run.identity.settings
    trains_on_rewards = settings.get("grpo_weight") != 0
    shown = ("learning_rate", *_SETTINGS.get(run.command, ()), "seed")
    shown += ("max_staleness",) if settings.get("max_staleness") else ()
    given = settings.get("dataset_name") if not settings.get("data_file_paths") else None
    given = str(Path(given).resolve()) if given and Path(given).exists() else given  # so that it is no Hub name
    itself = "the student itself" if run.identity.teacher_follows else "the student's starting weights"
    teacher = settings.get("teacher_model_name_or_path") or itself
    return ModelCard(
        base_model=run.identity.origin.name or "a model that was never saved",
        prompt=asdict(prompt),
        takes_images=run.setup.encoder.takes_images,
        end_tokens=list(end_tokens),
        is_reward_model=run.command == "reward-model",
        adapter="adapter" if run.peft_config is not None else None,
        method=_METHODS[run.command],
        step=step,
        teacher=teacher if run.command == "distill" else None,
        data=options.data or ([given] if given else [source.name for source in rows.examples.sources]),
        rows=len(rows.usable),
        tasks=sorted(name for name, task in rows.tasks.items() if task.record()),  # any other is a cell of the data
        rewards=dict(rewards) if trains_on_rewards else {},
        has_videos=bool(rows.most_videos),
        settings={name: settings[name] for name in shown if settings.get(name) is not None},
        prompt_form=_prompt_form(rows),
        has_images=bool(rows.most_images),
        scores=list(_scores(history, step, is_pairwise=run.command == "reward-model")),
    )


def _prompt_form(rows: CheckedRows) -> str:
    """Whether the rows are questions for the template, ready chats or plain text."""
    for row in itertools.islice(rows.usable, _ROWS_TRIED):
        try:
            example = rows.examples[row]
        except BadRow:  # training has reported it, and a checkpoint must be saved all the same
            continue
        if isinstance(example.prompt, str):
            return "text"
        template, text = example.settings.template(rows.examples.template) or Template(), "".join(texts(example.prompt))
        template = replace(template, think_tag=rows.examples.think_tag)
        pieces = template.around("\0", example.fields).split("\0")
        return "question" if all(piece.strip() in text for piece in pieces) else "chat"
    return "question"


def _scores(history: list[dict[str, Any]], step: int, is_pairwise: bool) -> Iterator[list[str]]:
    """The validation of these very weights, and the last training step that was logged before them."""
    names = _SCORES | ({"accuracy": _SCORES["rewards/accuracies"]} if is_pairwise else {})

    def in_words(log: dict[str, Any], prefix: str) -> str:
        found = {key: value for key in names if isinstance(value := log.get(prefix + key), int | float)}
        if "score" in found:  # then `accuracy` is only the share of rows above a threshold
            found.pop("accuracy", None)
        scores = [f"{names[key][0]} {value:{names[key][1]}}" for key, value in found.items()]
        if not scores and f"{prefix}loss" in log:
            return f"loss {log[f'{prefix}loss']:.3g}"
        return ", ".join(scores)

    for log in (log for log in history if log["step"] == step):
        runtimes = [key for key in log if key.startswith("eval_") and key.endswith("runtime")]  # one for each dataset
        for prefix in (key.removesuffix("runtime") for key in runtimes):
            if text := in_words(log, prefix):
                yield [f"validation rows {prefix[5:-1]}".strip(), f"during training, at step {step}", text]
    if log := next((log for log in reversed(history) if "loss" in log and log["step"] <= step), {}):
        yield ["training batches, not held out", f"as logged at step {log['step']}", in_words(log, "")]

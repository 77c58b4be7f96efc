"""Validation during training: the greedy answers, grader and files of `open-r1 eval`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import trl
from torch import nn

from open_r1.evaluation import results
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.predictions import Grader, Prediction
from open_r1.modeling.rows import LoadedRow
from open_r1.processes import Processes
from open_r1.rewards.builtin import accuracy_reward
from open_r1.rewards.guards import reward_names
from open_r1.rewards.lookup import BOX_REWARDS, BUILT_IN, Reward
from open_r1.rollout.drawing import own_randomness
from open_r1.runs.folder import RunFolder
from open_r1.trainer.checks import check_metric_name
from open_r1.trainer.config import GRPOConfig
from open_r1.trainer.rows import Handle, key_of

_METRICS = ("accuracy", "reward", "format_failure_ratio", "cut_off_ratio")


def is_function(reward: Any) -> bool:
    """As opposed to a reward model, or the name of one."""
    return callable(reward) and not isinstance(reward, nn.Module)


def also_samples_groups(args: trl.GRPOConfig, rewards: Sequence[Any]) -> bool:
    """Whether TRL's own evaluation runs too, which samples a group for each row and computes its loss."""
    wants_loss = args.metric_for_best_model in ("loss", "eval_loss")
    is_asked_for = wants_loss or args.num_generations_eval is not None or not isinstance(args, GRPOConfig)
    return is_asked_for or not all(map(is_function, rewards))


def check_best_metric(args: trl.GRPOConfig, rewards: Sequence[Any], several_datasets: bool) -> None:
    if not several_datasets and not also_samples_groups(args, rewards):
        check_metric_name(args, [*_METRICS, *(f"rewards/{name}/mean" for name in reward_names(rewards)), "loss"])


class Validation:
    """One pass over the validation rows."""

    def __init__(self, answerer: Answerer, rewards: Sequence[Any], weights: Sequence[float], state: Any) -> None:
        functions: list[Reward] = [reward for reward in rewards if is_function(reward)]
        boxes = [reward for reward in functions if reward in BOX_REWARDS.values()]
        deciding = boxes[0] if boxes and accuracy_reward not in functions else accuracy_reward
        ordered = [deciding, *(reward for reward in functions if reward is not deciding)]
        names = dict(zip(map(id, ordered), reward_names(ordered), strict=True))
        self._weights = [(names[id(r)], weight) for r, weight in zip(rewards, weights, strict=True) if is_function(r)]
        self._answerer = answerer
        self._grader = Grader(ordered, trainer_state=state)
        self._predictions: list[Prediction] = []

    def answer(self, model: nn.Module, rows: Sequence[LoadedRow]) -> None:
        tokens = self._answerer.generate(model, rows)
        self._predictions += self._grader.predictions(list(map(self._answerer.answered, rows, tokens)))

    def finish(self, folder: Path, settings: Mapping[str, Any], processes: Processes) -> dict[str, float]:
        # The data loader repeats rows to give every process the same number of batches.
        by_row = {p["row"]: p for p in itertools.chain(*processes.gather(self._predictions))}
        predictions = [by_row[row] for row in sorted(by_row)]
        built_in = {reward: name for name, reward in BUILT_IN.items()}
        named = zip(self._grader.rewards, reward_names(self._grader.rewards), strict=True)
        settings = {
            **settings,
            "reward_funcs": [next((n for r, n in built_in.items() if r is own), name) for own, name in named],
        }
        summed = results.save(folder, predictions, settings) if processes.rank == 0 else results.tally(predictions)
        paid = [
            [p["rewards"][name] * w for name, w in self._weights if p["rewards"][name] is not None] for p in predictions
        ]
        totals = [sum(own) for own in paid if own]
        metrics = {
            "accuracy": summed["accuracy"],
            "reward": sum(totals) / len(totals) if totals else None,
            "format_failure_ratio": summed["format_failures"] / len(predictions),
            "cut_off_ratio": summed["cut_off"] / len(predictions),
            **{f"rewards/{name}/mean": summed["rewards"][name] for name, _ in self._weights},
        }
        return {name: value for name, value in metrics.items() if value is not None}


class Validating(trl.GRPOTrainer):
    """The hooks that put `Validation` into the evaluation loop. A base of `Qwen2VLGRPOTrainer`."""

    _samples_groups_in_validation = True

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        answerer = Answerer(self._sampler, self._tokenizer)
        self._validation = Validation(answerer, self.reward_funcs, self.reward_weights.tolist(), self.state)
        with own_randomness(self.accelerator.device):  # validating must not change the run
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows, step = self._rows.screened[key_of(dataloader.dataset[0])[0]], self.state.global_step
        folder = RunFolder(self.args.output_dir).validation / f"step-{step}{metric_key_prefix.removeprefix('eval')}"
        settings = asdict(self._prompt_settings) | {
            "model_name_or_path": self.args.output_dir,
            "step": step,
            "sources": [source.name for source in rows.examples.sources],
            "skipped_rows": [problem.record() for problem in rows.problems],
            "prompt": self._setup.encoder.shown(self._rows.load([dataloader.dataset[0]])[0].prompt),
        }
        metrics = self._validation.finish(folder, settings, self._processes)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def prediction_step(self, model: nn.Module, handles: list[Handle], *trl_inputs: Any, **trl_options: Any) -> Any:
        with self._model_for_sampling() as unwrapped:
            self._validation.answer(unwrapped, list(dict.fromkeys(self._rows.load(handles))))
        if self._samples_groups_in_validation and also_samples_groups(self.args, self.reward_funcs):
            return super().prediction_step(model, handles, *trl_inputs, **trl_options)
        return None, None, None

"""Validation during training: the answers, grader and files of `open-r1 eval`."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from open_r1.data.tasks import NO_TASK, Task
from open_r1.data.turns import environment_reward
from open_r1.dataset.loading import ExampleId, key_of
from open_r1.evaluation import results
from open_r1.evaluation.answering import Answerer
from open_r1.evaluation.predictions import Grader, Prediction
from open_r1.evaluation.score import SHARES, is_averaged
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.rewards.calling import reward_names
from open_r1.rewards.compute_score import PARTS
from open_r1.rewards.lookup import BUILT_IN, is_function, scoring_reward
from open_r1.rewards.tasks import Term
from open_r1.rl.rollouts import RolloutSource
from open_r1.runs.folder import RunFolder
from open_r1.runs.options import RolloutOptions
from open_r1.sampling.drawing import own_randomness
from open_r1.tools.interaction import closing
from open_r1.utils.errors import UsageError

logger = logging.getLogger(__name__)

_METRICS = ("accuracy", "reward", "format_failure_ratio", "cut_off_ratio")

_Scored = tuple[Prediction, dict[str, float]]  # with the weights of its rewards


def greedy_metrics(rewards: Sequence[Any], tasks: Iterable[str]) -> list[str]:
    of_tasks = [f"tasks/{task}/accuracy" for task in tasks]
    of_rewards = [f"rewards/{name}/mean" for name in reward_names(rewards)]
    own = ["score"] if is_averaged(reward_names([scoring_reward(rewards)])[0]) else []
    own += ["success_rate", "mean_return"] if environment_reward in rewards else []
    return [*_METRICS, *own, *of_rewards, *of_tasks, *(["task_mean_accuracy"] if of_tasks else [])]


def validation_sampling(options: RolloutOptions) -> dict[str, Any] | None:
    """Return the settings by which validation draws its answers, unless they are greedy."""
    temperature, top_p = options.eval_temperature, options.eval_top_p
    if not (temperature >= 0 and 0 < top_p <= 1):
        raise UsageError("--eval_temperature must be at least 0, and --eval_top_p above 0 and at most 1.")
    if top_p < 1 and not temperature:
        raise UsageError("--eval_top_p has no effect on greedy answers. Add --eval_temperature.")
    return {"temperature": temperature, "top_p": top_p} if temperature else None


class Validator:
    """Answers and grades the validation rows inside transformers' evaluation loop."""

    def __init__(self, rollouts: RolloutSource) -> None:
        self._context, self._run, self._sampler = rollouts.context, rollouts.run, rollouts.sampler
        self._tasks, self._call = rollouts.grading.tasks, rollouts.grading.call
        self._sampling = validation_sampling(self._run.options)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Begin a pass over the rows, with the rewards that the trainer has now."""
        run, rewards = self._run, self._context.reward_settings()
        sampler, seed = self._sampler.sampler, run.args.seed
        if self._sampling:
            others = {"do_sample": True, "top_k": 0, "min_p": None, "repetition_penalty": 1.0, "min_new_tokens": 0}
            sampler = replace(sampler, settings=replace(sampler.settings, **others | self._sampling))
        tokenizer = run.setup.encoder.tokenizer
        self._answerer = Answerer(sampler, tokenizer, 0, seed, run.interaction, is_greedy=not self._sampling)
        self._terms = list(map(Term, rewards.functions, rewards.weights.tolist()))
        functions = [self._terms[index].reward for index in self._term_indexes(NO_TASK)]
        deciding = scoring_reward(functions)
        self._grader = Grader(
            [deciding, *{id(reward): reward for reward in functions if reward is not deciding}.values()],
            trainer_state=self._context.loop().trainer_state,
            tasks=self._tasks,
            call=self._call,
            skips_ungradable=deciding not in functions,
            success_decides=deciding not in functions,
        )
        self._scored: list[_Scored] = []
        with self._sampler.holding_weights(), own_randomness(run.args.device):  # it must not change the run
            yield

    def answer(self, example_ids: Sequence[ExampleId]) -> None:
        with closing(self._run.interaction):
            self._answer(example_ids)

    def _answer(self, example_ids: Sequence[ExampleId]) -> None:
        with self._context.interruptions.failing_together():
            rows = list(dict.fromkeys(self._run.rows.load(example_ids)))
            episodes = self._answerer.begin(rows)
        # In this order, so that every rank lets go of the gathered weights before any raises.
        with self._context.interruptions.failing_together(), self._sampler.weights() as model:
            replies = self._answerer.replies(model, rows, episodes)
            predictions = self._grader.predictions(list(map(self._answerer.with_replies, rows, replies)))
            self._scored += zip(predictions, (self._weights(row.example.settings) for row in rows), strict=True)

    def finish(
        self, first: ExampleId, run_folder: RunFolder, prompt_settings: PromptSettings, prefix: str
    ) -> dict[str, float]:
        """Write the files of the dataset that `first` is of, and return its metrics. Its bad rows count as wrong."""
        run, step, grader = self._run, self._context.global_step, self._grader
        rows = run.rows.checked[key_of(first)[0]]
        built_in = {id(reward): name for name, reward in BUILT_IN.items()}
        named = zip(grader.rewards, reward_names(grader.rewards), strict=True)
        settings = asdict(prompt_settings) | {
            "model_name_or_path": run.args.output_dir,
            "step": step,
            "sampling": self._sampling,
            "task_templates": rows.task_templates,
            "sources": [source.name for source in rows.examples.sources],
            "skipped_rows": [problem.record() for problem in rows.problems],
            "prompt": run.setup.encoder.shown(run.rows.load([first])[0].prompt),
            "reward_funcs": [built_in.get(id(reward), name) for reward, name in named],
            "skips_ungradable": grader.skips_ungradable,
            **({"success_decides": grader.success_decides} | run.interaction.record() if run.interaction else {}),
        }
        # The data loader repeats rows to give every process the same number of batches.
        by_row = {pair[0]["row"]: pair for pair in itertools.chain(*run.processes.gather(self._scored))}
        predictions = grader.with_failed([by_row[row][0] for row in sorted(by_row)], rows)
        summed = results.tally(predictions)
        if run.processes.rank == 0:
            folder = run_folder.validation / f"step-{step}{prefix.removeprefix('eval')}"
            with run_folder.noting_failure(folder):
                results.save(folder, predictions, settings)
        if summed["unscored"] and grader.skips_ungradable:
            logger.warning(
                f"eval_accuracy leaves out {summed['unscored']} rows that the `accuracy` reward cannot grade."
            )
        return {f"{prefix}_{name}": value for name, value in _metrics(summed, list(by_row.values())).items()}

    def _term_indexes(self, task: Task) -> list[int]:
        """Return the indexes of the task's terms that are functions. One added to the trainer later is every task's."""
        indexes = [*self._tasks.term_indexes(task), *range(len(self._tasks.terms), len(self._terms))]
        return [index for index in indexes if index < len(self._terms) and is_function(self._terms[index].reward)]

    def _weights(self, task: Task) -> dict[str, float]:
        rewards, weights = self._grader.rewards_named(task.reward_funcs), defaultdict[str, float](float)
        names = dict(zip(map(id, rewards), reward_names(rewards), strict=True))
        for reward, weight in (self._terms[index] for index in self._term_indexes(task)):
            if id(reward) in names:
                weights[names[id(reward)]] += weight
        return dict(weights)


def _metrics(summed: results.Results, scored: Sequence[_Scored]) -> dict[str, float]:
    weighted = [
        [p["rewards"][name] * weight for name, weight in weights.items() if p["rewards"].get(name) is not None]
        for p, weights in scored
    ]
    totals = [sum(terms) for terms in weighted if terms] + [0.0] * summed["failed_rows"]
    metrics = {
        "score": None if summed["metric"] in SHARES else summed["score"],
        "failed_rows": summed["failed_rows"] or None,
        "unscored_rows": summed["unscored"] if summed["unscored"] and summed["total"] else None,
        "accuracy": summed["accuracy"],
        "reward": sum(totals) / len(totals) if totals else None,
        "format_failure_ratio": summed["format_failures"] / len(scored),
        "cut_off_ratio": summed["cut_off"] / len(scored),
        "task_mean_accuracy": summed.get("task_mean_accuracy"),
        **{name: summed.get(name) for name in ("tool_use_ratio", "success_rate", "mean_return")},
        **{f"rewards/{name}/mean": summed["rewards"].get(name) for _, weights in scored for name in weights},
        **{f"{PARTS}/{name}": mean for name, mean in summed.get(PARTS, {}).items()},
    }
    for task, score in summed.get("by_task", {}).items():
        names = (f"tasks/{task}/accuracy{end}" for end in ("", "_low", "_high"))
        metrics |= zip(names, (score["accuracy"], *(score["interval"] or ())), strict=False)
    return {name: value for name, value in metrics.items() if value is not None}

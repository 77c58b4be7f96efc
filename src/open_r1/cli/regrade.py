"""`open-r1 regrade`: grade saved predictions again, without a model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from open_r1.data.columns import SIZE_COLUMNS
from open_r1.data.example import Place
from open_r1.data.option_lists import options_in
from open_r1.data.recorded import columns_of
from open_r1.data.tasks import NO_TASK, read_tasks
from open_r1.data.turns import REWARD_COLUMNS
from open_r1.evaluation import results
from open_r1.evaluation.describing import describe
from open_r1.evaluation.predictions import AnsweredRow, Grader, Prediction, Reply
from open_r1.rewards.calling import RewardCaller, TimeoutFlags, check_signatures
from open_r1.rewards.judge import JudgeFlags
from open_r1.rewards.lookup import CORRECT_THRESHOLD, KNOWN_REWARDS, find_rewards, is_built_in
from open_r1.rewards.tasks import TaskRewards
from open_r1.runs.lock import locked
from open_r1.utils.errors import UsageError
from open_r1.utils.flags import REQUIRED, flag
from open_r1.utils.parser import parse

_IF_UNCHOSEN = ("skips_ungradable", "success_decides")  # what holds where nobody has named a reward
_OLD_TALLY = (
    "best_constant_answer",
    "best_constant_accuracy",
    "pass_at_k",
    "majority_accuracy",
    "by_task",
    "reward_parts",
    "task_mean_accuracy",
    "task_mean_score",
)


@dataclass(kw_only=True)
class RegradeFlags(JudgeFlags, TimeoutFlags):
    """Grade saved predictions again, without a model."""

    predictions: Path = flag(
        REQUIRED, "A folder that open-r1 eval wrote, or a JSONL file of `completion` and `solution`.", positional=True
    )
    output_dir: Path | None = flag(None, "Where the new results go. Without it, they are only printed.")
    reward_funcs: list[str] | None = flag(None, f"{KNOWN_REWARDS} The first decides. Default: as before.")
    correct_threshold: float | None = flag(None, "What it must pay for a correct answer. Default: as before.")
    tasks: str | None = flag(
        None, "A YAML file with some tasks' own rewards. Default: as before, unless --reward_funcs is given."
    )


def main(argv: Sequence[str]) -> str:
    flags = parse(RegradeFlags, argv, "regrade")
    saved, settings = results.load(flags.predictions)
    if "benchmark" in settings:
        raise UsageError(f"{flags.predictions} was scored by lmms-eval's {settings['benchmark']}, and not by rewards.")
    names = flags.reward_funcs or settings.get("reward_funcs", ["accuracy"])
    if not flags.reward_funcs:
        _refuse_code(names, "--reward_funcs")
    if (threshold := flags.correct_threshold) is None:
        threshold = settings.get("correct_threshold", CORRECT_THRESHOLD)
    finding, tasks = (settings.get("max_completion_length"), flags), read_tasks(flags.tasks)
    rewards, rows, failed = find_rewards(names, *finding), [], []
    for prediction in saved:
        reward_funcs = tasks.get(str(prediction.get("task")), NO_TASK).reward_funcs
        if not (reward_funcs or flags.reward_funcs):
            _refuse_code(reward_funcs := tuple(prediction.get("reward_funcs", ())), "--tasks")
        row = _answered(prediction, flags.predictions, reward_funcs or None)
        if results.has_failed(prediction):
            failed.append((row.place, prediction["not_asked"], prediction.get("task"), row.reward_funcs))
        else:
            rows.append(row)
    if flags.reward_funcs:
        settings = {name: value for name, value in settings.items() if name not in _IF_UNCHOSEN}
    task_rewards, call = TaskRewards(rewards, None, (), *finding), RewardCaller(flags.reward_timeout)
    unchosen = {name: settings.get(name, False) for name in _IF_UNCHOSEN}
    grader = Grader(rewards, threshold, None, task_rewards, call, **unchosen)
    for reward_funcs in dict.fromkeys(row.reward_funcs for row in rows):
        columns = {name: None for row in rows if row.reward_funcs == reward_funcs for name in row.columns}
        of_turns = REWARD_COLUMNS if any(row.replies[0].turns for row in rows) else ()
        check_signatures(grader.rewards_named(reward_funcs), [*columns, *of_turns])

    graded = {p["row"]: p for p in (*grader.predictions(rows), *itertools.starmap(grader.failed, failed))}
    predictions = [graded[old["row"]] for old in saved]
    settings = {name: value for name, value in settings.items() if name not in _OLD_TALLY}
    settings |= {"reward_funcs": names, "correct_threshold": threshold, "regraded_from": str(flags.predictions)}
    settings |= {name: value for name, value in vars(flags).items() if name.startswith("judge_")}
    if flags.output_dir is None:
        summed = results.summed_up(predictions, settings)
    else:
        with locked(flags.output_dir, "regrade"):
            summed = results.save(flags.output_dir, predictions, settings, keeps_other=True)
    changed = sum(
        "correct" in old and old["correct"] != new["correct"] for old, new in zip(saved, predictions, strict=True)
    )
    return f"{describe(summed)}\n{changed} verdicts changed"


def _refuse_code(names: Sequence[str], flag: str) -> None:
    """Refuse rewards that are not built in.

    A results file may come from someone else, so it does not get to choose which code runs.
    """
    if not all(map(is_built_in, names)):
        raise UsageError(f"These predictions were graded with {' '.join(names)}. Pass {flag} to load that code.")


def _answered(saved: Prediction, file: Path, reward_funcs: tuple[str, ...] | None) -> AnsweredRow:
    question, recorded = saved.get("question") or "", columns_of(saved)
    columns = {"task": None} | recorded | {"solution": saved["solution"]}
    columns["option_texts"] = saved.get("option_texts") or list(options_in(question))  # format 2 recorded none
    return AnsweredRow(
        Place(saved["row"], saved.get("source", str(file)), saved["source_row" if "source_row" in saved else "row"]),
        question,
        saved["solution"],
        saved.get("asks_for_tags", False),
        prompt=[{"role": "user", "content": question}],
        columns=columns | {name: saved.get(name, []) for name in SIZE_COLUMNS},
        replies=[
            Reply.from_record(reply, file if file.is_dir() else file.parent)
            for reply in (saved, *saved.get("samples", ()))
        ],
        image_digest=saved.get("image_digest"),
        recorded_columns=recorded,
        reward_funcs=reward_funcs,
    )

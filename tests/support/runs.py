"""Run folders that no trainer wrote, of any size and health."""

import json
import random

from open_r1.evaluation import results
from tests.support import data

HEALTHY = {
    "rewards/accuracy_reward/mean": (0.3, 0.7),
    "rewards/format_reward/mean": (0.5, 1),
    "reward": (0.8, 1.7),
    "entropy": (1, 0.6),
    "frac_reward_zero_std": (0.1, 0.4),
    "completions/clipped_ratio": (0.1, 0.02),
    "completions/mean_length": (90, 120),
    "vllm/logprob_gap": (0.01, 0.012),
    "kl": (0, 0.05),
    "loss": (0, 0.002),
    "learning_rate": (1e-6, 0),
    "seconds/sampling": (3, 4),
    "seconds/update": (2, 2),
    "seconds/step": (5, 6),
}


def write_run(folder, steps=20, rows=5, groups=1, group_size=4, images=5, text=lambda rng: "", trends=(), **settings):
    """Row 0 is never solved. Another row is solved by as many completions as there have been epochs before."""
    for name in ("prompts", "rollouts", "images"):
        (folder / name).mkdir(parents=True)
    summary = {"trainer": "grpo", "steps": 2 * steps, "precision": "bf16 with fp32 master weights"}
    settings = {"format_version": 1, "learning_rate": 1e-6, "max_completion_length": 128, **settings}
    (folder / "run.json").write_text(json.dumps(settings | {"summary": summary}))
    trends = HEALTHY | dict(trends)
    logs = [
        {"step": step} | {name: a + (b - a) * min(1.5 * (step - 1) / steps, 1) for name, (a, b) in trends.items()}
        for step in range(1, steps + 1)
    ]
    data.write_jsonl(folder / "metrics.jsonl", logs)
    for image in range(images):
        data.picture((60, 40), image).resize((480, 320)).save(folder / "images" / f"{image}.png")
    prompts = [
        {"row": row, "question": f"Question {row}?", "solution": "3"}
        | {"images": [{"path": str(folder / "images" / f"{row % images}.png")}] if images else []}
        for row in range(rows)
    ]
    data.write_jsonl(folder / "prompts" / "train.jsonl", prompts)
    rng = random.Random(0)
    with (folder / "rollouts" / "train.jsonl").open("w") as file:
        for place in range(steps * groups):
            epoch, row = divmod(place, rows)
            for member in range(group_size):
                is_right = row > 0 and member < epoch + (rows > 100)
                completion = f"<think>{text(rng)}</think><answer>{3 if is_right else 4}</answer>"
                record = {"step": place // groups + 1, "row": row, "completion": completion}
                record |= {"completion_ids": [151_000] * (len(completion) // 4), "advantage": is_right - 0.5}
                record["rewards"] = {"accuracy_reward": float(is_right), "format_reward": 1.0}
                print(json.dumps(record), file=file)
    return folder


def with_metric(run, name, values):
    logs = data.read_jsonl(run / "metrics.jsonl")
    data.write_jsonl(run / "metrics.jsonl", [log | {name: value} for log, value in zip(logs, values, strict=True)])
    return run


def write_evaluation(folder, correct, total=10, tasks=(), **settings):
    """The first `correct` rows are right."""
    graded = {
        "solution": "3",
        "completion": "3",
        "answer": "3",
        "well_formed": True,
        "cut_off": False,
        "stopped": False,
    }
    predictions = [
        graded
        | {"row": row, "correct": row < correct, "rewards": {"accuracy_reward": float(row < correct)}}
        | ({"task": tasks[row % len(tasks)]} if tasks else {})
        for row in range(total)
    ]
    results.save(folder, predictions, {"sources": ["/data/test.jsonl"], "question_template": "think"} | settings)
    return folder


def write_scored_run(folder, correct_by_step, **settings):
    """A run with an evaluation of each of those steps' weights, in eval/."""
    write_run(folder, images=0, **{"format_version": 2, "output_dir": str(folder)} | settings)
    about = json.loads((folder / "run.json").read_text())
    about["summary"]["origin"] = {"name": "org/base", "weights": "start"}
    (folder / "run.json").write_text(json.dumps(about))
    digests = {step: f"{folder.name}-{step}" for step in correct_by_step}
    data.write_jsonl(folder / "weights.jsonl", [{"step": step, "weights": own} for step, own in digests.items()])
    for step, correct in correct_by_step.items():
        model = f"{folder}/checkpoint-{step}"
        write_evaluation(
            folder / "eval" / f"checkpoint-{step}", correct, model_name_or_path=model, weights=digests[step]
        )
    return folder

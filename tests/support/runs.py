"""Run folders that no trainer wrote, of any size and health."""

import json
import random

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

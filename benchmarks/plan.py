"""`open-r1 plan` against measured peaks: `python -m benchmarks.plan`. With `--table`, its figures for real models."""

import argparse
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.models import qwen2_5_vl, qwen2_vl
from benchmarks.processes import describe_machine, launch
from benchmarks.tables import markdown
from benchmarks.workloads import MAIN, TEACHER, WORKLOADS, Workload, save_model
from open_r1.cli.plan import main as plan
from open_r1.plan.estimate import LIBRARIES
from tests.support.data import read_jsonl, write_r1v_file

_KEEP = "--gradient_checkpointing=false"
_CLEVR = MAIN["clevr"]


@dataclass(frozen=True)
class Case:
    workload: Workload
    flags: str
    processes: int = 1
    trainer: str = "grpo"


CASES = {
    "clevr": Case(_CLEVR, _KEEP),
    "large, two micro-batches": Case(MAIN["large"], f"{_KEEP} --gradient_accumulation_steps=2"),
    "large, gradient checkpointing": Case(MAIN["large"], ""),
    "geoqa, two prompts": Case(MAIN["geoqa"], f"{_KEEP} --per_device_train_batch_size=2"),
    "clevr, unshared": Case(_CLEVR, f"{_KEEP} --share_prompt=false"),
    "clevr, LoRA": Case(_CLEVR, f"{_KEEP} --use_peft"),
    "clevr, a vocabulary of 151,936": Case(replace(_CLEVR, model="wide-vocabulary"), _KEEP),
    "clevr, bf16": Case(_CLEVR, f"{_KEEP} --bf16"),
    "clevr, DDP on 2": Case(_CLEVR, _KEEP, processes=2),
    "clevr, ZeRO-3 on 2": Case(_CLEVR, f"{_KEEP} --deepspeed=zero3", processes=2),
    "large, DPO": Case(MAIN["large"], _KEEP, trainer="dpo"),
    "clevr, G = 24, frozen tower": Case(_CLEVR, f"{_KEEP} --num_generations=24 --freeze_vision"),
    "large, SFT on two rows": Case(MAIN["large"], f"{_KEEP} --per_device_train_batch_size=2", trainer="sft"),
    "clevr, PPO": Case(_CLEVR, f"{_KEEP} --num_generations=4", trainer="ppo"),
    "clevr, distillation, a vocabulary of 151,936": Case(
        replace(WORKLOADS["distill"], model="wide-vocabulary"), _KEEP, trainer="distill"
    ),
    "Qwen3.5, large": Case(WORKLOADS["qwen3.5-large"], _KEEP),
    "Gemma 3, clevr": Case(WORKLOADS["gemma3-clevr"], _KEEP),
    "SmolVLM-256M, frozen tower": Case(Workload((480, 320), 16, model="smolvlm"), f"{_KEEP} --freeze_vision --beta=0"),
}


def compare(case: Case, folder: Path) -> tuple[float, float, float]:
    """The estimate, its libraries' part and the measured peak, in GB. The second step has the optimizer's state."""
    length = case.workload.completion_tokens
    save_model(folder / "model", case.workload)
    pair = {"chosen": "a" * length, "rejected": "b" * length}
    rows = write_r1v_file(folder / "data", [[case.workload.image_size]] * 4, lambda row: pair)
    flags = [
        f"--model_name_or_path={folder}/model",
        f"--dataset_name={rows}",
        f"--output_dir={folder}/run",
        "--use_cpu",
    ]
    flags += ["--question_template=direct", "--max_steps=2", "--logging_steps=1", "--save_strategy=no"]
    flags += [f"--teacher_model_name_or_path={folder / 'model' / TEACHER}"] * (case.trainer == "distill")
    if case.trainer in ("grpo", "ppo", "distill"):
        flags += [f"--max_completion_length={length}", f'--generation_kwargs={{"min_new_tokens": {length}}}']
        flags += ["--reward_funcs", "benchmarks.measure:varied_reward"]
    flags += ["--per_device_train_batch_size=1", *case.flags.split()]
    planned = json.loads(plan([*flags, f"--trainer={case.trainer}", f"--num_gpus={case.processes}", "--json"]))
    launch(case.processes, ["-m", "open_r1", case.trainer, *flags])
    return (
        planned["peak_gb"],
        LIBRARIES["cpu"] / 1e9,
        read_jsonl(folder / "run" / "metrics.jsonl")[-1]["peak_memory_gb"],
    )


def real_models() -> str:
    setups = {
        "1 GPU": "--num_gpus=1",
        "1 GPU, LoRA": "--num_gpus=1 --use_peft --dtype=bfloat16",
        "1 GPU, 4-bit LoRA": "--num_gpus=1 --use_peft --dtype=bfloat16 --load_in_4bit",
        "4 GPUs, ZeRO-3": "--num_gpus=4 --deepspeed=zero3",
        "8 GPUs, ZeRO-3": "--num_gpus=8 --deepspeed=zero3",
        "32 GPUs, ZeRO-3": "--num_gpus=32 --deepspeed=zero3",
    }
    configs = {"Qwen2-VL-2B": qwen2_vl(1), **{f"Qwen2.5-VL-{size}": qwen2_5_vl(size) for size in ("3B", "7B", "32B")}}
    rows = [["GB on each GPU", *setups]]
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            given = [f"--model_name_or_path={folder}", "--max_pixels=401408", "--json"]
            rows.append([name, *(f"{json.loads(plan(given + own.split()))['peak_gb']:.0f}" for own in setups.values())])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    flags = parser.parse_args()
    if flags.table:
        return print(real_models())
    print(f"{describe_machine()}\n\n{markdown([['', 'planned', 'measured', 'error', 'without the libraries']])}")
    for name in flags.cases:
        with tempfile.TemporaryDirectory() as folder:
            planned, libraries, measured = compare(CASES[name], Path(folder))
        errors = [f"{(planned - own) / (measured - own) - 1:+.0%}" for own in (0, libraries)]
        print(f"| {name} | {planned:.2f} GB | {measured:.2f} GB | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()

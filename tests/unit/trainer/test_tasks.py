"""Mixed tasks, from the YAML to the report; thinking models; and older command lines."""

import json
import re
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import trl
import yaml

from open_r1 import grpo_jsonl
from open_r1.cli import main, run_command
from open_r1.config.checks import check_whole_groups
from open_r1.modeling.checkpoint import PromptSettings
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sampling.sampler import Sampler
from open_r1.utils.errors import UsageError
from open_r1.utils.intervals import wilson_interval
from tests.support import data
from tests.support.training import make_trainer, metrics, rollouts, token_reward

TOKEN_REWARD = "tests.support.training:token_reward"
REWARDS = """
def parity(id, task, log_metric, log_extra, **columns):
    assert set(task) == {"parity"}
    log_metric("parity/called", 1)
    log_extra("id", id)
    return [float(own % 2) for own in id]
"""


@pytest.fixture
def mix(tmp_path):
    """Rows 0 to 3 have a reward of their own, 4 and 5 other weights, and 6 and 7 what the flags say."""
    folder = tmp_path / "mix"
    data.write_r1v_file(folder / "first", [[(56, 56)]] * 4, lambda row: {"id": row, "solution": None, "answer": None})
    data.write_r1v_file(folder / "second", [[]] * 4, lambda row: {"data_source": "heavy" if row < 2 else "plain"})
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "ask.txt").write_text("Number {id}: {question}\n")
    own = {"task": "parity", "question_template": "ask.txt", "reward_funcs": ["rewards.py:parity", TOKEN_REWARD]}
    content = {
        "datasets": [
            {"json_path": "first/train.jsonl", **own, "reward_weights": [1, 0.5]},
            {"json_path": "second/train.jsonl"},
        ],
        "tasks": {"heavy": {"reward_weights": [1, 3], "system_prompt": "Be brief."}},
    }
    (folder / "mix.yaml").write_text(yaml.safe_dump(content))
    return folder / "mix.yaml"


def command(name, *flags):
    return main([name, *map(str, flags)])


def results(folder):
    return json.loads((folder / "results.json").read_text())


def assert_weighted_by_task(run):
    records = rollouts(run)
    for row in range(8):
        group = [record for record in records if record["row"] == row]
        weight = 0.5 if row < 4 else 3 if row < 6 else 1
        rewards = [weight * token_reward([record["completion_ids"]])[0] for record in group]
        expected = [reward - statistics.fmean(rewards) for reward in rewards]
        assert [record["advantage"] for record in group] == pytest.approx(expected, abs=1e-5)
        assert {name for name, value in group[0]["rewards"].items() if value is not None} == {
            "parity" if row < 4 else "accuracy_reward",
            "token_reward",
        }


def test_a_mix_from_training_to_the_report(checkpoint, mix, tmp_path, capsys):
    run, given = tmp_path / "run", ["--dataset_name", mix, "--max_completion_length=4"]
    flags = ["--per_device_train_batch_size=8", "--num_generations=3", "--max_steps=1", "--logging_steps=1"]
    flags += [
        "--scale_rewards=none",
        "--eval_dataset_name",
        mix,
        "--held_out_overlap=keep",
        "--eval_strategy=steps",
        "--eval_steps=1",
    ]
    flags += ["--metric_for_best_model=task_mean_accuracy", "--reward_funcs", "accuracy", TOKEN_REWARD]
    assert command("grpo", "--model_name_or_path", checkpoint(), "--output_dir", run, *given, *flags) == 0
    assert_weighted_by_task(run)
    (logged,), (validated,) = metrics(run), data.read_jsonl(run / "eval_metrics.jsonl")
    mean = statistics.fmean(record["rewards"]["token_reward"] for record in rollouts(run))
    assert logged["rewards/token_reward/mean"] == pytest.approx(mean) and not [n for n in logged if "reward_2" in n]
    names = [f"tasks/parity/accuracy{end}" for end in ("", "_low", "_high")]
    assert (
        [logged[name] for name in names]
        == [validated[f"eval_{name}"] for name in names]
        == [0.5, *wilson_interval(2, 4)]
    )
    assert logged["task_mean_accuracy"] == validated["eval_task_mean_accuracy"] == pytest.approx(0.5 / 3)
    prompts = {record["row"]: record for record in data.read_jsonl(run / "prompts" / "train.jsonl")}
    assert (prompts[3]["id"], prompts[3]["task"], prompts[4]["task"]) == (3, "parity", "heavy")

    assert command("eval", "--model_name_or_path", run, "--output_dir", run / "eval", *given) == 0
    assert "  parity: 50.0% (2 of 4), 95% interval 15.0% to 85.0%\n" in capsys.readouterr().out
    scored = results(run / "eval")
    assert "Number 0: Row 0?" in scored["prompt"] and scored["accuracy"] == 2 / 8
    assert {name: (own["correct"], own["total"]) for name, own in scored["by_task"].items()} == {
        "heavy": (0, 2),
        "parity": (2, 4),
        "plain": (0, 2),
    }

    assert command("regrade", run / "eval") == 2 and "Pass --tasks" in capsys.readouterr().err
    tasks = json.dumps({"parity": {"reward_funcs": f"{mix.parent}/rewards.py:parity"}})
    assert command("regrade", run / "eval", "--tasks", tasks, "--output_dir", tmp_path / "again") == 0
    assert "0 verdicts changed" in capsys.readouterr().out
    assert command("compare", run / "eval", tmp_path / "again") == 0
    table = capsys.readouterr().out
    assert re.search(r"again: parity +\| 50.0% \(2/4\)", table) and re.search(r"again: mean over tasks \| 16.7%", table)
    assert "was not asked" not in table

    assert command("report", run) == 0
    page = (run / "report.html").read_text()
    assert page.count("with its 95% interval</span>") == 6
    assert '<td class="name task" colspan="4">parity</td>' in page

    plain = ["--model_name_or_path", run, "--output_dir", tmp_path / "plain", "--dataset_name"]
    plain.append(
        data.write_jsonl(tmp_path / "plain.jsonl", [{"problem": "Q", "solution": 1, "task": "parity", "id": 9}])
    )
    assert command("eval", *plain) == 2 and "was trained with" in capsys.readouterr().err
    assert command("eval", *plain, "--reward_funcs", "accuracy") == 0
    assert "Number 9: Q" in results(tmp_path / "plain")["prompt"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"a": {"reward_func": "iou"}}, "task a: unknown key reward_func. Did you mean reward_funcs?"),
        ({"a": {"reward_funcs": "iou", "reward_weights": [1, 2]}}, "reward_weights [1.0, 2.0], for 1 reward_funcs"),
        ({"a": {"question_template": "no mark"}}, "task a: --question_template 'no mark' is neither"),
        ({"a": {"reward_weights": "heavy"}}, "task a: could not convert"),
        (["a"], "must map names to values"),
    ],
)
def test_a_mistake_in_a_task_is_named(mix, tmp_path, capsys, tasks, message):
    (tmp_path / "tasks.yaml").write_text(yaml.safe_dump(tasks))
    assert command("check", "--dataset_name", mix, "--tasks", tmp_path / "tasks.yaml") == 2
    assert message in capsys.readouterr().err


def test_a_task_that_no_row_has_is_named(mix, capsys):
    assert command("check", "--dataset_name", mix, "--tasks", '{"haevy": {"reward_funcs": "anls"}}') == 0
    assert "has the task haevy" in capsys.readouterr().out


def test_rewards_get_whole_groups_and_need_not_take_them(checkpoint, tmp_path):
    seen = []

    def of_groups(group_index, solution, **columns):
        seen.extend(zip(group_index, solution, strict=True))
        return [0.0] * len(solution)

    def of_nothing_else(
        prompts, completions, completion_ids, trainer_state, log_extra, log_metric, solution, images, videos,
        original_image_sizes, seen_image_sizes,
    ):  # fmt: skip
        return [1.0] * len(solution)

    make_trainer(checkpoint(), tmp_path, rewards=[of_groups, of_nothing_else], shuffle_dataset=False).train()
    assert seen == [(0, "0")] * 4 + [(1, "1")] * 4
    split = trl.GRPOConfig(str(tmp_path), num_generations=4, per_device_train_batch_size=4, use_cpu=True, bf16=False)
    split.generation_batch_size = 2  # as each of two processes would hold it
    with pytest.raises(UsageError, match="of_groups takes group_index"):
        check_whole_groups(split, [of_groups])


def test_regrade_gives_a_reward_the_columns_whose_names_a_record_also_uses(checkpoint, tmp_path, capsys):
    rows = data.write_jsonl(
        tmp_path / "rows.jsonl", [{"problem": "Q", "answer": "7", "source": "book", "extra": {"n": 1}}]
    )
    (tmp_path / "own.py").write_text(
        "def own(answer, source, extra, **columns):\n"
        "    return [(answer, source, extra) == (['7'], ['book'], [{'n': 1}])]\n"
    )
    flags = ["--dataset_name", rows, "--output_dir", tmp_path / "eval", "--max_completion_length=2"]
    assert command("eval", "--model_name_or_path", checkpoint(), *flags) == 0
    assert command("regrade", tmp_path / "eval", "--reward_funcs", f"{tmp_path}/own.py:own") == 0
    assert "accuracy 100.0% (1 of 1)" in capsys.readouterr().out


def test_validation_leaves_out_rows_that_accuracy_cannot_grade(checkpoint, tmp_path):
    solutions = ["3", "[1, 2, 30, 40]", '{"hour": 3}', "the long way round " * 4]
    rows = data.dataset().remove_columns("solution").add_column("solution", solutions)
    make_trainer(checkpoint(), tmp_path, trainer_options={"eval_dataset": rows}).evaluate()
    scored = results(tmp_path / "validation" / "step-0")
    assert (scored["total"], scored["unscored"]) == (1, 3)


def test_a_table_says_when_its_lines_were_asked_differently(checkpoint, tmp_path, capsys):
    given = ["--model_name_or_path", checkpoint(), "--dataset_name", data.write_r1v_file(tmp_path, [[(56, 56)]])]
    given += ["--max_completion_length=2", "--output_dir"]
    base, trained = (shutil.copytree(checkpoint(), tmp_path / name) for name in ("base", "trained"))
    PromptSettings("direct").save(trained)
    assert command("eval", *given, tmp_path / "both", "--model_name_or_path", base, trained) == 0
    assert "trained was not asked as base was: question_template is 'direct', not 'think'." in capsys.readouterr().out
    assert command("eval", *given, tmp_path / "small", "--max_pixels=4000", "--max_completion_length=3") == 0
    assert command("compare", tmp_path / "both" / "base", tmp_path / "small") == 0
    assert "max_pixels is 4000, not unset; max_completion_length is 3, not 2." in capsys.readouterr().out


def test_a_thinking_model_earns_the_format_and_its_unfinished_thinking_is_no_answer(checkpoint, tmp_path, monkeypatch):
    model = Path(shutil.copytree(checkpoint(), tmp_path / "model"))
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(template.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    encoder, sample = find_checkpoint(str(model)).encoder(), Sampler.sample
    finished = encoder.encode_reply([], "<think>So 0.</think><answer>0</answer>")

    def replying(self, *arguments, **options):
        groups = sample(self, *arguments, **options)
        return [
            replace(own, completions=[finished[:5], finished][: len(own.completions)], entropies=None) for own in groups
        ]

    monkeypatch.setattr(Sampler, "sample", replying)
    given = ["--model_name_or_path", model, "--dataset_name", data.write_r1v_file(tmp_path / "data", [[]])]
    given += ["--max_completion_length=40", "--output_dir"]
    assert command("grpo", *given, tmp_path / "run", "--num_generations=2", "--max_steps=1") == 0
    assert [(record["completion"], *record["rewards"].values()) for record in rollouts(tmp_path / "run")] == [
        ("<think>\nSo 0.", 0, 0),
        ("<think>\nSo 0.</think><answer>0</answer>", 1, 1),
    ]
    assert command("eval", *given, tmp_path / "eval") == 0
    assert (results(tmp_path / "eval")["correct"], results(tmp_path / "eval")["unanswered"]) == (0, 1)


def test_an_sft_config_with_older_names_runs(checkpoint, tmp_path):
    config = {
        "model_name_or_path": checkpoint(),
        "dataset_name": data.write_r1v_file(tmp_path / "data", [[(56, 56)]] * 2),
    }
    config |= {"torch_dtype": "float32", "dataset_configs": ["all"], "preprocessing_num_workers": 8, "packing": True}
    config |= {"do_eval": True, "eval_strategy": "no", "max_seq_length": 4096, "warmup_ratio": 0.1, "max_steps": 1}
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(config))
    assert (
        command("sft", "--config", tmp_path / "sft.yaml", "--output_dir", tmp_path / "run", "--max-seq-length=999") == 0
    )
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (run["dtype"], run["max_length"], run["warmup_steps"]) == ("float32", 999, 0.1)


def test_a_grounding_command_of_vlm_r1_runs(checkpoint, tmp_path):
    turns = [{"from": "human", "value": "<image>Find it."}, {"from": "gpt", "value": [5, 5, 30, 30]}]
    data.picture((56, 56)).save(tmp_path / "0.png")
    rows = data.write_jsonl(tmp_path / "rec.jsonl", [{"id": 1, "image": "0.png", "conversations": turns}])
    flags = (
        f"--model_name_or_path {checkpoint('qwen2_5_vl')} --output_dir {tmp_path / 'run'} --data_file_paths {rows} "
        f"--image_folders {tmp_path} --dataset-name unused --use_vllm False --resume_from_checkpoint True "
        "--task_type rec "
        "--is_reward_customized_from_vlm_module True --reward_funcs accuracy format --freeze_vision_modules true "
        "--per_device_train_batch_size 4 --num_generations 4 --max_completion_length 4 --max_steps 1 "
        "--attn_implementation flash_attention_2"
    )
    assert run_command(grpo_jsonl.main, flags.split()) == 0
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (run["freeze_vision"], run["per_device_train_batch_size"], run["question_template"]) == (True, 1, "box")
    assert list(rollouts(tmp_path / "run")[0]["rewards"]) == ["iou_reward", "format_reward"]


def test_all_unknown_settings_are_listed_at_once(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("lerning_rate: 1\nfrobnicate: 2\n")
    assert command("grpo", "--config", tmp_path / "config.yaml", "--max_stepz", "1", "--twiddle") == 2
    assert re.findall(r"[Uu]nknown \w+ ([\w-]+)", capsys.readouterr().err) == [
        "lerning_rate",
        "frobnicate",
        "--max_stepz",
        "--twiddle",
    ]

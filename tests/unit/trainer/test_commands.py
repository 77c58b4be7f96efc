"""`open-r1 grpo`, called as a user would, in this process."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file

from open_r1.cli import COMMANDS, main
from open_r1.trainer import GRPOConfig, PPOConfig, Qwen2VLGRPOTrainer
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.training import make_trainer, metrics, rollouts, token_reward

REWARDS = ["--reward_funcs", "accuracy", "format", "tests.support.training:token_reward"]
SMALL = ["--num_generations=2", "--max_completion_length=5", "--per_device_train_batch_size=2", "--logging_steps=1"]


@pytest.fixture
def rows_file(tmp_path):
    return data.write_r1v_file(tmp_path / "data", [*data.MIXED_SIZES, [(60, 60)]])


@pytest.fixture
def grpo(checkpoint, rows_file, tmp_path):
    given = ["--model_name_or_path", checkpoint(), "--dataset_name", rows_file, "--output_dir", str(tmp_path / "run")]
    return lambda *flags: main(["grpo", *given, *SMALL, *REWARDS, "--num_train_epochs=1", *map(str, flags)])


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_run_can_be_followed_and_leaves_its_files(grpo, rows_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DEBUG_MODE", "true")
    monkeypatch.setenv("LOG_PATH", str(tmp_path / "debug.txt"))
    assert grpo("--num_train_epochs=2", "--hub_token=SECRET", "--disable_tqdm=false") == 0
    out, err = capsys.readouterr()
    assert out == f"Trained for 4 steps. The model is in {tmp_path / 'run'}\n"
    for said in ("5 to train on; 1 left over", "2 prompts, 4 completions", "trainable", "1 × cpu", "SDPA", "4/4"):
        assert said in err

    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (run["format_version"], run["per_device_train_batch_size"], run["beta"], run["loss_type"]) == (
        2,
        2,
        0.04,
        "grpo",
    )
    assert run["versions"]["trl"] == trl.__version__ and "SECRET" not in json.dumps(run)
    assert [record["step"] for record in metrics(tmp_path / "run")] == [1, 2, 3, 4]
    records = rollouts(tmp_path / "run")
    assert [record["step"] for record in records] == sorted([1, 2, 3, 4] * 4)
    assert list(records[0]["rewards"]) == ["accuracy_reward", "format_reward", "token_reward"]
    prompts = data.read_jsonl(tmp_path / "run" / "prompts" / "train.jsonl")
    assert sorted(prompt["row"] for prompt in prompts) == sorted({record["row"] for record in records})
    for prompt in prompts:
        assert (prompt["source"], prompt["question"]) == (rows_file, f"Row {prompt['row']}?")
        assert all(image["path"].startswith(str(tmp_path / "data" / str(prompt["row"]))) for image in prompt["images"])
    assert (tmp_path / "debug.txt").read_text().count("Solution: <answer>") == 16


def test_run_json_repeats_the_run(grpo, tmp_path):
    flags = ["--generation_batch_size=4", "--learning_rate=1e-3", "--generation_kwargs", '{"min_new_tokens": 2}']
    assert grpo(*flags, "--max_pixels=5000", "--question_template=direct", "--gradient_checkpointing=false") == 0
    assert main(["grpo", "--config", str(tmp_path / "run" / "run.json"), "--output_dir", str(tmp_path / "again")]) == 0
    assert rollouts(tmp_path / "again") == rollouts(tmp_path / "run")
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"), rtol=0, atol=0)


def test_a_yaml_config_sets_any_flag_and_the_command_line_wins(grpo, tmp_path):
    text = (
        "learning_rate: 1e-5\r\nsave_strategy: no\r\nnum_generations: 6\r\nreward_weights: [1, 0, 2]\r\nbf16: yes\r\n"
    )
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8-sig")
    assert grpo("--config", tmp_path / "c.yaml") == 0
    run = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (run["learning_rate"], run["save_strategy"], run["num_generations"], run["bf16"]) == (1e-5, "no", 2, True)


def test_another_run_is_replaced_only_when_asked(grpo, tmp_path, capsys):
    assert grpo("--save_only_model") == 0
    assert grpo("--max_steps=1") == 2
    assert "already holds a run" in capsys.readouterr().err
    assert grpo("--resume_from_checkpoint=true") == 2
    assert "holds weights only" in capsys.readouterr().err
    assert grpo("--overwrite_output_dir", "--loss_type=typo") == 2
    assert grpo("--overwrite_output_dir", "--model_name_or_path", tmp_path / "run" / "checkpoint-2") == 2
    assert len(metrics(tmp_path / "run")) == 2
    assert grpo("--max_steps=1", "--overwrite_output_dir", "--use_peft") == 0
    assert not (tmp_path / "run" / "model.safetensors").exists()
    assert len(metrics(tmp_path / "run")) == 1
    assert [folder.name for folder in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-1"]


def test_lora_and_an_evaluation_file(grpo, rows_file, tmp_path):
    assert grpo("--use_peft", "--do_eval", "--eval_dataset_name", rows_file, "--held_out_overlap=keep") == 0
    assert all("language_model" in name for name in load_file(tmp_path / "run" / "adapter_model.safetensors"))
    assert [record["step"] for record in data.read_jsonl(tmp_path / "run" / "eval_metrics.jsonl")] == [2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_generation 4", "Unknown flag --num_generation. Did you mean --num_generations?"),
        ("--num_generations many", "--num_generations: invalid int value"),
        ("--num_generations 1", "Use 2 or more"),
        ("--loss_type ppo", "--loss_type cannot be ppo. Use one of grpo,"),
        ("--temperature 0", "--temperature is 0.0"),
        ("--dtype half", "--dtype: invalid choice"),
        ("--attn_implementation flash", "--attn_implementation flash is not supported"),
        ("--logit_computation_mini_batch_size -1", "--logit_computation_mini_batch_size is -1"),
        ("--generation_batch_size 3", "must be a multiple of 2"),
        ("--generation_batch_size 2 --steps_per_generation 1", "steps_per_generation"),
        ('--generation_kwargs {"temperature":0.5}', "set it with --temperature"),
        ('--generation_kwargs {"topk":5}', "cannot set topk"),
        ("--generation_kwargs {broken", "--generation_kwargs"),
        ("--reward_weights 1", "--reward_weights has 1 values for 3"),
        ("--reward_funcs acc", "unknown reward acc"),
        ("--reward_funcs tests.support.training:rollouts", "rollouts cannot be called: missing a required argument"),
        ("--lora_r 8", "--lora_r has no effect without --use_peft"),
        ('--generation_kwargs {"do_sample":false}', "cannot set do_sample"),
        ('--gradient_checkpointing_kwargs {"offload":true}', "cannot set offload"),
        ("--router_aux_loss_coef 0.1", "qwen2_vl is not a mixture of experts"),
        ("--eval_on_start", "set --dataset_test_split or --eval_dataset_name"),
        ("--save_strategy best", "needs --metric_for_best_model"),
        ("--metric_for_best_model acuracy", "Did you mean accuracy"),
        ("--max_bad_rows 5", "a share from 0 to 1"),
        ("--report_to wandbb", "--report_to"),
        ("--question_template {q}", "--question_template"),
        ("--dataset_streaming", "--dataset_streaming cannot be honoured"),
        ("--sync_ref_model --beta 0", "--sync_ref_model needs a reference model"),
        ("--deepspeed absent.json", "--deepspeed absent.json does not exist"),
        ("--config absent.yaml", "Cannot read absent.yaml"),
        ("--model_name_or_path ./absent", "--model_name_or_path ./absent is not a folder"),
        ("--dataset_name absent.jsonl", "absent.jsonl does not exist"),
        ("--image_folder .", "row 0 of"),
        ("--resume_from_checkpoint absent", "absent is not a complete checkpoint"),
        ("--eval_strategy steps", "set --dataset_test_split or --eval_dataset_name"),
        ("--gradient_accumulation_steps 3", "5 usable rows, and one step needs 6"),
        ("--max_prompt_length 5", "longer than --max_prompt_length 5. The shortest needs"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(grpo, no_weights_load, capsys, flags, message):
    assert grpo(*flags.split()) == 2
    out, err = capsys.readouterr()
    assert not out and message in err.rpartition("error: ")[2]


def test_trls_own_rollouts_are_refused_by_name(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="rollout_func"):
        make_trainer(checkpoint(), tmp_path, trainer_options={"rollout_func": print})


def test_a_stream_is_refused_by_name(checkpoint, tmp_path):
    with pytest.raises(UsageError, match=r"train_dataset.* not IterableDataset"):
        make_trainer(checkpoint(), tmp_path, datasets.Dataset.from_dict({"prompt": ["a"]}).to_iterable_dataset())


def test_batch_sizes_count_prompts_in_our_config_alone(checkpoint, tmp_path):
    flags = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2, "max_steps": 1}
    for kind, completions in ((GRPOConfig, 8), (trl.GRPOConfig, 4)):
        args = kind(str(tmp_path), use_cpu=True, bf16=False, **flags)
        assert args.to_dict()["per_device_train_batch_size"] == 4
        Qwen2VLGRPOTrainer(checkpoint(), token_reward, args, data.dataset()).train()
        assert len(rollouts(tmp_path)) == completions
    repeat = ["--config", str(tmp_path / "run.json"), "--dataset_name", data.write_r1v_file(tmp_path / "d", [[], []])]
    assert main(["grpo", *repeat, "--output_dir", str(tmp_path / "again")]) == 0
    assert len(rollouts(tmp_path / "again")) == 4


def test_the_module_exits_with_status_2_and_no_traceback():
    done = subprocess.run([sys.executable, "-m", "open_r1.grpo", "--typo"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Unknown flag --typo" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "launch"])  # which has torchrun's
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    out = capsys.readouterr().out
    explained = [line for line in out.partition("other flags")[0].splitlines() if line.startswith("  --")]
    assert f"usage: open-r1 {command}" in out and len(explained) <= 14
    assert "other flags" not in out or (len(explained) >= 12 and all(len(line.split()) > 2 for line in explained))
    assert main([command, "--hepl"]) == 2 and "Did you mean --help?" in capsys.readouterr().err


def test_help_explains_any_flag_by_a_word_of_its_name(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["grpo", "--help", "frames"])
    out = " ".join(capsys.readouterr().out.split())
    assert "evenly spread" in out and "(default: 32)" in out and "--beta" not in out


def test_a_mistyped_required_flag_gets_its_suggestion(capsys):
    assert main(["eval", "--model_name_or_pth", "M", "--output_dir=O"]) == 2
    assert "Did you mean --model_name_or_path?" in capsys.readouterr().err


def test_the_list_of_commands_loads_no_large_library_and_those_without_a_model_no_torch():
    """Which is why they start at once."""
    code = "import sys, open_r1.cli as cli; cli.main([]); assert not {'numpy', 'PIL', 'yaml'} & set(sys.modules)"
    code += "; from open_r1.cli import check, compare, regrade, report; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (GRPOConfig, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}),
        (GRPOConfig, {"generation_batch_size": 4, "num_iterations": 2}),
        (PPOConfig, {"num_generations": 2, "num_mini_batches": 3, "gradient_accumulation_steps": 2}),
    ],
)
@pytest.mark.parametrize("change", [{"beta": 0.1}, {"num_generations": 4}, {"per_device_eval_batch_size": 64}], ids=str)
def test_replacing_a_field_of_a_config_is_like_building_it_anew(tmp_path, kind, given, change):
    first = pickle.loads(pickle.dumps(kind(str(tmp_path), **given)))
    replaced, anew = dataclasses.replace(dataclasses.replace(first), **change), kind(str(tmp_path), **given | change)
    counts = [
        field.name for field in dataclasses.fields(kind) if type(field.default) is int or "generation" in field.name
    ]
    assert [getattr(replaced, name) for name in counts] == [getattr(anew, name) for name in counts]
    assert replaced.to_dict() == anew.to_dict()


def test_gemma_4_must_have_one_pad_token(checkpoint, job, tmp_path, no_weights_load, capsys):
    job.model = shutil.copytree(checkpoint("gemma4"), tmp_path / "model")
    config = json.loads((job.model / "config.json").read_text())
    config["text_config"]["pad_token_id"] = 7
    (job.model / "config.json").write_text(json.dumps(config))
    assert job() == 2 and "and 7 in config.json" in capsys.readouterr().err

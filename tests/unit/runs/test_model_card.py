"""A saved model's card, and TensorBoard."""

import json
import re

import pytest
from huggingface_hub import ModelCard
from PIL import Image

from open_r1.cli import main
from tests.support import data

TRAINED_WITH = ['--question_template=Say ```\n"it" | {question}', "--system_prompt=Be brief.", "--max_steps=2"]


def run_snippet(folder, capsys):
    (code,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text(), re.S | re.M)
    capsys.readouterr()
    exec(code, {})
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_vl", "--max_pixels=3136"),
        ("qwen2_vl", "--use_peft"),
        ("smolvlm", "--max_pixels=1024"),
        ("llama", ""),
        ("qwen3_5", '--chat_template_kwargs={"enable_thinking":false}'),
        ("gemma3", ""),
    ],
)
def test_a_cards_snippet_gives_the_same_answer(job, checkpoint, tmp_path, capsys, generate, family, flags):
    job.model, images = checkpoint(family), [] if family == "llama" else ["--image", tmp_path / "white.png"]
    job.rows = job.rows if images else data.write_r1v_file(tmp_path / "text", [[]] * 4)
    Image.new("RGB", (256, 256), "white").save(tmp_path / "white.png")
    assert job(*TRAINED_WITH, *flags.split()) == 0
    folders = [job.folder, job.folder / "checkpoint-2"]
    if "peft" in flags:
        folders.append(tmp_path / "merged")
        assert main(["merge", f"--model_name_or_path={job.folder}", f"--output_dir={folders[-1]}"]) == 0
    # The file has the answer unstripped, and a random Gemma writes only line breaks.
    generate(job.folder, "--question=Row 0?", *images, f"--output_dir={tmp_path}/asked")
    expected = data.read_jsonl(tmp_path / "asked/answers.jsonl")[0]["completion"]
    for folder in folders:
        card = ModelCard.load(folder / "README.md")
        assert expected and run_snippet(folder, capsys) == expected and f"'{folder}'" in card.text
        assert card.data.pipeline_tag == ("image-text-to-text" if images else "text-generation")
        assert card.data.library_name == ("peft" if (folder / "adapter_config.json").exists() else "transformers")
        assert "GRPO for 2 steps" in card.text and "token_reward × 1" in card.text and card.data.base_model is None


@pytest.mark.parametrize("command", ["sft", "reward-model"])
def test_other_trainers_write_cards_too(job, capsys, command):
    job.command = command
    assert job("--max_steps=1", "--save_strategy=no", "--do_eval", f"--eval_dataset_name={job.rows}") == 0
    text = (job.folder / "README.md").read_text()
    assert run_snippet(job.folder, capsys) and "| validation rows | during training, at step 1 |" in text
    assert "| rewards |" not in text and ("pairs ranked right" in text) == (command == "reward-model")


def test_a_card_gains_its_scores_and_a_users_readme_stays(job, tmp_path):
    assert job("--max_steps=2", "--eval_strategy=steps", "--eval_steps=1", f"--eval_dataset_name={job.rows}") == 0
    card = job.folder / "README.md"
    card.write_text(card.read_text() + "\nMy own words.\n")
    for _ in range(2):
        assert job.evaluate(tmp_path / "eval") == 0
    accuracy = json.loads((tmp_path / "eval/results.json").read_text())["accuracy"]
    (line,) = (line for line in card.read_text().splitlines() if "data/train.jsonl, 6 rows" in line)
    assert f"accuracy {accuracy:.1%}" in line and "max_completion_length 2" in line
    assert re.findall(r"during training, at step (\d)", card.read_text()) == ["2"] and "My own" in card.read_text()

    card.write_text("Mine alone.")
    assert job.resume("--max_steps=3") == job.evaluate(tmp_path / "eval") == 0 and card.read_text() == "Mine alone."


def test_tensorboard_gets_the_metrics(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert job("--max_steps=2", "--report_to=tensorboard", "--save_strategy=no") == 0
    (file,) = job.folder.rglob("events.out.tfevents.*")
    logged = [event.value for event in EventAccumulator(str(file)).Reload().Scalars("train/reward")]
    assert logged == pytest.approx([line["reward"] for line in data.read_jsonl(job.folder / "metrics.jsonl")])

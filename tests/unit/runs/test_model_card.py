"""A saved model's card, and TensorBoard."""

import contextlib
import json
import re
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file
from transformers import GenerationMixin

from open_r1.cli import main
from open_r1.evaluation.describing import card_cells
from open_r1.runs import card_edits, model_card
from tests.support import data
from tests.support.jobs import write_rows

TRAINED_WITH = ['--question_template=Say ```\n"it" | {question}', "--system_prompt=Be brief.", "--max_steps=2"]


def run_snippet(folder, capsys):
    (code,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text(), re.S | re.M)
    capsys.readouterr()
    with contextlib.chdir(folder):
        exec(code, {})
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_vl", "--max_pixels=3136"),
        ("qwen2_vl", "--use_peft"),
        ("qwen2_vl", "--use_peft --load_in_4bit"),
        ("smolvlm", "--max_pixels=1024"),
        ("llama", ""),
        ("qwen3_5", '--chat_template_kwargs={"enable_thinking":false}'),
        ("gemma3", ""),
    ],
)
def test_a_cards_snippet_gives_the_same_answer(job, checkpoint, tmp_path, capsys, monkeypatch, generate, family, flags):
    if "4bit" in flags:  # that kernel needs wider layers
        monkeypatch.setattr(pytest.importorskip("bitsandbytes").nn.modules, "has_avx512bf16", lambda: False)
    job.model, images = checkpoint(family), [] if family == "llama" else ["--image", tmp_path / "white.png"]
    job.rows = job.rows if images else data.write_r1v_file(tmp_path / "text", [[]] * 4)
    Image.new("RGB", (256, 256), "white").save(tmp_path / "white.png")
    assert job(*TRAINED_WITH, *flags.split()) == 0
    folders = [job.folder, job.folder / "checkpoint-2"]
    if "peft" in flags:
        folders.append(tmp_path / "merged")
        assert main(["merge", f"--model_name_or_path={job.folder}", f"--output_dir={folders[-1]}"]) == 0
    # The file has the answer unstripped, and a random Gemma writes only line breaks.
    generate(job.folder, "--question=Your question?", *images, f"--output_dir={tmp_path}/asked")
    expected = data.read_jsonl(tmp_path / "asked/answers.jsonl")[0]["completion"]
    for folder in folders:
        card = ModelCard.load(folder / "README.md")
        assert expected and run_snippet(folder, capsys) == expected
        assert card.data.pipeline_tag == ("image-text-to-text" if images else "text-generation")
        assert card.data.library_name == ("peft" if (folder / "adapter_config.json").exists() else "transformers")
        assert "GRPO for 2 steps" in card.text and "token_reward × 1" in card.text and card.data.base_model is None


class White:
    """What an agent's snippet shows, until its reader puts an environment in."""

    def reset(self):
        return Image.new("RGB", (256, 256), "white")

    def step(self, text):
        return self.reset(), len(text) % 2, False


class Words:
    def reset(self):
        return "Your observation."

    def step(self, text):
        return self.reset(), len(text) % 2, False


@pytest.mark.parametrize(("family", "kind", "flags"), [("qwen2_vl", White, ["--keep_images=2"]), ("llama", Words, [])])
def test_an_agents_snippet_plays_its_turns(checkpoint, tmp_path, capsys, monkeypatch, family, kind, flags):
    game, run = f"--environment={__name__}:{kind.__name__}", tmp_path / "run"
    given = [
        f"--model_name_or_path={checkpoint(family)}",
        f"--output_dir={run}",
        "--max_steps=1",
        "--num_generations=2",
    ]
    assert main(["grpo", *given, game, "--max_turns=4", "--max_turn_length=3", *flags]) == 0
    given = [f"--model_name_or_path={run}", "--dataset_name=seeds:0-0", f"--output_dir={tmp_path / 'eval'}"]
    assert main(["eval", *given, game]) == 0
    (played,), seen, generate = data.read_jsonl(tmp_path / "eval/predictions.jsonl"), [], GenerationMixin.generate

    def noting(model, **inputs):
        seen.append(len(inputs.get("image_grid_thw", ())))
        return generate(model, **inputs)

    monkeypatch.setattr(GenerationMixin, "generate", noting)
    assert run_snippet(run, capsys).startswith(played["turns"][1]["text"] + "\n")
    assert seen == ([1, 2, 2, 2] if flags else [0] * 4)


def test_a_whole_model_is_handed_on_in_16_bits_with_its_card(job, tmp_path, capsys):
    assert job("--max_steps=2") == 0
    merging = ["merge", f"--model_name_or_path={job.folder}", f"--output_dir={tmp_path / 'half'}"]
    assert main(merging) == 2 and "add --dtype bfloat16" in capsys.readouterr().err
    assert main([*merging, "--dtype=bfloat16"]) == 0
    whole, half = (load_file(folder / "model.safetensors") for folder in (job.folder, tmp_path / "half"))
    torch.testing.assert_close(half, {name: weight.bfloat16() for name, weight in whole.items()}, rtol=0, atol=0)
    card = (tmp_path / "half/README.md").read_text()
    assert "GRPO for 2 steps" in card and "LoRA" not in card and run_snippet(tmp_path / "half", capsys)


@pytest.mark.parametrize("command", ["sft", "reward-model"])
def test_other_trainers_write_cards_too(job, capsys, command):
    job.command = command
    assert job("--max_steps=1", "--save_strategy=no", "--do_eval", f"--eval_dataset_name={job.held_out}") == 0
    text = (job.folder / "README.md").read_text()
    assert run_snippet(job.folder, capsys) and "| validation rows | during training, at step 1 |" in text
    assert "| rewards |" not in text and ("pairs ranked right" in text) == (command == "reward-model")


def test_a_card_gains_its_scores_and_a_users_readme_stays(job, tmp_path):
    assert job("--max_steps=2", "--eval_strategy=steps", "--eval_steps=1", f"--eval_dataset_name={job.held_out}") == 0
    card = job.folder / "README.md"
    card.write_text(card.read_text() + "\nMy own words.\n")
    for _ in range(2):
        assert job.evaluate(tmp_path / "eval") == 0
    accuracy = json.loads((tmp_path / "eval/results.json").read_text())["accuracy"]
    (line,) = (line for line in card.read_text().splitlines() if "| train.jsonl, 6 rows" in line)
    assert f"accuracy {accuracy:.1%}" in line and "max_completion_length 2" in line
    assert re.findall(r"during training, at step (\d)", card.read_text()) == ["2"] and "My own" in card.read_text()

    card.write_text("Mine alone.")
    assert job.resume("--max_steps=3") == job.evaluate(tmp_path / "eval") == 0 and card.read_text() == "Mine alone."


def test_cards_and_manifests_hold_no_data_and_no_paths(job, tmp_path, monkeypatch):
    job.rows = write_rows(tmp_path / "clients", lambda row: {"task": "SECRET", "problem": "SECRET?"})
    (tmp_path / "clients/mine.py").write_text("def mine(completions, **_): return [len(str(c)) for c in completions]")
    monkeypatch.chdir(tmp_path)
    rewards = f"--reward_funcs={tmp_path}/clients/mine.py:mine"
    flags = ["--use_peft", rewards, "--dataset_name=clients/train.jsonl", "--vllm_server_host=SECRET.example"]
    assert job(*flags, "--max_steps=1") == job.resume(*flags, "--max_steps=2", f"--dataset_name={job.rows}") == 0
    assert main(["merge", f"--adapter={job.folder}", "--output_dir=merged"]) == 0
    for model in ("run", "merged"):
        scoring = [f"--model_name_or_path={model}", f"--dataset_name={job.rows}", f"--output_dir=eval-{model}"]
        assert main(["eval", *scoring, rewards]) == 0
        assert "| train.jsonl, 6 rows" in (tmp_path / model / "README.md").read_text()
    for file in (*job.folder.rglob("README.md"), job.folder / "final_model.json", *(tmp_path / "merged").iterdir()):
        assert not re.findall(f"SECRET|clients|{tmp_path.parent.name}".encode(), file.read_bytes()), file


def test_a_finished_run_is_still_known_by_its_manifest(job, tmp_path, capsys):
    flags = ["--max_steps=1", "--resume_from_checkpoint=auto"]
    assert job(*flags) == job(*flags) == job(*flags, f"--model_name_or_path={job.folder}/checkpoint-1") == 0
    assert capsys.readouterr().err.count(f"change nothing: model_name_or_path {job.model} →") == 1
    (job.folder / "run.json").unlink()
    assert job(*flags) == 0 and "change nothing" not in capsys.readouterr().err


def test_saving_again_keeps_the_edits_and_renews_the_rest(job, tmp_path):
    assert job("--max_steps=2") == job.evaluate(tmp_path / "eval") == 0
    card, of_checkpoint = job.folder / "README.md", job.folder / "checkpoint-2/README.md"
    edits = {"tags:\n": "license: mit\ntags:\n", "# run\n": "# Counter\n\nIt counts.\n", "| `seed` | 42 |\n": ""}
    text = card.read_text()
    for old, new in edits.items():
        text = text.replace(old, new)
    card.write_text(text + "\n## Credit\n", newline="\r\n")
    of_checkpoint.write_text(of_checkpoint.read_text() + "My best.")
    for steps in (3, 4):
        assert job.resume(f"--max_steps={steps}", "--save_total_limit=1") == 0
        text = card.read_text()
        assert ModelCard(text).data.license == "mit" and "# Counter\n\nIt counts.\n" in text and "## Credit" in text
        assert "# run" not in text and "`seed`" not in text and "greedy" not in text  # that score was of other weights
        assert re.findall(r"(?:GRPO for|at step) (\d)", text) == [str(steps)] * 2
    assert [file.name for file in of_checkpoint.parent.iterdir()] == ["README.md"]
    assert job("--max_steps=1", "--overwrite_output_dir") == 0 and "Counter" not in card.read_text()
    assert [file.read_text() for file in job.folder.glob("abandoned/*/README.md")] == [text]


def test_an_older_card_is_kept_beside_the_new_one(job):
    assert job("--max_steps=1") == 0
    older = "---\ntags:\n- generated_from_trainer\n---\nRow 0? My own words.\n"
    (job.folder / "README.md").write_text(older)
    assert job.resume("--max_steps=2") == 0 and (job.folder / "README.earlier.md").read_text() == older
    assert "Row 0?" not in (job.folder / "README.md").read_text()


CARD = model_card.ModelCard("base", {}, takes_images=False, end_tokens=[0], method="GRPO", step=1)
SCORED = {"sources": ["/data/docvqa/test.jsonl"], "total": 8, "correct": 4, "rows_digest": "a" * 16}
ANLS = {"metric": "anls", "score": 0.625}


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ({}, "accuracy 50.0% (95% interval 21.5% to 78.5%)"),
        ({"skipped_rows": [{}, {}]}, "accuracy 50.0% (95% interval 21.5% to 78.5%); 2 bad rows left out of the total"),
        (ANLS, "anls 62.5% (95% interval 30.6% to 86.3%)"),
        (
            ANLS | {"skipped_rows": [{}] * 3},
            "anls 62.5% (95% interval 30.6% to 86.3%); 3 bad rows left out of the total",
        ),
        (
            ANLS | {"skipped_rows": [{}], "failed_rows": 1},
            "anls 62.5% (95% interval 30.6% to 86.3%); 1 bad row counted as wrong",
        ),
    ],
)
def test_a_score_has_its_metrics_name_and_says_what_it_lacks(tmp_path, results, words):
    CARD.write(tmp_path, "run")
    model_card.add_score(tmp_path, card_cells(SCORED | results), "first")
    assert f"| {words} <!--" in card_edits.read(tmp_path) and "docvqa" not in card_edits.read(tmp_path)


def test_a_card_keeps_names_on_the_hub(tmp_path):
    cached = "/home/me/.cache/huggingface/hub/models--Qwen--Qwen2-VL-2B/snapshots/abc123"
    replace(CARD, base_model=cached, data=["us/rows", "/home/me/rows", "me/rows.jsonl"]).write(tmp_path, "run")
    model_card.add_score(tmp_path, card_cells(SCORED | {"sources": ["us/rows[val]"]}), "first")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.datasets) == ("Qwen/Qwen2-VL-2B", ["us/rows"])
    assert "| us/rows\\[val], 8 rows" in card.text and "me/" not in card.text


def test_scores_stay_with_their_weights_and_files_of_one_name_stay_apart(tmp_path):
    CARD.write(tmp_path, "run")
    for digest in ("a", "b", "a"):
        model_card.add_score(tmp_path, card_cells(SCORED | {"rows_digest": digest * 16}), "first")
    scored, later = card_edits.read(tmp_path), replace(CARD, step=2).text("run")
    assert scored.count("test.jsonl") == 2 and not card_edits.is_edited(scored)
    assert card_edits.carried_over(scored, CARD.text("run"), "first") == scored
    assert card_edits.carried_over(scored, later, "second") == later


def test_tensorboard_gets_the_metrics(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert job("--max_steps=2", "--report_to=tensorboard", "--save_strategy=no") == 0
    (file,) = job.folder.rglob("events.out.tfevents.*")
    logged = [event.value for event in EventAccumulator(str(file)).Reload().Scalars("train/reward")]
    assert logged == pytest.approx([line["reward"] for line in data.read_jsonl(job.folder / "metrics.jsonl")])

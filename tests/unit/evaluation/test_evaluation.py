"""`open-r1 eval`, `compare` and `regrade`, and validation during training."""

import itertools
import json
import math
import shutil
from unittest.mock import Mock

import datasets
import peft
import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.dataset import checking
from open_r1.evaluation.answering import Answerer
from open_r1.rewards import builtin
from open_r1.utils.intervals import mcnemar_p, pass_at, wilson_interval
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.evaluations import SIZES, predictions, regraded, results
from tests.support.launching import free_port, run


def validating_on(training_rows, every):
    held_out = ["--eval_dataset_name", training_rows, "--held_out_overlap=keep"]
    return [*held_out, "--eval_strategy=steps", f"--eval_steps={every}"]


def plain_completions(model, processor, rows):
    suppressed = [model.config.image_token_id, model.config.video_token_id]
    return [plain.greedy(model, processor, row, 6, suppress_tokens=suppressed) for row in rows]


@pytest.mark.parametrize("flag", ["--batch_size=1", "--batch_size=3", "--share_prompt=false"])
def test_eval_gives_plain_transformers_answers_in_row_order(checkpoint, evaluate, tmp_path, capsys, flag):
    (model, processor), rows = load(checkpoint()), data.rows()
    ids = plain_completions(model, processor, rows)
    expected = processor.batch_decode(ids, skip_special_tokens=True)
    solutions = [expected[row] if row == 2 else "never" for row in range(4)]
    table = datasets.Dataset.from_list([row | {"solution": s} for row, s in zip(rows, solutions, strict=True)])
    table.to_parquet(tmp_path / "rows.parquet")
    capsys.readouterr()  # saving the first checkpoint imports DeepSpeed, which prints

    folder = evaluate("out", "--dataset_name", tmp_path / "rows.parquet", flag)
    assert [(p["row"], p["completion"], p["correct"]) for p in predictions(folder)] == [
        (row, expected[row], row == 2) for row in range(4)
    ]
    summed = results(folder)
    assert [summed[key] for key in ("format_version", "accuracy", "correct", "total")] == [2, 0.25, 1, 4]
    assert summed["cut_off"] == sum(own[-1] not in model.generation_config.eos_token_id for own in ids)
    assert (summed["best_constant_accuracy"], summed["max_completion_length"]) == (0.75, 6)
    assert "Row 0<|im_end|>" in summed["prompt"] and "transformers" in summed["versions"]
    assert capsys.readouterr().out.startswith("accuracy 25.0% (1 of 4), 95% interval 4.6% to 69.9%")
    assert sorted(file.name for file in folder.iterdir()) == ["predictions.jsonl", "results.json"]


def test_samples_depend_on_the_seed_and_not_on_the_batch_or_the_path(evaluate):
    flags = ["--num_generations=3", "--temperature=0.9", "--top_k=50"]
    one_by_one = predictions(evaluate("one", *flags, "--batch_size=1"))
    assert predictions(evaluate("all", *flags)) == one_by_one
    assert predictions(evaluate("unshared", *flags, "--share_prompt=false")) == one_by_one
    assert len({str(sample["completion_ids"]) for p in one_by_one for sample in p["samples"]}) > 10
    reseeded = predictions(evaluate("reseeded", *flags, "--seed=1"))
    assert reseeded != one_by_one and [p["completion"] for p in reseeded] == [p["completion"] for p in one_by_one]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "processes"), [("superclevr", 2), ("geoqa", 1)])
def test_the_recipes_read_r1vs_files_on_any_number_of_processes(
    checkpoint, evaluate, rows_file, tmp_path, recipe, processes
):
    records = [
        {"image_path": f"./data/{row['image']}", "question": row["problem"], "ground_truth": number}
        for number, row in enumerate(data.read_jsonl(rows_file))
        if isinstance(row["image"], str)
    ]
    (tmp_path / "prompts").mkdir()
    file = data.write_jsonl(tmp_path / "prompts" / "test.jsonl", records)
    flags = ["--max_completion_length=6", "--num_generations=2"]
    given = {"MODEL": checkpoint(), "DATASET": file, "OUTPUT_DIR": str(tmp_path / "a run"), "MASTER_PORT": free_port()}
    out, _ = run(
        ["bash", f"run_scripts/eval_{recipe}.sh", *flags, "--batch_size=1"], NPROC_PER_NODE=str(processes), **given
    )
    expected = evaluate("alone", "--dataset_name", file, "--image_folder", tmp_path, *flags)
    assert predictions(tmp_path / "a run") == predictions(expected) and len(predictions(expected)) == 3
    assert out.count("accuracy") == 1 and results(tmp_path / "a run")["processes"] == processes


def test_an_interrupted_evaluation_picks_up(evaluate, tmp_path, monkeypatch):
    flags, answered, generate = ["--batch_size=2", "--num_generations=2"], [], Answerer.generate
    straight = predictions(evaluate("straight", *flags))

    def interrupted(self, model, rows):
        answered.append([row.example.place.row for row in rows])
        if len(answered) == 3:
            raise KeyboardInterrupt
        return generate(self, model, rows)

    monkeypatch.setattr(Answerer, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate("out", *flags)
    (saved,) = tmp_path.glob("out/unfinished-*/*.jsonl")
    saved.write_text(saved.read_text() + '{"key": "4-')
    for name in ("other_settings", "other_image"):
        shutil.copytree(tmp_path / "out", tmp_path / name)
    assert predictions(evaluate("out", *flags)) == straight and answered[3:] == [[4]]

    evaluate("other_settings", *flags, "--max_completion_length=5")
    data.picture(SIZES[0][0], seed=99).save(tmp_path / "data" / "0-0.png")
    evaluate("other_image", *flags)
    assert answered[4:] == [[0, 1], [2, 3], [4], [0, 1], [4]]


def test_a_checkpoint_is_scored_as_it_was_trained_and_validation_agrees(grpo, evaluate, rows_file, tmp_path, capsys):
    (tmp_path / "template.txt").write_text("Count! {question}\n")
    flags = ["--question_template", tmp_path / "template.txt", "--system_prompt=Be brief.", "--max_pixels=5000"]
    flags += [*validating_on(rows_file, every=1), "--save_steps=1"]
    assert grpo(*flags, "--per_device_eval_batch_size=2") == 0
    assert "validation at step 2: accuracy" in capsys.readouterr().err
    logged = data.read_jsonl(tmp_path / "run" / "eval_metrics.jsonl")
    for step in (1, 2):
        moved = shutil.copytree(tmp_path / "run" / f"checkpoint-{step}", tmp_path / f"moved{step}")
        rewards = ["--reward_funcs", "accuracy", "tests.support.training:token_reward"]
        folder = evaluate(f"out{step}", "--model_name_or_path", moved, *rewards)
        assert predictions(folder) == predictions(tmp_path / "run" / "validation" / f"step-{step}")
        assert logged[step - 1]["eval_accuracy"] == results(folder)["accuracy"]
        assert logged[step - 1]["eval_reward"] == pytest.approx(results(folder)["rewards"]["token_reward"])
    assert predictions(folder)[4]["seen_image_sizes"] == [[84, 56]] and results(folder)["max_pixels"] == 5000
    assert "Be brief." in results(folder)["prompt"] and "Count! Row 0?<|im_end|>" in results(folder)["prompt"]
    overridden = evaluate("own", "--model_name_or_path", moved, "--question_template=direct", "--system_prompt=")
    assert "Be brief." not in results(overridden)["prompt"] and "single number" in results(overridden)["prompt"]


def test_validation_leaves_training_as_it_was_and_can_pick_the_best_checkpoint(grpo, rows_file, tmp_path):
    flags = [*validating_on(rows_file, every=1), "--save_steps=1"]
    assert grpo("--output_dir", tmp_path / "plain") == grpo(*flags, "--load_best_model_at_end") == 0
    assert (tmp_path / "run/rollouts/train.jsonl").read_text() == (tmp_path / "plain/rollouts/train.jsonl").read_text()
    state = json.loads((tmp_path / "run" / "checkpoint-2" / "trainer_state.json").read_text())
    assert state["best_metric"] == max(r["eval_reward"] for r in data.read_jsonl(tmp_path / "run/eval_metrics.jsonl"))


@pytest.mark.parametrize("targets", [[], ["--lora_modules_to_save", "lm_head"]], ids=str)
def test_a_lora_adapter_is_scored_with_its_base_model(checkpoint, grpo, evaluate, tmp_path, capsys, targets):
    base = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "base")
    assert grpo("--model_name_or_path", base, "--use_peft", "--question_template={question}", *targets) == 0
    model, processor = load(base)
    rows = data.r1v_rows(SIZES)
    untrained = plain_completions(model, processor, rows)
    expected = plain_completions(peft.PeftModel.from_pretrained(model, tmp_path / "run"), processor, rows)
    flags = ["--model_name_or_path", tmp_path / "run"]
    assert [p["completion_ids"] for p in predictions(evaluate("out", *flags))] == expected != untrained

    base.rename(tmp_path / "moved")
    evaluate("lost", *flags, status=2)
    assert "--base_model_name_or_path" in capsys.readouterr().err
    evaluate("found", *flags, "--base_model_name_or_path", tmp_path / "moved")


@pytest.mark.parametrize("flags", ["--load_in_4bit --bnb_4bit_quant_type=fp4 --use_bnb_nested_quant", "--load_in_8bit"])
def test_an_adapter_is_scored_on_the_quantized_weights_that_it_was_trained_on(
    grpo, evaluate, rows_file, tmp_path, flags
):
    pytest.importorskip("bitsandbytes")
    validating = validating_on(rows_file, every=2)
    assert grpo("--use_peft", *flags.split(), *validating, "--max_completion_length=20") == 0
    run = tmp_path / "run"

    def answers(name, *given):
        return [
            p["completion_ids"]
            for p in predictions(evaluate(name, "--max_completion_length=20", "--model_name_or_path", *given))
        ]

    expected = [p["completion_ids"] for p in predictions(run / "validation/step-2")]
    assert answers("a", run) == expected != answers("b", run, "--quantize_base=false")
    (run / "prompt_settings.json").write_text((run / "prompt_settings.json").read_text().replace("quantiz", "version"))
    assert answers("c", run) == expected  # as format version 2 has it
    assert main(["verify-sharing", f"--model_name_or_path={run}"]) == 0
    if "4bit" in flags:  # 8 bits round the activations too
        assert main(["merge", f"--model_name_or_path={run}", f"--output_dir={tmp_path / 'merged'}"]) == 0
        assert answers("d", tmp_path / "merged") == expected


def test_one_flag_scores_both_prompts_and_several_checkpoints_share_a_table(checkpoint, evaluate, tmp_path, capsys):
    models = [shutil.copytree(checkpoint(), tmp_path / name / "final") for name in "ab"]
    folder = evaluate("out", "--question_template", "think", "direct", "--model_name_or_path", *models)
    labels = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert labels == ["a/final, think", "a/final, direct", "b/final, think", "b/final, direct"]
    assert predictions(folder / "b-final-direct") == predictions(evaluate("direct", "--question_template=direct"))
    assert [predictions(folder / f"a-final-{name}")[0]["asks_for_tags"] for name in ("think", "direct")] == [1, 0]


def test_each_image_is_screened_once_and_each_reply_graded_once(evaluate, monkeypatch):
    monkeypatch.setattr(checking, "load_image", decode := Mock(wraps=checking.load_image))
    monkeypatch.setattr(builtin, "grade", graded := Mock(wraps=builtin.grade))
    monkeypatch.setattr(checking, "choose_cases", lambda *given: [])
    evaluate("out", "--question_template", "think", "direct", "--allow_unpaid_answers")
    assert (decode.call_count, graded.call_count) == (sum(map(len, SIZES)), 2 * len(SIZES))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch_size 0", "--batch_size must be at least 1"),
        ("--temperature 0.5", "Add --num_generations"),
        ("--question_template think typo", "--question_template 'typo'"),
        ("--reward_funcs iou", "is not one box"),
        ("--base_model_name_or_path .", "goes with a LoRA adapter"),
        ("--dataset_split test", "has no split 'test'"),
        ("--model_name_or_path ./absent", "./absent is not a folder"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(evaluate, no_weights_load, capsys, flags, message):
    evaluate("out", *flags.split(), status=2)
    assert message in capsys.readouterr().err


def test_wrong_answers_format_failures_and_cut_offs_are_counted_apart(tmp_path, capsys):
    replies = [
        "<think>.</think><answer>3</answer>",
        "<think>.</think><answer>4</answer>",
        "3",
        "<think>3",
        "y+2",
    ]
    records = [{"completion": text, "solution": 3, "asks_for_tags": True, "correct": False} for text in replies]
    records[3]["cut_off"], records[4]["solution"] = True, "y+1"
    summed = results(regraded(tmp_path / "out", records))
    assert [summed[key] for key in ("correct", "total", "format_failures", "cut_off", "stopped")] == [2, 5, 2, 1, 0]
    out = capsys.readouterr().out
    assert "2 format failures, 1 cut off" in out and "2 verdicts changed" in out


def test_pass_at_k_and_majority_vote(tmp_path):
    votes = [["3", "1/2", "0.5", "<think>"], ["3", "0.5", "three", "4"], ["", "", "", ""]]
    records = [{"completion": "", "solution": 0.5, "samples": [{"completion": v} for v in own]} for own in votes]
    summed = results(regraded(tmp_path / "out", records))
    assert summed["pass_at_k"] == pytest.approx({"1": (2 / 4 + 1 / 4) / 3, "2": (5 / 6 + 3 / 6) / 3, "4": 2 / 3})
    assert summed["majority_accuracy"] == pytest.approx(1 / 3)


def test_regrading_repeats_an_evaluation_and_runs_no_code_unasked(evaluate, tmp_path, capsys):
    folder = evaluate("out", "--num_generations=2", "--reward_funcs", "accuracy", "length")
    assert main(["regrade", str(folder), "--output_dir", str(tmp_path / "again")]) == 0
    assert predictions(tmp_path / "again") == predictions(folder)
    assert results(tmp_path / "again") == results(folder) | {"regraded_from": str(folder)}
    custom = ["--reward_funcs", "tests.support.training:token_reward"]
    assert main(["regrade", str(folder), "--output_dir", str(tmp_path / "own"), *custom]) == 0
    assert all(p["correct"] == (p["rewards"]["token_reward"] >= 0.5) for p in predictions(tmp_path / "own"))
    assert main(["regrade", str(tmp_path / "own")]) == 2
    assert "Pass --reward_funcs" in capsys.readouterr().err
    (folder / "results.json").write_text(json.dumps(results(folder) | {"reward_funcs": ["length:of_a_module"]}))
    assert main(["regrade", str(folder)]) == 2
    assert "Pass --reward_funcs" in capsys.readouterr().err


def test_compare_tests_each_evaluation_against_the_first(tmp_path, capsys):
    def scored(name, answers, solution=1):
        return str(regraded(tmp_path / name, [{"completion": answer, "solution": solution} for answer in answers]))

    before, after, other = scored("before", "1100000000"), scored("after", "1011111110"), scored("other", "1" * 10, 2)
    capsys.readouterr()
    assert main(["compare", before, after]) == 0
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].strip("|").split("|")]
    assert cells == ["after", "80.0% (8/10)", "49.0% to 94.3%", "0", "0", "+60.0", "7", "1", "0.07"]
    assert main(["compare", before, other]) == 0
    assert "gained" not in capsys.readouterr().out


def test_compare_notices_other_images(evaluate, tmp_path, capsys):
    first = evaluate("first")
    data.picture(SIZES[2][0], seed=99).save(tmp_path / "data" / "2-0.png")
    assert main(["compare", str(first), str(evaluate("second"))]) == 0
    header = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| model"))
    assert header.count("(rows ") == 2


@pytest.mark.parametrize("change", [{"row": 0}, {"row": "1"}, {"samples": ["3"]}, {"completion": None}], ids=str)
def test_malformed_predictions_are_refused(tmp_path, change):
    good = {"completion": "3", "solution": 3}
    assert main(["regrade", data.write_jsonl(tmp_path / "saved.jsonl", [good, good | change])]) == 2


def test_cut_off_weights_are_named(checkpoint, evaluate, tmp_path, capsys):
    weights = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    evaluate("out", "--model_name_or_path", weights.parent, status=2)
    assert "model.safetensors is damaged or cut off" in capsys.readouterr().err


@given(st.integers(1, 500).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total))), st.integers(1, 8))
def test_the_interval_ends_where_the_score_test_rejects(counts, group_size):
    correct, total = (count / group_size for count in counts)  # training counts groups, so fractions too
    for bound in wilson_interval(correct, total):
        distance = 1.959964 * math.sqrt(bound * (1 - bound) / total)
        assert abs(correct / total - bound) == pytest.approx(distance, abs=1e-6)


@given(st.integers(0, 5), st.integers(0, 5), st.integers(1, 5))
def test_the_paired_test_and_pass_at_k_equal_counting_every_case(right, wrong, k):
    flips = list(itertools.product((1, -1), repeat=right + wrong))
    assert mcnemar_p(right, wrong) == pytest.approx(
        sum(abs(sum(flip)) >= abs(right - wrong) for flip in flips) / len(flips)
    )
    if draws := list(itertools.combinations([1] * right + [0] * wrong, k)):
        assert pass_at(k, right, right + wrong) == pytest.approx(sum(map(any, draws)) / len(draws))


def test_validation_can_sample_and_gives_a_rewards_parts(job, tmp_path):
    (tmp_path / "parts.py").write_text(
        "def compute_score(reward_inputs):\n"
        "    return [{'overall': 0.5, 'tokens': one['response_length'], 'text': len(one['response'])}"
        " for one in reward_inputs]\n"
    )
    flags = [f"--eval_dataset_name={job.held_out}", "--eval_strategy=steps", "--eval_steps=2", "--learning_rate=0"]
    flags += [f"--reward_funcs={tmp_path}/parts.py:compute_score", "--per_device_eval_batch_size=4"]
    assert job(*flags, "--eval_temperature=0.6", "--eval_top_p=0.95") == 0
    drawn, again = (predictions(job.folder / "validation" / f"step-{step}") for step in (2, 4))
    assert drawn == again  # each row keeps its draws, so a curve moves only with the weights
    assert results(job.folder / "validation" / "step-4")["sampling"] == {"temperature": 0.6, "top_p": 0.95}
    logged = data.read_jsonl(job.folder / "eval_metrics.jsonl")[-1]
    assert logged["eval_reward_parts/compute_score/text"] == pytest.approx(sum(len(p["completion"]) for p in drawn) / 6)

    given = [f"--model_name_or_path={job.folder}", f"--dataset_name={job.held_out}", f"--output_dir={tmp_path / 'e'}"]
    assert main(["eval", *given, "--num_generations=1", "--temperature=0.6", "--top_p=0.95", "--seed=42"]) == 0
    scored, tokens = predictions(tmp_path / "e"), [p["completion_ids"] for p in drawn]
    assert [p["samples"][0]["completion_ids"] for p in scored] == tokens != [p["completion_ids"] for p in scored]
    assert job(*flags, "--eval_top_p=0.95", "--overwrite_output_dir") == 2

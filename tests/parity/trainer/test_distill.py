"""On-policy distillation, against plain transformers and TRL's own trainer."""

import copy
import json
import math
from pathlib import Path

import peft
import pytest
import torch
import trl
from datasets import Dataset

from open_r1.cli import main
from open_r1.sharing import head
from open_r1.trainer import DistillConfig, DistillTrainer
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.distillation import backpropagate, save_teacher
from tests.support.resuming import assert_same_run
from tests.support.training import (
    SMALL_RUN,
    metrics,
    record_calls,
    rollouts,
    token_reward,
    train,
    vision_tower,
)


def make_trainer(student, folder, rows=None, rewards=None, options=None, **flags):
    args = DistillConfig(str(folder), **{"per_device_train_batch_size": 4, **SMALL_RUN, **flags})
    return DistillTrainer(student, rewards, args, Dataset.from_list(rows or data.rows()), **options or {})


def assert_is_plain(gradients, folder, student, teacher, rows=None, **options):
    expected = backpropagate(student, teacher, rows or data.rows(), rollouts(folder), **options)
    (logged,) = (line for line in metrics(folder) if "loss" in line)
    plain.assert_same_gradients(gradients, plain.gradients(student[0]))
    if not options.get("grpo_weight"):
        assert logged["loss"] == pytest.approx(expected, rel=1e-4)
    return logged, expected


@pytest.mark.parametrize(
    ("loss", "flags"),
    [
        ({}, {}),
        ({"beta": 0.0, "temperature": 0.7}, {"max_tokens_per_pass": 12, "gradient_checkpointing": True}),
        ({"beta": 0.3}, {"logit_computation_mini_batch_size": 3, "share_prompt": False}),
        ({"divergence": "sampled", "temperature": 0.7}, {"max_tokens_per_pass": 12}),
        ({}, {"num_generations": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ({"grpo_weight": 0.5}, {}),
        ({"grpo_weight": 0.5, "divergence": "sampled"}, {}),
    ],
    ids=str,
)
def test_a_step_has_the_plain_gradient_and_loss(checkpoint, teacher, tmp_path, loss, flags):
    rewards = token_reward if "grpo_weight" in loss else None
    trainer = make_trainer(checkpoint(), tmp_path, None, rewards, teacher_model_name_or_path=teacher(), **loss, **flags)
    logged, expected = assert_is_plain(train(trainer)[0], tmp_path, load(checkpoint()), load(teacher()), **loss)
    assert ("reward" in logged) == ("clip_ratio/low_mean" in logged) == bool(rewards)
    if "gradient_accumulation_steps" not in flags:  # the metric is a mean of the micro-batches' means
        assert logged["divergence"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl_moe", "gemma4", "qwen3_5", "llava", "granite"])
def test_other_families_have_it_too(checkpoint, teacher, tmp_path, family):
    rows = data.rows([[]] * 4 if family == "granite" else data.ONE_IMAGE_EACH)
    trainer = make_trainer(checkpoint(family), tmp_path, rows, teacher_model_name_or_path=teacher(family))
    assert_is_plain(train(trainer)[0], tmp_path, load(checkpoint(family)), load(teacher(family)), rows)


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_trls_trainer_has_the_same_gradient(checkpoint, teacher, tmp_path, beta):
    rows, loss = data.rows(data.ONE_IMAGE_EACH), {"beta": beta, "temperature": 0.8}
    ours = train(make_trainer(checkpoint(), tmp_path / "ours", rows, teacher_model_name_or_path=teacher(), **loss))
    sampled = rollouts(tmp_path / "ours")

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, *args, **options):
            return [rollout["completion_ids"] for rollout in sampled]

    settings = {name: value for name, value in SMALL_RUN.items() if name != "num_generations"}
    settings |= {"per_device_train_batch_size": len(sampled), "shuffle_dataset": False, "use_cpu": True, "bf16": False}
    repeated = Dataset.from_list([rows[rollout["row"]] for rollout in sampled])
    stock = Replaying(checkpoint(), teacher(), trl.DistillationConfig(tmp_path / "trl", **settings, **loss), repeated)
    plain.assert_same_gradients(ours[0], train(stock)[0])
    assert metrics(tmp_path / "ours")[0]["loss"] == pytest.approx(stock.state.log_history[0]["loss"], rel=1e-4)


@pytest.mark.parametrize("divergence", ["full", "sampled"])
@pytest.mark.parametrize("is_wider", ["teacher", "student"])
def test_an_output_layer_may_be_padded_further(checkpoint, tmp_path, divergence, is_wider):
    models = [checkpoint(), save_teacher(checkpoint(), tmp_path / "padded", padding=3)]
    student, teacher = models if is_wider == "teacher" else reversed(models)
    size = load(checkpoint())[0].config.text_config.vocab_size
    flags = {"teacher_model_name_or_path": teacher, "divergence": divergence}
    flags["generation_kwargs"] = {"suppress_tokens": [size, size + 1, size + 2]} if is_wider == "student" else None
    gradients = train(make_trainer(student, tmp_path / "run", **flags))[0]
    assert_is_plain(gradients, tmp_path / "run", load(student), load(teacher), divergence=divergence)


def test_a_sampled_token_that_the_teacher_lacks_stops_nothing(checkpoint, tmp_path):
    student = save_teacher(checkpoint(), tmp_path / "padded", padding=300)
    train(make_trainer(student, tmp_path / "run", teacher_model_name_or_path=checkpoint()))
    size = load(checkpoint())[0].config.text_config.vocab_size
    assert any(token >= size for rollout in rollouts(tmp_path / "run") for token in rollout["completion_ids"])
    assert math.isfinite(metrics(tmp_path / "run")[0]["grad_norm"])


@pytest.mark.parametrize(("is_frozen", "freeze_vision"), [(False, False), (True, False), (True, True)])
def test_the_student_teaches_itself_from_a_hint_and_a_sharper_image(checkpoint, tmp_path, is_frozen, freeze_vision):
    rows = [row | {"note": note} for row, note in zip(data.rows(), ["{a}", None, "b", " "], strict=True)]
    flags = {"teacher_hint": "It is {solution}: {Note}", "max_pixels": 56 * 56, "teacher_max_pixels": 112 * 112}
    flags |= {"teacher_follows_student": not is_frozen, "freeze_vision": freeze_vision}
    trainer = make_trainer(checkpoint(), tmp_path, rows, **flags)
    assert (trainer.teacher.frozen is not None) == is_frozen
    gradients = train(trainer)[0]

    student, teacher, hinted = load(checkpoint()), load(checkpoint()), data.rows()
    student[1].image_processor.size["longest_edge"], teacher[1].image_processor.size["longest_edge"] = 56**2, 112**2
    vision_tower(student[0]).requires_grad_(not freeze_vision)
    hinted[0]["prompt"][0]["content"][-1]["text"] += "\nIt is 0: {a}"
    hinted[2]["prompt"][0]["content"][-1]["text"] += "\nIt is 2: b"
    logged, _ = assert_is_plain(gradients, tmp_path, student, teacher, teacher_rows=hinted)
    assert logged["teacher/hinted_ratio"] == 0.5


def with_hint():
    rows = data.rows()
    for row in rows:
        row["prompt"][0]["content"][-1]["text"] += "\nSo."
    return rows


@pytest.mark.parametrize("follows", [False, True])
def test_a_student_teaches_itself_with_its_starting_weights_unless_told_otherwise(checkpoint, tmp_path, follows):
    flags = {"teacher_hint": "So.", "max_steps": 2, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    flags |= {"teacher_follows_student": True} if follows else {}
    gradients = train(make_trainer(checkpoint(), tmp_path, freeze_vision=True, **flags))[1]
    student, second = load(tmp_path / "checkpoint-1"), [r for r in rollouts(tmp_path) if r["step"] == 2]
    backpropagate(student, student if follows else load(checkpoint()), data.rows(), second, with_hint())
    plain.assert_same_gradients(gradients, {n: g for n, g in plain.gradients(student[0]).items() if "visual" not in n})


@pytest.mark.parametrize("arrives_adapted", [False, True])
def test_an_adapter_is_taught_by_the_model_as_it_began(checkpoint, tmp_path, arrives_adapted):
    flags = {"teacher_hint": "So.", "max_steps": 2, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=not arrives_adapted)
    teacher, processor = load(checkpoint())
    if arrives_adapted:
        teacher = peft.get_peft_model(teacher, config)
        trainer = make_trainer(copy.deepcopy(teacher), tmp_path, **flags)
    else:
        trainer = make_trainer(checkpoint(), tmp_path, options={"peft_config": config}, **flags)
    train(trainer)
    student = peft.PeftModel.from_pretrained(load(checkpoint())[0], tmp_path / "checkpoint-1", is_trainable=True)
    second = [r for r in rollouts(tmp_path) if r["step"] == 2]
    expected = backpropagate((student, processor), (teacher, processor), data.rows(), second, with_hint())
    assert trainer.teacher.frozen is None and metrics(tmp_path)[1]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_teacher_equal_to_the_student_teaches_nothing_in_several_turns(caller, tmp_path):
    flags = {"teacher_model_name_or_path": caller(), "tools": ["zoom"], "max_completion_length": 200, "max_turns": 3}
    train(make_trainer(caller(), tmp_path, data.rows(data.ONE_IMAGE_EACH), freeze_vision=True, **flags))
    assert any(turn["images"] for rollout in rollouts(tmp_path) for turn in rollout["turns"])
    assert abs(metrics(tmp_path)[0]["loss"]) < 1e-6


def test_a_loss_that_needs_all_passes_at_once_has_the_same_gradient(checkpoint, teacher, tmp_path):
    flags = {"teacher_model_name_or_path": teacher(), "top_entropy_quantile": 0.5, "mask_truncated_completions": True}
    whole, split = (
        train(make_trainer(checkpoint(), tmp_path / str(budget), max_tokens_per_pass=budget, **flags))[0]
        for budget in (8192, 12)
    )
    plain.assert_same_gradients(split, whole)


def test_each_model_sees_an_image_once_and_logits_come_in_mini_batches(checkpoint, teacher, tmp_path, monkeypatch):
    rows, flags = data.rows(data.ONE_IMAGE_EACH), {"logit_computation_mini_batch_size": 2, "max_steps": 2}
    trainer = make_trainer(checkpoint(), tmp_path, rows, teacher_model_name_or_path=teacher(), **flags)
    towers = [vision_tower(model) for model in (trainer.model, trainer.teacher.frozen.model)]
    students, teachers = (record_calls(tower, lambda args, _: len(args[0])) for tower in towers)
    sizes, linear = [], head.linear

    def recording(hidden, *args, **options):
        sizes.append(len(hidden))
        return linear(hidden, *args, **options)

    monkeypatch.setattr("open_r1.rl.teacher.linear", recording)
    train(trainer)
    patches = sum(len(plain.prompt_inputs(trainer.processing_class, row)["pixel_values"]) for row in rows)
    assert (sum(students), sum(teachers)) == (2 * patches, patches)  # the teacher's features are kept
    assert 0 < max(sizes) <= 2 * SMALL_RUN["max_completion_length"]
    assert metrics(tmp_path)[0]["prompt_work_saved"] == pytest.approx(1 - 2 / 12)


@pytest.mark.parametrize("kind", ["same", "lora", "other weights", "other settings"])
def test_a_frozen_tower_that_both_have_sees_an_image_once_for_the_two(checkpoint, tmp_path, kind):
    model, processor = load(checkpoint())
    with torch.no_grad():
        model.lm_head.weight.mul_(0.5)
        next(vision_tower(model).parameters()).mul_(2 if kind == "other weights" else 1)
    if kind == "other settings":
        model.config.vision_config.hidden_act = "relu"
    for part in (model, processor):
        part.save_pretrained(folder := str(tmp_path / "teacher"))
    rows, flags = data.rows(data.ONE_IMAGE_EACH), {"freeze_vision": True, "vision_cache_gb": 0}
    options = {"peft_config": peft.LoraConfig(target_modules=["q_proj"])} if kind == "lora" else {}
    flags |= {"teacher_model_name_or_path": folder, "options": options}
    trainer = make_trainer(checkpoint(), tmp_path / "run", rows, **flags)
    towers = map(vision_tower, (trainer._policy.bare, trainer.teacher.frozen.model))
    students, teachers = (record_calls(tower, lambda args, _: len(args[0])) for tower in towers)
    train(trainer)
    patches = sum(len(plain.prompt_inputs(processor, row)["pixel_values"]) for row in rows)
    assert (sum(students), sum(teachers)) == (patches, patches * kind.startswith("other"))
    expected = backpropagate(load(checkpoint()), load(folder), rows, rollouts(tmp_path / "run"))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_learns_in_16_bits(checkpoint, teacher, tmp_path):
    flags = {"teacher_model_name_or_path": teacher(), "bf16": True, "max_steps": 8, "learning_rate": 2e-2}
    options = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "down_proj"])}
    train(trainer := make_trainer(checkpoint(), tmp_path, options=options, **flags))
    losses = [line["loss"] for line in metrics(tmp_path) if "loss" in line]
    assert trainer.teacher.frozen.model.dtype == torch.bfloat16 and losses[-1] < 0.9 * losses[0]


def distill(model, rows, folder, *flags):
    given = [f"--model_name_or_path={model}", f"--dataset_name={rows}", f"--output_dir={folder}"]
    return main(["distill", *given, "--max_completion_length=4", "--logging_steps=1", *map(str, flags)])


@pytest.fixture
def questions(tmp_path):
    """Rows without solutions."""
    file = Path(data.write_r1v_file(tmp_path / "data", data.ONE_IMAGE_EACH))
    return data.write_jsonl(file, [{n: row[n] for n in ("image", "problem")} for row in data.read_jsonl(file)])


def test_the_command_needs_no_solutions(checkpoint, teacher, questions, tmp_path, capsys):
    flags = [
        f"--teacher_model_name_or_path={teacher()}",
        "--max_steps=2",
        f"--eval_dataset_name={questions}",
        "--held_out_overlap=keep",
    ]
    flags += ["--eval_strategy=steps", "--eval_steps=1", "--save_steps=1", "--load_best_model_at_end"]
    assert distill(checkpoint(), questions, tmp_path / "run", *flags) == 0
    assert f"teacher  {teacher()}, on the CPU between uses" in capsys.readouterr().err
    assert [line["eval_loss"] > 0 for line in data.read_jsonl(tmp_path / "run/eval_metrics.jsonl")] == [True, True]
    assert main(["report", str(tmp_path / "run")]) == 0
    assert main(["distill", f"--config={tmp_path / 'run/run.json'}", f"--output_dir={tmp_path / 'again'}"]) == 0
    assert_same_run(tmp_path / "again", tmp_path / "run")


@pytest.mark.parametrize("flags", ["--teacher_hint=So.", "--teacher_model_name_or_path={} --divergence=sampled"])
def test_a_run_resumes_exactly_among_rollouts_in_use(checkpoint, teacher, questions, tmp_path, flags):
    given = [*flags.format(teacher()).split(), "--max_steps=3", "--save_steps=1", "--num_iterations=2"]
    given += ["--learning_rate=1e-2"]
    assert distill(checkpoint(), questions, tmp_path / "straight", *given) == 0
    given.append(f"--resume_from_checkpoint={tmp_path / 'straight/checkpoint-1'}")
    assert distill(checkpoint(), questions, tmp_path / "resumed", *given) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_a_run_that_goes_on_from_its_checkpoint_keeps_its_first_teacher(checkpoint, tmp_path):
    flags = {"teacher_hint": "So.", "max_steps": 2, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1}
    make_trainer(checkpoint(), tmp_path / "straight", **flags).train()
    saved = str(tmp_path / "straight/checkpoint-1")
    make_trainer(saved, tmp_path / "resumed", **flags).train(resume_from_checkpoint=saved)
    assert metrics(tmp_path / "resumed")[-1]["loss"] == pytest.approx(metrics(tmp_path / "straight")[-1]["loss"])


def test_a_run_whose_teacher_followed_the_student_goes_on_so(checkpoint, questions, tmp_path):
    """One of format version 2 had no flag that says it."""
    given = ["--teacher_hint=So.", "--max_steps=2", "--save_steps=1", "--learning_rate=1e-2"]
    assert distill(checkpoint(), questions, tmp_path / "straight", *given, "--teacher_follows_student") == 0
    given.append(f"--resume_from_checkpoint={tmp_path / 'straight/checkpoint-1'}")
    assert distill(checkpoint(), questions, tmp_path / "resumed", *given) == 0
    assert metrics(tmp_path / "resumed")[-1]["loss"] == metrics(tmp_path / "straight")[-1]["loss"]
    assert json.loads((tmp_path / "resumed/run.json").read_text())["teacher_follows_student"]


def test_a_run_is_not_resumed_with_another_teacher(checkpoint, teacher, questions, tmp_path, capsys):
    run = checkpoint(), questions, tmp_path / "run", "--save_steps=1"
    assert distill(*run, "--max_steps=1", f"--teacher_model_name_or_path={teacher()}") == 0
    flags = ["--max_steps=2", "--resume_from_checkpoint=true", f"--teacher_model_name_or_path={checkpoint()}"]
    assert distill(*run, *flags) == 2 and "the teacher's weights was" in capsys.readouterr().err
    assert distill(*run, *flags[:2], "--teacher_hint=So.") == 2 and "now the student's first" in capsys.readouterr().err


@pytest.fixture
def teachers(checkpoint, teacher, reward_model, tmp_path):
    swapped = Path(save_teacher(checkpoint(), tmp_path / "swapped"))
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    others = {"smolvlm": checkpoint("smolvlm"), "text": checkpoint("qwen2"), "scalar": reward_model()}
    return {"good": teacher(), "swapped": swapped, **others}


@pytest.mark.parametrize(
    ("teacher_name", "flags", "message"),
    [
        (None, "", "--teacher_model_name_or_path is required"),
        (None, "--teacher_hint=So. --use_peft --offload_teacher=false", "needs no second model"),
        ("good", "--teacher_follows_student", "exclude each other"),
        (None, "--teacher_hint={solution}{problem}", "names {solution}, and no training row"),
        (None, "--teacher_max_pixels=0", "--teacher_max_pixels must be at least 1"),
        (None, "--teacher_model_name_or_path=./nowhere", "--teacher_model_name_or_path ./nowhere is not a folder"),
        ("smolvlm", "", "has another vocabulary"),
        ("swapped", "", "'a' is"),
        ("text", "", "reads text only"),
        ("scalar", "", "reward model"),
        ("good", "--beta=2", "from 0, for the forward KL"),
        ("good", "--beta=0.5 --divergence=sampled", "needs --divergence full"),
        ("good", "--divergence=jsd", "Use one of full, sampled"),
        ("good", "--curriculum", "--grpo_weight is 0"),
        ("good", "--loss_type=cispo", "--loss_type cannot be cispo"),
        ("good", "--metric_for_best_model=accuracy", "Use loss, divergence"),
        ("good", '--teacher_model_init_kwargs={"dtype":"bf16"}', "dtype cannot be bf16"),
        ("good", f"--teacher_hint={'x' * 40_000}", "4 rows do not fit the teacher's context"),
        ("good", "--sync_ref_model", "no reference model"),
        ("good", "--grpo_weight=1", "--reward_funcs is empty"),
        ("good", "--grpo_weight=1 --num_generations=1", "Use 2 or more"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_mistakes_are_refused_before_weights_load(
    checkpoint, teachers, questions, tmp_path, capsys, request, teacher_name, flags, message
):
    request.getfixturevalue("no_weights_load")
    named = [f"--teacher_model_name_or_path={teachers[teacher_name]}"] if teacher_name else []
    assert distill(checkpoint(), questions, tmp_path / "run", *named, *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_an_override_that_would_not_be_called_is_refused(checkpoint, tmp_path):
    trainer = make_trainer(checkpoint(), tmp_path, teacher_hint="So.")
    trainer.compute_loss = lambda *args, **options: None
    with pytest.raises(UsageError, match="`compute_loss` is overridden"):
        trainer.train()

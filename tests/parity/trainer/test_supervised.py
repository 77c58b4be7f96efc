"""SFT, DPO and reward models, against plain transformers and stock TRL."""

import json

import peft
import pytest
import torch
import trl
from datasets import Dataset

from open_r1.cli import main
from open_r1.data.options import DataOptions
from open_r1.data.replies import REPLIES_OF
from open_r1.data.splits import Split
from open_r1.runs.saved_model import find_checkpoint
from open_r1.sharing.packing import pack
from open_r1.trainer import DPOConfig, DPOTrainer, RewardTrainer, SFTConfig, SFTTrainer
from open_r1.trainer.dpo_trainer import LOSS_TYPES
from open_r1.utils.errors import UsageError
from tests.support import data, plain, replies
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.launching import small_run
from tests.support.processors import QWEN_TEMPLATE_TO_THE_END
from tests.support.replies import COMMANDS
from tests.support.training import metrics, perturb, record_calls, rollouts, train, vision_tower

TRAINERS = {kind.command: kind for kind in (SFTTrainer, DPOTrainer, RewardTrainer)}
SMALL = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0.0}
SMALL |= {"per_device_train_batch_size": 4, "gradient_checkpointing": False}


@pytest.fixture
def start(checkpoint, reward_model):
    """A reward model starts from one with a random head, since a new head sends no gradient to the rest."""
    return lambda command, family="qwen2_vl": (reward_model if command == "reward-model" else checkpoint)(family)


@pytest.fixture
def trainer_for(start, tmp_path):
    def make(command, family="qwen2_vl", sizes=data.MIXED_SIZES, trainer_options=None, **flags):
        options = DataOptions(replies.write_rows(tmp_path / "data", sizes), question_template="{question}")
        rows, kind = options.examples(Split(), False, replies=REPLIES_OF[command]), TRAINERS[command]
        args = kind.config_class(str(tmp_path / "run"), **SMALL | flags, held_out_overlap="keep")
        return kind(start(command, family), args, rows, rows, **trainer_options or {})

    return make


@pytest.fixture
def run(start, tmp_path):
    def run(command, name, *flags):
        rows = replies.write_rows(tmp_path / "data", [*data.MIXED_SIZES, [(60, 60)]])
        given = [f"--model_name_or_path={start(command)}", f"--dataset_name={rows}", f"--output_dir={tmp_path / name}"]
        return main([command, *given, *small_run(command), *map(str, flags)])

    return run


def assert_plain(command, trainer, folder, sizes=data.MIXED_SIZES):
    model, processor = replies.plain_model(command, folder)
    for own in (model, trainer.model):  # away from DPO's reference
        perturb(own)
    (gradients,) = train(trainer)
    loss = replies.plain_loss(command, model, processor, sizes, reference=load(folder)[0])
    loss.backward()
    assert metrics(trainer.args.output_dir)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    plain.assert_same_gradients(gradients, plain.gradients(model), tolerance=3e-4)


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, "llava"])
@pytest.mark.parametrize("command", COMMANDS)
def test_the_loss_and_gradients_are_the_plain_ones(trainer_for, checkpoint, command, family):
    assert_plain(command, trainer_for(command, family), checkpoint(family))


@pytest.mark.parametrize(
    "flags",
    [
        {"share_prompt": False},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "gradient_checkpointing": True},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_tokens_per_pass": 70},
        {"max_tokens_per_pass": 2},  # a pair's sides are in different passes
        {"max_tokens_per_pass": 2, "share_prompt": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("command", COMMANDS)
def test_however_the_step_is_split(trainer_for, checkpoint, tmp_path, command, flags):
    assert_plain(command, trainer_for(command, **flags), checkpoint())
    lengths = [len(find_checkpoint(checkpoint()).encoder().encode(**row)) for row in data.r1v_rows(data.MIXED_SIZES)]
    sides = ["solution"] if command == "sft" else ["chosen", "rejected"]
    tokens = sum(length + len(replies.columns(row)[side]) + 1 for row, length in enumerate(lengths) for side in sides)
    if "gradient_accumulation_steps" not in flags:
        assert metrics(tmp_path / "run")[0]["num_tokens"] == tokens


@pytest.mark.parametrize(("command", "calls"), [("sft", 1), ("dpo", 2), ("reward-model", 1)])
def test_each_image_is_computed_once_by_each_model(trainer_for, command, calls):
    trainer = trainer_for(command, sizes=[[(84, 56)]], per_device_train_batch_size=1)
    models = [trainer.model, *[trainer.ref_model for _ in range(calls - 1)]]
    patches = [record_calls(vision_tower(model), lambda args, kwargs: len(args[0])) for model in models]
    trainer.train()
    assert patches == [[24]] * calls


def stock_rows(command):
    def turn(text):
        return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]

    sides = {"completion": "solution"} if command == "sft" else {"chosen": "chosen", "rejected": "rejected"}
    rows = enumerate(data.r1v_rows(data.ONE_IMAGE_EACH))
    return Dataset.from_list(
        [row | {n: turn(replies.columns(i)[side]) for n, side in sides.items()} for i, row in rows]
    )


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {"loss_type": "nll"}),
        ("sft", {"loss_type": "dft"}),
        ("dpo", {"loss_type": list(LOSS_TYPES), "label_smoothing": 0.1}),
        ("dpo", {"use_weighting": True, "ld_alpha": 0.5, "f_divergence_type": "js_divergence"}),
    ],
    ids=str,
)
def test_losses_gradients_and_metrics_are_stock_trls(checkpoint, tmp_path, command, flags):
    stock, config = (trl.SFTTrainer, trl.SFTConfig) if command == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    ours = TRAINERS[command].config_class(str(tmp_path), **SMALL | flags, max_tokens_per_pass=2)
    results = []
    for kind, args in (
        (stock, config(str(tmp_path), **SMALL | flags, use_cpu=True, bf16=False)),
        (TRAINERS[command], ours),
    ):
        processor = load(checkpoint())[1]
        processor.chat_template = QWEN_TEMPLATE_TO_THE_END
        trainer = kind(checkpoint(), args=args, train_dataset=stock_rows(command), processing_class=processor)
        perturb(trainer.model)
        results.append((train(trainer)[0], trainer.state.log_history[0]))
    (expected, their_log), (gradients, log) = results
    plain.assert_same_gradients(gradients, expected, tolerance=5e-4)
    assert {name: log[name] for name in their_log} == pytest.approx(their_log, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("command", COMMANDS)
def test_validation_is_one_loss_over_all_rows_whatever_the_batches(trainer_for, checkpoint, command):
    trainer = trainer_for(command, per_device_eval_batch_size=3, dataloader_drop_last=True)
    model, processor = replies.plain_model(command, checkpoint())
    for own in (model, trainer.model):
        perturb(own)
    expected = replies.plain_loss(command, model, processor, data.MIXED_SIZES, load(checkpoint())[0]).item()
    validated = trainer.evaluate()
    assert validated["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert all(f"eval_{name}" in validated for name in trainer._metric_names)


@pytest.mark.parametrize("command", COMMANDS)
def test_adapters_get_the_same_gradients_with_checkpointing_on_or_off(trainer_for, command):
    results = []
    for kind in (None, {"use_reentrant": False}, {"use_reentrant": True}):
        lora = {
            "peft_config": peft.LoraConfig(
                r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False
            )
        }
        flags = {"gradient_checkpointing": bool(kind), "gradient_checkpointing_kwargs": kind}
        results += train(trainer_for(command, trainer_options=lora, **flags))
    assert all("lora_" in name or "lm_head.modules_to_save" in name for name in results[0])
    for gradients in results[1:]:
        plain.assert_same_gradients(gradients, results[0])


def test_dpos_reference_under_an_adapter_is_the_model_without_it(trainer_for, checkpoint, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    trainer = trainer_for("dpo", trainer_options={"peft_config": lora}, learning_rate=0.0)
    trainer.train()
    trainer.save_model()
    (reference, processor), adapted = (
        load(checkpoint()),
        peft.PeftModel.from_pretrained(load(checkpoint())[0], tmp_path / "run"),
    )
    expected = replies.plain_loss("dpo", adapted, processor, data.MIXED_SIZES, reference).item()
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-4) != pytest.approx(0.693, abs=1e-2)


def test_dpos_reference_follows_the_policy_when_synced(trainer_for, checkpoint):
    trainer = trainer_for(
        "dpo", sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.25, learning_rate=0.01
    )
    trainer.train()
    first, policy = load(checkpoint())[0].state_dict(), trainer.model.state_dict()
    assert not torch.equal(first["lm_head.weight"], policy["lm_head.weight"])
    torch.testing.assert_close(trainer.ref_model.state_dict(), {n: 0.75 * first[n] + 0.25 * policy[n] for n in first})


def weights(folder):
    return dict(find_checkpoint(str(folder)).load().named_parameters())


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", "--freeze_vision"),
        ("dpo", "--sync_ref_model --ref_model_sync_steps=1"),
        ("reward-model", ""),
        ("reward-model", "--use_peft"),
    ],
)
def test_a_resumed_run_is_a_straight_one_and_run_json_repeats_it(run, tmp_path, command, flags):
    given = ["--num_train_epochs=2", "--per_device_train_batch_size=2", "--save_steps=2", "--learning_rate=1e-3"]
    given += flags.split()
    assert run(command, "straight", *given) == 0
    assert run(command, "resumed", *given, "--resume_from_checkpoint", tmp_path / "straight/checkpoint-2") == 0
    assert (
        main([command, "--config", str(tmp_path / "straight/run.json"), "--output_dir", str(tmp_path / "again")]) == 0
    )
    logs = [(log["step"], log["loss"]) for log in metrics(tmp_path / "straight")]
    assert main(["check", "--config", str(tmp_path / "straight/run.json"), "--max_length=999"]) == 0
    assert len(logs) == 6  # the fifth row makes a step of its own
    for other in ("resumed", "again"):
        assert [(log["step"], log["loss"]) for log in metrics(tmp_path / other)] == logs
        torch.testing.assert_close(weights(tmp_path / other), weights(tmp_path / "straight"), rtol=0, atol=0)


def test_another_trainers_checkpoint_is_not_resumed(run, tmp_path, capsys):
    assert run("sft", "sft", "--max_steps=1") == 0
    assert run("dpo", "dpo", "--resume_from_checkpoint", tmp_path / "sft/checkpoint-1") == 2
    assert "the trainer was sft, and is now dpo" in capsys.readouterr().err


LEARNING = ["--max_steps=40", "--learning_rate=5e-3", "--per_device_train_batch_size=4", "--save_strategy=no"]
LEARNING += ["--gradient_checkpointing=false", "--question_template=direct", "--do_eval", "--eval_on_start"]
LEARNING += ["--held_out_overlap=keep"]  # plain colours look alike


@pytest.mark.parametrize(
    ("command", "metric"), [("sft", "mean_token_accuracy"), ("dpo", "rewards/accuracies"), ("reward-model", "accuracy")]
)
def test_each_learns_to_tell_colours_apart(checkpoint, tmp_path, command, metric):
    task = ["--dataset_name", replies.write_colours(tmp_path / "data")]
    assert (
        main([command, *task, "--model_name_or_path", checkpoint(), f"--output_dir={tmp_path / 'run'}", *LEARNING]) == 0
    )
    before, after = (log[f"eval_{metric}"] for log in data.read_jsonl(tmp_path / "run/eval_metrics.jsonl"))
    assert before < 0.5 and after == 1
    if command == "sft":  # it also stops, and is asked as it was trained
        assert (
            main(["eval", *task, f"--model_name_or_path={tmp_path / 'run'}", f"--output_dir={tmp_path / 'eval'}"]) == 0
        )
        assert all(own["completion"] == own["solution"] for own in data.read_jsonl(tmp_path / "eval/predictions.jsonl"))


def test_sfts_prompts_are_grpos_token_for_token(run, tmp_path, monkeypatch):
    seen = {"grpo": set(), "sft": set()}

    def note(model, family, groups, prefilled):
        seen[command].update(tuple(group.prompt.token_ids.tolist()) for group in groups)
        return pack(model, family, groups, prefilled)

    monkeypatch.setattr("open_r1.sharing.scoring.pack", note)
    flags = ["--question_template=think", "--system_prompt=Be brief.", "--max_pixels=5000", "--max_steps=1"]
    for command in seen:
        assert run(command, command, *flags, "--per_device_train_batch_size=5") == 0
    assert seen["sft"] == seen["grpo"] and len(seen["sft"]) == len(rollouts(tmp_path / "grpo")) / 4


@pytest.mark.parametrize("command", COMMANDS)
def test_no_row_is_cut_and_a_limit_skips_and_reports(trainer_for, checkpoint, tmp_path, command):
    sizes = [[(1000, 1000)], [(56, 56)]]  # over TRL's 1,024 tokens
    assert_plain(command, trainer_for(command, sizes=sizes), checkpoint(), sizes)
    trainer_for(command, sizes=sizes, max_length=1024).train()
    (skipped,) = data.read_jsonl(tmp_path / "run/skipped_rows.jsonl")
    assert skipped["row"] == 0 and "more than --max_length 1024" in skipped["reason"]
    assert json.loads((tmp_path / "run/run.json").read_text())["summary"]["rows"] == 1


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("sft", "--eval_packing", "--eval_packing cannot be honoured"),
        ("sft", "--completion_only_loss=false", "the loss is on the answer alone"),
        ("sft", "--max_length=3", "is longer than --max_length 3"),
        ("sft", "--reward_funcs=accuracy", "Unknown flag --reward_funcs"),
        ("sft", "--dataloader_drop_last", "leaves none of 5 rows"),
        ("dpo", "--loss_type sigmoid kto", "--loss_type cannot be kto"),
        ("dpo", "--loss_type=exo_pair", "needs a --label_smoothing"),
        ("sft", "--metric_for_best_model=accuracy", "Use loss, mean_token_accuracy"),
        ("dpo", "--beta=0", "--beta is 0.0"),
        ("dpo", "--precompute_ref_log_probs", "--precompute_ref_log_probs cannot be honoured"),
        ("dpo", "--sync_ref_model --use_peft", "--sync_ref_model needs a reference"),
        ("reward-model", "--truncation_mode=keep_end", "Unknown flag"),
        ("reward-model", "--router_aux_loss_coef=0.1", "not a mixture of experts"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(run, start, request, capsys, command, flags, message):
    start(command)
    request.getfixturevalue("no_weights_load")
    assert run(command, "run", *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_trls_own_config_and_collator_are_refused(checkpoint, tmp_path):
    with pytest.raises(UsageError, match=r"open_r1\.trainer\.DPOConfig"):
        DPOTrainer(checkpoint(), trl.DPOConfig(str(tmp_path), use_cpu=True), stock_rows("dpo"))
    with pytest.raises(UsageError, match="`data_collator` cannot be honoured"):
        SFTTrainer(checkpoint(), SFTConfig(str(tmp_path)), stock_rows("sft"), data_collator=list)
    trainer = DPOTrainer(checkpoint(), DPOConfig(str(tmp_path)), stock_rows("dpo"), ref_model=None, data_collator=None)
    assert trainer.data_collator is list and trainer.ref_model is not None


def test_a_head_beside_an_adapter_has_fp32_weights(trainer_for):
    lora = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}
    trainer = trainer_for("reward-model", trainer_options=lora, bf16=True, model_init_kwargs={"dtype": "bfloat16"})
    assert {gradient.dtype for gradient in train(trainer)[0].values()} == {torch.float32}
